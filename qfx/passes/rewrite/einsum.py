"""Canonicalize's rewrites of einsums and other products that are matmuls."""

import functools
import string

import torch
from torch.fx import Node

from qfx.ir.edit import add_call, arguments, constant_of, replace, size_at, value_of

aten = torch.ops.aten


def einsum_to_matmul(node: Node) -> None:
    """einsum("bhid,bhjd->bhij", q, k)  →  matmul(q, permute(k, …))

    Traces, and sums over an axis of one operand alone, stay as they are.
    """
    equation, tensors, _ = arguments(node).values()
    _contract(node, equation, tensors)


def _contract(node: Node, equation: str, tensors: list[Node]) -> None:
    *terms, result = _labels(equation, [value_of(x).ndim for x in tensors])
    if len(terms) != 2 or any(len(set(term)) != len(term) for term in terms):
        return
    (left, a), (right, b) = pairs = list(zip(terms, tensors, strict=True))
    if constant_of(a) is not None:  # A weight is the second operand.
        (right, b), (left, a) = pairs
    inner = [label for label in left if label not in result]
    if not inner or set(inner) != set(right) - set(result):
        return
    if any(_size(a, left, label) != _size(b, right, label) for label in inner):
        return  # One side broadcasts.
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]

    call = functools.partial(add_call, node)
    # Against a plain matrix, matmul takes the rows on any number of axes.
    groups = [rows] if batch or not rows else [[label] for label in rows]
    product = call(
        aten.matmul.default,
        _arranged(call, a, left, [*([label] for label in batch), *groups, inner]),
        _arranged(call, b, right, [*([label] for label in batch), inner, columns]),
    )
    for axis, group, x, term in ((-2, groups[-1], a, left), (-1, columns, b, right)):
        sizes = [size_at(node, x, term.index(label)) for label in group]
        if len(group) > 1:
            product = call(aten.unflatten.int, product, axis, sizes)
        elif not group:
            product = call(aten.squeeze.dim, product, axis)
    replace(node, _arranged(call, product, [*batch, *rows, *columns], [[x] for x in result]))


def tensordot_to_matmul(node: Node) -> None:
    a, b, *axes = arguments(node).values()
    left, right = axes or ([-1], [-1])  # `inner` sums over the last axes.
    ranks = value_of(a).ndim, value_of(b).ndim
    if not all(ranks) or sum(ranks) > len(string.ascii_letters):
        return
    first, second = list(string.ascii_letters[: ranks[0]]), list(string.ascii_letters[-ranks[1] :])
    for i, j in zip(left, right, strict=True):
        second[j] = first[i]
    result = [label for label in first + second if (label in first) != (label in second)]
    _contract(node, f"{''.join(first)},{''.join(second)}->{''.join(result)}", [a, b])


def bilinear_to_linear(node: Node) -> None:
    """The weight is (out, first, second). The first input makes a matrix for the second."""
    input1, input2, weight, bias = arguments(node).values()
    call = functools.partial(add_call, node)
    rows = call(aten.flatten.using_ints, call(aten.transpose.int, weight, 1, 2), 0, 1)
    sizes = [size_at(node, weight, axis) for axis in (0, 2)]
    matrices = call(aten.unflatten.int, call(aten.linear.default, input1, rows, None), -1, sizes)
    column = call(aten.unsqueeze.default, input2, -1)
    result = call(aten.squeeze.dim, call(aten.matmul.default, matrices, column), -1)
    replace(node, result if bias is None else call(aten.add.Tensor, result, bias))


def _size(x: Node, term: list[str], label: str) -> str:
    """As text, since comparing symbolic sizes would add a guard."""
    return str(value_of(x).shape[term.index(label)])


def _labels(equation: str, ranks: list[int]) -> list[list[str]]:
    """A label for each axis of each operand, then of the result. "..." becomes numbers."""
    given, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = given.split(",")
    hidden = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        result = "." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    return [
        [y for x in term for y in (map(str, range(count, 0, -1)) if x == "." else [x])]
        for term, count in zip([*terms, result], [*hidden, max(hidden)], strict=True)
    ]


def _arranged(
    call: functools.partial[Node], x: Node, term: list[str], groups: list[list[str]]
) -> Node:
    """One axis for each group of labels."""
    order = [term.index(label) for group in groups for label in group]
    if order != sorted(order):
        x = call(aten.permute.default, x, order)
    for axis, group in enumerate(groups):
        if len(group) > 1:
            x = call(aten.flatten.using_ints, x, axis, axis + len(group) - 1)
        elif not group:
            x = call(aten.unsqueeze.default, x, axis)
    return x
