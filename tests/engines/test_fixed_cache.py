"""A token on a GPU's engines has fixed shapes, and neither copies the cache nor waits."""

import copy

import pytest
import torch

import qfx
from bench.coverage import tiny
from qfx.engines import fixed_cache, one_token
from tests.bridges.language_models import graph_of, model_of, tokens
from tests.engines import tensorrt_engines
from tests.engines.triton.engines import DEVICE, needs_gpu

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def stores(monkeypatch):
    """Each one that is made. They are small, so that they fill."""
    made, make = [], fixed_cache._Store.__init__
    monkeypatch.setattr(fixed_cache, "LEAST_CAPACITY", 4)
    monkeypatch.setattr(fixed_cache._Store, "__init__", lambda *x: made.append(x[0]) or make(*x))
    return made


def generated(model, prompt, **options):
    return model.generate(**prompt, max_new_tokens=12, eos_token_id=None, **options).tolist()


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen", "t5", "bloom", "lfm2", "mamba"])
def test_triton_generates_the_models_tokens_in_a_cache_that_doubles(name, stores):
    known = name in ("llama", "gpt2", "qwen", "t5")
    model = model_of(name) if known else tiny.decoder(name)
    graph = graph_of(name) if known else qfx.capture(model, tokens())
    fast, prompt = qfx.lower(graph, engine="triton", strict=True), tokens(2, 5, padded=2)
    for _ in range(2):
        assert generated(fast, prompt) == generated(model, prompt)
    assert len(stores) == {"mamba": 1, "t5": 3}.get(name, 2)
    assert generated(fast, prompt, num_beams=2) == generated(model, prompt, num_beams=2)


@tensorrt_engines.needs_tensorrt
def test_tensorrt_takes_the_step_too(stores):
    fast = qfx.lower(graph_of("llama"), engine=tensorrt_engines.ReadBack(), strict=True)
    assert generated(fast, tokens(2, 5, 2)) == generated(model_of("llama"), tokens(2, 5, 2))
    assert len(stores) == 2


def test_attention_reads_the_cache_where_it_lies():
    graph = qfx.lower(graph_of("llama"), engine="triton").graph
    step = one_token.step_of(graph, 4, DEVICE).graph
    for old in step.find_nodes(op="placeholder")[-5:-1]:
        users = {x.target for x in old.users} - {aten.sym_size.int}
        assert users in ({aten.transpose.int}, {aten.matmul.default})


def test_a_model_that_a_padded_cache_would_change_says_so():
    model = tiny.decoder("bart")
    fast = qfx.lower(qfx.capture(model, tokens()), engine="triton")
    assert generated(fast, tokens()) == generated(model, tokens())
    assert "copied for each token, because a padded cache" in str(qfx.inspect(fast))


@needs_gpu
@pytest.mark.parametrize("target", ["gpu-w4", "gpu-fp8"])
def test_tokens_are_replayed_with_no_wait_for_the_gpu(target, stores):
    model = copy.deepcopy(model_of("llama")).cuda()
    graph = qfx.quantize(model, [tokens(4, 20)], target=target, effort=0)
    fast, prompt = qfx.lower(graph), {k: x.cuda() for k, x in tokens(1, 17).items()}
    first = generated(fast, prompt)
    assert generated(fast, prompt) == first == generated(qfx.lower(graph, replay=False), prompt)
    assert stores[0]._program._recordings and not stores[0]._program.remarks
