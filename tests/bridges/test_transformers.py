"""A graph stands in for a model of transformers. The oracle is always that model."""

import concurrent.futures
import copy
import functools
import sys

import onnxruntime
import pytest
import torch
import transformers as hf

import qfx
from qfx.engines.onnx.openvino import OpenVINO
from qfx.engines.onnx.openvino.engine import Program
from qfx.engines.plans import Plans
from qfx.ir.calls.tree import tensors_in
from qfx.ir.state import State
from tests.bridges.language_models import (
    LIMIT,
    WORDS,
    batch_of,
    graph_of,
    model_of,
    prompt_of,
    tokenizer,
    tokens,
)
from tests.models import sqnr
from tests.testing.engines import TARGETS, engines_for

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3)
DATA = [tokens(4, 20), tokens(4, 9, padded=2)]
WAYS = [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}]


@functools.cache
def lowered(name, engine="openvino"):
    return qfx.lower(graph_of(name), engine=engine, strict=True)


@functools.cache
def quantized(target):
    return qfx.quantize(model_of("gpt2"), DATA, target=target)


def generated(model, prompt, **options):
    torch.manual_seed(0)
    return model.generate(**prompt, max_new_tokens=8, **options).tolist()


def reloaded(graph, folder):
    qfx.save(graph, folder / "model.qfx")
    return qfx.load(folder / "model.qfx")


@pytest.mark.parametrize(
    "name, engine",
    [
        *((name, "openvino") for name in ("gpt2", "llama", "qwen", "t5", "whisper")),
        ("llama", "onnxruntime"),
        ("llama", None),
        ("whisper", None),
    ],
)
def test_a_float_graph_generates_the_models_own_tokens(name, engine):
    ours = lowered(name, engine) if engine else graph_of(name)
    for prompt in (prompt_of(name, length=9, padded=3), prompt_of(name, rows=1, length=1)):
        for options in WAYS[:2] if name == "whisper" else WAYS:
            assert generated(ours, prompt, **options) == generated(
                model_of(name), prompt, **options
            )


@pytest.mark.skipif(sys.platform != "linux", reason="OpenMP is reached on Linux alone")
def test_tokens_are_chosen_on_one_thread_and_the_model_and_the_caller_keep_theirs(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    graph, in_model, in_loop = copy.deepcopy(graph_of("gpt2")), [], []
    graph.register_forward_pre_hook(lambda *_: in_model.append(torch.get_num_threads()))

    def note(ids, scores):
        in_loop.append(torch.get_num_threads())
        if len(in_loop) == 3:
            raise InterruptedError
        return scores

    with pytest.raises(InterruptedError):
        generated(graph, prompt_of("gpt2"), logits_processor=[note], min_new_tokens=8)
    assert (in_model, in_loop, torch.get_num_threads()) == ([2] * 3, [1] * 3, 2)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_one_program_serves_every_length_and_fuses_attention_with_its_cache(name, monkeypatch):
    made, load = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *args: made.append(args[1]) or load(*args))
    generated(fast := qfx.lower(graph_of(name), strict=True), tokens())
    monkeypatch.setattr("qfx.engines.onnx.openvino.state.Request.read", None)
    generated(fast, tokens(3, 20), num_beams=2)
    [compiled] = made
    ops = compiled.get_runtime_model().get_ops()
    kernels = [op.get_rt_info()["layerType"].astype(str) for op in ops]
    assert kernels.count("ScaledDotProductAttention") == fast.config.num_hidden_layers
    assert kernels.count("RoPE") == (4 if name == "llama" else 0)


def test_two_threads_stream_their_own_tokens():
    fast, words = lowered("llama"), tokenizer()
    prompts = [tokens(1, length) for length in range(2, 10)]

    def streamed(prompt):
        streamer = hf.TextIteratorStreamer(words)
        fast.generate(**prompt, max_new_tokens=8, streamer=streamer)
        return "".join(streamer)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(streamed, prompts))
    assert texts == [words.decode(generated(model_of("llama"), x)[0]) for x in prompts]


