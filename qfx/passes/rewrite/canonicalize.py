"""One form for each operation, so that no later pass or converter needs to know the others."""

import dataclasses
import operator
from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node

from qfx.errors import Error
from qfx.ir.analysis.mutation import remove_local_mutation, updates_statistics
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import add_call, arguments, nodes_in, operand, replace, schema_of, value_of
from qfx.ir.numbers.annotations import annotation_of
from qfx.ir.private import Op
from qfx.ir.state import State
from qfx.passes.base import Pass
from qfx.passes.rewrite.affine_ops import is_affine, rewrite_affine
from qfx.passes.rewrite.branches import inline_branches
from qfx.passes.rewrite.complex_pairs import without_complex
from qfx.passes.rewrite.constants import fold_constant
from qfx.passes.rewrite.einsum import bilinear_to_linear, einsum_to_matmul, tensordot_to_matmul
from qfx.passes.rewrite.recurrent import UNROLLINGS

aten = torch.ops.aten
Rewrite = Callable[[Node], None]
_CONV = {n: getattr(aten, f"conv{n}d") for n in (1, 2, 3)}
_CONV_TRANSPOSE = {
    1: aten.conv_transpose1d.default,
    2: aten.conv_transpose2d.input,
    3: aten.conv_transpose3d.input,
}


@dataclasses.dataclass(frozen=True)
class Canonicalize(Pass):
    """Rewrites that keep the function:

    relu_(x)                      →  relu(x)
    conv2d(x, weight=w)           →  conv2d(x, w, None, [1, 1], …), all arguments by position
    conv2d(x, w, padding="same")  →  conv2d(x, w, padding=[…]), after a pad if it is uneven
    convolution(…)                →  conv2d(…), conv_transpose2d(…) and so on
    addmm(b, x, w)                →  linear(x, t(w), b)
    baddbmm(c, a, b)              →  matmul(a, b) + c
    einsum(…, [a, b])             →  matmul(a, b), between permutes
    tensordot(a, b), inner(a, b)  →  the same
    bilinear(x, y, w, b)          →  matmul(linear(x, w), y) + b
    cond(p, f, g, [x])            →  where(p, f(x), g(x)), if the branches hold layers
    lstm_cell, gru_cell, rnn_cell →  two linear layers and the gates
    lstm, gru, rnn                →  linear layers, step by step, if the length is fixed and short
    native batch norm + getitem   →  batch_norm(…)
    cat([x, empty])               →  cat([x])
    view_as_real(a × b)           →  the same in real numbers, if they were made from such
    relu6(x)                      →  hardtanh(x, 0, 6)
    view(x, shape)                →  reshape(x, shape), which holds for any memory layout
    torchao's affine Q and DQ     →  our own, if their scales are constant
    an op on constants            →  its result, such as a parametrized weight

    An annotated node is rewritten only if the node and its operands' positions can stay. An op on
    constants stays if its result is larger than they are, and has over 4,096 elements.
    """

    precedes = ("observed",)
    leaves = ("canonical",)

    def run(self, graph: GraphModule) -> bool:
        before = str(graph.graph)
        if not remove_local_mutation(graph.graph):
            if norm := next(filter(updates_statistics, graph.graph.nodes), None):
                raise Error(
                    f"{describe(norm)} updates its running statistics, as in training. Make it use "
                    "them as they are, as `model.eval()` does for a module, or give it none."
                )
            raise Error(
                "This graph changes a tensor in place that is read elsewhere. "
                "Make the graph with `qfx.capture(model, example)`, which resolves that."
            )
        inline_branches(graph)
        # Backwards, because a rewrite reads its operands' shapes, and new nodes have none yet.
        for node in list(reversed(graph.graph.nodes)):
            if rewrite := (_RENAMINGS if annotation_of(node) else _REWRITES).get(node.target):
                rewrite(node)
        without_complex(graph.graph)
        for node in list(graph.graph.nodes):
            if schema_of(node) is not None:
                _pass_by_position(node)
            if not (is_affine(node) and rewrite_affine(node)):
                fold_constant(node)
        State(graph).canonical = True
        return str(graph.graph) != before


def respell(graph: GraphModule) -> None:
    """Only those rewrites that add no node, and so change no bit of what any op is given."""
    for node in list(graph.graph.nodes):
        rewrite = _RENAMINGS.get(node.target) or _REWRITES.get(node.target)
        if rewrite is _named_padding and any(total % 2 for total in _paddings(node)):
            rewrite = None
        if rewrite and (
            node.target in _RENAMINGS or (rewrite is _drop and not annotation_of(node))
        ):
            rewrite(node)
    for node in graph.graph.nodes:
        if schema_of(node) is not None:
            _pass_by_position(node)


def _pass_by_position(node: Node) -> None:
    given = arguments(node)
    names = [p.name for p in schema_of(node).arguments if not p.kwarg_only]
    # A schema gives an enum's default as a bare number, which the op would not take back.
    while names and names[-1] not in node.kwargs and len(names) > len(node.args):
        if "memory_format" not in names[-1]:
            break
        names.pop()
    node.args = tuple(given[name] for name in names)
    node.kwargs = {name: value for name, value in node.kwargs.items() if name not in names}


