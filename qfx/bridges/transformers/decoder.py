"""A decoder as one graph with state, for the prompt and for each token after it.

    (input_ids, attention_mask, past_mask, position_ids, logits_to_keep, cache) → logits, cache

The mask is in two parts, so that the numbers of old and of new tokens are independent sizes. With
a sliding window, a third part has the size of what that still holds.
"""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin

from qfx.bridges.transformers import caches, loop
from qfx.bridges.transformers.caches import Past
from qfx.bridges.transformers.model import Model, check_not_packed, is_empty
from qfx.engines import Lowered
from qfx.errors import Error
from qfx.ir import private
from qfx.ir.calls.cache import Cache
from qfx.ir.calls.signature import Input, Signature
from qfx.ir.types import Anything, Function

PAST_MASK, WINDOW_MASK, KEPT, CACHE = "past_mask", "window_mask", "logits_to_keep", "cache"
_NOT_THE_GRAPHS = (*caches.NAMES, "use_cache", "return_dict", "cache_position")


@dataclasses.dataclass(frozen=True, eq=False)
class Decoder(Model):
    """Fills in what a call leaves out, such as an empty cache for a plain batch."""

    has_state: ClassVar[bool] = True
    ids: ClassVar[str] = "input_ids"
    mask: ClassVar[str] = "attention_mask"
    positions: ClassVar[str] = "position_ids"
    rank: ClassVar[int] = 2
    start_empty: ClassVar[tuple[str, ...]] = PAST_MASK, WINDOW_MASK

    @functools.cached_property
    def cache_name(self) -> str:
        return caches.argument_name(self.facts.cls) or CACHE

    @functools.cached_property
    def parameters(self) -> set[str]:
        return set(inspect.signature(self.facts.cls.forward).parameters)

    @property
    def attends(self) -> bool:
        """Whether it reads the old tokens, and not only a state of fixed size."""
        return not self.facts.form or any(self.facts.form.growth)

    def wrap(self, own: Anything) -> object:
        """The model's cache, around the one that holds the state."""
        return own

    def unwrap(self, theirs: Anything) -> Anything:
        return getattr(theirs, "self_attention_cache", theirs)

    def fields(self, output: Mapping[str, Anything]) -> dict[str, object]:
        return {name: item for name, item in output.items() if name not in caches.NAMES}

    def arguments(self, given: dict[str, Anything], signature: Signature) -> dict[str, object]:
        own = {
            name: item
            for name, item in self.without_labels(given, signature).items()
            if name not in _NOT_THE_GRAPHS
            if not is_empty(item) or (item is False and name in signature.arguments)
        }
        ids, theirs = own.get(self.ids), _their_cache(given)
        if not isinstance(ids, Tensor) or ids.ndim != self.rank or ids.shape[1] == 0:
            raise Error(f"Pass {self.ids}, as a tensor of shape (batch, tokens) with some tokens.")
        past = self._past(theirs)
        if past is None:
            past = Past(Cache(self._first_state(signature, ids)), 0, 0)
        past, (rows, new), old = past.trimmed(self.facts.form), ids.shape[:2], past.seen
        self.check_length(self.ids, old + new)
        ids = ids if self.rank == 2 else ids.new_ones(rows, new, dtype=torch.long)
        if (mask := own.get(self.mask)) is None:
            mask = self.made_up(self.mask, ids, None, old)
            if theirs is None and self.rank == 2:
                check_not_packed(own.get(self.positions), has_mask=True)
        mask = mask.to(ids.dtype)
        if not self.attends and mask.shape[1:] == (new,):
            mask = nn.functional.pad(mask, (old, 0), value=1)
        if mask.ndim != 2 or mask.shape[1] != old + new:
            raise Error(
                f"{self.mask} has shape {tuple(mask.shape)}, but there are {old} tokens in the "
                f"cache and {new} new ones. Pass one column for each."
            )
        own |= {self.mask: mask[:, old:], PAST_MASK: mask[:, :old], CACHE: past.cache}
        if WINDOW_MASK in signature.arguments:
            own[WINDOW_MASK] = mask[:, old - past.kept : old]
        if self.positions in signature.arguments:
            if (positions := own.get(self.positions)) is None:
                positions = self.made_up(self.positions, ids, mask, old)
            own[self.positions] = self.by_row(positions, rows)
        if KEPT in signature.arguments and not isinstance(kept := own.get(KEPT, 0), Tensor):
            own[KEPT] = torch.arange(max(new - kept, 0) if kept else 0, new, device=ids.device)
        return own

    def _first_state(self, signature: Signature, ids: Tensor) -> list[Tensor]:
        state = [_empty(signature.inputs[i], ids) for i, _ in signature.state]
        for x, value in zip(state, self.facts.form.starts if self.facts.form else (), strict=False):
            x.fill_(value)
        return state

    def by_row(self, positions: Tensor, rows: int) -> Tensor:
        """Positions in several planes, as in pictures, have those last. Text lies alike in each."""
        if not (planes := self.facts.planes):
            if positions.ndim == 3 and (positions != positions[:1]).any():
                raise Error("The graph was captured on text alone. Calibrate with a picture first.")
            return (positions[-1] if positions.ndim == 3 else positions).expand(rows, -1)
        return positions.expand(-1 if positions.ndim == 3 else planes, rows, -1)[-planes:].movedim(
            0, 2
        )

    def _past(self, theirs: Anything) -> Past | None:
        return None if theirs is None else caches.read(self.unwrap(theirs), self.facts.form)

    def result(self, own: Anything, cache: Cache | None, given: Mapping[str, Anything]) -> object:
        assert cache is not None
        theirs, wanted, form = _their_cache(given), given.get("use_cache"), self.facts.form
        before = self._past(theirs) if form else None
        if theirs is None and (
            getattr(self.facts.config, "use_cache", True) if wanted is None else wanted
        ):
            theirs = self.wrap(DynamicCache())
        if theirs is not None:
            new = (given["labels"] if given.get(self.ids) is None else given[self.ids]).shape[1]
            old = (before.seen, form.kept(before.kept)) if before and form else (0, 0)
            caches.write(self.unwrap(theirs), Past(cache, old[0] + new, old[1] + new), form)
        return super().result(self.with_cache(own, theirs), None, given)

    def with_cache(self, own: Mapping[str, Anything], theirs: Anything) -> dict[str, object]:
        return {**own, self.cache_name: theirs}

    def generator(self, module: nn.Module) -> Function:
        parameters = self.parameters - {"inputs_embeds"}
        cls: Anything = self.facts.cls
        tight = isinstance(module, Lowered) and not private.has_hooks(module) and loop.suits(cls)

        def generate(*args: object, **kwargs: Anything) -> object:
            own = _with_tight_loop(cls) if tight and _their_cache(kwargs) is None else cls
            shell = self.shell(module, module, parameters, own)
            object.__setattr__(shell, "qfx_module", module)
            return shell.generate(*args, **kwargs)

        return generate


