"""A tensor's quantization parameters, and how they lie over it."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from qfx.ir.edit import constant_of, value_of
from qfx.ir.numbers import float4, qdq
from qfx.ir.numbers.blocks import real_scale, spread
from qfx.ir.numbers.formats import Format, format_of
from qfx.ir.numbers.spec import Spec
from qfx.ir.private import Op
from qfx.ir.types import Runtime

_AT_ONCE = 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """The reals `(q - zero_point) * scale`, for the values `q` of a format from `qmin` to `qmax`.

    `scale` (float32) and `zero_point` (int64) are scalars, or per-channel vectors along `axis`.
    With a `block`, they have the tensor's shape, but one entry for each block along `axis`.
    With a `global_scale`, each scale is an FP8 number divided by that.
    """

    scale: Tensor
    zero_point: Tensor
    axis: int | None
    qmin: int
    qmax: int
    dtype: torch.dtype
    block: int | None = None
    global_scale: float | None = None

    @staticmethod
    def of(node: Node) -> "Grid | None":
        """That of a Q or DQ node. None if its parameters are computed at run time."""
        given = node.args[1:]
        known = [constant_of(part) if isinstance(part, Node) else part for part in given]
        if any(new is None and old is not None for new, old in zip(known, given, strict=True)):
            return None
        return Grid.from_arguments(value_of(node).ndim, *known)

    @staticmethod
    def from_arguments(rank: int, *given: Runtime) -> "Grid":
        """From the values that a Q or DQ op takes after its input, which has this rank."""
        end = next(i for i, part in enumerate(given) if isinstance(part, torch.dtype))
        scale, zero_point, *layout, qmin, qmax, dtype = given[: end + 1]
        axis, block = [*layout, None, None][:2]
        whole = next(iter(given[end + 1 :]), None) if len(layout) == 2 else None
        scale = real_scale(torch.as_tensor(scale, dtype=torch.float32), whole)
        if zero_point is not None and len(layout) == 2:
            zero_point = format_of(dtype).unpack(zero_point, scale.shape)
        zero_point = torch.as_tensor(0 if zero_point is None else zero_point).long()
        axis = axis % rank if axis is not None and scale.numel() > 1 else None
        shape, block = ((), None) if axis is None else (scale.shape, block)
        zero_point = (zero_point.reshape(()) if axis is None else zero_point).expand(shape)
        rest = axis, int(qmin), int(qmax), dtype, block, whole
        return Grid(scale.reshape(shape), zero_point.contiguous(), *rest)

    @staticmethod
    def for_spec(
        spec: Spec, scale: Tensor, zero_point: Tensor, global_scale: float | None = None
    ) -> "Grid":
        shape = scale.shape if spec.block_size else () if spec.axis is None else (-1,)
        scale, zero_point = scale.float().reshape(shape), zero_point.long().reshape(shape)
        axis = spec.block_axis if spec.block_size else spec.axis
        rest = spec.qmin, spec.qmax, spec.dtype, spec.block_size, global_scale
        return Grid(scale, zero_point, axis, *rest)

    @staticmethod
    def whole(dtype: torch.dtype, scale: Tensor, axis: int | None = None) -> "Grid":
        """Over all of a format's range, with a zero point of 0."""
        number, zeros = format_of(dtype), torch.zeros_like(scale, dtype=torch.int64)
        return Grid(scale, zeros, axis, number.min, number.max, dtype)

    @property
    def format(self) -> Format:
        return format_of(self.dtype)

    @property
    def decomposed(self) -> bool:
        """Whether PyTorch's own Q and DQ can take it."""
        return self.format.integer and not self.format.packed and not self.block

    @property
    def ops(self) -> tuple[Op, Op]:
        """Its Q and its DQ."""
        if not self.decomposed:
            return qdq.Q_ANY, qdq.DQ_ANY
        return (qdq.Q, qdq.DQ) if self.axis is None else (qdq.Q_PER_CHANNEL, qdq.DQ_PER_CHANNEL)

    def arguments(self) -> tuple[Runtime, ...]:
        """What those take after their input, with each tensor in its smallest exact form."""
        rest, shifted = (self.qmin, self.qmax, self.dtype), bool(self.zero_point.any())
        if self.global_scale is not None:
            scale = (self.scale * self.global_scale).to(float4.SCALES.dtype)
            return scale, None, self.axis, self.block, *rest, self.global_scale
        if not self.decomposed:
            half = self.scale.half()
            scale = half if self.block and torch.equal(half.float(), self.scale) else self.scale
            zero_point = self.format.pack(self.zero_point) if shifted else None
            return scale, zero_point, self.axis, self.block, *rest
        if self.axis is None:
            return float(self.scale), int(self.zero_point), *rest
        # DQ subtracts in the wider of the two types, and only zeros cannot overflow.
        wide = torch.int16 if self.format.bits == 8 else torch.int32
        zero_point = self.zero_point.to(wide if shifted else torch.int8)
        return self.scale, zero_point, self.axis, *rest

    def same_as(self, other: "Grid") -> bool:
        """Whether both are per tensor, and equal."""

        def facts(grid: Grid) -> tuple[object, ...]:
            return float(grid.scale), int(grid.zero_point), grid.qmin, grid.qmax, grid.dtype

        return self.axis is None and other.axis is None and facts(self) == facts(other)

    def over(self, shape: Sequence[Runtime]) -> tuple[Tensor, Tensor]:
        """The scale and the zero point, as they broadcast over a tensor of this shape."""
        layout = shape, self.axis, self.block
        return spread(self.scale, *layout), spread(self.zero_point, *layout)

    def limits(self, shape: Sequence[Runtime]) -> tuple[Tensor, Tensor]:
        """The lowest and the highest real, likewise."""
        scale, zero_point = self.over(shape)
        return (self.qmin - zero_point) * scale, (self.qmax - zero_point) * scale

    def quantize(self, x: Tensor) -> Tensor:
        """With one value in each element, even in a packed format."""
        if x.numel() <= _AT_ONCE or x.ndim < 2 or (self.block and self.axis == 0):
            return self.ops[0](x, *self.arguments()).contiguous()
        # Some rows at a time, since the op makes several float32 copies of what it is given.
        result = torch.empty(x.shape, dtype=self.format.storage, device=x.device)
        for rows, grid in self.in_rows(x, _AT_ONCE):
            result[rows] = grid.ops[0](x[rows], *grid.arguments())
        return result

    def in_rows(self, x: Tensor, size: int) -> Iterator[tuple["slice[int, int, None]", "Grid"]]:
        """Rows of `x` with about `size` values together, and their grid. No block may span rows."""
        by_row = self.block or (self.axis is not None and self.axis % x.ndim == 0)
        for start in range(0, len(x), count := max(size // x[0].numel(), 1)):
            rows, grid = slice(start, start + count), self
            if by_row:
                parts = self.scale[rows], self.zero_point[rows]
                grid = dataclasses.replace(self, scale=parts[0], zero_point=parts[1])
            yield rows, grid

    def dequantize(self, q: Tensor) -> Tensor:
        return self.ops[1](q, *self.arguments())

    def fake_quantize(self, x: Tensor) -> Tensor:
        """DQ(Q(x)) in float32, without making the integers."""
        scale, zero_point = (part.to(x.device) for part in self.over(x.shape))
        steps = self.format.round(x.float() * (1 / scale) if self.decomposed else x.float() / scale)
        low, high = self.qmin - zero_point, self.qmax - zero_point
        clamped = (
            steps.clamp_(int(low), int(high)) if self.axis is None else steps.clamp_(low, high)
        )
        return clamped.mul_(scale)
