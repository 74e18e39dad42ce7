"""More calibration text, which a language model writes itself.

Rounding to 4 bits fits thousands of numbers to each layer, so it gains from every further token.
"""

import torch

from qfx.data.batches import Batches
from qfx.data.calls import Call
from qfx.errors import progress
from qfx.ir.module import Module

_SAMPLES, _TIMES, _MOST_TOKENS = 128, 1.5, 2**16
_PROMPT, _LONGEST, _AT_ONCE, _IN_A_BATCH = 8, 128, 64, 8
_IDS = "input_ids"


def with_own_text(graph: Module, batches: Batches) -> Batches | None:
    """The first samples, and one and a half times as many tokens that continue pieces of them.

    None for any model but a decoder with a cache, and for data with hardly any tokens.
    """
    interface, names = graph.signature.interface, [x.name for x in graph.signature.inputs]
    if not (interface and graph.signature.state) or {*interface.plain} - {_IDS, "attention_mask"}:
        return None
    calls, pieces = list(batches.first(_SAMPLES, graph)), list[torch.Tensor]()
    for call in calls:
        given = dict(zip(names, graph.signature.flatten(call.args, call.kwargs), strict=False))
        ids = (
            given[_IDS][given["attention_mask"].bool()]
            if "attention_mask" in given
            else given[_IDS]
        )
        pieces += ids.flatten()[: ids.numel() // _PROMPT * _PROMPT].view(-1, _PROMPT)
    length = min(_LONGEST, interface.longest(_IDS) or _LONGEST)
    count = min(int(_TIMES * len(pieces) * _PROMPT), _MOST_TOKENS) // length
    if not count or length <= _PROMPT or "decoder_input_ids" in names:
        return None
    progress.info("Writing more calibration text")
    prompts = torch.stack(pieces)[torch.linspace(0, len(pieces) - 1, count).long()]
    with torch.random.fork_rng(devices=[prompts.device] * prompts.is_cuda):
        torch.manual_seed(0)
        texts = [_continued(graph, some, length) for some in prompts.split(_AT_ONCE)]
    return batches.like(
        [*calls, *(Call((), {_IDS: x}) for x in torch.cat(texts).split(_IN_A_BATCH))]
    )


@torch.no_grad()
def _continued(graph: Module, prompts: torch.Tensor, length: int) -> torch.Tensor:
    """By the model's own probabilities, whatever its `generation_config` would make of them."""
    filters = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    sizes = {"min_new_tokens": length - _PROMPT, "max_new_tokens": length - _PROMPT, "num_beams": 1}
    plain = {"do_sample": True, "return_dict_in_generate": False, "num_return_sequences": 1}
    mask = torch.ones_like(prompts)
    return graph.generate(prompts, attention_mask=mask, **filters, **sizes, **plain)
