"""The fusion passes, in PyTorch. tests/engines/triton has the kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx import passes as P
from qfx.ir.numbers import fused, qdq
from qfx.passes.fuse.recode import recode, without_negative_zero
from tests.models import Function, count, images, residual, sqnr

aten = torch.ops.aten
ALL = [P.HoistQuantize(), P.FuseLayers(), P.JoinLayers(), P.FuseAttention(), P.FuseNorms()]
pytestmark = pytest.mark.usefixtures("no_gradients")


def both(model, x, target="gpu", steps=ALL):
    """The Q/DQ graph and the fused one, once it is certain that they agree."""
    graph = qfx.quantize(model.eval(), x, target=target)
    after = qfx.Pipeline(steps)(graph).graph_module
    assert sqnr(graph(x), after(x)) > sqnr(model(x), graph(x)) + 10
    return graph, after


def layers(graph):
    return list(map(fused.layer_of, graph.graph.find_nodes(op="call_function", target=fused.LAYER)))


def test_a_residual_block_is_one_op_for_each_layer():
    _, after = both(residual(), torch.cat(images()))
    stem, block, head = layers(after)
    assert (stem.limits[0], block.limits[0], head.dtype) == (0, 0, torch.float32)
    assert count(after, aten.add.Tensor) == count(after, aten.relu.default) == 0
    assert block.dtype == torch.int8 and block.residual_scale != 1


def test_a_layer_scale_and_a_residual_join_through_a_permute():
    def block(x, first, second, gamma):
        y = second(F.gelu(first(x.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)
        return x + y * gamma[:, None, None]

    model = Function(block, nn.Linear(16, 64), nn.Linear(64, 16), torch.randn(16))
    _, after = both(model, torch.randn(4, 16, 5, 16))
    assert [(x.activation, x.dtype) for x in layers(after)] == [
        ("gelu", torch.int8),
        (None, torch.float32),
    ]
    assert after.graph.output_node().all_input_nodes[0].target is aten.permute.default


@pytest.mark.parametrize(
    "after",
    [
        lambda y, v: y * v,  # Along the width, which is as long as the channels are.
        lambda y, v: 2 - y.relu() / v[:, None, None],
        lambda y, v: (-y).relu() + y.mean(),
        lambda y, v: (y * -2 + 1).clamp(-0.5, 0.7).tanh(),
        lambda y, v: y.flatten(2).mT * v,
        lambda y, v: y[:, 1:].sigmoid() * v[1:, None, None],
    ],
)
def test_what_follows_a_layer_keeps_its_meaning(after):
    model = Function(lambda x, f, v: after(f(x), v), nn.Conv2d(8, 8, 1), torch.rand(8) + 0.5)
    both(model, torch.randn(4, 8, 8, 8))


@pytest.mark.parametrize("target", ["gpu", "gpu-fp8", "gpu-w4"])
def test_query_key_and_value_are_one_product_and_so_are_gate_and_up(target):
    def block(x, query, key, value, gate, up, down):
        x = x + query(x).sin() * key(x).cos() + value(x).abs()
        return down(up(x) * F.silu(gate(x)))

    sizes = [(64, 64)] * 3 + [(64, 128)] * 2 + [(128, 64)]
    graph = qfx.quantize(
        Function(block, *(nn.Linear(*n) for n in sizes)),
        x := torch.randn(8, 9, 64),
        target=target,
        effort=0,
    )
    after = qfx.Pipeline(ALL)(graph).graph_module
    assert [x.gated for x in layers(after)] == [False, True, False]
    assert layers(after)[1].dtype.itemsize == (4 if target == "gpu-w4" else 1)
    assert sqnr(graph(x), after(x)) > 50


def test_a_q_moves_ahead_of_a_cat_a_reshape_and_a_pool_with_the_same_result():
    def branches(x, a, b, last):
        y = torch.cat([F.max_pool2d(a(x).sin(), 2), F.avg_pool2d(b(x).cos(), 2)], 1)
        return last(y.flatten(1))

    model = Function(branches, nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1), nn.Linear(288, 5))
    graph, after = both(model, x := images(1)[0], steps=[P.HoistQuantize()])
    assert torch.equal(graph(x), after(x))
    types = {
        node.target: node.meta["val"].dtype
        for node in after.graph.nodes
        if "val" in node.meta and node.op == "call_function"
    }
    assert types[aten.cat.default] == types[aten.flatten.using_ints] == torch.int8
    [pool] = after.graph.find_nodes(op="call_function", target=aten.max_pool2d.default)
    assert qdq.is_dequantize(pool.args[0])


def test_a_copy_of_an_input_stays_a_copy():
    graph = qfx.quantize(
        Function(lambda x, f: (f(x), x.clone().flatten()), nn.Linear(4, 4)),
        x := torch.randn(8, 4),
        target="gpu",
    )
    assert qfx.Pipeline(ALL)(graph).graph_module(x)[1].data_ptr() != x.data_ptr()


def test_narrow_floats_leave_masks_and_angles_in_float32():
    def block(x, first, last):
        angles = (torch.arange(3000.0, 3009.0)[:, None] @ torch.ones(1, 32)).sin()
        heads = (first(x) * angles)[:, None]
        mask = torch.full((9, 9), torch.finfo().min).triu(0) * x[:, None, :1, :1].ne(9)
        return last(F.scaled_dot_product_attention(heads, heads, heads, mask))

    model = Function(block, nn.Linear(32, 32), nn.Linear(32, 8))
    graph = qfx.quantize(model, x := torch.randn(4, 9, 32), target="gpu-w8")
    after = qfx.Pipeline([*ALL, P.NarrowFloats()])(graph).graph_module
    [attention] = after.graph.find_nodes(
        op="call_function", target=aten.scaled_dot_product_attention.default
    )
    assert attention.meta["val"].dtype == torch.float16 and after(x).dtype == torch.float32
    assert 55 < sqnr(graph(x)[:, :, 1:], after(x)[:, :, 1:]) < 90
    assert sqnr(graph(x)[:, :, 0], after(x)[:, :, 0]) > 10  # It sees nothing, yet is not zero.


def test_fp8_in_the_form_that_mi300_has_gives_the_same_bits():
    graph = qfx.quantize(residual(), images(), target="gpu-fp8")
    x = images(1)[0] * 3
    expected = graph(x)
    assert recode(graph, without_negative_zero)
    assert {qdq.format_in(x).dtype for x in graph.graph.nodes if qdq.is_qdq(x)} == {
        torch.float8_e4m3fnuz
    }
    assert torch.equal(graph(x), expected)


def test_a_fused_graph_is_not_saved(tmp_path):
    with pytest.raises(qfx.Error, match="cannot be saved"):
        qfx.save(both(residual(), images(1)[0])[1], tmp_path / "model.qfx")


def nan_rows(function, *parts, at=(1, 0)):
    model, x = Function(function, *parts), torch.randn(4, 8)
    graph = qfx.Pipeline([P.KeepNaN()])(qfx.quantize(model, x, target="gpu")).graph_module
    x[at] = torch.nan
    ours, theirs = (f(x).isnan().flatten(1).any(1).tolist() for f in (graph, model))
    assert all(a >= b for a, b in zip(ours, theirs, strict=True))
    return [i for i, found in enumerate(ours) if found]


def test_nan_reaches_the_samples_that_it_reaches_in_float():
    f, g = nn.Linear(8, 8), nn.Linear(4, 4)
    assert nan_rows(lambda x, f: f(f(x).relu()), f) == [1]
    assert nan_rows(lambda x, f: f(x.nan_to_num()), f) == []
    assert nan_rows(lambda x, g: g(x[:, 4:]), g) == []
    assert nan_rows(lambda x, g: g(g(x[:, 4:]) + x[:, :4]), g) == [1]
    for mixed in (
        lambda y: y - y.mean(0),
        lambda y: y.flip(0),
        lambda y: y @ y.T,
        lambda y: y.softmax(0),
    ):
        assert nan_rows(lambda x, f, mixed=mixed: mixed(f(x)), f) == [0, 1, 2, 3]
