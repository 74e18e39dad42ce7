"""Mixed precision: the specs that each node gets."""

import dataclasses
from collections.abc import Iterable, Mapping

from torch.fx import GraphModule, Node

from qfx.errors import Error
from qfx.ir.analysis.origin import Pattern, select
from qfx.ir.numbers.reasons import Cause, Reason
from qfx.ir.numbers.target import Repair, Specs
from qfx.ir.state import State
from qfx.targets import Target, get_target, repairs_for

Override = Target | str | None
Overrides = Mapping[Pattern, Override] | Mapping[str, Override]
"""From a pattern, as for `exclude`, to the target whose specs it gets, or to None for float."""


def resolved(overrides: Overrides | None) -> dict[Pattern, Target | None]:
    if not isinstance(overrides, Mapping | None):
        raise Error(
            f"`overrides` is a dict such as {{'head': 'cpu-w8', nn.Conv1d: None}}, "
            f"not {overrides!r:.80}."
        )
    return {key: None if x is None else get_target(x) for key, x in (overrides or {}).items()}


def with_specs(target: Target, other: Target) -> Target:
    """`target`, with the specs of `other`. Its rules for where Q/DQ pairs go stay."""
    if not (target.rules.mixes and other.rules.mixes):
        raise Error(
            f"The targets {target.name!r} and {other.name!r} cannot be mixed, since one of them "
            "has rules for the whole graph. In `overrides`, use None to keep modules in float."
        )
    specs = {field.name: getattr(other, field.name) for field in dataclasses.fields(Specs)}
    return dataclasses.replace(target, **specs)


def reason_for(repair: Repair) -> Reason:
    return Reason(Cause.QUALITY, f"the model's quality needs {repair.value}")


def _repaired(target: Target, repair: Repair) -> Target | Reason:
    if repair is Repair.BIAS and not target.activation:
        return target
    if repair is Repair.WIDER:
        table = target.embedding and (target.embedding.widened() or target.embedding)
        weight = target.weight.widened() or target.weight
        given = target.activation
        given = given.widened() if given and given.in_dynamic_blocks else given
        return dataclasses.replace(target, activation=given, weight=weight, embedding=table)
    other = repairs_for(target).get(repair)
    return with_specs(target, other) if other else reason_for(repair)


def choices(
    graph: GraphModule, target: Target, exclude: Iterable[Pattern], overrides: Overrides | None
) -> dict[Node, Target | Reason]:
    """Each node's target, or why it stays in float. The later override wins, and `exclude` last."""
    found: dict[Node, Target | Reason] = dict.fromkeys(graph.graph.nodes, target)
    for pattern, other in resolved(overrides).items():
        mixed = other and with_specs(target, other)
        for node, label in select(graph, [pattern], "overrides").items():
            why = Reason(Cause.EXCLUDED, f"`overrides` keeps {label!r} in float", label)
            found[node] = mixed or why
    for node, own in found.items():
        if isinstance(own, Target) and (repair := State(graph).repairs.get(node.name)):
            found[node] = _repaired(own, repair)
    for node, label in select(graph, exclude).items():
        found[node] = Reason(Cause.EXCLUDED, f"excluded by {label!r}", label)
    return found
