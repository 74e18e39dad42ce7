"""Tensors whose ranges would ruin a plain choice of scales. The float model is the oracle."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from tests.models import Function
from tests.ordinary import IMAGE, ROW, TOKENS, check, conv, data
from tests.testing.engines import NO_KERNEL, TARGETS, UNREACHED

pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings(NO_KERNEL)]


def boxes_and_scores(x, boxes, scores, head, _):
    large, small = boxes(x) * 640, scores(x).sigmoid()
    both = torch.cat([large, small], 1)
    return both[:, 4:], head(both)


def skip_beside_large(x, large, small, head, other):
    y = small(x)
    return other(y), head(torch.cat([large(x), F.max_pool2d(y, 1)], 1))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("forward", [boxes_and_scores, skip_beside_large])
def test_a_cat_of_very_different_ranges_spares_the_small_part(forward, target):
    large = conv()
    large.weight *= 1000
    check(Function(forward, large, conv(), nn.Conv2d(8, 4, 1), conv()), data(IMAGE), target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo().min, -1e4])
@pytest.mark.parametrize("how", ["add", "fill", "fused"])
def test_an_attention_mask_is_never_quantized(how, fill, target):
    def attend(x, project):
        q, k, v = project(x).chunk(3, -1)
        hidden = (x[:, None, :, 0] > 0.5) & ~torch.eye(6, dtype=torch.bool)
        mask = torch.zeros_like(hidden, dtype=x.dtype).masked_fill(hidden, fill)
        if how == "fused":
            return F.scaled_dot_product_attention(q, k, v, mask)
        scores = q @ k.mT * 0.35
        scores = scores + mask if how == "add" else scores.masked_fill(hidden, fill)
        return scores.softmax(-1) @ v

    graph = check(Function(attend, nn.Linear(8, 24)), data(TOKENS), target)
    # The GPU engines have one float kernel for all of attention.
    products = {"scaled_dot_product_attention", "matmul"}
    in_float = {layer.op for layer in qfx.inspect(graph).in_float}
    assert in_float <= products and bool(in_float) == (qfx.get_target(target).attention != "open")


@pytest.mark.parametrize("effort", [0, 1, 2])
def test_one_layer_at_two_ranges_is_accurate_at_both(effort):
    model = Function(lambda x, layer: (layer(x * 1000), layer(x / 1000)), conv(bias=False))
    check(model, data(IMAGE), effort=effort)


@pytest.mark.filterwarnings(UNREACHED)
@pytest.mark.parametrize("effort", [0, 1, 2])
def test_zero_channels_and_dead_branches_give_finite_and_right_results(effort):
    first, dead, after_dead, last = conv(), conv(), conv(), conv()
    first.weight[1], first.bias[1], dead.bias[:] = 0, 0, -100
    last.weight[2] = 0
    model = Function(
        lambda x, a, b, c, d: (y := c(b(x).relu()), d(a(x) + y)), first, dead, after_dead, last
    )
    check(model, data(IMAGE), effort=effort)


@pytest.mark.filterwarnings(UNREACHED)  # The second layer sees nothing but that bias.
@pytest.mark.parametrize("target", [*TARGETS, "qnnpack"])
@pytest.mark.parametrize("make", [conv, lambda: nn.Linear(8, 8)])
def test_a_bias_that_would_overflow_int32_survives(make, target):
    first = make()
    first.weight *= 1e-4
    first.bias[:] = torch.linspace(-500, 500, len(first.bias))
    model = nn.Sequential(first, nn.ReLU(), make())
    check(model, data(IMAGE if make is conv else ROW, 1e-3), target)
