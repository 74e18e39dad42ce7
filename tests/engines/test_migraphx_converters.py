import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.engines.migraphx.engine import MIGraphX
from qfx.ir.calls.tree import tensors_in
from qfx.ir.numbers import qdq
from tests.converters import harness
from tests.engines.migraphx_library import AsForGpu, needed, products
from tests.models import Function, Residual, sqnr, with_statistics

pytestmark = needed
TRANSPOSED = [name for name in harness.QUANTIZED if "transpose" in name]
IN_INT8 = [name for name in harness.QUANTIZED if name not in TRANSPOSED]


@pytest.fixture(params=[MIGraphX, AsForGpu])
def engine(request):
    return request.param(target="ref")


@pytest.mark.parametrize("name", harness.CASES)
def test_float_case_agrees_with_the_model(name, engine):
    if name == "products" and isinstance(engine, AsForGpu):
        pytest.xfail("MIGraphX misorders three products of x, when one has x on both sides.")
    harness.check_float(name, engine)


@pytest.mark.parametrize("target", ["migraphx", "cpu-vnni"])
@pytest.mark.parametrize("name", IN_INT8)
def test_quantized_case_agrees_with_its_graph(name, target, engine):
    harness.check_quantized(name, engine, target)


@pytest.mark.parametrize("name", TRANSPOSED)
def test_quantized_transposed_convolution_agrees_and_is_reported_as_float(name, engine):
    with pytest.warns(qfx.Warning, match="no int8 transposed convolution"):
        harness.check_quantized(name, engine, "cpu-vnni")


@pytest.mark.parametrize("name", harness.QUANTIZED)
def test_layer_in_float16_agrees_with_the_model(name):
    harness.check_float(name, MIGraphX(target="ref", precision="float16"), tolerance=1e-2)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("target", ["migraphx", "cpu-vnni"])
@pytest.mark.parametrize("name", [name for name in IN_INT8 if name != "transformer"])
def test_quantized_layers_become_int8_instructions(name, target, precision):
    found = products(harness.quantized(name, target), precision=precision)
    assert found
    assert found.keys() <= {"quant_convolution", "quant_dot"}


def _agrees(model, x, engine):
    actual = qfx.lower(qfx.capture(model, x), engine=dataclasses.replace(engine), strict=True)(x)
    with torch.no_grad():
        torch.testing.assert_close(actual, model(x), equal_nan=True)


def test_many_rows_are_sorted_rightly_on_ref():
    _agrees(Function(lambda x: [*x.topk(3, 1)]), torch.randn(8, 200, 8), MIGraphX(target="ref"))


def test_a_pad_keeps_its_value_and_its_axes_before_a_window(engine):
    def function(x, conv):
        sides = (1, 1, 1, 1)
        padded = F.pad(x, sides, value=0.5), F.pad(x, sides), F.pad(x[:, 1:], (0, 0, 0, 0, 1, 0))
        return [*map(conv, padded), F.max_pool2d(F.pad(-x.abs(), sides), 2)]

    _agrees(Function(function, nn.Conv2d(2, 2, 3, padding=1)), torch.randn(2, 2, 4, 4), engine)


def test_equality_and_extremes_are_exact(engine):
    rows = [[1, 1 + 2**-23], [-math.inf, -math.inf], [math.inf, math.inf]]
    model = Function(lambda x: [x == 1, x == -math.inf, x.amax(1), x.amin(1)])
    _agrees(model, torch.tensor(rows), engine)
    _agrees(Function(lambda x: x == x.flip(1)), torch.tensor([[math.nan, 1], [2, 2]]), engine)


def test_scalars_enter_and_leave(engine):
    _agrees(Function(lambda x: [x, x * 2, x.expand(2, 3)]), torch.tensor(1.5), engine)


def test_ties_round_to_even_and_the_ends_saturate():
    grid = (0.5, 1, -128, 127, torch.int8)
    x = torch.tensor([[-900, -0.75, -0.25, 0.25, 0.75, 1.25, 900]])
    _agrees(Function(lambda x: qdq.Q(x, *grid)), x, MIGraphX(target="ref"))


