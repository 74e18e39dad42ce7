"""Canonicalize's rewrite of a `cond` whose branches hold layers."""

import functools
import operator

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from qfx.ir import private
from qfx.ir.analysis import shapes
from qfx.ir.analysis.mutation import remove_local_mutation
from qfx.ir.analysis.origin import name_by_weight, op_name
from qfx.ir.analysis.work import bodies_of
from qfx.ir.edit import (
    add_call,
    add_constant,
    attribute,
    is_float,
    is_pointwise,
    is_pure,
    literal,
    nodes_in,
    op_of,
    replace,
    value_of,
)
from qfx.ir.numbers.annotations import set_reason
from qfx.ir.numbers.reasons import Cause, Reason
from qfx.ir.roles import PRODUCTS, multiply_adds, role_of

aten = torch.ops.aten
_COND = torch.ops.higher_order.cond
# Besides ops with a role, views and elementwise ones, these take any values.
_SAFE = "sym_size sum amax amin layer_norm rms_norm group_norm log_softmax pad relu6 zeros ones "
_SAFE += "full zeros_like ones_like new_zeros addmm einsum to _assert_tensor_metadata "
_SAFE += "cumsum var std max min argmax type_as bilinear tensordot lstm_cell gru_cell arange"


def inline_branches(graph: GraphModule) -> None:
    """cond(p, f, g, [x])  →  where(p, f(x), g(x)), with where(p, ·, 0) ahead of each layer of f

    So a branch's ranges come only from the data that takes it, and no NaN reaches a Q in the
    branch that is not taken. Both are computed. Where that could fail, the `cond` stays.
    """
    within: dict[Node, Node] = {}  # For a nested `cond`, whether the branch around it is taken.
    left = set[Node]()
    while conds := set(graph.graph.find_nodes(op="call_function", target=_COND)) - left:
        left.add(node := min(conds))
        if not multiply_adds(node, shapes.example_shape):
            continue
        if reason := _obstacle(node):
            set_reason(node, Reason(Cause.UNSUPPORTED, reason))
            continue
        taken = add_call(node, aten.reshape.default, node.args[0], [])
        if value_of(node.args[0]).dtype != torch.bool:
            taken = add_call(node, aten.ne.Scalar, taken, 0)
        gates = [taken, add_call(node, aten.logical_not.default, taken)]
        if node in within:
            gates = [add_call(node, aten.logical_and.default, within[node], p) for p in gates]
        bodies = [attribute(graph, literal(node, position)) for position in (1, 2)]
        results = [_inline(node, body, p, within) for body, p in zip(bodies, gates, strict=True)]
        for user in list(node.users):
            index = user.args[1]
            replace(user, add_call(node, aten.where.self, taken, *(r[index] for r in results)))
        graph.graph.erase_node(node)
        shapes.complete(graph)


def _obstacle(cond: Node) -> str | None:
    if not isinstance(value_of(cond.args[0]), torch.Tensor):
        return "it branches on a size, and only a branch on a tensor's values is quantized"
    bodies = bodies_of(cond)
    first, second = (map(value_of, nodes_in(b.graph.output_node().args)) for b in bodies)
    for a, b, result in zip(first, second, value_of(cond), strict=False):
        tensors = all(isinstance(x, torch.Tensor) for x in (a, b, result))
        if not tensors or not str(a.shape) == str(b.shape) == str(result.shape):
            return "the results of its branches differ in shape"
    for body in bodies:
        local = remove_local_mutation(body.graph)
        for node in body.graph.nodes:
            if node.target is _COND:
                if reason := _obstacle(node):
                    return reason
            elif node.op == "call_function" and not (local and _is_safe(node)):
                return f"{op_name(node)} in a branch might fail on data that takes the other one"
    return None


def _is_safe(node: Node) -> bool:
    if not isinstance(op := node.target, private.OpOverload):
        return op in (operator.getitem, operator.mul, operator.add, operator.sub)
    if op_of(node) in (aten.div, aten.floor_divide, aten.remainder, aten.fmod):
        return is_float(node)
    known = role_of(node) or op.is_view or is_pointwise(node)
    return private.name_of(op) in _SAFE.split() or bool(known and is_pure(node))


def _inline(cond: Node, module: GraphModule, taken: Node, within: dict[Node, Node]) -> list[Node]:
    body = module.graph
    copies = dict(zip(body.find_nodes(op="placeholder"), literal(cond, 3), strict=True))
    varying = {x for x, outer in copies.items() if outer.op != "get_attr"}

    @functools.cache
    def gated(x: Node) -> Node:
        return add_call(cond, aten.where.ScalarOther, taken, copies[x], 0.0)

    def operand(user: Node, x: Node) -> Node:
        # Any op with a role may get an observer. Between two such, the values are zeroed already.
        role, is_cond = role_of(user), user.target is _COND
        other_layer = not role and not is_cond and multiply_adds(user, shapes.example_shape)
        exposed = role in PRODUCTS or other_layer or (role and not role_of(x))
        return gated(x) if exposed and x in varying and is_float(x) else copies[x]

    for node in body.nodes:
        if node.op == "get_attr":  # The branch of a `cond` within this one, or a constant.
            copies[node] = add_constant(cond, "branch", attribute(module, node))
        elif node.op == "call_function":
            args, kwargs = map_arg((node.args, node.kwargs), functools.partial(operand, node))
            copies[node] = add_call(cond, node.target, *args, **kwargs)
            copies[node].meta["nn_module_stack"] = cond.meta.get("nn_module_stack", {})
            name_by_weight(copies[node])
            if node.target is _COND:
                within[copies[node]] = taken
            if varying.intersection(node.all_input_nodes):
                varying.add(node)
    return [copies[x] for x in nodes_in(body.output_node().args)]
