"""Convolutions with as many groups as an input has samples, as one matmul for each group.

Engines fix the number of groups when they compile, but take a matmul's batch at any size.
"""

import dataclasses
import itertools
import math

import torch

from qfx.converters.builder import Size, Unsupported, Value, Window
from qfx.converters.network import Network, is_static, simplest


def conv(
    net: Network, x: Value, weight: Value, bias: Value | None, window: Window, groups: Size
) -> Value:
    x = net.pad(x, window.before, window.after, 0.0)
    return _products(net, x, weight, _by_group(net, weight, groups), bias, window)


def conv_transpose(
    net: Network, x: Value, weight: Value, bias: Value | None, window: Window, groups: Size
) -> Value:
    """A plain convolution with the kernel reversed, over the input with zeros in its gaps."""
    stride, dilation = window.stride, window.dilation
    kernels = net.swap(_by_group(net, weight, groups), 1, 2)
    for i, size in enumerate(weight.shape[2:]):
        axis, reach, shape = i + 2, dilation[i] * (size - 1), x.shape
        kernels = net.gather(kernels, torch.arange(size).flip(0), axis + 1)
        x = net.reshape(x, (*shape[: axis + 1], 1, *shape[axis + 1 :]))
        x = _pad(net, x, axis + 1, 0, stride[i] - 1)
        x = net.reshape(x, (*shape[:axis], shape[axis] * stride[i], *shape[axis + 1 :]))
        x = _pad(net, x, axis, reach, reach + window.before[i] - window.after[i])
        x = net.slice(x, axis, window.before[i], net.shape[i - len(stride)] + reach)
    window = dataclasses.replace(window, stride=(1,) * len(stride))
    return _products(net, x, weight, kernels, bias, window)


def _pad(net: Network, x: Value, axis: int, before: int, after: int) -> Value:
    rest = [0] * (x.rank - axis - 1)
    return net.pad(x, [before, *rest], [after, *rest], 0.0)


def _by_group(net: Network, weight: Value, groups: Size) -> Value:
    """The kernels, as integers if they have one scale: ONNX Runtime fails on a reshaped int8 DQ."""
    shape = (groups, simplest(weight.shape[0] / groups), *weight.shape[1:])
    if not is_static(*shape[1:]):
        raise Unsupported("both its number of groups and their size vary")
    per_tensor = weight.source and weight.source[1].axis is None
    return net.reshape(weight.source[0] if weight.source and per_tensor else weight, shape)


def _products(
    net: Network, x: Value, weight: Value, kernels: Value, bias: Value | None, window: Window
) -> Value:
    """`x` is padded already, and `kernels` is (group, out, in, …)."""
    groups, outputs, inputs, *kernel = kernels.shape
    sizes, taps = net.shape[-len(kernel) :], []
    places = math.prod(sizes)
    for offsets in itertools.product(*map(range, kernel)):
        tap = x
        for i, offset in enumerate(offsets):
            tap = net.slice(tap, i + 2, offset * window.dilation[i], sizes[i], window.stride[i])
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
