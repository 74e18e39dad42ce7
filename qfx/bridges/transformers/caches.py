"""Between the library's caches and `Cache`, which has each layer's keys, then its values."""

import inspect
from collections.abc import Sequence

from torch import Tensor
from transformers import DynamicCache, DynamicLayer, PreTrainedModel

from qfx.errors import Error
from qfx.ir.calls.cache import Cache
from qfx.ir.types import Anything

NAMES = ("cache", "past_key_values")


def argument_name(cls: type[PreTrainedModel]) -> str | None:
    """What a model calls its cache, which depends on the library's version."""
    return next((name for name in NAMES if name in inspect.signature(cls.forward).parameters), None)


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


def read(theirs: Anything) -> Cache | None:
    """The tensors of a library's cache, or None if it is empty."""
    layers = getattr(theirs, "layers", None)
    if layers and isinstance(layers[0], _Layer):
        return layers[0].cache if layers[0].get_seq_length() else None
    whole = isinstance(theirs, DynamicCache)
    if whole and not theirs.get_seq_length():
        return None
    if not whole or any(x.keys.shape[2] != x.get_seq_length() for x in theirs.layers):
        raise Error(
            f"A graph takes a DynamicCache that has dropped no token, not this "
            f"{type(theirs).__name__}. Leave the cache and `cache_implementation` out."
        )
    return Cache(tensors_of(theirs))


def tensors_of(theirs: Anything) -> list[Tensor]:
    return [x for layer in theirs.layers for x in (layer.keys, layer.values)]


def write(theirs: DynamicCache, cache: Cache) -> None:
    """Put the tensors in a library's cache, in place of those that it had."""
    first = next(iter(theirs.layers), None)
    if not cache.in_engine:
        theirs.layers[:] = holding(cache.tensors).layers
    elif not (isinstance(first, _Layer) and first.cache is cache):
        theirs.layers[:] = [_Layer(cache, index) for index in range(0, cache.count, 2)]


def holding(tensors: Sequence[Tensor]) -> DynamicCache:
    """No layer drops a token, since the mask already hides those outside a sliding window."""
    theirs = DynamicCache()
    for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
        theirs.layers.append(layer := DynamicLayer())
        vars(layer).update(keys=keys, values=values, is_initialized=True)
        vars(layer).update(dtype=keys.dtype, device=keys.device)
    return theirs
