"""ONNX's ops, from opset 13 on, as PyTorch calls.

Each function takes the op's inputs by position and its attributes by keyword. An input that is
annotated `Numbers` must be known without the data, and arrives as a list.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NewType, TypeVar

import numpy as np
import torch
from onnx import helper
from torch import Tensor
from torch.nn import functional

from qfx.ir.types import Function, Runtime

Numbers = NewType("Numbers", list[Runtime])
Ints = Sequence[int]
Sizes = np.ndarray[tuple[int, ...], np.dtype[np.object_]]
"""What `Shape` gives: an array of Python objects, which may be symbolic sizes."""
Array = TypeVar("Array", Tensor, Sizes)


def _padding(
    x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> tuple[list[int], list[int]]:
    """The amounts before and after each spatial axis."""
    rank = len(kernel)
    if not auto_pad.startswith("SAME"):
        pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
        return list(pads[:rank]), list(pads[rank:])
    totals = [
        max(((size + stride - 1) // stride - 1) * stride + dilation * (k - 1) + 1 - size, 0)
        for size, k, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _last_first(before: Ints, after: Ints) -> list[int]:
    return [n for pair in reversed(list(zip(before, after, strict=True))) for n in pair]


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = weight.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    before, after = _padding(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    if before != after:
        x, before = functional.pad(x, _last_first(before, after)), [0] * rank
    return getattr(functional, f"conv{rank}d")(x, weight, bias, strides, before, dilations, group)


def pool(
    kind: str,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Tensor:
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    if kind == "avg" and set(dilations) != {1}:
        raise NotImplementedError("dilations")
    before, after = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    counted = {"count_include_pad": bool(count_include_pad)}
    options = counted if kind == "avg" else {"dilation": dilations}
    op = getattr(functional, f"{kind}_pool{rank}d")
    if before == after and all(2 * n <= k for n, k in zip(before, kernel_shape, strict=True)):
        return op(x, kernel_shape, strides, before, ceil_mode=bool(ceil_mode), **options)
    if ceil_mode:
        raise NotImplementedError("`ceil_mode` together with uneven padding")

    def padded(y: Tensor, filling: float) -> Tensor:
        y = functional.pad(y, _last_first(before, after), value=filling)
        return op(y, kernel_shape, strides, **options)

    if kind == "max":
        return padded(x, -math.inf)
    return padded(x, 0) if count_include_pad else padded(x, 0) / padded(torch.ones_like(x[:1]), 0)


def global_average_pool(x: Tensor) -> Tensor:
    return getattr(functional, f"adaptive_avg_pool{x.ndim - 2}d")(x, 1)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.t() if transA else a, b if transB else b.t()
    b = b if alpha == 1 else b * alpha
    c = c if c is None or beta == 1 else c * beta
    if c is None or c.shape == b.shape[:1]:
        return functional.linear(a, b, c)
    return functional.linear(a, b) + c


def batch_norm(
    x: Tensor,
    *statistics: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise NotImplementedError("training mode")
    gain, shift, mean, variance = statistics
    return functional.batch_norm(x, mean, variance, gain, shift, eps=epsilon)


def layer_norm(
    x: Tensor, *affine: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[axis:]
    gain, shift = (t if t is None or t.shape == shape else t.expand(shape)
                   for t in (*affine, None)[:2])  # fmt: skip
    return functional.layer_norm(x, shape, gain, shift, epsilon)


def clip(x: Tensor, low: Numbers | None = None, high: Numbers | None = None) -> Tensor:
    if low and high and low <= high:
        return functional.hardtanh(x, low[0], high[0])
    return x.clamp(low[0] if low else None, high[0] if high else None) if low or high else x


def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return functional.hardsigmoid(x)
    return functional.hardtanh(x * alpha + beta, 0, 1)


def divide(a: Tensor, b: Tensor | float) -> Tensor:
    floats = (a if isinstance(a, Tensor) else b).is_floating_point()
    return a / b if floats else torch.div(a, b, rounding_mode="trunc")


def dropout(
    x: Tensor, ratio: Tensor | None = None, training: Numbers | None = None, *, seed: int = 0
) -> Tensor:
    if training and training[0]:
        raise NotImplementedError("training mode")
    return x


def _reduction(op: Callable[[Tensor, list[int], bool], Tensor]) -> Function:
    def reduce(
        x: Tensor,
        given: Numbers | None = None,
        *,
        axes: Ints = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        if not (given or axes) and noop_with_empty_axes:
            return x
        return op(x, list(given or axes or range(x.ndim)), bool(keepdims))

    return reduce


def reshape(x: Tensor, shape: Numbers, *, allowzero: int = 0) -> Tensor:
    kept = [isinstance(n, int) and n == 0 and not allowzero for n in shape]
    return x.reshape([x.shape[i] if kept[i] else n for i, n in enumerate(shape)])


def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x: Array, axes: Numbers | None = None) -> Array:
    return x.squeeze(tuple(axes)) if axes else x.squeeze()


def unsqueeze(x: Array, axes: Numbers) -> Array:
    shape = list(x.shape)
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return x.reshape(shape)


def slice_(
    x: Array,
    starts: Numbers,
    ends: Numbers,
    axes: Numbers | None = None,
    steps: Numbers | None = None,
) -> Array:
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = axes[i] % x.ndim if axes else i, steps[i] if steps else 1
        if step < 0 and isinstance(x, Tensor):
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        x = x[(slice(None),) * axis + (slice(start, end, step),)]
    return x


def split(
    x: Tensor, sizes: Numbers | None = None, *, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    if not sizes:
        each = (x.shape[axis] + num_outputs - 1) // num_outputs
        sizes = Numbers([each] * (num_outputs - 1) + [x.shape[axis] - each * (num_outputs - 1)])
    bounds = [0, *itertools.accumulate(sizes)]
    return tuple(torch.ops.aten.slice(x, axis, *bounds[i : i + 2]) for i in range(len(sizes)))


def gather(x: Tensor, indices: Tensor | int, *, axis: int = 0) -> Tensor:
    if isinstance(indices, int):
        return x.select(axis, indices)
    return x[(slice(None),) * (axis % x.ndim) + (indices,)]


def pad(
    x: Tensor,
    pads: Numbers,
    filling: Numbers | None = None,
    axes: Numbers | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for i, axis in enumerate(axes or range(x.ndim)):
        before[axis], after[axis] = pads[i], pads[i + len(pads) // 2]
    if not any(before + after):
        return x
    if mode == "constant":
        return functional.pad(x, _last_first(before, after), value=filling[0] if filling else 0)
    if any(before[:2] + after[:2]):
        raise NotImplementedError(f"mode {mode!r} on the first two axes")
    own = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode]
    return functional.pad(x, _last_first(before[2:], after[2:]), own)


def expand(x: Tensor, shape: Numbers) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, tuple(shape)))


def range_(start: Numbers, limit: Numbers, step: Numbers) -> Tensor:
    return torch.arange(start[0], limit[0], step[0])


def constant(*, value: Tensor | None = None, **forms: Runtime) -> Tensor:
    return torch.tensor(*forms.values()) if value is None else value


def constant_of_shape(shape: Numbers, *, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(shape)


def dtype_of(element_type: int) -> torch.dtype:
    return torch.from_numpy(np.empty(0, helper.tensor_dtype_to_np_dtype(element_type))).dtype


def _of_one(op: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """PyTorch's built-in functions have no signature to check a node's inputs against."""
    return lambda x: op(x)


ARITHMETIC: dict[str, Function] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": divide,
    "Pow": lambda a, b: a**b,
    "Gather": gather,
}
"""The ops whose second input may be a Python number."""

OPS: dict[str, Function] = {
    **ARITHMETIC,
    **{
        name: _of_one(getattr(torch, name.lower()))
        for name in ("Abs", "Erf", "Exp", "Log", "Neg", "Relu", "Sigmoid", "Sqrt", "Tanh")
    },
    "AveragePool": functools.partial(pool, "avg"),
    "BatchNormalization": batch_norm,
    "Cast": lambda x, *, to, saturate=1, round_mode="up": x.to(dtype_of(to)),
    "Clip": clip,
    "Concat": lambda *xs, axis: torch.cat(xs, axis) if len(xs) > 1 else xs[0],
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
    "Conv": conv,
    "Dropout": dropout,
    "Expand": expand,
    "Flatten": flatten,
    "Gelu": lambda x, *, approximate="none": functional.gelu(x, approximate=approximate),
    "Gemm": gemm,
    "GlobalAveragePool": global_average_pool,
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), True),
    "HardSigmoid": hard_sigmoid,
    "HardSwish": _of_one(functional.hardswish),
    "Identity": lambda x: x,
    "LayerNormalization": layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "MatMul": lambda a, b: a @ b,
    "Max": lambda *xs: functools.reduce(torch.maximum, xs),
    "MaxPool": functools.partial(pool, "max"),
    "Min": lambda *xs: functools.reduce(torch.minimum, xs),
    "Pad": pad,
    "Range": range_,
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Reshape": reshape,
    "Shape": lambda x, *, start=0, end=None: np.array(list(x.shape)[start:end], dtype=object),
    "Slice": slice_,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Split": split,
    "Squeeze": squeeze,
    "Sum": lambda *xs: functools.reduce(operator.add, xs),
    "Swish": lambda x, *, alpha=1: functional.silu(x) if alpha == 1 else x * (x * alpha).sigmoid(),
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": unsqueeze,
}


def _cast_sizes(sizes: Sizes, *, to: int, **_: object) -> Sizes:
    if dtype_of(to) not in (torch.int32, torch.int64):
        raise NotImplementedError("sizes as anything but integers")
    return sizes


SIZE_OPS: dict[str, Function] = {
    **{name: OPS[name] for name in ("Add", "Sub", "Mul", "Identity", "Reshape", "Slice")},
    "Cast": _cast_sizes,
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Div": lambda a, b: a // b,
    "Gather": lambda x, indices, *, axis=0: np.take(x, indices.astype(int), axis),
    "Squeeze": squeeze,
    "Unsqueeze": unsqueeze,
}
"""The ops on `Sizes`."""