def test_a_residual_is_not_rounded_with_the_layer_that_shares_it(engine):
    model = Function(lambda x, layer: (y := x.tanh()) + 0.01 * layer(y), nn.Linear(8, 8))
    x = torch.randn(16, 8)
    graph = qfx.quantize(model, x, target="migraphx", effort=0)
    assert sqnr(graph(x), qfx.lower(graph, engine=engine)(x)) > 80


def test_scales_along_the_input_channels_of_a_square_weight_stay_right(engine):
    def function(x, integers, scales):
        weight = qdq.DQ_PER_CHANNEL(integers, scales, None, 1, -127, 127, torch.int8)
        return F.linear(qdq.DQ(qdq.Q(x, *grid), *grid), weight)

    grid = (0.25, 0, -128, 127, torch.int8)
    model = Function(function, torch.randint(-127, 127, (4, 4), dtype=torch.int8), torch.rand(4))
    with pytest.warns(qfx.Warning, match="output channels"):
        _agrees(model, torch.randint(-9, 9, (2, 4)) / 4, engine)


def test_float16_keeps_small_scales_and_large_squares(engine):
    engine = dataclasses.replace(engine, precision="float16")
    layer, x = nn.Linear(64, 8, bias=False), torch.randn(4, 64) / 100
    nn.init.normal_(layer.weight, std=1e-2)
    graph = qfx.quantize(layer, x, target="migraphx", effort=0)
    assert sqnr(graph(x), qfx.lower(graph, engine=engine)(x)) > 45
    norm, x = nn.LayerNorm(64), torch.randn(4, 64) * 1000
    assert sqnr(norm(x), qfx.lower(qfx.capture(norm, x), engine=engine)(x)) > 55


def test_a_float16_graph_takes_and_returns_float16(engine):
    graph = qfx.capture(with_statistics(Residual()), x := harness.sample("residual", 2))
    expected = graph(x)
    actual = qfx.lower(graph.half(), engine=engine, strict=True)(x.half())
    assert actual.dtype == torch.float16
    assert sqnr(expected, actual) > 50


@pytest.mark.parametrize(
    "name", ["arithmetic", "where", "gates", "interpolations", "channel_norms", "transformer"]
)
def test_the_numbers_that_converters_add_to_a_float16_model_are_float16(name, engine):
    model, x = copy.deepcopy(harness.CASES[name][0]).half(), harness.sample(name, 2).half()
    actual = qfx.lower(qfx.capture(model, x), engine=engine, strict=True)(x)
    for expected, one in zip(tensors_in(model(x)), tensors_in(actual), strict=True):
        assert one.dtype == torch.float16
        assert sqnr(expected.float(), one.float()) > 50


def test_a_mask_scaled_past_float16_leaves_the_rest_finite(engine):
    model = Function(lambda x: (x + (x < -1).half() * -1e9).softmax(-1))
    x = torch.randn(4, 8).half()
    assert sqnr(model(x), qfx.lower(qfx.capture(model, x), engine=engine, strict=True)(x)) > 50


@pytest.mark.parametrize("target", ["migraphx", "cpu-vnni"])
def test_float16_before_a_q_does_not_lose_its_rounding(target, engine):
    model = Function(lambda x, layer: layer(x * 2), nn.Linear(8, 8, bias=False))
    x = torch.randn(16, 8).half().float()
    graph = qfx.quantize(model, x, target=target, effort=0)
    assert sqnr(graph(x), qfx.lower(graph, engine=engine, precision="float16")(x)) > 55


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x > 0.5).int(),
        lambda x: (x * 3).int().float(),
        lambda x: (x * 3).long() * 2,
        lambda x: (x * 3).char().int(),
        lambda x: (x * 3).int().char() * 0.5,
    ],
)
def test_casts_truncate_and_leave_the_ops_around_them_alone(function, engine):
    _agrees(Function(function), torch.randn(4, 8), engine)
