import dataclasses

import pytest
import torch
from torch import nn

import qfx
from qfx.engines.onnx.onnxruntime import OnnxRuntime
from qfx.engines.onnx.openvino import OpenVINO
from qfx.engines.onnx.openvino.builder import OpenVinoBuilder
from qfx.engines.verify import unexplained_sqnr
from qfx.targets import host_saturates
from qfx.testing import assert_engine_agrees
from tests.models import Function, images, residual, sqnr


class ForgetsSigmoid(OpenVinoBuilder):
    def unary(self, op, x):
        return super().unary("tanh" if op == "sigmoid" else op, x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Faulty(OpenVINO):
    def builder(self):
        return ForgetsSigmoid(self.name, host_saturates())


class SlightlyOff(OpenVinoBuilder):
    def unary(self, op, x):
        return self.node("Mul", super().unary(op, x), self.constant(torch.tensor(self.factor)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subtle(OpenVINO):
    factor: float

    def builder(self):
        builder = SlightlyOff(self.name, host_saturates())
        builder.factor = self.factor
        return builder


class WritesNonsense(OpenVinoBuilder):
    def unary(self, op, x):
        return self.node("NoSuchOp", x)


def with_builder(engine, builder):
    return type("Engine", (engine,), {"builder": lambda self: builder(self.name, False)})()


@pytest.fixture
def x():
    with torch.no_grad():
        yield torch.randn(4, 8)


@pytest.fixture
def graph(x):
    return qfx.quantize(nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 3)), x)


def test_a_wrong_program_is_replaced_by_pytorch_and_reported(graph, x):
    lowered = qfx.lower(graph, engine=Faulty())
    with pytest.warns(qfx.Warning, match=r"PyTorch, not openvino, runs '2' .*wrongly, at -?\d"):
        assert torch.equal(lowered(x), graph(x))
    assert torch.equal(lowered(x * 2), graph(x * 2))
    report = qfx.inspect(lowered)
    assert {"0", "1", "2"} <= {layer.name for layer in report.in_pytorch}
    assert report.partitions == report.int8_share == report.executed_int8_share == 0


def test_each_shape_is_verified_and_reported(graph, x):
    lowered = qfx.lower(graph, engine=Faulty())
    with pytest.warns(qfx.Warning, match="wrongly"):
        for rows in range(5, 12):  # The last ones share a program with dynamic shapes.
            batch = torch.randn(rows, 8)
            assert torch.equal(lowered(batch), graph(batch))
    [layer] = qfx.inspect(lowered).in_pytorch
    assert "wrongly" in layer.reason


@pytest.mark.filterwarnings("ignore:.*computes in float:qfx.Warning")
@pytest.mark.parametrize("options", [{"target": "cpu-dynamic"}, {"fold_weights": False}])
def test_a_fault_is_found_beside_every_kind_of_q(x, options):
    graph = qfx.quantize(nn.Sequential(nn.Linear(8, 5), nn.Sigmoid()), x, **options)
    with pytest.raises(qfx.Error, match="wrongly"):
        qfx.lower(graph, engine=Faulty(), strict=True)(x)


def test_strict_refuses_every_call_of_a_wrong_program(graph, x):
    lowered = qfx.lower(graph, engine=Faulty(), strict=True)
    for _ in range(2):
        with pytest.raises(qfx.Error, match="wrongly"):
            lowered(x)


def test_a_batch_with_nan_does_not_count_as_the_first(graph, x):
    lowered = qfx.lower(graph, engine=Faulty())
    lowered(x * torch.nan)
    with pytest.warns(qfx.Warning, match="wrongly"):
        lowered(x)


@pytest.mark.parametrize("quantized, factor, least", [(True, 1.01, 38), (False, 1.001, 55)])
def test_a_small_fault_is_found_where_rounding_is_smaller_still(quantized, factor, least):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Sigmoid()), torch.randn(64, 32)
    graph = qfx.quantize(model, x) if quantized else qfx.capture(model, x)
    assert sqnr(graph(x), qfx.lower(graph, engine=Subtle(factor=factor, verify=False))(x)) > least
    with pytest.raises(qfx.Error, match="wrongly"):
        qfx.lower(graph, engine=Subtle(factor=factor), strict=True)(x)


