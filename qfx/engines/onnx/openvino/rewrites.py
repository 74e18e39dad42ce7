"""A rewrite for each of OpenVINO's faults. One that it has fixed can be deleted alone.

A rewrite stands around some of the builder's primitives. It gets the builder, the primitive as
`emit`, and its arguments. They apply in this file's order. `tests/engines/openvino/examples.py` has
models for each, under its name.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

import torch

from qfx.converters.builder import Value, Window
from qfx.converters.network import Network, is_static
from qfx.engines.onnx.builder import TYPES
from qfx.engines.onnx.openvino.facts import Fact
from qfx.engines.onnx.openvino.forms import Forms
from qfx.ir.numbers.grid import Grid
from qfx.ir.types import Function as Emit
from qfx.ir.types import Runtime

REWRITES = collections.defaultdict[str, dict[str, Emit]](dict)
"""For each primitive, its rewrites by name."""

_VECTOR = 64  # Bytes, with AVX-512.
_LEAST_SCALE = torch.finfo(torch.float32).eps


def _around(*primitives: str) -> Callable[[Emit], Emit]:
    def register(rewrite: Emit) -> Emit:
        for primitive in primitives:
            REWRITES[primitive][rewrite.__name__] = rewrite
        return rewrite

    return register


def _is(name: str, like: Value, dtype: torch.dtype | None = None) -> Value:
    return Value(lambda: name, like.shape, dtype or like.dtype)


def _from_zero(x: Value) -> bool:
    """Whether the engine holds `x` as integers whose zero point is 0."""
    grid = x.source[1] if x.source else None
    return grid is not None and grid.dtype == torch.uint8 and not grid.zero_point.any()


def _is_vector(x: Value) -> bool:
    return x.constant is not None and x.constant.numel() > 1


def _along_rows(x: Value, axes: Sequence[int]) -> bool:
    return x.rank == 3 and list(axes) == [2]


@_around("quantize")
def wide_q(b: Forms, emit: Emit, x: Value, grid: Grid) -> str:
    """It drops a Q of 16 bits, and so its saturation."""
    if grid.format.bits > 8 and grid.axis is None:
        x = _is(b.activation("clip", x, *map(float, grid.limits(x.shape))), x)
    return emit(x, grid)


@_around("quantize")
def empty_range(b: Forms, emit: Emit, x: Value, grid: Grid) -> str:
    """It moves arithmetic into the ends of a Q's range, and fails if they then meet."""
    return emit(b.apart(x) if grid.scale.min() < _LEAST_SCALE else x, grid)


@_around("quantize")
def fused_into_q(b: Forms, emit: Emit, x: Value, grid: Grid) -> str:
    """Such a Q reads only the first channel's constant. Two after a concatenation crash it."""
    if not (b.has(x, Fact.UNFUSABLE) or b.is_rejoined(x)):
        return emit(x, grid)
    if b.has(x, Fact.ACTIVATED):  # Unlike a barrier, this joins a kernel.
        return emit(_is(b.node("LeakyRelu", x, alpha=1.0), x), grid)
    return emit(b.apart(x), grid)


@_around("concat")
def joined_slices(b: Forms, emit: Emit, xs: Sequence[Value], axis: int) -> str:
    """It moves a Q up through this, and then cannot slice the joined zero points."""
    return b.noted(emit(xs, axis), Fact.UNFUSABLE, any(b.is_from(x, "Slice") for x in xs))


@_around("layer_norm")
def negative_norm(b: Forms, emit: Emit, x: Value, weight: Value, bias: Value, eps: float) -> str:
    """With no shift for each channel after it, a negative factor turns the next Q's range."""
    negative = weight.constant is not None and bool((weight.constant < 0).any())
    even = negative and bias.constant is not None and len(bias.constant.unique()) == 1
    return b.noted(emit(x, weight, bias, eps), Fact.UNFUSABLE, even)


@_around("conv_transpose")
def transposed_in_float(b: Forms, emit: Emit, *args: Runtime) -> str:
    """For some sizes it falls back on a float kernel, and then scales and adds separately."""
    return b.noted(emit(*args), Fact.SUMS | Fact.UNFUSABLE)


