import dataclasses
import math

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import qfx
from bench.accuracy import npu_rules
from qfx.ir.numbers import qdq
from qfx.ir.numbers.spec import Spec
from qfx.observers import make_observer
from qfx.targets import get_target
from tests.models import Function, count, residual, sqnr, with_statistics
from tests.testing.engines import NO_KERNEL

onnxruntime = pytest.importorskip("onnxruntime")
aten = torch.ops.aten
POWER_OF_TWO = Spec(symmetric=True, observer="power_of_two")


def exported(graph, tmp_path):
    qfx.export(graph, path := str(tmp_path / "model.onnx"))
    return path


def as_written(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def best_power(x):
    """By trying every one on the data itself."""
    errors = {
        2.0**n: (torch.fake_quantize_per_tensor_affine(x, 2.0**n, 0, -128, 127) - x).double().norm()
        for n in range(-30, 20)
    }
    return min(errors, key=errors.get)


@pytest.mark.parametrize("size", [1e-4, 0.7, 3, 900])
@pytest.mark.parametrize("shape", [torch.clone, torch.relu, torch.sinh, lambda x: -x.abs().sqrt()])
def test_the_scale_is_the_power_of_two_with_the_least_squared_error(size, shape):
    x = shape(torch.randn(40_000)) * size
    parts = x[x.abs().argsort()].chunk(4)  # The range grows with each.
    alone, first, second = (make_observer(POWER_OF_TWO) for _ in range(3))
    for i, part in enumerate(parts):
        alone(part)
        (first if i < 2 else second)(part)
    first.merge(second)
    assert float(alone.grid().scale) == float(first.grid().scale) == best_power(x)
    assert torch.equal(alone.counts, first.counts)


def test_a_global_pools_input_does_not_outvote_its_result():
    maps = torch.zeros(16, 64, 7, 7)
    maps[..., 0, 0] = torch.rand(16, 64) * 4
    maps[0, 0, 0, 0] = 6
    graph = qfx.quantize(nn.AdaptiveAvgPool2d(1), maps, target="ryzenai", effort=0)
    scales = {node.args[1] for node in graph.graph.nodes if node.target is qdq.Q}
    assert scales == {best_power(maps) / 2}


def test_the_power_of_two_observer_refuses_grids_that_it_cannot_judge():
    for change in ({"symmetric": False}, {"dtype": torch.int16}, {"axis": 0}):
        with pytest.raises(qfx.Error, match="power_of_two"):
            make_observer(dataclasses.replace(POWER_OF_TWO, **change))


class Blocks(nn.Module):
    """One of each pattern that the NPU has a rule for."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(16)
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 1) for _ in range(4))
        self.narrow, self.fc = nn.Conv2d(16, 8, 1, bias=False), nn.Linear(8, 5)

    def forward(self, x):
        a, b, c, d = self.convs
        x = functional.max_pool2d(self.stem(functional.pad(x, (0, 2, 0, 2))).relu(), 2)
        x = (a(x) + x).relu()
        x = torch.cat([x, functional.leaky_relu(b(x), 0.1)], 1)
        x = functional.avg_pool2d(functional.hardswish(self.narrow(self.norm(x).relu())), 2)
        x = x * functional.hardsigmoid(c(x.mean((2, 3), keepdim=True)))
        left, right = functional.relu6(d(x)).chunk(2, 1)
        x = torch.cat([right - left, left * 0.5 + x[:, -1][:, None]], 1)
        return self.fc(functional.dropout(x.mean((2, 3)), training=False)).softmax(1)


@pytest.mark.parametrize("effort", [0, 2])
def test_the_file_keeps_every_rule_and_computes_what_the_graph_does(tmp_path, effort):
    model, x = with_statistics(Blocks()), torch.randn(8, 3, 28, 28)
    graph = qfx.quantize(model, x, target="ryzenai", effort=effort)
    checked, broken = npu_rules.check(path := exported(graph, tmp_path))
    assert not broken
    assert len(checked) == 15
    torch.testing.assert_close(as_written(path, x), graph(x), rtol=0, atol=2**-7)
    assert sqnr(model(x), graph(x)) > 30
    # As in Quark's files: a 7 × 7 mean is a sum times 21 / 1024, and a sixth is 2731 / 16384.
    file = npu_rules.File(path)
    factors = [file.constants.get(n.input[1]) for n in file.nodes if n.op_type == "Mul"]
    assert [f.item() for f in factors if f is not None] == [1.0001220703125, 1.0048828125] * 2


def conv(weight=1.0, bias=1.0):
    layer = nn.Conv2d(4, 4, 1)
    layer.weight.data *= weight
    layer.bias.data *= bias
    return layer


def cancelling():
    layer = nn.Conv2d(4, 4, 1, bias=False)
    layer.weight.data = torch.tensor([1.0, -1, 1, -1]).repeat(4, 1)[..., None, None]
    return layer


EXTREME = {
    "layer: output shift": Function(lambda x, c: c(x[:, :1] + x * 1e-5), cancelling()),
    "layer: bias shift": conv(weight=1e-5),
    "add: inputs": Function(lambda x, a, b: a(x) + b(x), conv(), conv(1e-4, 1e-4)),
    "add: output": Function(lambda x, a: (a(x) + -0.9).relu(), conv(0, 0).requires_grad_(False)),
    "mul: shift": Function(lambda x, a: a(x).relu() * (a(x) * -1 + 0.004).relu(), conv()),
    "hard sigmoid": nn.Sequential(conv(1e-4, 1e-4), nn.Hardsigmoid()),
}
EXTREME["add: output"].part0.bias.data += 0.90001


@pytest.mark.parametrize("rule", EXTREME)
def test_a_limit_that_the_best_scales_would_break_is_kept(tmp_path, rule):
    model, x, target = EXTREME[rule], torch.randn(8, 4, 6, 6), get_target("ryzenai")
    free = qfx.quantize(model, x, target=dataclasses.replace(target, fixed_point=False), effort=0)
    assert any(rule in place for place in npu_rules.check(exported(free, tmp_path))[1])
    limited = qfx.quantize(model, x, target=target, effort=0)
    assert not npu_rules.check(exported(limited, tmp_path))[1]
    actual, expected = limited(x), model(x)
    assert torch.equal(actual, free(x))  # The limits cost nothing here.
    assert (actual - expected).square().mean().sqrt() < 2**-5
    # The best scale may clip a rare value. Elsewhere no grid is coarser than 8 bits over the
    # largest tensor.
    clipped = (expected > actual.max()) | (expected < actual.min())
    assert (actual - expected).masked_fill(clipped, 0).abs().max() < 0.1


def test_limits_that_contradict_each_other_name_the_op():
    gate = Function(lambda x, a: functional.hardsigmoid(x) + a(x), conv(1e5))
    with pytest.raises(qfx.Error, match="fit the NPU's limits"):
        qfx.quantize(gate, torch.randn(2, 4, 6, 6), target="ryzenai", effort=0)


def test_a_large_global_pool_is_split(tmp_path):
    model, x = nn.Sequential(conv(), nn.AdaptiveAvgPool2d(1)), torch.rand(4, 4, 32, 32)
    graph = qfx.quantize(model, x, target="ryzenai", effort=0)
    assert not npu_rules.check(exported(graph, tmp_path))[1]
    assert sqnr(model(x), graph(x)) > 30


def test_replacing_a_sigmoid_is_said_and_can_be_declined():
    model, x = nn.Sequential(conv(), nn.SiLU(), conv()), torch.randn(4, 4, 6, 6)
    with pytest.warns(qfx.Warning, match="hard sigmoid.*'1'"):
        assert count(qfx.quantize(model, x, target="ryzenai"), aten.hardsigmoid.default) == 1
    assert count(qfx.quantize(model, x, target="ryzenai", exclude="1"), aten.silu.default) == 1


@pytest.mark.filterwarnings(NO_KERNEL)
@pytest.mark.parametrize(
    ("target", "activation", "weight", "least"),
    [("ryzenai-int8", "uint8", "int8", 35), ("ryzenai-int16", "uint16", "int16", 75)],
)
def test_the_float_scale_presets_store_what_quark_does(tmp_path, target, activation, weight, least):
    model, x = residual(), torch.randn(8, 3, 12, 12)
    graph = qfx.quantize(model, x, target=target, effort=0)
    file = npu_rules.File(path := exported(graph, tmp_path))
    layers = [node for node in file.nodes if node.op_type in npu_rules.LAYERS]
    assert [node.op_type for node in layers] == ["Conv", "Conv", "Gemm"]
    for layer in layers:
        scales, zeros = zip(
            *([file.constants[c] for c in file.makers[name].input[1:]] for name in layer.input),
            strict=True,
        )
        assert [zero.dtype for zero in zeros] == [activation, weight, "int32"]
        assert math.isclose(scales[0] * scales[1], scales[2], rel_tol=1e-6)
    onnx.checker.check_model(path, full_check=True)
    assert sqnr(model(x), as_written(path, x)) > least
    assert sqnr(model(x), qfx.lower(graph, strict=True)(x)) > least


def test_an_int32_bias_follows_each_channels_scale():
    target = dataclasses.replace(get_target("cpu-vnni"), bias=Spec(dtype=torch.int32))
    model, x = nn.ConvTranspose2d(4, 6, 2, groups=2), torch.randn(4, 4, 5, 5)
    graph = qfx.quantize(model, x, target=target, effort=0)
    assert count(graph, qdq.DQ_PER_CHANNEL) == 2
    assert sqnr(qfx.quantize(model, x, target="cpu-vnni", effort=0)(x), graph(x)) > 70


def test_making_room_for_one_int32_bias_spares_a_shared_weights_other_use():
    model = Function(lambda x, fc: (fc(x * 1e-9), fc(x)), nn.Linear(8, 8))
    x = torch.randn(16, 8)
    graph = qfx.quantize(model, x, target="ryzenai-int8", effort=0)
    assert min(map(sqnr, model(x), graph(x))) > 35


def test_the_limits_hold_step_by_step_and_after_saving(tmp_path):
    model, x = EXTREME["layer: bias shift"], torch.randn(8, 4, 6, 6)
    prepared = qfx.prepare(qfx.capture(model, x), target="ryzenai")
    prepared(x)
    qfx.save(qfx.convert(prepared), tmp_path / "model.qfx")
    assert not npu_rules.check(exported(qfx.load(tmp_path / "model.qfx"), tmp_path))[1]
