"""From a model's name on the command line to the model and its preprocessing."""

import dataclasses
import difflib
import importlib
import importlib.util
import math
import operator
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

import safetensors.torch
import torch
from torch import nn

from qfx import api
from qfx.capturing.program import as_model
from qfx.cli.images import Preprocess
from qfx.cli.onnx_file import OnnxFileModule
from qfx.errors import Error, require, summary
from qfx.formats.atomic import check_exists
from qfx.formats.onnx_import import OnnxInput, OnnxModel, import_onnx
from qfx.formats.pt2 import read_pt2
from qfx.ir.calls.signature import Input
from qfx.ir.module import Module
from qfx.ir.state import State
from qfx.ir.types import Anything

_READERS: dict[str, Callable[[Path], nn.Module]]
_READERS = {
    ".qfx": api.load,
    ".pt2": lambda x: as_model(read_pt2(x)),
    ".onnx": import_onnx,
}


@dataclasses.dataclass(frozen=True)
class Source:
    """A model, with its own preprocessing or the name of its tokenizer, if it states one."""

    model: nn.Module
    preprocess: Preprocess | None = None
    tokenizer: str | None = None


def load_model(name: str, weights: str | None = None, dtype: str | None = None) -> Source:
    path = Path(name)
    hosted = (
        re.fullmatch(r"(?!timm/)\w[\w.-]*/[\w.-]+", name) and path.suffix.lower() not in _READERS
    )
    if (config := path / "config.json").is_file() and b"compressed-tensors" in config.read_bytes():
        return Source(api.load(path), tokenizer=name)
    if config.is_file() or name.startswith("hf:") or (hosted and not path.exists()):
        return _from_transformers(name.removeprefix("hf:"), weights, dtype or "float32")
    if read := _READERS.get(path.suffix.lower()):
        check_exists(path)
        if weights:
            raise Error(f"{path} holds its own weights. Leave --weights out.")
        model = read(path)
        stated = State(model).notes.get("preprocess") if isinstance(model, Module) else None
        return Source(model, Preprocess(**stated) if isinstance(stated, dict) else None)
    if path.is_file():
        raise Error(
            f"{path} is not a .pt2, .onnx or .qfx file. For a checkpoint, name the architecture "
            f"and pass --weights {path}."
        )
    library, _, rest = name.replace("timm/", "timm:").rpartition(":")
    if library in ("", "timm", "torchvision"):
        source = _from_zoo(library, rest, pretrained=weights is None)
    else:
        source = _from_code(library, rest)
    if weights not in (None, "random"):
        _load_weights(source.model, Path(weights))
    return source


def _from_transformers(name: str, weights: str | None, dtype: str) -> Source:
    require("transformers", f"The model {name!r}")
    from qfx.bridges.transformers import hub

    model = hub.load_model(name, getattr(torch, dtype), pretrained=weights is None)
    if weights not in (None, "random"):
        _load_weights(model, Path(str(weights)))
    return Source(model, tokenizer=name)


def _from_zoo(library: str, name: str, pretrained: bool) -> Source:
    known: list[str] = []
    for zoo in [library] if library else ["timm", "torchvision"]:
        if not library and importlib.util.find_spec(zoo) is None:
            continue
        module = require(zoo, f"The model {name!r}")
        names = module.list_models() if zoo == "timm" else module.models.list_models()
        known += names
        if name.partition(".")[0] in names:
            try:
                if zoo == "timm":
                    return _with_timm_config(module.create_model(name, pretrained=pretrained))
                return _torchvision(module, name, pretrained)
            except Exception as error:  # Downloads fail in many ways.
                raise Error(
                    f"{zoo} could not load {name!r}: {summary(error)} Check the name and the "
                    "network, or pass --weights FILE."
                ) from error
    if not known:
        raise Error(f"The model {name!r} needs timm or torchvision: `pip install 'qfx[vision]'`.")
    near = difflib.get_close_matches(name, set(known))
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    raise Error(f"There is no model {name!r}. {hint}See `qfx quantize --help` for the other forms.")


