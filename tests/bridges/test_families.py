"""Decoders of every kind of state. The oracle is always the model."""

import functools
import random
import re
from pathlib import Path

import pytest
import torch
import transformers as hf

import qfx
from bench.coverage import census, tiny
from qfx.ir.ops.scan import SCAN
from tests.bridges.language_models import tokens

pytestmark = pytest.mark.usefixtures("no_grad")
model_of = functools.cache(tiny.decoder)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def lowered(model, folder):
    qfx.save(qfx.capture(model, tokens()), folder / "a.qfx")
    return qfx.lower(qfx.load(folder / "a.qfx"), strict=True)


def generated(model, prompt, **options):
    return model.generate(**prompt, **{"max_new_tokens": 6} | options).tolist()


@pytest.mark.parametrize(
    "name", ["mamba", "qwen3_5_text", "lfm2", "deepseek_v3", "gpt_oss", "bart"]
)
def test_the_engine_keeps_the_state_and_generates_the_models_tokens(name, tmp_path):
    fast = lowered(model := model_of(name), tmp_path)
    loops = fast.graph.graph.find_nodes(op="call_function", target=SCAN)
    assert bool(loops) == (name in ("mamba", "qwen3_5_text"))
    for prompt in (tokens(1, 1), tokens(2, 23, padded=4)):
        for options in ({}, {"num_beams": 2}):
            assert generated(fast, prompt, **options) == generated(model, prompt, **options)
    assert fast.plan.stateful and not fast.plan.stateful.failure


def test_layers_may_share_a_state_that_does_not_start_at_zero(tmp_path):
    model = tiny.decoder("rwkv")
    model.rwkv.blocks[0].attention.time_first.fill_(-120)  # From zeros, this would give 0 / 0.
    fast, ids = lowered(model, tmp_path), tokens(3, 23)["input_ids"]
    torch.testing.assert_close(fast(ids).logits, model(ids).logits, atol=1e-3, rtol=1e-3)
    # The library's own step mixes the rows of a batch.
    expected = [generated(model, {"input_ids": row[None]})[0] for row in ids]
    assert generated(fast, {"input_ids": ids}) == expected
    assert fast.plan.stateful and not fast.plan.stateful.failure


def listed_as_whole():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8")
    return sorted({*re.findall(r"[\w-]+", page.partition("## Whole")[2])} & {*tiny.names()})


@pytest.mark.parametrize("name", random.Random(0).sample(listed_as_whole(), 2))
def test_some_that_the_docs_list_come_through_whole(name):
    assert census.through_qfx(model_of(name)) == census.Outcome("whole")


def test_a_sliding_window_frees_its_old_tokens_and_a_full_layer_keeps_them(tmp_path):
    fast = lowered(model := model_of("gemma3_text"), tmp_path)
    options = {"max_new_tokens": 150, "return_dict_in_generate": True}
    expected, actual = (x.generate(**tokens(2, 9, 3), **options) for x in (model, fast))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert generated(fast, tokens(2, 9, 3), max_new_tokens=150) == expected.sequences.tolist()
    [whole] = next(x for x in actual.values() if isinstance(x, hf.DynamicCache)).layers
    lengths = sorted(x.shape[2] for x in whole.past.cache.tensors)
    assert lengths[-2:] == [158, 158] and lengths[1] <= 72


def test_an_assistants_wrong_guesses_are_taken_back_from_a_window(tmp_path):
    fast = lowered(model := model_of("mistral"), tmp_path)
    assert generated(
        fast, tokens(1, 90), assistant_model=model_of("llama"), max_new_tokens=20
    ) == generated(model, tokens(1, 90), max_new_tokens=20)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "factor": 4.0, "short_factor": [1.0] * 4}
        | {"long_factor": [3.0] * 4, "original_max_position_embeddings": 12},
    ],
    ids=["dynamic", "longrope"],
)
def test_rotary_scaling_follows_the_length(rope, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    sizes |= {"vocab_size": 96, "num_hidden_layers": 1, "initializer_range": 0.3}
    config = hf.LlamaConfig(
        **sizes, max_position_embeddings=12, rope_parameters={"rope_theta": 100.0, **rope}
    )
    fast = lowered(model := hf.LlamaForCausalLM(config).eval(), tmp_path)
    for length in (5, 30, 6):
        expected, actual = (x(**tokens(2, length)).logits for x in (model, fast))
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert generated(fast, tokens(2, 9)) == generated(model, tokens(2, 9))


def test_settings_for_single_layers_survive_a_save(tmp_path):
    model = model_of("gemma4_text")
    assert lowered(model, tmp_path).config.to_dict() == model.config.to_dict()
