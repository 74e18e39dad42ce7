"""Meeting an accuracy budget by widening the cheapest set of layers, or keeping them in float."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from qfx.capturing.eval_mode import evaluating
from qfx.data.batches import Batches, Call, Data
from qfx.errors import Error
from qfx.ir.analysis.origin import name_of
from qfx.ir.module import Module
from qfx.ir.numbers import qdq
from qfx.ir.numbers.annotations import reason_of, set_reason
from qfx.ir.numbers.reasons import Cause, Reason
from qfx.report.agreement import Agreement
from qfx.report.layers import layer_errors
from qfx.report.noise import paired_results

_HELD_OUT = 4  # One batch in this many is for evaluation, and is not calibrated on.
_RANKING_SAMPLES = 4
_WIDER_GAIN = 100  # About how much less noise 8 bits in channels have than 4 in blocks.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """How much accuracy may be lost. Give `sqnr`, `kl`, `cosine`, or `metric` and `drop`.

    Attributes:
        sqnr: The lowest SQNR of the outputs against the float model's, in dB.
        kl: The highest KL divergence of logits from the float model's, in nats.
        cosine: The lowest mean cosine of embeddings with the float model's.
        metric: Your own score of a model, on your own data. Higher is better.
        drop: By how much that score may fall below the float model's.
        data: Batches on which to rank the layers and measure those. By default a quarter of the
            calibration data, which is then not used for calibration.
    """

    sqnr: float | None = None
    kl: float | None = None
    cosine: float | None = None
    metric: Callable[[nn.Module], float] | None = None
    drop: float | None = None
    data: Data | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        limits = [x for x in (self.sqnr, self.kl, self.cosine, self.drop) if x is not None]
        if len(limits) != 1 or (self.metric is None) != (self.drop is None):
            raise Error(
                "A Budget takes either `sqnr`, `kl` or `cosine`, or both `metric` and `drop`."
            )
        if not math.isfinite(limits[0]) or min(self.drop or 0, self.kl or 0) < 0:
            raise Error("A Budget's limit must be finite, and its `kl` or `drop` not negative.")

    def bound(self) -> tuple[str, float, int]:
        """The measure, its limit, and -1 if less of it is better."""
        given = {"SQNR": self.sqnr, "KL divergence": self.kl, "cosine": self.cosine}
        found = ((name, x) for name, x in given.items() if x is not None)
        name, limit = next(found, ("score", self.drop or 0.0))
        return name, limit, 1 if self.kl is None else -1


def split(batches: Batches) -> tuple[Batches, Batches]:
    """The batches for calibration, and those for evaluation. If there are few, each is split."""
    if len(list(itertools.islice(batches, _HELD_OUT))) == _HELD_OUT:
        return batches.like(_Every(batches, False)), batches.like(_Every(batches, True))
    calls = list(batches)
    if sum(call.size() for call in calls) < 2:
        raise Error("A budget is judged on data that set no range. Pass two samples or more.")
    if min(call.size() for call in calls) < 2:
        return batches.like(calls[:-1]), batches.like(calls[-1:])
    cuts = [(call, call.size() - max(call.size() // _HELD_OUT, 1)) for call in calls]
    calibration = [call.rows(slice(cut)) for call, cut in cuts]
    held_out = [call.rows(slice(cut, None)) for call, cut in cuts]
    return batches.like(calibration), batches.like(held_out)


@dataclasses.dataclass(frozen=True)
class _Every:
    batches: Batches
    held_out: bool

    def __iter__(self) -> Iterator[Call]:
        numbered = enumerate(self.batches, 1)
        return (call for i, call in numbered if (i % _HELD_OUT == 0) == self.held_out)


class Concession(NamedTuple):
    """A layer goes to the next wider format, or else to float."""

    name: str
    wider: bool


def meet(
    budget: Budget,
    model: nn.Module,
    held_out: Batches,
    quantize: Callable[[Sequence[str], Sequence[str]], Module],
) -> Module:
    """The cheapest graph found that meets the budget.

    `quantize` takes the layers to keep in float, and those to widen. Bisection finds how many of
    the ranked concessions are needed. Those that the last one has made needless are then left out.
    """
    score = functools.partial(_score, budget, model, held_out)
    what, limit, sign = budget.bound()
    floor = sign * limit if budget.metric is None else score(model) - limit
    best = -math.inf

    def attempt(made: Sequence[Concession]) -> tuple[Module, bool]:
        nonlocal best
        names = [x.name for x in made if not x.wider]
        graph = quantize(names, [x.name for x in made if x.wider])
        reached = score(graph)
        best = max(best, reached)
        for node in graph.graph.nodes:
            if (reason := reason_of(node)) and reason.pattern in names:
                set_reason(node, Reason(Cause.BUDGET, "the accuracy budget needs it in float"))
        return graph, reached >= floor

    graph, met = attempt([])
    if met:
        return graph
    gains = _ranked(model, graph, held_out)
    ranked = list(gains)
    fails, meets, found = 0, len(ranked) + 1, None
    while meets - fails > 1:
        count = (fails + meets) // 2
        graph, met = attempt(ranked[:count])
        fails, meets, found = (fails, count, graph) if met else (count, meets, found)
    if found is None:
        raise Error(
            f"The budget cannot be met: its {what} must reach {sign * floor:.4g}, and with all "
            f"layers but one in float the best is {sign * best:.4g}. Allow more loss, or keep the "
            "model in float."
        )
    *others, last = ranked[:meets]
    spare = gains[last]
    needed = [last]
    for one in reversed(others):
        spare -= gains[one]
        needed += [one] if spare < 0 else []
    graph, met = attempt(needed) if len(needed) < meets else (found, True)
    return graph if met else found


def _ranked(model: nn.Module, graph: Module, held_out: Batches) -> dict[Concession, float]:
    """The noise that each would remove. Widening comes first, by the gain for each multiply-add."""
    noise, cost = collections.defaultdict[str, float](float), collections.Counter[str]()
    calls = list(held_out.first(_RANKING_SAMPLES, graph))
    sample = joined if (joined := Call.joined(calls)).fits(graph) else calls[0]
    for layer in layer_errors(model, graph, sample):
        noise[layer.name] += 10 ** (-layer.sensitivity / 10)
        cost[layer.name] += layer.multiply_adds
    packed = (x for x in graph.graph.nodes if qdq.is_dequantize(x) and qdq.format_in(x).packed)
    narrow = {name_of(user) for x in packed for user in x.users}.intersection(noise)
    gains = {Concession(name, True): noise[name] for name in sorted(narrow)}
    noise.update({name: noise[name] / _WIDER_GAIN for name in narrow})
    # One layer must stay quantized, and the quietest is the one that most budgets can bear.
    leaves = (name for name in noise if not _holds_others(name, list(noise)))
    quietest = min(leaves, key=noise.__getitem__, default="")
    others = [name for name in noise if name != quietest and not quietest.startswith(f"{name}.")]
    gains |= {Concession(name, False): noise[name] for name in others}
    return {
        x: gains[x] for x in sorted(gains, key=lambda x: (not x.wider, -gains[x] / cost[x.name]))
    }


def _holds_others(name: str, names: Sequence[str]) -> bool:
    return any(other.startswith(f"{name}.") for other in names)


def _score(budget: Budget, model: nn.Module, held_out: Batches, module: nn.Module) -> float:
    if budget.metric is not None:
        with evaluating(module):
            return float(budget.metric(module))
    agreement, (what, _, sign) = Agreement.of(model, module), budget.bound()
    for call, expected, actual in paired_results(model, module, held_out):
        agreement.add(call, expected, actual)
    found = [agreement.sqnr] * (what == "SQNR") or [
        x.value for x in agreement.scores if x.measure == what
    ]
    if not found or None in found:
        kinds = ", ".join(f"{x.output} by {x.measure}" for x in agreement.scores) or "none"
        raise Error(f"No output has a {what}. These are judged: {kinds}. Use that, or `metric`.")
    return min(sign * x for x in found if x is not None)