@torch.no_grad()
def test_a_cache_passes_between_the_engine_and_the_model_and_can_be_copied_and_cropped():
    model, fast, ids = model_of("llama"), lowered("llama"), tokens(length=12)["input_ids"]
    expected, cache = model(ids).logits, hf.DynamicCache()
    for start, caller in zip(range(0, 10, 2), (fast, fast, model, fast, fast), strict=True):
        logits = caller(ids[:, start : start + 2], past_key_values=cache).logits
        assert_close(logits, expected[:, start : start + 2])
    assert_close(fast(ids[:, 10:], past_key_values=copy.deepcopy(cache)).logits, expected[:, 10:])
    cache.reorder_cache(torch.tensor([1, 1, 0]))
    cache.crop(-3)
    assert_close(fast(ids[[1, 1, 0], 7:], past_key_values=cache).logits, expected[[1, 1, 0], 7:])


def contents(output):
    """A cache gives its layers' tensors as it is iterated."""
    return tensors_in([list(x) if isinstance(x, hf.Cache) else x for x in output.values()])


@pytest.mark.parametrize("name", ["llama", "whisper"])
@torch.no_grad()
def test_a_plain_batch_gives_all_that_the_model_gives(name):
    batch = batch_of(name)
    expected = model_of(name)(**batch)
    for ours in (graph_of(name), lowered(name)):
        actual = ours(**batch)
        assert (type(actual), list(actual)) == (type(expected), list(expected))
        assert_close(contents(actual), contents(expected))


@pytest.mark.parametrize("target", ["cpu", "cpu-w4"])
def test_a_quantized_decoder_generates_in_a_pipeline_after_save_and_load(target, tmp_path):
    model, words = model_of("gpt2"), tokenizer()
    q = quantized(target)
    fast = qfx.lower(reloaded(q, tmp_path), strict=True)
    assert fast.config.to_dict() == model.config.to_dict() and fast.config is not model.config
    [answer] = hf.pipeline("text-generation", model=fast, tokenizer=words)(
        "w5 w6 w7", do_sample=False, max_new_tokens=8, return_tensors=True
    )
    assert [answer["generated_token_ids"]] == generated(q, words("w5 w6 w7", return_tensors="pt"))
    batch = tokens(length=11)
    assert 5 < sqnr(model(**batch).logits, fast(**batch).logits) < 60


def test_a_captured_decoder_is_quantized_as_the_model_would_be():
    q = qfx.quantize(graph_of("gpt2"), DATA, target="cpu-w4")
    assert generated(q, tokens()) == generated(quantized("cpu-w4"), tokens())


def test_a_decoder_is_exported_for_plain_batches(tmp_path):
    qfx.export(graph_of("gpt2"), tmp_path / "model.onnx", verify=False)
    batch = tokens(3, 10)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    logits = session.run(None, {name: x.numpy() for name, x in batch.items()})[0]
    assert_close(torch.from_numpy(logits), model_of("gpt2")(**batch).logits.detach())


def test_a_quantized_encoder_fits_a_pipeline_after_save_and_load(tmp_path):
    model, texts = model_of("bert"), ["w5 w6", "w9 w7 w8 w11 w40"]
    fast = qfx.lower(reloaded(qfx.quantize(model, tokens(8, 12), target="cpu-w8"), tmp_path))
    ours, theirs = (
        hf.pipeline("text-classification", model=x, tokenizer=tokenizer())(texts, batch_size=2)
        for x in (fast, model)
    )
    assert ours == [x | {"score": pytest.approx(x["score"], abs=0.02)} for x in theirs]
    ids = tokens()["input_ids"]
    assert type(fast(ids, return_dict=True)) is type(model(ids))
    assert type(fast(ids, return_dict=False)) is tuple
    with pytest.raises(qfx.Error, match="output_hidden_states"):
        fast(ids, output_hidden_states=True)
    assert not hasattr(fast, "generate") and not hasattr(fast, "push_to_hub")


@pytest.mark.parametrize("name, limit", [("gpt2", LIMIT), ("roberta", LIMIT - 2)])
@torch.no_grad()
def test_an_input_past_the_models_limit_is_a_short_error(name, limit):
    fast, model, longest = lowered(name), model_of(name), tokens(length=limit)
    assert_close(fast(**longest)[0], model(**longest)[0])
    with pytest.raises((IndexError, RuntimeError)):
        model(**tokens(length=limit + 1))
    with pytest.raises(qfx.Error, match=rf"^The model takes up to {limit} tokens, not \d+. Use"):
        fast(**tokens(length=limit + 1))


