"""Choosing the edges to quantize, from a target and the table of roles."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping

import torch
from torch.fx import GraphModule, Node

from qfx.errors import Error
from qfx.ir.analysis.masks import masked_scores
from qfx.ir.analysis.origin import Pattern
from qfx.ir.analysis.served import is_head
from qfx.ir.edit import constant_of, is_float, literal, nodes_in, operand, readers, value_of
from qfx.ir.module import Module
from qfx.ir.numbers.annotations import annotate_for_target, annotation_of, reason_of, set_reason
from qfx.ir.numbers.layers import why_scores_in_float
from qfx.ir.numbers.reasons import Cause, Reason
from qfx.ir.numbers.spec import Spec
from qfx.ir.roles import WEIGHTED, check_role, is_product, role_of
from qfx.ir.state import State
from qfx.passes.base import Pass
from qfx.passes.quantize.experts import annotate_experts, routers
from qfx.passes.quantize.overrides import Overrides, choices, reason_for, resolved
from qfx.passes.quantize.weight_specs import annotate_tables, note_blocks, second_operand
from qfx.passes.rewrite.fused_attention import attention_products
from qfx.targets import Target, get_target

# The roles whose kernels can apply an activation to their result.
_FUSES = (*WEIGHTED, "add", "mul", "batch_norm")
_BINARY = ("add", "mul", "matmul")
_HARDSWISH, _CONV1D = torch.ops.aten.hardswish.default, torch.ops.aten.conv1d.default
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

    Without an activation spec it marks only weights. Nodes that an earlier pass annotated keep
    their annotations. An op stays in float if it is excluded, computes on integers or in float64,
    or handles an attention mask. Each such op gets a reason, which `qfx.inspect` shows.

    Attributes:
        exclude: Modules to keep in float, by name, glob or type.
        overrides: Other specs for some modules, as for `qfx.quantize`.
    """

    target: Target | str = "cpu"
    _: dataclasses.KW_ONLY
    exclude: Exclude = ()
    overrides: Overrides | None = dataclasses.field(default=None, hash=False)

    needs = ("canonical",)
    precedes = ("observed", "quantized")
    leaves = ("annotated",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "target", get_target(self.target))
        object.__setattr__(self, "exclude", patterns_of(self.exclude))
        object.__setattr__(self, "overrides", resolved(self.overrides) or None)

    def run(self, graph: GraphModule) -> bool:
        target = State(graph).target = get_target(self.target)
        chosen_for = choices(graph, target, patterns_of(self.exclude), self.overrides)
        targets = _eligible(graph, target, chosen_for)
        chosen = _choose({node: own for node, own in targets.items() if own.activation})
        fused = {user for node in chosen if (user := _fused_activation(node, target))}
        fused = {node for node in fused if isinstance(chosen_for[node], Target)}
        for node, own in targets.items():
            if node in fused:
                output = own.activation if target.quantize_outputs else None
                annotate_for_target(node, output=output)
            elif role_of(node) == "experts":
                annotate_experts(node, own)
            elif node in chosen:
                _annotate(node, own, chosen, ends=not fused.intersection(node.users))
            elif not own.activation and is_product(node) and role_of(node) in target.anchors:
                annotate_for_target(node, inputs={1: second_operand(node, own)})
            elif role_of(node) in target.followers:
                set_reason(node, Reason(Cause.TARGET, "it does not lie between quantized ops"))
            else:
                why = f"the {target.name} target leaves this op in float"
                set_reason(node, Reason(Cause.TARGET, why))
            if is_product(node):
                note_blocks(node, own.weight, 1)
        annotate_tables(chosen_for)
        for node in graph.graph.nodes:
            if repair := State(graph).repairs.get(node.name):
                set_reason(node, reason_for(repair))
        if not any(map(annotation_of, graph.graph.nodes)):
            reasons = collections.Counter(reason_of(node) for node in graph.graph.nodes)
            why = "; ".join(f"{count} × {reason}" for reason, count in reasons.items() if reason)
            raise NothingToQuantize(
                f"Nothing in this model can be quantized for {target.name!r} "
                f"({why or 'it has no conv, linear or matmul'}). Exclude less, or keep it in float."
            )
        return True


