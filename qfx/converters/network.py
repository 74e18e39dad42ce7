"""What converters write against: a builder's primitives, with shapes, broadcasting and folding."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVarTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from qfx.converters.builder import Builder, Size, Unsupported, Value
from qfx.converters.spelling import check_op
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.grid import Grid
from qfx.ir.types import Function

Operand: TypeAlias = Value | float | sympy.Expr
"""A tensor, a number, or a size that is known only at run time."""
_A = TypeVarTuple("_A")

_SIZE_OPS = {"Add": "add", "Mul": "mul", "Max": "max", "Min": "min"}
_SIZE_OPS |= {"FloorDiv": "div", "CleanDiv": "div"}
_INDEX_OPS: dict[str, Function] = {"add": torch.add, "mul": torch.mul}


def is_static(*sizes: object) -> bool:
    return all(isinstance(size, int) for size in sizes)


def simplest(size: Size) -> Size:
    return int(size) if isinstance(size, sympy.Integer) else size


def broadcast_shape(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    rank = max(map(len, shapes))
    columns = zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def along(shape: Sequence[Size], axis: int, size: Size, others: int = 0) -> tuple[Size, ...]:
    """A shape with another size on one axis, and on all the others too if that is given."""
    return tuple(size if i == axis % len(shape) else others or n for i, n in enumerate(shape))


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask's lowest float32 must not turn into infinity in a narrower type."""
    if dtype == tensor.dtype or not dtype.is_floating_point:
        return tensor.to(dtype)
    wide, info = tensor.float(), torch.finfo(dtype)
    return wide.where(wide.isinf(), wide.clamp(info.min, info.max)).to(dtype)


