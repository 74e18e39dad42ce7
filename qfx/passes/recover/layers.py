"""What the recovery passes share: a calibrated graph's layers."""

import dataclasses
import functools
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.ir.edit import add_constant, attribute, constant_of
from qfx.ir.grid import Grid
from qfx.ir.origin import name_of
from qfx.ir.roles import role_of
from qfx.observers import Observer
from qfx.passes.quantize import uncalibrated


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A conv or linear layer between observers, with a constant weight and bias."""

    node: Node
    observer: Observer
    grid: Grid
    input_grid: Grid

    @property
    def input(self) -> Any:
        return self.node.args[0]

    @property
    def weight(self) -> Tensor:
        return observed_constant(self.node.args[1])

    @property
    def groups(self) -> Any:
        return self.node.args[6] if role_of(self.node) == "conv" else 1

    def window(self) -> list[tuple[int, ...]]:
        """A conv's kernel size, stride, padding and dilation on each axis."""
        options: Any = self.node.args[3:6]
        sizes = enumerate(self.weight.shape[2:])
        return [(size, *(option[i % len(option)] for option in options)) for i, size in sizes]

    def set_weight(self, weight: Tensor) -> None:
        observed: Any = self.node.args[1]
        observed.update_arg(0, add_constant(observed, f"{name_of(self.node)}.rounded", weight))

    def shift_bias(self, shift: Tensor) -> None:
        old: Any = self.node.args[2]
        bias = shift.to(self.weight.dtype) + (0 if old is None else observed_constant(old))
        reader, position = (old, 0) if old and old.op == "call_module" else (self.node, 2)
        reader.update_arg(position, add_constant(reader, f"{name_of(self.node)}.bias", bias))


def observed_constant(node: Any) -> Any:
    """The tensor that a node reads, perhaps through an observer. None if it varies."""
    module = attribute(node.graph.owning_module, node) if node.op == "call_module" else None
    return constant_of(node.args[0] if isinstance(module, Observer) else node)


def layers(graph: GraphModule) -> list[Layer]:
    found, grid_of = [], functools.cache(Observer.grid)
    in_float = uncalibrated.find(graph).layers
    for node in graph.graph.nodes:
        if role_of(node) not in ("conv", "linear") or node in in_float:
            continue
        x, weight, bias = node.args[:3]
        if x.op == weight.op == "call_module" and getattr(observed_constant(weight), "ndim", 0) > 1:
            shared = bias is not None and bias.op == "call_module" and len(bias.users) > 1
            if bias is None or (observed_constant(bias) is not None and not shared):
                observer = attribute(graph, weight)
                found.append(Layer(node, observer, grid_of(observer), grid_of(attribute(graph, x))))
    return found


def rounded(x: Tensor, grid: Grid) -> Tensor:
    """DQ(Q(x)) in float32, without making the integers."""
    shape = [-1 if axis == grid.axis else 1 for axis in range(x.ndim)]
    scale, zero_point = (t.to(x.device).reshape(shape) for t in (grid.scale, grid.zero_point))
    bounds: Any = grid.qmin - zero_point, grid.qmax - zero_point
    bounds = bounds if grid.axis is not None else tuple(map(int, bounds))
    return (x.float() * (1 / scale)).round_().clamp_(*bounds).mul_(scale)


def has_zero_row(x: Tensor) -> bool:
    """Such rows are padding. Rounding keeps them exact, and a model may normalize their results."""
    return not bool((x.amax(-1).clamp(min=0) - x.amin(-1).clamp(max=0)).all())
