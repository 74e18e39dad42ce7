"""Timing contenders against each other."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

# An engine's threads spin for a while after a call, and would slow the next contender.
_PAUSE = 0.05
LEAST_GAIN = 1.02
"""What tuning asks of a change, so that noise does not choose."""


@torch.no_grad()
def interleaved(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 3, seconds: float = 0.1
) -> dict[str, list[float]]:
    """Each contender's median seconds per call, in each round. They take turns in every round."""
    medians: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(_PAUSE)
            _timed(call)
            times = [_timed(call)]
            while sum(times) < seconds and len(times) < 1000:
                times.append(_timed(call))
            medians[name].append(statistics.median(times))
    return medians


def _timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start