class Network:
    """The network that a builder is building.

    Attributes:
        shape, dtype: Those that the result of the node being converted must have.
        reads: If that node has several results, the positions of those that are used.
    """

    node: Node

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.shape: tuple[Size, ...] = ()
        self.dtype, self.reads = torch.float32, set[int]()
        self._symbols: dict[sympy.Symbol, tuple[Value, int]] = {}
        self._sizes: dict[Size, Value] = {}

    def compute_type(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which the engine holds a tensor that has `dtype` in the graph."""
        if dtype in self.builder.float8:
            return dtype
        if dtype.is_floating_point and self.builder.precision:
            return self.builder.precision
        return self.boundary_type(dtype)

    def boundary_type(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which such a tensor enters or leaves the engine."""
        if dtype.is_complex or (dtype == torch.float64 and dtype not in self.builder.floats):
            raise Unsupported(f"{self.builder.name} does not compute in {dtype}")
        widened = dtype.is_floating_point and dtype not in self.builder.floats
        return torch.float32 if widened else dtype

    def emit(
        self, primitive: Callable[[Value, *_A], object], shape: Sequence[Size], x: Value, *args: *_A
    ) -> Value:
        """Call a primitive whose result has this shape, and the dtype of its first operand."""
        return built(primitive(x, *args), shape, x.dtype)

    def fused(
        self, primitive: Callable[[*_A], object], shape: Sequence[Size], *args: *_A
    ) -> Value | None:
        """Like `emit`, for an optional primitive. None if the builder does not have it."""
        if primitive == self.builder.activation:
            check_op(self.builder, "activation", str(next(iter(args))))
        try:
            handle = primitive(*args)
        except Unsupported:
            return None
        return built(handle, shape, next(x.dtype for x in args if isinstance(x, Value)))

    def input(self, name: str, shape: Sequence[Size], dtype: torch.dtype) -> Value:
        given = self.boundary_type(dtype)
        x = built(self.builder.input(name, shape, given), shape, given)
        for axis, size in enumerate(shape):
            if isinstance(size, sympy.Symbol):
                self._symbols.setdefault(size, (x, axis))
        if dtype in self.builder.float8:  # Engines' interfaces have none. float32 holds each value.
            return self.quantize(x, Grid.whole(dtype, torch.tensor(1.0)))
        return self.cast(x, given)

    def output(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype in self.builder.float8:
            x = self.dequantize(x, Grid.whole(x.dtype, torch.tensor(1.0)), torch.float32)
        dtype = self.boundary_type(dtype)
        return x if x.dtype == dtype else built(self.builder.cast(x, dtype), x.shape, dtype)

    def knows(self, size: Size) -> bool:
        return not isinstance(size, sympy.Basic) or size.free_symbols <= self._symbols.keys()

    def constant(self, tensor: Tensor) -> Value:
        tensor = tensor.detach().cpu()
        dtype = self.compute_type(tensor.dtype)

        def make() -> object:
            return self.builder.constant(_converted(tensor, dtype))

        return Value(make, tuple(tensor.shape), dtype, tensor)

    def value(self, x: Operand, dtype: torch.dtype) -> Value:
        """A value, number or size as a value of this dtype."""
        if isinstance(x, sympy.Basic):
            x = self.reshape(self._size(x), ())
        if isinstance(x, Value):
            return self.cast(x, dtype)
        return self.cast(self.constant(torch.tensor(x)), dtype)

    def sizes(self, sizes: Sequence[Size]) -> list[int | Value]:
        return [size if is_static(size) else self._size(size) for size in map(simplest, sizes)]

    def _size(self, size: Size) -> Value:
        if size not in self._sizes:
            self._sizes[size] = self._compute_size(sympy.sympify(size))
        return self._sizes[size]

    def _compute_size(self, size: sympy.Expr) -> Value:
        if size.is_Integer:
            return self.constant(torch.tensor([int(size)]))
        if size in self._symbols:
            return built(self.builder.size(*self._symbols[size]), (1,), torch.int64)
        name = type(size).__name__
        if name in _SIZE_OPS:
            return combine(self, _SIZE_OPS[name], map(self._size, size.args))
        if name in ("Mod", "PythonMod"):
            a, b = map(self._size, size.args)
            return self.binary("sub", a, self.binary("mul", self.binary("div", a, b), b))
        if name in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 0:
            return combine(self, "mul", [self._size(size.args[0])] * int(size.args[1]))
        raise Unsupported(f"it needs the size {size}, which is not integer arithmetic")

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        dtype = self.compute_type(dtype)
        if x.dtype == dtype:
            return x
        if x.constant is not None:
            # Under a precision, constants fold in float32 and narrow as the engine takes them.
            held = torch.float32 if dtype == self.builder.precision else dtype
            return self.constant(_converted(x.constant, held))
        if dtype == torch.bool:
            return self.unary("not", self.binary("eq", x, 0))
        return built(self.builder.cast(x, dtype), x.shape, dtype)

    def quantize(self, x: Value, grid: Grid) -> Value:
        return built(self.builder.quantize(x, grid), x.shape, grid.dtype)

    def dequantize(self, x: Value, grid: Grid, dtype: torch.dtype) -> Value:
        dtype = self.compute_type(dtype)
        make = functools.partial(self.builder.dequantize, x, grid, dtype)
        stored = None if x.constant is None else Compressed(x.constant, x.shape, grid)
        return Value(make, x.shape, dtype, source=(x, grid), compressed=stored)

    def decompress(self, weight: Compressed, dtype: torch.dtype) -> Value:
        dtype = self.compute_type(dtype)
        if not weight.swapped:
            make = functools.partial(self.builder.decompress, weight, dtype)
            return Value(make, weight.shape, dtype, compressed=weight)
        stored = self.decompress(weight.transposed(), dtype)
        make = functools.partial(self.builder.transpose, stored, [1, 0])
        return Value(make, weight.shape[::-1], dtype, compressed=weight)

    def unary(self, op: str, x: Value) -> Value:
        check_op(self.builder, "unary", op)
        return built(self.builder.unary(op, x), x.shape, x.dtype)

    def binary(self, op: str, a: Operand, b: Operand) -> Value:
        """One operand may be a number, which takes the other's dtype."""
        check_op(self.builder, "binary", op)
        dtype = next(x.dtype for x in (a, b) if isinstance(x, Value))
        a, b = self._aligned(self.value(a, dtype), self.value(b, dtype))
        if (
            op in _INDEX_OPS
            and dtype == torch.int64
            and a.constant is not None
            and b.constant is not None
        ):
            return self.constant(_INDEX_OPS[op](a.constant, b.constant))
        result = torch.bool if op in ("eq", "lt") else dtype
        return built(self.builder.binary(op, a, b), broadcast_shape(a.shape, b.shape), result)

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        dtype = next((x.dtype for x in (a, b) if isinstance(x, Value)), self.dtype)
        operands = self._aligned(condition, self.value(a, dtype), self.value(b, dtype))
        shape = broadcast_shape(*(x.shape for x in operands))
        return built(self.builder.where(*operands), shape, dtype)

    def matmul(self, a: Value, b: Value) -> Value:
        a, b = self._aligned(a, b)
        shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return self.emit(self.builder.matmul, shape, a, b)

    def _aligned(self, *xs: Value) -> list[Value]:
        rank = max(x.rank for x in xs)
        return [self.reshape(x, (1,) * (rank - x.rank) + x.shape) for x in xs]

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> Value:
        check_op(self.builder, "reduce", op)
        if x.rank == 0:
            return x
        axes = sorted(axis % x.rank for axis in axes)
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return built(self.builder.reduce(op, x, axes), shape, x.dtype)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        shape = tuple(map(simplest, shape))
        if shape == x.shape:
            return x

        def new_axis(axis: int) -> int | None:
            places = {(math.prod(shape[:i]), n): i for i, n in reversed(list(enumerate(shape)))}
            return places.get((math.prod(x.shape[:axis]), x.shape[axis]))

        folded = (
            self._rearranged(x, lambda t: t.reshape(shape), new_axis) if is_static(*shape) else None
        )
        return folded or self.emit(self.builder.reshape, shape, x, self.sizes(shape))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        order = [axis % x.rank for axis in order]
        if order == sorted(order):
            return x
        if x.compressed and x.source is None and x.rank == 2:
            return self.decompress(x.compressed.transposed(), x.dtype)
        folded = self._rearranged(x, lambda t: t.permute(order), order.index)
        return folded or self.emit(self.builder.transpose, [x.shape[i] for i in order], x, order)

    def swap(self, x: Value, a: int, b: int) -> Value:
        order = list(range(x.rank))
        if order:
            order[a], order[b] = order[b], order[a]
        return self.transpose(x, order)

    def _rearranged(
        self, x: Value, move: Callable[[Tensor], Tensor], new_axis: Callable[[int], int | None]
    ) -> Value | None:
        """Rearrange a constant now, also behind a DQ, so that the DQ stays next to its user."""
        if x.constant is not None:
            return self.constant(move(x.constant))
        if x.source is None or x.source[0].constant is None:
            return None
        integers, grid = x.source[0].constant, x.source[1]
        axis = None if grid.axis is None else new_axis(grid.axis)
        if axis is None and grid.axis is not None:
            return None
        moved = self.constant(move(integers))
        return self.dequantize(moved, dataclasses.replace(grid, axis=axis), x.dtype)

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        x = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        if x.shape == tuple(shape):
            return x
        return self.emit(self.builder.expand, shape, x, self.sizes(shape))

    def slice(self, x: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
        axis, start, length = axis % x.rank, simplest(start), simplest(length)
        if start == 0 and length == x.shape[axis]:
            return x
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        if length == 0:
            raise Unsupported("it makes an empty tensor")
        first, count = self.sizes([start, length])
        return self.emit(self.builder.slice, shape, x, axis, first, count, step)

    def concat(self, xs: Sequence[Value], axis: int) -> Value:
        if len(xs) == 1:
            return xs[0]
        axis, shape = axis % xs[0].rank, list(xs[0].shape)
        shape[axis] = sum(x.shape[axis] for x in xs)
        return built(self.builder.concat(xs, axis), shape, xs[0].dtype)

    def gather(self, x: Value, indices: Value | Tensor, axis: int) -> Value:
        axis = axis % x.rank
        indices = self.constant(indices) if isinstance(indices, Tensor) else indices
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return self.emit(self.builder.gather, shape, x, self.cast(indices, torch.int64), axis)

    def positions(self, shape: Sequence[Size], axis: int) -> Value:
        """Each element's index along an axis, in a tensor that broadcasts to `shape`."""
        return self.reshape(self.arange(shape[axis]), along(shape, axis, shape[axis], 1))

    def pad(self, x: Value, before: Sequence[int], after: Sequence[int], value: float) -> Value:
        """The amounts are for the last axes."""
        before, after = ([0] * (x.rank - len(side)) + list(side) for side in (before, after))
        if not any(before + after):
            return x
        shape = [sum(parts) for parts in zip(before, x.shape, after, strict=True)]
        return self.emit(self.builder.pad, shape, x, before, after, value)

    def arange(self, length: Size) -> Value:
        if is_static(length):
            return self.constant(torch.arange(length))
        return built(self.builder.arange(self._size(length)), (length,), torch.int64)


def flattened(net: Network, x: Value) -> Value:
    return net.reshape(x, [math.prod(x.shape)])


def combine(net: Network, op: str, xs: Iterable[Value]) -> Value:
    """A binary op over any number of operands, from left to right."""
    return functools.reduce(functools.partial(net.binary, op), xs)


def built(handle: object, shape: Sequence[Size], dtype: torch.dtype) -> Value:
    return Value(lambda: handle, tuple(map(simplest, shape)), dtype)
