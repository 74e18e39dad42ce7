"""How one tensor is quantized."""

import dataclasses
from collections.abc import Callable

import torch

from qfx.errors import Error
from qfx.ir.numbers import float4
from qfx.ir.numbers.formats import FLOAT4, Format, format_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """How a tensor is quantized: its number format, its granularity and its observer.

    Attributes:
        dtype: The number format: an integer of 4, 8, 16 or 32 bits, FP8, or FP4
            (`torch.float4_e2m1fn_x2`).
        bounds: The lowest and highest integer used. By default, those of `dtype`.
        symmetric: Whether real zero is the middle of the integers. In floats it always is.
        axis: The axis that has one scale per index, or None for one scale per tensor. In a
            target's weight spec, any axis stands for each op's output channels.
        observer: An observer's name, or a function of no arguments that returns an object with
            `forward` and `calculate_qparams`.
        eps: The smallest scale.
        dynamic: Whether each call takes the range from its own data, so that nothing is observed.
        block_size: For a weight, how many neighbouring input channels share a scale, within each
            output channel. FP4 has 16, which is NVFP4, or 32, which is MXFP4. A dynamic spec has
            blocks only in FP4.
        per_token: For a layer's input, whether each call gives each row its own scale, or for a
            conv each sample. Such a spec is dynamic and symmetric.
    """

    dtype: torch.dtype = torch.int8
    bounds: tuple[int, int] | None = None
    symmetric: bool = False
    axis: int | None = None
    observer: str | Callable[[], object] = "minmax"
    eps: float = 2.0**-40
    dynamic: bool = False
    block_size: int | None = None
    per_token: bool = False

    def __post_init__(self) -> None:
        if self.bounds is not None:
            object.__setattr__(self, "bounds", tuple(self.bounds))
        info = self.format
        if not info.integer:
            object.__setattr__(self, "symmetric", True)
            if (self.qmin, self.qmax) != (info.min, info.max):
                raise Error(f"A Spec in {self.dtype} uses its whole range. Leave `bounds` out.")
        if self.dtype == FLOAT4 and self.block_size not in (float4.NVFP4, float4.MXFP4):
            raise Error("A Spec in FP4 has a `block_size` of 16 for NVFP4, or of 32 for MXFP4.")
        if self.block_size is not None:
            if type(self.block_size) is not int or self.block_size < 2:
                raise Error(f"A Spec's block_size is an int from 2 up, not {self.block_size!r}.")
            object.__setattr__(self, "axis", None if self.in_dynamic_blocks else self.axis or 0)
        if not info.min <= self.qmin < self.qmax <= info.max:
            raise Error(f"A Spec's bounds must rise and fit {self.dtype}; {self.bounds} do not.")
        if not self.eps > 0:
            raise Error(f"A Spec's eps must be positive, not {self.eps}.")
        plain = info.bits == 8 and (self.qmin, self.qmax) == (info.min, info.max)
        if self.per_token:
            if self.axis is not None or info.bits != 8:
                raise Error("A Spec with `per_token` has 8 bits, and no `axis` or `block_size`.")
            object.__setattr__(self, "dynamic", True)
            object.__setattr__(self, "symmetric", True)
        elif self.in_dynamic_blocks:
            return
        elif self.dynamic and (self.symmetric or self.axis is not None or not plain):
            raise Error("A dynamic Spec is asymmetric, per tensor, and uses all of 8 bits.")

    def widened(self) -> "Spec | None":
        """A 4-bit spec in 8 bits, with a scale for each channel. Others have nothing wider."""
        if not self.format.packed:
            return None
        if self.in_dynamic_blocks:
            return Spec(dtype=self.format.storage, per_token=True)
        bounds = (-127, 127) if self.symmetric and self.format.storage == torch.int8 else None
        return dataclasses.replace(self, dtype=self.format.storage, bounds=bounds, block_size=None)

    @property
    def in_dynamic_blocks(self) -> bool:
        return self.dynamic and self.dtype == FLOAT4

    @property
    def has_global_scale(self) -> bool:
        """Whether it is NVFP4, whose scale for the tensor is observed, even if it is dynamic."""
        return self.dtype == FLOAT4 and self.block_size == float4.NVFP4

    @property
    def format(self) -> Format:
        return format_of(self.dtype)

    @property
    def block_axis(self) -> int:
        """The input channels come after the output channels if those are first, or else before."""
        return self.axis - 1 if self.axis else 1

    @property
    def qmin(self) -> int:
        return self.bounds[0] if self.bounds else self.format.min

    @property
    def qmax(self) -> int:
        return self.bounds[1] if self.bounds else self.format.max
