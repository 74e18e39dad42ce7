"""compressed-tensors checkpoints. The oracle is transformers, loading them with that library."""

import dataclasses
import functools
import json
import subprocess
import sys

import pytest
import torch
import transformers as hf
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file

import qfx
from bench.coverage import tiny
from qfx.data.calls import Call
from qfx.ir.analysis.origin import name_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.layers import is_compressed_layer, known_value
from qfx.ir.ops.experts import EXPERTS
from qfx.report.layers import layer_errors
from tests.bridges.language_models import WORDS, tokens
from tests.models import sqnr

pytestmark = pytest.mark.usefixtures("no_gradients")
SIZES = {"vocab_size": WORDS, "hidden_size": 64, "intermediate_size": 128, "pad_token_id": 0}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 4, "initializer_range": 0.05}
MODELS = {
    "llama": (hf.LlamaForCausalLM, {"num_key_value_heads": 2}),
    "tied": (hf.Qwen2ForCausalLM, {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "gemma": (hf.GemmaForCausalLM, {"num_key_value_heads": 1, "head_dim": 16}),
    "phi": (hf.Phi3ForCausalLM, {"eos_token_id": 2}),
    "mixtral": (hf.MixtralForCausalLM, {"num_key_value_heads": 2, "num_local_experts": 4}),
    "bert": (hf.BertModel, {}),
    "gpt2": (hf.GPT2LMHeadModel, {"bos_token_id": 1, "eos_token_id": 2}),
}
DATA, UNSEEN = [tokens(8, 24), tokens(8, 20)], tokens(3, 17)


@functools.cache
def model_of(name):
    """Some channels of each norm are large, so that smoothing has something to do."""
    torch.manual_seed(0)
    cls, own = MODELS[name]
    model = cls(cls.config_class(**SIZES | own)).eval()
    for key, x in model.named_parameters():
        if x.ndim == 1:
            x.data += torch.randn_like(x) / 20
            x.data[::16] += 8 * key.lower().endswith("norm.weight")
    return model


@functools.cache
def graph_of(name, target, effort=1):
    return qfx.quantize(model_of(name), DATA, target=target, effort=effort)


def loaded(name, folder):
    model, found = type(model_of(name)).from_pretrained(folder, output_loading_info=True)
    assert not (found["missing_keys"] or found["unexpected_keys"] or found["mismatched_keys"])
    return model


def assert_alike(name, graph, other, by=20):
    """They are much closer to each other than to the float model."""
    exact, ours, theirs = (x(**UNSEEN)[0] for x in (model_of(name), graph, other))
    assert sqnr(ours, theirs) > sqnr(exact, ours) + by


def groups_in(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return list(config["config_groups"].values())


@pytest.mark.parametrize(
    ("name", "target", "format"),
    [
        ("llama", "gpu-w4", "pack-quantized"),
        ("llama", "gpu", "int-quantized"),
        ("llama", "gpu-fp8", "float-quantized"),
        ("tied", "gpu-fp8-dynamic", "float-quantized"),
        ("tied", "cpu-w4", "pack-quantized"),
        ("gemma", "cpu-w8", "pack-quantized"),
        ("phi", "gpu-w4", "pack-quantized"),
        ("mixtral", "gpu-w4", "pack-quantized"),
        ("mixtral", "gpu-fp8", "float-quantized"),
        ("bert", "gpu", "int-quantized"),
    ],
)
def test_transformers_and_qfx_compute_what_the_graph_does(name, target, format, tmp_path):
    qfx.save(graph := graph_of(name, target), tmp_path / "a.qfx")
    qfx.load(tmp_path / "a.qfx").save_pretrained(folder := tmp_path / "new" / "folder")
    assert format in {group["format"] for group in groups_in(folder)}
    assert_alike(name, graph, loaded(name, folder), by=12)
    assert_alike(name, graph, again := qfx.load(folder))
    packed = [x for x in again.graph.nodes if qdq.is_dequantize(x) and x.kwargs.get("shape")]
    assert bool(packed) == ("4" in target)


@pytest.mark.parametrize("target", ["nvfp4", "mxfp4"])
def test_each_fp4_layer_computes_what_the_graphs_does(target, tmp_path):
    """The library has FP4 in bfloat16, which tips roundings. So each gets the same input."""
    (graph := graph_of("tied", target)).save_pretrained(tmp_path)
    (model := loaded("tied", tmp_path))(**UNSEEN)
    assert groups_in(tmp_path)[0]["format"] == f"{target}-pack-quantized"
    for own in (graph, qfx.load(tmp_path)):
        layers = [x for x in own.graph.nodes if is_compressed_layer(x)]
        assert len(layers) == 7
        for node in layers:
            theirs = model.get_submodule(name_of(node))
            assert sqnr(known_value(node.args[1]).float(), theirs.weight.float()) > 50
            x = torch.randn(5, theirs.in_features) / 8
            rounded = forward_quantize(
                theirs, x, "input", theirs.quantization_scheme.input_activations
            )
            assert torch.equal(rounded, node.args[0].target(x, node.args[0].args[1]))


def test_transformers_reads_the_experts_of_an_nvfp4_model(tmp_path):
    (graph := graph_of("mixtral", "nvfp4")).save_pretrained(tmp_path)
    theirs = loaded("mixtral", tmp_path).model.layers[0].mlp.experts.down_proj
    ours = graph.graph.find_nodes(op="call_function", target=EXPERTS)[1].args[1]
    assert sqnr(known_value(ours), theirs.flatten(0, 1).float()) > 45


def test_a_hybrid_keeps_its_recurrent_layers_as_its_modules_have_them(tmp_path):
    graph = qfx.quantize(tiny.decoder("qwen3_5_text"), DATA, target="gpu-w4", effort=0)
    graph.save_pretrained(tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert sqnr(graph(**UNSEEN).logits, model(**UNSEEN).logits) > 80


def test_a_process_without_qfx_generates_the_graphs_tokens_from_shards(tmp_path):
    (fast := qfx.lower(graph_of("tied", "cpu-w4"))).save_pretrained(tmp_path, max_shard_size="9KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    code = (
        "import sys, torch, transformers; sys.modules['qfx'] = None\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "print(model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6).tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert json.loads(output) == fast.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6).tolist()


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_smoothing_goes_into_the_norms_and_the_tensors_keep_their_names(name, tmp_path):
    graph_of(name, "gpu-w4").save_pretrained(tmp_path)
    written, own = (
        load_file(tmp_path / "model.safetensors"),
        dict(model_of(name).named_parameters()),
    )
    assert {key.rpartition(".")[0] for key in written} == {key.rpartition(".")[0] for key in own}
    key = "model.layers.0.input_layernorm.weight"
    assert not torch.allclose(written[key], own[key], atol=0.05)


@pytest.mark.parametrize(("target", "least"), [("gpu-w4", 15), ("gpu-fp8-dynamic", 22)])
def test_a_report_sees_through_folded_factors_and_scales_for_tokens(target, least, tmp_path):
    qfx.save(graph_of("llama", target), tmp_path / "a.qfx")
    found = layer_errors(model_of("llama"), qfx.load(tmp_path / "a.qfx"), Call((), DATA[0]))
    assert len(found) == 8 and min(x.sensitivity for x in found) > least
    assert min(x.sqnr for x in found) > least - 6


def test_mixed_precision_with_a_scale_for_each_token_in_bfloat16(tmp_path):
    tokenwise = dataclasses.replace(qfx.get_target("gpu"), activation=qfx.Spec(per_token=True))
    overrides = {"*.mlp": tokenwise, "*.o_proj": None, "lm_head": "gpu-w8"}
    graph = qfx.quantize(model_of("tied"), DATA, target="gpu-w4", effort=0, overrides=overrides)
    graph.save_pretrained(tmp_path)
    assert [x["weights"]["num_bits"] for x in groups_in(tmp_path)] == [4, 8]
    assert_alike("tied", graph, loaded("tied", tmp_path), by=12)
    graph.bfloat16().save_pretrained(tmp_path)
    assert loaded("tied", tmp_path).dtype == torch.bfloat16
    assert_alike("tied", graph, loaded("tied", tmp_path), by=6)


def test_layers_that_a_server_joins_have_one_global_scale(tmp_path):
    graph_of("llama", "nvfp4").save_pretrained(tmp_path)
    written = load_file(tmp_path / "model.safetensors")
    for kind in ("weight", "input"):
        names = (f"model.layers.0.self_attn.{x}_proj.{kind}_global_scale" for x in "qkv")
        assert len({float(written[name]) for name in names}) == 1


def test_scales_for_the_cache_cover_what_the_data_puts_in_it(tmp_path):
    (graph := graph_of("llama", "gpu-w4")).save_pretrained(tmp_path, kv_cache=DATA[:1])
    [cached] = next(x for x in graph(**DATA[0]).values() if isinstance(x, hf.Cache)).layers
    attention = (model := loaded("llama", tmp_path)).model.layers[0].self_attn
    for scale, x in ((attention.k_scale, cached.keys), (attention.v_scale, cached.values)):
        assert float(scale) == pytest.approx(2 * float(x.abs().max()) / 448, rel=1e-4)
    assert 25 < sqnr(graph(**UNSEEN).logits, model(**UNSEEN).logits) < 60


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "FP8_BLOCK_WEIGHTS", "NVFP4A16"])
def test_a_checkpoint_that_the_library_wrote_is_lowered_with_its_weights_packed(scheme, tmp_path):
    config = hf.LlamaConfig(**SIZES | {"hidden_size": 128})
    model, group = hf.LlamaForCausalLM(config).eval(), ["Linear"]
    if scheme == "FP8_BLOCK_WEIGHTS":
        weights = {"type": "float", "strategy": "block", "block_structure": [32, 64]}
        group = {"targets": ["Linear"], "weights": weights}
    apply_quantization_config(
        model, QuantizationConfig(config_groups={scheme: group}, ignore=["lm_head"])
    )
    for layer in (x for x in model.modules() if hasattr(x, "weight_scale")):
        rows, columns = layer.weight_scale.shape
        peaks = layer.weight.abs().unflatten(1, (columns, -1)).unflatten(0, (rows, -1)).amax((1, 3))
        if (whole := getattr(layer, "weight_global_scale", None)) is not None:
            whole.copy_(generate_gparam(-peaks.max(), peaks.max()))
        scale, _ = calculate_qparams(-peaks, peaks, layer.quantization_scheme.weights, whole)
        layer.weight_scale.data = scale
    expected = model(**UNSEEN).logits
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    graph = qfx.load(tmp_path)
    assert sqnr(expected, graph(**UNSEEN).logits) > (35 if scheme == "W8A8" else 80)
    assert qfx.inspect(graph).size < 0.45 * 4 * hf.LlamaForCausalLM(config).num_parameters()
    if scheme == "W4A16":
        assert sqnr(expected, qfx.lower(graph, strict=True)(**UNSEEN).logits) > 50


def test_a_sentence_transformer_saves_and_loads(tmp_path):
    from sentence_transformers import SentenceTransformer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    hf.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "float")
    model_of("bert").save_pretrained(tmp_path / "float")
    model, texts = SentenceTransformer(str(tmp_path / "float")), ["a b c", "d e f g h"]
    batch = model.tokenizer(texts, padding=True, return_tensors="pt")
    model[0].model = qfx.lower(qfx.quantize(model[0].model, [batch], target="cpu-w8"))
    model.save(str(tmp_path / "small"))
    again = SentenceTransformer(str(tmp_path / "small"))
    assert sqnr(*(x.encode(texts, convert_to_tensor=True) for x in (model, again))) > 70
    assert groups_in(tmp_path / "small")[0]["weights"]["num_bits"] == 8


def test_at_effort_2_a_decoder_is_rounded_on_its_own_text_too():
    state, errors = torch.get_rng_state(), []
    for effort in (1, 2):
        graph, unseen = graph_of("llama", "gpu-w4", effort), tokens(32, 40)
        errors.append(sqnr(model_of("llama")(**unseen).logits, graph(**unseen).logits))
    assert errors[1] > errors[0] + 0.2
    torch.set_rng_state(state)
    qfx.quantize(model_of("llama"), DATA, target="gpu-w4", effort=2)
    assert torch.get_rng_state().equal(state)


def doubling_a_result(steps):
    @dataclasses.dataclass(frozen=True)
    class Doubles(qfx.passes.Pass):
        def run(self, graph):
            graph.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)[
                -2
            ].update_kwarg("alpha", 2)
            return True

    return [*steps, Doubles()]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("bert", {"target": "cpu-vnni"}, "has a quantized input, and is no nn.Linear"),
        ("gpt2", {"target": "gpu-fp8"}, "it is no plain nn.Linear"),
        ("llama", {"target": "gpu-w8", "passes": doubling_a_result}, "gives other results"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_and_nothing_appears(name, options, cause, tmp_path):
    graph = qfx.quantize(model_of(name), DATA, effort=0, **options)
    with pytest.raises(qfx.Error, match=cause):
        graph.save_pretrained(tmp_path / "new")
    assert list(tmp_path.iterdir()) == []


def test_other_files_stay_old_shards_go_and_a_float_model_is_never_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (graph := graph_of("llama", "gpu-w4")).save_pretrained(tmp_path, max_shard_size="9KB")
    qfx.export(graph, tmp_path, format="compressed-tensors")
    names = {"notes.txt", "config.json", "generation_config.json", "model.safetensors"}
    assert {x.name for x in tmp_path.iterdir()} == names
    model_of("llama").save_pretrained(tmp_path)
    with pytest.raises(qfx.Error, match="holds a float model"):
        graph.save_pretrained(tmp_path)
    with pytest.raises(qfx.Error, match="is not in compressed-tensors"):
        qfx.load(tmp_path)
