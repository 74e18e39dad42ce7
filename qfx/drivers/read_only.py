"""Stopping a user's pass before it writes to a weight that a graph shares with the model."""

import re
from collections.abc import Container

import torch
from torch.overrides import TorchFunctionMode

from qfx.ir.private import tree_leaves
from qfx.ir.types import Function, Runtime

_WRITES = re.compile(r"_?[a-z0-9_]*[a-z0-9]_(\.\w+)?|__(setitem|i(?!nt|ndex|ter|nvert)[a-z]+)__")
_LENDS = re.compile("numpy|data_ptr|(untyped_)?storage|__(array|dlpack)__")


class Written(BaseException):
    """It passes through the pass's own `except Exception`."""


class ReadOnly(TorchFunctionMode):
    def __init__(self, storages: Container[torch.UntypedStorage]) -> None:
        super().__init__()
        self._storages = storages

    def __torch_function__(
        self, func: Function, types: object, args: Runtime = (), kwargs: Runtime = None
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = _WRITES.fullmatch(name) or _LENDS.fullmatch(name) or kwargs.get("inplace")
        targets = (args[:1] or kwargs) if writes else (), kwargs.get("out")
        for x in tree_leaves(targets):
            plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
            if plain and x.untyped_storage() in self._storages:
                raise Written
        return func(*args, **kwargs)
