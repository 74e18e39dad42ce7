"""The input shapes for which a graph with dynamic shapes holds."""

from collections.abc import Sequence

import sympy
import torch
from torch.fx import GraphModule

from qfx.converters.table import shape_of
from qfx.ir.edit import value_of


class Guards:
    """What PyTorch's shape rules assumed about the inputs' sizes, and that no tensor is empty."""

    def __init__(self, graph: GraphModule) -> None:
        inputs = map(value_of, graph.graph.find_nodes(op="placeholder"))
        self._symbols = [
            (size.node, i, axis)
            for i, x in enumerate(inputs)
            for axis, size in enumerate(x.shape)
            if isinstance(size, torch.SymInt)
        ]
        env = self._symbols[0][0].shape_env if self._symbols else None
        self._guards = env.guards if env else []
        tensors = [x for x in map(value_of, graph.graph.nodes) if isinstance(x, torch.Tensor)]
        self._sizes = {size for x in tensors for size in shape_of(x) if not isinstance(size, int)}

    def hold_for(self, shapes: Sequence[Sequence[int]]) -> bool:
        exact = {size._expr: sympy.Integer(shapes[i][axis]) for size, i, axis in self._symbols}
        # PyTorch assumes that no dynamic size is 1, but only to choose strides.
        plural = {symbol: max(n, sympy.Integer(2)) for symbol, n in exact.items()}
        return (
            all(0 not in shape for shape in shapes)
            and all(guard.expr.xreplace(plural) is sympy.true for guard in self._guards)
            and all((size.xreplace(exact) >= 1) is sympy.true for size in self._sizes)
        )