def _with_timm_config(model: nn.Module) -> Source:
    """A timm model states its preprocessing, however it was made."""
    if not (stated := getattr(model, "pretrained_cfg", None)):
        return Source(model)
    size = tuple(stated["input_size"])
    resize = math.floor(min(size[1:]) / (stated.get("crop_pct") or 0.875))
    squash = stated.get("crop_mode") == "squash"
    how = (stated["interpolation"], squash, tuple(stated["mean"]), tuple(stated["std"]))
    return Source(model, Preprocess(size, resize, *how))


def _torchvision(torchvision: ModuleType, name: str, pretrained: bool) -> Source:
    name, _, version = name.partition(".")
    weights = torchvision.models.get_model_weights(name)[version or "DEFAULT"]
    model = torchvision.models.get_model(name, weights=weights if pretrained else None)
    stated = weights.transforms()
    if not hasattr(stated, "mean"):
        return Source(model)
    side = getattr(stated, "crop_size", stated.resize_size)[0]
    how = (stated.interpolation.value, False, tuple(stated.mean), tuple(stated.std))
    return Source(model, Preprocess((3, side, side), stated.resize_size[0], *how))


def _from_code(place: str, attribute: str) -> Source:
    folder, name = os.path.split(place.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        found = operator.attrgetter(attribute)(importlib.import_module(name))
        model = found if isinstance(found, nn.Module) else found()
    except Exception as error:  # The user's own code.
        raise Error(
            f"Cannot get a model from {place}:{attribute}: {summary(error)}. Name a module that "
            "can be imported from here, and a function in it that takes no arguments."
        ) from error
    if not isinstance(model, nn.Module):
        raise Error(f"{place}:{attribute} gave a {type(model).__name__}. Return an nn.Module.")
    return _with_timm_config(model)


def _load_weights(model: nn.Module, path: Path) -> None:
    try:
        if path.suffix == ".safetensors":
            state: Anything = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        model.load_state_dict(state.get("state_dict", state))
    except Exception as error:  # Each format fails in its own way.
        reason = " ".join(str(error).split())[:300]
        raise Error(f"Cannot load {path}: {reason}. Pass this model's state dict.") from error


def preprocessing(source: Source, options: Namespace) -> tuple[Preprocess, bool]:
    """How to prepare images for a model, and whether that is known and not assumed."""
    own = source.preprocess or Preprocess()
    size = own.size
    if source.preprocess is None and (declared := declared_shape(source.model)):
        size = tuple(new or old for new, old in zip(declared[1:], size, strict=False))
    if options.image_size:
        size = (size[0], options.image_size, options.image_size)
    if len(size) != 3 or size[0] not in (1, 3):
        raise Error(f"The model takes samples of shape {size}, not images. Pass .npy or .npz data.")
    mean, std = (tuple(getattr(options, name, None) or ()) for name in ("mean", "std"))
    for name, given in (("mean", mean), ("std", std)):
        if given and (len(given) not in (1, size[0]) or (name == "std" and min(given) <= 0)):
            raise Error(f"--{name} takes 1 or {size[0]} numbers, and --std only positive ones.")
    resize = own.resize * min(size[1:]) // min(own.size[1:])
    own = Preprocess(size, resize, own.interpolation, own.squash, mean or own.mean, std or own.std)
    return own, bool(source.preprocess or mean)


def declared_inputs(model: nn.Module) -> Sequence[Input | OnnxInput]:
    """The inputs of a model that came from a file."""
    if isinstance(model, Module):
        return model.signature.inputs
    return list(model.inputs.values()) if isinstance(model, OnnxModel | OnnxFileModule) else []


def declared_shape(model: nn.Module) -> tuple[int | None, ...] | None:
    """The first one's shape, with None for a dynamic batch size."""
    if (x := next(iter(declared_inputs(model)), None)) is None:
        return None
    return (None, *x.shape[1:]) if isinstance(x, Input) and 0 in x.dynamic else x.shape