def test_a_warm_up_on_zeros_does_not_count_as_the_first(x):
    graph = qfx.quantize(nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh()), x, effort=0)
    lowered = qfx.lower(graph, engine=Subtle(factor=2.0))
    assert not lowered(torch.zeros_like(x)).any()
    with pytest.warns(qfx.Warning, match="wrongly"):
        lowered(x)


@pytest.mark.parametrize("engine", [OpenVINO, OnnxRuntime])
def test_a_part_that_does_not_compile_is_reported_and_runs_in_pytorch(graph, x, engine):
    lowered = qfx.lower(graph, engine=with_builder(engine, WritesNonsense))
    with pytest.warns(qfx.Warning, match="PyTorch, not .*could not compile"):
        assert torch.equal(lowered(x), graph(x))
    assert qfx.inspect(lowered).partitions == 0
    with pytest.raises(qfx.Error, match="could not compile"):
        qfx.lower(graph, engine=with_builder(engine, WritesNonsense), strict=True)(x)


def test_a_bad_option_is_an_error_and_not_a_reason_to_run_in_pytorch(graph, x):
    with pytest.raises(qfx.Error, match=r"NO_SUCH_KEY.*options"):
        qfx.lower(graph, config={"NO_SUCH_KEY": 1})(x)


def test_without_verifying_the_fault_shows(graph, x):
    assert sqnr(graph(x), qfx.lower(graph, engine=Faulty(verify=False))(x)) < 10
    with pytest.raises(AssertionError, match="sigmoid"):
        assert_engine_agrees(graph, x, engine=Faulty())


def test_verifying_draws_none_of_the_callers_random_numbers(graph, x):
    lowered, before = qfx.lower(graph, engine=Faulty()), torch.get_rng_state()
    with pytest.warns(qfx.Warning):
        lowered(x)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("width", [1, 16])
def test_rounding_that_has_spread_through_a_deep_graph_is_no_fault(width):
    layers = [layer for _ in range(12) for layer in (nn.Linear(32, 32), nn.LayerNorm(32))]
    model, x = nn.Sequential(*layers, nn.Linear(32, width)), torch.randn(64, 32)
    lowered = qfx.lower(qfx.quantize(model, x))
    [part], ratios = lowered.static_plan(((1, 32),)).parts, []
    for row in x.split(1):
        outputs = part.graph(row + torch.randn_like(row) * 0.003)  # A few integers change.
        ratios.append(sqnr(part.graph(row)[0], outputs[0]))
        assert unexplained_sqnr(part.graph, [row], outputs) is None
    assert min(ratios) < 30


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_zeros_masks_and_narrow_floats_are_no_fault(dtype):
    def outputs(x, model, norm):
        y = model(x)
        return norm(y).mean(1), y.masked_fill(y < 0, -torch.inf), (y + 100) - 100

    model = Function(outputs, residual(), nn.LayerNorm(5)).to(dtype)
    [x] = images(1)
    lowered = qfx.lower(qfx.capture(model, x.to(dtype)), strict=True)
    assert lowered(x.to(dtype))[1].isinf().any()
    assert qfx.inspect(lowered).partitions == 1


@pytest.mark.parametrize("bias", [0.0, 0.1])
@torch.no_grad()
def test_a_norm_with_a_negative_weight_is_right_on_openvino(bias):
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8))
    model[0].weight[3], model[0].bias[:] = -1, bias
    graph = qfx.quantize(model, x := torch.randn(64, 16))
    assert sqnr(graph(x), qfx.lower(graph, verify=False)(x)) > 40
