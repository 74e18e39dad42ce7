"""Choosing the edges to quantize, from a target and the table of roles."""

import collections
import dataclasses
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from qfx.errors import Error
from qfx.ir.annotations import annotate_for_target, annotation_of, reason_of, set_reason
from qfx.ir.edit import constant_of, is_float, nodes_in, operand, readers, value_of
from qfx.ir.masks import masked_scores
from qfx.ir.origin import Pattern, select
from qfx.ir.reasons import Cause, Reason
from qfx.ir.roles import WEIGHTED, channel_axis, check_role, role_of
from qfx.ir.spec import Spec
from qfx.ir.state import State
from qfx.passes.base import Pass
from qfx.passes.rewrite.fused_attention import attention_products
from qfx.targets import Target, get_target

# The roles whose kernels can apply an activation to their result.
_FUSES = (*WEIGHTED, "add", "mul", "batch_norm")
_BINARY = ("add", "mul", "matmul")
_COPIES = (torch.ops.aten.to.dtype, torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)


Exclude = Iterable[Pattern] | Pattern


def patterns_of(exclude: Exclude | None) -> tuple[Pattern, ...]:
    """One pattern or several, as a tuple. An iterator is read here, once."""
    if isinstance(exclude, Iterable) and not isinstance(exclude, str):
        return tuple(exclude)
    return () if exclude is None else (exclude,)


class NothingToQuantize(Error):
    """No op of a graph can be quantized."""


