"""The modules around a model's graphs as plain data, so that a file needs no float model.

As with `Facts`, a file only selects among classes, and no constructor is run on what it holds.
"""

import importlib
import re
from collections.abc import Mapping

import torch
from torch import nn
from transformers import GenerationConfig, PretrainedConfig

from qfx.bridges.transformers.facts import decoded, encoded
from qfx.ir import private
from qfx.ir.partial import hollow
from qfx.ir.types import Anything

_FILES = re.compile(
    r"transformers\.(models\.\w+\.modeling_\w+|activations|pytorch_utils)|torch\.nn\.modules\.\w+"
)
_OF_ANY_MODULE = vars(nn.Module()).keys()


def data_of(model: nn.Module) -> dict[str, object]:
    configs, modules = dict[int, tuple[int, object]](), []
    for path, module in model.named_modules(remove_duplicate=False):
        own = {name: x for name, x in vars(module).items() if name not in _OF_ANY_MODULE}
        shared = {
            k: x for k, x in own.items() if isinstance(x, PretrainedConfig | GenerationConfig)
        }
        places = {k: configs.setdefault(id(x), (len(configs), x))[0] for k, x in shared.items()}
        tensors = [
            {name: x if x is None else (tuple(x.shape), x.dtype) for name, x in members.items()}
            for members in private.members_of(module)[:2]
        ]
        plain = encoded({name: x for name, x in own.items() if name not in shared})
        modules.append(
            (path, type(module).__module__, type(module).__name__, plain, places, *tensors)
        )
    fused = [getattr(x, "_attn_implementation", None) == "sdpa" for _, x in configs.values()]
    return {
        "configs": [encoded(x) for _, x in configs.values()],
        "fused": fused,
        "modules": modules,
    }


def built(data: Mapping[str, Anything]) -> nn.Module:
    """With tensors that have no values yet."""
    configs, made = list(map(decoded, data["configs"])), dict[str, nn.Module]()
    for config, fused in zip(configs, data["fused"], strict=True):
        vars(config)["_attn_implementation_internal"] = "sdpa" if fused else "eager"
        vars(config)["_experts_implementation_internal"] = "eager"
    for path, file, name, plain, places, parameters, buffers in data["modules"]:
        cls = vars(importlib.import_module(file)).get(name) if _FILES.fullmatch(file) else None
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise ValueError(f"it has a {name!r:.80}, which transformers does not")
        nn.Module.__init__(module := object.__new__(cls))
        own = decoded(plain) | {key: configs[i] for key, i in places.items()}
        allowed = (
            k for k in own if k not in _OF_ANY_MODULE and not callable(getattr(cls, k, None))
        )
        vars(module).update({key: own[key] for key in allowed}, training=False)
        for key, x in parameters.items():
            module.register_parameter(key, x and nn.Parameter(_empty(*x), requires_grad=False))
        for key, x in buffers.items():
            module.register_buffer(key, x and _empty(*x))
        made[path], (parent, _, leaf) = module, path.rpartition(".")
        if path:
            made[parent].add_module(leaf, module)
    return made[""]


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return hollow(torch.empty(shape, dtype=dtype, device="meta"), torch.device("cpu"))
