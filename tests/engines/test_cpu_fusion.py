"""What OpenVINO runs as one kernel, read from the programs that it compiles."""

import dataclasses

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.engines.onnx.openvino import OpenVINO
from qfx.engines.wrappers.bound import runner_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.layers import has_quantized_scores
from qfx.targets import host_saturates
from qfx.testing import assert_engine_agrees
from tests.models import Function, sqnr
from tests.testing.engines import DynamicOpenVINO

SCORES = dataclasses.replace(qfx.get_target("cpu"), attention="scores")
BATCH, TOKENS, WIDTH = 2, 24, 32
PROJECTIONS, EACH_PRODUCT = 4 * WIDTH, TOKENS  # Multiply-adds for each element of the input.
pytestmark = pytest.mark.usefixtures("no_gradients")


def kernels(fast):
    """Each one's input types and output type, and the names of the ops in it."""
    [part] = fast.plan.parts
    for op in runner_of(part.program).compiled.get_runtime_model().get_ops():
        types = [port.get_element_type().get_type_name() for port in (*op.inputs(), op.output(0))]
        yield types, op.get_rt_info()["originalLayersNames"].astype(str)


def padding(x):
    """The second sample is wholly masked."""
    return (torch.arange(x.shape[1]) < 5 - 9 * torch.arange(len(x))[:, None])[:, None, None]


ATTENTION = {
    "plain": lambda q, k, v, x: F.scaled_dot_product_attention(q, k, v),
    "causal": lambda q, k, v, x: F.scaled_dot_product_attention(
        q / 4, k, v, is_causal=True, scale=1
    ),
    "masked": lambda q, k, v, x: F.scaled_dot_product_attention(
        q, k, v, padding(x) & (x[:, None, None, :, 0] > -1)
    ),
    "written out": lambda q, k, v, x: (q @ k.mT / 4).softmax(-1) @ v,
}


def attention(attend):
    def forward(x, *layers):
        q, k, v = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in layers[:3])
        return layers[3](attend(q, k, v, x).transpose(1, 2).flatten(2))

    return Function(forward, *(nn.Linear(WIDTH, WIDTH) for _ in range(4)))


def tokens(batch=BATCH, length=TOKENS):
    return torch.randn(batch, length, WIDTH) * 2


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("name", ATTENTION)
def test_scores_are_in_int8_and_the_rest_of_attention_in_float(name, engine):
    model, x = attention(ATTENTION[name]), tokens()
    graph = qfx.quantize(model, x, target=SCORES, effort=0)
    fast = qfx.lower(graph, engine=engine, strict=True)
    assert sqnr(model(x), fast(x)) > 28
    assert_engine_agrees(graph, [x], engine=engine, strict=True)
    report = qfx.inspect(fast)
    share = (PROJECTIONS + EACH_PRODUCT) / (PROJECTIONS + 2 * EACH_PRODUCT)
    assert report.int8_share == report.executed_int8_share == pytest.approx(share)
    [rest] = report.in_float
    assert rest.reason


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_one_int8_kernel_just_where_the_cpu_has_vnni(name):
    graph = qfx.quantize(attention(ATTENTION[name]), x := tokens(), target=SCORES, effort=0)
    (fast := qfx.lower(graph, strict=True, threads=1))(x)
    [(types, _)] = [kernel for kernel in kernels(fast) if "Softmax" in kernel[1]]
    assert (types[:2] == ["i8", "i8"]) != host_saturates()


@pytest.mark.parametrize("name", ATTENTION)
def test_int8_scores_hold_at_every_length(name):
    batches = [tokens(), tokens(3, 7), tokens(1, 40)]
    graph = qfx.quantize(attention(ATTENTION[name]), batches, target=SCORES, effort=0)
    assert_engine_agrees(graph, batches, engine=DynamicOpenVINO(), strict=True)


def test_the_result_of_attention_is_rounded_only_for_the_next_layer():
    graph = qfx.quantize(attention(ATTENTION["plain"]), tokens(), target=SCORES, effort=0)
    rounded = graph.graph.find_nodes(op="call_function", target=qdq.Q)
    assert len(rounded) == 4  # The input, the query, the key, and the last layer's input.


