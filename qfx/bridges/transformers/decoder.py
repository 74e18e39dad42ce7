"""A decoder as one graph with state, for the prompt and for each token after it.

    (input_ids, attention_mask, past_mask, position_ids, logits_to_keep, cache) → logits, cache

The mask is in two parts, so that the numbers of old and of new tokens are independent sizes.
"""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from qfx.bridges.transformers import caches
from qfx.bridges.transformers.model import Model, check_not_packed
from qfx.errors import Error
from qfx.ir import private
from qfx.ir.calls.cache import Cache
from qfx.ir.calls.signature import Input, Signature
from qfx.ir.types import Anything, Function

PAST_MASK, KEPT, CACHE = "past_mask", "logits_to_keep", "cache"


@dataclasses.dataclass(frozen=True, eq=False)
class Decoder(Model):
    """Fills in what a call leaves out, such as an empty cache for a plain batch."""

    has_state: ClassVar[bool] = True
    ids: ClassVar[str] = "input_ids"
    mask: ClassVar[str] = "attention_mask"
    positions: ClassVar[str] = "position_ids"

    @functools.cached_property
    def cache_name(self) -> str:
        return caches.argument_name(self.facts.cls) or CACHE

    @functools.cached_property
    def parameters(self) -> set[str]:
        return set(inspect.signature(self.facts.cls.forward).parameters)

    def step(self, model: nn.Module, _: object, given: dict[str, Anything]) -> dict[str, object]:
        """The call that is captured."""
        cache, past, ids = given.pop(CACHE), given.pop(PAST_MASK), given[self.ids]
        alike = [given[name] for name in (self.mask, self.positions) if name in given]
        for x in (*alike, past, *cache):
            private.assume(x.shape[0] == ids.shape[0])
        for size, same in [(x.shape[1], ids) for x in alike] + [(x.shape[2], past) for x in cache]:
            private.assume(size == same.shape[1])
        given[self.mask] = torch.cat([past, given[self.mask]], 1)
        own = caches.holding(cache)
        given[self.cache_name] = self.wrap(own)
        output = model(**given, use_cache=True, return_dict=True)
        cache[:] = caches.tensors_of(own)
        return self.fields(output)

    def wrap(self, own: Anything) -> object:
        """The model's cache, around the one that holds the state."""
        return own

    def unwrap(self, theirs: Anything) -> Anything:
        return theirs

    def fields(self, output: Mapping[str, Anything]) -> dict[str, object]:
        return {name: item for name, item in output.items() if name != self.cache_name}

    def arguments(self, given: dict[str, Anything], signature: Signature) -> dict[str, object]:
        own = {
            name: item
            for name, item in given.items()
            if name not in (*caches.NAMES, "use_cache", "return_dict", "cache_position")
            if item is not None and (item is not False or name in signature.arguments)
        }
        ids, theirs = own.get(self.ids), _their_cache(given)
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.shape[1] == 0:
            raise Error(f"Pass {self.ids}, as a tensor of shape (batch, tokens) with some tokens.")
        cache = None if theirs is None else caches.read(self.unwrap(theirs))
        if cache is None:
            cache = Cache(_empty(signature.inputs[i], ids) for i, _ in signature.state)
        (rows, new), old = ids.shape, cache.shape[2]
        self.check_length(self.ids, old + new)
        if (mask := own.get(self.mask)) is None:
            mask = self.made_up(self.mask, ids, None, old)
            if theirs is None:
                check_not_packed(own.get(self.positions), has_mask=True)
        mask = mask.to(ids.dtype)
        if mask.ndim != 2 or mask.shape[1] != old + new:
            raise Error(
                f"{self.mask} has shape {tuple(mask.shape)}, but there are {old} tokens in the "
                f"cache and {new} new ones. Pass one column for each."
            )
        own |= {self.mask: mask[:, old:], PAST_MASK: mask[:, :old], CACHE: cache}
        if self.positions in signature.arguments:
            if (positions := own.get(self.positions)) is None:
                positions = self.made_up(self.positions, ids, mask, old)
            own[self.positions] = positions.expand(rows, -1)
        if KEPT in signature.arguments and not isinstance(kept := own.get(KEPT, 0), Tensor):
            own[KEPT] = torch.arange(max(new - kept, 0) if kept else 0, new, device=ids.device)
        return own

    def result(self, own: Anything, cache: Cache | None, given: Mapping[str, Anything]) -> object:
        assert cache is not None
        theirs, wanted = _their_cache(given), given.get("use_cache")
        if theirs is not None:
            caches.write(self.unwrap(theirs), cache)
        elif getattr(self.facts.config, "use_cache", True) if wanted is None else wanted:
            theirs = self.wrap(caches.holding(cache.tensors))
        return super().result(self.with_cache(own, theirs), None, given)

    def with_cache(self, own: Mapping[str, Anything], theirs: Anything) -> dict[str, object]:
        return {**own, self.cache_name: theirs}

    def generator(self, module: nn.Module) -> Function:
        return self.shell(module, module, self.parameters - {"inputs_embeds"}).generate


def _their_cache(given: Mapping[str, Anything]) -> Anything:
    return next((given[name] for name in caches.NAMES if given.get(name) is not None), None)


def _empty(x: Input, ids: Tensor) -> Tensor:
    return ids.new_zeros(ids.shape[0], x.shape[1], 0, x.shape[3], dtype=x.dtype)
