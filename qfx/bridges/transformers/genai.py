"""Folders for the pipelines of OpenVINO GenAI and onnxruntime-genai."""

import copy
import functools
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
from torch import Tensor

from qfx.bridges.transformers.decoder import KEPT, PAST_MASK, WINDOW_MASK, Decoder
from qfx.converters import build
from qfx.converters.table import dry_run
from qfx.engines import get_engine
from qfx.engines.lowered import list_reasons
from qfx.engines.onnx import decoders, file
from qfx.engines.onnx.onnxruntime_builder import OnnxRuntimeBuilder
from qfx.engines.onnx.openvino import pipeline
from qfx.engines.plan import specialize
from qfx.engines.verify import Rounding, unexplained_sqnr
from qfx.errors import Error, require, warn
from qfx.formats.atomic import PathLike, check_folder, filling
from qfx.ir.edit import results_of, value_of
from qfx.ir.module import Module
from qfx.ir.types import Anything, Function

_MADE = {decoders.MASK: "new", PAST_MASK: "old", WINDOW_MASK: "old", KEPT: "place"}
_SAMPLING = "do_sample temperature top_k top_p repetition_penalty num_beams length_penalty"


def export(
    graph: Module, folder: PathLike, format: str, *, tokenizer: Anything = None, verify: bool = True
) -> None:
    """It edits the graph. Both pipelines get a model in float32."""
    check_folder(folder)
    interface, engine = _decoder_of(graph, format), get_engine(format.removesuffix("-genai"), {})
    graph = specialize(graph.cpu().float(), None, torch.device("cpu"))
    if reasons := dry_run(graph, engine.builder())[0]:
        raise Error(f"{format} cannot run {list_reasons(reasons)}. Use `qfx.lower`.")
    if slow := engine.slow_layers(graph):
        warn(f"{format} will compute in float {list_reasons(slow)}.")
    made = {name: kind for name, kind in _MADE.items() if name in graph.signature.arguments}
    adapt = functools.partial(decoders.for_pipelines, signature=graph.signature, made=made)
    config, generation = copy.deepcopy((interface.facts.config, interface.facts.generation_config))
    config.architectures = [interface.name]
    assert generation is not None
    ends = (getattr(x, "eos_token_id", None) for x in (generation, config, tokenizer))
    if (end := next((x for x in ends if x is not None), None)) is None:
        raise Error(
            f"{format} needs a token that ends a text. Set `generation_config.eos_token_id`."
        )
    generation.eos_token_id = end
    with filling(folder, lambda _: False) as draft:
        _keep_configs(Path(folder), draft, config, generation, tokenizer)
        if format == "openvino-genai":
            run = pipeline.write(graph, adapt, draft / "openvino_model.xml")
            _write_tokenizer(tokenizer, draft)
        else:
            run = _for_onnxruntime(graph, adapt, _settings(graph, interface, generation), draft)
        if verify:
            _check(graph, run, format)


def _decoder_of(graph: Module, format: str) -> Decoder:
    interface, inputs = graph.signature.interface, graph.signature.inputs
    if type(interface) is not Decoder:
        raise Error(
            f"{format} takes a decoder of transformers that keeps a cache. Quantize one, on "
            "batches of `input_ids`, or export this model to an .onnx file."
        )
    state, form = [inputs[i] for i, _ in graph.signature.state], interface.facts.form
    shapes = {(x.shape[1], *x.shape[3:]) for x in state if format == "onnxruntime-genai"}
    plain = not form or (set(form.growth) == {2} and len(state) % 2 == 0)
    if not plain or len(shapes) > 1 or interface.facts.planes:
        raise Error(
            f"{format} takes a cache of keys and values, of one shape, and this model has other "
            "state. Use `qfx.lower`, or `save_pretrained`."
        )
    if any(x.dtype != torch.int64 for x in inputs if x.name == decoders.IDS):
        raise Error(f"{format} gives tokens in int64. Quantize on batches that have those.")
    return interface


def _keep_configs(folder: Path, draft: Path, *parts: Anything) -> None:
    if any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        raise Error(
            f"{folder} holds a checkpoint, whose config would be lost. Name another folder."
        )
    for part in parts:
        if part is not None:
            part.save_pretrained(draft)


