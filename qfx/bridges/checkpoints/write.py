"""`save_pretrained`."""

import collections
import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import compressed_tensors
import torch
from compressed_tensors.quantization import QuantizationConfig
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from qfx.bridges.checkpoints import checks, schemes
from qfx.bridges.checkpoints.layers import Layer, layers_in, unfit
from qfx.bridges.checkpoints.names import Piece, pieces_of
from qfx.bridges.transformers.facts import Facts
from qfx.data.batches import Batches, Data
from qfx.engines import reference
from qfx.errors import Error, progress, warn
from qfx.formats.atomic import PathLike, filling
from qfx.ir.analysis.origin import name_of
from qfx.ir.edit import results_of, value_of
from qfx.ir.module import Module
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.formats import FLOAT4, format_of
from qfx.ir.state import State
from qfx.ir.types import Anything

_SHARDS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save_pretrained(
    graph: Module,
    facts: Facts,
    dtype: torch.dtype,
    /,
    save_directory: PathLike,
    *,
    tokenizer: Anything = None,
    kv_cache: Data | None = None,
    max_shard_size: int | str = "5GB",
    verify: bool = True,
    safe_serialization: bool = True,  # sentence-transformers passes it. The format has no other.
) -> None:
    checks.check_folder(Path(save_directory))
    graph.check_file()
    with torch.device("meta"):
        model = facts.cls(config := copy.deepcopy(facts.config))
    layers = layers_in(graph, model)
    if any(
        isinstance(x.weight, Compressed) and x.weight.grid.dtype == FLOAT4 for x in layers.values()
    ):
        dtype = torch.bfloat16  # The library unpacks FP4 to no other.
    config.dtype, config.architectures = dtype, [facts.cls.__name__]
    untied = _untie(model, layers)
    held = _held(model, {key: layers[key] for key in untied if key in layers})
    floats = _floats(graph, model, layers, [key for key in untied if key not in held])
    floats = {key: x.to(dtype) if x.is_floating_point() else x for key, x in floats.items()}
    tensors, groups = _compressed(layers, held)
    tensors |= {} if kv_cache is None else _cache_scales(graph, facts, kv_cache)
    tensors |= revert_weight_conversion(model, floats)
    linear = (f"{path}.weight" for path, x in model.named_modules() if isinstance(x, nn.Linear))
    ignored = [key.removesuffix(".weight") for key in linear if key not in held]
    config.quantization_config = _config(groups, ignored, kv_cache is not None)
    if not model.can_generate() and len(groups) == 1 and not groups[0].input_activations:
        # sentence-transformers calls `forward` itself, and so skips the hook that would unpack.
        config.quantization_config["dequantize"] = True
    checks.warn_of_loaders(graph, groups)
    with filling(save_directory, _SHARDS.fullmatch) as draft:
        config.save_pretrained(draft)
        for part in (facts.generation_config if model.can_generate() else None, tokenizer):
            if part is not None:
                part.save_pretrained(draft)
        try:
            save_torch_state_dict(tensors, draft, max_shard_size=max_shard_size)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        del tensors, floats
        if verify:
            checks.check_results(graph, draft)


def _untie(model: Anything, layers: dict[str, Layer]) -> list[str]:
    """The model's keys to write. A tied table is written once, if the graph has it once."""
    tied = collections.defaultdict[int, list[str]](list)
    for key, x in model.state_dict(keep_vars=True).items():
        tied[id(x)].append(key)
    for group in tied.values():
        found = [layers[key] for key in group if key in layers]
        layers.update({key: found[0] for key in group if found and key not in layers})
        if len(found) > 1 and any(x.input or not x.reals().equal(found[0].reals()) for x in found):
            model.config.tie_word_embeddings = False
    apart = getattr(model.config, "tie_word_embeddings", None) is False
    for first, *others in () if apart else tied.values():
        if others and first in layers:  # No loader ties a packed table.
            layers[first] = Layer(layers[first].reals())
    return [key for group in tied.values() for key in (group if apart else group[:1])]


def _held(model: nn.Module, layers: Mapping[str, Layer]) -> dict[str, list[Piece]]:
    """The weights that stay quantized. Most of vLLM's models take a table only in float."""
    tables = {f"{path}.weight" for path, x in model.named_modules() if isinstance(x, nn.Embedding)}
    wanted = [k for k, x in layers.items() if isinstance(x.weight, Compressed) and k not in tables]
    held = pieces_of(model, wanted)
    lost = [key for key in wanted if key not in held]
    if first := next((key for key in lost if layers[key].input), None):
        remedy = "Quantize only weights, as 'gpu-w8' does, or keep that layer in float"
        raise unfit(f"the input of {first} is quantized, and it is no plain nn.Linear", remedy)
    if not held:
        raise unfit("it has no quantized nn.Linear and no experts", "Use `qfx.save`")
    if lost:
        warn(
            f"The checkpoint has {len(lost)} weights such as {lost[0]} in float, with the graph's "
            "rounding, since the format packs only plain nn.Linear layers and experts."
        )
    progress.info("Writing %d quantized weights. Embedding tables are in float", len(held))
    return held


