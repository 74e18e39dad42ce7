"""Choosing the fewest and cheapest changes to layers that bring a graph's error down."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch.fx import Node

from qfx.drivers.blame import Blame
from qfx.drivers.simulation import Simulation, Specs
from qfx.ir.analysis.served import is_served, may_have_bias, siblings
from qfx.ir.analysis.shapes import example_shape
from qfx.ir.edit import operand, value_of
from qfx.ir.numbers.spec import Spec
from qfx.ir.numbers.target import Repair, Target
from qfx.ir.roles import is_lookup, is_product, multiply_adds, role_of
from qfx.ir.state import State
from qfx.targets import repairs_for

_SHARE_OF_ANY = 0.002  # Each change costs so much of the model's time, however small its op is.
_MOST_IN_FLOAT = 0.75
_TIMES = {
    None: 0.0,
    Repair.PER_TOKEN: 0.3,
    Repair.WEIGHTS: 1.0,
    Repair.BIAS: 1.1,
    Repair.WIDER: 1.2,
    Repair.FLOAT: 3.0,
}
"""About how much each adds to a layer's time and size, over float's."""


class Move(NamedTuple):
    op: Node
    repair: Repair


@dataclasses.dataclass(frozen=True)
class Options:
    """The repairs that each op can have, and that the target's engine runs fast."""

    simulation: Simulation
    target: Target

    def of(self, op: Node) -> dict[Repair, Specs]:
        observers, found = self.simulation.observers, dict[Repair, Specs]()
        stored = operand(op, not is_lookup(op)) if is_product(op) or is_lookup(op) else None
        if stored not in observers or not self.simulation.is_weight(stored):
            return {Repair.FLOAT: Specs()}
        weight, given = observers[stored].spec, observers.get(operand(op))
        activation = given.spec if given and not is_lookup(op) else None
        corrects = role_of(op) == "linear" and value_of(stored).ndim == 2 and may_have_bias(op)
        if wider := weight.widened():
            blocks = activation and activation.in_dynamic_blocks and activation.widened()
            found[Repair.WIDER] = Specs(blocks or activation, wider)
        elif (
            not activation
            and corrects
            and State(self.simulation.graph).repairs.get(op.name) is not Repair.BIAS
        ):
            found[Repair.BIAS] = Specs(None, weight, corrected=True)
        elif activation and role_of(op) in ("linear", "matmul"):
            for repair, other in repairs_for(self.target).items():
                found[repair] = Specs(
                    other.activation, _along(other.weight, weight), repair is Repair.BIAS
                )
            if activation.per_token or self._steps_on_cpu:
                found.pop(Repair.PER_TOKEN, None)
            if not corrects:
                found.pop(Repair.BIAS, None)
        return found | {Repair.FLOAT: Specs()}

    @property
    def _steps_on_cpu(self) -> bool:
        """For one token at a time, finding its scale takes longer than the int8 kernel saves."""
        return self.target.on_cpu and bool(self.simulation.graph.signature.state)

    def together(self, op: Node) -> list[Node]:
        """Servers run these ops as one, so they get one repair."""
        return self._groups.get(op, [op])

    @functools.cached_property
    def _groups(self) -> dict[Node, list[Node]]:
        graph = self.simulation.graph
        experts = [op for op in self.simulation.ops if role_of(op) == "experts"]
        groups = [*siblings(graph.graph), experts] if is_served(graph) else []
        return {op: ops for ops in groups for op in ops if op in self.simulation.ops}

    def moves(self, blames: Mapping[Node, Blame]) -> Iterator[Move]:
        """In the order of the error that each removes for its cost."""
        groups = [[op for op in self.together(first) if op in blames] for first in blames]
        groups = list({ops[0]: ops for ops in groups}.values())
        work = {ops[0]: sum(multiply_adds(op, example_shape) for op in ops) for ops in groups}
        total = max(sum(work.values()), 1)
        sizes = {ops[0]: sum(map(self._weights_of, ops)) for ops in groups}
        blames = {ops[0]: _summed([blames[op] for op in ops]) for ops in groups}
        size = max(sum(sizes.values()), 1)
        chains = [
            (gain, index, Move(op, repair))
            for op, one in blames.items()
            for share in [max(work[op] / total, sizes[op] / size)]
            for index, (gain, repair) in enumerate(self._chain(one, share))
        ]
        in_float = 0
        for _, _, move in sorted(chains, key=lambda item: (-item[0], item[1])):
            added = work[move.op] * (move.repair is Repair.FLOAT)
            if in_float + added <= _MOST_IN_FLOAT * total:
                in_float += added
                yield move

    def _weights_of(self, op: Node) -> int:
        """A table costs no time in float, but it may be most of a file."""
        calls = (x for x in op.all_input_nodes if x in self.simulation.observers)
        return sum(value_of(x).numel() for x in calls if self.simulation.is_weight(x))

    def _chain(self, left: Blame, share: float) -> Iterator[tuple[float, Repair]]:
        """An op's repairs in turn, without those that a later one beats, each with its gain."""
        now, later = None, [x for x in left if x]
        while later:
            gains = {
                x: (left[now] - left[x]) / ((_TIMES[x] - _TIMES[now]) * (share + _SHARE_OF_ANY))
                for x in later
            }
            now = max(later, key=gains.__getitem__)
            if not gains[now] > 0:
                return
            yield gains[now], now
            later = later[later.index(now) + 1 :]


def _summed(blames: list[Blame]) -> Blame:
    shared = (key for key in blames[0] if all(key in one for one in blames))
    return {key: sum(one[key] for one in blames) for key in shared}


def _along(spec: Spec, own: Spec) -> Spec:
    return dataclasses.replace(spec, axis=own.axis)


def fewest(
    moves: list[Move], suffice: Callable[[Mapping[Node, Repair]], bool]
) -> dict[Node, Repair]:
    """The shortest start of the list that is enough, or else all. One or two often are."""
    low, high = 0, 1
    while high < len(moves) and not suffice(dict(moves[:high])):
        low, high = high, high * 4
    high = min(high, len(moves))
    while high - low > max(high // 8, 1):
        middle = (low + high) // 2
        low, high = (low, middle) if suffice(dict(moves[:middle])) else (middle, high)
    return dict(moves[:high])