def _write_tokenizer(tokenizer: Anything, folder: Path) -> None:
    if tokenizer is None:
        return
    if not importlib.util.find_spec("openvino_tokenizers"):
        warn(
            "Without openvino-tokenizers, the pipeline takes only token ids. For text, run "
            "`convert_tokenizer FOLDER -o FOLDER --with-detokenizer` where OpenVINO GenAI is."
        )
        return
    convert = require("openvino_tokenizers", "A tokenizer", "openvino-genai").convert_tokenizer
    for name, model in zip(("", "de"), convert(tokenizer, with_detokenizer=True), strict=True):
        pipeline.save(model, folder / f"openvino_{name}tokenizer.xml")


def _for_onnxruntime(graph: Module, adapt: Function, settings: object, folder: Path) -> Function:
    builder = OnnxRuntimeBuilder("ONNX", True)
    builder.weights_apart = True
    model: onnx.ModelProto = build(graph, builder)
    file.write_apart(model.graph, builder.weights, folder / "model.onnx.data")
    adapt(model)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "genai_config.json").write_text(json.dumps(settings, indent=2), "utf-8")
    state = [graph.signature.inputs[i] for i, _ in graph.signature.state]

    def run(calls: Sequence[dict[str, Tensor]]) -> list[Tensor]:
        session = require("onnxruntime", "The check").InferenceSession(folder / "model.onnx")
        names, results = [x.name for x in session.get_inputs()], list[Tensor]()
        past = [torch.zeros(1, x.shape[1], 0, x.shape[3]).numpy() for x in state]
        for call in calls:
            given = {name: x.numpy() for name, x in call.items() if name in names}
            given |= dict(zip(names[-len(past) :], past, strict=True))
            logits, *others = session.run(None, given)
            results, past = [*results, torch.from_numpy(logits)], others[-len(past) :]
        return results

    return run


def _settings(graph: Module, interface: Decoder, generation: Anything) -> dict[str, object]:
    config: Anything = interface.facts.config.get_text_config()
    _, heads, _, width = graph.signature.inputs[graph.signature.state[0][0]].shape
    words = value_of(results_of(graph)[0]).shape[-1]
    own = {k: x for part in (config, generation) for k, x in vars(part).items() if x is not None}
    ends = torch.tensor(generation.eos_token_id).flatten().tolist()
    plain = {name: name for name in (decoders.IDS, decoders.MASK, decoders.POSITIONS)}
    decoder: dict[str, object] = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "head_size": width,
        "hidden_size": getattr(config, "hidden_size", heads * width),
        "num_attention_heads": getattr(config, "num_attention_heads", heads),
        "num_key_value_heads": heads,
        "num_hidden_layers": len(graph.signature.state) // 2,
        "inputs": {name: x for name, x in plain.items() if x in graph.signature.arguments}
        | {f"past_{x}_names": decoders.PAST + x for x in ("key", "value")},
        "outputs": {"logits": "logits"}
        | {f"present_{x}_names": decoders.PRESENT + x for x in ("key", "value")},
    }
    longest = interface.longest(decoders.IDS) or 2048
    model = {"type": "decoder", "vocab_size": words, "context_length": longest, "decoder": decoder}
    model |= {"eos_token_id": ends, "pad_token_id": own.get("pad_token_id", ends[0])}
    model |= {name: own[name] for name in ["bos_token_id"] if name in own}
    search = {k: x for k, x in vars(generation).items() if k in _SAMPLING.split() and x is not None}
    search |= {"max_length": longest, "past_present_share_buffer": False}
    return {"model": model, "search": search}


@torch.no_grad()
def _check(graph: Module, run: Function, format: str) -> None:
    """The file gets a prompt, and then more tokens on its cache. The graph gets all at once."""
    ids = torch.randint(3, 16, (1, 24), generator=torch.Generator().manual_seed(0))
    whole = {decoders.IDS: ids, decoders.MASK: torch.ones_like(ids)}
    whole |= {decoders.POSITIONS: torch.arange(24)[None]}
    calls = [
        {name: x[:, start * (name != decoders.MASK) : end].clone() for name, x in whole.items()}
        for start, end in ((0, 16), (16, 17), (17, 24))
    ]
    given: dict[str, object] = {
        name: x for name, x in whole.items() if name in graph.signature.arguments
    }
    inputs, logits = graph.signature.flatten((), given), torch.cat(run(calls), 1)
    only = graph.sharing_weights()
    only.graph.output_node().args = (results_of(only)[:1],)
    sqnr = unexplained_sqnr(only, inputs, [logits], Rounding(harmless=60))
    if sqnr is not None:
        raise Error(
            f"The folder is not written, as its model for {format} is {sqnr:.1f} dB from the "
            "graph. Use the other format, or `qfx.lower`."
        )
