"""Every decoder of the installed transformers, through quantize, save, load, lower and generate.

usage: python -m bench.coverage.census [--jobs N] [--sample N] [NAME ...]

Each is built tiny, and runs in a process of its own. It prints the table of docs/models.md.
"""

import argparse
import collections
import concurrent.futures
import functools
import multiprocessing
import random
import tempfile
import textwrap
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import qfx
from bench.coverage import tiny
from qfx.errors import summary

SECONDS, TOKENS = 120, 12
LEAST_QUANTIZED = 0.9  # Of the multiply-adds by weights. The rest are such as choose experts.
MOST_ERROR = 0.02  # Of any token's logits. The weights lose nothing in 8 bits.

_BY_WEIGHTS = ("linear", "experts", "grouped_mm_fallback", "_grouped_mm")


class Outcome(NamedTuple):
    """`kind` is "whole", "slow", "refused", "wrong", "crashed" or "not built"."""

    kind: str
    reason: str = ""


def batch(rows: int, length: int, padded: int = 0) -> dict[str, torch.Tensor]:
    ids = torch.randint(3, tiny.WORDS, (rows, length), generator=torch.manual_seed(length))
    mask = torch.ones_like(ids)
    ids[0, :padded] = mask[0, :padded] = 0
    return {"input_ids": ids, "attention_mask": mask}


def logits_along(model: Any, prompt: dict[str, Any]) -> torch.Tensor:
    """Those of `generate`, which is made to follow one text, so that models can be compared."""
    text, seen = batch(len(prompt["input_ids"]), TOKENS)["input_ids"], []

    def follow(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        seen.append(scores.clone())
        return torch.zeros_like(scores).scatter(1, text[:, len(seen) - 1, None], 1)

    model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False, logits_processor=[follow])
    return torch.stack(seen, 1)


def error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """That of the worst token, relative to the logits' spread."""
    a, b = (x.nan_to_num(1e9, 0, 0) for x in (expected, actual))
    ratios = (a - b).std(-1) / a.std(-1).clamp(min=1e-9)
    return float(ratios.max())


@torch.no_grad()
def through_qfx(model: Any) -> Outcome:
    with warnings.catch_warnings(record=True) as caught, tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("always", qfx.Warning)
        graph = qfx.quantize(model, [batch(2, 10), batch(3, 14, 2)], target="cpu-w8", effort=0)
        qfx.save(graph, path := Path(folder) / "model.qfx")
        fast = qfx.lower(qfx.load(path))
        other = batch(1, 21)
        errors = [error(model(**other).logits, fast(**other).logits)]
        for prompt in (batch(1, 4), batch(3, 13, 3)):
            # A few models disagree with themselves, and then either of their ways will do.
            ways = (logits_along(model, prompt | {"use_cache": x}) for x in (True, False))
            gaps = map(functools.partial(error, actual=logits_along(fast, prompt)), ways)
            errors.append(first if (first := next(gaps)) < MOST_ERROR else next(gaps))
        layers = [x for x in qfx.inspect(graph).layers if x.op in _BY_WEIGHTS]
        counts = [(x.precision != "float") * x.multiply_adds for x in layers]
        share = sum(counts) / sum(x.multiply_adds for x in layers)
    if not max(errors) < MOST_ERROR:
        return Outcome("wrong", f"its logits are off by {max(errors):.0%}")
    said = [str(x.message) for x in caught if x.category is qfx.Warning]
    said += [f"Only {share:.0%} of its layers' work is quantized."] * (share < LEAST_QUANTIZED)
    return Outcome("slow", said[0]) if said else Outcome("whole")


def outcome_of(name: str) -> Outcome:
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            model = tiny.decoder(name)
    except Exception as problem:
        return Outcome("not built", summary(problem))
    try:
        return through_qfx(model)
    except qfx.Error as problem:
        return Outcome("refused", str(problem))
    except Exception as problem:
        return Outcome("crashed", summary(problem))


def _answer(name: str, pipe: Connection) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    pipe.send(outcome_of(name))


def apart(name: str) -> Outcome:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.coverage.tiny", "qfx.api", "qfx.bridges.transformers"])
    ours, theirs = context.Pipe(duplex=False)
    (process := context.Process(target=_answer, args=(name, theirs))).start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(SECONDS) else Outcome("crashed", "it timed out")
    except EOFError:
        return Outcome("crashed", "its process died")
    finally:
        process.kill()


def sample(count: int) -> list[str]:
    return sorted(random.Random(0).sample(tiny.names(), count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--jobs", type=int, default=torch.get_num_threads())
    parser.add_argument("--sample", type=int, help="so many, chosen with a fixed seed")
    options = parser.parse_args()
    names = options.names or (sample(options.sample) if options.sample else tiny.names())
    kinds = collections.defaultdict(list)
    print("| model type | outcome | reason |\n| --- | --- | --- |")
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        for name, (kind, reason) in zip(names, pool.map(apart, names), strict=True):
            kinds[kind].append(name)
            if kind != "whole":
                print(f"| {name} | {kind} | {textwrap.shorten(reason, 300)} |", flush=True)
    print(f"\nWhole: {', '.join(kinds['whole'])}.\n")
    print(", ".join(f"{len(found)} {kind}" for kind, found in kinds.items()))


if __name__ == "__main__":
    main()