@torch.no_grad()
def test_an_encoder_is_compiled_and_checked_in_its_first_call_alone(monkeypatch):
    fast = qfx.lower(graph_of("roberta"))
    fast(**tokens(length=12))
    monkeypatch.setattr(OpenVINO, "load", None)
    monkeypatch.setattr("qfx.engines.wrappers.checked.unexplained_sqnr", None)
    for batch in (tokens(1 + length % 3, length) for length in range(1, 20)):
        assert_close(fast(**batch)[0], model_of("roberta")(**batch)[0])


@torch.no_grad()
def test_lengths_near_a_common_one_are_padded_to_its_program_but_not_past_the_limit(monkeypatch):
    served, choose = [], Plans.for_call

    def chosen(plans, inputs):
        served.append((plan := choose(plans, inputs), inputs[0]))
        return plan

    monkeypatch.setattr(Plans, "for_call", chosen)
    fast, model = qfx.lower(graph_of("roberta"), strict=True), model_of("roberta")
    lengths = range(LIMIT - 7, LIMIT - 2)  # Its positions start at 2.
    for length in [*lengths] * 52:
        fast(**tokens(1, length))
    fast.wait()
    served.clear()
    for length in lengths:
        assert_close(fast(**tokens(1, length))[0], model(**tokens(1, length))[0])
    assert {(plan is fast.plan, ids.shape) for plan, ids in served} == {(False, (1, LIMIT - 2))}


def test_bad_calls_to_a_decoder_are_named():
    fast, ids = lowered("llama"), tokens()["input_ids"]
    for options, phrase in [
        ({"cache_implementation": "static"}, "DynamicCache"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"min_new_tokens": LIMIT}, f"up to {LIMIT} tokens"),
    ]:
        with pytest.raises(qfx.Error, match=phrase):
            fast.generate(ids, max_new_tokens=LIMIT, **options)
    with pytest.raises(qfx.Error, match=f"{WORDS} rows"):
        fast(ids + WORDS)
    fast(ids, past_key_values=(cache := hf.DynamicCache()))
    with pytest.raises(qfx.Error, match="7 tokens in the cache"):
        fast(ids, torch.ones_like(ids), past_key_values=cache)
    with pytest.raises(qfx.Error, match="holds only where"):
        fast(ids[:1], past_key_values=cache)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_few_programs_of_a_gpu_engine_serve_all_lengths(target):
    fast = qfx.lower(graph_of("gpt2"), engine=engines_for(target)[0], strict=True)
    for length in (3, 5, 8):
        prompt = tokens(length=length, padded=1)
        assert generated(fast, prompt) == generated(model_of("gpt2"), prompt)
    assert len(fast._plans.in_use()) <= 3  # The example's, the prompt's and a token's.


def test_a_file_names_only_classes_of_transformers_and_no_code(tmp_path):
    graph = copy.deepcopy(graph_of("roberta"))
    notes = State(graph).notes["transformers"]
    notes["config"] |= {"auto_map": {"AutoModel": "x.Y"}, "_attn_implementation_internal": "a/b"}
    config = reloaded(graph, tmp_path).config
    assert not hasattr(config, "auto_map") and config._attn_implementation is None
    inside = "models.bert.modeling_bert.BertConfig", "models.none.modeling_none.X", "cli.chat.Chat"
    for name in (
        "pipeline",
        "this.Module",
        "Trainer2",
        "BertConfig",
        *(f"transformers.{x}" for x in inside),
    ):
        notes["cls"] = name
        with pytest.raises(qfx.Error, match="does not have"):
            reloaded(graph, tmp_path)
    assert not {"this", "transformers.cli.chat"} & sys.modules.keys()


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_a_part_that_transformers_does_not_export_is_saved_and_loaded(name, tmp_path):
    encoder = model_of(name).get_encoder()
    assert not hasattr(hf, type(encoder).__name__)
    batch = {encoder.main_input_name: batch_of(name)[model_of(name).main_input_name]}
    loaded = reloaded(graph := qfx.quantize(encoder, [batch]), tmp_path)
    assert loaded.config.to_dict() == encoder.config.to_dict()
    assert torch.equal(loaded(**batch).last_hidden_state, graph(**batch).last_hidden_state)
