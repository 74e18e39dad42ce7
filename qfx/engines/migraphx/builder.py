"""Builds a MIGraphX program whose Q/DQ pairs MIGraphX's `simplify_qdq` turns into int8 kernels.

That pass looks for a `convolution` or a `dot` on two `dequantizelinear`s of int8 tensors. It needs
each to have a zero point, and a scale that is a true scalar or a vector over the output's channels.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qfx.converters.builder import Builder, Size, Value, Window
from qfx.converters.network import Network, broadcast_shape
from qfx.engines.migraphx.binding import DTYPES, Handle, Program
from qfx.ir.numbers import blocks
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.formats import FLOAT8
from qfx.ir.numbers.grid import Grid
from qfx.ir.types import Runtime

_RENAMED = {"round": "nearbyint", "eq": "equal", "lt": "less"}
_RENAMED |= {"and": "logical_and", "or": "logical_or"}
_AVERAGE, _MAX = 0, 1
_INTEGERS = Grid.whole(torch.int8, torch.tensor(1.0))
_ENDS_EPILOGUE = {"quantizelinear", "convolution", "convolution_backwards", "dot", "pooling"}
_ENDS_EPILOGUE |= {"concat", "gather", "softmax", "topk"}
_ENDS_EPILOGUE |= {f"scatter_{op}" for op in ("none", "add", "mul", "min", "max")}
_ENDS_EPILOGUE |= {f"reduce_{op}" for op in ("sum", "mean", "min", "max")}
Op = tuple[str, dict[str, list[int]]]
_OPAQUE_VIEW: list[Op] = [
    ("unsqueeze", {"axes": [0]}),
    ("step", {"axes": [0], "steps": [2]}),
    ("squeeze", {"axes": [0]}),
]
"""A view of a whole tensor, which launches nothing and which no pass sees through.

