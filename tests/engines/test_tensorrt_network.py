"""What the built network holds: its scales, and its Q/DQ layers where NVIDIA's guide wants them."""

import functools

import pytest
import torch
import torchvision
from torch import nn

import qfx
from bench.coverage import zoo
from qfx.engines.wrappers.bound import runner_of
from qfx.ir.edit import constant_of
from qfx.ir.numbers import qdq
from tests.engines.exact import without_float_error
from tests.engines.tensorrt_engines import needs_tensorrt, network_of, on_both
from tests.engines.tensorrt_interpreter import layers, operands
from tests.models import Function, images, residual, sqnr

pytestmark = needs_tensorrt
RESNETS = {"resnet18": 20, "resnet50": 53}


@functools.cache
def resnet(name):
    torch.manual_seed(0)
    batches = images(2, size=64)
    model = zoo.as_if_trained(torchvision.models.get_model(name), batches[0])
    return model, qfx.quantize(model, batches, target="tensorrt", effort=0)


class Wiring:
    """Which layers make and read each tensor of a network."""

    def __init__(self, built):
        self.built, self.layers = built, list(layers(built))

    def of_kind(self, wanted):
        return [layer for kind, layer in self.layers if kind == wanted]

    def maker(self, layer, index):
        name = layer.get_input(index).name
        return next(pair for pair in self.layers if pair[1].get_output(0).name == name)

    def readers(self, layer):
        name = layer.get_output(0).name
        return [pair for pair in self.layers if name in [x.name for x in operands(pair[1]) if x]]

    def chain(self, layer):
        """The kinds of the layers that follow, each the only reader of the last, up to a Q."""
        [(kind, reader)] = self.readers(layer)
        return [kind] if kind == "QUANTIZE" else [kind, *self.chain(reader)]

    def scale(self, layer):
        constant = self.maker(layer, 1)[1]
        return torch.tensor(constant.weights).reshape(tuple(constant.shape))


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("name", RESNETS)
def test_every_conv_of_a_resnet_is_in_a_pattern_that_tensorrt_fuses(name, precision):
    wiring = Wiring(network_of(resnet(name)[1], precision=precision))
    convs = wiring.of_kind("CONVOLUTION")
    assert len(convs) == RESNETS[name]
    for conv in convs:
        assert [wiring.maker(conv, i)[0] for i in (0, 1)] == ["DEQUANTIZE"] * 2
        assert conv.bias.dtype == precision
        assert conv.bias.shape == (conv.num_output_maps,)
        assert wiring.chain(conv) in (
            ["QUANTIZE"],
            ["ACTIVATION", "QUANTIZE"],
            ["ELEMENTWISE", "ACTIVATION", "QUANTIZE"],
        )
    *residuals, _ = wiring.of_kind("ELEMENTWISE")  # The last adds the classifier's bias.
    assert len(residuals) == {"resnet18": 8, "resnet50": 16}[name]
    for add in residuals:
        assert {wiring.maker(add, i)[0] for i in (0, 1)} == {"CONVOLUTION", "DEQUANTIZE"}


@pytest.mark.parametrize("masked", [False, True])
def test_attention_is_in_the_form_that_tensorrt_fuses(masked):
    def attend(x, layer):
        mask = x[..., 0] > 1 if masked else None
        return layer(x, x, x, key_padding_mask=mask, need_weights=False)[0]

    model = Function(attend, nn.MultiheadAttention(32, 2, batch_first=True))
    graph = qfx.quantize(model, torch.randn(2, 64, 32), target="tensorrt", effort=0)
    wiring = Wiring(network_of(graph, precision="float16"))
    [softmax] = wiring.of_kind("SOFTMAX")
    kind, first = wiring.maker(softmax, 0)
    if masked:
        assert first.op.name == "SUM"
        kind, first = wiring.maker(first, 0)
    [(last, _)] = wiring.readers(softmax)
    assert (kind, last) == ("MATRIX_MULTIPLY", "MATRIX_MULTIPLY")
    assert wiring.maker(first, 0)[1].op.name == "PROD"  # The scale must come before the product.
    assert (len(first.get_output(0).shape), first.get_output(0).dtype.name) == (4, "HALF")


