"""For each rewrite, models that need it, and the shape of a sample."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.models import Function, with_statistics
from tests.ordinary import IMAGE, TOKENS, conv, pooled


def with_bias(layer, bias):
    layer.bias.fill_(bias)
    return layer


def write_to_a_slice(x, first, *readers):
    y = first(x)
    y[:, 0] += 1
    return [layer(y) for layer in readers]


def highest_score(x, layer):
    scores = (layer(x) @ x.mT).masked_fill(x[:, None, :, 0] > 1, -math.inf)
    return scores.amax(-1, True).clamp_min(-5)


def with_a_negative_weight(norm):
    norm.weight[3] = -1
    return norm


EXAMPLES = {
    "empty_range": {
        "a ReLU on one channel that is never active": lambda: (
            nn.Sequential(with_bias(nn.Conv2d(4, 1, 1), -9), nn.ReLU(), nn.Conv2d(1, 4, 1)),
            IMAGE,
        ),
        "an input that is all but zero": lambda: (
            Function(lambda x, a: a(x * 1e-9), conv(bias=False)),
            IMAGE,
        ),
    },
    "fused_into_q": {
        "a second grid after a cat": lambda: (
            Function(
                lambda x, a, b, c: c(torch.cat([a(x), b(x)], 1) * 2),
                conv(),
                conv(),
                nn.Conv2d(8, 4, 1),
            ),
            IMAGE,
        ),
    },
    "joined_slices": {
        "a write to a slice": lambda: (
            Function(write_to_a_slice, nn.Linear(8, 8), nn.Linear(8, 4)),
            TOKENS,
        ),
        "a write to a channel that two layers read": lambda: (
            Function(write_to_a_slice, conv(), conv(groups=2), nn.Linear(8, 1)),
            IMAGE,
        ),
    },
    "negative_norm": {
        "a norm with a negative weight and no bias": lambda: (
            nn.Sequential(with_a_negative_weight(nn.LayerNorm(8)), nn.Linear(8, 8)),
            TOKENS,
        ),
    },
    "transposed_in_float": {
        "transposed conv that runs in float": lambda: (
            nn.Sequential(nn.ConvTranspose2d(4, 3, 1, stride=2), nn.Conv2d(3, 4, 1)),
            IMAGE,
        ),
    },
    "one_weight": {
        "linear of one feature": lambda: (nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 2)), (1,)),
        "a matrix of one weight after a cat": lambda: (
            Function(
                lambda x, a, b: b(a(torch.cat([x, x], 1))), nn.Linear(1, 1), nn.Conv1d(10, 4, 1)
            ),
            (5, 1),
        ),
    },
    "chained_products": {
        "a chain of linear layers without biases": lambda: (
            nn.Sequential(nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False)),
            (5,),
        ),
        "attention": lambda: (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (24, 8)),
    },
    "channel_multiplier": {
        "padded 3-D conv with two results for each channel": lambda: (
            nn.Conv3d(3, 6, 2, stride=2, padding=1, groups=3),
            (3, 5, 5, 3),
        ),
        "two results for each channel of a small image": lambda: (
            nn.Sequential(nn.ReLU(), nn.Conv2d(2, 4, 3, groups=2)),
            (2, 3, 3),
        ),
        "four results for each channel of a sequence": lambda: (
            nn.Conv1d(2, 8, 3, groups=2),
            (2, 3),
        ),
    },
    "depthwise_point": {
        "a depthwise conv of one element": lambda: (
            nn.Sequential(conv(), nn.Conv2d(4, 4, 1, 2, groups=4)),
            IMAGE,
        ),
    },
    "grouped_volume": {
        "padded, grouped 3-D conv": lambda: (nn.Conv3d(6, 6, 3, padding=1, groups=3), (6, 4, 4, 4)),
    },
    "stride_past_padding": {
        "stride after a padded pointwise conv": lambda: (
            nn.Sequential(nn.Conv2d(4, 4, 1, padding=1), nn.Conv2d(4, 4, 1, stride=2)),
            IMAGE,
        ),
        "padded pointwise conv with a stride": lambda: (
            nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1, stride=2, padding=1)),
            IMAGE,
        ),
    },
    "new_last_axis": {
        "a new last axis after a linear layer without a bias": lambda: (
            Function(lambda x, a: a(x)[..., None], nn.Linear(8, 5, bias=False)),
            TOKENS,
        ),
    },
    "infinite_extreme": {
        "the maximum of a masked row": lambda: (
            Function(
                lambda x, a: a(x) + x.masked_fill(x < 1, -math.inf).amax(-1, True).isinf(),
                nn.Linear(8, 8),
            ),
            TOKENS,
        ),
    },
    "bounded_extreme": {
        "masked scores' maximum with a floor": lambda: (
            Function(highest_score, nn.Linear(8, 8)),
            TOKENS,
        ),
    },
    "reduced_integers": {
        "a count that scales a result": lambda: (
            Function(lambda x, a: a(x) * (x > 0).sum(-1, True), nn.Linear(8, 8)),
            TOKENS,
        ),
    },
    "reduced_new_axis": {
        "reduction after a new axis": lambda: (
            Function(
                lambda x, a: a(F.adaptive_avg_pool3d(x[..., None], (1, 3, 1)).sum(3)),
                nn.Linear(1, 4),
            ),
            IMAGE,
        ),
        "maximum after a new axis": lambda: (
            Function(
                lambda x, a: a(F.adaptive_max_pool3d(x[..., None], (1, 2, 2))), nn.Linear(2, 4)
            ),
            IMAGE,
        ),
    },
    "reduced_rows": {
        "mean over time after a conv without a bias": lambda: (
            Function(lambda x, a: a(x).relu().mean(2, True), nn.Conv1d(4, 4, 1, bias=False)),
            (4, 6),
        ),
        "maximum over time after a conv without a bias": lambda: (
            Function(lambda x, a: a(x).amax(2, True), nn.Conv1d(4, 4, 1, bias=False)),
            (4, 6),
        ),
        "mean over time after a batch norm": lambda: (
            Function(
                lambda x, n, a: (a(y := n(x.tanh())), y.mean(2, True)),
                with_statistics(nn.BatchNorm1d(5)),
                nn.Conv1d(5, 5, 1),
            ),
            (5, 6),
        ),
    },
    "summed_steps": {
        "mean over tokens": lambda: (
            Function(
                lambda x, a, b: (b((y := a(x)).mean(1)), y.sum(1)), nn.Linear(8, 8), nn.Linear(8, 8)
            ),
            TOKENS,
        ),
    },
    "fused_extreme": {
        "global max pool": lambda: (pooled(nn.AdaptiveMaxPool2d(1)), IMAGE),
    },
    "product_of_activations": {
        "a factor for each column of a Gram matrix": lambda: (
            Function(
                lambda x, a, p, b: b((y := a(x)) @ y.mT * p),
                nn.Linear(8, 8),
                torch.rand(6) + 0.5,
                nn.Linear(6, 4),
            ),
            TOKENS,
        ),
    },
    "fused_vector": {
        "a factor for each channel after a mean over time": lambda: (
            Function(
                lambda x, p, a: a(x) * (x.mean(2, True) * p), torch.rand(4, 1), nn.Conv1d(4, 4, 1)
            ),
            (4, 9),
        ),
    },
    "rounded_bounds": {
        "a clamp of a tensor that a layer reads too": lambda: (
            Function(lambda x, a, b: (b(y := a(x)), F.hardtanh(y, -0.3, 0.4)), conv(), conv()),
            IMAGE,
        ),
    },
    "gathered_scales": {
        "gather after a cat": lambda: (
            Function(
                lambda x, a: a(F.adaptive_max_pool2d(torch.cat([x, x * 2], 3), (3, 3))), conv()
            ),
            IMAGE,
        ),
        "some channels of a result": lambda: (
            Function(lambda x, a, at: a(x).index_select(1, at), conv(), torch.tensor([2, 0])),
            IMAGE,
        ),
    },
    "gathered_join": {
        "elements of joined vectors": lambda: (
            Function(
                lambda x, a, at: a(x) + torch.cat([x[0], x[0] * 2]).index_select(0, at),
                nn.Linear(8, 8),
                torch.tensor([9]),
            ),
            (8,),
        ),
    },
    "padded_integers": {
        "padding after a depthwise conv": lambda: (
            Function(lambda x, a: F.pad(a(x), (1, 2)), nn.Conv2d(6, 6, 1, groups=6, bias=False)),
            (6, 5, 1),
        ),
    },
    "pooled_columns": {
        "pools after a product with as many columns as rows": lambda: (
            Function(
                lambda x, a, b: (
                    F.avg_pool1d(a(x), 3, count_include_pad=False),
                    F.max_pool1d(b(x), 3),
                ),
                *(nn.Linear(5, 3, bias=False) for _ in "ab"),
            ),
            (3, 5),
        ),
    },
    "shifted_padding": {
        "average pool that counts its padding": lambda: (pooled(nn.AvgPool2d(3, 1, 1)), IMAGE),
        "padded average pool after a shift": lambda: (
            Function(
                lambda x, a, p: F.avg_pool2d(a(x) * p + p, 3, 1, 1),
                nn.Linear(8, 8),
                torch.rand(4, 1, 1),
            ),
            IMAGE,
        ),
    },
    "small_pool": {
        "1-D average pool": lambda: (
            Function(lambda x, a: F.avg_pool1d(a(y := x @ x.mT) + a(y), 2), nn.Linear(6, 6)),
            TOKENS,
        ),
        "average pool of less than a vector": lambda: (
            Function(
                lambda x, a, b: b(F.avg_pool2d(a(x), 3, 2)), nn.Conv2d(4, 3, 1), nn.Conv2d(3, 3, 1)
            ),
            (4, 3, 4),
        ),
    },
    "lone_stride": {
        "a pointwise conv with a stride": lambda: (nn.Conv2d(4, 4, 1, stride=2), IMAGE),
    },
    "scaled_twice": {
        "a transposed conv that two ops read": lambda: (
            Function(
                lambda x, a: (y := a(x.relu())).tanh() @ y.mT,
                nn.ConvTranspose2d(4, 2, 1, bias=False),
            ),
            IMAGE,
        ),
        "the square of a conv without a bias": lambda: (
            Function(lambda x, a: (y := a(x)) * y, conv(bias=False)),
            IMAGE,
        ),
        "a conv without a bias that two ops read": lambda: (
            Function(
                lambda x, a, b: (b((y := a(x)).transpose(1, -1)), torch.cat([x, y], 3)),
                conv(bias=False),
                nn.Conv2d(8, 2, 1),
            ),
            IMAGE,
        ),
    },
}
