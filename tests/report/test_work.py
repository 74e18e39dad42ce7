"""Every multiply-add is counted, and quantized where a rewrite makes it a layer's."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch.nn import functional

import qfx
from qfx import testing
from tests.models import Function, sqnr

W, V, STACK = torch.randn(8, 6), torch.randn(8), torch.randn(2, 4, 6)


def batches():
    return [torch.randn(4, 8) for _ in range(16)]


COUNTED = {
    "dot": (lambda x: torch.dot(x.sum(0), V), 8),
    "mv": (lambda x: torch.mv(x, V), 32),
    "addmv": (lambda x: torch.addmv(x[:, 0], x, V), 32),
    "addbmm": (lambda x: torch.addbmm(x[:, :6], x.reshape(-1, 2, 4).transpose(0, 1), STACK), 192),
    "multi_dot": (lambda x: torch.linalg.multi_dot([x, W, W.T[:, :1]]), 48 + 32),
    "vecdot": (lambda x: torch.linalg.vecdot(x, V), 32),
    "einsum": (lambda x: torch.einsum("bi,ij,bj->b", x, W, x[:, :6]), 192 + 24),
    "cdist": (lambda x: torch.cdist(x, W.T), 192),
    "conv_tbc": (lambda x: torch.conv_tbc(x.T.reshape(2, -1, 4), STACK, W[0]), 4 * 6 * 8),
    "matrix_power": (lambda x: torch.linalg.matrix_power(x.reshape(-1, 2, 2), 4), 2 * 8 * 8),
    "map": (lambda x: map_rows(lambda row: row @ W, x), 192),
    "while_loop": (
        lambda x: torch.while_loop(
            lambda i, y: i < 1, lambda i, y: (i + 1, y @ W @ W.T), (torch.tensor(0), x)
        )[1],
        384,
    ),
    "cond": (
        lambda x: torch.cond(x.sum() > 0, lambda: x @ W, lambda: x[:, :3].clone(), ()),
        192,
    ),
}


@pytest.mark.filterwarnings("ignore:The graph takes only")
@pytest.mark.parametrize("name", COUNTED)
def test_a_product_that_stays_in_float_is_counted_with_a_reason(name):
    op, expected = COUNTED[name]
    model = Function(lambda x, a: op(a(x)), nn.Linear(8, 8))
    report = qfx.inspect(qfx.quantize(model, batches(), effort=0))
    assert sum(layer.multiply_adds for layer in report.in_float) == expected
    assert all(layer.reason for layer in report.in_float)
    assert report.int8_share == 256 / (256 + expected)


QUANTIZED = {
    "LSTMCell": (lambda x, a: torch.cat(a(x, a(x))), nn.LSTMCell(8, 6), 2 * 4 * 24 * 14),
    "GRUCell": (lambda x, a: a(x, x[:, :6]), nn.GRUCell(8, 6, bias=False), 4 * 18 * 14),
    "RNNCell": (lambda x, a: a(x), nn.RNNCell(8, 6), 4 * 6 * 14),
    "relu RNNCell": (lambda x, a: a(x, x), nn.RNNCell(8, 8, nonlinearity="relu"), 4 * 8 * 16),
    "Bilinear": (lambda x, a: a(x, x[:, :5]), nn.Bilinear(8, 5, 3), 4 * 15 * (8 + 1)),
    "tensordot": (lambda x, w: torch.tensordot(x.view(-1, 4, 2), w, ([2, 1], [0, 1])), STACK, 192),
    "weight first": (lambda x, w: torch.tensordot(w, x, ([0], [-1])), W, 192),
    "inner": (torch.inner, W.T.clone(), 192),
    "linalg.matmul": (torch.linalg.matmul, W, 192),
}


@pytest.mark.parametrize("name", QUANTIZED)
@torch.no_grad()
def test_a_product_in_another_spelling_is_quantized(name):
    *parts, expected = QUANTIZED[name]
    model, data, x = Function(*parts), batches(), torch.randn(7, 8)
    testing.assert_keeps_function(qfx.passes.Canonicalize(), qfx.capture(model, x), [x])
    graph = qfx.quantize(model, data)
    report = qfx.inspect(graph)
    assert (report.multiply_adds, report.int8_share) == (expected, 1)
    assert sqnr(model(x), qfx.lower(graph, strict=True)(x)) > 28


def branching(x, small, large):
    """Each branch would be wrong, or spoil its ranges, on the other's data."""
    return torch.cond(
        x.min() > 10, lambda: large(x.log()), lambda: small(functional.gelu(x)).relu(), ()
    )


@pytest.mark.filterwarnings("ignore:.*too large for this CPU")  # qnnpack's are, without VNNI.
@pytest.mark.parametrize("target", ["cpu", "qnnpack"])
@torch.no_grad()
def test_each_branch_of_a_cond_is_quantized_on_its_own_data(target):
    model = Function(branching, nn.Linear(8, 6), nn.Linear(8, 6))
    data = [*batches(), *(1000 + 100 * x for x in batches())]
    graph = qfx.quantize(model, data, target=target)
    layers = {layer.name: layer.precision for layer in qfx.inspect(graph).layers}
    assert layers == {"part0": "int8", "part1": "int8"}
    testing.assert_round_trips(graph, data[:1])
    lowered = qfx.lower(graph, strict=True)
    for x in (data[0], data[-1]):
        assert min(sqnr(model(x), run(x)) for run in (graph, lowered)) > 28


@torch.no_grad()
def test_a_branch_that_is_excluded_or_never_taken_stays_in_float():
    model = Function(branching, nn.Linear(8, 6), nn.Linear(8, 6))
    with pytest.warns(qfx.Warning, match="'part1'"):
        never_taken = qfx.quantize(model, batches())
    x = 100 + torch.randn(3, 8)
    for graph in (never_taken, qfx.quantize(model, batches(), exclude="part1")):
        torch.testing.assert_close(graph(x), model(x))


@torch.no_grad()
def test_a_cond_within_a_cond_is_quantized_too():
    def forward(x, a, b, c):
        def inner():
            return torch.cond(x[0, 1] > 0, lambda: a(x).relu_(), lambda: b(x), ())

        return torch.cond(x[0, 0] > 0, inner, lambda: c(x), ())

    model, data = Function(forward, *(nn.Linear(8, 6) for _ in range(3))), batches()
    graph = qfx.quantize(model, data)
    assert [layer.precision for layer in qfx.inspect(graph).layers] == ["int8"] * 3
    lowered = qfx.lower(graph, strict=True)
    assert min(sqnr(model(x), lowered(x)) for x in data) > 28


@torch.library.custom_op("qfx_tests::experts", mutates_args=())
def experts(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return x @ weights[0]


@torch.library.custom_op("qfx_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


experts.register_fake(lambda x, weights: x.new_empty(x.shape[0], weights.shape[2]))
opaque.register_fake(torch.empty_like)


def test_a_custom_op_is_listed_and_counted_if_it_has_the_shapes_of_a_product():
    model = Function(
        lambda x, a, w: opaque(experts(a(x), w)), nn.Linear(8, 8), torch.randn(4, 8, 24)
    )
    report = qfx.inspect(qfx.quantize(model, batches(), effort=0))
    assert [(x.op, x.multiply_adds) for x in report.in_float] == [("experts", 768), ("opaque", 0)]
    assert report.int8_share == 0.25 and "not counted" in str(report)