def _floats(
    graph: Module, model: nn.Module, layers: Mapping[str, Layer], keys: Sequence[str]
) -> dict[str, Tensor]:
    if (small := State(graph).parameters) is None:
        raise unfit("an older qfx made it, and dropped the model's names", "Quantize it again")
    found, shapes = dict(small), {key: x.shape for key, x in model.state_dict().items()}
    for key, layer in layers.items():
        if layer.bias is not None:
            found[bias := key.removesuffix("weight") + "bias"] = layer.bias.clone()
            if bias not in shapes:
                raise unfit(f"it has a {bias}, which the model lacks")
        if key in keys:
            x, module = layer.reals(), model.get_submodule(key.rpartition(".")[0])
            x = x.unflatten(0, (shapes[key][0], -1)) if x.ndim < len(shapes[key]) else x
            turned = getattr(module, "is_transposed", hasattr(module, "nf"))
            found[key] = _dense(x.mT if turned else x)
    if missing := next((key for key in keys if key not in found), None):
        remedy = "Quantize on batches that reach it, and merge any adapter first"
        raise unfit(f"it does not read {missing} as the model has it", remedy)
    return {key: found[key] for key in keys}


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _compressed(
    layers: Mapping[str, Layer], held: Mapping[str, list[Piece]]
) -> tuple[dict[str, Tensor], list[Anything]]:
    """The tensors, and the schemes with their targets. Experts have schemes of their own."""
    tensors, groups = dict[str, Tensor](), dict[tuple[bool, str], Anything]()
    for key, pieces in held.items():
        weight, given, experts = layers[key].weight, layers[key].input, not key.endswith(".weight")
        assert isinstance(weight, Compressed)
        scheme = schemes.scheme_of(key, weight.grid, given)
        kind = experts, repr(scheme)
        scheme = groups[kind] = groups.get(kind) or scheme
        for path, rows in pieces:
            own = schemes.tensors_of(weight, rows, given, scheme)
            tensors |= {f"{path}.{leaf}": _dense(x) for leaf, x in own.items()}
        names = [x.path for x in pieces] + [key.removesuffix(".weight")] * (not experts)
        if experts:
            names = ["re:" + re.sub(r"\d+(?=\\\.\w+$)", r"\\d+", re.escape(x)) + "$" for x in names]
        scheme.targets = list(dict.fromkeys([*scheme.targets, *names]))
    return tensors, list(groups.values())


def _config(groups: Sequence[Anything], ignored: list[str], has_cache: bool) -> dict[str, object]:
    formats = {scheme.format for scheme in groups}
    config = QuantizationConfig(
        config_groups={f"group_{i}": scheme for i, scheme in enumerate(groups)},
        kv_cache_scheme=schemes.arguments_for(schemes.FP8, "tensor") if has_cache else None,
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=ignored,
    )
    return config.model_dump(mode="json") | {"version": compressed_tensors.__version__}


@torch.no_grad()
def _cache_scales(graph: Module, facts: Facts, data: Data) -> dict[str, Tensor]:
    """Each leaves room for twice what was seen, which costs FP8 no precision."""
    count, form = len(graph.signature.state), facts.form
    nodes = results_of(graph)[-count:] if count else []
    paths = list(map(name_of, nodes))
    plain = all(value_of(x).ndim == 4 for x in nodes) and not (form and None in form.growth)
    if not (count and plain) or paths[::2] != paths[1::2]:
        raise Error("`kv_cache` is for a decoder that caches keys and values. Leave it out.")
    peaks, batches = torch.full([count], 2.0**-14), Batches(data, graph)
    for index, call in enumerate(batches):
        batches.check(index, call, graph.signature)
        results = reference.run(graph, graph.signature.flatten(call.args, dict(call.kwargs)))
        peaks = peaks.maximum(torch.tensor([float(x.abs().max()) for x in results[-count:]]))
    names = (f"{path}.{'kv'[i % 2]}_scale" for i, path in enumerate(paths))
    scales = (2 * peak[None] / format_of(schemes.FP8).max for peak in peaks)
    return dict(zip(names, scales, strict=True))