@dataclasses.dataclass(frozen=True)
class Annotate(Pass):
    """Marks the inputs of a target's anchors, and of the followers that lie between them.

    conv → relu → max_pool → conv → softmax  →  Q conv → relu → Q max_pool → Q conv → softmax

    Nodes that an earlier pass annotated keep their annotations. An op stays in float if it is
    excluded, computes on integers or in float64, or handles an attention mask. Each such op gets a
    reason, which `qfx.inspect` shows.

    Attributes:
        exclude: Modules to keep in float, by name, glob or type.
    """

    target: Target | str = "cpu"
    _: dataclasses.KW_ONLY
    exclude: Exclude = ()

    needs = ("canonical",)
    precedes = ("observed", "quantized")
    leaves = ("annotated",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", get_target(self.target))
        object.__setattr__(self, "exclude", patterns_of(self.exclude))

    def run(self, graph: GraphModule) -> bool:
        target = State(graph).target = get_target(self.target)
        excluded = select(graph, patterns_of(self.exclude))
        eligible, masked = [], set() if target.fx_exact else masked_scores(graph.graph)
        attention = attention_products(graph.graph) if target.attention == "float" else set()
        for node in graph.graph.nodes:
            if role_of(node) is None or annotation_of(node):
                continue
            check_role(node, {*target.anchors, *target.followers, *target.shared, *target.fused})
            reason = None
            if node in excluded:
                reason = Reason(Cause.EXCLUDED, f"excluded by {excluded[node]!r}", excluded[node])
            elif node in attention:
                reason = Reason(Cause.TARGET, "the engine fuses attention in float")
            elif node in masked:
                reason = Reason(Cause.UNSUPPORTED, "it works with an attention mask")
            elif why := _obstacle(node, target):
                reason = Reason(Cause.UNSUPPORTED, why)
            set_reason(node, reason)
            if reason is None:
                eligible.append(node)
        chosen = _choose(eligible, target)
        fused = {user for node in chosen if (user := _fused_activation(node, target))}
        fused -= set(excluded)
        for node in eligible:
            if node in fused:
                output = target.activation if target.quantize_outputs else None
                annotate_for_target(node, output=output)
            elif node in chosen:
                _annotate(node, target, chosen, ends=not fused.intersection(node.users))
            elif role_of(node) in target.followers:
                set_reason(node, Reason(Cause.TARGET, "it does not lie between quantized ops"))
            else:
                why = f"the {target.name} target leaves this op in float"
                set_reason(node, Reason(Cause.TARGET, why))
        if not any(map(annotation_of, graph.graph.nodes)):
            reasons = collections.Counter(reason_of(node) for node in graph.graph.nodes)
            why = "; ".join(f"{count} × {reason}" for reason, count in reasons.items() if reason)
            raise NothingToQuantize(
                f"Nothing in this model can be quantized for {target.name!r} "
                f"({why or 'it has no conv, linear or matmul'}). Exclude less, or keep it in float."
            )
        return True


def _operands(node: Node) -> dict[int, list[Node]]:
    """The tensors that an op computes on, by position: not its bias, sizes or statistics."""
    count = 2 if role_of(node) in (*WEIGHTED, *_BINARY) else 1
    found = {i: nodes_in(argument) for i, argument in enumerate(node.args[:count])}
    return {i: xs for i, xs in found.items() if xs and isinstance(value_of(xs[0]), torch.Tensor)}


def _tensors(node: Node) -> list[Node]:
    return [x for tensors in _operands(node).values() for x in tensors]


def _obstacle(node: Node, target: Target) -> str | None:
    if not all(map(is_float, [node, *_tensors(node)])):
        return "it does not compute on float tensors"
    if any(value_of(x).dtype == torch.float64 for x in _tensors(node)):
        return "it computes in float64"
    if node.kwargs.get("alpha", 1) != 1:
        return "it scales an operand by alpha"
    product = role_of(node) in (*WEIGHTED, "matmul")
    if target.activation.dynamic and product and constant_of(node.args[1]) is None:
        return "its weight is computed, and dynamic quantization calibrates nothing"
    if target.fx_exact and role_of(node) == "batch_norm" and value_of(node).ndim < 4:
        return "the FX flow leaves BatchNorm1d in float"
    for x in _tensors(node):
        constant = constant_of(x)
        if constant is not None and role_of(node) not in WEIGHTED and not constant.isfinite().all():
            return "a constant operand is not finite"
    return None


def _choose(eligible: list[Node], target: Target) -> set[Node]:
    """The anchors, and the followers that take only quantized tensors and lead to an anchor."""
    anchors = {node for node in eligible if role_of(node) in target.anchors}
    followers = {node for node in eligible if role_of(node) in target.followers}
    passing = followers | {node for node in eligible if role_of(node) in (*target.fused, "dropout")}
    leads = set(anchors)
    for node in reversed(eligible):
        # A float user of a cat would get its small parts quantized with its large ones' scale.
        enough = all if role_of(node) == "cat" else any
        if node in passing and enough(
            user in leads and _takes_as_activation(user, node, target) for user in readers(node)
        ):
            leads.add(node)
    quantized = anchors | {x for node in anchors for x in _tensors(node)}
    fed = set()
    for node in eligible:
        if node in passing and node in leads and quantized.issuperset(_tensors(node)):
            quantized.add(node)
            fed.add(node)
    # Quantizing before a scalar add or mul costs accuracy, and engines fuse those anyway.
    by_number = {n for n in followers if role_of(n) in _BINARY and len(_tensors(n)) == 1}
    return anchors | (followers & fed) - by_number


def _fused_activation(node: Node, target: Target) -> Node | None:
    user = next(iter(node.users)) if len(node.users) == 1 else None
    fuses = user and role_of(node) in _FUSES and role_of(user) in target.fused
    return user if fuses and user and not annotation_of(user) else None


def _annotate(node: Node, target: Target, chosen: set[Node], ends: bool) -> None:
    role = role_of(node)
    inputs: dict[str | int, Spec] = dict.fromkeys(_operands(node), target.activation)
    if role in (*WEIGHTED, "matmul"):
        inputs = {0: _first_operand(node, target), 1: _second_operand(node, target)}
    if role == "add" and target.fuse_residual:
        for position, [x] in _operands(node).items():
            if x in chosen and role_of(x) == "conv" and len(x.users) == 1 and len(inputs) == 2:
                del inputs[position]
    by_number = role in ("add", "mul") and len(_tensors(node)) == 1
    share = role in target.shared or (by_number and target.fx_exact)
    if role == "cat" and role not in target.anchors:
        share = share and all(_feeds_only(x, node, target) for x in _tensors(node))
    output = target.activation if ends and (target.quantize_outputs or share) else None
    annotate_for_target(node, inputs=inputs, output=output, share=share)


def _takes_as_activation(user: Node, x: Node, target: Target) -> bool:
    """A product's operand may have its own spec, and quantizing twice costs accuracy."""
    if role_of(user) not in (*WEIGHTED, "matmul"):
        return True
    spec = _first_operand if user.args[0] is x else _second_operand
    return spec(user, target) == target.activation


def _feeds_only(x: Node, user: Node, target: Target) -> bool:
    """Whether widening a tensor's range would affect no op but this user."""
    while readers(x) == [user]:
        if role_of(x) not in target.shared or len(_tensors(x)) != 1:
            return True
        x, user = _tensors(x)[0], x
    return False


def _has_channels(node: Node) -> bool:
    """Engines have no per-channel kernel for a vector, or for a stack of matrices."""
    rank = value_of(node.args[1]).ndim
    return rank == 2 if role_of(node) == "matmul" else rank > 1


def _first_operand(node: Node, target: Target) -> Spec:
    """Engines that want a symmetric `operand` have no kernel for a zero point on the other side."""
    if role_of(node) != "matmul" or constant_of(node.args[1]) is not None or not target.operand:
        return target.activation
    x = operand(node)
    while role_of(x) in ("reshape", "dropout") or x.target in _COPIES:
        x = operand(x)
    if role_of(x) in ("softmax", "relu") or x.target is torch.ops.aten.exp.default:
        return target.activation  # Its range starts at zero anyway.
    return dataclasses.replace(target.operand, bounds=None)


def _second_operand(node: Node, target: Target) -> Spec:
    weight = constant_of(node.args[1])
    if role_of(node) == "matmul" and (weight is None or target.fx_exact):
        return target.operand or target.activation
    if weight is None and _channels_vary(node, target):
        return target.operand or _per_tensor(target.weight)
    if target.weight.axis is None or not _has_channels(node):
        return _per_tensor(target.weight)
    return dataclasses.replace(target.weight, axis=channel_axis(node))


def _channels_vary(layer: Node, target: Target) -> bool:
    """Whether a computed weight's channels may be other ones on the next call, such as samples."""
    kernel = operand(layer, 1)
    if target.fx_exact and _has_channels(layer):  # The FX flow has per-channel scales even so.
        return not isinstance(value_of(kernel).shape[channel_axis(layer)], int)
    seen, pending = {kernel}, [kernel]
    while pending:
        if (node := pending.pop()).op == "placeholder":
            return True
        pending += (new := [x for x in node.all_input_nodes if x not in seen])
        seen.update(new)
    return False


def _per_tensor(spec: Spec) -> Spec:
    # A user's per-channel observer has chosen its axis already.
    own = callable(spec.observer) and spec.axis is not None
    return dataclasses.replace(spec, axis=None, observer="minmax" if own else spec.observer)
