"""A checkpoint as a float model, with its quantized layers beside it."""

import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import match_targets
from torch import Tensor, nn

from qfx.bridges.checkpoints import schemes
from qfx.bridges.checkpoints.layers import Layer
from qfx.bridges.checkpoints.names import Piece, pieces_of
from qfx.errors import Error, summary, warn
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.types import Anything

WEIGHTS = "model.safetensors"
_OF_ATTENTION = ("k_scale", "v_scale", "q_scale", "k_zero_point", "v_zero_point", "q_zero_point")


def read(folder: Path) -> tuple[Anything, dict[str, Layer]]:
    """The model has the reals of the quantized weights. No code from the folder is run."""
    try:
        return _read(folder)
    except Error:
        raise
    except Exception as error:  # Whatever a damaged checkpoint trips over, it is at fault.
        raise Error(
            f"{folder} is no whole compressed-tensors checkpoint ({summary(error)}). "
            "Check the path, or copy it again."
        ) from error


def _read(folder: Path) -> tuple[Anything, dict[str, Layer]]:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    given = vars(config).pop("quantization_config", None) or {}
    if given.get("quant_method") != "compressed-tensors":
        raise Error(f"{folder} is not in compressed-tensors. Give a float model to `qfx.quantize`.")
    if given.get("transform_config"):
        raise schemes.unreadable("it rotates activations as it runs")
    cls, tensors = getattr(transformers, config.architectures[0]), _tensors_in(folder)
    with torch.device("meta"):
        empty = cls(config)
    pieces = pieces_of(empty, [x for x in empty.state_dict() if x.endswith((".weight", "_proj"))])
    quantization = QuantizationConfig.model_validate(given)
    dtype, layers = config.dtype or torch.float32, dict[str, Layer]()
    for key, own in pieces.items():
        if all("weight_scale" in tensors[piece.path] for piece in own):
            parts = [_layer(quantization, empty, key, x.path, tensors[x.path]) for x in own]
            for piece, part in zip(own, parts, strict=True):
                kept = {k: x for k, x in tensors[piece.path].items() if k == "bias"}
                tensors[piece.path] = kept | {"weight": part.reals().to(dtype)}
            layers[key] = _joined(parts, own)
    if left := next((path for path, own in tensors.items() if "weight_scale" in own), None):
        raise schemes.unreadable(f"{left} is no linear layer, table or expert of {cls.__name__}")
    state = {
        f"{path}.{leaf}".lstrip("."): x
        for path, own in tensors.items()
        for leaf, x in own.items()
        if leaf not in _OF_ATTENTION
    }
    options = {"config": config, "state_dict": state, "dtype": dtype, "output_loading_info": True}
    model, found = cls.from_pretrained(None, **options)
    if found["missing_keys"]:
        raise ValueError(f"it lacks {min(found['missing_keys'])}")
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if quantization.kv_cache_scheme:
        warn("The checkpoint has scales for a quantized cache. The graph keeps its own in float.")
    if any(x.input for key, x in layers.items() if not key.endswith(".weight")):
        warn("The checkpoint quantizes its experts' inputs. The graph keeps those in float.")
    return model, layers


def _tensors_in(folder: Path) -> dict[str, dict[str, Tensor]]:
    """By their modules."""
    index, found = folder / f"{WEIGHTS}.index.json", collections.defaultdict[str, dict](dict)
    files = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else [WEIGHTS]
    for file in sorted(set(files)):
        for name, x in safetensors.torch.load_file(folder / Path(file).name).items():
            path, _, leaf = name.rpartition(".")
            found[path][leaf] = x
    return found


def _layer(
    config: Anything, model: nn.Module, key: str, path: str, tensors: Mapping[str, Tensor]
) -> Layer:
    own = key.rpartition(".")[0]
    module = model.get_submodule(own) if key.endswith(".weight") else nn.Linear(1, 1, device="meta")
    targets = {x: scheme for scheme in config.config_groups.values() for x in scheme.targets}
    for name in (path, own):
        if found := match_targets(name, module, targets):
            return schemes.layer_from(path, tensors, targets[found[0]])
    raise ValueError(f"its config has no scheme for {path}")


def _joined(parts: Sequence[Layer], pieces: Sequence[Piece]) -> Layer:
    """Experts, in the order of the model's rows."""
    weights = [x.weight for x in parts if isinstance(x.weight, Compressed)]
    order, first = torch.cat([x.rows for x in pieces]).argsort(), weights[0]
    if len({(x.grid.dtype, x.grid.block) for x in weights}) > 1:
        raise schemes.unreadable(f"the experts beside {pieces[0].path} are in several formats")
    data, scale, zero_point = (
        torch.cat(column)[order]
        for column in zip(
            *((x.data, x.grid.scale, x.grid.zero_point) for x in weights), strict=True
        )
    )
    shared = first.grid.global_scale if len({x.grid.global_scale for x in weights}) == 1 else None
    grid = dataclasses.replace(first.grid, scale=scale, zero_point=zero_point, global_scale=shared)
    return Layer(Compressed(data, (len(order), first.shape[1]), grid), parts[0].input)
