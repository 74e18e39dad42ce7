"""Calibration takes shortcuts, which must not show in its results."""

import pytest
import torch
from torch import nn

import qfx
from qfx import passes as P
from qfx.passes.base import observers
from tests.models import Function, images, residual, sqnr


def wide():
    """Large enough for PyTorch to choose oneDNN, with one conv of each kind."""
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 7, 2, 3), nn.ReLU(), nn.Conv2d(32, 64, 1, bias=False), nn.ReLU6()),
        *(nn.Conv2d(64, 64, 3, groups=64), nn.Conv2d(64, 32, 3, dilation=2, groups=4), nn.ReLU()),
        nn.Conv2d(32, 8, (1, 3)),
    )


@pytest.mark.parametrize("model", [wide, residual])
def test_calibrate_finds_the_very_ranges_that_calling_the_graph_does(model):
    data = [torch.randn(size, 3, 64, 64) for size in (4, 1, 2)]
    called = qfx.prepare(qfx.capture(model(), data[0]))
    calibrated = qfx.Pipeline([P.Calibrate(data)])(called).graph_module
    for x in data:
        called(x)
    for a, b in zip(observers(called), observers(calibrated), strict=True):
        assert torch.equal(a.low, b.low) and torch.equal(a.high, b.high)


@pytest.mark.parametrize("options", [{}, {"fold_weights": False}, {"exclude": "0"}])
def test_the_quantized_graph_keeps_the_usual_layout(options):
    data = images(size=32)
    graph = qfx.quantize(wide(), data, effort=0, **options)
    assert all(x.is_contiguous() for x in [*graph.state_dict().values(), graph(data[0])])


def test_an_op_that_reads_memory_is_calibrated_on_the_layout_that_it_expects():
    def forward(x, conv, linear):
        return linear(conv(x).as_strided((len(x), 100), (800, 1)))

    conv, data = nn.Conv2d(3, 8, 3), images()
    conv.bias.data[1:] = 1000  # Only the first channel is read.
    model = Function(forward, conv, nn.Linear(100, 4))
    assert sqnr(model(data[0]), qfx.quantize(model, data, effort=0)(data[0])) > 25


def test_a_dilated_conv_on_which_onednn_crashes_channels_last_is_calibrated():
    model, x = nn.Conv2d(3, 8, 1, stride=2, padding=1, dilation=2), torch.randn(3, 3, 14, 1)
    assert sqnr(model(x), qfx.quantize(model, x)(x)) > 25


def test_a_result_with_a_second_reader_is_not_rectified_in_place():
    def forward(x, a, b, c):
        y = a(x)
        return b(y.relu()) + c(y * 2)

    model, data = Function(forward, *(nn.Conv2d(3, 3, 1) for _ in range(3))), images()
    assert sqnr(model(data[0]), qfx.quantize(model, data, effort=0)(data[0])) > 25
