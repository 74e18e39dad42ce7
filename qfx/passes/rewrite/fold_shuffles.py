"""Folding channel shuffles into the weights of the convs that read them."""

import dataclasses
import operator
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from qfx.ir.edit import add_call, arguments, is_pure, literal, nodes_in, operand, value_of
from qfx.ir.numbers.annotations import annotation_of
from qfx.ir.roles import role_of
from qfx.ir.state import State
from qfx.passes.base import Pass
from qfx.passes.weights import constant_parameters, folded_prefix, set_parameters

aten = torch.ops.aten
NOTE = "shuffles_folded"
"""In a graph's notes, if some layers have their channels in another order than the model's."""

_MOST_RUNS = 16  # Each is a slice, and many would cost more than the shuffle.
_SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)
_RESHAPES = {aten.reshape.default, aten.unflatten.int, aten.flatten.using_ints}

Channel = tuple[Node, int]
"""A tensor, and an index on its axis 1."""
Run = tuple[Node, int, int]
"""A tensor, and the start and the end of some neighbouring channels."""


class _Move(NamedTuple):
    """An op that computes `cat(sources, 1)[:, picks]`."""

    sources: list[Node]
    picks: list[int]
    shuffles: bool = False


@dataclasses.dataclass(frozen=True)
class FoldShuffles(Pass):
    """conv(shuffle(cat(a, b))[:, :4], w)  →  conv(cat(a[:, :2], b[:, :2]), w[:, [0, 2, 1, 3]])

    A shuffle is `channel_shuffle`, or a reshape, a transpose and a reshape that do the same. It is
    followed through cats, slices, splits, other shuffles and depthwise convs, and stays if that
    leads to anything but a conv with one group. A graph stays as it is if it has annotations, or
    if one conv would read more than 16 slices.
    """

    needs = ("canonical",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        nodes = graph.graph.nodes
        moves = {node: move for node in nodes if (move := _move(node))}
        if not any(move.shuffles for move in moves.values()) or any(map(annotation_of, nodes)):
            return False
        reads = _shuffled_reads(graph.graph, moves)
        runs = {conv: _runs(sorted(channels)) for conv, channels in reads.items()}
        if not reads or max(map(len, runs.values())) > _MOST_RUNS:
            return False
        joined: dict[tuple[Run, ...], Node] = {}
        for conv, own in runs.items():
            if own not in joined:
                joined[own] = _join(conv, own)
            conv.update_arg(0, joined[own])
            _reorder_parameters(conv, _order(reads[conv]))
        State(graph).notes = {**State(graph).notes, NOTE: True}
        return True


def _shuffled_reads(graph: Graph, moves: dict[Node, _Move]) -> dict[Node, list[Channel]]:
    """The convs that can take in a shuffle, and where each of their input channels is stored."""
    pinned, shuffled = _read_in_order(graph, moves), set[Node]()
    held: dict[Node, list[Channel]] = {}
    reads = {}
    for node in graph.nodes:
        if (move := moves.get(node)) and node not in pinned:
            given = [channel for x in move.sources for channel in held.get(x) or _channels(x)]
            held[node] = [given[i] for i in move.picks]
            if move.shuffles or shuffled.intersection(move.sources):
                shuffled.add(node)
        elif _groups(node) and operand(node) in shuffled:
            reads[node] = held[operand(node)]
            if _groups(node) > 1:  # Its result will be in its input's new order.
                held[node] = [(node, i) for i in _order(_order(reads[node]))]
                shuffled.add(node)
    return reads


def _read_in_order(graph: Graph, moves: dict[Node, _Move]) -> set[Node]:
    """The tensors that some op needs just as they are."""
    loose = {*moves, *(node for node in graph.nodes if _groups(node) > 1)}
    pinned = set[Node]()
    for node in reversed(graph.nodes):
        if _groups(node) == 1 or (node in loose and node not in pinned):
            pinned |= set(moves[node].sources if node in moves else [operand(node)]) - loose
        elif node in pinned or not is_pure(node):
            pinned.update(node.all_input_nodes)
    return pinned


def _order(items: Sequence[Channel] | Sequence[int]) -> list[int]:
    """The places of the items, in their sorted order."""
    return sorted(range(len(items)), key=lambda i: items[i])


def _runs(channels: list[Channel]) -> tuple[Run, ...]:
    runs: list[Run] = []
    for x, index in channels:
        continues = runs and runs[-1][0] is x and runs[-1][2] == index
        runs.append((x, runs.pop()[1] if continues else index, index + 1))
    return tuple(runs)


def _join(before: Node, runs: Sequence[Run]) -> Node:
    """Unlike `slice`, `narrow` stays in integers between quantized ops, as the shuffle would."""
    cut = aten.narrow.default
    pieces = [
        x if end - start == _width(x) else add_call(before, cut, x, 1, start, end - start)
        for x, start, end in runs
    ]
    return add_call(before, aten.cat.default, pieces, 1) if pieces[1:] else pieces[0]


def _reorder_parameters(conv: Node, order: list[int]) -> None:
    parameters = constant_parameters(conv)
    assert parameters is not None
    weight, bias = parameters
    if _groups(conv) == 1:
        weight, bias = weight[:, order].contiguous(), None
    else:
        weight, bias = weight[order], None if bias is None else bias[order]
    set_parameters(conv, folded_prefix(conv), weight, bias)


def _groups(node: Node) -> int:
    """Those of a conv that has one, or one for each channel. 0 for any other op."""
    if role_of(node) != "conv" or not (parameters := constant_parameters(node)):
        return 0
    weight, groups = parameters[0], arguments(node)["groups"]
    fits = groups == 1 or weight.shape[:2] == (groups, 1)
    return groups if fits and value_of(node).ndim == weight.ndim else 0


def _width(x: Node) -> int:
    """The number of channels, or 0 if that is not fixed."""
    shape = list(getattr(value_of(x), "shape", ()))
    return shape[1] if len(shape) > 2 and isinstance(shape[1], int) else 0


def _channels(x: Node) -> list[Channel]:
    return [(x, i) for i in range(_width(x))]


def _move(node: Node) -> _Move | None:
    if node.op != "call_function" or not (width := _width(node)):
        return None

    def along_channels(op: Node) -> bool:
        alike = (value_of(x).dtype == value_of(node).dtype for x in nodes_in(op.args[0]))
        fixed = all(map(_width, op.all_input_nodes)) and all(alike)
        return fixed and arguments(op)["dim"] % value_of(node).ndim == 1

    if node.target is aten.cat.default and along_channels(node):
        return _Move(nodes_in(node.args[0]), list(range(width)))
    if node.target is aten.slice.Tensor and node.args[2:] == (0, sys.maxsize, 1):
        return _Move([operand(node)], list(range(width)))  # Export writes this for each `:`.
    if node.target is aten.slice.Tensor and along_channels(node):
        x, _, *cut = arguments(node).values()
        return _Move([x], list(range(_width(x))[slice(*cut)]))
    if node.target is operator.getitem and (split := operand(node)).target in _SPLITS:
        if not along_channels(split):
            return None
        start = sum(piece.shape[1] for piece in value_of(split)[: literal(node, 1)])
        return _Move([operand(split)], list(range(start, start + width)))
    x, groups = _shuffle(node)
    picks = torch.arange(width).reshape(groups, -1).T.flatten().tolist() if groups else []
    return _Move([x], picks, shuffles=True) if picks else None


def _shuffle(node: Node) -> tuple[Node, int]:
    """The input and the number of groups of the shuffle that ends in this node, or 0 groups."""
    if node.target is aten.channel_shuffle.default:
        return operand(node), 0 if node.all_input_nodes[1:] else literal(node, 1)
    if node.target not in _RESHAPES:
        return node, 0
    swap = operand(node)
    swap = operand(swap) if swap.target in (aten.contiguous.default, aten.clone.default) else swap
    if swap.target not in (aten.transpose.int, aten.permute.default):
        return node, 0
    split, rank = operand(swap), value_of(swap).ndim
    order = swap.target(torch.empty(tuple(range(rank)), device="meta"), *swap.args[1:]).shape
    if order != (0, 2, 1, *range(3, rank)) or split.target not in _RESHAPES:
        return node, 0
    x, (batch, groups, _, *rest) = operand(split), value_of(split).shape
    sizes = {str(list(value_of(y).shape)) for y in (x, node)} | {str([batch, _width(node), *rest])}
    return x, groups if len(sizes) == 1 and isinstance(groups, int) else 0
