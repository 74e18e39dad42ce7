import dataclasses

import onnx
import pytest
import torch
from torch import nn

import qfx
from qfx.ir.numbers import qdq
from qfx.ir.numbers.spec import Spec
from qfx.targets import get_target
from tests.models import Function, count, residual, sqnr

onnxruntime = pytest.importorskip("onnxruntime")
ENGINES = ["onnxruntime", "openvino"]
pytestmark = pytest.mark.filterwarnings("ignore:openvino computes in float")


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8, bias=False))


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_a_dynamic_layer_rounds_each_call_over_its_own_range():
    model, x = nn.Linear(32, 8), torch.randn(3, 5, 32) * 1000
    graph = qfx.quantize(model, torch.zeros(1, 5, 32), target="cpu-dynamic")
    [dequantize] = graph.graph.find_nodes(op="call_function", target=qdq.DQ_PER_CHANNEL)
    integers, scale = (graph.get_buffer(node.target) for node in dequantize.args[:2])
    rounded = torch.quantize_per_tensor_dynamic(x, torch.quint8, False).dequantize()
    assert sqnr(rounded @ (integers * scale[:, None]).T + model.bias, graph(x)) > 100
    assert sqnr(model(x), graph(x)) > 35


def test_the_examples_values_do_not_matter_and_no_data_is_needed():
    model, x = mlp(), torch.randn(4, 32)
    graphs = [
        qfx.quantize(model, torch.zeros(1, 32), target="cpu-dynamic"),
        qfx.quantize(model, x * 50, target="cpu-dynamic", effort=2),
        qfx.convert(qfx.prepare(qfx.capture(model, x), target="cpu-dynamic")),
    ]
    assert all(torch.equal(graph(x), graphs[0](x)) for graph in graphs)


def test_only_layers_with_stored_weights_are_dynamic_and_they_share_an_input():
    layers = nn.Linear(8, 8), nn.Linear(8, 8), nn.Conv1d(4, 4, 1)
    model = Function(lambda x, q, k, c: c(q(x) @ k(x).mT), *layers)
    graph = qfx.quantize(model, torch.randn(2, 4, 8), target="cpu-dynamic")
    assert [count(graph, op) for op in (qdq.CHOOSE, qdq.DQ_PER_CHANNEL, qdq.Q)] == [1, 2, 0]
    with pytest.raises(qfx.Error, match="Nothing"):
        qfx.quantize(layers[2], torch.randn(2, 4, 8), target="cpu-dynamic")


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_agrees_with_a_dynamic_graph_at_any_size_and_range(tmp_path, engine):
    model = mlp()
    graph = qfx.quantize(model, torch.zeros(1, 5, 32), target="cpu-dynamic", dynamic_shapes=[[1]])
    qfx.save(graph, tmp_path / "model.qfx")
    lowered = qfx.lower(qfx.load(tmp_path / "model.qfx"), engine=engine, strict=True)
    for x in (torch.randn(1, 5, 32), torch.rand(3, 9, 32) * 1e3, -torch.rand(2, 1, 32)):
        assert sqnr(graph(x), lowered(x)) > sqnr(model(x), graph(x)) + 10
    torch.testing.assert_close(lowered(x * 0), graph(x * 0))


@pytest.mark.parametrize("observer", ["paired", "minmax"])
def test_onnx_runtime_runs_dynamic_layers_in_int8_without_saturating(observer):
    target, model, x = get_target("cpu-dynamic"), nn.Linear(32, 8), torch.ones(2, 32)
    weight = dataclasses.replace(target.weight, observer=observer)
    nn.init.uniform_(model.weight, 0.9, 1)
    graph = qfx.quantize(model, x, target=dataclasses.replace(target, weight=weight))
    lowered = qfx.lower(graph, strict=True)
    torch.testing.assert_close(lowered(x), graph(x))
    assert qfx.inspect(lowered).executed_int8_share == 1


def test_an_exported_dynamic_model_is_right_under_onnx_runtimes_defaults(tmp_path):
    model, x, path = nn.Linear(32, 8), torch.ones(2, 32), tmp_path / "model.onnx"
    nn.init.uniform_(model.weight, 0.9, 1)
    qfx.export(graph := qfx.quantize(model, x, target="cpu-dynamic"), path)
    onnx.checker.check_model(path, full_check=True)
    ops = [node.op_type for node in onnx.load(path).graph.node]
    assert ops[:2] == ["DynamicQuantizeLinear", "MatMulInteger"]
    session = onnxruntime.InferenceSession(path)
    [y] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), graph(x))


def test_what_cannot_be_dynamic_is_refused():
    for change in ({"symmetric": True}, {"axis": 0}, {"dtype": torch.int16}, {"bounds": (0, 63)}):
        with pytest.raises(qfx.Error, match="dynamic Spec"):
            Spec(dynamic=True, **change)
    with pytest.raises(qfx.Error, match="Only a target's activations"):
        dataclasses.replace(get_target("cpu"), weight=Spec(dynamic=True))


WIDE_WEIGHT = Spec(dtype=torch.int16, symmetric=True, bounds=(-32767, 32767), axis=0)


@pytest.mark.filterwarnings("ignore:.*16-bit:qfx.Warning")
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("change", "least"),
    [
        ({"activation": Spec(dtype=torch.uint16)}, 40),
        ({"weight": WIDE_WEIGHT}, 40),
        ({"activation": Spec(dtype=torch.int16), "weight": WIDE_WEIGHT}, 80),
    ],
)
def test_sixteen_bits_survive_saving_and_the_engines(tmp_path, engine, change, least):
    model, x = residual(), torch.randn(8, 3, 12, 12)
    target = dataclasses.replace(get_target("cpu"), **change)
    qfx.save(graph := qfx.quantize(model, x, target=target, effort=0), tmp_path / "model.qfx")
    lowered = qfx.lower(qfx.load(tmp_path / "model.qfx"), engine=engine, strict=True)
    assert sqnr(model(x), graph(x)) > least
    assert sqnr(graph(x), lowered(x)) > least + 10


@pytest.mark.parametrize(
    ("target", "reason"), [("cpu-dynamic", "at run time"), ("ryzenai-int16", "16-bit")]
)
def test_openvino_says_what_it_computes_in_float(target, reason):
    q = qfx.quantize(nn.Linear(8, 8), torch.randn(4, 8), target=target)
    with pytest.warns(qfx.Warning, match=reason):
        fast = qfx.lower(q, engine="openvino")
    assert reason in qfx.inspect(fast).in_float[0].reason
