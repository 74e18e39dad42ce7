"""Defining an op of qfx's own from Python functions."""

import torch

from qfx.ir.types import Function

_LIBRARY = torch.library.Library("qfx", "FRAGMENT")


def define(schema: str, kernel: Function, fake: Function) -> None:
    """Gradients go through the kernel's own ops. `fake` gives the result's shape."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"qfx::{name}", fake, lib=_LIBRARY)