def test_scores_that_an_engine_computes_in_float_are_reported():
    graph = qfx.quantize(attention(ATTENTION["masked"]), x := tokens(), target=SCORES, effort=0)
    with pytest.warns(qfx.Warning, match="computes in float .*scaled_dot_product_attention"):
        fast = qfx.lower(graph, strict=True, int8_attention=False)
    assert sqnr(graph(x), fast(x)) > 40
    report, share = qfx.inspect(fast), PROJECTIONS / (PROJECTIONS + 2 * EACH_PRODUCT)
    assert report.int8_share == report.executed_int8_share == pytest.approx(share)


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
def test_scores_of_heads_that_share_a_key_are_right_and_reported(engine):
    def grouped(q, k, v, x):
        return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], enable_gqa=True)

    graph = qfx.quantize(attention(grouped), x := tokens(), target=SCORES, effort=0)
    fast = qfx.lower(graph, engine=engine, strict=True)
    assert [layer.op for layer in qfx.inspect(fast).in_float] == ["scaled_dot_product_attention"]
    assert sqnr(graph(x), fast(x)) > 40


def test_attention_in_float_is_a_form_to_tune_only_if_it_has_int8_scores():
    def is_tried(target, **options):
        graph = qfx.quantize(attention(ATTENTION["plain"]), tokens(length=4), target=target)
        return {"int8_attention": False} in OpenVINO(**options).forms(graph, True).values()

    assert is_tried(SCORES)
    assert not is_tried(SCORES, int8_attention=True) and not is_tried("cpu-avx2")


def test_a_graph_with_int8_scores_is_saved_and_exported(tmp_path):
    graph = qfx.quantize(attention(ATTENTION["masked"]), x := tokens(), target=SCORES)
    qfx.save(graph, tmp_path / "model.qfx")
    loaded = qfx.load(tmp_path / "model.qfx")
    assert any(map(has_quantized_scores, loaded.graph.nodes))
    assert torch.equal(graph(x), loaded(x))
    qfx.export(graph, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    [result] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert sqnr(graph(x), torch.from_numpy(result)) > 35


@pytest.mark.parametrize("name", ["plain", "masked"])
def test_opened_attention_finds_its_peaks_in_one_pass(name):
    target = dataclasses.replace(qfx.get_target("cpu-avx2"), attention="open")
    graph = qfx.quantize(attention(ATTENTION[name]), x := tokens(), target=target, effort=0)
    assert_engine_agrees(graph, [x], engine=DynamicOpenVINO(), strict=True)
    (fast := qfx.lower(graph, strict=True))(x)
    assert sqnr(graph(x), fast(x)) > 35
    names = " ".join(names for _, names in kernels(fast))
    assert "ReduceMax" in names and "ReduceMin" not in names


SMOOTHED = {
    "rows": (lambda: [nn.Linear(8, 16), nn.Linear(16, 8)], (8,)),
    "tokens": (lambda: [nn.Linear(8, 16), nn.Linear(16, 8)], (5, 8)),
    "as many tokens as channels": (lambda: [nn.Linear(8, 16), nn.Linear(16, 8)], (16, 8)),
    "channels last": (lambda: [nn.Linear(8, 16), nn.Linear(16, 8)], (16, 3, 8)),
    "image": (lambda: [nn.Conv2d(8, 16, 1), nn.Conv2d(16, 16, 3, groups=16)], (8, 6, 6)),
    "signal": (lambda: [nn.Conv1d(8, 16, 1), nn.Conv1d(16, 16, 3, groups=16)], (8, 16)),
}


def smoothed(name, activation):
    """What SmoothQuant leaves between two layers: a factor and a shift for each channel."""
    (first, second), shape = SMOOTHED[name][0](), SMOOTHED[name][1]
    factor = torch.rand(16, *[1] * (second.weight.ndim - 2)) * 4 + 0.1

    def forward(x, first, second, factor, shift):
        return second(activation(first(x)) * factor + shift)

    model, x = Function(forward, first, second, factor, -factor.flip(0)), torch.randn(8, *shape)
    return qfx.quantize(model, x, effort=0), x


@pytest.mark.parametrize("activation", [F.gelu, F.hardswish], ids=["gelu", "hardswish"])
@pytest.mark.parametrize("name", SMOOTHED)
def test_smoothing_after_an_activation_is_right_in_every_form(name, activation):
    graph, x = smoothed(name, activation)
    no_snippets = OpenVINO(config={"SNIPPETS_MODE": "DISABLE"})
    for engine in (OpenVINO(), DynamicOpenVINO(), no_snippets):
        assert_engine_agrees(graph, [x, x[:1]], engine=engine, strict=True)


def test_an_activation_its_smoothing_and_its_q_join_the_layers_kernel():
    graph, x = smoothed("image", F.gelu)
    (fast := qfx.lower(graph, strict=True))(x)
    [types] = [types for types, names in kernels(fast) if "Gelu" in names]
    assert types[:2] == ["u8", "i8"] and types[-1] == "u8"
