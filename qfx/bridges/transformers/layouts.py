"""What a model keeps between tokens, found by looking into its cache, whatever class that has."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from transformers import DynamicLayer, PretrainedConfig

from qfx.errors import Error
from qfx.ir.types import Anything

Path = tuple[Anything, ...]
PAST = 3  # Tokens in the example's cache. PyTorch would take 0 or 1 for a fixed size.
_LATER = 5


def parts_of(item: object) -> dict[Anything, object] | None:
    if isinstance(item, list | tuple | dict):
        return dict(item) if isinstance(item, dict) else dict(enumerate(item))
    opaque = callable(item) or isinstance(item, Tensor | PretrainedConfig | nn.Module)
    return None if opaque else getattr(item, "__dict__", None)


def entries(item: object, path: Path = ()) -> Iterator[tuple[Path, object]]:
    if (parts := parts_of(item)) is None:
        yield path, item
    for key, part in (parts or {}).items():
        yield from entries(part, (*path, key))


def at(item: Anything, path: Path) -> Anything:
    return functools.reduce(lambda x, key: (parts_of(x) or {})[key], path, item)


def put(item: Anything, path: Path, value: object) -> Anything:
    """In place, but for a tuple, in whose stead this returns a new one."""
    if not path:
        return value
    part = put(at(item, path[:1]), path[1:], value)
    if isinstance(item, tuple):
        return (*item[: path[0]], part, *item[path[0] + 1 :])
    places: Anything = item if isinstance(item, list | dict) else vars(item)
    places[path[0]] = part
    return item


def _copied(item: object) -> Anything:
    """It shares only the tensors."""
    if (parts := parts_of(item)) is None:
        return item
    own = copy.copy(item)
    for key, part in parts.items():
        own = put(own, (key,), _copied(part))
    return own


def state_in(cache: object) -> dict[Path, Tensor]:
    found = entries(cache)
    return {path: x for path, x in found if isinstance(x, Tensor) and x.ndim > 1 and x.numel()}


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model's own cache after a few tokens, and what changes in it.

    Attributes:
        growth: For each tensor of the state, the axis that has one entry for each token, if any.
        counters: Where it holds the number of tokens.
        windows: For the tensors of which only the last tokens are read, how many.
    """

    cache: Anything
    growth: dict[Path, int | None]
    counters: list[Path]
    windows: dict[Path, int]

    @staticmethod
    def of(after: Callable[[int, int], object], longest: int | None) -> "Layout":
        """`after` gives the cache for so many rows and tokens."""
        first = after(2, PAST)
        if not (state := state_in(first)):
            raise Error("The model returns no cache.")
        layers = {path: at(first, path[:-1]) for path in state if path[-1] in ("keys", "values")}
        layers = {path: x for path, x in layers.items() if isinstance(x, DynamicLayer)}
        plain = state.keys() == layers.keys() and all(x.ndim == 4 for x in state.values())
        later = {} if plain else dict(entries(after(3, _LATER)))
        growth = {
            path: x.ndim - 2 if path in layers else _growth(path, x, later.get(path))
            for path, x in state.items()
        }
        counters = [
            path for path, x in entries(first) if _is(x, PAST) and _is(later.get(path), _LATER)
        ]
        windows = {path: getattr(x, "sliding_window", 0) for path, x in layers.items()}
        windows = {path: n for path, n in windows.items() if 0 < n < (longest or n + 1)}
        return Layout(first, growth, counters, windows)

    @property
    def is_plain(self) -> bool:
        """Whether it has each layer's keys and values, and nothing else."""
        count = len(getattr(self.cache, "layers", ()))
        pairs = [("layers", i, name) for i in range(count) for name in ("keys", "values")]
        return self.growth == dict.fromkeys(pairs, 2) and not self.windows

    def example(self, rows: int) -> list[Tensor]:
        """A sliding window may have dropped some tokens."""
        found = []
        for path, axis in self.growth.items():
            x = at(self.cache, path)[:1].repeat_interleave(rows, 0)
            found.append(x if axis is None else x.narrow(axis, 0, 1).repeat_interleave(PAST, axis))
        return found

    def holding(self, tensors: Sequence[Tensor], seen: Anything) -> Anything:
        """A cache of the model's own class, with this state. It drops no token."""
        cache = _copied(self.cache)
        for path in self.counters:
            old = at(cache, path)
            count = old.new_zeros(old.shape) + seen if isinstance(old, Tensor) else seen
            cache = put(cache, path, count)
        for (path, axis), x in zip(self.growth.items(), tensors, strict=True):
            cache = put(cache, path, x.clone() if axis is None else x)  # Those are written to.
            if isinstance(layer := at(cache, path[:-1]), DynamicLayer):
                _keeping_all(layer, seen, path in self.windows)
        return cache

    def tensors_in(self, cache: object) -> list[Tensor]:
        return [at(cache, path) for path in self.growth]


def _keeping_all(layer: Anything, seen: Anything, has_dropped: bool) -> None:
    if not layer.is_sliding:
        return
    dropped = seen - layer.keys.shape[-2] if has_dropped else 0
    layer.__dict__.update(
        update=functools.partial(DynamicLayer.update, layer),
        get_seq_length=lambda: layer.keys.shape[-2] + dropped,
        get_mask_sizes=lambda new: (layer.keys.shape[-2] + new, dropped),
    )


def _is(x: object, count: int) -> bool:
    number = type(x) is int or (isinstance(x, Tensor) and x.numel() == 1 and x.dtype == torch.long)
    return number and bool(x == count)


def _growth(path: Path, first: Tensor, later: Anything) -> int | None:
    pairs = list(zip(first.shape, getattr(later, "shape", ()), strict=False))
    changed = [axis for axis, (a, b) in enumerate(pairs) if axis and a != b]
    if pairs[:1] != [(2, 3)] or [pairs[axis] for axis in changed] not in ([], [(PAST, _LATER)]):
        raise Error(
            f"In the model's cache, {'.'.join(map(str, path))} has neither a fixed size for each "
            "row, nor an entry for each token."
        )
    return next(iter(changed), None)