The kernel before it writes the tensor as it is, and `simplify_qdq` keeps a Q/DQ pair around it.
"""


@dataclasses.dataclass(eq=False)
class Instruction:
    op: str
    inputs: list["Instruction"]
    operands: tuple["Operand", ...]
    attributes: dict[str, Runtime]
    label: str
    in_epilogue: bool = False
    """Whether it is an int8 convolution, or can be computed in the kernel of one."""


Operand = Value | Instruction


def _dequantized_with(x: Operand, grid: Grid) -> bool:
    return isinstance(x, Value) and x.source is not None and x.source[1].same_as(grid)


def _commutes(made: Instruction, grid: Grid) -> bool:
    """Whether a Q can move before this data-movement op, nearer the kernel it can fuse with."""
    if grid.axis is not None or not all(isinstance(x, Value) for x in made.operands):
        return False
    picks = made.op in ("concat", "slice") or made.attributes.get("mode") == _MAX
    exact = picks and all(_dequantized_with(x, grid) for x in made.operands)
    return exact or made.op in ("reshape", "transpose")


class MIGraphXBuilder(Builder[Instruction, Program]):
    """The library sees nothing before `finish`, so dry runs are cheap. Shapes are static.

    MIGraphX has no rank 0, so such a tensor has the sizes (1,).
    """

    name = "MIGraphX"
    floats = (torch.float32, torch.float16, torch.bfloat16)
    for_ref = False
    float8 = FLOAT8

    def __init__(self, precision: torch.dtype | None = None) -> None:
        self.precision = precision
        self._instructions: dict[Instruction, int] = {}
        self._numbers: dict[str, Instruction] = {}
        # These get an opaque view: always, or if they have more than one reader.
        self._written: set[Instruction] = set()
        self._written_if_shared: set[Instruction] = set()

    def add(self, op: str, *operands: Operand, **attributes: object) -> Instruction:
        inputs = [x.handle if isinstance(x, Value) else x for x in operands]
        joins = op not in _ENDS_EPILOGUE and any(x.in_epilogue for x in inputs)
        made = Instruction(op, inputs, operands, attributes, self.label, joins)
        self._instructions[made] = len(self._instructions)
        return made

    def _end_epilogues(self, *xs: Value) -> None:
        """A reduction or a concat would fuse these ops into itself, and read int32 accumulators."""
        self._written.update(x.handle for x in xs if x.handle.in_epilogue)

    def _type(self, dtype: torch.dtype) -> int:
        if dtype not in DTYPES:
            raise self.lacks(f"{dtype} tensors")
        return DTYPES.index(dtype)

    def input(self, name: str, shape: Sequence[Size], dtype: torch.dtype) -> Instruction:
        self._type(dtype)
        return self.add("@param", name=name, sizes=shape or (1,), dtype=dtype)

    def constant(self, tensor: Tensor) -> Instruction:
        self._type(tensor.dtype)
        return self._literal(torch.atleast_1d(tensor))

    def _literal(self, tensor: Tensor) -> Instruction:
        """MIGraphX finds no two infinities equal, so it would work out a mask once a layer."""
        made = self.add("@literal", tensor=tensor)
        if tensor.numel() != 1:
            return made
        return self._numbers.setdefault(f"{tensor.tolist()} {tensor.dtype}", made)

    def finish(self, outputs: Sequence[Value]) -> Program:
        results = [self.add("contiguous", x) for x in outputs]
        readers = collections.Counter(results)
        for one in reversed(self._instructions):
            if one in readers:
                readers.update(set(one.inputs))
        program, made = Program(), dict[Instruction, Handle]()
        for one in self._instructions:
            self.label = one.label
            if one.op == "@param":
                made[one] = program.add_parameter(**one.attributes)
            elif one in readers and one.op == "@literal":
                made[one] = program.add_literal(**one.attributes)
            elif one in readers:
                made[one] = program.add(one.op, [made[x] for x in one.inputs], one.attributes)
                shared = one in self._written_if_shared and readers[one] > 1
                if shared or one in self._written:
                    for op, attributes in _OPAQUE_VIEW:
                        made[one] = program.add(op, [made[one]], attributes)
        program.add_return([made[x] for x in results])
        return program

    def _broadcast(self, x: Operand, shape: Sequence[Size], axis: int | None = None) -> Instruction:
        """Broadcast as PyTorch does, or a vector along an axis."""
        if axis is not None:
            return self.add("broadcast", x, axis=axis, out_lens=shape)
        if isinstance(x, Value) and x.shape == tuple(shape):
            return x.handle
        return self.add("multibroadcast", x, out_lens=shape or (1,))

    def _filled(self, data: Tensor, shape: Sequence[Size], axis: int | None = None) -> Instruction:
        return self._broadcast(self._literal(data), shape, axis)

    def _convert(self, x: Operand, source: torch.dtype, dtype: torch.dtype) -> Instruction:
        if source == dtype:
            return x.handle if isinstance(x, Value) else x
        return self.add("convert", x, target_type=self._type(dtype))

    def _qparams(
        self, grid: Grid, shape: Sequence[Size], dtype: torch.dtype | None = None
    ) -> list[Instruction]:
        """Scales stay in float32, since the product of two is too small for float16."""
        self._type(grid.dtype)
        parts = grid.scale, grid.zero_point.to(dtype or grid.dtype)
        return [self._filled(part, shape, grid.axis) for part in parts]

    def quantize(self, x: Value, grid: Grid) -> Instruction:
        if x.source and _dequantized_with(x, grid):
            return x.source[0].handle
        if _commutes(made := x.handle, grid):
            moved = [self.quantize(operand, grid) for operand in made.operands]
            return self.add(made.op, *moved, **made.attributes)
        if x.source is None:  # A kernel that wrote floats too could not join a convolution.
            self._written_if_shared.add(made)
        # If a Q's input has a second reader, `simplify_qdq` would give that one rounded values too.
        source = self.add("contiguous", self.cast(x, torch.float32))
        if x.dtype == torch.float16 and grid.zero_point.any():
            # After float16, `propagate_precision` strips the rounding from a Q with a zero point.
            scale, zero_point = self._qparams(grid, x.shape, torch.float32)
            steps = self.add("nearbyint", self.add("div", source, scale))
            source = self.add("add", steps, zero_point)
            grid = dataclasses.replace(_INTEGERS, dtype=grid.dtype)
        return self.add("quantizelinear", source, *self._qparams(grid, x.shape))

    def _dequantize(
        self, x: Value, grid: Grid, dtype: torch.dtype, through: Sequence[Op] = ()
    ) -> Instruction:
        integers = x.handle
        if grid.dtype == torch.uint8:  # MIGraphX has no uint8 kernels, so shift into int8.
            shift = dataclasses.replace(_INTEGERS, zero_point=torch.tensor(-128))
            integers = self.quantize(x, shift)
            grid = dataclasses.replace(grid, zero_point=grid.zero_point - 128, dtype=torch.int8)
        for op, attributes in through:
            integers = self.add(op, integers, **attributes)
        result = self.add("dequantizelinear", integers, *self._qparams(grid, x.shape))
        return self._convert(result, torch.float32, dtype)

    def dequantize(self, x: Value, grid: Grid, dtype: torch.dtype) -> Instruction:
        if grid.axis is None:
            return self._dequantize(x, grid, dtype, _OPAQUE_VIEW if x.constant is None else ())
        # `simplify_qdq` takes any vector of the right length for the output channels' scales, even
        # one along another axis. So only `_gemm_operand` shows it a per-channel DQ.
        scale, zero_point = self._qparams(grid, x.shape, torch.float32)
        steps = self.add("sub", self.cast(x, torch.float32), zero_point)
        return self._convert(self.add("mul", steps, scale), torch.float32, dtype)

    def decompress(self, weight: Compressed, dtype: torch.dtype) -> Instruction:
        """What follows `unpack_int4` is not folded, so that it can join the product's kernel."""
        grid, shape = weight.grid, weight.shape
        if grid.format.packed and shape and shape[-1] % 2 == 0:
            data = self._literal(weight.data.view(grid.format.storage))
            integers = self.add("unpack_int4", data, axis=-1)
        else:
            integers = self.constant(weight.values())

        def spread(part: Tensor) -> Instruction:
            if grid.axis is None or not grid.block:
                return self._filled(part, shape, grid.axis)
            if shape[grid.axis] % grid.block:
                return self._literal(blocks.spread(part, shape, grid.axis, grid.block))
            sizes = (*part.shape[: grid.axis + 1], grid.block, *part.shape[grid.axis + 1 :])
            repeated = self._filled(part.unsqueeze(grid.axis + 1), sizes)
            return self.add("reshape", repeated, dims=shape)

        scale, zero_point = grid.scale.to(dtype), grid.zero_point.to(grid.format.storage)
        if not torch.equal(scale.float(), grid.scale):
            scale = grid.scale
        result = self.add("dequantizelinear", integers, spread(scale), spread(zero_point))
        return self._convert(result, scale.dtype, dtype)

    def _gemm_operand(self, x: Value, output_axis: int | None = None) -> Operand:
        """An operand of a convolution or a matrix product."""
        if x.source is not None and x.source[1].axis in (None, output_axis):
            return self._dequantize(*x.source, x.dtype)
        return x

    def cast(self, x: Value, dtype: torch.dtype) -> Instruction:
        """MIGraphX merges `convert`s and moves them across other ops, so none may truncate."""
        if x.dtype == torch.bool:
            ends = (self._filled(torch.tensor(n, dtype=dtype), x.shape) for n in (1, 0))
            return self.add("where", x, *ends)
        if dtype.is_floating_point or not x.dtype.is_floating_point:
            return self._convert(x, x.dtype, dtype)
        negative = self._test("less", x, self._filled(torch.zeros((), dtype=x.dtype), x.shape))
        whole = self.add("where", negative, self.add("ceil", x), self.add("floor", x))
        return self._convert(whole, x.dtype, dtype)

    def unary(self, op: str, x: Value) -> Instruction:
        return self.add(_RENAMED.get(op, op), x)

    def trigonometric(self, op: str, x: Value) -> Instruction:
        return self.add(op, x)

    def bitwise_and(self, a: Value, b: Value) -> Instruction:
        return self.add("bitwise_and", a, b)

    def _last_kept_in_kernel(self, *xs: Value) -> list[Operand]:
        """Of two quantized operands, keep the later one's Q/DQ in its producer's epilogue."""
        sources = [x.source for x in xs if x.source and x.source[1].axis is None]
        if len(sources) < len(xs) or any(integers.constant is not None for integers, _ in sources):
            return list(xs)
        last = max(sources, key=lambda source: self._instructions[source[0].handle])
        self._written_if_shared.add(last[0].handle)
        # `simplify_qdq` keeps a Q/DQ pair around a `contiguous`, and the next pass drops that.
        kept = self._dequantize(*last, xs[0].dtype, [("contiguous", {})])
        return [kept if x.source is last else x for x in xs]

    def binary(self, op: str, a: Value, b: Value) -> Instruction:
        shape = broadcast_shape(a.shape, b.shape)
        x, y = (self._broadcast(z, shape) for z in self._last_kept_in_kernel(a, b))
        if op == "eq" and a.dtype.is_floating_point:
            # MIGraphX's `equal` allows for rounding, and tells infinity from itself.
            unequal = self._test("less", x, y)
            for other in (self._test("less", y, x), self._test("isnan", x), self._test("isnan", y)):
                unequal = self.add("logical_or", unequal, other)
            return self.add("not", unequal)
        if op in ("min", "max") and a.dtype.is_floating_point and b.constant is not None:
            # The MLIR fusion takes a clip into a convolution's kernel, but not a min or a max.
            infinity = torch.tensor(math.inf if op == "max" else -math.inf, dtype=a.dtype)
            end = self._filled(infinity, shape)
            return self.add("clip", x, *((y, end) if op == "max" else (end, y)))
        if op == "div" and a.dtype == torch.int64:  # A GPU holds these as floats.
            x, y = (self._convert(z, a.dtype, torch.float64) for z in (x, y))
            quotient = self.add("div", self.add("sub", x, self.add("mod", x, y)), y)
            return self._convert(self.add("nearbyint", quotient), torch.float64, a.dtype)
        return (self._test if op in ("eq", "lt") else self.add)(_RENAMED.get(op, op), x, y)

    def _test(self, op: str, *operands: Operand) -> Instruction:
        """Comparisons give 0 and 1 in their operands' type."""
        return self.add("convert", self.add(op, *operands), target_type=self._type(torch.bool))

    def where(self, condition: Value, a: Value, b: Value) -> Instruction:
        shape = broadcast_shape(condition.shape, a.shape, b.shape)
        return self.add("where", *(self._broadcast(x, shape) for x in (condition, a, b)))

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> Instruction:
        self._end_epilogues(x)
        result = self.add(f"reduce_{op}", x, axes=axes)
        if op in ("sum", "mean") or not x.dtype.is_floating_point:
            return result
        # MIGraphX starts from the lowest finite number, so its max of only -inf would be finite.
        end = torch.tensor(-math.inf if op == "max" else math.inf, dtype=x.dtype)
        inside = self.add("greater" if op == "max" else "less", x, self._filled(end, x.shape))
        found = self._convert(self.add("reduce_max", inside, axes=axes), x.dtype, torch.bool)
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return self.add("where", found, result, self._filled(end, shape))

    def softmax(self, x: Value, axis: int) -> Instruction:
        return self.add("softmax", x, axis=axis)

    def top_k(self, x: Value, k: int | Value, axis: int, largest: bool) -> Instruction:
        """On `ref`, the threads that sort the rows share one buffer, so each row gets an op."""
        if self.for_ref and (count := math.prod(x.shape) // x.shape[axis]) > 1:
            net = Network(self)
            last = net.swap(x, axis, -1)
            rows = net.reshape(last, (count, x.shape[axis]))
            found = [self.top_k(net.slice(rows, 0, i, 1), k, 1, largest) for i in range(count)]
            joined = self.add(
                "reshape", self.add("concat", *found, axis=0), dims=(*last.shape[:-1], k)
            )
            return net.swap(
                Value(lambda: joined, (*last.shape[:-1], k), torch.int64), axis, -1
            ).handle
        both = self.add("topk", self.add("contiguous", x), k=k, axis=axis, largest=largest)
        return self.add("get_tuple_elem", both, index=1)

    def matmul(self, a: Value, b: Value) -> Instruction:
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
        right = self._broadcast(self._gemm_operand(b, b.rank - 1), batch + b.shape[-2:])
        return self.add("dot", self._broadcast(self._gemm_operand(a), batch + a.shape[-2:]), right)

    def _biased(self, x: Instruction, bias: Value | None, shape: Sequence[int]) -> Instruction:
        return x if bias is None else self.add("add", x, self._broadcast(bias, shape, 1))

    def conv(
        self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
    ) -> Instruction:
        operands = self._gemm_operand(x), self._gemm_operand(weight, 0)
        options = {"stride": window.stride, "dilation": window.dilation, "group": groups}
        result = self.add("convolution", *operands, padding=window.before + window.after, **options)
        result.in_epilogue = bool(x.source and weight.source)
        shape = (x.shape[0], weight.shape[0], *window.counts(x.shape[2:]))
        return self._biased(result, bias, shape)

    def conv_transpose(
        self, x: Value, weight: Value, bias: Value | None, window: Window, groups: int
    ) -> Instruction:
        even = list(map(min, window.before, window.after))  # MIGraphX crops both ends alike.
        options = {"stride": window.stride, "dilation": window.dilation, "group": groups}
        result = self.add("convolution_backwards", x, weight, padding=even, **options)
        axes = zip(x.shape[2:], *dataclasses.astuple(window), strict=True)
        sizes = [(n - 1) * s + d * (k - 1) + 1 - a - b for n, k, s, a, b, d in axes]
        if window.before != window.after:
            starts = [before - cut for before, cut in zip(window.before, even, strict=True)]
            ends = [start + size for start, size in zip(starts, sizes, strict=True)]
            result = self.add("slice", result, axes=[*range(2, x.rank)], starts=starts, ends=ends)
        return self._biased(result, bias, (x.shape[0], weight.shape[1] * groups, *sizes))

    def _pool(self, x: Operand, window: Window, **options: object) -> Instruction:
        options |= {"lengths": window.kernel, "stride": window.stride, "dilations": window.dilation}
        return self.add("pooling", x, padding=window.before + window.after, **options)

    def max_pool(self, x: Value, window: Window) -> Instruction:
        if max(window.dilation) > 1:  # `rewrite_pooling` mishandles the padding of these.
            return self._pool(*self._padded(x, window, -math.inf), mode=_MAX)
        return self._pool(x, window, mode=_MAX)

    def avg_pool(self, x: Value, window: Window, count_padding: bool) -> Instruction:
        if not count_padding or window.before == window.after:
            return self._pool(x, window, mode=_AVERAGE, count_include_pad=count_padding)
        # MIGraphX counts no more padding after an axis than before it.
        return self._pool(*self._padded(x, window, 0), mode=_AVERAGE)

    def _padded(self, x: Value, window: Window, value: float) -> tuple[Instruction, Window]:
        none = (0,) * (x.rank - 2)
        padded = self.pad(x, (0, 0, *window.before), (0, 0, *window.after), value)
        return padded, dataclasses.replace(window, before=none, after=none)

    def reshape(self, x: Value, shape: Sequence[int | Value]) -> Instruction:
        return self.add("reshape", x, dims=shape or (1,))

    def transpose(self, x: Value, order: Sequence[int]) -> Instruction:
        return self.add("transpose", x, permutation=order)

    def expand(self, x: Value, shape: Sequence[int | Value]) -> Instruction:
        return self._broadcast(x, shape)

    def slice(self, x: Value, axis: int, start: Size, length: Size, step: int) -> Instruction:
        end = start + (length - 1) * step + 1
        result = self.add("slice", x, axes=[axis], starts=[start], ends=[end])
        return result if step == 1 else self.add("step", result, axes=[axis], steps=[step])

    def concat(self, xs: Sequence[Value], axis: int) -> Instruction:
        self._end_epilogues(*xs)
        return self.add("concat", *xs, axis=axis)

    def gather(self, x: Value, indices: Value, axis: int) -> Instruction:
        # Indices that are all one broadcast number would count as a scalar, and lose their axes.
        result = self.add("gather", x, self.add("contiguous", indices), axis=axis)
        if indices.rank:
            return result
        return self.add("reshape", result, dims=x.shape[:axis] + x.shape[axis + 1 :] or (1,))

    def scatter(self, op: str, x: Value, indices: Value, updates: Value, axis: int) -> Instruction:
        """Unless told to skip them, it writes wherever indices that are out of range point."""
        operands = (self.add("contiguous", operand) for operand in (x, indices, updates))
        name = f"scatter_{'none' if op == 'set' else op}"
        return self.add(name, *operands, axis=axis, skip_out_of_bounds=True)

    def pad(
        self, x: Value, before: Sequence[int], after: Sequence[int], value: float
    ) -> Instruction:
        """MIGraphX folds its own `pad` into a convolution or a max pool, whatever the value."""
        result, shape, filling = x.handle, list(x.shape), torch.tensor(value).to(x.dtype)
        for axis, amounts in enumerate(zip(before, after, strict=True)):
            sizes = ([*shape[:axis], amount, *shape[axis + 1 :]] for amount in amounts)
            first, last = ([self._filled(filling, s)] if s[axis] else [] for s in sizes)
            if first or last:
                result = self.add("concat", *first, result, *last, axis=axis)
                shape[axis] += sum(amounts)
        return result

    def layer_norm(self, x: Value, weight: Value, bias: Value, eps: float) -> Instruction:
        """In float32, since the squares of a transformer's activations overflow float16."""
        axes = list(range(x.rank - weight.rank, x.rank))

        def mean(y: Instruction) -> Instruction:
            return self._broadcast(self.add("reduce_mean", y, axes=axes), x.shape)

        wide = self.cast(x, torch.float32)
        centred = self.add("sub", wide, mean(wide))
        variance = mean(self.add("mul", centred, centred))
        variance = self.add("add", variance, self._filled(torch.tensor(eps).float(), x.shape))
        result = self.add("div", centred, self.add("sqrt", variance))
        result = self._convert(result, torch.float32, x.dtype)
        result.in_epilogue = False
        result = self.add("mul", result, self._broadcast(weight, x.shape))
        return self.add("add", result, self._broadcast(bias, x.shape))
