"""From whatever a user has as data to the arguments of a model."""

import collections
import contextlib
import copy
import dataclasses
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from qfx.data.snapshot import Snapshot
from qfx.data.spool import NoRoom, Spool, Unpicklable
from qfx.errors import Error, summary
from qfx.ir.module import device_of
from qfx.ir.signature import Signature
from qfx.ir.tree import Tree, tensors_in

Inputs = Callable[[Any], Any]
"""A function from one batch to a tensor, a tuple of arguments or a dict of keywords."""

_LABEL_KEYS = ("label", "labels")
_ASK_FOR_INPUTS = (
    "Say what the model takes with `inputs=`, a function from a batch to its arguments, such as "
)


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, model: Callable[..., Any]) -> Any:
        """Call a model. The containers and objects in the arguments stay as they were."""
        if all(isinstance(x, torch.Tensor) for x in (*self.args, *self.kwargs.values())):
            return model(*self.args, **self.kwargs)
        own = self.map(lambda x: x)
        with Snapshot({"args": self.args, "kwargs": self.kwargs}):
            return model(*own.args, **own.kwargs)

    def outputs(self, model: Callable[..., Any]) -> list[torch.Tensor]:
        """The tensors that a model returns. It gets copies, which it may write to."""
        return tensors_in(self.map(torch.clone)(model))

    def map(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        return Call(_map(self.args, convert), _map(self.kwargs, convert))

    def fits(self, graph: nn.Module) -> bool:
        signature = getattr(graph, "signature", None)
        try:
            return not isinstance(signature, Signature) or bool(
                signature.flatten(self.args, self.kwargs)
            )
        except Error:
            return False

    def size(self) -> int:
        """How many samples it holds: the size of the first axis."""
        return next((len(x) for x in self.tensors() if x.ndim), 1)

    def rows(self, which: Any) -> "Call":
        size = self.size()
        return self.map(lambda x: x[which] if x.shape[:1] == (size,) else x)

    @staticmethod
    def joined(calls: list["Call"]) -> "Call":
        """The first call, with the samples of each other one that has the same shapes."""
        first, size = calls[0], calls[0].size()
        shapes = [x.shape[1:] for x in first.tensors()]
        alike = [c.tensors() for c in calls if [x.shape[1:] for x in c.tensors()] == shapes]
        columns = {id(column[0]): column for column in zip(*alike, strict=True)}
        return first.map(lambda x: torch.cat(columns[id(x)]) if x.shape[:1] == (size,) else x)

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))


@dataclasses.dataclass(frozen=True)
class Parameters:
    """What a model's `forward` accepts."""

    positional: tuple[str, ...]
    named: frozenset[str]
    defaults: dict[str, Any]
    any_args: bool = False
    any_kwargs: bool = False

    @staticmethod
    def of(model: nn.Module) -> "Parameters":
        model = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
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


def to_call(batch: Any, parameters: Parameters, inputs: Inputs | None = None) -> Call:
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


def _unlabelled(items: tuple[Any, ...], parameters: Parameters) -> tuple[Any, ...]:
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


