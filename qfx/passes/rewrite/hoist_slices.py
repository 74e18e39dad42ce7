"""Computing only the token that is used."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from qfx.ir.analysis import shapes
from qfx.ir.edit import add_call, arguments, is_pure, literal, operand, readers, replace, value_of
from qfx.ir.numbers.annotations import annotation_of
from qfx.ir.roles import role_of
from qfx.passes.base import Pass

aten = torch.ops.aten
_ELEMENTWISE = ("add", "mul", "relu", "clamp", "gate", "dropout")
_RESHAPES = (aten.reshape.default, aten.unflatten.int, aten.flatten.using_ints)

Pick = tuple[int, int]
"""An axis, and the one index on it that is kept."""
Moved = dict[Node, tuple[Pick, dict[int, int]]]
"""The ops that a slice moves past, each with its `Pick` and the axis of each sliced argument."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class HoistSlices(Pass):
    """Moves a slice of one index up through the ops that treat each index on its own.

    linear(norm(attention(q, k, v) + x))[:, 0]
    linear(norm(attention(q[:, :1], k, v) + x[:, :1]))[:, 0]

    A classifier that reads one token then runs most of its last block on that token alone. A slice
    moves only if that takes it past a linear layer, and stops at a tensor that is also read whole.

    Attributes:
        through_attention: Whether a slice may move into attention's query. An engine that fuses
            attention would then need separate kernels for the query's projection and the mask.
    """

    through_attention: bool = True

    needs = ("canonical",)
    precedes = ("annotated",)

    def run(self, graph: GraphModule) -> bool:
        moved: Moved = {}
        gains: set[Node] = set()
        for node in reversed(graph.graph.nodes):
            if role_of(node) == "attention" and not self.through_attention:
                continue
            picks = {_wanted(user, node, moved) for user in readers(node)}
            pick = picks.pop() if len(picks) == 1 else None
            if pick is None or not is_pure(node) or _size_is_read(node, pick[0]):
                continue
            if (axes := _operand_axes(node, pick[0])) is not None:
                moved[node] = pick, axes
        for node in reversed(moved):
            if role_of(node) == "linear" or gains.intersection(node.all_input_nodes):
                gains.add(node)
        moved = {node: how for node, how in moved.items() if node in gains}
        slices: dict[tuple[Node, Pick], Node] = {}
        for node in reversed(moved):
            _narrow(node, *moved[node], moved, slices)
        for node, ((axis, _), _) in moved.items():
            for user in [user for user in readers(node) if user not in moved]:
                if user.target is aten.select.int:
                    user.args = (node, axis, 0)
                else:
                    replace(user, node)
        for node in moved:
            del node.meta["val"]
        shapes.complete(graph)
        return bool(moved)


def _size_is_read(node: Node, axis: int) -> bool:
    sizes = (literal(user, 1) for user in node.users if user.target is aten.sym_size.int)
    return any(asked % value_of(node).ndim == axis for asked in sizes)


def _wanted(user: Node, node: Node, moved: Moved) -> Pick | None:
    """The one index of `node` that `user` reads, if it reads only one."""
    if user in moved:
        (_, index), axes = moved[user]
        uses = {axes.get(i) for i, argument in enumerate(user.args) if argument is node}
        axis = uses.pop() if len(uses) == 1 else None
        return None if axis is None else (axis, index)
    if user.target not in (aten.select.int, aten.slice.Tensor) or user.args[0] is not node:
        return None
    if annotation_of(user):
        return None
    _, axis, index, *rest = arguments(user).values()
    index, axis = index or 0, axis % value_of(node).ndim
    single = not rest or (isinstance(index, int) and rest[0] == index + 1 != 0)
    last = bool(rest) and index == -1 and (rest[0] is None or rest[0] == 2**63 - 1)
    is_cut = not _same(value_of(node).shape[axis], 1) and isinstance(index, int)
    return (axis, index) if is_cut and (single or last) else None


def _same(a: int | torch.SymInt, b: int | torch.SymInt) -> bool:
    return torch.fx.experimental.symbolic_shapes.statically_known_true(a == b)


def _operand_axes(node: Node, axis: int) -> dict[int, int] | None:
    """For each argument to slice, its axis. None if the op mixes the indices of `axis`."""
    role, shape = role_of(node), getattr(value_of(node), "shape", ())
    from_end = axis - len(shape)
    args = [literal(node, position) for position in range(len(node.args))]
    if role in _ELEMENTWISE or node.target in (aten.contiguous.default, aten.clone.default):
        return _broadcast(node, range(len(args)), from_end)
    if role == "linear" and value_of(args[1]).ndim == 2:
        return {0: axis} if from_end < -1 else None
    if node.target in (aten.layer_norm.default, aten.rms_norm.default):
        return {0: axis} if from_end < -len(args[1]) else None
    if role == "attention" and from_end == -2 and not arguments(node)["is_causal"]:
        return _broadcast(node, (0, 3), from_end)
    if node.target is aten.slice.Tensor:
        return {0: axis} if args[1] % len(shape) != axis else None
    if node.target is aten.permute.default:
        return {0: args[1][axis] % len(shape)}
    if node.target is aten.transpose.int:
        a, b = (index % len(shape) for index in args[1:])
        return {0: {a: b, b: a}.get(axis, axis)}
    if node.target in _RESHAPES:
        before, inner = value_of(args[0]).shape, math.prod(shape[axis + 1 :])
        for i, size in enumerate(before):
            if _same(size, shape[axis]) and _same(math.prod(before[i + 1 :]), inner):
                splits = node.target is aten.unflatten.int and args[1] % len(before) == i
                return None if splits else {0: i}
    return None


def _broadcast(node: Node, positions: Sequence[int], from_end: int) -> dict[int, int]:
    shapes_ = {i: getattr(value_of(node.args[i]), "shape", ()) for i in positions}
    return {
        i: len(shape) + from_end
        for i, shape in shapes_.items()
        if len(shape) >= -from_end and not _same(shape[from_end], 1)
    }


def _narrow(
    node: Node,
    pick: Pick,
    axes: dict[int, int],
    moved: Moved,
    slices: dict[tuple[Node, Pick], Node],
) -> None:
    axis, index = pick
    for position, own_axis in axes.items():
        x = operand(node, position)
        if x not in moved:
            if (key := (x, (own_axis, index))) not in slices:
                end = None if index == -1 else index + 1
                slices[key] = add_call(node, aten.slice.Tensor, x, own_axis, index, end, 1)
            node.update_arg(position, slices[key])
    if node.target is aten.reshape.default:
        node.update_arg(1, [1 if i == axis else size for i, size in enumerate(literal(node, 1))])
