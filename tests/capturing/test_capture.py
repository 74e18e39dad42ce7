"""What capture keeps of a model: its function at other sizes, and its names."""

import builtins
import concurrent.futures
import inspect
import logging
import sys
import threading

import pytest
import torch
from torch import nn

import qfx
from qfx.testing import assert_same_outputs
from tests.models import Function, images, residual


def test_len_of_a_tensor_does_not_fix_the_batch_size():
    plain = builtins.len
    model = Function(lambda x, layer: layer(x.view(len(x), -1)) / len(x), nn.Linear(6, 2))
    graph = qfx.capture(model, torch.randn(4, 2, 3))
    assert_same_outputs(model, graph, [torch.randn(n, 2, 3) for n in (1, 7)])
    assert builtins.len is plain


def test_a_loop_over_the_batch_fixes_it_and_says_so():
    model = Function(lambda x: torch.stack([x[i] * i for i in range(len(x))]))
    with pytest.warns(qfx.Warning, match="only a batch size of 4"):
        graph = qfx.capture(model, torch.randn(4, 3))
    with pytest.raises(qfx.Error, match="takes \\(4, 3\\)"):
        graph(torch.randn(5, 3))


def test_a_branch_on_a_size_is_checked_even_after_a_second_capture():
    model, x = Function(lambda x: x * 2 if x.shape[0] < 5 else x * 3), torch.randn(2, 3)
    with pytest.warns(qfx.Warning, match="hold only where"):
        graph = qfx.capture(qfx.capture(model, x), x)
    with pytest.raises(qfx.Error, match="holds only where"):
        graph(torch.randn(6, 3))


def exported(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module()


@pytest.mark.parametrize("first", [qfx.capture, exported])
def test_a_graph_that_is_captured_again_keeps_the_models_names(first):
    batches = images(1)
    quantized = qfx.quantize(first(residual(), batches[0]), batches, exclude="stem", effort=0)
    report = qfx.inspect(quantized)
    assert [layer.name for layer in report.layers] == ["stem.0", "conv", "fc"]
    assert [layer.name for layer in report.in_float] == ["stem.0"]


def test_idle_dropout_does_not_take_over_the_other_readers_of_its_input():
    model = Function(lambda x, drop: (drop(x), x.sin()), nn.Dropout())
    graph = qfx.capture(model, torch.randn(2, 3)).graph
    [sine] = graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    assert sine.args[0].op == "placeholder"


@pytest.mark.parametrize("source", ["qfx", "torch.export"])
def test_a_graph_that_is_captured_again_keeps_its_module_names(source):
    """`model` is the usual name of a backbone, and also what capture's own wrapper calls it."""
    model, x = nn.Sequential(), torch.randn(8, 4)
    model.add_module("model", nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    model.add_module("head", nn.Linear(4, 2))
    graph = model
    if source == "torch.export":
        graph = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
        graph = graph.module()
    for _ in range(3):
        graph = qfx.capture(graph, x)
        assert [layer.name for layer in qfx.inspect(graph).layers] == ["model.0", "head"]
    report = qfx.inspect(qfx.quantize(graph, x, exclude="model"))
    assert [layer.name for layer in report.in_float] == ["model.0"]


@pytest.mark.parametrize("target", ["cpu", "cpu-w4", "ryzenai"])
@pytest.mark.parametrize("effort", [0, 2])
def test_a_quantized_graph_shares_no_weight_with_its_model_and_has_changed_none(target, effort):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 8))
    before, x = [p.detach().clone() for p in model.parameters()], torch.randn(32, 64)
    q = qfx.quantize(model, x, target=target, effort=effort, exclude=["3"])
    assert all(map(torch.equal, before, model.parameters()))
    expected = q(x)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(q(x), expected)


def test_several_threads_can_capture_at_once():
    models, x = [nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(4)], torch.randn(3, 4)
    with concurrent.futures.ThreadPoolExecutor(len(models)) as pool:
        graphs = list(pool.map(lambda model: qfx.capture(model, x), models))
    for model, graph in zip(models, graphs, strict=True):
        assert torch.equal(graph(x), model(x))


@pytest.mark.parametrize(
    "function, condition",
    [
        (lambda x: x - x.mean(1, keepdim=True) if x.shape[1] > 1 else x, r"shape\[1\] >= 2"),
        (lambda x: x * 1.001 if x.shape[2] == 1 else x * 1, r"shape\[2\] >= 2"),
    ],
)
def test_a_branch_on_a_size_of_one_is_kept_on_any_axis(function, condition):
    model, x = Function(function), torch.randn(3, 4, 5)
    with pytest.warns(qfx.Warning, match=condition):
        graph = qfx.capture(model, x, dynamic_shapes=([1, 2],))
    assert torch.equal(graph(x[:1, :2, :3]), model(x[:1, :2, :3]))
    with pytest.raises(qfx.Error, match=condition):
        graph(x[:, :1, :1])


def test_capture_leaves_other_threads_their_len_their_logs_and_their_stderr(caplog, capsys):
    seen = []

    def elsewhere():
        seen.append(inspect.isbuiltin(builtins.len))
        logging.getLogger("other").warning("logged")
        print("printed", file=sys.stderr)

    def forward(x):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        return x.view(len(x), -1)

    graph = qfx.capture(Function(forward), torch.randn(2, 3, 4))
    assert graph(torch.randn(5, 3, 4)).shape == (5, 12) and "len" not in globals() and all(seen)
    assert caplog.messages.count("logged") == capsys.readouterr().err.count("printed") == len(seen)