def _looks_like_labels(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.ndim <= 1 and item.dtype.kind in "iuUO"
    if isinstance(item, torch.Tensor):
        return item.squeeze(-1).ndim <= 1 and not item.is_floating_point()
    return isinstance(item, list | tuple) and all(isinstance(x, int | str) for x in item)


def _keywords(batch: Mapping[str, Any], parameters: Parameters, guess: bool) -> Call:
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


def _map(item: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
        item = torch.from_numpy(item.astype(item.dtype.newbyteorder("="), order="C"))
    if isinstance(item, torch.Tensor):
        return convert(item)
    if isinstance(item, Mapping):
        counts = type(item) in (collections.defaultdict, collections.Counter)
        fields: Any = copy.copy(item) if counts else {}
        dict.update(fields, {key: _map(value, convert) for key, value in item.items()})
        return fields
    if isinstance(item, tuple | list):
        parts = [_map(part, convert) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    leaves: list[tuple[str, Any]] = []
    tree = Tree.of(item, type(item).__name__, leaves)
    return tree.build(convert(x) if isinstance(x, torch.Tensor) else x for _, x in leaves)


@contextlib.contextmanager
def blaming(batch: str, *unchanged: type[Error]) -> Iterator[None]:
    """Name the batch in whatever running a model on it raises, apart from `unchanged` errors."""
    unchanged = (NoRoom, *unchanged)
    try:
        yield
    except unchanged:
        raise
    except Exception as error:
        reason = error if isinstance(error, Error) else summary(error)
        raise Error(f"{batch} does not fit the model. {reason}") from error


class ShapeMismatch(Error):
    """A batch is not one that the graph was captured for."""

    call: Call


class Batches:
    """Calibration data as calls on the model's device, which can be gone through many times.

    A source that can be read only once is spooled to a temporary file as it is read.

    Attributes:
        look_ahead: Whether to go through all of it for its shapes, before the model is captured.
    """

    def __init__(
        self,
        source: Any,
        model: nn.Module,
        inputs: Inputs | None = None,
        purpose: str = "calibration",
    ) -> None:
        if isinstance(source, torch.Tensor | np.ndarray | Mapping):
            source = [source]
        readable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
        if isinstance(source, str | bytes | os.PathLike) or not readable:
            raise Error(
                f"The data must be a tensor or an iterable of batches, not {source!r:.80}. "
                "Load it first, as a list of tensors or a DataLoader."
            )
        self._source, self._inputs, self.purpose = source, inputs, purpose
        self._parameters, self._device = Parameters.of(model), device_of(model)
        self._spool, self._offsets = Spool(), list[int]()
        self.look_ahead = isinstance(source, list | tuple)

    @staticmethod
    def of(source: Any, model: nn.Module, inputs: Inputs | None = None) -> "Batches":
        return source if isinstance(source, Batches) else Batches(source, model, inputs)

    def first(self, samples: int, graph: nn.Module) -> "Batches":
        """The first batches, up to this many samples. The last is cut, if the graph takes that."""
        calls = []
        for call in self:
            cut = call.rows(slice(samples))
            calls.append(cut if cut.fits(graph) else call)
            samples -= call.size()
            if samples <= 0:
                break
        return self.like(calls)

    def like(self, calls: Iterable[Call]) -> "Batches":
        other = copy.copy(self)
        other._source, other._spool, other._offsets = calls, Spool(), []
        other.look_ahead = isinstance(calls, list)
        return other

    def __iter__(self) -> Iterator[Call]:
        once = isinstance(self._source, Iterator)
        index = -1
        for index, call in enumerate(self._spooled() if once else map(self._call, self._source)):
            # A sum is the quickest test, but infinities of both signs also make it NaN.
            if any(x.sum().isnan() and x.isnan().any() for x in call.tensors()):
                raise Error(
                    f"{self.purpose.title()} batch {index} holds NaN. Fix it or leave it out."
                )
            yield call.map(lambda x: x.to(self._device))
        if index < 0:
            raise Error(
                f"The {self.purpose} data is empty. Pass at least one batch, and check that a "
                "generator has not been used up already."
            )

    @staticmethod
    def check(index: int, call: Call, signature: Signature) -> None:
        try:
            signature.flatten(call.args, call.kwargs)
        except Error as error:
            mismatch = ShapeMismatch(f"Calibration batch {index} does not fit the model. {error}")
            mismatch.call = call
            raise mismatch from None

    def _call(self, batch: Any) -> Call:
        return to_call(batch, self._parameters, self._inputs)

    def _spooled(self) -> Iterator[Call]:
        for index in itertools.count():
            if index < len(self._offsets):
                yield self._spool.read(self._offsets[index])
                continue
            if not (batch := list(itertools.islice(self._source, 1))):
                return
            # Cloning drops the rest of the storage, when the batch is a slice of a larger tensor.
            call = self._call(batch.pop()).map(lambda x: x.to("cpu", copy=True))
            try:
                self._offsets.append(self._spool.write(call))
            except Unpicklable as error:
                raise Error(
                    f"{self.purpose.title()} batch {index} cannot be spooled to a file ({error}). "
                    "Pass the data as a list, which stays in memory."
                ) from error
            yield call
