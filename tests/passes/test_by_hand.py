"""What a user's own annotations, passes, roles and observers can count on."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.fx.node import map_arg
from torch.nn import functional

import qfx
from qfx import passes
from qfx.ir.numbers import qdq
from qfx.ir.roles import ROLES
from tests.models import Function, sqnr

aten = torch.ops.aten
WIDE = qfx.Spec(dtype=torch.int16, symmetric=True)


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Linear(8, 4)).eval()


def rows(*shape):
    return [torch.randn(4, *shape, 8) for _ in range(4)]


def calls(graph, op):
    return graph.graph.find_nodes(op="call_function", target=op)


def precisions(graph):
    return [layer.precision for layer in qfx.inspect(graph).layers]


def stepwise(graph, batches, **options):
    prepared = qfx.prepare(graph, **options)
    for batch in batches:
        prepared(batch)
    return qfx.convert(prepared)


@pytest.mark.parametrize("target", ["cpu", "qnnpack", "ryzenai-int8"])
@pytest.mark.parametrize("flow", [qfx.quantize, stepwise])
@pytest.mark.parametrize("exported", [False, True])
def test_an_annotation_made_by_hand_is_honoured(flow, target, exported):
    batches = rows()
    if exported:
        graph = torch.export.export(mlp(), (batches[0],), dynamic_shapes=[{0: Dim.AUTO}]).module()
    else:
        graph = qfx.capture(mlp(), batches[0])
    _, second, third = calls(graph, aten.linear.default)
    qfx.annotate(second, inputs={"input": WIDE, "weight": WIDE})
    qfx.annotate(third)
    assert precisions(flow(graph, batches, target=target)) == ["int8", "int16", "float"]


def test_a_targets_annotations_give_way_to_another_targets():
    batches = rows()
    steps = qfx.Pipeline([passes.Canonicalize(), passes.Annotate("ryzenai-int16")])
    graph = steps(qfx.capture(mlp(), batches[0])).graph_module
    assert precisions(qfx.quantize(graph, batches)) == ["int8"] * 3


def test_an_annotated_op_is_not_rewritten_away():
    model, batches = Function(lambda x, a: torch.einsum("bi,ci->bc", a(x), x), mlp()[0]), rows()
    graph = qfx.capture(model, batches[0])
    qfx.annotate(calls(graph, aten.einsum.default)[0], inputs={"tensors": WIDE})
    [einsum] = calls(qfx.quantize(graph, batches), aten.einsum.default)
    assert [x.args[-1] for x in einsum.args[1] if x.target is qdq.DQ] == [torch.int16] * 2


def test_an_annotation_that_cannot_be_kept_is_an_error():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    graph = qfx.capture(model, rows()[0])
    qfx.annotate(calls(graph, aten.linear.default)[0].args[1], output=WIDE)
    with pytest.raises(qfx.Error, match=r"FoldBatchNorm replaces the tensor '0\.weight'"):
        qfx.quantize(graph, rows())
    with pytest.raises(qfx.Error, match="cannot be kept"):
        qfx.quantize(nn.Sequential(graph, nn.Linear(8, 8)), rows())


@pytest.mark.parametrize("role, meant", [("activaton", "activation"), ("Conv", "conv")])
def test_a_misspelt_role_is_refused(monkeypatch, role, meant):
    with pytest.raises(qfx.Error, match=f"Did you mean '{meant}'"):
        monkeypatch.setitem(ROLES, aten.sin, role)


def test_a_new_role_needs_a_target_that_names_it(monkeypatch):
    monkeypatch.setitem(ROLES, aten.sin, "my_activation")
    model = Function(lambda x, a: a(x).sin(), nn.Linear(8, 8))
    with pytest.raises(qfx.Error, match="Did you mean 'activation'"):
        qfx.quantize(model, rows())
    target = dataclasses.replace(qfx.get_target("cpu"), anchors={"my_activation"})
    [sine] = calls(qfx.quantize(model, rows(), target=target), aten.sin.default)
    assert sine.args[0].target is qdq.DQ


def replacing(side, erase, rewire):
    """Each linear layer anew, with nothing that tells where it came from."""

    def step(graph):
        for old in calls(graph, aten.linear.default):
            with getattr(graph.graph, f"inserting_{side}")(old):
                weight = graph.graph.call_function(aten.t.default, (old.args[1],))
            with graph.graph.inserting_after(weight):
                product = graph.graph.call_function(aten.matmul.default, (old.args[0], weight))
            with graph.graph.inserting_after(product):
                new = graph.graph.call_function(aten.add.Tensor, (product, old.args[2]))
            for user in list(old.users) if rewire else ():
                user.args = map_arg(user.args, lambda x, old=old, new=new: new if x is old else x)
            old.replace_all_uses_with(new)
            if erase:
                graph.graph.erase_node(old)
        graph.recompile()

    return step


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("erase, rewire", [(True, False), (False, True)])
@pytest.mark.parametrize("piped", [False, True])
def test_exclude_follows_a_node_that_a_plain_pass_replaces(side, erase, rewire, piped):
    model, batches, step = mlp(), rows(), replacing(side, erase, rewire)
    graph = qfx.capture(model, batches[0])
    graph = qfx.Pipeline([step])(graph).graph_module if piped else step(graph) or graph
    quantized = (stepwise if piped else qfx.quantize)(graph, batches, exclude="2")
    layers = [(layer.name, layer.precision) for layer in qfx.inspect(quantized).layers]
    assert layers == [("0", "int8"), ("2", "float"), ("3", "int8")]
    assert sqnr(model(batches[0]), quantized(batches[0])) > 25


def test_a_fused_layer_keeps_the_layers_name_and_type():
    def fuse(graph):
        [relu] = calls(graph, aten.relu.default)
        with graph.graph.inserting_before(relu):
            conv = graph.graph.call_function(relu.args[0].target, relu.args[0].args)
            relu.replace_all_uses_with(graph.graph.call_function(aten.clamp_min.default, (conv, 0)))

    model, batches = nn.Sequential(nn.Conv1d(3, 3, 1), nn.ReLU(), nn.Linear(8, 8)), rows(3)
    graph = qfx.Pipeline([fuse])(qfx.capture(model, batches[0])).graph_module
    assert precisions(qfx.quantize(graph, batches, exclude=nn.Conv1d)) == ["float", "int8"]


@pytest.mark.parametrize(
    "name, op",
    [
        ("einsum", lambda x: torch.einsum("bij,bkj->bik", x, x)),
        ("scaled_dot*", lambda x: functional.scaled_dot_product_attention(x, x, x)),
        ("baddbmm", lambda x: torch.baddbmm(x, x, x)),
    ],
)
def test_exclude_follows_a_call_that_our_own_rewrites_replace(name, op):
    model = Function(lambda x, a: op(a(x)), nn.Linear(8, 8))
    first, *others = precisions(qfx.quantize(model, rows(8), exclude=name))
    assert (first, set(others)) == ("int8", {"float"})
