"""The tight loop gives the library's tokens, and a graph is still the user's model."""

import copy

import peft
import pytest
import torch
import transformers as hf

import qfx
from qfx.bridges.transformers import loop
from qfx.engines import Lowered
from tests.bridges.language_models import batch_of, graph_of, model_of, prompt_of, tokens
from tests.bridges.test_transformers import assert_close, generated, lowered, reloaded


class Collected(list):
    def put(self, ids):
        self.append(ids.tolist())

    def end(self):
        self.append("end")


@pytest.fixture
def steps(monkeypatch):
    """The tokens that the tight loop takes."""
    taken, take = [], loop.Steps.take
    monkeypatch.setattr(loop.Steps, "take", lambda x, ids: taken.append(ids) or take(x, ids))
    return taken


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.7},
        {"do_sample": True, "min_p": 0.1, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 4},
        {"eos_token_id": list(range(3, 40))},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 3 == 0]},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_tight_loop_gives_and_streams_the_librarys_tokens(options, steps):
    for prompt in (tokens(3, 9, padded=3), {"input_ids": tokens(1, 2)["input_ids"]}):
        ours, theirs = Collected(), Collected()
        expected = generated(model_of("llama"), prompt, streamer=theirs, **options)
        assert generated(lowered("llama"), prompt, streamer=ours, **options) == expected
        assert ours == theirs
    assert steps


def test_a_gpus_loop_looks_for_the_end_only_now_and_then_and_cuts_what_came_after(monkeypatch):
    options, prompt = {"eos_token_id": list(range(3, 30)), "max_new_tokens": 30}, tokens(2, 3)
    monkeypatch.setattr(loop, "_runs_ahead", lambda logits: True)
    expected = model_of("llama").generate(**prompt, **options)
    assert expected.shape[1] % 16 and expected.shape[1] < 33
    assert lowered("llama").generate(**prompt, **options).tolist() == expected.tolist()


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"return_dict_in_generate": True}])
def test_all_else_goes_to_the_librarys_loop(options, steps):
    lowered("llama").generate(**tokens(), max_new_tokens=3, **options)
    assert not steps


def test_a_compiled_graph_generates_on_the_backends_engine(monkeypatch):
    engines, step = [], Lowered.step
    monkeypatch.setattr(Lowered, "step", lambda x, *a: engines.append(x.engine) or step(x, *a))
    fast = torch.compile(graph_of("llama"), backend="qfx", options={"threads": 1})
    assert generated(fast, tokens()) == generated(model_of("llama"), tokens())
    assert {(x.name, x.threads) for x in engines} == {("openvino", 1)}


@pytest.mark.parametrize("name", ["llama", "t5", "bert"])
@torch.no_grad()
def test_labels_give_the_models_loss(name, tmp_path):
    labels = torch.tensor([1, 0]) if name == "bert" else tokens()["input_ids"]
    labels = labels if name == "bert" else labels.index_fill(1, torch.tensor(4), -100)
    fast = qfx.lower(reloaded(graph_of(name), tmp_path))
    expected = model_of(name)(**tokens(), labels=labels)
    assert_close(fast(**tokens(), labels=labels).loss, expected.loss)
    assert_close(fast(**tokens(), labels=labels, return_dict=False)[0], expected.loss)


def test_a_peft_wrapper_keeps_generate_and_its_config(tmp_path):
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(model_of("llama")), adapter).eval()
    fast = qfx.lower(reloaded(qfx.capture(model, tokens()), tmp_path))
    assert generated(fast, tokens()) == generated(model, tokens())
    assert generated(fast, tokens()) != generated(model_of("llama"), tokens())
    assert isinstance(fast.config, hf.LlamaConfig)


def test_the_result_of_partial_generates_whole_or_in_parts():
    model = copy.deepcopy(model_of("gpt2"))
    options = {"target": "cpu-w8", "effort": 0, "partial": True}
    whole = qfx.quantize(model, [tokens()], **options)
    model.transformer.register_forward_hook(lambda _, x, y: y if y[0].sum() != 0 else None)
    parts = qfx.quantize(model, [tokens()], **options)
    assert parts.parts and parts.config.n_layer == whole.config.n_layer == 1
    assert generated(qfx.lower(parts), tokens()) == generated(whole, tokens())


def test_whisper_gives_its_words_times():
    model = copy.deepcopy(model_of("whisper"))
    model.generation_config.alignment_heads = [[0, 1], [0, 2]]
    fast = qfx.lower(qfx.capture(model, batch_of("whisper")), strict=True)
    options = {"return_token_timestamps": True, "max_new_tokens": 8}
    actual, expected = (x.generate(**prompt_of("whisper"), **options) for x in (fast, model))
    assert expected["token_timestamps"].any()
    assert actual["token_timestamps"].tolist() == expected["token_timestamps"].tolist()
