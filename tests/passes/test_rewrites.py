"""The float rewrites against the ops that they replace."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qfx
from qfx import passes as P
from qfx.ir.analysis.origin import op_name
from qfx.ir.roles import role_of
from qfx.ir.state import State
from qfx.testing import assert_keeps_function
from tests.models import Function, sqnr

OPEN = qfx.Pipeline([P.Canonicalize(), P.OpenAttention(above=0)])


def ops_after(step, model, *shapes):
    batches = [tuple(torch.randn(size, *shape) for shape in shapes) for size in (2, 1, 3)]
    graph = qfx.capture(model.eval(), batches[0])
    assert_keeps_function(step, graph, batches, tolerance=1e-5)
    return {op_name(node) for node in qfx.Pipeline([step])(graph).graph_module.graph.nodes}


@pytest.mark.parametrize(
    ("equation", "a", "b", "is_product"),
    [
        ("bhid,bhjd->bhij", (2, 3, 4), (2, 5, 4), True),
        ("b c h w, b c x y -> b y h x w", (2, 3, 4), (2, 5, 6), True),
        ("...ij,...jk", (2, 3, 4), (1, 4, 5), True),
        ("bij,bij->b", (3, 4), (3, 4), True),
        ("bi,bji->jb", (3,), (4, 3), True),
        ("aij,cjk->ckai", (3, 4), (4, 5), True),
        ("bij,bjk->bk", (3, 4), (4, 5), False),
        ("bii,bij->bj", (3, 3), (3, 5), False),
        ("bij,bjk->bik", (3, 1), (4, 5), False),
    ],
)
def test_an_einsum_that_is_a_product_becomes_a_matmul(equation, a, b, is_product):
    model = Function(lambda x, y: torch.einsum(equation, x, y))
    assert ("einsum" not in ops_after(P.Canonicalize(), model, a, b)) == is_product


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2, batch_first=True),
        nn.LSTM(4, 3, bias=False, batch_first=True),
        nn.GRU(4, 3, 2, batch_first=True),
        nn.RNN(4, 3, bidirectional=True),
        nn.RNN(4, 3, nonlinearity="relu"),
    ],
    ids=str,
)
def test_a_recurrent_layer_becomes_linear_ones(layer):
    model = Function(lambda x, f: f(x if f.batch_first else x.transpose(0, 1)), layer)
    ops = ops_after(P.Canonicalize(), model, (2, 4))
    assert "linear" in ops
    assert not ops & {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def test_a_long_recurrence_stays_whole():
    assert "gru" in ops_after(P.Canonicalize(), nn.GRU(2, 2, batch_first=True), (300, 2))


def test_a_frozen_batch_norm_is_folded():
    norm = torchvision.ops.FrozenBatchNorm2d(4)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 2)
    step, model = qfx.Pipeline([P.Canonicalize(), P.FoldAffine()]), nn.Conv2d(2, 4, 2, bias=False)
    assert not ops_after(step, nn.Sequential(model, norm), (2, 5, 5)) & {"mul", "add"}


def test_baddbmm_becomes_a_matmul_with_its_factors():
    model = Function(lambda c, a, b: torch.baddbmm(c, a, b, beta=2, alpha=-3))
    assert "baddbmm" not in ops_after(P.Canonicalize(), model, (3, 5), (3, 4), (4, 5))


@pytest.mark.parametrize(
    "options",
    [
        lambda q: {},
        lambda q: {"is_causal": True, "scale": 0.3},
        lambda q: {"attn_mask": q[..., :1].expand(-1, -1, -1, 5) > 0},  # Whole rows are masked.
        lambda q: {"attn_mask": q[:, :1, :, :5].relu().log()},
    ],
)
def test_opened_attention_is_the_same_function(options):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options(q))

    ops = ops_after(OPEN, Function(attend), (4, 3, 6), (2, 5, 6), (2, 5, 7))
    assert "scaled_dot_product_attention" not in ops


@pytest.mark.parametrize(("length", "opened"), [(4, False), (600, True)])
@torch.no_grad()
def test_attention_is_quantized_where_it_is_much_of_the_work_and_stays_accurate(length, opened):
    attention = nn.MultiheadAttention(64, 2, batch_first=True)
    model = Function(lambda x, f: f(x, x, x, need_weights=False)[0], attention).eval()
    x = torch.randn(2, length, 64)
    x[:, 0] *= 4  # A few sharp rows, beside many whose weights are all near 1 / length.
    target = dataclasses.replace(qfx.get_target("cpu-avx2"), attention="open")
    graph = qfx.quantize(model, x, target=target, effort=0)
    assert (qfx.inspect(graph).int8_share == 1) == opened
    assert sqnr(model(x)[:, 1:], graph(x)[:, 1:]) > 15


def encoder():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 64, 16)


@pytest.mark.parametrize("target", ["migraphx", "tensorrt"])
def test_attention_stays_whole_for_an_engine_that_fuses_it_in_float(target, tmp_path):
    def is_whole(target):
        qfx.save(qfx.quantize(*encoder(), target=target, effort=0), tmp_path / "model.qfx")
        graph = qfx.load(tmp_path / "model.qfx")
        assert State(graph).target == target
        return "scaled_dot_product_attention" in map(op_name, graph.graph.nodes)

    assert is_whole(preset := qfx.get_target(target))
    assert not is_whole(dataclasses.replace(preset, attention="open"))


@pytest.mark.parametrize(
    "attend", [F.scaled_dot_product_attention, lambda q, k, v: (q @ k.mT).softmax(-1) @ v]
)
def test_attention_is_quantized_for_such_an_engine_only_if_nothing_else_can_be(attend):
    def share(model):
        graph = qfx.quantize(model, torch.randn(2, 2, 8, 8), target="migraphx", effort=0)
        return qfx.inspect(graph).int8_share

    assert share(Function(lambda x: attend(x, x + 1, x * 2))) == 1
    with_layer = Function(lambda x, layer: attend(x, x + 1, layer(x)), nn.Linear(8, 8))
    assert share(with_layer) == pytest.approx(1 / 3)


def test_a_slice_can_move_up_to_attention_and_leave_its_query_whole():
    layer, x = encoder()
    model = Function(lambda x, layer: layer(x)[:, 0], layer)
    step = qfx.Pipeline([P.Canonicalize(), P.HoistSlices(through_attention=False)])
    assert "alias" not in ops_after(step, model, x.shape[1:])
    nodes = step(qfx.capture(model, x)).graph_module.graph.nodes
    shapes = {op_name(node): node.meta["val"].shape for node in nodes if role_of(node)}
    assert (shapes["scaled_dot_product_attention"][-2], shapes["relu"][-2]) == (64, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"anchors": "conv"}, "`anchors` is a set of roles"),
        ({"fused": ""}, "`fused` is a set of roles"),
        ({"shared": None}, "`shared` is a set of roles"),
        ({"attention": "whole"}, "'open', 'float' or 'scores'"),
    ],
)
def test_a_malformed_target_is_refused(change, message):
    with pytest.raises(qfx.Error, match=message):
        dataclasses.replace(qfx.get_target("migraphx"), **change)


class Largest(TorchDispatchMode):
    """Notes the most elements that any op has given a tensor with real data."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.elements = max(self.elements, result.numel())
        return result


