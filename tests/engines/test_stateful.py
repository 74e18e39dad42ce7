"""State that an engine keeps, and lengths that no call waits for."""

import copy
import threading

import pytest
import torch
from torch import nn

import qfx
from qfx.engines.onnx.openvino import OpenVINO
from qfx.engines.onnx.openvino.state import Request


class Remembers(nn.Module):
    """One tensor of its state grows, and the other is replaced."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, state):
        state[0] = torch.cat([state[0], self.fc(x)], 1)
        state[1] = (state[1] + state[0].mean(1)).tanh()
        return x * state[1][:, None]


class Grows(Remembers):
    def forward(self, x, state):
        state[0] = torch.cat([state[0], self.fc(x)], 1)
        return x * state[0].mean(1, keepdim=True)


def start(model):
    return [torch.randn(2, 3, 4), torch.randn(2, 4)][: 1 if isinstance(model, Grows) else 2]


def lowered(model, engine="openvino", **options):
    example = (torch.randn(2, 2, 4), start(model))
    graph = qfx.capture(model, example, dynamic_shapes={"x": [1], "state.0": [1]})
    return qfx.lower(graph, engine=engine, strict=True, **options)


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("kind", [Grows, Remembers])
@torch.no_grad()
def test_a_cache_gives_what_a_list_would(kind, engine):
    fast, state = lowered(model := kind(), engine), start(model)
    cache, rows = qfx.Cache(state), torch.tensor([1, 1, 0])
    for step, length in enumerate((1, 4, 2, 1, 1)):
        x = torch.randn(len(state[0]), length, 4)
        torch.testing.assert_close(fast(x, cache), model(x, state))
        assert (cache.in_engine, cache.shape) == (engine == "openvino", state[0].shape)
        if step == 2:
            cache.reorder(rows)
            state = [x[rows] for x in state]
        torch.testing.assert_close(copy.deepcopy(cache).tensors, state)
    torch.testing.assert_close(cache.tensors, state)


@torch.no_grad()
def test_a_wrong_result_moves_the_cache_out_of_the_engine(monkeypatch):
    fast, state, x = lowered(model := Grows()), start(model), torch.randn(2, 2, 4)
    run, cache = Request.run, qfx.Cache(state)
    monkeypatch.setattr(Request, "run", lambda *args: [y + 1 for y in run(*args)])
    with pytest.warns(qfx.Warning, match="does not keep the cache, because .* wrongly"):
        torch.testing.assert_close(fast(x, cache), model(x, state))
    torch.testing.assert_close(fast(x, cache), model(x, state))


@torch.no_grad()
def test_only_the_first_call_compiles_and_a_length_that_recurs_is_compiled_aside():
    threads = []

    class Counting(OpenVINO):
        def compile(self, part):
            threads.append(threading.current_thread())
            return super().compile(part)

    model = nn.Linear(4, 4)
    graph = qfx.capture(model, torch.randn(2, 3, 4), dynamic_shapes=[[1]])
    fast = qfx.lower(graph, engine=Counting(), strict=True)

    def call(lengths):
        for length in lengths:
            x = torch.randn(1, length, 4)
            torch.testing.assert_close(fast(x), model(x))
            fast.wait()

    call([*range(1, 30)] * 2)
    assert threads == [threading.current_thread()]
    call(length for length in range(1, 9) for _ in range(12))
    assert len(threads) == 1 + Counting.static_shapes and threads[0] not in threads[1:]