def test_pools_stay_in_int8():
    wiring = Wiring(network_of(resnet("resnet18")[1]))
    pools = wiring.of_kind("POOLING")
    assert [pool.type.name for pool in pools] == ["MAX", "AVERAGE"]
    for pool in pools:
        assert (wiring.maker(pool, 0)[0], wiring.chain(pool)) == ("DEQUANTIZE", ["QUANTIZE"])
    before, after = wiring.maker(pools[0], 0)[1], wiring.readers(pools[0])[0][1]
    assert wiring.scale(before) == wiring.scale(after)


@on_both
@pytest.mark.parametrize("name", RESNETS)
def test_a_resnet_runs_as_one_network(name, engine):
    graph, x = without_float_error(resnet(name)[1]), torch.randn(2, 3, 64, 64)
    lowered = qfx.lower(graph, engine=engine(), strict=True)
    assert not torch.equal(*graph(x))
    assert torch.equal(lowered(x), graph(x))
    assert len(lowered.plan.parts) == 1


@on_both
@torch.no_grad()
def test_distilbert_runs_as_one_network_for_every_length(engine):
    model, batches = zoo.load("distilbert", small=True)
    graph = qfx.quantize(model, batches[:-1], target="tensorrt")
    lowered = qfx.lower(graph, engine=engine(), strict=True)
    for batch in batches:
        expected = graph(**batch).logits
        assert sqnr(expected, lowered(**batch).logits) > sqnr(model(**batch).logits, expected) + 3
    [part] = lowered.plan.parts
    assert runner_of(part.program).profile.ranges["input_ids"][::2] == ((1, 1), (32, 32))


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        (nn.Conv2d(4, 6, 3), (4, 5, 5), 0),
        (nn.Conv1d(4, 6, 3), (4, 5), 0),
        (nn.ConvTranspose2d(4, 6, 3), (4, 5, 5), 1),
        (nn.Linear(4, 6), (5, 4), 2),
    ],
)
def test_q_and_dq_have_the_graphs_scales_and_axis(layer, shape, axis, precision):
    graph = qfx.quantize(layer, torch.randn(2, *shape), target="tensorrt", effort=0)
    [activation] = graph.graph.find_nodes(op="call_function", target=qdq.Q)
    [weight] = graph.graph.find_nodes(op="call_function", target=qdq.DQ_PER_CHANNEL)
    wiring = Wiring(network_of(graph, precision=precision))
    [q] = wiring.of_kind("QUANTIZE")
    dqs = {wiring.maker(dq, 0)[0]: dq for dq in wiring.of_kind("DEQUANTIZE")}
    assert wiring.scale(q) == wiring.scale(dqs["QUANTIZE"]) == torch.tensor(activation.args[1])
    assert torch.equal(wiring.scale(dqs["CONSTANT"]), constant_of(weight.args[1]))
    assert dqs["CONSTANT"].axis == axis
    assert wiring.maker(dqs["CONSTANT"], 0)[1].weights.dtype == "int8"
    [(reader, _)] = wiring.readers(dqs["CONSTANT"])
    assert reader in ("CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY")


def test_the_network_is_strongly_typed():
    built = network_of(qfx.capture(residual(), images()[0]))
    assert built.network.get_flag(built.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)


@pytest.mark.parametrize("target", ["cpu", "qnnpack"])
def test_another_zero_point_is_an_error_that_names_the_node_and_the_target(target):
    model = nn.Sequential(nn.Sigmoid(), nn.Conv2d(3, 4, 1))
    graph = qfx.quantize(model, torch.randn(2, 3, 4, 4) + 1, target=target, effort=0)
    with pytest.raises(qfx.Error, match=r"'.+' \(quantize_per_tensor\).*zero point.*\"tensorrt\""):
        network_of(graph)


def test_a_scale_of_zero_is_an_error():
    grid = (0.0, 0, -128, 127, torch.int8)
    graph = qfx.capture(Function(lambda x: qdq.DQ(x, *grid) + 1), torch.ones(2, 3).char())
    with pytest.raises(qfx.Error, match="not a positive"):
        network_of(graph)
