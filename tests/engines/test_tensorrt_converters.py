import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.engines.tensorrt import binding as tensorrt_library
from qfx.ir.numbers import qdq
from tests.converters import harness
from tests.engines.tensorrt_engines import needs_tensorrt, on_both
from tests.models import Function, sqnr

pytestmark = [needs_tensorrt, on_both]
INT8 = (-128, 127, torch.int8)


@pytest.mark.parametrize("name", harness.CASES)
def test_float_case_agrees_with_the_model(name, engine):
    harness.check_float(name, engine())


@pytest.mark.parametrize("name", harness.QUANTIZED)
def test_quantized_case_agrees_with_its_graph(name, engine):
    harness.check_quantized(name, engine(), "tensorrt")


@pytest.mark.parametrize(
    "name", ["sums", "layer_norms", "channel_norms", "masked_attention", "pads", *harness.NETWORKS]
)
def test_float_case_runs_in_float16(name, engine):
    harness.check_float(name, engine(precision="float16"), tolerance=2e-2)


@pytest.mark.parametrize("float32_scales", [True, False], ids=["10.13", "10.12"])
@pytest.mark.parametrize("name", ["conv2d", "linear_tokens", "residual"])
@torch.no_grad()
def test_the_float_remainder_of_int8_runs_in_float16(name, float32_scales, engine, monkeypatch):
    if not float32_scales:
        monkeypatch.setattr(tensorrt_library, "has_float32_scales", lambda _: False)
    graph, x = harness.quantized(name, "tensorrt"), harness.sample(name, 16)
    actual = qfx.lower(graph, engine=engine(precision="float16"), strict=True)(x)
    assert actual.dtype == torch.float32
    assert sqnr(graph(x), actual) > sqnr(harness.CASES[name][0](x), graph(x))


def per_channel(x, scale, zero_point):
    grid = (scale, zero_point, 1, *INT8)
    return qdq.DQ_PER_CHANNEL(qdq.Q_PER_CHANNEL(x, *grid), *grid) + 1


def spread():
    return nn.ConvTranspose2d(4, 6, 2, stride=3, padding=1, dilation=2, groups=2)


# What no TensorRT layer takes as it is: a function, its input's dtype, and its other operands.
SPECIAL = {
    "scalars": (lambda x: [x.sum().sigmoid(), x.max().exp(), -(x > 0).sum()], torch.float32),
    "scalar_q": (lambda x: qdq.DQ(qdq.Q(x.max(), 4.0, 0, *INT8), 4.0, 0, *INT8) + 1, torch.float32),
    "per_channel_q": (per_channel, torch.float32, 2.0 ** -torch.arange(4), torch.zeros(4).long()),
    "bytes": (lambda x: [x.permute(0, 3, 1, 2) / 255, x.long() * 99, x[:, 1], x > 3], torch.uint8),
    "bools": (lambda x: [x.flip(1), torch.cat([x, ~x]), F.pad(x, (1, 1)), x.mT], torch.bool),
    "outputs": (lambda x, w: [y := x + 1, y.clone(), y * 2, w], torch.float32, torch.ones(3)),
    "computed_weight": (lambda x: F.conv2d(x, x[:1, :, :3, :3], x[0, 0, 0, :1]), torch.float32),
    "stride_and_dilation": (lambda x, conv: conv(x), torch.float32, spread()),
    "uneven_padding": (lambda x: F.avg_pool2d(x, 3, 2, 0, True, True, 5), torch.float32),
    "padding_not_counted": (
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        torch.float32,
    ),
    "half": (lambda x, conv: conv(x).relu(), torch.float16, nn.Conv2d(4, 4, 3).half()),
}


@pytest.mark.parametrize("name", SPECIAL)
@torch.no_grad()
def test_special_case_agrees_with_the_model(name, engine):
    function, dtype, *parts = SPECIAL[name]
    model, x = Function(function, *parts), (torch.randn(3, 4, 8, 8) * 5).relu().to(dtype)
    lowered = qfx.lower(qfx.capture(model, x[:2]), engine=engine(), strict=True)
    tolerance = 1e-2 if dtype == torch.float16 else 1e-4
    torch.testing.assert_close(lowered(x), model(x), rtol=tolerance, atol=tolerance)
    assert len(lowered.plan.parts) == 1


@torch.no_grad()
def test_a_transposed_conv_with_stride_and_dilation_runs_in_int8(engine):
    x = torch.randn(2, 4, 5, 5)
    graph = qfx.quantize(spread(), x, target="tensorrt", effort=0)
    actual = qfx.lower(graph, engine=engine(), strict=True)(x)
    torch.testing.assert_close(actual, graph(x), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("function", "dtype", "reason"),
    [
        (lambda x: (x + 250) / 2, torch.uint8, "uint8 arithmetic"),
        (lambda x: (x * 300).byte() / 2, torch.int64, "cast to torch.uint8"),
        (
            lambda x: x.reshape(-1, 1, 1, *[2] * 6).exp().flatten() + 1,
            torch.float32,
            "more than 8 axes",
        ),
        (lambda x: F.avg_pool2d(x.repeat(1, 40, 40), 320) + 1, torch.float32, "rejects its pool"),
    ],
)
@torch.no_grad()
def test_what_tensorrt_cannot_compute_stays_in_pytorch(function, dtype, reason, engine):
    x = (torch.rand(8, 8, 8) * 9).to(dtype)
    graph = qfx.capture(Function(function), x)
    with pytest.warns(qfx.Warning, match=reason):
        lowered = qfx.lower(graph, engine=engine())
    torch.testing.assert_close(lowered(x), function(x), rtol=1e-3, atol=1e-3)
