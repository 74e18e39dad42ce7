"""Channel shuffles, folded into weights."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qfx
from qfx import passes as P
from qfx.ir.analysis.origin import op_name
from qfx.ir.numbers import qdq
from qfx.testing import assert_keeps_function
from tests.models import Function, sqnr

FOLD = qfx.Pipeline([P.Canonicalize(), P.FoldShuffles()])
SHUFFLES = {"transpose", "permute", "channel_shuffle"}
SPELLINGS = [
    F.channel_shuffle,
    lambda x, g: x.unflatten(1, (g, -1)).transpose(2, 1).flatten(1, 2),
    lambda x, g: x.view(len(x), g, -1, 5, 4).permute(0, 2, 1, 3, 4).contiguous().view(x.shape),
]


def shuffles_in(graph):
    return sum(op_name(node) in SHUFFLES for node in graph.graph.nodes)


def shuffles_left(function, *layers, channels=12):
    batches = [torch.randn(size, channels, 5, 4) for size in (2, 1, 3)]
    graph = qfx.capture(Function(function, *layers).eval(), batches[0])
    assert_keeps_function(FOLD, graph, batches, tolerance=1e-5)
    return shuffles_in(FOLD(graph).graph_module)


@pytest.mark.parametrize("shuffle", SPELLINGS)
def test_a_shuffle_goes_into_the_convs_after_it(shuffle):
    def model(x, depthwise, first, second):
        x = shuffle(x, 3)
        return first(depthwise(x)), second(x.split([5, 7], 1)[1][:, 1::2])

    layers = nn.Conv2d(12, 12, 3, groups=12), nn.Conv2d(12, 4, 1), nn.Conv2d(3, 4, 3)
    assert shuffles_left(model, *layers) == 0


@pytest.mark.parametrize(
    "after",
    [
        lambda x, conv: (conv(x), x),
        lambda x, conv: conv(x) + x.mean(),
        lambda x, conv: conv(x[:, :, 1:]),
        lambda x, conv: conv(torch.cat([x, x], -1)),
        lambda x, conv: F.conv2d(x, conv.weight[:, :6], groups=2),
        lambda x, conv: F.conv2d(x, conv.weight.reshape(48, 1, 1, 1), groups=12),
        lambda x, conv: F.conv2d(x, conv.weight[0, :, None], groups=12),
    ],
)
def test_a_shuffle_stays_if_something_needs_its_order(after):
    assert shuffles_left(lambda x, c: after(F.channel_shuffle(x, 3), c), nn.Conv2d(12, 4, 1)) == 1


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x.reshape(-1, 3, 4, 5, 4).transpose(1, 3).reshape(x.shape),
        lambda x: x.reshape(-1, 3, 4, 5, 4).transpose(1, 2).reshape(-1, 12, 4, 5),
        lambda x: x.reshape(-1, 3, 2, 10, 4).transpose(1, 2).reshape(x.shape),
    ],
)
def test_a_transpose_that_moves_pixels_is_no_shuffle(other):
    assert shuffles_left(lambda x, conv: conv(other(x)), nn.Conv2d(12, 4, 1)) == 1


def test_a_shuffle_stays_if_it_would_become_many_slices():
    def model(x, conv):
        return conv(F.channel_shuffle(x, 20)[:, :20])

    assert shuffles_left(model, nn.Conv2d(20, 4, 1), channels=40) == 1


@settings(deadline=None, max_examples=15, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([2, 3, 4])), max_size=6))
def test_any_chain_of_moves_keeps_the_function(steps):
    def model(x, depthwise, half, last):
        for kind, n in steps:
            x = [
                lambda x, n: F.channel_shuffle(x, n),
                lambda x, n: torch.cat([x[:, n:], x[:, :n]], 1),
                lambda x, n: torch.cat([x.chunk(2, 1)[0], half(x.chunk(2, 1)[1]).relu()], 1),
                lambda x, n: depthwise(x),
                lambda x, n: x * n,
            ][kind](x, n)
        return last(F.channel_shuffle(x, 2))

    layers = nn.Conv2d(12, 12, 1, groups=12), nn.Conv2d(6, 6, 1), nn.Conv2d(12, 4, 1)
    assert shuffles_left(model, *layers) <= sum(kind == 0 for kind, _ in steps)


@pytest.mark.parametrize("folded", [True, False])
def test_the_report_matches_layers_whether_or_not_their_channels_were_reordered(folded):
    stage, x = torchvision.models.shufflenet_v2_x0_5().eval().stage2, torch.randn(8, 24, 8, 8)
    model = nn.Sequential(stage, nn.Conv2d(48, 48, 3, groups=48), nn.Conv2d(48, 4, 1))

    def edit(steps):
        return [step for step in steps if folded or not isinstance(step, P.FoldShuffles)]

    q = qfx.quantize(model, x, effort=0, passes=edit)
    assert shuffles_in(q) == (0 if folded else 4)
    assert sqnr(model(x), qfx.lower(q, strict=True)(x)) > 25
    layers = qfx.compare(model, q, x).layers
    assert len(layers) == 16 and min(min(x.sqnr, x.sensitivity) for x in layers) > 20


def test_the_slices_of_a_folded_shuffle_stay_in_integers():
    """ONNX Runtime's quick conv needs a quantized result."""
    stage, x = torchvision.models.shufflenet_v2_x0_5().eval().stage2, torch.randn(8, 24, 8, 8)
    q = qfx.quantize(nn.Sequential(stage, nn.Conv2d(48, 4, 1)), x, effort=0)
    relus = [node for node in q.graph.nodes if op_name(node) == "relu"]
    assert {user.target for node in relus for user in node.users} == {qdq.Q}
