"""Where a batch norm is folded. The float model is the oracle."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import qfx
from qfx import passes as P
from qfx.ir.numbers import qdq
from qfx.testing import assert_keeps_function, assert_same_outputs
from tests.models import Function, count, sqnr, with_statistics
from tests.ordinary import ENGINES, IMAGE, ROW, TOKENS, check, conv, data
from tests.testing.engines import NO_KERNEL

aten = torch.ops.aten
pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings(NO_KERNEL)]


def tied():
    first, second = conv(), conv()
    second.weight = first.weight
    return nn.Sequential(first, nn.BatchNorm2d(4), second, nn.BatchNorm2d(4))


def then_norm(layer, channels=4, **options):
    return nn.Sequential(layer, nn.BatchNorm2d(channels, **options))


# The model, the shape of a sample, and how many batch norms must be left.
FOLDING = {
    "conv called twice": lambda: (
        Function(lambda x, c, a, b: b(c(a(c(x)))), conv(), nn.BatchNorm2d(4), nn.BatchNorm2d(4)),
        IMAGE,
        0,
    ),
    "conv called once more without its norm": lambda: (
        Function(lambda x, c, n: n(c(x)) + c(x), conv(), nn.BatchNorm2d(4)),
        IMAGE,
        0,
    ),
    "tied weights": lambda: (tied(), IMAGE, 0),
    "second user": lambda: (
        Function(lambda x, c, n: n(y := c(x)) + y, conv(), nn.BatchNorm2d(4)),
        IMAGE,
        1,
    ),
    "grouped transposed": lambda: (then_norm(nn.ConvTranspose2d(4, 6, 3, groups=2), 6), IMAGE, 0),
    "large eps": lambda: (then_norm(conv(), eps=0.5), IMAGE, 0),
    "no affine": lambda: (then_norm(conv(bias=False), affine=False), IMAGE, 0),
    "no running statistics": lambda: (then_norm(conv(), track_running_stats=False), IMAGE, 1),
    "linear": lambda: (nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6)), ROW, 0),
    "linear, other axis": lambda: (nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6)), TOKENS, 1),
    "weight norm": lambda: (then_norm(parametrizations.weight_norm(conv())), IMAGE, 0),
    "weight norm by hook": lambda: (then_norm(nn.utils.weight_norm(conv())), IMAGE, 0),
    "spectral norm": lambda: (then_norm(parametrizations.spectral_norm(conv())), IMAGE, 0),
}


@pytest.mark.parametrize("name", FOLDING)
def test_batch_norm_is_folded_just_where_that_keeps_the_function(name):
    model, shape, left = FOLDING[name]()
    model, batches = with_statistics(model), data(shape)
    graph = qfx.capture(model, batches[0])
    assert_same_outputs(model, graph, batches, tolerance=1e-5)
    assert_keeps_function(qfx.Pipeline([P.Canonicalize(), P.FoldBatchNorm()]), graph, batches)
    quantized = check(model, batches)
    assert count(quantized, aten.batch_norm.default) == left
    assert count(quantized, qdq.Q_PER_CHANNEL) == 0  # Every weight is stored as integers.


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = conv(), nn.BatchNorm2d(4)

    def forward(self, x):
        self.norm.running_mean += 0.5
        return self.norm(self.conv(x))


@pytest.mark.parametrize("engine", [None, *ENGINES])
def test_a_buffer_that_the_model_mutates_keeps_changing_from_where_it_was(engine):
    model, batches = Drifting().eval(), data(IMAGE)
    quantized = qfx.quantize(model, batches)
    assert not model.norm.running_mean.any()
    if engine:
        with pytest.warns(qfx.Warning, match="PyTorch, not"):
            quantized = qfx.lower(quantized, engine=engine)
    for _ in range(3):
        assert sqnr(model(batches[0]), quantized(batches[0])) > 35
