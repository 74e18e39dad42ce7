"""What a graph remembers of its model, and how a `.qfx` file holds that as plain data.

A file only selects among the classes of transformers. No constructor is run on what it holds,
since some download code or import other libraries.
"""

import contextlib
import copy
import dataclasses
import importlib
import re
import sys
from collections.abc import Mapping

import torch
import transformers
from torch import nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from qfx.bridges.transformers import losses
from qfx.bridges.transformers.caches import Form
from qfx.bridges.transformers.defaults import RULES, USUAL, own_model
from qfx.errors import Error
from qfx.ir.types import Anything

_PLAIN = (type(None), bool, int, float, str, torch.dtype)
SETTINGS = ("config", "generation_config")
_CLASS = "qfx.class"
_MODULES = re.compile(r"transformers\.models\.\w+\.(modeling|configuration)_\w+")
# The settings that name code to fetch or to run.
_CODE = ("auto_map", "custom_pipelines", "custom_generate", "trust_remote_code", "_implementation")


@dataclasses.dataclass
class Facts:
    """A model without its weights.

    Attributes:
        output: The class of its result, if that is a `ModelOutput`.
        limits: The most tokens that it takes, by the name of the argument.
        layers: The plain attributes of its outer submodules, which some `generate`s read.
        defaults: The rule by which it makes up each argument that a call may leave out.
        loss: The rule by which it scores `labels`.
        form: Of its cache, unless that is keys and values for every token.
        planes: How many positions each token has, if more than one.
    """

    cls: type[PreTrainedModel]
    config: PretrainedConfig
    generation_config: GenerationConfig | None
    output: type[ModelOutput] | None
    limits: dict[str, int]
    layers: dict[str, dict[str, object]]
    defaults: dict[str, str]
    loss: str | None = None
    form: Form | None = None
    planes: int = 0

    @staticmethod
    def of(model: PreTrainedModel, output: type, defaults: dict[str, str]) -> "Facts":
        model = own_model(model)
        configs = copy.deepcopy((model.config, getattr(model, "generation_config", None)))
        layers = _layers(model) if model.config.is_encoder_decoder else {}
        known = output if issubclass(output, ModelOutput) else None
        return Facts(type(model), *configs, known, _limits(model), layers, defaults)

    def settings(self) -> dict[str, object]:
        """What a user may change."""
        return {name: encoded(getattr(self, name)) for name in SETTINGS}

    def to_data(self) -> dict[str, object]:
        return {
            "cls": _path(self.cls),
            **self.settings(),
            "defaults": self.defaults,
            "output": self.output and _own(self.output).__name__,
            "limits": self.limits,
            "layers": self.layers,
            "loss": self.loss,
            "form": self.form and vars(self.form),
            "planes": self.planes,
        }

    @staticmethod
    def from_data(data: Mapping[str, Anything]) -> "Facts":
        cls = _class(data["cls"], PreTrainedModel)
        places = [sys.modules[base.__module__] for base in cls.__mro__]
        found = (vars(place).get(data["output"]) for place in places)
        output = next(
            (x for x in found if isinstance(x, type) and issubclass(x, ModelOutput)), None
        )
        configs = decoded(data["config"]), decoded(data["generation_config"])
        usual = {prefix + name: x for name, x in USUAL.items() for prefix in ("", "decoder_")}
        defaults = dict(data.get("defaults", usual))
        loss, form = data.get("loss"), data.get("form") and Form(**data["form"])
        if not RULES.keys() >= {*defaults.values()} or loss not in (None, *losses.RULES):
            raise ValueError("they have an unknown rule")
        own = dict(data["limits"]), dict(data["layers"]), defaults
        return Facts(cls, *configs, output, *own, loss, form, int(data.get("planes", 0)))


def _limits(model: PreTrainedModel) -> dict[str, int]:
    config = model.config
    limit = getattr(config, "max_position_embeddings", None)
    if config.is_encoder_decoder:
        target = getattr(config, "max_target_positions", limit)
        limits = {"input_ids": limit, "decoder_input_ids": target}
    elif model.can_generate():
        rope = getattr(config, "rope_parameters", None) or {}
        stretched = rope.get("original_max_position_embeddings", limit or 0) * rope.get("factor", 1)
        limits = {"input_ids": limit and max(limit, int(stretched))}
    else:  # Only a table of positions limits an encoder. It may start after its padding index.
        tables = [
            x for x in model.modules() if isinstance(x, nn.Embedding) and len(x.weight) == limit
        ]
        last: Anything = tables[-1] if tables else None
        limits = {"input_ids": last and last.num_embeddings - (last.padding_idx or -1) - 1}
    return {name: n for name, n in limits.items() if isinstance(n, int) and n > 0}


def _layers(model: nn.Module) -> dict[str, dict[str, object]]:
    return {
        path: {k: v for k, v in vars(part).items() if k[0] != "_" and isinstance(v, int | tuple)}
        for path, part in model.named_modules()
        if path and not any(map(str.isdigit, path.split(".")))
    }


def _own(cls: type) -> type:
    """The class, or the nearest of its bases that transformers has."""
    return next(x for x in cls.__mro__ if x.__module__.startswith("transformers."))


def _path(cls: type) -> str:
    """A part such as `WhisperEncoder` is not exported, so it is named with its module."""
    name = (cls := _own(cls)).__name__
    return name if getattr(transformers, name, None) is cls else f"{cls.__module__}.{name}"


def _class(path: str, *bases: type) -> Anything:
    module, _, name = path.rpartition(".")
    found = None
    if _MODULES.fullmatch(module):
        with contextlib.suppress(ImportError):
            found = vars(importlib.import_module(module)).get(name)
    elif path.endswith("Config") == (PreTrainedModel not in bases) and path[:1].isupper():
        found = getattr(transformers, path, None)
    if not (isinstance(found, type) and issubclass(found, bases)):
        raise Error(
            f"The file is of a {path!r:.80}, which transformers {transformers.__version__} does "
            "not have. Upgrade transformers, or copy the file again."
        )
    return found


def _is_setting(name: str) -> bool:
    return not name.startswith("__") and not any(word in name for word in _CODE)


def encoded(item: object) -> object:
    if isinstance(item, PretrainedConfig | GenerationConfig):
        fields = {name: value for name, value in vars(item).items() if _is_setting(name)}
        return {_CLASS: _path(type(item)), **{k: encoded(v) for k, v in fields.items()}}
    if isinstance(item, dict):
        return {key: encoded(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(map(encoded, item))
    return item if type(item) in _PLAIN else None


def decoded(item: Anything) -> Anything:
    if isinstance(item, list | tuple):
        return type(item)(map(decoded, item))
    if not isinstance(item, dict):
        return item
    fields = {key: decoded(value) for key, value in item.items()}
    if _CLASS not in fields:
        return fields
    cls = _class(fields.pop(_CLASS), PretrainedConfig, GenerationConfig)
    config = object.__new__(cls)
    base = GenerationConfig if issubclass(cls, GenerationConfig) else PretrainedConfig
    own = {k: v for k, v in fields.items() if _is_setting(k) and not callable(getattr(cls, k, 0))}
    private = {k: v for k, v in vars(base()).items() if k[0] == "_" or base is GenerationConfig}
    vars(config).update(private | own)
    return config
