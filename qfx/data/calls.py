"""From one batch, in whatever form a user has it, to the arguments of a model."""

import collections
import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn

from qfx.data.snapshot import Snapshot
from qfx.errors import Error
from qfx.ir.calls.signature import Signature
from qfx.ir.calls.tree import Tree, tensors_in
from qfx.ir.private import uncompiled
from qfx.ir.types import Anything, Function

Inputs = Callable[[Anything], object]
"""A function from one batch to a tensor, a tuple of arguments or a dict of keywords."""

_LABEL_KEYS = ("label", "labels")
_ASK_FOR_INPUTS = (
    "Say what the model takes with `inputs=`, a function from a batch to its arguments, such as "
)


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of one call."""

    args: tuple[object, ...]
    kwargs: dict[str, object]

    def __call__(self, model: Function) -> object:
        """Call a model. The containers and objects in the arguments stay as they were."""
        if all(isinstance(x, torch.Tensor) for x in (*self.args, *self.kwargs.values())):
            return model(*self.args, **self.kwargs)
        own = self.map(lambda x: x)
        with Snapshot({"args": self.args, "kwargs": self.kwargs}):
            return model(*own.args, **own.kwargs)

    def outputs(self, model: Function) -> list[torch.Tensor]:
        """The tensors that a model returns. The model gets copies, and may write to them."""
        return tensors_in(self.map(torch.clone)(model))

    def map(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        return Call(_map(self.args, convert), _map(self.kwargs, convert))

    def fits(self, graph: nn.Module) -> bool:
        """Whether a graph takes these arguments. Any other module is assumed to."""
        try:
            if isinstance(signature := getattr(graph, "signature", None), Signature):
                signature.flatten(self.args, self.kwargs)
        except Error:
            return False
        return True

    def size(self) -> int:
        """The number of samples: the size of the first axis."""
        return next((len(x) for x in self.tensors() if x.ndim), 1)

    def rows(self, which: "slice[int | None]") -> "Call":
        size = self.size()
        return self.map(lambda x: x[which] if x.shape[:1] == (size,) else x)

    @staticmethod
    def joined(calls: list["Call"]) -> "Call":
        """The first call, concatenated with every other whose samples have the same shapes."""
        first, size = calls[0], calls[0].size()
        shapes = [x.shape[1:] for x in first.tensors()]
        alike = [c.tensors() for c in calls if [x.shape[1:] for x in c.tensors()] == shapes]
        columns = {id(column[0]): column for column in zip(*alike, strict=True)}
        return first.map(lambda x: torch.cat(columns[id(x)]) if x.shape[:1] == (size,) else x)

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    def named(self, parameters: "Parameters") -> list[tuple[str, torch.Tensor]]:
        """The tensors, by the names that a graph's inputs have."""
        extra = (f"args[{i}]" for i in range(len(self.args)))
        given = dict(zip((*parameters.positional, *extra), self.args, strict=False)) | self.kwargs
        leaves: list[tuple[str, torch.Tensor]] = []
        for name, item in given.items():
            Tree.of(item, name, leaves)
        return leaves


@dataclasses.dataclass(frozen=True)
class Parameters:
    """What a model's `forward` accepts."""

    positional: tuple[str, ...]
    named: frozenset[str]
    defaults: dict[str, object]
    any_args: bool = False
    any_kwargs: bool = False

    @staticmethod
    def of(model: nn.Module) -> "Parameters":
        model = uncompiled(model)
        known = getattr(model, "signature", None)
        if isinstance(known, Signature):
            named = frozenset([*known.arguments, *known.defaults])
            return Parameters(known.positional, named, known.defaults)
        found = inspect.signature(model.forward).parameters.values()
        kind = inspect.Parameter
        return Parameters(
            tuple(p.name for p in found if p.kind <= kind.POSITIONAL_OR_KEYWORD),
            frozenset(p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)),
            {p.name: p.default for p in found if p.default is not kind.empty},
            any(p.kind == kind.VAR_POSITIONAL for p in found),
            any(p.kind == kind.VAR_KEYWORD for p in found),
        )


def to_call(batch: object, parameters: Parameters, inputs: Inputs | None = None) -> Call:
    """A tensor or array is one argument, a tuple or list several, and a dict keywords."""
    if isinstance(batch, Call):
        return batch
    if inputs is not None:
        batch = inputs(batch)
    if isinstance(batch, Mapping):
        call = _keywords(batch, parameters, guess=inputs is None)
    else:
        items = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        whole = hasattr(batch, "_fields") and len(parameters.positional) == 1
        call = Call((batch,) if whole else items if inputs else _unlabelled(items, parameters), {})
    call = call.map(torch.Tensor.detach)
    if not call.tensors():
        raise Error(
            f"A batch must hold tensors or arrays, but this one is {batch!r:.80}. "
            f"{_ASK_FOR_INPUTS}one that preprocesses it."
        )
    return call


def _unlabelled(items: tuple[object, ...], parameters: Parameters) -> tuple[object, ...]:
    if parameters.any_args:
        return items
    items = items[: len(parameters.positional)]
    for name, item in list(zip(parameters.positional, items, strict=False))[1:]:
        if name in parameters.defaults and _looks_like_labels(item):
            raise Error(
                f"A batch holds what looks like labels, and they would be passed as the optional "
                f"parameter {name!r}. {_ASK_FOR_INPUTS}`inputs=lambda batch: batch[0]`."
            )
    return items


def _looks_like_labels(item: object) -> bool:
    if isinstance(item, np.ndarray):
        return item.ndim <= 1 and item.dtype.kind in "iuUO"
    if isinstance(item, torch.Tensor):
        return item.squeeze(-1).ndim <= 1 and not item.is_floating_point()
    return isinstance(item, list | tuple) and all(isinstance(x, int | str) for x in item)


def _keywords(batch: Mapping[str, object], parameters: Parameters, guess: bool) -> Call:
    taken = {k: v for k, v in batch.items() if parameters.any_kwargs or k in parameters.named}
    required = [name for name in parameters.positional if name not in parameters.defaults]
    if not taken and len(required) == 1:
        return Call((batch,), {})  # The model takes the dict itself.
    for key in _LABEL_KEYS if guess else ():
        if key in taken and key not in required:
            raise Error(
                f"A batch holds {key!r}, and the model would take it as an optional input. "
                f"{_ASK_FOR_INPUTS}one that drops {key!r}."
            )
    return Call((), taken if guess else dict(batch))


def _map(item: object, convert: Callable[[torch.Tensor], torch.Tensor]) -> Anything:
    if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
        item = torch.from_numpy(item.astype(item.dtype.newbyteorder("="), order="C"))
    if isinstance(item, torch.Tensor):
        return convert(item)
    if isinstance(item, Mapping):
        has_default = type(item) in (collections.defaultdict, collections.Counter)
        fields = copy.copy(item) if has_default and isinstance(item, dict) else {}
        dict.update(fields, {key: _map(value, convert) for key, value in item.items()})
        return fields
    if isinstance(item, tuple | list):
        parts = [_map(part, convert) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    leaves: list[tuple[str, object]] = []
    tree = Tree.of(item, type(item).__name__, leaves)
    return tree.build(convert(x) if isinstance(x, torch.Tensor) else x for _, x in leaves)