@_around("linear")
def one_weight(b: Forms, emit: Emit, x: Value, weight: Value, bias: Value | None) -> str:
    """It fails to compile some products by a matrix of one element."""
    if weight.shape != (1, 1):
        return emit(x, weight, bias)
    product = b.node("Mul", x, weight)
    return product if bias is None else b.node("Add", product, bias)


@_around("linear")
def chained_products(b: Forms, emit: Emit, x: Value, weight: Value, bias: Value | None) -> str:
    """It fuses a chain of products of rank 2, and then may lose a bias or a zero point."""
    if x.rank > 2 or not is_static(*weight.shape) or weight.compressed or b.is_conv(x, weight):
        return emit(x, weight, bias)
    stack = b.node("Reshape", b.first(x), b.vector([1, -1, weight.shape[0]]))
    result = emit(Value(lambda: stack, (1, *x.shape), x.dtype), weight, bias)
    if bias is None or (bias.constant is not None and not bias.constant.any()):
        result = b.barrier(result)  # Or else it would take the two reshapes away.
    return b.node("Reshape", result, b.vector([-1, weight.shape[1]]))


@_around("conv")
def channel_multiplier(b: Forms, emit: Emit, x: Value, weight: Value, *rest: Runtime) -> str:
    """Its kernel for several results from each channel is wrong at some sizes and thread counts."""
    (bias, window, groups), outputs = rest, weight.shape[0]
    if not (x.source and weight.shape[1] == 1 < groups != outputs and is_static(groups)):
        return emit(x, weight, *rest)
    channels = b.constant(torch.arange(x.shape[1]).repeat_interleave(outputs // groups))
    repeated = b.node("Gather", x, channels, axis=1)
    x = Value(lambda: repeated, (x.shape[0], outputs, *x.shape[2:]), x.dtype)
    return emit(x, weight, bias, window, outputs)


@_around("conv")
def depthwise_point(b: Forms, emit: Emit, x: Value, weight: Value, *rest: Runtime) -> str:
    """With dynamic shapes, its depthwise kernel is wrong for a window of one element."""
    bias, window, groups = rest
    point = weight.shape[:2] == (groups, 1) and groups > 1 and max(window.kernel) == 1
    if not (point and b.is_dynamic):
        return emit(x, weight, *rest)
    x = Network(b).pad(b.apart(x), window.before, window.after, 0)
    shape = b.vector([-1, *[1] * len(window.kernel)])
    factors = b.node("Reshape", b.apart(weight), shape)
    result = b.node("Mul", b.every(x.handle, window.stride), factors)
    if bias is not None:
        result = b.node("Add", result, b.node("Reshape", bias, shape))
    return b.barrier(result)


@_around("conv")
def grouped_volume(b: Forms, emit: Emit, x: Value, weight: Value, *rest: Runtime) -> str:
    """Its grouped 3-D kernel pads with 0, not the zero point. Its depthwise one is right."""
    _, window, groups = rest
    grouped = len(window.kernel) == 3 and groups > 1 and weight.shape[:2] != (groups, 1)
    padded = any(window.before + window.after) and not _from_zero(x)
    return emit(b.in_float(x) if grouped and padded else x, weight, *rest)


@_around("conv")
def stride_past_padding(b: Forms, emit: Emit, x: Value, weight: Value, *rest: Runtime) -> str:
    """It moves a pointwise conv's stride into those before it, and forgets their padding."""
    bias, window, groups = rest
    if max(window.kernel) > 1 or max(window.stride) == 1:
        return emit(x, weight, *rest)
    points = (op for op in b.ops() if op.op == "Conv" and max(op.attributes["kernel_shape"]) == 1)
    earlier = any(any(op.attributes["pads"]) or b.is_from(op.inputs[0], "Pad") for op in points)
    if not (earlier or any(window.before + window.after) or b.is_from(x, "Pad")):
        return emit(x, weight, *rest)
    every = dataclasses.replace(window, stride=(1,) * len(window.kernel))
    result = emit(x, weight, bias, every, groups)
    b.counted(result, x.shape[0], *window.counts(x.shape[2:]), *weight.shape)
    return b.every(result, window.stride)


@_around("reshape")
def new_last_axis(b: Forms, emit: Emit, x: Value, shape: Sequence[int | Value]) -> str:
    """It cannot move a product's per-channel scales past a new last axis, but tries to."""
    moves = b.has(x, Fact.SUMS) and tuple(shape[-1:]) == (1,) != x.shape[-1:]
    return emit(b.apart(x) if moves else x, shape)


@_around("reduce")
def infinite_extreme(b: Forms, emit: Emit, op: str, x: Value, axes: Sequence[int]) -> str:
    """It starts an extreme from a finite number, so its max of only -inf would be finite."""
    result, finite = emit(op, x, axes), b.has(x, Fact.INTEGERS | Fact.INT8_PRODUCT)
    if op in ("sum", "mean") or not x.dtype.is_floating_point or finite:
        return result
    end = b.constant(torch.tensor(-math.inf if op == "max" else math.inf))
    all_are = emit("min", _is(b.node("Equal", b.apart(x), end), x, torch.bool), axes)
    return b.barrier(b.node("Where", all_are, end, result))


@_around("binary")
def bounded_extreme(b: Forms, emit: Emit, op: str, x: Value, y: Value) -> str:
    """A finite bound hides what `infinite_extreme` mends, which saves three passes."""
    bounds = op in ("min", "max") and y.constant is not None and y.constant.isfinite().all()
    if bounds and (barrier := b.maker(x)) and barrier.op == "Max" and len({*barrier.inputs}) == 1:
        mends = b.maker(barrier.inputs[0])
        end = b.constants.get(mends.inputs[1]) if mends and mends.op == "Where" else None
        if mends and end is not None and end.tolist() == (-math.inf if op == "max" else math.inf):
            x = _is(mends.inputs[2], x)
    return emit(op, x, y)


@_around("reduce")
def reduced_integers(b: Forms, emit: Emit, op: str, x: Value, axes: Sequence[int]) -> str:
    """A reduction of integers goes wrong if it fuses the next op."""
    if x.dtype.is_floating_point:
        return emit(op, x, axes)
    wide = _is(b.cast(x, torch.float32), x, torch.float32)
    return b.node("Cast", emit(op, wide, axes), to=TYPES[x.dtype])


@_around("reduce")
def reduced_new_axis(b: Forms, emit: Emit, op: str, x: Value, axes: Sequence[int]) -> str:
    """It moves a new axis of size 1 past a reduction, and puts it in the wrong place."""
    moves = 1 in x.shape[min(axes) :] and b.is_from(x, "Reshape")
    return emit(op, b.apart(x) if moves else x, axes)


@_around("reduce")
def reduced_rows(b: Forms, emit: Emit, op: str, x: Value, axes: Sequence[int]) -> str:
    """Along the last of three axes, it misreads each constant that it fuses."""
    if not _along_rows(x, axes):
        return emit(op, x, axes)
    x = b.apart(x) if b.has(x, Fact.SUMS | Fact.UNFUSABLE | Fact.INTEGERS) else x
    return b.noted(emit(op, x, axes), Fact.NO_VECTORS)


@_around("reduce")
def summed_steps(b: Forms, emit: Emit, op: str, x: Value, axes: Sequence[int]) -> str:
    """Only its global pool adds up quantized values rightly."""
    pools = op == "mean" and x.rank == 4 and list(axes) == [2, 3]
    return emit(op, x if pools or op in ("min", "max") else b.in_float(x), axes)


@_around("reduce")
def fused_extreme(b: Forms, emit: Emit, op: str, x: Value, axes: Sequence[int]) -> str:
    """An extreme goes wrong if it fuses the next op."""
    return b.barrier(emit(op, x, axes)) if op in ("min", "max") else emit(op, x, axes)


@_around("matmul", "scores")
def product_of_activations(b: Forms, emit: Emit, x: Value, y: Value) -> str:
    """Its kernel misreads a fused constant that has a value for each channel."""
    return b.noted(emit(x, y), Fact.NO_VECTORS)


@_around("binary")
def fused_vector(b: Forms, emit: Emit, op: str, x: Value, y: Value) -> str:
    """Some kernels misread such a constant. With dynamic shapes, so does a linear layer's rows'."""
    if (vector := next(filter(_is_vector, (x, y)), None)) is None:
        return emit(op, x, y)
    by_row = b.is_dynamic and vector.shape[-1] == 1
    misread = Fact.NO_VECTORS | Fact.SUMS if by_row else Fact.NO_VECTORS
    return b.noted(
        emit(op, *(b.apart(z) if b.has(z, misread) else z for z in (x, y))), Fact.UNFUSABLE
    )


@_around("activation")
def rounded_bounds(b: Forms, emit: Emit, op: str, x: Value, *parameters: float) -> str:
    """It clamps integers, and so rounds the bounds."""
    return emit(op, b.in_float(x) if op == "clip" else x, *parameters)


@_around("gather")
def gathered_scales(b: Forms, emit: Emit, x: Value, indices: Value, axis: int) -> str:
    """It cannot move a scale that varies along the axis past a gather, but tries to."""
    stored = x.source and x.source[0].constant is not None
    return emit(x if stored else b.in_float(x), indices, axis)


@_around("gather")
def gathered_join(b: Forms, emit: Emit, x: Value, indices: Value, axis: int) -> str:
    """From joined vectors it picks an input, and leaves the output unwritten."""
    picks = x.rank == 1 and x.dtype != torch.bool and b.is_from(x, "Concat")
    return emit(b.apart(x) if picks else x, indices, axis)


@_around("take_along")
def dropped_slice(b: Forms, emit: Emit, x: Value, indices: Value, axis: int) -> str:
    """It drops a slice before this op, and then finds that the shapes differ."""
    if b.is_from(x, "Slice"):
        raise b.lacks("gather of single elements from a slice")
    return emit(x, indices, axis)


@_around("pad")
def padded_integers(b: Forms, emit: Emit, x: Value, *rest: Runtime) -> str:
    """It pads integers with 0, not the zero point."""
    return emit(x if rest[-1] == 0 and _from_zero(x) else b.apart(x), *rest)


@_around("max_pool", "avg_pool")
def pooled_columns(b: Forms, emit: Emit, x: Value, *rest: Runtime) -> str:
    """It takes the scales of a product's columns for those of channels, if they are as many."""
    return emit(b.apart(x) if b.is_from(x, "MatMul") else x, *rest)


@_around("avg_pool")
def shifted_padding(b: Forms, emit: Emit, x: Value, window: Window, count_padding: bool) -> str:
    """It moves any shift past the padding."""
    return emit(b.apart(x) if count_padding and not _from_zero(x) else x, window, count_padding)


@_around("avg_pool")
def small_pool(b: Forms, emit: Emit, x: Value, window: Window, count_padding: bool) -> str:
    """In int8 it fails in one dimension, and on less than a vector of data."""
    sizes = zip(x.shape[1:], (x.shape[1], *window.counts(x.shape[2:])), strict=True)
    small = x.rank == 3 or math.prod(min(p) for p in sizes if is_static(*p)) < _VECTOR
    return emit(b.in_float(x) if small else x, window, count_padding)


@_around("model")
def lone_stride(b: Forms, emit: Emit) -> Runtime:
    """It moves a lone pointwise conv's stride into the DQ, and then gets no int8 kernel."""
    readers = b.readers()
    for op in b.again():
        if op.op == "Conv" and len(readers[op.inputs[0]]) == 1:
            conv, stride = op.attributes, op.attributes.get("strides", (1,))
            if max(stride) > 1 and max(conv["kernel_shape"]) == 1 and not any(conv["pads"]):
                op.inputs[0], conv["strides"] = b.every(op.inputs[0], stride), (1,) * len(stride)
    return emit()


@_around("model")
def scaled_twice(b: Forms, emit: Emit) -> Runtime:
    """With dynamic shapes, it may apply a product's scale once for each use, as in `y * y`."""
    live = b.live_nodes() if b.is_dynamic else []
    uses = collections.Counter(name for op in live for name in op.inputs)
    products = (op.output for op in live if op.op.startswith(("MatMul", "Conv")))
    shared = {x for x in products if uses[x] > 1 and b.has(x, Fact.SUMS)}
    shared, apart = {x for x in shared if not b.has(x, Fact.FLOAT_SUMS)}, dict[str, str]()
    for op in b.again() if shared else ():
        for name in shared.intersection(op.inputs) - apart.keys():
            apart[name] = b.barrier(name)
        op.inputs[:] = [apart.get(name, name) for name in op.inputs]
    return emit()
