"""Turning in-place ops into functional ones, where that needs no more than a new name."""

import operator

import torch
from torch.fx import Graph, Node

from qfx.ir import private
from qfx.ir.edit import arguments, is_mutation, nodes_in, schema_of, value_of
from qfx.ir.private import Op

aten = torch.ops.aten


def remove_local_mutation(graph: Graph) -> bool:
    """Make every in-place op functional, or change nothing and return False.

    Renaming is enough when nothing reads the old value afterwards, through any view. That is the
    usual case, and it is several times quicker than PyTorch's general functionalization.
    The `copy_` calls that end a graph, and write back to its inputs and buffers, stay.
    """
    order = {node: index for index, node in enumerate(graph.nodes)}
    storage: dict[Node, Node] = {}
    last_read: dict[Node, int] = {}
    renames = {}
    write_backs = _write_backs(graph)
    for node, index in order.items():
        source = node.args[0] if node.args and may_alias(node) else None
        base = storage[node] = storage[source] if isinstance(source, Node) else node
        if updates_statistics(node):
            return False
        if is_mutation(node) and node not in write_backs:
            renames[node] = _functional(node)
            outside = base.op in ("placeholder", "get_attr")
            if renames[node] is None or outside or last_read.get(base, index) > index:
                return False
        last_read[base] = max([last_read.get(base, index), *(order[u] for u in node.users)])
    for node, op in renames.items():
        node.target = op
    return True


def _write_backs(graph: Graph) -> set[Node]:
    found = set()
    node = graph.output_node().prev
    while node.target is aten.copy_.default and nodes_in(node.args)[0].op != "call_function":
        found.add(node)
        node = node.prev
    return found


def may_alias(node: Node) -> bool:
    schema = schema_of(node)
    if schema is None:
        return node.target is operator.getitem
    # These return their input when they have nothing to do, and their schemas do not say so.
    if "dropout" in schema.name or schema.name in ("aten::type_as", "aten::_unsafe_view"):
        return True
    return bool(schema.arguments) and schema.arguments[0].alias_info is not None


def updates_statistics(node: Node) -> bool:
    """Norms in training mode write to their running statistics, whatever their schemas say."""
    if node.target not in (aten.batch_norm.default, aten.instance_norm.default):
        return False
    given = arguments(node)
    training = given.get("training", given.get("use_input_stats"))
    return given["running_mean"] is not None and bool(training)


def _functional(node: Node) -> Op | None:
    namespace, name = schema_of(node).name.split("::")
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    op = getattr(packet, schema_of(node).overload_name or "default", None)
    if op is None or private.schema(op).is_mutable or torch.Tag.inplace_view in node.target.tags:  # type: ignore[union-attr]
        return None
    # An in-place op keeps its first operand's dtype, where the functional one would promote.
    dtype = value_of(node).dtype
    others = [value_of(x) for x in nodes_in(node.args[1:])]
    wider = any(
        torch.promote_types(dtype, x.dtype) != dtype for x in others if isinstance(x, torch.Tensor)
    )
    return None if wider or name in ("eq", "ne", "lt", "le", "gt", "ge") else op
