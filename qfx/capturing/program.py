"""Taking an `ExportedProgram` as the model to quantize."""

import operator

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import Node

from qfx.capturing.constraints import constrained
from qfx.capturing.dynamic_axes import DECLARED
from qfx.capturing.foreign import adopt
from qfx.errors import Error
from qfx.ir.analysis import shapes
from qfx.ir.analysis.origin import class_name, describe, modules_of
from qfx.ir.calls.signature import Signature, SignatureCodeGen
from qfx.ir.edit import (
    add_call,
    arguments,
    constant_of,
    is_pure,
    literal,
    op_of,
    operand,
    prune,
    replace,
    value_of,
)
from qfx.ir.module import Module
from qfx.ir.private import Op
from qfx.ir.state import State

aten = torch.ops.aten
_DROPOUTS = (aten.dropout, aten.native_dropout, aten.feature_dropout, aten.alpha_dropout)
_BATCH_NORMS = (aten.batch_norm, aten._native_batch_norm_legit_functional)
# Core ATen's ops with further results for the backward pass, and the ops that give the first.
_FIRST_RESULT: dict[object, Op] = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
    aten.native_layer_norm.default: aten.layer_norm.default,
    aten.native_group_norm.default: aten.group_norm.default,
}


def as_model(program: ExportedProgram | Module) -> Module:
    """A program, or the graph just read from its file, in the ops that a module is captured to."""
    graph = adopt(program, "quantize")
    if isinstance(program, ExportedProgram):
        graph.graph.set_codegen(SignatureCodeGen(_signature(program, graph.signature)))
    State(graph).modules = _classes(graph)
    graph.meta[DECLARED] = True
    prune(graph)  # A file names each result of an op, also those that nothing reads.
    for node in list(graph.graph.nodes):
        _check_eval_mode(node)
        _recompose(node)
    prune(graph)
    shapes.complete(graph)
    return graph


def _signature(program: ExportedProgram, signature: Signature) -> Signature:
    own = program.graph_signature.user_inputs
    values = [value_of(x) for x in program.graph.find_nodes(op="placeholder") if x.name in own]
    symbols = {
        (i, axis): str(size)
        for i, value in enumerate(filter(torch.is_tensor, values))
        for axis, size in enumerate(value.shape)
        if axis in signature.inputs[i].dynamic
    }
    ranges = {
        str(k): (float(x.lower), float(x.upper)) for k, x in program.range_constraints.items()
    }
    return constrained(signature, symbols, ranges, getattr(program, "_guards_code", ()))


def _classes(graph: Module) -> dict[str, tuple[str, ...]]:
    """Each module's class and bases. A program only names classes, and none is imported for it."""
    classes = [nn.Module]
    for cls in classes:
        classes += cls.__subclasses__()
    bases = {class_name(cls): tuple(map(class_name, cls.__mro__[:-1])) for cls in classes}
    found: dict[str, tuple[str, ...]] = {}
    for path, name in dict.fromkeys(x for node in graph.graph.nodes for x in modules_of(node)):
        if len(found.get(path, ())) <= 1:
            found[path] = bases.get(name, (name,))
        while (path := path.rpartition(".")[0]) and path not in found:
            found[path] = ()  # A container is never called, so the program has no class for it.
    return found


def _check_eval_mode(node: Node) -> None:
    given = arguments(node) if op_of(node) in (*_DROPOUTS, *_BATCH_NORMS) else {}
    if (given.get("train") and given["p"]) or (given.get("training") and given["running_mean"]):
        raise Error(
            f"The program was exported in training mode, as {describe(node)} shows. Call "
            "`model.eval()`, and export it again."
        )


def _recompose(node: Node) -> None:
    """Undo those decompositions into core ATen that would hide an op's role."""
    users = list(node.users)
    if node.target in _FIRST_RESULT:
        if all(user.target is operator.getitem and user.args[1] == 0 for user in users):
            args = node.args
            if node.target is aten.native_group_norm.default:
                x, weight, bias, *_, groups, eps = args
                args = (x, groups, weight, bias, eps)
            whole = add_call(node, _FIRST_RESULT[node.target], *args, **node.kwargs)
            for user in users:
                replace(user, whole)
    elif node.target is aten.mm.default and (weight := _transposed_weight(operand(node, 1))):
        node.target, node.args = aten.linear.default, (node.args[0], weight)
    elif node.target is aten._softmax.default and not node.args[2]:
        node.target, node.args = aten.softmax.int, node.args[:2]
    elif node.target is aten._adaptive_avg_pool2d.default:
        node.target = aten.adaptive_avg_pool2d.default
    elif node.target is aten.clone.default and not node.kwargs and all(map(is_pure, users)):
        node.target = aten.alias.default  # What is left of dropout.


def _transposed_weight(node: Node) -> Node | None:
    transposes = node.target is aten.permute.default and list(literal(node, 1)) == [1, 0]
    return operand(node) if transposes and constant_of(node.args[0]) is not None else None
