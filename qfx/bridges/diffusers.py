"""A denoiser of diffusers, whose graph stands in its pipeline with any scheduler."""

import contextlib
import dataclasses
import json
import types
from collections.abc import Mapping

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.utils import BaseOutput
from torch import Tensor, nn

from qfx.bridges import DIFFUSERS
from qfx.capturing import model as capturing
from qfx.capturing.dynamic_axes import Axes
from qfx.capturing.eval_mode import evaluating
from qfx.capturing.flat import Flat
from qfx.data.calls import Call
from qfx.errors import Error, summary
from qfx.ir.calls.cache import Cache
from qfx.ir.calls.interface import Interface
from qfx.ir.calls.signature import Signature
from qfx.ir.module import Module, device_of
from qfx.ir.private import uncompiled
from qfx.ir.state import State
from qfx.ir.types import Anything

_TIME = "timestep"


@dataclasses.dataclass
class Output(BaseOutput):
    sample: Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Denoiser(Interface):
    """Schedulers give the time as a number, an integer or a float, for one sample or for all.

    Attributes:
        widths: The inputs of each outer linear layer, by its path. Pipelines read some.
    """

    name: str
    plain: tuple[str, ...]
    config: Mapping[str, object]
    widths: Mapping[str, int]

    def arguments(self, given: dict[str, Anything], signature: Signature) -> dict[str, object]:
        own = {k: x for k, x in given.items() if k in signature.arguments or not _says_nothing(x)}
        dtype = next(x.dtype for x in signature.inputs if x.name == _TIME)
        return _with_time(own, dtype) | {"return_dict": False}

    def result(self, own: Anything, cache: Cache | None, given: Mapping[str, Anything]) -> object:
        return Output(own[0]) if given.get("return_dict", True) else own

    def attribute(self, module: Anything, name: str) -> Anything:
        graph = module if isinstance(module, Module) else module.graph
        match name:
            case "config":
                return FrozenDict(self.config)
            case "device":
                return device_of(graph)
            case "dtype":
                return graph.signature.inputs[0].dtype
            case "cache_context":
                return lambda *_, **__: contextlib.nullcontext()
        inner = {
            path.split(".")[1]: n for path, n in self.widths.items() if path.startswith(f"{name}.")
        }
        if not inner:
            raise AttributeError(f"qfx's {self.name} has no attribute {name!r}")
        layers = {key: types.SimpleNamespace(in_features=n) for key, n in inner.items()}
        return types.SimpleNamespace(**layers)

    def assign(self, name: str, value: object) -> bool:
        return False

    def noted(self, notes: Mapping[str, Anything]) -> Mapping[str, object]:
        return notes

    def __deepcopy__(self, memo: object) -> "Denoiser":
        return self


def _says_nothing(item: object) -> bool:
    return item is None or (isinstance(item, dict) and not item)


def _with_time(given: dict[str, Anything], dtype: torch.dtype) -> dict[str, Anything]:
    sample = next(x for name, x in given.items() if isinstance(x, Tensor) and x.ndim > 2)
    if given.get(_TIME) is None:
        raise Error("Pass the timestep.")
    time = torch.as_tensor(given[_TIME], device=sample.device)
    if time.is_floating_point() and not dtype.is_floating_point and time.frac().any():
        raise Error("This model takes only whole timesteps. Use another scheduler.")
    return given | {_TIME: (time.expand(len(sample)) if time.ndim < 2 else time).to(dtype)}


def capture(model: Anything, call: Call, axes: Axes) -> Module:
    flat = Flat(model := uncompiled(model), call)
    given: dict[str, Anything] = flat.build(flat.example())
    if given.get(_TIME) is None:
        return capturing.capture(model, call, axes)
    given = {k: x for k, x in given.items() if not _says_nothing(x)} | {"return_dict": False}
    own = Call((), _with_time(given, _type_of_time(model, given)))
    names = Flat(model, own).names
    free = {(names.index(flat.names[i]), axis): dim for (i, axis), dim in axes.items()}
    graph = capturing.capture(model, own, free)
    if isinstance(model, Module):
        note = State(model).notes[DIFFUSERS]
    else:
        linear = ((k, x) for k, x in model.named_modules() if isinstance(x, nn.Linear))
        widths = {path: x.in_features for path, x in linear if path.count(".") == 1}
        config = json.loads(json.dumps(dict(model.config), default=str))
        note = {
            "name": type(model).__name__,
            "plain": tuple(names),
            "config": config,
            "widths": widths,
        }
    State(graph).notes = {**State(graph).notes, DIFFUSERS: note}
    restore(graph)
    return graph


def _type_of_time(model: nn.Module, given: dict[str, Anything]) -> torch.dtype:
    """A float, unless the model looks the time up in a table."""
    if (time := torch.as_tensor(given[_TIME])).is_floating_point():
        return time.dtype if time.itemsize < 4 else torch.float32
    try:
        with evaluating(model):
            model(**_with_time(given, torch.float32))
    except Exception:  # Capture names any other fault.
        return torch.long
    return torch.float32


def restore(graph: Module) -> None:
    note: Anything = State(graph).notes[DIFFUSERS]
    try:
        graph.change_signature(interface=Denoiser(**note))
    except (TypeError, ValueError) as error:
        raise Error(f"The file's notes are damaged ({summary(error)}). Save it again.") from error
