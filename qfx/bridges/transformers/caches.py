"""Between the library's caches and `Cache`. For most models, that is keys and values."""

import dataclasses
import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, PreTrainedModel

from qfx.bridges.transformers.layouts import state_in
from qfx.errors import Error
from qfx.ir.calls.cache import Cache
from qfx.ir.types import Anything

NAMES = ("cache", "past_key_values", "cache_params", "state")
_SPARE = 32  # Tokens beyond a window, so that an assistant's guesses can be taken back.


def argument_name(cls: type[PreTrainedModel]) -> str | None:
    """What a model calls its cache, which depends on the library's version."""
    return next((name for name in NAMES if name in inspect.signature(cls.forward).parameters), None)


@dataclasses.dataclass(frozen=True)
class Form:
    """Of state that is not just keys and values for every token.

    Attributes:
        growth: For each tensor, the axis that has an entry for each token, if any.
        windowed: The tensors of which only the last `window` tokens are read.
        starts: What each tensor is filled with at first, unless they are all zeros.
    """

    growth: Sequence[int | None]
    windowed: Sequence[int]
    window: int
    starts: Sequence[float] = ()

    def kept(self, count: int) -> int:
        """Old tokens are dropped many at a time, since that takes a copy of the cache."""
        least = self.window + _SPARE
        return least if count >= least + max(least // 4, _SPARE) else count


@dataclasses.dataclass
class Past:
    """A cache, with the tokens that it has seen, and those that its windows still hold."""

    cache: Cache
    seen: int
    kept: int

    def trimmed(self, form: Form | None) -> "Past":
        if not (form and form.windowed) or (kept := form.kept(self.kept)) == self.kept:
            return self
        tensors = list(self.cache.held.read())
        for i in form.windowed:
            tensors[i] = tensors[i][..., -kept:, :].contiguous()
        return Past(Cache(tensors), self.seen, kept)


def _tensor(offset: int) -> property:
    def read(layer: "_Layer") -> Tensor:
        return layer.cache.tensors[layer.index + offset]

    def write(layer: "_Layer", tensor: Tensor) -> None:
        layer.cache.tensors[layer.index + offset] = tensor

    return property(read, write)


class _Layer(DynamicLayer):
    """A layer whose tensors stay with the engine until something reads them."""

    keys, values = _tensor(0), _tensor(1)

    def __init__(self, cache: Cache, index: int) -> None:
        self.cache, self.index, self.is_initialized = cache, index, True

    def get_seq_length(self) -> int:
        if not self.cache.in_engine:
            return super().get_seq_length()
        return self.cache.shape[2]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.index == 0:
            self.cache.reorder(beam_idx)


class _Whole(DynamicLayer):
    """Stands for all the layers, if the state has a `Form`."""

    def __init__(self, past: Past, form: Form) -> None:
        super().__init__()
        self.past, self.form, self.is_initialized = past, form, True
        self.is_croppable = None not in form.growth

    def get_seq_length(self) -> int:
        return self.past.seen

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.past.cache.reorder(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.arange(self.past.cache.shape[0], device=indices.device)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.past.cache.shape[0]).repeat_interleave(repeats))

    def reset(self) -> None:
        self.past = dataclasses.replace(self.past, seen=0, kept=0)

    def crop(self, tokens: int) -> None:
        past, form = self.past, self.form
        if not (count := max(past.seen - tokens, 0) if tokens > 0 else min(-tokens, past.seen)):
            return
        if not self.is_croppable or past.kept - count < min(past.seen - count, form.window):
            raise Error(f"This cache cannot go back {count} tokens. Start from an empty one.")
        pairs = zip(past.cache.held.read(), form.growth, strict=True)
        cut = (x.narrow(axis, 0, x.shape[axis] - count) for x, axis in pairs if axis)
        self.past = Past(Cache(cut), past.seen - count, past.kept - count)


def read(theirs: Anything, form: Form | None) -> Past | None:
    """What a library's cache holds, or None if it is empty."""
    first = next(iter(getattr(theirs, "layers", ())), None)
    if isinstance(first, _Layer | _Whole):
        seen = first.get_seq_length()
        past = first.past if isinstance(first, _Whole) else Past(first.cache, seen, seen)
        return past if seen else None
    tensors, whole = list(state_in(theirs).values()), isinstance(theirs, DynamicCache)
    if whole and not tensors:
        return None
    seen = int(theirs.get_seq_length()) if whole else -1
    if not whole or (not form and any(x.shape[2] != seen for x in tensors)):
        raise Error(
            f"A graph takes a DynamicCache that has dropped no token, not this "
            f"{type(theirs).__name__}. Leave the cache and `cache_implementation` out."
        )
    kept = tensors[form.windowed[0]].shape[-2] if form and form.windowed else seen
    return Past(Cache(tensors), seen, kept)


def tensors_of(theirs: Anything) -> list[Tensor]:
    return [x for layer in theirs.layers for x in (layer.keys, layer.values)]


def write(theirs: DynamicCache, past: Past, form: Form | None) -> None:
    """Put the tensors in a library's cache, in place of those that it had."""
    first, cache = next(iter(theirs.layers), None), past.cache
    if form:
        theirs.layers[:] = [_Whole(past, form)]
    elif not cache.in_engine:
        theirs.layers[:] = holding(cache.tensors).layers
    elif not (isinstance(first, _Layer) and first.cache is cache):
        theirs.layers[:] = [_Layer(cache, index) for index in range(0, cache.count, 2)]


def holding(tensors: Sequence[Tensor]) -> DynamicCache:
    theirs = DynamicCache()
    for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
        theirs.layers.append(layer := DynamicLayer())
        vars(layer).update(keys=keys, values=values, is_initialized=True)
        vars(layer).update(dtype=keys.dtype, device=keys.device)
    return theirs
