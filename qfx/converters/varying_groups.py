"""Convolutions with as many groups as an input has samples, as one matmul for each group.

Engines fix the number of groups when they compile, but take a matmul's batch at any size.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from qfx.converters.builder import Size, Unsupported, Value
from qfx.converters.network import Network, is_static, simplest


def conv(net: Network, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    *window, groups = options
    stride, padding, dilation = (_each(option, weight) for option in window)
    x = net.pad(_batched(net, x, weight), padding, padding, 0.0)
    return _products(net, x, weight, _by_group(net, weight, groups), bias, stride, dilation)


def conv_transpose(net: Network, x: Value, weight: Value, bias: Value | None, *rest: Any) -> Value:
    """A plain convolution with the kernel reversed, over the input with zeros in its gaps."""
    stride, padding, extra, dilation = (_each(rest[i], weight) for i in (0, 1, 2, 4))
    x, kernels = _batched(net, x, weight), net.swap(_by_group(net, weight, rest[3]), 1, 2)
    for i, size in enumerate(weight.shape[2:]):
        axis, reach, shape = i + 2, dilation[i] * (size - 1), x.shape
        kernels = net.gather(kernels, torch.arange(size).flip(0), axis + 1)
        x = net.reshape(x, (*shape[: axis + 1], 1, *shape[axis + 1 :]))
        x = _pad(net, x, axis + 1, 0, stride[i] - 1)
        x = net.reshape(x, (*shape[:axis], shape[axis] * stride[i], *shape[axis + 1 :]))
        x = _pad(net, x, axis, reach, reach + extra[i])
        x = net.slice(x, axis, padding[i], net.shape[i - len(stride)] + reach)
    return _products(net, x, weight, kernels, bias, [1] * len(stride), dilation)


def _each(option: Sequence[int], weight: Value) -> list[int]:
    return list(option) * ((weight.rank - 2) // len(option))


def _batched(net: Network, x: Value, weight: Value) -> Value:
    return net.reshape(x, (1,) * (weight.rank - x.rank) + x.shape)


def _pad(net: Network, x: Value, axis: int, before: int, after: int) -> Value:
    rest = [0] * (x.rank - axis - 1)
    return net.pad(x, [before, *rest], [after, *rest], 0.0)


def _by_group(net: Network, weight: Value, groups: Size) -> Value:
    """The kernels, as integers if they have one scale: ONNX Runtime fails on a reshaped int8 DQ."""
    shape = (groups, simplest(weight.shape[0] / groups), *weight.shape[1:])
    if not is_static(*shape[1:]):
        raise Unsupported("both its number of groups and their size vary")
    rounded = weight.source and weight.source[1].axis is None
    return net.reshape(weight.source[0] if weight.source and rounded else weight, shape)


def _products(
    net: Network, x: Value, weight: Value, kernels: Value, bias: Value | None, *steps: Sequence[int]
) -> Value:
    """`x` is padded already, and `kernels` is (group, out, in, …)."""
    (groups, outputs, inputs, *kernel), (stride, dilation) = kernels.shape, steps
    sizes, taps = net.shape[-len(kernel) :], []
    places = math.prod(sizes)
    for offsets in itertools.product(*map(range, kernel)):
        tap = x
        for i, offset in enumerate(offsets):
            tap = net.slice(tap, i + 2, offset * dilation[i], sizes[i], stride[i])
        taps.append(net.reshape(tap, (x.shape[0], groups, inputs, 1, places)))
    depth = inputs * len(taps)
    columns = net.reshape(net.concat(taps, 3), (x.shape[0], groups, depth, places))
    kernels = net.reshape(kernels, (1, groups, outputs, depth))
    if weight.source and not kernels.dtype.is_floating_point:
        kernels = net.dequantize(kernels, weight.source[1], weight.dtype)
    result = net.matmul(kernels, columns)
    if bias is not None:
        result = net.binary("add", result, net.reshape(bias, (groups, outputs, 1)))
    return net.reshape(result, net.shape)
