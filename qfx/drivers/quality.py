"""Checking a quantized graph on held-out samples, and repairing it if it falls short."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.fx import Node

from qfx.data.calls import Call, Parameters
from qfx.drivers.blame import blame
from qfx.drivers.repairs import Options, fewest
from qfx.drivers.simulation import Simulation, Specs, result_of
from qfx.errors import muted, progress, warn
from qfx.ir.edit import is_random
from qfx.ir.module import Module
from qfx.ir.numbers.target import Repair
from qfx.ir.state import State
from qfx.passes import distributed
from qfx.passes.base import observers
from qfx.passes.quantize.held_out import HeldOut
from qfx.report.agreement import Agreement
from qfx.report.measures import Score, Verdict, endings, leniency_for

Repairs = Mapping[str, Repair]
"""By the names of nodes, which are the same each time that a recipe runs."""
Prepare = Callable[[Repairs], tuple[Module, HeldOut]]

_AIMS = 0.5, 0.3, 0.1
"""Of the limit, in each round, since quantizing again and other data change the error a little."""
_ROOM = 2**30


def checked(graph: Module | None, prepare: Prepare, sharded: bool) -> Module:
    """The calibrated graph, with a verdict among its notes, and any repairs that it needs.

    It is judged against `graph`, or with None against itself in float.
    """
    prepared, held_out = prepare({})
    if not State(prepared).observed or any(map(is_random, prepared.graph.nodes)):
        return prepared
    progress.info("Checking the result")
    trial = _Trial(
        graph, prepared, held_out, leniency_for(x.spec.format for x in observers(prepared))
    )
    first = score = distributed.gathered(trial.worst({}), sharded)[0]
    best, repairs = (trial, score, 0), dict[str, Repair]()
    for aim in _AIMS if State(prepared).rules.mixes else ():
        if score is None or score.passes:
            break
        progress.info("Finding the layers to repair")
        if not (more := distributed.gathered(trial.repairs(aim), sharded)[0]):
            break
        repairs |= more
        with muted():
            trial = _Trial(graph, *prepare(dict(repairs)), trial.leniency)
        score = distributed.gathered(trial.worst({}), sharded)[0]
        if score and best[1] and score.strain < best[1].strain:
            best = trial, score, len(repairs)
    trial, score, count = best
    if first and score:
        _record(trial, first, score, count)
    return trial.prepared


def _record(trial: "_Trial", first: Score, last: Score, repaired: int) -> None:
    samples = sum(call.size() for call in trial.held_out.calls)
    apart = bool(trial.held_out.without) or all(x.frozen for x in observers(trial.prepared))
    Verdict(last, first.value, repaired, samples, apart).keep(trial.prepared)
    if not last.passes:
        warn(
            f"The quantized model falls short: {last}, on {samples} of the calibration samples. "
            "No repair that keeps it quantized was enough. Check it with `qfx.compare`, calibrate "
            "on more real data, or use a target with more bits."
        )


@dataclasses.dataclass
class _Trial:
    graph: Module | None
    prepared: Module
    held_out: HeldOut
    leniency: float

    @functools.cached_property
    def _simulation(self) -> Simulation:
        return Simulation(self.prepared, self.held_out)

    @functools.cached_property
    def _expected(self) -> list[object]:
        if self.graph is None:
            return list(map(self._simulation.in_float, self.held_out.calls))
        with torch.no_grad():
            return [result_of(self.graph, call) for call in self.held_out.calls]

    def _agreement(self) -> Agreement:
        graph = self.prepared if self.graph is None else self.graph
        return Agreement(Parameters.of(graph), endings(graph), self.leniency, varying=True)

    def worst(self, spared: Mapping[Node, Specs]) -> Score | None:
        agreement = self._agreement()
        for call, expected in zip(self.held_out.calls, self._expected, strict=True):
            agreement.add(call, expected, self._simulation.result(call, spared))
        return agreement.worst

    def repairs(self, aim: float) -> dict[str, Repair]:
        target = State(self.prepared).target
        assert target is not None
        self._simulation.room = _ROOM
        options = Options(self._simulation, target)
        specs = {op: options.of(op) for op in self._simulation.ops}
        generator, agreement = torch.Generator().manual_seed(0), self._agreement()

        def probed(call: Call, result: object) -> Tensor:
            return agreement.probed(call, result, generator)

        def each(chosen: Mapping[Node, Repair]) -> dict[Node, Repair]:
            pairs = ((op, x) for first, x in chosen.items() for op in options.together(first))
            return {op: repair for op, repair in pairs if op in specs}

        def suffice(chosen: Mapping[Node, Repair]) -> bool:
            score = self.worst({op: specs[op][repair] for op, repair in each(chosen).items()})
            return score is None or score.strain <= aim

        moves = options.moves(blame(self._simulation, self.held_out.calls, specs, probed))
        chosen = each(fewest(list(moves), suffice))
        del self._simulation  # With the weights that it kept.
        return {op.name: repair for op, repair in chosen.items()}
