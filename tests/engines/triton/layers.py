"""Layers that reach each branch of the kernels and their layouts, each with a sample's shape."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.models import Function


def _then(first, activation, width=24):
    return nn.Sequential(first, activation, nn.Conv2d(first.out_channels, width, 1))


def _block(x, first, second, last):
    return last(F.relu(second(y := F.relu(first(x))) + y))


def _late_residual(x, first, second, last):
    return last(F.silu(second(y := first(x))) + y)


def _gated(x, gate, up, down):
    return down(F.silu(gate(x)) * up(x)) + x


def _normed(x, first, norm, second, other, last):
    return last(other(second(y := norm(first(x))) + y))


def _attention(heads, shared, **options):
    def run(x, query, key, value, out):
        q, k, v = (
            f(x).unflatten(-1, (n, -1)).transpose(1, 2)
            for f, n in ((query, heads), (key, shared), (value, shared))
        )
        own = {name: make(x) if callable(make) else make for name, make in options.items()}
        y = F.scaled_dot_product_attention(q, k, v, enable_gqa=heads != shared, **own)
        return out(y.transpose(1, 2).flatten(2))

    narrow = 96 * shared // heads
    return Function(run, *(nn.Linear(96, n) for n in (96, narrow, narrow, 96))), (75, 96)


def _convs():
    return [nn.Conv2d(32, 32, 3, padding=1) for _ in range(3)]


with torch.random.fork_rng():
    torch.manual_seed(0)

    LAYERS = {
        "stem": (nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(64, 8, 1)), (3, 21, 18)),
        "negative_pool": (nn.Sequential(nn.Conv2d(6, 16, 1), nn.MaxPool2d(3, 1, 1), nn.Conv2d(16, 12, 1), nn.ReLU(), nn.Conv2d(12, 8, 3, 1, 1)), (6, 5, 4)),
        "patches": (nn.Conv2d(3, 40, 4, 4), (3, 13, 16)),
        "thin_line": (nn.Conv1d(1, 16, 10, 5), (1, 63)),
        "thin_volume": (nn.Conv3d(3, 16, 3, (1, 2, 2), 1), (3, 4, 7, 6)),
        "odd_channels": (_then(nn.Conv2d(19, 37, 3, 1, 1), nn.ReLU6(), 5), (19, 6, 7)),
        "dilated": (nn.Conv2d(64, 72, 3, (1, 2), (4, 1), (3, 2)), (64, 7, 9)),
        "deep": (nn.Conv2d(128, 136, 3, 1, 1), (128, 5, 5)),
        "thin_groups": (_then(nn.Conv2d(64, 64, 3, 1, 1, groups=16), nn.LeakyReLU(0.1)), (64, 6, 5)),
        "wide_groups": (nn.Conv2d(96, 42, 3, 2, 1, groups=3), (96, 6, 5)),
        "odd_groups": (nn.Conv2d(111, 15, 2, groups=3), (111, 4, 5)),
        "multiplier": (nn.Conv2d(12, 36, 3, groups=12), (12, 6, 5)),
        "depthwise": (_then(nn.Conv2d(24, 24, 3, 2, 1, groups=24), nn.Hardswish()), (24, 9, 19)),
        "depthwise_7": (nn.Conv2d(32, 32, 7, 1, 3, groups=32), (32, 8, 9)),
        "depthwise_line": (nn.Conv1d(7, 7, 5, 1, 4, 2, groups=7), (7, 21)),
        "depthwise_sparse": (nn.Conv1d(8, 8, 3, 5, 300, 256, groups=8), (8, 400)),
        "depthwise_wide": (nn.Conv1d(8, 8, 70, groups=8), (8, 75)),
        "depthwise_volume": (nn.Conv3d(8, 8, 3, 1, 1, groups=8), (8, 3, 4, 5)),
        "doubling": (_then(nn.ConvTranspose2d(32, 16, 2, 2), nn.ReLU()), (32, 5, 4)),
        "overlapping": (_then(nn.ConvTranspose2d(16, 8, (4, 3), (2, 3), (1, 0), (0, 2), 2, dilation=(1, 2)), nn.Mish()), (16, 5, 4)),
        "residual": (Function(_block, *_convs()), (32, 6, 5)),
        "late_residual": (Function(_late_residual, *_convs()), (32, 6, 5)),
        "sigmoid": (_then(nn.Conv2d(16, 16, 1), nn.Sigmoid()), (16, 4, 4)),
        "tanh": (_then(nn.Conv2d(16, 16, 1), nn.Tanh()), (16, 4, 4)),
        "hardsigmoid": (_then(nn.Conv2d(16, 16, 1), nn.Hardsigmoid()), (16, 4, 4)),
        "mlp": (nn.Sequential(nn.Linear(320, 640), nn.GELU(), nn.Linear(640, 33), nn.GELU("tanh")), (9, 320)),
        "normed": (Function(_normed, nn.Linear(40, 96), nn.LayerNorm(96), nn.Linear(96, 96), nn.LayerNorm(96, bias=False), nn.Linear(96, 8)), (9, 40)),
        "odd_linear": (nn.Linear(301, 77), (301,)),
        "gated": (Function(_gated, nn.Linear(64, 192), nn.Linear(64, 192), nn.Linear(192, 64)), (9, 64)),
        "attention": _attention(4, 4),
        "causal": _attention(3, 1, is_causal=True),
        "masked": _attention(2, 2, attn_mask=lambda x: x[:, None, None, :, 0] > -0.5),
        "biased": _attention(2, 2, attn_mask=lambda x: x[:, None, None, :, 0]),
    }  # fmt: skip
