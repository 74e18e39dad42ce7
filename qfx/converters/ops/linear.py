"""Matrix products, and attention."""

import dataclasses
import math

import torch

from qfx.converters.builder import Unsupported, Value
from qfx.converters.network import Network, broadcast_shape, is_static
from qfx.converters.ops.convolution import add_apart, overflows
from qfx.converters.table import converter


@converter("linear")
def linear(net: Network, x: Value, weight: Value, bias: Value | None) -> Value:
    if bias and overflows(x, weight, bias):
        return add_apart(net, linear(net, x, weight, None), bias)
    if weight.rank == 2:
        return _affine(net, x, net.swap(weight, 0, 1), bias)
    product = matmul(net, x, weight)
    return product if bias is None else net.binary("add", product, bias)


def _affine(net: Network, x: Value, weight: Value, bias: Value | None) -> Value:
    if x.source and weight.source:  # One kernel takes both as they are.
        weight = dataclasses.replace(weight, compressed=None)
    x = net.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    shape = (*x.shape[:-1], weight.shape[1])
    plain = bias is None or bias.shape == shape[-1:]
    result = net.fused(net.builder.linear, shape, x, weight, bias) if plain else None
    if result is None:
        result = net.matmul(x, weight)
        result = result if bias is None else net.binary("add", result, bias)
    return net.reshape(result, net.shape)


@converter("matmul mm bmm mv dot")
def matmul(net: Network, a: Value, b: Value) -> Value:
    if not a.dtype.is_floating_point:
        raise Unsupported("it multiplies integer matrices")
    if b.rank == 2 and (b.compressed or b.constant is not None):
        return _affine(net, a, b, None)
    a = net.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    b = net.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    return net.reshape(net.matmul(a, b), net.shape)


@converter("addbmm")
def sum_of_products(net: Network, x: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    total = net.reshape(net.reduce("sum", net.matmul(a, b), [0]), net.shape)
    total = net.binary("mul", total, alpha)
    return net.binary("add", total, net.binary("mul", x, beta)) if beta else total


@converter("scaled_dot_product_attention")
def attention(
    net: Network,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Value:
    if grouped and key.shape[-3] != query.shape[-3]:
        heads = torch.arange(query.shape[-3]) // (query.shape[-3] // key.shape[-3])
        key, value = net.gather(key, heads, -3), net.gather(value, heads, -3)
    if scale is None and not is_static(query.shape[-1]):
        raise Unsupported("the size of its heads varies")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if mask is not None and _hides_nothing(mask):  # Adding zeros would keep engines from fusing.
        mask = None
    if not causal and (
        own := net.fused(net.builder.attention, net.shape, query, key, value, mask, scale)
    ):
        return own
    scores = _scores(net, query, key, scale)
    if causal:
        rows, columns = scores.shape[-2:]
        later = net.binary("lt", net.reshape(net.arange(rows), (rows, 1)), net.arange(columns))
        scores = net.binary("add", scores, net.where(later, -math.inf, 0))
    if mask is not None:
        mask = _additive(net, mask)
        scores = net.binary("add", scores, mask)
    weights = net.emit(net.builder.softmax, scores.shape, scores, scores.rank - 1)
    result = net.matmul(weights, value)
    if mask is None or (mask.constant is not None and mask.constant.amax(-1).isfinite().all()):
        return result
    # Where a whole row is masked, softmax gives NaN and PyTorch's attention gives 0.
    hidden = net.cast(net.binary("eq", mask, -math.inf), torch.int32)
    return net.where(net.binary("eq", net.reduce("min", hidden, [-1]), 1), 0, result)


def _scores(net: Network, query: Value, key: Value, scale: float) -> Value:
    if query.source and key.source and query.rank == key.rank:
        shape = (*broadcast_shape(query.shape[:-2], key.shape[:-2]), query.shape[-2], key.shape[-2])
        if product := net.fused(net.builder.scores, shape, query, key):
            return net.binary("mul", product, scale)
    return net.matmul(net.binary("mul", query, scale), net.swap(key, -2, -1))


def _hides_nothing(mask: Value) -> bool:
    known = mask.constant
    return known is not None and bool(known.all() if mask.dtype == torch.bool else not known.any())


def _additive(net: Network, mask: Value) -> Value:
    if mask.dtype != torch.bool:
        return net.cast(mask, net.dtype)
    if mask.constant is not None:
        return net.cast(net.constant(mask.constant.float().log()), net.dtype)
    return net.where(mask, 0, -math.inf)
