"""A weight is stored once, and nobody's write reaches another's."""

import copy
import os
import shutil

import pytest
import torch
from torch import nn

import qfx
from qfx.engines import reference
from qfx.ir.edit import constant_of
from qfx.ir.run import run
from qfx.ir.weights import storages_of

pytestmark = pytest.mark.usefixtures("no_gradients")
X = torch.randn(8, 512, generator=torch.Generator().manual_seed(0))


def model():
    return nn.Sequential(nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 8))


def largest(module):
    return max((*module.parameters(), *module.buffers()), key=torch.numel)


def weight_in(graph):
    return max(map(constant_of, graph.graph.find_nodes(op="get_attr")), key=torch.numel)


def test_a_file_a_graph_and_its_lowered_modules_share_the_integers(tmp_path):
    qfx.save(qfx.quantize(model(), X), path := tmp_path / "m.qfx")
    fast = qfx.lower(graph := qfx.load(path))
    holders = graph, fast.graph, copy.deepcopy(fast).graph
    [address] = {largest(x).data_ptr() for x in holders}
    assert largest(copy.deepcopy(graph)).data_ptr() != address
    if os.path.exists(maps := "/proc/self/maps"):
        with open(maps) as lines:
            spans = [x.split()[0].split("-") for x in lines if str(path) in x]
        assert any(int(low, 16) <= address < int(high, 16) for low, high in spans)


def test_a_lowered_module_follows_no_edit_of_the_graphs_parameters():
    fast = qfx.lower(graph := qfx.quantize(model(), X, exclude=["0"]))
    expected = graph(X[:3])
    for x in graph.parameters():
        x.zero_()
    torch.testing.assert_close(fast(X[:3]), expected, atol=0.01, rtol=0)


def test_a_loaded_graph_outlives_its_file_but_is_refused_once_that_is_written_to(tmp_path):
    first, second = (qfx.quantize(model(), X) for _ in range(2))
    qfx.save(first, path := tmp_path / "m.qfx")
    replaced = qfx.load(path)
    qfx.save(second, path)
    fast = qfx.lower(graph := qfx.load(path))
    os.utime(path, (0, 0))
    assert torch.equal(replaced(X), first(X)) and torch.equal(graph(X), second(X))
    qfx.save(first, other := tmp_path / "other.qfx")
    shutil.copyfile(other, path)
    for use in (graph, fast, lambda _: copy.deepcopy(graph), lambda _: qfx.save(graph, other)):
        with pytest.raises(qfx.Error, match="was overwritten"):
            use(X)


def test_a_users_pass_reads_the_models_own_weights_and_the_result_has_none_of_them():
    seen, float_model = [], model()

    def step(graph):
        seen.append(weight_in(graph).is_set_to(float_model[0].weight))

    graph = qfx.quantize(float_model, X, exclude=["0"], passes=lambda steps: [step, *steps])
    assert seen == [True]
    assert storages_of(graph).isdisjoint(storages_of(float_model))
    assert storages_of(qfx.capture(float_model, X)).isdisjoint(storages_of(float_model))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.zero_(),
        lambda w: w.data[:].mul_(0),
        lambda w: w.__setitem__(..., 0),
        lambda w: w.__imul__(0),
        lambda w: w.numpy().fill(0),
        lambda w: nn.init.zeros_(w),
        lambda w: nn.init.constant_(w, 0),
        lambda w: torch.mul(w, 0, out=w),
        lambda w: torch.ops.aten.mul_.Scalar(w, 0),
        lambda w: torch._foreach_zero_([w]),
        lambda w: nn.functional.dropout(w, 1.0, inplace=True),
    ],
)
def test_a_pass_that_writes_to_a_weight_changes_the_result_and_not_the_model(write):
    def step(graph):
        write(weight_in(graph))

    before = copy.deepcopy(float_model := model())
    graph = qfx.quantize(float_model, X, exclude=["0"], passes=lambda steps: [step, *steps])
    assert not weight_in(graph).any()
    assert torch.equal(float_model[0].weight, before[0].weight)


@pytest.mark.parametrize("target", ["cpu", "cpu-w8", "cpu-w4", "tensorrt-w4", "gpu-fp8"])
def test_the_check_gets_the_graphs_results_from_some_rows_at_a_time(target, monkeypatch):
    layers = nn.Embedding(300, 128), nn.Linear(128, 71), nn.Linear(71, 300)
    graph = qfx.quantize(nn.Sequential(*layers), ids := torch.randint(300, (4, 5)), target=target)
    monkeypatch.setattr(reference, "_AT_ONCE", 1000)
    torch.testing.assert_close(reference.run(graph, [ids]), run(graph, [ids]), atol=1e-5, rtol=0)
