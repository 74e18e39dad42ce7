"""The kernels that are left after the fusion passes that need no GPU.

The last pass, which this library lacks, joins a convolution or a product with the one pointwise
kernel that reads it. So a test counts the two as one launch.
"""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import BasicBlock

import qfx
from bench.gpu.launches import count, with_biases
from tests.engines.exact import without_float_error
from tests.engines.migraphx_library import AsForGpu, needed
from tests.models import Function

pytestmark = needed


def quantized(model, x):
    return qfx.quantize(with_biases(model), x, target="migraphx", effort=0)


def conv(inputs, outputs, size=1, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def branches(x, a, b):
    return torch.cat([a(x).relu(), b(x).relu()], 1)


CNNS = {
    "residual": lambda: [
        nn.MaxPool2d(3, 2, 1),
        BasicBlock(4, 4),
        BasicBlock(4, 8, 2, conv(4, 8, stride=2)),
    ],
    "inverted": lambda: [InvertedResidual(4, 4, 1, 2), InvertedResidual(4, 8, 1, 2)],
    "activated": lambda: [conv(4, 8), Function(lambda x, f: x + f(x).relu(), conv(8, 8, 3))],
    "branches": lambda: [Function(branches, conv(4, 4), conv(4, 4, 3, groups=2))],
}


def cnn(name):
    model = nn.Sequential(conv(3, 4, 3), nn.ReLU(), *CNNS[name](), conv(8, 2))
    return model, quantized(model, torch.randn(2, 3, 8, 8))


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "float16") for name in CNNS), ("residual", "float32")]
)
def test_each_convolution_has_one_pointwise_kernel_and_that_writes_int8(name, precision):
    model, graph = cnn(name)
    first, *between, last = kernels = count(graph, precision)
    convs = sum(isinstance(layer, nn.Conv2d) for layer in model.modules())
    ops = collections.Counter(kernel.op for kernel in kernels)
    assert (first.fused, last.type) == (("quantizelinear",), "float_type")
    assert (ops["quant_convolution"], ops["pointwise"]) == (convs, convs + 1)
    assert not {"min", "max"} & {op for kernel in kernels for op in kernel.fused}  # Not in MLIR.
    assert ops.keys() <= {"quant_convolution", "pointwise", "pooling", "concat"}
    assert {kernel.type for kernel in between if kernel.op != "quant_convolution"} == {"int8_type"}


@pytest.mark.parametrize("name", CNNS)
def test_the_gpus_rewrites_round_wherever_the_graph_does(name):
    graph, x = without_float_error(cnn(name)[1]), torch.randn(2, 3, 8, 8)
    assert torch.equal(qfx.lower(graph, engine=AsForGpu(target="ref"), strict=True)(x), graph(x))


def test_a_residual_that_stays_in_float_is_written_once():
    model = nn.Sequential(conv(3, 4), nn.ReLU(), BasicBlock(4, 4))
    kernels = count(quantized(model, torch.randn(2, 3, 8, 8)))
    assert "tuple_type" not in [kernel.type for kernel in kernels]


@pytest.mark.parametrize(
    "function",
    [
        branches,
        lambda x, a, b: a(x).relu().mean((2, 3)) + b(x).amax((2, 3)),
    ],
)
def test_a_convolution_before_a_float_concat_or_reduction_keeps_its_pointwise_kernel(function):
    model = Function(function, conv(3, 4), conv(3, 4, 3))
    kernels = count(quantized(model, torch.randn(2, 3, 8, 8)))
    ends = [kernel.type for kernel in kernels if "dequantizelinear" in kernel.fused]
    assert ends == ["half_type"] * 2


def by_hand(q, k, v, mask):
    return (q @ k.mT / 2).masked_fill(mask, -1e4).softmax(-1) @ v


ATTENTIONS = {
    "plain": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v),
    "causal": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "masked": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask),
    "by hand": by_hand,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_one_kernel_between_int8_layers(name):
    def block(x, before, after):
        q, k, v = before(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mask = x[:, None, None, :, 0] > 1
        return after(ATTENTIONS[name](q, k, v, mask).transpose(1, 2).flatten(2))

    model = Function(block, nn.Linear(8, 24), nn.Linear(8, 8))
    kernels = count(quantized(model, torch.randn(2, 16, 8)))
    products = [kernel.op for kernel in kernels if "dot" in kernel.op or "dot" in kernel.fused]
    assert products == ["quant_dot", "group", "quant_dot"]


def test_an_encoder_that_is_read_at_one_token_has_no_more_products_or_norms_than_in_float():
    def classify(x, *layers):
        for query, key, value, out, norm in zip(*[iter(layers)] * 5, strict=True):
            heads = (f(x).unflatten(-1, (2, 4)).transpose(1, 2) for f in (query, key, value))
            x = norm(x + out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))
        return x[:, 0]

    layers = [nn.Linear(8, 8) if i % 5 < 4 else nn.LayerNorm(8) for i in range(10)]
    model, x = Function(classify, *layers), torch.randn(2, 6, 8)
    kernels = count(quantized(model, x))
    ops = collections.Counter(kernel.op for kernel in kernels)
    assert (ops["quant_dot"], ops["group"], ops["fused_reduce"]) == (4, 2, 2)
    # Any other pointwise kernel would be a part of a layer norm that was left outside it.
    loose = [kernel for kernel in kernels if kernel.op == "pointwise" and "add" in kernel.fused]
    assert all("dequantizelinear" in kernel.fused for kernel in loose)


@pytest.mark.parametrize("pool", [nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, 1, 1, dilation=2)])
def test_padding_never_wins_a_max_pool_of_negative_integers(pool):
    model = nn.Sequential(conv(3, 4), pool, conv(4, 2))
    nn.init.constant_(model[0].bias, -9)
    graph = without_float_error(quantized(model, x := torch.randn(2, 3, 5, 5)))
    assert torch.equal(qfx.lower(graph, engine=AsForGpu(target="ref"), strict=True)(x), graph(x))
