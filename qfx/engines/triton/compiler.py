"""Compiling a kernel for a GPU, which need not be on this machine.

Triton's own launcher looks at each call's sizes and addresses, and compiles again when they are
divisible in a new way. Here a kernel is compiled for types alone, so no shape needs another.
"""

import hashlib

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource, CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from qfx.engines.triton.forms import Tile
from qfx.engines.triton.jobs import Job, Tensors
from qfx.ir.types import Runtime

_TYPES = {
    torch.bool: "i1",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.float8_e5m2: "fp8e5",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
}


class _Constants:
    """Gives an object's attributes as `constexpr`, without which Triton 3.6 takes no size."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getattr__(self, name: str) -> object:
        return tl.constexpr(getattr(vars(self).get("_owner"), name))

    def __repr__(self) -> str:
        """Part of the kernel's key on disk, and of its functions' names."""
        return hashlib.sha256(repr(self._owner).encode()).hexdigest()[:32]


def _type_of(argument: Runtime) -> object:
    if isinstance(argument, tuple):
        return tuple(map(_type_of, argument))
    if isinstance(argument, torch.Tensor):
        return f"*{_TYPES[argument.dtype]}"
    if isinstance(argument, TensorDescriptor):
        return f"tensordesc<{_TYPES[argument.base.dtype]}{list(argument.block_shape)}>"
    return "constexpr" if argument is None else "fp32" if isinstance(argument, float) else "i32"


# Triton's key for a kernel depends on which others, with the same helpers, it has looked at before.
_KEYS = [getattr(kind.kernel, "cache_key", None) for kind in Job.__subclasses__()]


def build(job: Job, tensors: Tensors, tile: Tile) -> CompiledKernel:
    """The first argument is a tuple of tensors, at multiples of 16 bytes. Triton caches on disk."""
    kernel, form, arguments = job.kernel, job.form, job.arguments(tensors, tile)
    types = [*map(_type_of, arguments), "constexpr", "constexpr"]
    constants: dict[tuple[int, ...], object] = {
        (len(arguments) + i,): _Constants(facts) for i, facts in enumerate((form, tile))
    }
    constants |= {(i,): None for i, x in enumerate(arguments) if x is None}
    constants |= {(0, i): None for i, x in enumerate(arguments[0]) if x is None}
    aligned = {
        (0, i): [["tt.divisibility", 16]] for i, x in enumerate(arguments[0]) if x is not None
    }
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, aligned)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    if form.gpu.overlaps_launches and tile.overlaps:
        options["launch_pdl"] = True
    return triton.compile(source, target=form.gpu.target, options=options)