def _rename(op: Op, *extra: float) -> Rewrite:
    def rewrite(node: Node) -> None:
        node.target, node.args, node.kwargs = op, (*arguments(node).values(), *extra), {}

    return rewrite


def _paddings(node: Node) -> list[int]:
    """What "same" or "valid" comes to on each axis, both sides together."""
    given = arguments(node)
    kernel = value_of(given["weight"]).shape[2:]
    dilation = list(given["dilation"]) * (len(kernel) // len(given["dilation"]))
    same = given["padding"] == "same"
    return [d * (int(k) - 1) * same for d, k in zip(dilation, kernel, strict=True)]


def _named_padding(node: Node) -> None:
    given, totals = arguments(node), _paddings(node)
    if any(total % 2 for total in totals):
        extra = [amount for total in reversed(totals) for amount in (0, total % 2)]
        given["input"] = add_call(node, aten.pad.default, given["input"], extra)
    given["padding"] = [total // 2 for total in totals]
    node.target, node.args, node.kwargs = _CONV[len(totals)].default, tuple(given.values()), {}


def _convolution(node: Node) -> None:
    given = arguments(node)
    rank = len(given["stride"])
    common = [given[name] for name in ("input", "weight", "bias", "stride", "padding")]
    if given["transposed"]:
        node.target = _CONV_TRANSPOSE[rank]
        node.args = (*common, given["output_padding"], given["groups"], given["dilation"])
    else:
        node.target, node.args = _CONV[rank].default, (*common, given["dilation"], given["groups"])
    node.kwargs = {}


def _addmm(node: Node) -> None:
    addend, a, b, beta, alpha = arguments(node).values()
    if beta == alpha == 1 and tuple(value_of(addend).shape) == tuple(value_of(b).shape[1:]):
        weight = add_call(node, aten.t.default, b)
        node.target, node.args, node.kwargs = aten.linear.default, (a, weight, addend), {}
    else:
        _product_and_sum(node)


def _product_and_sum(node: Node) -> None:
    def times(x: Node, factor: float) -> Node:
        return x if factor == 1 else add_call(node, aten.mul.Tensor, x, factor)

    addend, a, b, beta, alpha = arguments(node).values()
    result = times(add_call(node, aten.matmul.default, a, b), alpha)
    replace(node, add_call(node, aten.add.Tensor, result, times(addend, beta)) if beta else result)


def _native_batch_norm(node: Node) -> None:
    if all(user.target is operator.getitem and user.args[1] == 0 for user in node.users):
        *tensors, momentum, eps = arguments(node).values()
        whole = add_call(node, aten.batch_norm.default, *tensors, False, momentum, eps, False)
        for user in list(node.users):
            replace(user, whole)


def _cat(node: Node) -> None:
    """Engines have no empty tensors, and "the rest" of a tensor is often one."""
    _rename(aten.cat.default)(node)
    tensors = nodes_in(node.args[0])
    kept = [x for x in tensors if not _is_empty(x) or value_of(x).dtype != value_of(node).dtype]
    if not all(map(_is_empty, kept)):
        node.update_arg(0, kept)


def _empty_write(node: Node) -> None:
    if _is_empty(operand(node, 1)):
        _drop(node)


def _is_empty(x: Node) -> bool:
    return any(isinstance(size, int) and size == 0 for size in value_of(x).shape)


def _drop(node: Node) -> None:
    if node.users:
        node.replace_all_uses_with(nodes_in(node.args)[0])
    node.graph.erase_node(node)


# These keep the node and the positions of its operands, so an annotation still holds.
_RENAMINGS: dict[Op, Rewrite] = {
    aten.view.default: _rename(aten.reshape.default),
    aten._unsafe_view.default: _rename(aten.reshape.default),
    aten.relu6.default: _rename(aten.hardtanh.default, 0.0, 6.0),
    aten.linalg_matmul.default: _rename(aten.matmul.default),
    aten.concat.default: _rename(aten.cat.default),
    aten.concatenate.default: _rename(aten.cat.default),
    aten.convolution.default: _convolution,
    **{conv.padding: _named_padding for conv in _CONV.values()},
}
_REWRITES: dict[Op, Rewrite] = {
    **_RENAMINGS,
    **dict.fromkeys((aten.cat.default, aten.concat.default, aten.concatenate.default), _cat),
    aten.slice_scatter.default: _empty_write,
    aten.addmm.default: _addmm,
    aten.baddbmm.default: _product_and_sum,
    aten.einsum.default: einsum_to_matmul,
    aten.tensordot.default: tensordot_to_matmul,
    aten.inner.default: tensordot_to_matmul,
    aten.bilinear.default: bilinear_to_linear,
    **UNROLLINGS,
    aten._native_batch_norm_legit_no_training.default: _native_batch_norm,
    aten.alias.default: _drop,
    # The signature checks the inputs, and these would pin the graph to one device and dtype.
    aten._assert_tensor_metadata.default: _drop,
    aten._assert_scalar.default: _drop,
    aten.sym_constrain_range_for_size.default: _drop,
}
