"""What follows from a call's input shapes, in a graph whose sizes vary."""

from collections.abc import Callable, Collection, Sequence

import sympy
import torch
from torch.fx import GraphModule
from torch.fx.experimental import symbolic_shapes

from qfx.converters.builder import Size
from qfx.converters.table import shape_of
from qfx.ir.edit import value_of
from qfx.ir.types import Runtime

Shapes = Sequence[Sequence[int]]


def input_shapes(graph: GraphModule) -> list[tuple[Size, ...]]:
    return [shape_of(value_of(node)) for node in graph.graph.find_nodes(op="placeholder")]


def formula(
    inputs: Sequence[Sequence[Size]], terms: Sequence[Runtime], least: int = 0
) -> Callable[[Shapes], Runtime]:
    """A function from the inputs' shapes to the values of terms, or of tuples of them.

    The last inputs may be left out, if earlier ones have all their sizes. No size counts as less
    than `least`.
    """
    places: dict[Size, tuple[int, int]] = {}
    for i, shape in enumerate(inputs):
        for axis, size in enumerate(shape):
            if isinstance(size, sympy.Symbol):
                places.setdefault(size, (i, axis))
    names, printer = [symbolic_shapes.SYMPY_INTERP], symbolic_shapes.SymExprPrinter()
    compute = sympy.lambdify(list(places), list(terms), names, printer, docstring_limit=0)
    axes = list(places.values())
    return lambda shapes: compute(*[max(shapes[i][axis], least) for i, axis in axes])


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
        shapes = list(map(shape_of, inputs))
        given = {size for shape in shapes for size in shape if not isinstance(size, int)}
        inner = {size for x in tensors for size in shape_of(x) if _may_shrink(size)}
        filled = inner | (given - {size for i in state for size in shapes[i][1:]})
        every: list[Runtime] = [size for x in inputs for size in x.shape]
        env = next((size.node.shape_env for size in every if isinstance(size, torch.SymInt)), None)
        guards = {env.replace(guard.expr) for guard in env.guards} if env else set()
        self._known = sympy.Tuple(*filled, *given, *guards).free_symbols <= given
        self._sizes = formula(shapes, [tuple(filled), *shapes])
        # PyTorch assumes that no dynamic size is 1, but only to choose strides.
        self._guards = formula(shapes, list(guards), least=2)

    def hold_for(self, shapes: Shapes) -> bool:
        if not self._known:
            return False
        filled, *expected = self._sizes(shapes)
        fits = all(tuple(a) == b for a, b in zip(shapes, expected, strict=False))
        return fits and min(filled, default=1) > 0 and all(self._guards(shapes))


def _may_shrink(size: Size) -> bool:
    """Whether it could be empty although no input is. One that depends on the data may be."""
    if isinstance(size, int) or symbolic_shapes.free_unbacked_symbols(size):
        return False
    if size.is_Add or size.is_Mul:
        return any(map(_may_shrink, size.args))
    return not (size.is_Symbol or (size.is_Integer and size > 0))
