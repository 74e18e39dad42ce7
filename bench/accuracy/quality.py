"""What the default check and its repairs do to pretrained models' quality and speed.

usage: python -m bench.accuracy.quality FOLDER [MODEL ...]

The folder keeps the quantized files, and a file that is there stays. Speech needs espeak-ng.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn

import qfx
from bench.accuracy import tasks
from bench.speed.contenders import make_nncf
from qfx.drivers.recipes import Recipe
from qfx.engines.timing import interleaved

ROUNDS, TOKENS = 9, 24


class Positional(nn.Module):
    """One call without a cache, as a function of tensors, for NNCF."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.options = {"use_cache": False} if model.can_generate() else {}

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


def nncf_call(task: tasks.Task, folder: Path) -> Callable[[], object]:
    """Its ranges do not change its speed, so the timed batch calibrates it."""
    inputs = tuple(task.timed.values())
    run = make_nncf(Positional(task.model, list(task.timed)), inputs, True, folder / "nncf.xml")[0]
    return functools.partial(run, *inputs)


def graphs(name: str, task: tasks.Task, folder: Path) -> dict[str, Any]:
    default = functools.partial(qfx.quantize, task.model, task.calibration)
    makers = {"": default}
    found = {}
    for suffix in ("", "-unrepaired", "-w8"):
        if suffix == "-unrepaired" and qfx.inspect(found[""]).verdict.repaired:
            makers[suffix] = mock.patch.object(Recipe, "run", Recipe.unchecked)(default)
        elif suffix == "-w8" and "KL" in task.measure:
            makers[suffix] = functools.partial(default, target="cpu-w8", effort=0)
        if suffix in makers:
            if not (path := folder / f"{name}{suffix}.qfx").exists():
                qfx.save(makers[suffix](), path)
            found[suffix] = qfx.load(path)
    return {suffix[1:] or "qfx": graph for suffix, graph in found.items()}


def ratios(calls: dict[str, Callable[[], object]], count: int = 1) -> str:
    """qfx's milliseconds, and each other's time over that."""
    times = interleaved(calls, rounds=ROUNDS)
    own = times.pop("qfx")
    over = {k: statistics.median(map(float.__truediv__, x, own)) for k, x in times.items()}
    others = (f"{name} {ratio:.2f}×" for name, ratio in over.items())
    return ", ".join([f"{statistics.median(own) * 1e3 / count:.1f} ms", *others])


@torch.no_grad()
def report(name: str, folder: Path) -> None:
    task = tasks.load(name)
    made = graphs(name, task, folder)
    fast = {key: qfx.lower(graph) for key, graph in made.items()}
    judged = fast | ({"float": task.model} if "word" in task.measure else {})
    print(f"{name}: {qfx.inspect(made['qfx']).verdict}")
    print(f"  {task.measure}:", ", ".join(f"{k} {task.judge(x):.4f}" for k, x in judged.items()))
    calls = {key: functools.partial(x, **task.timed) for key, x in fast.items()}
    for call in [*calls.values()] * 12:  # A shape that recurs gets a program of its own.
        call()
    for one in fast.values():
        one.wait()
    calls |= {"nncf": nncf_call(task, folder), "float": functools.partial(task.model, **task.timed)}
    print("  a call:", ratios(calls), flush=True)
    if "w8" in fast:
        options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
        start = task.timed["input_ids"][:, :1]
        steps = {key: functools.partial(x.generate, start, **options) for key, x in fast.items()}
        print("  a token:", ratios(steps, TOKENS), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(tasks.TASKS))
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    transformers.logging.set_verbosity_error()
    for name in options.models:
        report(name, options.folder)


if __name__ == "__main__":
    main()
