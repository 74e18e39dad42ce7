"""The input shapes for which a graph with dynamic shapes holds."""

from collections.abc import Collection, Sequence

import sympy
import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from qfx.converters.table import shape_of
from qfx.ir.edit import value_of
from qfx.ir.types import Runtime


class Guards:
    """What PyTorch's shape rules assumed about the inputs' sizes, and that no tensor is empty.

    The inputs at the indices `state` may be empty on any axis but the first, as a cache starts.
    """

    @staticmethod
    def of(graph: GraphModule, state: Collection[int] = ()) -> "Guards":
        inputs = list(map(value_of, graph.graph.find_nodes(op="placeholder")))
        tensors = [x for x in map(value_of, graph.graph.nodes) if isinstance(x, torch.Tensor)]
        return Guards(inputs, tensors, state)

    def __init__(
        self,
        inputs: Sequence[torch.Tensor],
        tensors: Sequence[torch.Tensor] = (),
        state: Collection[int] = (),
    ) -> None:
        self._shapes = list(map(shape_of, inputs))
        self._may_be_empty = {size for i in state for size in self._shapes[i][1:]}
        every: list[Runtime] = [size for x in inputs for size in x.shape]
        sizes = (size for size in every if isinstance(size, torch.SymInt))
        env = next((size.node.shape_env for size in sizes), None)
        guards = (env.replace(guard.expr) for guard in env.guards) if env else ()
        self._guards = {guard for guard in guards if guard is not sympy.true}
        found = {size for x in tensors for size in shape_of(x) if not isinstance(size, int)}
        known = {size for size in found if not free_unbacked_symbols(size)}
        self._sizes = {size for size in known if not _only_grows(size)}

    def hold_for(self, shapes: Sequence[Sequence[int]]) -> bool:
        """`shapes` may leave out the last inputs, if earlier ones have all their sizes."""
        pairs = {x for both in zip(self._shapes, shapes, strict=False) for x in _zipped(*both)}
        exact = {size: n for size, n in pairs if isinstance(size, sympy.Symbol)}
        if any(n == 0 != size and size not in self._may_be_empty for size, n in pairs):
            return False
        # PyTorch assumes that no dynamic size is 1, but only to choose strides.
        plural = {symbol: max(n, 2) for symbol, n in exact.items()}
        return (
            all(_value(size, exact) == n for size, n in pairs)
            and all(bool(_value(guard, plural) == sympy.true) for guard in self._guards)
            and all((_value(size, exact) >= 1) == sympy.true for size in self._sizes)
        )


def _zipped(sizes: Sequence[sympy.Expr], shape: Sequence[int]) -> "zip[tuple[sympy.Expr, int]]":
    return zip(sizes, shape, strict=True)


def _value(term: sympy.Basic, sizes: dict[sympy.Symbol, int]) -> sympy.Basic:
    if isinstance(term, int | sympy.Symbol):
        return sizes.get(term, term)
    return term.xreplace({symbol: sympy.Integer(n) for symbol, n in sizes.items()})


def _only_grows(size: sympy.Expr) -> bool:
    if size.is_Add or size.is_Mul:
        return all(map(_only_grows, size.args))
    return bool(size.is_Symbol or (size.is_Integer and size > 0))
