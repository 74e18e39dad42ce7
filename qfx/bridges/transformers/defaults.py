"""What a model computes for an argument that a call leaves out.

A graph must be given each of its inputs. So each way in which models make one up is tried on the
model, and is used only if the model then gives the same results.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qfx.bridges.transformers import caches
from qfx.capturing.eval_mode import evaluating
from qfx.capturing.failure import quiet
from qfx.capturing.model import close, tolerance_for
from qfx.ir.calls.tree import tensors_in
from qfx.ir.types import Anything

Rule = Callable[[Tensor, Tensor, int, int], Tensor]
"""From the new tokens, the whole mask, the number of old tokens and the padding token."""


def _after_the_padding_token(ids: Tensor, mask: Tensor, old: int, pad: int) -> Tensor:
    return ((ids != pad).cumsum(1) + old) * (ids != pad) + pad


_FILLINGS: dict[str, Rule] = {
    "ones": lambda ids, mask, old, pad: torch.ones_like(mask),
    "zeros": lambda ids, mask, old, pad: torch.zeros_like(ids),
    "not padding": lambda ids, mask, old, pad: (ids != pad).to(ids.dtype),
}
_POSITIONS: dict[str, Rule] = {
    "count": lambda ids, mask, old, pad: torch.arange(
        old, old + ids.shape[1], device=ids.device
    ).expand_as(ids),
    "count the mask": lambda ids, mask, old, pad: (mask.cumsum(1) * mask - 1)[:, old:],
    "count after the padding token": _after_the_padding_token,
    "count the new tokens": lambda ids, mask, old, pad: torch.ones_like(ids).cumsum(1) - 1,
}
RULES = _FILLINGS | _POSITIONS
_CANDIDATES = {
    "attention_mask": ("ones", "not padding"),
    "token_type_ids": ("zeros",),
    "position_ids": tuple(_POSITIONS),
}
USUAL = {name: rules[0] for name, rules in _CANDIDATES.items()}
_TOKENS, _OLD = 6, 4


def own_model(model: Anything) -> Anything:
    """The library's model, also inside a wrapper of PEFT's."""
    return model if isinstance(model, PreTrainedModel) else model.get_base_model()


def padding_token(config: Anything) -> int:
    pad = getattr(config, "pad_token_id", None)
    return pad if isinstance(pad, int) else -1


def found_in(
    model: Anything, given: Mapping[str, Anything], prefix: str = "", cache: str | None = None
) -> dict[str, str]:
    """The rule for each argument that has one, of those whose names start with `prefix`.

    `cache` is the argument for the model's cache, if the graph is to have that.
    """
    ids, parameters = (
        given.get(f"{prefix}input_ids"),
        inspect.signature(own_model(model).forward).parameters,
    )
    has_cache = any(given.get(name) is not None for name in caches.NAMES)
    if has_cache or not (isinstance(ids, Tensor) and ids.ndim == 2):
        return {f"{prefix}attention_mask": "ones"}
    probe, found = _Probe(model, given, prefix, cache), {}
    for name, rules in _CANDIDATES.items():
        if prefix + name in parameters and (expected := probe(name, None)):
            # Attention takes another kernel without a mask. The others change no arithmetic.
            fits = (x for x in rules if _alike(expected, probe(name, x), name != "attention_mask"))
            if rule := next(fits, None):
                found[prefix + name] = rule
    return found


def _alike(expected: Sequence[Tensor], actual: Sequence[Tensor], exactly: bool) -> bool:
    pairs = zip(expected, actual, strict=False)
    same = all(close(a, b, 0 if exactly else tolerance_for(a)) for a, b in pairs)
    return same and len(expected) == len(actual)


class _Probe:
    """Calls the model on the first row, with a padding token in it and a gap in its mask."""

    def __init__(
        self, model: Anything, given: Mapping[str, Anything], prefix: str, cache: str | None
    ) -> None:
        self._model, self._prefix, self._cache = model, prefix, cache
        self._pad, ids = padding_token(model.config), given[prefix + "input_ids"]
        own = ["use_cache", *(prefix + name for name in ("input_ids", *_CANDIDATES))]
        self._others = {
            name: x[:1] if torch.is_tensor(x) and x.shape[:1] == ids.shape[:1] else x
            for name, x in given.items()
            if name not in own
        }
        tied = not prefix and tensors_in(self._others)  # As images and labels are to the tokens.
        self._ids = ids[:1].clone() if tied else ids[:1].repeat(1, _TOKENS)[:, :_TOKENS]
        self._ids[:, 0] = self._pad if self._pad >= 0 else self._ids[:, 0]
        self._mask = torch.ones_like(self._ids)
        self._mask[:, 1:2] = 0

    def __call__(self, name: str, rule: str | None) -> list[Tensor]:
        """The results with an argument left out, or made by a rule. Empty, if the model fails."""
        try:
            with evaluating(self._model), quiet(), torch.random.fork_rng(devices=[]):
                if not self._cache:
                    return self._results(self._step(name, rule, 0, None, {}))
                first = self._step(name, rule, 0, _OLD, {"use_cache": True})
                state = {"use_cache": True, self._cache: first[self._cache]}
                return self._results(first) + self._results(
                    self._step(name, rule, _OLD, None, state)
                )
        except Exception:  # Then it has no such rule, and a call must give the argument.
            return []

    def _step(
        self, name: str, rule: str | None, old: int, end: int | None, more: dict[str, object]
    ) -> Anything:
        ids, mask = self._ids[:, old:end], self._mask[:, :end]
        own = {"input_ids": ids} | ({} if name == "attention_mask" else {"attention_mask": mask})
        own |= {name: RULES[rule](ids, mask, old, self._pad)} if rule else {}
        return self._model(**self._others | {self._prefix + k: x for k, x in own.items()} | more)

    @staticmethod
    def _results(output: Anything) -> list[Tensor]:
        items = output.values() if isinstance(output, Mapping) else output
        return [x for x in items if torch.is_tensor(x)]