@functools.cache
def _with_tight_loop(cls: type) -> type:
    def sample(
        self: Anything,
        input_ids: Anything,
        logits_processor: Anything,
        stopping_criteria: Anything,
        generation_config: Anything,
        streamer: Anything = None,
        **given: Anything,
    ) -> object:
        options = logits_processor, stopping_criteria, generation_config
        if not loop.is_plain(generation_config, given):
            return GenerationMixin._sample(self, input_ids, *options, streamer=streamer, **given)
        steps = loop.Steps(self.qfx_module, input_ids, given)
        return loop.sample(steps, input_ids, *options, streamer)

    return type(cls.__name__, (cls,), {"_sample": sample, "__module__": cls.__module__})


@dataclasses.dataclass(frozen=True, eq=False)
class Embedded(Decoder):
    """The language model inside one that also sees or hears, and gives it embeddings."""

    ids: ClassVar[str] = "inputs_embeds"
    rank: ClassVar[int] = 3


def _their_cache(given: Mapping[str, Anything]) -> Anything:
    return next((given[name] for name in caches.NAMES if given.get(name) is not None), None)


def _empty(x: Input, ids: Tensor) -> Tensor:
    sizes = [0 if axis in x.dynamic else size for axis, size in enumerate(x.shape)]
    return ids.new_zeros(ids.shape[0], *sizes[1:], dtype=x.dtype)
