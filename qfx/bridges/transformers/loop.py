"""Greedy search and sampling with nothing between two tokens but the choice.

The library still reads the options, and makes the filters and the criteria for stopping.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationMixin, MaxLengthCriteria

from qfx.bridges.transformers import caches, threads
from qfx.bridges.transformers.caches import Past
from qfx.bridges.transformers.model import is_empty
from qfx.engines import Lowered
from qfx.ir.calls.cache import Cache
from qfx.ir.types import Anything

_HOOKS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_sample")
_KNOWN = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *caches.NAMES}
_OPTIONS = ("return_dict_in_generate", "output_attentions", "output_hidden_states")
_BETWEEN_WAITS = 16  # Tokens that a GPU may run ahead, before the host asks whether the text ended.


def suits(cls: type) -> bool:
    """Whether a model leaves its steps to the library."""
    own = (inspect.getattr_static(cls, name) for name in _HOOKS)
    return all(x is vars(GenerationMixin)[name] for x, name in zip(own, _HOOKS, strict=True))


def is_plain(config: Anything, given: Mapping[str, object]) -> bool:
    others = {name for name, x in given.items() if not is_empty(x)} - _KNOWN
    asks = any(getattr(config, name) for name in (*_OPTIONS, "prefill_chunk_size", "is_assistant"))
    return not (others or asks or config.cache_implementation) and bool(given.get("use_cache"))


class Steps:
    """The logits after a prompt, and then after each token."""

    def __init__(self, module: Lowered, ids: Tensor, given: Mapping[str, Anything]) -> None:
        self._module, self._signature = module, module.signature
        self._interface = cast("Anything", module.signature.interface)
        known = {name: given.get(name) for name in ("attention_mask", "position_ids")}
        kept = {"logits_to_keep": 1} if "logits_to_keep" in self._signature.arguments else {}
        own = self._interface.arguments({"input_ids": ids, **known, **kept}, self._signature)
        self._mask, self._positions = own["attention_mask"], own.get("position_ids")
        self._ones, self._first = torch.ones_like(ids[:, :1]), ids.new_zeros(1)
        self._past = Past(own.pop("cache"), 0, 0)
        self.limit = self._interface.longest("input_ids")
        self._names = [name for name in self._signature.arguments if name != "cache"]
        self._logits = self._signature.result.paths("").index(".logits")
        self.logits = self._run(own, ids.shape[1], checked=True)

    def take(self, token: Tensor) -> None:
        past = self._past = self._past.trimmed(self._interface.facts.form)
        self._interface.check_length("input_ids", past.seen + 1)
        own = {"input_ids": token, "attention_mask": self._ones, "past_mask": self._mask}
        own["logits_to_keep"] = self._first
        if "window_mask" in self._names:
            own["window_mask"] = self._mask[:, past.seen - past.kept :]
        if self._positions is not None:
            own["position_ids"] = self._positions = self._positions[:, -1:] + 1
        self.logits = self._run(own, 1, checked=False)
        self._mask = torch.cat([self._mask, self._ones], 1)

    def _run(self, own: Mapping[str, Tensor], count: int, checked: bool) -> Tensor:
        cache: Cache = self._past.cache
        outputs = self._module.step([own[name] for name in self._names], cache, checked)
        self._past = Past(cache, self._past.seen + count, self._past.kept + count)
        return outputs[self._logits][:, -1]


@torch.no_grad()
def sample(
    steps: Steps,
    ids: Tensor,
    filters: Sequence[Anything],
    criteria: Anything,
    config: Anything,
    streamer: Anything,
) -> Tensor:
    ends = [x.eos_token_id.to(ids.device) for x in criteria if type(x) is EosTokenCriteria]
    others = [x for x in criteria if type(x) not in (EosTokenCriteria, MaxLengthCriteria)]
    pad = config._pad_token_tensor.to(ids.device) if ends else None
    going, length = torch.ones_like(ids[:, :1], dtype=torch.bool), ids.new_full((), ids.shape[1])
    waits = not _runs_ahead(steps.logits) or streamer is not None or others
    while True:
        token = _chosen(steps.logits.to(ids.device), ids, filters, config.do_sample)
        token = token if pad is None or len(ids) == 1 else token.where(going, pad)
        ids, length = torch.cat([ids, token], 1), length if waits else length + going.any()
        for end in ends:
            going &= (token != end).all(1, keepdim=True)
        for criterion in others:
            going &= ~torch.as_tensor(criterion(ids, None), device=ids.device).reshape(-1, 1)
        if streamer is not None:
            streamer.put(token[:, 0].cpu())
        due = waits or ids.shape[1] % _BETWEEN_WAITS == 0 or ids.shape[1] > (steps.limit or 2**62)
        if ids.shape[1] >= (criteria.max_length or 2**62) or (due and not going.any()):
            break
        threads.release()
        steps.take(token)
    if streamer is not None:
        streamer.end()
    return ids if waits else ids[:, : int(length)]


def _runs_ahead(logits: Tensor) -> bool:
    return not logits.is_cpu


def _chosen(logits: Tensor, ids: Tensor, filters: Sequence[Anything], samples: bool) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32 and not (filters or samples):
        return torch.from_numpy(logits.numpy().argmax(-1, keepdims=True))
    threads.hold(logits)
    scores = logits.float()
    for one in filters:
        scores = one(ids, scores)
    return torch.multinomial(scores.softmax(-1), 1) if samples else scores.argmax(-1, keepdim=True)
