"""Where the CPU target puts a Q, between the layers that need one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.ir.numbers import qdq
from tests.models import Function

CASES = {
    "a product of two layers": (lambda x, a, b: b(a(x).relu() * a(x)), 4),
    "a product with a gated result": (lambda x, a, b: b(F.silu(a(x)) * a(x)), 2),
    "an average of a gated result": (lambda x, a, b: b(F.hardswish(a(x)).mean(1)), 2),
    "a reshape before a float op": (lambda x, a, b: b(a(x).flatten(0, 1) * x[0, 0].erf()), 2),
}


@pytest.mark.parametrize("name", CASES)
def test_a_follower_is_quantized_only_between_ops_that_work_on_integers(name):
    function, count = CASES[name]
    model = Function(function, nn.Linear(8, 8), nn.Linear(8, 8))
    graph = qfx.quantize(model, torch.randn(2, 4, 8), effort=0)
    assert sum(node.target is qdq.Q for node in graph.graph.nodes) == count
