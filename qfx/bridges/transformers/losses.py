"""The loss that a model gives for `labels`, which a graph for inference does not hold."""

import inspect
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from qfx.capturing.eval_mode import evaluating
from qfx.capturing.failure import quiet
from qfx.capturing.model import close, tolerance_for
from qfx.ir.types import Anything

IGNORED = -100
_TOKENS = 6


def _same_place(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, -2).float(), labels.flatten().to(logits.device))


RULES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "next token": lambda logits, labels: _same_place(logits, pad(labels, (-1, 1), value=IGNORED)),
    "same place": _same_place,
}


def decoder_inputs(config: Anything, labels: Tensor) -> Tensor:
    """For an encoder-decoder: the labels, after the token that it starts with."""
    shifted = pad(labels, (1, -1), value=config.decoder_start_token_id)
    return shifted.masked_fill(shifted == IGNORED, config.pad_token_id)


def found_in(model: Anything, cls: type[Anything], given: Mapping[str, Anything]) -> str | None:
    """The rule that gives the model's own loss on the first row, if one does."""
    if "labels" in given or "labels" not in inspect.signature(cls.forward).parameters:
        return None
    own = {name: x[:1] if isinstance(x, Tensor) and x.ndim else x for name, x in given.items()}
    if model.config.is_encoder_decoder:
        own.pop("decoder_attention_mask", None)
    elif own.keys() <= {"input_ids", "attention_mask", "token_type_ids"}:
        own = {name: x[:, -_TOKENS:] for name, x in own.items()}
    try:
        with evaluating(model), quiet(), torch.random.fork_rng(devices=[]):
            labels = (logits := model(**own, return_dict=True).logits).argmin(-1)
            labels[..., 2:3] = IGNORED
            if own.pop("decoder_input_ids", None) is not None:
                logits = model(**own, decoder_input_ids=decoder_inputs(model.config, labels)).logits
            loss = model(**own, labels=labels, return_dict=True).loss
            tolerance = tolerance_for(logits)
            return next(
                (k for k, f in RULES.items() if close(loss, f(logits, labels), tolerance)), None
            )
    except Exception:  # It has no logits, or takes other labels.
        return None