def _eligible(
    graph: GraphModule, target: Target, chosen_for: Mapping[Node, Target | Reason]
) -> dict[Node, Target]:
    """The ops that may be quantized, each with its target. The others get their reasons."""
    eligible, masked = {}, masked_scores(graph.graph) if target.rules.spares_masks else set()
    attention, routing = _fused_in_float(graph, target), routers(graph.graph)
    for node, own in chosen_for.items():
        if role_of(node) is None or annotation_of(node):
            continue
        check_role(node, {*target.anchors, *target.followers, *target.shared, *target.fused})
        reason = None
        if isinstance(own, Reason):
            reason = own
        elif node in attention:
            reason = Reason(Cause.TARGET, "the engine fuses attention in float")
        elif node in routing:
            reason = Reason(Cause.TARGET, "it chooses among experts")
        elif node in masked:
            reason = Reason(Cause.UNSUPPORTED, "it works with an attention mask")
        elif why := _obstacle(node, own):
            reason = Reason(Cause.UNSUPPORTED, why)
        else:
            eligible[node] = own
        set_reason(node, reason)
    return eligible


def _fused_in_float(graph: GraphModule, target: Target) -> set[Node]:
    if target.attention == "open":
        return set()
    if target.attention == "float":
        return attention_products(graph.graph)
    whole = [node for node in graph.graph.nodes if role_of(node) == "attention"]
    if isinstance(graph, Module) and graph.signature.state:  # Engines fuse it with its cache.
        return {*whole, *attention_products(graph.graph)}
    return {
        *filter(why_scores_in_float, whole),
        *attention_products(graph.graph, with_scores=False),
    }


def _operands(node: Node) -> dict[int, list[Node]]:
    """The tensors that an op computes on, by position: not its bias, sizes or statistics."""
    count = 2 if role_of(node) in (*WEIGHTED, *_BINARY, "attention") else 1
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
    if target.activation and target.activation.per_token and not _takes_token_scales(node):
        return "only a layer with a matrix of weights takes a scale for each token"
    if target.activation and target.activation.in_dynamic_blocks and is_product(node):
        return _obstacle_to_blocks(node, target.activation)
    if not target.calibrated and is_product(node) and constant_of(node.args[1]) is None:
        if target.activation is None:
            return "it has no constant weight, and only weights are quantized"
        return "its weight is computed, and dynamic quantization calibrates nothing"
    if not target.activation and _is_short_conv(node):
        return "it has too few weights to gain from compressing them"
    if role_of(node) == "batch_norm" and value_of(node).ndim < 4 and not target.rules.batch_norm_1d:
        return "the FX flow leaves BatchNorm1d in float"
    for x in _tensors(node):
        constant = constant_of(x)
        if constant is not None and role_of(node) not in WEIGHTED and not constant.isfinite().all():
            return "a constant operand is not finite"
    return None


def _obstacle_to_blocks(node: Node, spec: Spec) -> str | None:
    weight = constant_of(node.args[1])
    if role_of(node) == "experts":
        return None
    if role_of(node) != "linear" or weight is None or weight.ndim != 2:
        return "only a linear layer with a constant weight computes in FP4"
    if weight.shape[1] % (spec.block_size or 1):
        return f"its width does not divide into blocks of {spec.block_size}"
    return "it scores the tokens, which FP4 does poorly" if is_head(node) else None


def _is_short_conv(node: Node) -> bool:
    """A depthwise Conv1d between linear layers, as in a recurrent language model."""
    depthwise = node.target is _CONV1D and value_of(node.args[1]).shape[1] == 1 < literal(node, 6)
    return depthwise and any(role_of(x) == "linear" for x in node.graph.nodes)


def _takes_token_scales(node: Node) -> bool:
    return is_product(node) and value_of(node.args[1]).ndim > 1


def _choose(eligible: Mapping[Node, Target]) -> set[Node]:
    """The anchors, and the followers that take only quantized tensors and lead to an anchor."""
    anchors = {node for node, own in eligible.items() if _is_anchor(node, own)}
    followers = {node for node, own in eligible.items() if role_of(node) in own.followers}
    followers = {node for node in followers if not _is_better_in_float(node)}
    passing = followers | {
        n for n, own in eligible.items() if role_of(n) in (*own.fused, "dropout")
    }
    while (between := _between(eligible, anchors, passing)) != passing:
        passing = between  # An op that stays in float cuts the paths through it.
    # Quantizing before a scalar add or mul costs accuracy, and engines fuse those anyway.
    by_number = {n for n in followers if role_of(n) in _BINARY and len(_tensors(n)) == 1}
    return anchors | (followers & passing) - by_number


