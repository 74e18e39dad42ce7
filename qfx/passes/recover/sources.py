"""The weights that can take a factor for each channel of a tensor, so that no op need apply it."""

import operator
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from qfx.ir.analysis.origin import name_of
from qfx.ir.edit import add_constant, constant_of, op_of, operand, owner_of, readers, value_of
from qfx.ir.numbers.annotations import input_edges
from qfx.ir.roles import role_of
from qfx.ir.state import State
from qfx.passes.recover.quotient import Quotient
from qfx.passes.weights import constant_parameters, free, set_parameters

aten = torch.ops.aten
_PASSING = {aten.to, aten._to_copy, aten.type_as, aten.clone, aten.contiguous}
_PASSING |= {aten.reshape, aten.relu}
_NORMS: dict[object, tuple[int, ...]] = {aten.layer_norm: (2, 3), aten.rms_norm: (2,)}


class Source(NamedTuple):
    """A linear layer's rows from `start` on, or else the vectors at `places` among an op's args."""

    node: Node
    places: tuple[int, ...] = ()
    start: int = 0

    def rescale(self, factor: Tensor, *, lazily: bool) -> None:
        for place in self.places:
            _rescale_parameter(self.node, place, factor)
        if not self.places and (both := constant_parameters(self.node)):
            (weight, bias), rows = both, factor.new_ones(len(both[0]))
            rows[self.start : self.start + len(factor)] = factor
            weight = Quotient(weight, 1 / rows[:, None]) if lazily else weight * rows[:, None]
            prefix = f"{name_of(self.node)}.smoothed"
            set_parameters(self.node, prefix, weight, None if bias is None else bias * rows)
            note_factor([self.node], "result", rows)


def note_factor(layers: Collection[Node], side: str, factor: Tensor) -> None:
    """For reports, which set each layer beside the float model's."""
    state = State(owner_of(next(iter(layers))))
    known, keys = state.factors or {}, (f"{name_of(layer)}:{side}" for layer in layers)
    state.factors = {**known, **{key: factor.cpu() * known.get(key, 1) for key in keys}}


def source_of(x: Node, users: Collection[Node]) -> Source | None:
    """None if any other op would see the factor, or if it would meet one that is not linear."""
    if x.op != "call_function" or not {*readers(x)} <= {*users}:
        return None
    width = value_of(x).shape[-1]
    if _takes_rows(x):
        return Source(x)
    if x.target is operator.getitem and op_of(parts := operand(x)) in (aten.chunk, aten.split):
        pieces, layer, index = value_of(parts), operand(parts), x.args[1]
        by_width = sum(piece.shape[-1] for piece in pieces) == value_of(layer).shape[-1]
        alone = readers(layer) == [parts] and [y.args[1] for y in parts.users].count(index) == 1
        if by_width and alone and _takes_rows(layer):
            return Source(layer, start=sum(piece.shape[-1] for piece in pieces[:index]))
    if op_of(x) in _NORMS:
        places = tuple(i for i in _NORMS[op_of(x)] if x.args[i] is not None)
        own = 2 in places and all(_parameter_in(x.args[i], width) for i in places)
        return Source(x, places) if own else None
    linear = op_of(x) in _PASSING or role_of(x) == "dropout"
    for i, y in enumerate(x.args[: 2 if op_of(x) is aten.mul else int(linear)]):
        if _parameter_in(y, width):
            return Source(x, (i,))
        fits = isinstance(y, Node) and getattr(value_of(y), "shape", ())[-1:] == (width,)
        if fits and x.args.count(y) == 1 and (found := source_of(operand(x, i), [x])):
            return found
    return None


def _takes_rows(x: Node) -> bool:
    both = constant_parameters(x) if role_of(x) == "linear" else None
    by_rows = all(spec.axis == 0 for i, _, spec in input_edges(x) if i == 1)
    return both is not None and both[0].ndim == 2 and by_rows


def _parameter_in(x: object, width: int) -> tuple[str, int] | None:
    """The name of the model's vector that one op reads here, and the 0 or 1 added to it."""
    vector = constant_of(x)
    if not isinstance(x, Node) or vector is None or vector.shape != (width,):
        return None
    reads = [y for y in x.graph.find_nodes(op="get_attr", sort=False) if y.target == x.target]
    own, name = State(owner_of(x)).parameters or {}, str(x.target)
    if len(reads) > 1 or len(x.users) > 1:
        return None
    if name in own:
        return name, 0
    name = f"{name.rpartition('.')[0]}.weight"  # Canonicalize has folded a cast, or a sum.
    fits = (n for n in (0, 1) if name in own and vector.cpu().equal(own[name].to(vector.dtype) + n))
    return next(((name, n) for n in fits), None)


def _rescale_parameter(node: Node, place: int, factor: Tensor) -> None:
    old, state = operand(node, place), State(owner_of(node))
    vector, found = constant_of(old), _parameter_in(old, len(factor))
    assert vector is not None and found and state.parameters
    name, offset = found
    own = (vector * factor - offset).to(state.parameters[name].dtype)
    state.parameters = {**state.parameters, name: own.cpu()}
    node.update_arg(place, add_constant(node, f"{name}_smoothed", own.to(vector.dtype) + offset))
    free(old)
