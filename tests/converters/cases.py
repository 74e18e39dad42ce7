"""One row for each thing that a converter does. Every engine runs them through `harness.py`.

A row is a function or module, the shape of one sample, and any modules or tensors that the
function takes after its input.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.models import Function, Residual, with_statistics

aten = torch.ops.aten
ROW, TOKENS, LINE, IMAGE, VOLUME = (6,), (5, 8), (4, 9), (4, 7, 9), (2, 4, 5, 6)


def _rows(table):
    return {
        name: (with_statistics(f if isinstance(f, nn.Module) else Function(f, *parts)), shape)
        for name, (f, shape, *parts) in table.items()
    }


def _ids(x):
    return (x > 0).long() + (x > 1).long() * 2


def _heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


def _attend(x, **options):
    return F.scaled_dot_product_attention(_heads(x), _heads(x * 0.5), _heads(x + 1), **options)


def _writes(x):
    y = x * 2
    y[:, 1] = x[:, 0]
    y[:, :, 2:5] += 1
    y[:, :, ::3] = 0
    return y


def _twice(x, conv):
    out = conv(x)
    out += x
    out += out
    return out


def _qdq(x, scales, zeros, scale, zero, low, high):
    """The values are whole steps, so that every engine and precision gives the same integers."""
    x, ops = _ids(x) * 0.5 - 1, torch.ops.quantized_decomposed
    channel, tensor = (
        (scales, zeros, 1, -128, 127, torch.int8),
        (scale, zero, low, high, torch.int8),
    )
    return [
        ops.dequantize_per_channel(ops.quantize_per_channel(x, *channel), *channel),
        ops.dequantize_per_tensor.tensor2(ops.quantize_per_tensor.tensor2(x, *tensor), *tensor),
    ]


def _assigned(x, at):
    y = x * 2
    y[x > 1] = 0
    y[:, at] = x[:, :3]
    y[:, at, at] += 1
    return y


def _bags(x, table):
    """In 2-D each row is a bag. In 1-D the offsets say where each starts, and one is empty."""
    ids, offsets = _ids(x), torch.tensor([0, 2, 2])
    return [
        F.embedding_bag(ids, table, mode="mean", padding_idx=1),
        F.embedding_bag(ids[0], table, offsets, mode="max"),
        aten._embedding_bag(table, ids[0], offsets, False, 0, False, x[0])[0],
    ]


def _gradients(x, w):
    mask, pooled = [True] * 3, x[..., :3, :4]
    return [
        *aten.convolution_backward(pooled, x, w, [4], [2], [0], [1], False, [0], 2, mask),
        aten.avg_pool2d_backward(pooled, x, [3, 3], [2, 2], [0, 0], False, True, None),
        aten._adaptive_avg_pool2d_backward(pooled, x),
    ]


def _pools(x):
    return [
        F.avg_pool2d(x, 3, 2, padding, ceil, count)
        for padding in (0, 1)
        for ceil in (False, True)
        for count in (False, True)
    ]


with torch.random.fork_rng():
    torch.manual_seed(0)

    FLOAT = _rows({
        "unary": (lambda x: [f(x) for f in (torch.abs, torch.neg, torch.exp, torch.erf, torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.relu, torch.square)], ROW),
        "rounding": (lambda x: [x.floor(), x.ceil(), x.round(), (_ids(x) + 0.5).round()], ROW),
        "roots": (lambda x: [f(x.abs() + 1) for f in (torch.log, torch.sqrt, torch.rsqrt, torch.reciprocal)], ROW),
        "arithmetic": (lambda x, w: [x + w, x - w, x * w, x / (w.abs() + 1), 1 - x, x / 3, torch.add(x, w, alpha=2)], TOKENS, torch.randn(8)),
        "extremes": (lambda x, w: [torch.minimum(x, w), torch.maximum(x, w)], TOKENS, torch.randn(5, 1)),
        "powers": (lambda x: [x**2, x**3, (x.abs() + 1) ** 0.3, 2**x], ROW),
        "integers": (lambda x: [_ids(x) * 3 - 1, _ids(x) / 2, (x * 3).long(), _ids(x).int()], ROW),
        "quotients": (lambda x: [(n := (x * 9).long()) // 4, n // -3, n % 4, n % (_ids(x) - 5), n.div(4, rounding_mode="trunc"), x.div(2, rounding_mode=None)], ROW),
        "comparisons": (lambda x: [x < 0.1, x > x * x, _ids(x) <= 1, _ids(x) >= 1, _ids(x) == 3, _ids(x) != 0, _ids(x) < 0.5], ROW),
        "logic": (lambda x: [(x > 0) & (x < 1), (x > 1) | (x < 0), ~(x > 0), _ids(x).bool(), (x > 0) * (x < 1)], ROW),
        "where": (lambda x: [torch.where(x > 0, x, 2.0), x.masked_fill(x < 0, -math.inf).exp()], TOKENS),
        "fills": (lambda x: [x + torch.zeros_like(x), x.new_ones(x.shape[0], 2), torch.full_like(x, 3), x.new_full((x.shape[0],), 2)], ROW),
        "ranges": (lambda x: [x + torch.arange(x.shape[0])[:, None], torch.arange(1, x.shape[0] + 1), torch.arange(0, 2 * x.shape[0], 2) * 1.0], ROW),
        "sizes": (lambda x: [x / x.shape[0], x + torch.scalar_tensor(x.shape[0])], ROW),
        "triangles": (lambda x: [x.triu(1), x.tril(-1)], TOKENS),
        "identities": (lambda x: [x, x.clone(), F.dropout(x + 1, training=False).contiguous()], ROW),
        "clamps": (lambda x: [F.relu6(x * 5), x.clamp(min=0.2), x.clamp(x * 0.5, x * 0.5 + 1), x.clamp_min(0), x.clamp_max(0)], ROW),
        "gates": (lambda x: [F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x), F.hardswish(x * 3), F.hardsigmoid(x * 3), F.glu(x)], TOKENS),
        "leaks": (lambda x, prelu: [F.leaky_relu(x, 0.2), F.elu(x, 0.7), F.softplus(x * 30, 2), prelu(x)], IMAGE, nn.PReLU(4)),
        "softmax": (lambda x: [x.softmax(-1), x.softmax(1), x.log_softmax(1), x[:, 0, 0].softmax(0)], TOKENS),
        "sums": (lambda x: [x.sum(), x.sum((1, -1)), x.mean(), x.mean(1, keepdim=True), x.mean((2, 3)), _ids(x).sum(1)], IMAGE),
        "peaks": (lambda x: [x.amax(1), x.amin((1, 2)), x.max(), x.min(), x.max(1).values, x.min(-1).values, (x > 1).any(1), (x > -1).all(-1)], TOKENS),
        "spreads": (lambda x: [x.var(1), x.std(-1, correction=0, keepdim=True), F.normalize(x, dim=-1), x.norm(1, 1)], TOKENS),
        "cumsum": (lambda x: [x.cumsum(1), _ids(x).cumsum(-1)], TOKENS),
        "reshapes": (lambda x: [x.flatten(1), x.view(-1, 9), x.unsqueeze(1).squeeze(1), x.unflatten(1, (2, 2))], IMAGE),
        "transposes": (lambda x: [x.permute(0, 2, 3, 1), x.transpose(1, -1), x.mT, x[:, 0, 0].t(), x[:, 0, 0].T, x.movedim(1, -1)], IMAGE),
        "repeats": (lambda x: [x[:, :1].expand(-1, 3, -1), x.repeat(2, 1, 3), x.repeat_interleave(2, 1)], TOKENS),
        "joins": (lambda x, token: [torch.cat([x, x * 2, x], -1), torch.stack([x, x + 1], 2), torch.cat([token.expand(x.shape[0], -1, -1), x], 1)], TOKENS, torch.randn(1, 1, 8)),
        "shuffles": (lambda x: [F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[..., :6, :8], 2), F.channel_shuffle(x, 2)], IMAGE),
        "pads": (lambda x: [F.pad(x, (1, 2, 0, 1), value=0.5), F.pad(x, (-1, 2)), aten.constant_pad_nd(x, [1, 0], 2.0), *(F.pad(x, (2, 1, 1, 3), mode) for mode in ("reflect", "replicate", "circular"))], IMAGE),
        "slices": (lambda x: [x[:, 1:], x[..., -5:-1:2], x[:, 0], x[:, -1], x[-1], x.narrow(2, 1, 3), x[:, -20:20]], TOKENS),
        "splits": (lambda x: [*x.split([3, 5], -1), *x.chunk(3, 2), *x.split(2, 1), *x.unbind(1)], TOKENS),
        "writes": (_writes, TOKENS),
        "turns": (lambda x: [x.roll((1, -2), (1, 2)), x.flip((0, 2))], TOKENS),
        "lookups": (lambda x, table, at: [table(_ids(x)), x[:, at], x[:, at, at], x.index_select(2, at.abs()), table.weight[-_ids(x)]], TOKENS, nn.Embedding(4, 3), torch.tensor([3, -1, 0])),
        "products": (lambda x, v: [x @ x.mT, x @ v, v @ x.mT, x[:, None] @ x.mT[:, None].expand(-1, 2, -1, -1), torch.baddbmm(x[..., :5], x, x.mT, beta=2, alpha=3), F.linear(x, v)], TOKENS, torch.randn(8)),
        "einsums": (lambda x, w: [torch.einsum("bik,bjk->bji", x, x), torch.einsum("oi,...i->...o", w, x), torch.einsum("bik,bik->b", x, x)], TOKENS, torch.randn(3, 8)),
        "recurrent": (lambda x, lstm, gru: [lstm(x[:, :2])[0], gru(x[:, :2])[1]], TOKENS, nn.LSTM(8, 3, batch_first=True), nn.GRU(8, 3, batch_first=True)),
        "attention": (lambda x: [_attend(x), _attend(x, is_causal=True, scale=0.3)], TOKENS),
        "masked_attention": (lambda x, bias: [_attend(x, attn_mask=x[:, None, :, :5] > 0.5), _attend(x, attn_mask=bias), _attend(x, attn_mask=bias > -1)], TOKENS, torch.randn(5, 5)),
        "attention_with_constant_masks": (lambda x, *masks: [_attend(x, attn_mask=mask) for mask in masks], TOKENS, torch.zeros(5, 5), torch.ones(5, 5, dtype=torch.bool), torch.eye(5), torch.eye(5, dtype=torch.bool), torch.zeros(5, 5, dtype=torch.bool)),
        "grouped_attention": (lambda x: F.scaled_dot_product_attention(_heads(x), _heads(x)[:, :1], _heads(x)[:, 1:], enable_gqa=True), TOKENS),
        "max_pools": (lambda x: [F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, 3, 0, 2, True), F.max_pool1d(x[:, 0], 2, ceil_mode=True), F.max_pool3d(x, 2)], IMAGE),
        "avg_pools": (lambda x: [*_pools(x), *_pools(x[..., 1:, 1:]), F.avg_pool2d(x, 2, divisor_override=3), F.avg_pool1d(x[:, 0], 3), F.avg_pool3d(x, 2)], IMAGE),
        "adaptive_pools": (lambda x: [f(y, size) for f in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d) for y, size in ((x, 1), (x, (7, 3)), (x, (3, 4)), (x, (10, 1)))], IMAGE),
        "adaptive_pools_1d_3d": (lambda x: [F.adaptive_avg_pool1d(x[:, 0], 2), F.adaptive_max_pool1d(x[:, 0], 3), F.adaptive_avg_pool3d(x, 2), F.adaptive_max_pool3d(x, 2)], IMAGE),
        "nearest": (lambda x: [F.interpolate(x, scale_factor=2.0), F.interpolate(x, (5, 11)), F.interpolate(x, scale_factor=1.7), F.interpolate(x, (9, 4), mode="nearest-exact")], IMAGE),
        "interpolations": (lambda x: [F.interpolate(x, (10, 5), mode="bilinear"), F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=True), F.interpolate(x, scale_factor=1.7, mode="bilinear"), F.interpolate(x, (10, 5), mode="bicubic"), F.interpolate(x[:, 0], 4, mode="linear")], IMAGE),
        "layer_norms": (lambda x, w, b: [F.layer_norm(x, (8,), w, b), F.layer_norm(x, (5, 8)), F.rms_norm(x, (8,), w)], TOKENS, torch.randn(8), torch.randn(8)),
        "channel_norms": (lambda x, w, b, norm: [F.group_norm(x, 2, w, b), F.instance_norm(x), norm(x), F.batch_norm(x, None, None, training=True)], IMAGE, torch.randn(4), torch.randn(4), nn.BatchNorm2d(4)),
        "scalar_overloads": (lambda x: [aten.add.Scalar(x, 2, 3), aten.sub.Scalar(x, 2), aten.mul.Scalar(x, 2), aten.div.Scalar(x, 4), aten.floor_divide.Scalar(n := (x * 9).long(), 4), aten.div.Scalar_mode(n, 4, rounding_mode="trunc")], ROW),
        "tensor_overloads": (lambda x, w: [x.min(w), x.max(w), torch.rsub(x, w, alpha=2), (x.abs() + 1) ** w, x.clip(-0.5, 0.2), x.clip(w, w + 1)], ROW, torch.randn(6)),
        "tensor_comparisons": (lambda x: [f(_ids(x), _ids(-x) + 1) for f in (torch.eq, torch.ne, torch.lt, torch.le, torch.ge)], ROW),
        "named_logic": (lambda x: [_ids(x).logical_not(), *(f(x > 0, x < 1) for f in (torch.logical_and, torch.bitwise_and)), *(f(x > 1, x < 0) for f in (torch.logical_or, torch.bitwise_or))], ROW),
        "where_overloads": (lambda x, v: [torch.where(x > 0, x, x * 2), torch.where(x > 0, 1.0, 2.0), torch.where(x > 0, 2.0, x), x.masked_fill(x < 0, v)], ROW, torch.tensor(3.0)),
        "casts": (lambda x: [aten.to.other(_ids(x), x), _ids(x).type_as(x), _ids(x).to("cpu", torch.float32), aten.to.dtype_layout(_ids(x), dtype=torch.float32), aten._to_copy(_ids(x), dtype=torch.float32)], ROW),
        "copies": (lambda x: [x.detach() + 1, aten.lift_fresh_copy(x), *(f(x + 1, 0.5, False) for f in (torch.feature_dropout, torch.alpha_dropout, torch.feature_alpha_dropout))], TOKENS),
        "new_tensors": (lambda x: [x.new_zeros(n := x.shape[0]), torch.zeros(n), torch.ones(n), torch.ones_like(x), torch.full((n,), 3.0), torch.empty(x.shape).copy_(x), torch.empty_like(x).zero_(), x.new_empty(n).fill_(2)], ROW),
        "core_softmax": (lambda x: [aten._softmax(x, 1, False), aten._log_softmax(x, -1, False)], TOKENS),
        "named_products": (lambda x, v: [x[:, 0].mm(v.outer(v)), x.bmm(x.mT), x[:, 0].mv(v), x[0, 0].dot(v)], TOKENS, torch.randn(8)),
        "reduction_overloads": (lambda x: [(x > 2).any(), (x > 2).any((1, 2)), (x > -2).all(), (x > -2).all((1, 2)), x.var(1, correction=2), x.std(1, False), aten.norm.ScalarOpt_dim(x, 2, [1])], TOKENS),
        "shape_overloads": (lambda x: [x.view_as(x + 1), x.flatten(1).reshape_as(x), x[:1, :1].squeeze(), x[:, :1, :1].squeeze((1, 2)), x[:, :1].broadcast_to(x.shape), x.tile(2), *aten.split.sizes(x, [2, 3], 1)], TOKENS),
        "axis_overloads": (lambda x: [x.swapaxes(1, 2), x.swapdims(0, 3), x.movedim((1, 2), (3, 1)), x.moveaxis(1, -1), x.moveaxis((1, 2), (3, 1))], IMAGE),
        "resizes_1d_3d": (lambda x: [*(F.interpolate(x[:, 0, 0], scale_factor=2.0, mode=mode) for mode in ("nearest", "nearest-exact")), *(F.interpolate(x, scale_factor=2.0, mode=mode) for mode in ("nearest", "trilinear"))], VOLUME),
        "qdq_overloads": (_qdq, TOKENS, 0.5 ** torch.arange(1, 6), torch.zeros(5).long(), torch.tensor(0.25), *torch.tensor([0, -3, 127])),
        "scatters": (lambda x, at: [x.gather(2, i := _ids(x)[:, :4, :3]), x.scatter(1, j := at.abs().expand(x.shape[0], 2, 3).mT, x), x.scatter(2, i, 2.0), x.scatter_add(2, i, x), x.scatter(1, j, x, reduce="add"), x.scatter(1, j, 2, reduce="add"), x.scatter_reduce(2, i, x, "amax", include_self=False), x.index_copy(1, at.abs(), -x[:, :3]), x.index_reduce(1, _ids(x)[0, 0, :5], x, "mean"), _assigned(x, at), aten._unsafe_index_put(x, [None, at], x[:, :1]), aten._unsafe_index(x[:, :, None], [None, at, None, at]), x.masked_scatter(x > 0, -x)], TOKENS, torch.tensor([3, -1, 0])),
        "orders": (lambda x: [*x.topk(2), *x.sort(1, descending=True), *_ids(x).sort(stable=True), *x.kthvalue(2), x.argmax(1), _ids(x).argmin(), *x.max(1)], (2, 5)),
        "decomposed": (lambda x: [x.logsumexp(1), F.selu(x), x.lerp(x * x, 0.3), x.unfold(2, 3, 2), x.index_add(1, _ids(x)[0, 0, :5], x), x.nan_to_num(), x.diagonal(0, 1, 2), (x > 0) ^ (x > 1)], TOKENS),
        "views": (lambda x, w: [x.view(-1, 3), aten._unsafe_view(x + 1, [-1, 2]), aten.alias(x) + 1, *(aten.convolution(x[:, None], w, None, [2], [1], [1], t, [t + 0], 1) for t in (False, True))], ROW, torch.randn(1, 1, 3)),
    })  # fmt: skip

    # These run both in float and quantized. Each but the last has one layer, so that an engine and
    # the Q/DQ graph round the same numbers.
    LAYERS = _rows({
        "conv1d": (nn.Conv1d(4, 6, 3, stride=2, padding=1), LINE),
        "conv2d": (nn.Sequential(nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2)), nn.ReLU()), IMAGE),
        "conv3d": (nn.Conv3d(2, 4, 2, bias=False), VOLUME),
        "conv_grouped": (nn.Conv2d(4, 6, 3, groups=2), IMAGE),
        "conv_depthwise": (nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.ReLU6()), IMAGE),
        "conv_same": (nn.Conv2d(4, 6, (2, 3), padding="same"), IMAGE),
        "conv_pointwise_padded": (nn.Conv2d(4, 6, 1, stride=(2, 3), padding=1), IMAGE),
        "conv_reflect": (nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), IMAGE),
        "conv_transpose1d": (nn.ConvTranspose1d(4, 3, 3, stride=2, output_padding=1), LINE),
        "conv_transpose2d": (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGE),
        "conv_transpose3d": (nn.ConvTranspose3d(2, 3, 2, dilation=2), VOLUME),
        "linear": (nn.Linear(6, 4), ROW),
        "linear_tokens": (nn.Sequential(nn.Linear(8, 4, bias=False), nn.GELU()), TOKENS),
        "matmul_weight": (lambda x, w: x @ w, TOKENS, torch.randn(8, 3)),
        "matmul": (lambda x: x @ x.mT, TOKENS),
        "in_place": (_twice, IMAGE, nn.Conv2d(4, 4, 1)),
    })  # fmt: skip

    NETWORKS = _rows({
        "residual": (Residual(), (3, 12, 12)),
        "branches": (lambda x, a, b, c: c(torch.cat([a(x).relu(), b(x) * a(x)], 1)), IMAGE, nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(8, 4, 3)),
        "transformer": (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), TOKENS),
    })  # fmt: skip

    # These make large networks, or need what TensorRT lacks. CI runs them on one engine, and
    # `bench/coverage/ops.py` runs their ops on all.
    SELDOM = _rows({
        "bags": (_bags, ROW, torch.randn(4, 3)),
        "functions": (lambda x: [*(f(x.tanh() * 0.9) for f in (torch.tan, torch.asin, torch.acos, torch.atan, torch.sinh, torch.cosh, torch.asinh, torch.atanh, torch.log1p, torch.expm1, torch.sign, torch.signbit, torch.isnan)), *(f(x.abs() + 1) for f in (torch.acosh, torch.log2, torch.log10)), (x * 3).trunc(), x.atan2(x.flip(1)), x % 0.3, x.fmod(0.3), x.fmod(x.flip(1)), aten.remainder.Scalar_Tensor(7, _ids(x) + 2), x[0].prod(), x.prod(1), x.cumprod(1), *torch.var_mean(x, 1, correction=1)], ROW),
        "core_overloads": (lambda x: [aten.empty_strided([x.shape[0], 2], [2, 1]).fill_(1), torch.ops.prims.convert_element_type(x, torch.int32), (x > 0).logical_xor(x > 1), (x > 0).bitwise_xor(x > 1), *(f(x > 0, True) for f in (aten.bitwise_and.Scalar, aten.bitwise_or.Scalar, aten.bitwise_xor.Scalar))], ROW),
        "ranks": (lambda x, edges: [x.median(), *x.median(1), x.nanmedian(), *x.nanmedian(1), *x.cummax(1), *x.cummin(1), x.logcumsumexp(1), torch.bucketize(x, edges), torch.searchsorted(edges, x, right=True), torch.searchsorted(x[0].abs().cumsum(0), 1.5), x.exp2(), x.fmax(-x), x.fmin(-x), x.hypot(x + 1), x.angle(), x.take(_ids(x) - 2), F.prelu(x.sum(), edges[:1]), x.put(_ids(x)[0], x[0], True), torch.cdist(x[:, :, None], x[:, :2, None], 3), aten._cdist_forward(x, -x, 1, None), aten._pdist_forward(x[0].reshape(3, 2), 2), x[:, :4].unflatten(1, (2, 2)).diagonal_scatter(x[:, :2], 0, 1, 2), x.as_strided_scatter(x[0, :2], (2,), (3,)), aten.resize(x, [4]), aten.resize_as(x, x[0]), torch.addbmm(x[0], x[..., None], x[:, None])], ROW, torch.tensor([-1.0, 0.0, 0.5])),
        "samples": (lambda x, w: [F.grid_sample(x, grid := x[:, :2, :2, :3].movedim(1, -1), align_corners=False), F.grid_sample(x, grid, "nearest", "reflection", True), F.grid_sample(x[:, None], x[:, :1, :2, :2, None].expand(-1, -1, -1, -1, 3), "nearest", "border", False), *F.max_pool2d(x, 3, 2, 1, return_indices=True), *F.max_pool1d(x[:, 0], 3, return_indices=True), F.max_pool3d(x, 2, return_indices=True)[0], *F.adaptive_max_pool2d(x, 2, True), aten._adaptive_avg_pool2d(x, [2, 2]), aten._adaptive_avg_pool3d(x, [2, 2, 2]), *(F.interpolate(x, (3, 4), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")), *_gradients(x, w)], IMAGE, torch.randn(4, 2, 3, 3)),
        "bits": (lambda x: [(n := (x * 99).long()) & 21, n | n.flip(1), n ^ -7, ~n, x.scatter_reduce(1, _ids(x), x, "prod")], ROW),
    })  # fmt: skip
