"""Small layers and data, and a check of a quantized model against the float one."""

import torch
from torch import nn

import qfx
from qfx.ir.calls.tree import tensors_in
from tests.models import sqnr
from tests.testing.engines import engines_for

IMAGE, TOKENS, ROW = (4, 8, 8), (6, 8), (8,)
ENGINES = ("openvino", "onnxruntime")


def conv(**options):
    return nn.Conv2d(4, 4, 3, **{"padding": 1, **options})


def data(shape, scale=1.0):
    return [torch.randn(8, *shape) * scale for _ in range(2)]


def check(model, batches, target="cpu", least=25, **options):
    """Each output is close to the float model's, in the graph and wholly on its engines."""
    graph = qfx.quantize(model, batches, target=target, **options)
    expected = tensors_in(model(batches[0].clone()))
    for runner in (graph, *(qfx.lower(graph, engine=e, strict=True) for e in engines_for(target))):
        for a, b in zip(expected, tensors_in(runner(batches[0].clone())), strict=True):
            assert a.dtype == b.dtype
            assert torch.equal(a, b) or (a.is_floating_point() and sqnr(a, b) > least)
    return graph


def pooled(pool):
    return nn.Sequential(conv(), pool, nn.Conv2d(4, 4, 1))
