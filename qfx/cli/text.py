"""Text as the command's data, and how well a language model predicts it."""

import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

from qfx.bridges.entry import check_transformers
from qfx.cli.models import Source
from qfx.data.batches import Batches
from qfx.data.calls import Call
from qfx.errors import Error, require, warn
from qfx.ir.types import Anything
from qfx.report.agreement import Agreement
from qfx.report.noise import paired_results


def read_lines(path: Path) -> list[str]:
    try:
        lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 ({error.reason}). Convert it.") from error
    if not lines:
        raise Error(f"{path} has no text. Put one sample on each line.")
    return lines


def reader(
    lines: list[str], source: Source, options: Namespace
) -> Callable[[Sequence[int]], dict[str, torch.Tensor]]:
    """From the numbers of some lines to a batch. An encoder-decoder gets each as its answer too."""
    config: Anything = getattr(source.model, "config", None)
    if not (name := options.tokenizer or source.tokenizer):
        example = getattr(config, "name_or_path", None) or "NAME"
        raise Error(f"Text needs a tokenizer. Pass --tokenizer {example!s:.200}, or --reference.")
    require("transformers", "Text")
    check_transformers()
    from qfx.bridges.transformers.hub import load_tokenizer

    tokenizer = load_tokenizer(name)
    limits = options.max_tokens, tokenizer.model_max_length
    longest = min(*limits, getattr(config, "max_position_embeddings", None) or math.inf)

    def read(indices: Sequence[int]) -> dict[str, torch.Tensor]:
        how = {"padding": len(indices) > 1, "truncation": True, "max_length": longest}
        batch = dict(tokenizer([lines[i] for i in indices], return_tensors="pt", **how))
        if can_generate(source.model):
            batch.pop("token_type_ids", None)
        if getattr(config, "is_encoder_decoder", False) and can_generate(source.model):
            batch["decoder_input_ids"] = batch["input_ids"].roll(1, 1)
            batch["decoder_input_ids"][:, 0] = config.decoder_start_token_id
        return batch

    return read


def can_generate(model: nn.Module) -> bool:
    return bool(getattr(model, "can_generate", bool)())


def tokenizer_for(source: Source, options: Namespace) -> object:
    """As it is, for a folder. Data that is not text needs none, so the model may lack one."""
    if not (name := options.tokenizer or source.tokenizer):
        return None
    from qfx.bridges.transformers.hub import load_tokenizer

    try:
        return load_tokenizer(name, padding=False)
    except Error as error:
        if options.tokenizer:
            raise
        warn(f"The folder has no tokenizer. {error}")
        return None


def is_decoder(model: Anything) -> bool:
    return can_generate(model) and not model.config.is_encoder_decoder


def next_token_scores(
    model: nn.Module, reference: nn.Module | None, batches: Batches
) -> dict[str, float]:
    """Perplexity is over the tokens that have one before them. The divergence is in nats."""
    count, sums, agreement = 0, dict[str, float](), Agreement.of(reference or model, model)
    results: Anything = paired_results(reference, model, batches)
    for call, expected, actual in results:
        ids: Anything = call.kwargs["input_ids"]
        scored = call.kwargs.get("attention_mask", torch.ones_like(ids))[:, 1:].bool()
        ours = actual.logits[:, :-1][scored].float().log_softmax(-1)
        answers = ids[:, 1:][scored][:, None]
        terms = {"perplexity": -ours.gather(1, answers)}
        if expected is not None:
            theirs = expected.logits[:, :-1][scored].float().log_softmax(-1)
            agreement.add(Call((), {}), {"logits": theirs[None]}, {"logits": ours[None]})
            terms["reference_perplexity"] = -theirs.gather(1, answers)
        count += len(answers)
        sums = {key: sums.get(key, 0) + float(x.sum()) for key, x in terms.items()}
    if not count:
        raise Error("No line has two tokens, so there is nothing to predict. Use longer lines.")
    means = {key: total / count for key, total in sums.items()}
    powers = {k: float(torch.tensor(x).exp()) for k, x in means.items() if "perplexity" in k}
    for score in agreement.scores:
        means |= {"kl_divergence": score.value, "top1_agreement": score.agreement or 0.0}
    return {"tokens": count, **means, **powers}
