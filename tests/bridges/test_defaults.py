"""A call that leaves an argument out gets what the model would compute, and no more than that."""

import copy
import sys

import pytest
import torch
import transformers as hf

import qfx
from qfx.engines import padding
from qfx.ir.calls.interface import Padding
from tests.bridges.language_models import batch_of, graph_of, model_of, tokens
from tests.bridges.test_transformers import assert_close, generated, lowered, reloaded
from tests.models import sqnr

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.mark.parametrize("name", ["roberta decoder", "opt", "gpt2"])
def test_positions_are_the_models_own_with_padding_and_with_a_cache(name, tmp_path):
    model, fast = model_of(name), qfx.lower(reloaded(graph_of(name), tmp_path), strict=True)
    batch, caches = tokens(length=9, padded=3), (hf.DynamicCache(), hf.DynamicCache())
    for end, new in ((6, 6), (8, 2), (9, 1)):
        ids, mask = batch["input_ids"][:, end - new : end], batch["attention_mask"][:, :end]
        ours, theirs = (
            x(ids, attention_mask=mask, past_key_values=cache).logits[mask[:, -new:].bool()]
            for x, cache in zip((fast, model), caches, strict=True)
        )
        assert_close(ours, theirs)
    assert generated(fast, batch) == generated(model, batch)


def test_a_graph_without_a_cache_generates_from_padded_rows_as_the_model_does():
    model, prompt = model_of("gpt2"), tokens(padded=3)
    graph = qfx.capture(model, tokens() | {"use_cache": False})
    assert generated(graph, prompt) == generated(model, prompt)


def test_token_types_are_not_made_up_for_a_model_that_then_adds_none():
    model, batch = model_of("gpt2"), tokens()
    graph = qfx.capture(model, batch | {"token_type_ids": batch["attention_mask"]})
    with pytest.raises(qfx.Error, match="token_type_ids"):
        graph(**batch)


def test_packed_sequences_are_kept_apart_or_refused():
    model = model_of("llama")
    packed = {"input_ids": tokens(2, 10)["input_ids"], "use_cache": False}
    packed["position_ids"] = torch.arange(10).repeat(2, 1) % 5
    with pytest.raises(qfx.Error, match="packed sequences"):
        lowered("llama")(**packed)
    graph = qfx.capture(model, packed)
    packed["position_ids"] = torch.arange(10).repeat(2, 1) % 4
    assert_close(graph(**packed).logits, model(**packed).logits)
    with pytest.raises(qfx.Error, match="packed sequences"):
        graph(**packed, attention_mask=torch.ones(2, 10).long())


@pytest.mark.parametrize("name, harmless", [("bert", True), ("mobilebert", False)])
def test_padding_is_used_only_if_no_op_but_attention_can_see_it(name, harmless):
    graph = qfx.quantize(model_of(name), batch_of(name), target="cpu-avx2", effort=0)
    claimed = [Padding("input_ids", 1)]
    assert padding.proved(graph, claimed) == claimed * harmless


def test_each_copy_has_its_own_settings_and_a_file_has_them_as_they_are_now(tmp_path):
    first = copy.deepcopy(graph_of("gpt2"))
    first.generation_config.eos_token_id = 7
    second = copy.deepcopy(first)
    second.generation_config.eos_token_id = 8
    (fast := qfx.lower(second)).generation_config = hf.GenerationConfig(eos_token_id=9)
    found = [reloaded(x, tmp_path) for x in (first, second, fast, graph_of("gpt2"))]
    assert [x.generation_config.eos_token_id for x in found] == [7, 8, 9, 2]


def test_guidance_and_an_assistant_give_the_models_tokens():
    model, fast, prompt = model_of("llama"), lowered("llama"), tokens(1)
    assert generated(fast, prompt, guidance_scale=2.0) == generated(
        model, prompt, guidance_scale=2.0
    )
    for main, helper in (
        (fast, model_of("gpt2")),
        (model, lowered("gpt2")),
        (fast, lowered("gpt2")),
    ):
        assert generated(main, prompt, assistant_model=helper) == generated(model, prompt)


def test_a_decoder_is_written_as_a_program_for_plain_batches(tmp_path):
    qfx.export(qfx.quantize(model_of("llama"), tokens(), target="cpu-w8"), tmp_path / "model.pt2")
    batch = tokens(3, 11)
    logits = torch.export.load(tmp_path / "model.pt2").module()(*batch.values())["logits"]
    assert sqnr(model_of("llama")(**batch).logits, logits) > 20


def test_a_transformers_that_is_too_old_is_named(monkeypatch):
    model = model_of("gpt2")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(qfx.Error, match=r"transformers 5\.5 or later, not 4\.57\.1"):
        qfx.capture(model, tokens())
