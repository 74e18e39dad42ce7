"""Noticing, and undoing, what a call writes into the Python objects that it is given."""

import collections
import copyreg
import dataclasses
import enum
import functools
import logging
import pathlib
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping

import numpy as np
import torch

from qfx.ir.types import Anything

_VALUES = (type(None), int, float, complex, str, bytes)
# These hold no state of a model's, and some keep caches that change when they are only read.
_OPAQUE = (*_VALUES, torch.Tensor, type, types.ModuleType, enum.Enum, logging.Logger, pathlib.Path)

Contents = Mapping[Anything, object]
"""An object's items by key, or its attributes by name."""
_Copy = tuple[str, object, Callable[[object], Contents], Contents]


@dataclasses.dataclass(frozen=True)
class Change:
    """One object's items, or its attributes, before and after a call."""

    name: str
    before: Contents
    after: Contents


class Snapshot:
    """Shallow copies of every object reachable from `roots`. A `with` restores them on exit.

    The objects themselves are not copied, since a model may compare them by identity.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._copies: list[_Copy] = []
        seen, pending = set[int](), collections.deque(roots.items())
        while pending:
            name, item = pending.popleft()
            if isinstance(item, _OPAQUE) or id(item) in seen:
                continue
            seen.add(id(item))
            for read in (_items, _attributes):
                parts = read(item)
                self._copies.append((name, item, read, parts))
                pending += ((f"{name[:200]}.{key}", part) for key, part in parts.items())

    def changes(self) -> list[Change]:
        return [Change(name, old, read(item)) for name, item, read, old in self._changed()]

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        for _name, item, read, old in self._changed():
            (_restore_items if read is _items else _restore_attributes)(item, old)

    def _changed(self) -> Iterator[_Copy]:
        for name, item, read, old in self._copies:
            new = read(item)
            if list(old) != list(new) or not all(map(same, old.values(), new.values())):
                yield name, item, read, old


def same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _VALUES) and a == b)


def _items(item: object) -> Contents:
    if isinstance(item, dict | collections.UserDict):
        return dict(item.items())
    if isinstance(item, list | tuple | collections.deque | bytearray):
        return dict(enumerate(item))
    if isinstance(item, set):
        return {id(part): part for part in sorted(item, key=id)}
    if isinstance(item, np.ndarray) and item.flags.writeable and not item.dtype.hasobject:
        return {"data": item.tobytes()}
    # A callback writes to what it is bound to.
    if isinstance(item, types.MethodType | types.BuiltinMethodType):
        return {"__self__": item.__self__}
    if isinstance(item, functools.partial):
        return {"func": item.func, "args": item.args, "keywords": item.keywords}
    if isinstance(item, types.FunctionType):
        return dict(zip(item.__code__.co_freevars, item.__closure__ or (), strict=True))
    return {}


def _attributes(item: object) -> Contents:
    cls = type(item)
    slots = ["cell_contents"] if cls is types.CellType else copyreg._slotnames(cls)  # type: ignore[attr-defined]
    found = dict(getattr(item, "__dict__", {}))
    for name in slots:
        try:
            found[name] = object.__getattribute__(item, name)
        except (AttributeError, ValueError):  # It is not set yet.
            continue
    cached = functools.cached_property
    return {k: v for k, v in found.items() if not isinstance(getattr(cls, k, None), cached)}


def _restore_items(item: Anything, old: Mapping[object, Anything]) -> None:
    if isinstance(item, np.ndarray):
        item[...] = np.frombuffer(old["data"], item.dtype).reshape(item.shape)
        return
    item.clear()
    if isinstance(item, MutableMapping):
        item.update(old)
    else:
        (item.update if isinstance(item, set) else item.extend)(old.values())


def _restore_attributes(item: object, old: Contents) -> None:
    for name in _attributes(item):
        object.__delattr__(item, name)
    for name, value in old.items():
        object.__setattr__(item, name, value)
