"""The rewrites that keep OpenVINO from its faults."""

import dataclasses

import pytest
import torch
from torch import nn

import qfx
from qfx.converters import build
from qfx.engines.onnx.openvino.builder import OpenVinoBuilder
from qfx.engines.onnx.openvino.rewrites import REWRITES
from qfx.testing import assert_engine_agrees
from tests.engines.openvino.examples import EXAMPLES
from tests.models import Function, sqnr
from tests.ordinary import IMAGE, check, conv, data
from tests.testing.engines import NO_KERNEL, UNREACHED, DynamicOpenVINO

pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings(NO_KERNEL)]


MODELS = {title: make for examples in EXAMPLES.values() for title, make in examples.items()}


def cpu_target(everywhere):
    return dataclasses.replace(qfx.get_target("cpu"), quantize_outputs=everywhere)


def test_each_rewrite_has_an_example():
    names = {name for rewrites in REWRITES.values() for name in rewrites}
    assert names == {*EXAMPLES, "wide_q", "dropped_slice"}  # These two have tests of their own.


@pytest.mark.filterwarnings(UNREACHED)
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_rewrite_applies_to_its_examples_and_can_be_deleted_alone(name, monkeypatch):
    graphs = [
        qfx.quantize(model.eval(), torch.randn(2, *shape), target=cpu_target(everywhere), effort=0)
        for model, shape in (make() for make in EXAMPLES[name].values())
        for everywhere in (False, True)
    ]

    def built():
        models = (build(graph, OpenVinoBuilder("openvino", False)) for graph in graphs)
        return [[node.op_type for node in model.graph.node] for model in models]

    before = built()
    for primitive, rewrites in list(REWRITES.items()):
        monkeypatch.setitem(REWRITES, primitive, {k: x for k, x in rewrites.items() if k != name})
    assert built() != before


def test_a_gather_from_a_slice_is_built_of_other_ops():
    model = Function(lambda x, at: x[:, 1:].gather(1, at.expand(len(x), 2)), torch.tensor([2, 0]))
    graph = qfx.capture(model, x := torch.randn(2, 4))
    built = build(graph, OpenVinoBuilder("openvino", False))
    assert "GatherElements" not in [node.op_type for node in built.graph.node]
    assert torch.equal(qfx.lower(graph, strict=True)(x), model(x))


@pytest.mark.filterwarnings(UNREACHED)
@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_what_openvino_fuses_wrongly_is_kept_from_it(name, everywhere):
    (model, shape), target = MODELS[name](), cpu_target(everywhere)
    batches = [torch.randn(2, *shape), *data(shape)]
    # Bias correction would give each layer a bias.
    graph = check(model.eval(), batches, target, effort=0)
    assert_engine_agrees(graph, batches[:2], engine=DynamicOpenVINO(threads=1 + everywhere))
    assert_engine_agrees(qfx.capture(model, batches[0]), batches[:1], engine="openvino")


def test_a_shift_for_each_row_after_a_linear_layer_holds_at_every_batch_size():
    model = Function(lambda x, a, p: a(x) - p, nn.Linear(3, 6), torch.rand(3, 1, 1, 1) + 0.5)
    batches = [torch.rand(size, 3, 5, 4, 3) for size in (1, 4, 7, 8)]
    lowered = qfx.lower(graph := qfx.quantize(model, batches), engine=DynamicOpenVINO(verify=False))
    assert min(sqnr(graph(x), lowered(x)) for x in batches) > 60


def test_a_16_bit_q_saturates_on_openvino():
    target = dataclasses.replace(qfx.get_target("cpu"), activation=qfx.Spec(dtype=torch.uint16))
    graph, x = (
        qfx.quantize(nn.Sequential(conv(), conv()), data(IMAGE), target=target),
        data(IMAGE, 9)[0],
    )
    assert sqnr(graph(x), qfx.lower(graph, verify=False)(x)) > 70


@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": 1, "bias": False}])
def test_a_depthwise_conv_of_one_element_holds_at_every_batch_size(options):
    model = nn.Sequential(nn.Conv2d(3, 3, 2), nn.Conv2d(3, 6, 1, groups=3, **options))
    batches = [torch.randn(size, 3, 7, 4) for size in (3, 1, 4, 5, 6)]
    graph = qfx.quantize(model, batches, effort=0)
    assert_engine_agrees(graph, batches, engine=DynamicOpenVINO(threads=2))


def test_a_clamp_between_two_grids_keeps_its_exact_bounds():
    model = nn.Sequential(nn.Linear(6, 6), nn.Hardtanh(), nn.Linear(6, 6))
    forward = Function(lambda x, m: (m[2](m[1](y := m[0](x))), y), model)
    target = dataclasses.replace(qfx.get_target("cpu"), quantize_outputs=True)
    graph = qfx.quantize(forward, batches := data((6,), 30), target=target)
    assert_engine_agrees(graph, batches[:1], engine="openvino")


def test_a_chain_of_linear_layers_keeps_every_bias_on_any_cpu():
    """Without VNNI OpenVINO runs these weights in float, and would fuse the first two layers."""
    model, batches = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), data((16,))
    graph = qfx.quantize(model, batches, target="cpu-vnni")
    assert_engine_agrees(graph, batches[:1], engine="openvino")
