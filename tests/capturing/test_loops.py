"""A loop over tokens is one op, for any number of them."""

import json

import pytest
import torch
from torch import nn
from torch.export import Dim

import qfx
from qfx.capturing.loops import AFTER, BEFORE
from qfx.ir.ops import scan


class Decay(nn.Module):
    """Its state is a matrix, which a gate shrinks and each token adds to."""

    def __init__(self, inside=False):
        super().__init__()
        self.before, self.after, self.inside = nn.Linear(4, 12), nn.Linear(4, 4), inside

    def step(self, x, state):
        query, key, gate = self.before(x)[..., None].chunk(3, 1)
        state = self.after(state) if self.inside else state
        state = state * gate.sigmoid() + key * x[:, None]
        return self.after((state * query).sum(1)), state

    def forward(self, x, state):
        if torch.compiler.is_exporting():
            torch._check(x.shape[0] == state.shape[0])
            y, new = self.step(x.flatten(0, 1), BEFORE(state, x.shape[1]))
            return y.view(x.shape), AFTER(state, new)
        results = []
        for token in x.unbind(1):
            y, state = self.step(token, state)
            results.append(y)
        return torch.stack(results, 1), state


def inputs(rows, tokens):
    return torch.randn(rows, tokens, 4), torch.randn(rows, 4, 4)


def captured(model):
    return qfx.capture(model, inputs(2, 5), dynamic_shapes={"x": {1: Dim.AUTO}, "state": {}})


@pytest.mark.parametrize("engine", [None, "openvino", "onnxruntime"])
@torch.no_grad()
def test_a_loop_takes_any_length_after_a_save(engine, tmp_path):
    qfx.save(captured(model := Decay()), tmp_path / "a.qfx")
    graph = qfx.load(tmp_path / "a.qfx")
    fast = qfx.lower(graph, engine=engine, strict=True) if engine else graph
    for sizes in ((1, 1), (3, 2), (2, 70)):
        torch.testing.assert_close(fast(*(x := inputs(*sizes))), model(*x), atol=1e-4, rtol=1e-4)


def test_layers_stay_outside_the_loop_and_no_state_is_kept_for_each_token():
    graph = captured(Decay()).graph
    [loop] = graph.find_nodes(op="call_function", target=scan.SCAN)
    assert len(graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)) == 2
    assert [x.shape[2:].numel() for x in loop.meta["val"][1:]] == [4]


def test_a_layer_on_the_state_itself_is_refused():
    with pytest.raises(qfx.Error, match=r"'after'.*inside a loop over tokens"):
        captured(Decay(inside=True))


@pytest.mark.parametrize(
    "op", ["from_file.default", "add_.Tensor", "__class__.default", "rand.default"]
)
def test_a_body_from_a_file_holds_only_arithmetic(op):
    with pytest.raises(ValueError, match="a loop holds"):
        scan.graph_of(json.dumps([1, [[op, [{"node": 0}], {}]], [1]]))