def with_constant(compute):
    weight, counts, x = torch.randn(4, 4), torch.tensor([0, 1, 2, 1]), torch.randn(2, 4)
    model = Function(lambda x, *constants: x + compute(*constants).sum(), weight, counts)
    return model, x, qfx.capture(model, x)


@pytest.mark.parametrize(
    "grow",
    [
        lambda w, counts: w.repeat(300, 300),
        lambda w, counts: F.pad(w, (500, 500, 500, 500)),
        lambda w, counts: w.new_ones(1000, 1000),
        lambda w, counts: w.repeat_interleave(counts * 100_000, 0),
        lambda w, counts: w[counts > 0].repeat(300, 300),
        lambda w, counts: (counts * 500_000).bincount(),
    ],
)
def test_a_large_constant_is_not_computed_just_to_find_that_it_is_large(grow):
    model, x, graph = with_constant(grow)
    with Largest() as largest:
        P.Canonicalize()(graph)
    assert 0 < largest.elements <= 4096
    torch.testing.assert_close(graph(x), model(x))


@pytest.mark.parametrize(
    "compute",
    [lambda w, counts: w[counts > 0].t(), lambda w, counts: w.repeat_interleave(counts, 0).t()],
)
def test_a_small_constant_is_folded_though_its_size_depends_on_values(compute):
    model, x, graph = with_constant(compute)
    P.Canonicalize()(graph)
    assert not {"index", "repeat_interleave", "t", "sum"} & set(map(op_name, graph.graph.nodes))
    torch.testing.assert_close(graph(x), model(x))


def test_a_norm_that_updates_its_statistics_is_refused_by_name():
    def model(x, conv, norm):
        return F.instance_norm(conv(x), norm.running_mean, norm.running_var)

    norm = nn.InstanceNorm2d(4, track_running_stats=True)
    with pytest.raises(qfx.Error, match=r"instance_norm.* updates its running statistics"):
        qfx.quantize(Function(model, nn.Conv2d(3, 4, 1), norm), torch.randn(2, 3, 4, 4))
    assert not norm.running_mean.any()


def test_a_rotation_by_complex_numbers_becomes_real_arithmetic():
    def rotated(x, angles):
        turn = torch.polar(torch.ones_like(angles), angles) * 0.5
        return torch.view_as_real(torch.view_as_complex(x) * turn.unsqueeze(1))

    assert "polar" not in ops_after(P.Canonicalize(), Function(rotated), (3, 4, 2), (4,))


def test_a_product_by_a_stack_of_matrices_becomes_experts():
    model = Function(lambda x, stack: x.transpose(0, 1) @ stack, torch.randn(3, 4, 5))
    steps = qfx.Pipeline([P.Canonicalize(), P.AsLinear(stacks=True)])
    assert "experts" in ops_after(steps, model, (3, 4))


@pytest.mark.parametrize("target", ["cpu-w8", "cpu-w4"])
def test_compressed_layers_that_read_one_input_become_one_product(target):
    layers = [nn.Linear(64, n, bias) for n, bias in ((8, True), (4, True), (6, False))]
    model, x = Function(lambda x, *layers: [f(x) for f in layers], *layers), torch.randn(3, 64)
    graph = qfx.quantize(model, x, target=target, effort=0)
    joined = qfx.Pipeline([P.JoinProducts()])(graph).graph_module
    assert sum(role_of(node) == "linear" for node in joined.graph.nodes) == 2
    torch.testing.assert_close(joined(x), graph(x))
