"""A user's data as a sequence of calls that can be gone through many times."""

import contextlib
import copy
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from qfx.data.calls import Call, Inputs, Parameters, to_call
from qfx.data.spool import NoRoom, Spool, Unpicklable
from qfx.errors import Error, summary
from qfx.ir.calls.signature import Signature
from qfx.ir.module import device_of
from qfx.ir.types import Anything

Data = Iterable[object] | Dataset[object]
"""One batch as a tensor, an array or a dict, or any iterable of batches."""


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
    """Data as calls on the model's device.

    A source that can be read only once is spooled to a temporary file as it is read.

    Attributes:
        look_ahead: Whether to read every batch's shapes before the model is captured.
        purpose: What errors call the data.
        ranges: The extremes of each input, in the batches that have been read.
        peaks: The extremes, over those batches, of each one's greatest magnitude.
    """

    def __init__(
        self,
        source: Anything,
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
        self._spool, self.ranges = Spool[Call](), dict[str, tuple[float, float]]()
        self.peaks = dict[str, tuple[float, float]]()
        self.look_ahead = isinstance(source, list | tuple)

    @staticmethod
    def of(source: object, model: nn.Module, inputs: Inputs | None = None) -> "Batches":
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
        """Other calls for the same model."""
        other = copy.copy(self)
        other._source, other._spool = calls, Spool()
        other.look_ahead = isinstance(calls, list)
        return other

    def __iter__(self) -> Iterator[Call]:
        once = isinstance(self._source, Iterator)
        index = -1
        for index, call in enumerate(self._spooled() if once else map(self._call, self._source)):
            for name, x in call.named(self._parameters):
                if torch.is_tensor(x) and x.numel() and not (x.is_complex() or x.is_quantized):
                    self._see(name, x, index)
            yield call.map(lambda x: x.to(self._device))
        if index < 0:
            raise Error(
                f"The {self.purpose} data is empty. Pass at least one batch, and check that a "
                "generator has not been used up already."
            )

    def _see(self, name: str, x: torch.Tensor, index: int) -> None:
        low, high = (end.item() for end in (x if x.itemsize > 1 else x.float()).aminmax())
        if math.isnan(low):
            raise Error(f"{self.purpose.title()} batch {index} holds NaN. Fix it or leave it out.")
        if math.isfinite(low) and math.isfinite(high):
            for seen, ends in ((self.ranges, (low, high)), (self.peaks, (max(-low, high),))):
                seen[name] = min(ends := (*ends, *seen.get(name, ()))), max(ends)

    @staticmethod
    def check(index: int, call: Call, signature: Signature) -> None:
        try:
            signature.flatten(call.args, call.kwargs)
        except Error as error:
            mismatch = ShapeMismatch(f"Calibration batch {index} does not fit the model. {error}")
            mismatch.call = call
            raise mismatch from None

    def _call(self, batch: object) -> Call:
        return to_call(batch, self._parameters, self._inputs)

    def _spooled(self) -> Iterator[Call]:
        for index in itertools.count():
            if index < len(self._spool):
                yield self._spool[index]
                continue
            if not (batch := list(itertools.islice(self._source, 1))):
                return
            # Cloning drops the rest of the storage, when the batch is a slice of a larger tensor.
            call = self._call(batch.pop()).map(lambda x: x.to("cpu", copy=True))
            try:
                self._spool.append(call)
            except Unpicklable as error:
                raise Error(
                    f"{self.purpose.title()} batch {index} cannot be spooled to a file ({error}). "
                    "Pass the data as a list, which stays in memory."
                ) from error
            yield call
