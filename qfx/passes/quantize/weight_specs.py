"""A target's specs for weights and embedding tables, fitted to each op."""

import dataclasses
from collections.abc import Mapping

import torch
from torch.fx import Node

from qfx.ir.analysis.origin import describe
from qfx.ir.analysis.served import is_served
from qfx.ir.edit import constant_of, is_float, operand, owner_of, reachable, readers, value_of
from qfx.ir.numbers.annotations import (
    annotate_for_target,
    annotation_of,
    by_hand,
    input_points,
    set_annotation,
    set_reason,
)
from qfx.ir.numbers.formats import FLOAT4
from qfx.ir.numbers.reasons import Cause, Reason
from qfx.ir.numbers.spec import Spec
from qfx.ir.roles import channel_axis, is_lookup, role_of
from qfx.targets import Target

_LEAST_BLOCK, _LEAST_SERVED_BLOCK = 16, 32


def second_operand(node: Node, target: Target) -> Spec:
    """The spec of a layer's weight, or of whatever a product takes in its place."""
    weight, spec = constant_of(node.args[1]), target.weight
    as_activation = role_of(node) == "matmul" and (
        weight is None or not target.rules.matmul_weights
    )
    if as_activation or role_of(node) == "attention":
        return target.operand or target.activation or spec
    if weight is None and _channels_vary(node, target):
        return target.operand or _per_tensor(spec)
    if spec.axis is None or not _has_channels(node):
        return _per_tensor(spec)
    spec = dataclasses.replace(spec, axis=channel_axis(node))
    return _fitted(spec, operand(node, 1))


def note_blocks(node: Node, wanted: Spec, position: int) -> None:
    """Give the reason, if an annotated op's weight did not get the blocks that were asked for."""
    annotation = annotation_of(node)
    spec = dict(annotation.inputs if annotation else ()).get(position)
    is_weight = constant_of(node.args[position]) is not None
    if spec and is_weight and wanted.block_size not in (None, spec.block_size):
        instead = f"blocks of {spec.block_size}" if spec.block_size else f"{spec.format.bits} bits"
        why = f"its width does not divide into blocks of {wanted.block_size}, so it has {instead}"
        set_reason(node, Reason(Cause.UNSUPPORTED, why))


def _fitted(spec: Spec, weight: Node) -> Spec:
    """The block is halved until it divides the width. If none does, each channel gets 8 bits."""
    if not (size := spec.block_size):
        return spec
    width = value_of(weight).shape[spec.block_axis]
    if constant_of(weight) is None:
        return _without_blocks(spec)
    served = is_served(owner_of(weight))
    least = size if spec.dtype == FLOAT4 else _LEAST_SERVED_BLOCK if served else _LEAST_BLOCK
    while width % size and size % 2 == 0 and size > least:
        size //= 2
    return _without_blocks(spec) if width % size else dataclasses.replace(spec, block_size=size)


def _without_blocks(spec: Spec) -> Spec:
    return (
        (spec.widened() or dataclasses.replace(spec, block_size=None)) if spec.block_size else spec
    )


def annotate_tables(choices: Mapping[Node, Target | Reason]) -> None:
    """Annotate embeddings. One that is tied to a layer gets one spec with it, and so one copy.

    That is the layer's spec, unless the table's has more bits.
    """
    for node, target in choices.items():
        if not is_lookup(node) or annotation_of(node):
            continue
        table = operand(node)
        if isinstance(target, Reason):
            set_reason(node, target)
        elif target.embedding and (why := _why_in_float(table)):
            set_reason(node, Reason(Cause.UNSUPPORTED, why))
        elif wanted := target.embedding:
            own = _fitted(dataclasses.replace(wanted, axis=wanted.axis and 0), table)
            others = [x for x in readers(table) if annotation_of(x)]
            theirs = [spec for x in others for source, spec in input_points(x) if source is table]
            spec = max([*theirs, own], key=lambda spec: spec.format.bits)
            annotate_for_target(node, inputs={0: spec})
            if spec is own:
                note_blocks(node, wanted, 0)
            for layer in others:
                _respecify(layer, table, spec)


def _why_in_float(table: Node) -> str | None:
    if constant_of(table) is None:
        return "its table is computed"
    if not is_float(table) or value_of(table).dtype == torch.float64:
        return f"its table is in {value_of(table).dtype}"
    for user in readers(table):
        if not is_lookup(user) and table not in dict(input_points(user)):
            return f"{describe(user)} reads its table in float"
    return None


def _respecify(layer: Node, table: Node, spec: Spec) -> None:
    old = annotation_of(layer)
    assert old is not None
    inputs = tuple((at, spec if layer.args[at] is table else own) for at, own in old.inputs)
    if inputs != old.inputs and not by_hand(layer):
        set_annotation(layer, dataclasses.replace(old, inputs=inputs))
        set_reason(layer, Reason(Cause.TARGET, "its weight is also an embedding table"))


def _has_channels(node: Node) -> bool:
    """Engines have no per-channel kernel for a vector, or for a stack of matrices."""
    rank = value_of(node.args[1]).ndim
    return rank == 2 if role_of(node) == "matmul" else rank > 1


def _channels_vary(layer: Node, target: Target) -> bool:
    """Whether a computed weight's channels may be other ones on the next call, such as samples."""
    kernel = operand(layer, 1)
    if target.rules.computed_channels and _has_channels(layer):
        return not isinstance(value_of(kernel).shape[channel_axis(layer)], int)
    return any(x.op == "placeholder" for x in reachable([kernel], lambda x: x.all_input_nodes))


def _per_tensor(spec: Spec) -> Spec:
    # A user's per-channel observer has chosen its axis already.
    own = callable(spec.observer) and spec.axis is not None
    spec = _without_blocks(spec)
    return dataclasses.replace(spec, axis=None, observer="minmax" if own else spec.observer)
