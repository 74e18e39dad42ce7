"""The kit's assertions fail when they should, and name the right node."""

import copy
import subprocess
import sys

import hypothesis
import pytest
import torch
from torch import nn

import qfx
from qfx import passes as P
from qfx import testing as T
from qfx.converters.table import CONVERTERS
from qfx.ir.edit import add_call
from qfx.ir.numbers import qdq
from tests.models import images, residual

aten = torch.ops.aten


def nodes(graph, op):
    return graph.graph.find_nodes(op="call_function", target=op)


def swap_pools(graph):
    for node in nodes(graph, aten.max_pool2d.default):
        node.target, node.args = aten.avg_pool2d.default, node.args[:4]


def test_a_wrong_rewrite_is_named_though_right_ones_renamed_the_nodes_before_it():
    batches = images(1)
    wrong = qfx.Pipeline([P.Canonicalize(), P.FoldBatchNorm(), swap_pools])
    with pytest.raises(AssertionError, match=r"first node that differs is 'stem.3' \(avg_pool2d"):
        T.assert_keeps_function(wrong, qfx.capture(residual(), batches[0]), batches)


def test_a_pass_that_is_not_idempotent_fails():
    def one_more_relu(graph):
        relu = nodes(graph, aten.relu.default)[0]
        relu.update_arg(0, add_call(relu, aten.relu.default, relu.args[0]))

    batches = images(1)
    with pytest.raises(AssertionError, match="A second run of the pass changes"):
        T.assert_keeps_function(one_more_relu, qfx.capture(residual(), batches[0]), batches)


@pytest.mark.filterwarnings("ignore:torch.quantize")
@pytest.mark.parametrize("oracle", [T.fx_reference, T.torchao_reference])
def test_a_changed_scale_is_named_against_either_reference(oracle):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1))
    batches = images(2)
    reference, graph = oracle(model, batches), qfx.quantize(model, batches, target="qnnpack")
    T.assert_same_quantization(reference, graph, batches)
    third = nodes(graph, qdq.Q)[2]
    for node in (third, *third.users):
        node.update_arg(1, node.args[1] * 1.01)
    graph.recompile()
    with pytest.raises(AssertionError, match=r"first node that differs is '2' \(quantize_per"):
        T.assert_same_quantization(reference, graph, batches)


def test_a_scale_that_these_batches_do_not_reveal_still_differs():
    graph = qfx.quantize(nn.Conv2d(3, 4, 1), images(1), effort=0)
    other = copy.deepcopy(graph)
    for node in (*nodes(other, qdq.Q), *nodes(other, qdq.DQ)):
        node.update_arg(1, node.args[1] * 2)
    other.recompile()
    with pytest.raises(AssertionError, match="alone has the scales and zero points"):
        T.assert_same_quantization(graph, other, torch.zeros(1, 3, 12, 12))


@pytest.mark.parametrize("quantized", [False, True])
def test_a_wrong_converter_is_named(quantized, monkeypatch):
    model, batches = nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 8)), images(1)
    graph = qfx.quantize(model, batches, effort=0) if quantized else qfx.capture(model, batches[0])
    T.assert_engine_agrees(graph, batches)
    monkeypatch.setitem(CONVERTERS, aten.tanh.default, lambda net, x: net.unary("sin", x))
    with pytest.raises(AssertionError, match=r"first node that differs is '1' \(tanh"):
        T.assert_engine_agrees(graph, batches)


def test_a_failure_shrinks_to_a_few_layers_that_run_as_a_script(tmp_path):
    def has_a_strided_conv_and_a_pool(case):
        return "stride=2" in case.source and "MaxPool" in case.source

    settings = hypothesis.settings(derandomize=True, database=None, max_examples=500)
    layers = ["linear", "conv", "relu", "max_pool", "add"]
    case = hypothesis.find(T.cases(layers), has_a_strided_conv_and_a_pool, settings=settings)
    assert len(list(case.model.children())) == 2
    assert eval(repr(case), {"Case": T.Case}) == case
    script = tmp_path / "case.py"
    script.write_text(f"{case.source}print(model(batches[0]).sum().item())")
    printed = subprocess.run([sys.executable, script], check=True, capture_output=True).stdout
    assert float(printed) == pytest.approx(case.model(case.batches[0]).sum().item())


def test_an_unknown_layer_is_refused():
    with pytest.raises(qfx.Error, match="There is no layer 'nope'"):
        hypothesis.find(T.cases(["nope"]), bool)
