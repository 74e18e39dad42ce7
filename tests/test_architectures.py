"""Real architectures, shrunken but unedited, through `qfx.quantize(model, data)`."""

import pytest
import torch

import qfx
from bench.coverage import zoo
from qfx.ir.calls.tree import tensors_in
from tests.models import sqnr

# These have no op that the others lack, and torchvision cannot shrink them. bench/ has them.
LARGE = "alexnet efficientnet_v2_s googlenet inception_v3 mnasnet1_0 mobilenet_v3_large vgg11_bn"
NAMES = [name for name in zoo.ARCHITECTURES if name not in LARGE.split()]


@pytest.mark.filterwarnings(r"ignore:.*sample.shape\[0\] < 64:qfx.Warning")  # Its own branch.
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_architecture_runs_in_int8_in_one_partition(name):
    model, [*batches, unseen] = zoo.load(name, small=True)
    graph = qfx.quantize(model, batches)
    lowered = qfx.lower(graph, strict=True)
    report = qfx.inspect(lowered)
    assert report.partitions == 1
    assert report.executed_int8_share >= 0.95 * report.int8_share
    assert all("attention" in layer.op + layer.reason for layer in report.in_float)
    expected, simulated, actual = (
        module(**unseen) if isinstance(unseen, dict) else module(unseen)
        for module in (model, graph, lowered)
    )
    assert type(actual) is type(expected)
    a, b, c = (tensors_in(result)[0] for result in (expected, simulated, actual))
    assert sqnr(a, b) > 15  # Untrained weights, and four samples to calibrate on.
    assert sqnr(a, c) > sqnr(a, b) - 3
