"""Rounding each expert's weights on the tokens that were routed to it."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from qfx.ir.edit import attribute, literal, operand
from qfx.ir.numbers.annotations import set_reason
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.reasons import Cause, Reason
from qfx.ir.ops.experts import EXPERTS, rows_for
from qfx.observers import make_observer
from qfx.observers.search import Search
from qfx.passes.recover.layers import Layer

Round = Callable[[Layer, Sequence[Tensor]], Compressed | None]
"""From a layer and its inputs to its weight, unless those are too few."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Expert(Layer):
    matrix: Tensor

    @property
    def weight(self) -> Tensor:
        return self.matrix


def expert_layers(graph: GraphModule) -> list[Layer]:
    found = graph.graph.find_nodes(op="call_function", target=EXPERTS)
    observed = (node for node in found if operand(node, 1).op == "call_module")
    return [Layer(node, attribute(graph, operand(node, 1)), None) for node in observed]


def round_each(layer: Layer, calls: Sequence[tuple[Tensor, Tensor]], compensated: Round) -> None:
    """`calls` are pairs of an input and the experts that its tokens chose."""
    values, ends, plain = [], [], []
    for expert, matrix in enumerate(layer.weight.chunk(literal(layer.node, 3))):
        (observer := make_observer(layer.observer.spec)).observe_once(matrix)
        observer.shared_peak = float(layer.observer.peak())
        rows = torch.cat([rows_for(expert, *call) for call in calls])
        rounded = compensated(_Expert(layer.node, observer, None, matrix), [rows])
        plain += [] if rounded else [expert]
        values.append(rounded.values() if rounded else observer.grid().quantize(matrix))
        ends.append(torch.stack(observer.range()))
    if isinstance(layer.observer, Search):
        layer.observer.ends = torch.cat(ends, 1)
    grid = layer.observer.grid()
    layer.set_rounded(Compressed(grid.format.pack(torch.cat(values)), layer.weight.shape, grid))
    if plain:
        why = f"calibration sent too few tokens to the experts {plain}, which are rounded plainly"
        set_reason(layer.node, Reason(Cause.UNCALIBRATED, why))