def _is_anchor(node: Node, target: Target) -> bool:
    scores = role_of(node) == "attention" and target.attention == "scores" and target.calibrated
    return scores or role_of(node) in target.anchors


def _is_better_in_float(node: Node) -> bool:
    """Engines compute `x × gate(x)` in float. Most results are small, and a product or an average
    of them, as in squeeze-and-excitation, would magnify their rounding."""
    gated = (role_of(x) == "gate" or x.target is _HARDSWISH for x in _tensors(node))
    return role_of(node) in ("mul", "avg_pool") and any(gated)


def _between(eligible: Mapping[Node, Target], anchors: set[Node], passing: set[Node]) -> set[Node]:
    leads = set(anchors)
    for node, target in reversed([*eligible.items()]):
        # A float user of a cat would get its small parts quantized with its large ones' scale.
        enough = all if role_of(node) == "cat" else any
        if node in passing and enough(
            user in leads and _spec_for(node, user, eligible[user]) == target.activation
            for user in readers(node)
        ):
            leads.add(node)
    quantized = {node for node in anchors if role_of(node) != "attention"}  # It ends in float.
    quantized |= {x for node in anchors for x in _tensors(node)}
    fed = set()
    for node in eligible:
        if node in passing and node in leads and quantized.issuperset(_tensors(node)):
            quantized.add(node)
            fed.add(node)
    return fed


def _fused_activation(node: Node, target: Target) -> Node | None:
    user = next(iter(node.users)) if len(node.users) == 1 else None
    fuses = user and role_of(node) in _FUSES and role_of(user) in target.fused
    return user if fuses and user and not annotation_of(user) else None


def _annotate(node: Node, target: Target, chosen: set[Node], ends: bool) -> None:
    role = role_of(node)
    assert target.activation is not None
    inputs: dict[str | int, Spec] = dict.fromkeys(_operands(node), target.activation)
    if _multiplies(node):
        inputs = {0: _first_operand(node, target), 1: second_operand(node, target)}
    if role == "add" and target.fuse_residual:
        for position, [x] in _operands(node).items():
            if x in chosen and role_of(x) == "conv" and len(x.users) == 1 and len(inputs) == 2:
                del inputs[position]
    by_number = role in ("add", "mul") and len(_tensors(node)) == 1
    share = role in target.shared or (by_number and target.rules.shares_with_numbers)
    if role == "cat" and role not in target.anchors:
        share = share and all(_feeds_only(x, node, target) for x in _tensors(node))
    output = target.activation if ends and (target.quantize_outputs or share) else None
    annotate_for_target(node, inputs=inputs, output=output, share=share)


def _multiplies(node: Node) -> bool:
    """Whether it multiplies its first two operands, as attention does its query and key."""
    return is_product(node) or role_of(node) == "attention"


def _spec_for(x: Node, user: Node, target: Target) -> Spec | None:
    """A product's operand may have its own spec, and quantizing twice costs accuracy."""
    if not _multiplies(user):
        return target.activation
    return (_first_operand if user.args[0] is x else second_operand)(user, target)


def _feeds_only(x: Node, user: Node, target: Target) -> bool:
    """Whether widening a tensor's range would affect no op but this user."""
    while readers(x) == [user]:
        if role_of(x) not in target.shared or len(_tensors(x)) != 1:
            return True
        x, user = _tensors(x)[0], x
    return False


def _first_operand(node: Node, target: Target) -> Spec:
    """Engines that want a symmetric `operand` have no kernel for a zero point on the other side."""
    assert target.activation is not None
    if role_of(node) in WEIGHTED or constant_of(node.args[1]) is not None or not target.operand:
        return target.activation
    x = operand(node)
    while role_of(x) in ("reshape", "dropout") or x.target in _COPIES:
        x = operand(x)
    if role_of(x) in ("softmax", "relu") or x.target is torch.ops.aten.exp.default:
        return target.activation  # Its range starts at zero anyway.
    return dataclasses.replace(target.operand, bounds=None)
