"""Choosing among the forms of a program by timing them on this machine."""

import dataclasses
import functools
import hashlib
import json
import statistics
from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor
from torch.fx import GraphModule

from qfx.converters.table import dry_run
from qfx.engines.base import Engine
from qfx.engines.cache import cached
from qfx.engines.timing import interleaved
from qfx.engines.verify import is_constant, unexplained_sqnr
from qfx.errors import muted, progress
from qfx.ir.types import Anything

_ROUNDS, _SECONDS = 7, 0.04
_LEAST_GAIN = 1.02  # In three rounds of four, so that noise does not choose.


class Trial(Protocol):
    """A part on one engine."""

    failure: str | None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]: ...


def tuned(
    engine: Engine, part: GraphModule, inputs: Sequence[Tensor], start: Callable[[Engine], Trial]
) -> tuple[Engine, Engine] | None:
    """The engine's usual form and its fastest, if it has several.

    Each change in turn is timed against the best so far, and stays if it is faster and right.
    """
    exact = all(map(is_constant, inputs))  # A warm-up cannot show what more rounding would cost.
    forms = engine.forms(part, exact)
    changes: dict[str, Callable[[Engine], Engine]] = {
        name: functools.partial(_with, **options) for name, options in forms.items()
    }
    for rival in engine.rivals:
        whole = not dry_run(part, rival.builder())[0]
        if whole and rival.slow_layers(part).keys() <= engine.slow_layers(part).keys():
            changes[repr(rival)] = functools.partial(_instead, rival)

    def trial(form: Engine) -> Trial | None:
        """Nothing of a trial is kept on disk."""
        one = start(_with(form, verify=False, cache_dir=None))
        one(*inputs)
        return None if one.failure else one

    @muted()
    def search() -> tuple[list[str], bytes]:
        form, best, kept = first, trial(first), list[str]()
        for name, change in changes.items():
            progress.info("Timing %s", name)
            other = trial(change(form))
            faster = other and (best is None or _is_faster(other, best, inputs))
            if faster and other and unexplained_sqnr(part, inputs, other(*inputs)) is None:
                form, best, kept = change(form), other, [*kept, name]
        return kept, json.dumps(kept).encode()

    first = _with(engine, tune=False, rivals=())
    if not changes:
        return None
    if entry := first.cache_entry(part):
        tried = hashlib.sha256(repr([entry[1], *changes]).encode()).hexdigest()
        names = cached(entry[0], f"{tried}.tuned", search, json.loads)
    else:
        names = search()[0]
    return first, functools.reduce(lambda form, name: changes[name](form), names, first)


def _is_faster(new: Trial, old: Trial, inputs: Sequence[Tensor]) -> bool:
    calls = {"new": functools.partial(new, *inputs), "old": functools.partial(old, *inputs)}
    times = interleaved(calls, rounds=_ROUNDS, seconds=_SECONDS)
    gains = (before / after for after, before in zip(*times.values(), strict=True))
    return statistics.quantiles(gains)[0] > _LEAST_GAIN


def _with(engine: Anything, **options: object) -> Engine:
    """Options that the engine does not have are left out."""
    known = {field.name for field in dataclasses.fields(engine)}
    return dataclasses.replace(engine, **{k: x for k, x in options.items() if k in known})


def _instead(rival: Engine, _: Engine) -> Engine:
    return _with(rival, tune=False, rivals=())
