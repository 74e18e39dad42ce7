"""A tensor's quantization parameters, and how they lie over it."""

import dataclasses
from collections.abc import Sequence, Sized

import torch
from torch import Tensor
from torch.fx import Node

from qfx.ir.edit import constant_of, value_of
from qfx.ir.formats import Format, format_of
from qfx.ir.spec import Spec
from qfx.ir.types import Op, Runtime


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """The reals `(q - zero_point) * scale`, for the values `q` of a format from `qmin` to `qmax`.

    `scale` (float32) and `zero_point` (int64) are scalars, or per-channel vectors along `axis`.
    """

    scale: Tensor
    zero_point: Tensor
    axis: int | None
    qmin: int
    qmax: int
    dtype: torch.dtype

    @staticmethod
    def of(node: Node) -> "Grid | None":
        """That of a Q or DQ node. None if its parameters are computed at run time."""
        x, *given = node.args
        known = [constant_of(part) if isinstance(part, Node) else part for part in given]
        if any(new is None and old is not None for new, old in zip(known, given, strict=True)):
            return None
        return Grid.from_arguments(value_of(x).ndim, *known)

    @staticmethod
    def from_arguments(rank: int, *given: Runtime) -> "Grid":
        """From the values that a Q or DQ op takes after its input, which has this rank."""
        per_channel = not isinstance(given[4], torch.dtype)  # Then an axis comes before the bounds.
        qmin, qmax, dtype = given[3:6] if per_channel else given[2:5]
        scale = torch.as_tensor(given[0], dtype=torch.float32)
        zero_point = torch.as_tensor(0 if given[1] is None else given[1]).long()
        axis = given[2] % rank if per_channel and scale.numel() > 1 else None
        shape = () if axis is None else scale.shape
        zero_point = (zero_point.reshape(()) if axis is None else zero_point).expand(shape)
        return Grid(
            scale.reshape(shape), zero_point.contiguous(), axis, int(qmin), int(qmax), dtype
        )

    @staticmethod
    def for_spec(spec: Spec, scale: Tensor, zero_point: Tensor) -> "Grid":
        shape = () if spec.axis is None else (-1,)
        scale, zero_point = scale.float().reshape(shape), zero_point.long().reshape(shape)
        return Grid(scale, zero_point, spec.axis, spec.qmin, spec.qmax, spec.dtype)

    @staticmethod
    def whole(dtype: torch.dtype, scale: Tensor, axis: int | None = None) -> "Grid":
        """Over all of a format's range, with a zero point of 0."""
        number, zeros = format_of(dtype), torch.zeros_like(scale, dtype=torch.int64)
        return Grid(scale, zeros, axis, number.min, number.max, dtype)

    @property
    def format(self) -> Format:
        return format_of(self.dtype)

    @property
    def ops(self) -> tuple[Op, Op]:
        """Its Q and its DQ."""
        return self.format.ops["tensor" if self.axis is None else "channel"]

    def arguments(self) -> tuple[Runtime, ...]:
        """What those take after their input."""
        if self.axis is None:
            return float(self.scale), int(self.zero_point), self.qmin, self.qmax, self.dtype
        return self.scale, self.zero_point, self.axis, self.qmin, self.qmax, self.dtype

    def same_as(self, other: "Grid") -> bool:
        """Whether both are per tensor, and equal."""
        return self.axis is None and other.axis is None and self.arguments() == other.arguments()

    def over(self, shape: Sized) -> tuple[Tensor, Tensor]:
        """The scale and the zero point, as they broadcast over a tensor of this shape."""
        rank = len(shape)
        sizes: Sequence[int] = ()
        if self.axis is not None:
            sizes = (-1, *[1] * (rank - 1 - self.axis % rank))
        return self.scale.reshape(sizes), self.zero_point.reshape(sizes)

    def limits(self, shape: Sized) -> tuple[Tensor, Tensor]:
        """The lowest and the highest real, likewise."""
        scale, zero_point = self.over(shape)
        return (self.qmin - zero_point) * scale, (self.qmax - zero_point) * scale

    def quantize(self, x: Tensor) -> Tensor:
        return self.ops[0](x, *self.arguments()).contiguous()

    def dequantize(self, q: Tensor) -> Tensor:
        return self.ops[1](q, *self.arguments())

    def fake_quantize(self, x: Tensor) -> Tensor:
        """DQ(Q(x)) in float32, without making the integers."""
        scale, zero_point = (part.to(x.device) for part in self.over(x.shape))
        steps = self.format.round(x.float() * (1 / scale))
        low, high = self.qmin - zero_point, self.qmax - zero_point
        clamped = (
            steps.clamp_(int(low), int(high)) if self.axis is None else steps.clamp_(low, high)
        )
        return clamped.mul_(scale)
