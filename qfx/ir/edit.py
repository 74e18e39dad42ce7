"""Reading and editing a graph of ATen ops."""

import functools
import keyword
import re
from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torch.fx.node import Argument, map_arg

from qfx.ir import private
from qfx.ir.types import Function, Handle, Runtime


def value_of(node: object) -> Runtime:
    """A node's example result: a tensor that has a shape and a dtype, but no data."""
    return node.meta.get("val") if isinstance(node, Node) else None


def is_float(node: object) -> bool:
    """FP8 does not count: such a tensor is quantized."""
    return _holds_floats(value_of(node))


def _holds_floats(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype.itemsize > 1


def are_floats(argument: Argument) -> bool:
    """Whether an argument is a float tensor, or a list of them."""
    nodes = nodes_in(argument)
    return bool(nodes) and all(map(is_float, nodes))


def nodes_in(argument: Argument) -> list[Node]:
    found: list[Node] = []
    map_arg(argument, found.append)
    return found


def operand(node: Node, position: int = 0) -> Node:
    """An argument that the op's schema says is a tensor."""
    found = node.args[position]
    assert isinstance(found, Node), found
    return found


def literal(node: Node, position: int) -> Runtime:
    """Any other argument, such as a list of sizes."""
    return node.args[position]


def results_of(graph: GraphModule) -> list[Runtime]:
    """The nodes that a graph of flat tensors returns."""
    return list(literal(graph.graph.output_node(), 0))


def readers(node: Node) -> list[Node]:
    """The users of a tensor's values, and not only of its sizes."""
    return [user for user in node.users if user.target is not torch.ops.aten.sym_size.int]


def reachable(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """These nodes, their neighbours, theirs, and so on."""
    pending = list(found := set(start))
    while pending:
        pending += (new := set(neighbours(pending.pop())) - found)
        found |= new
    return found


def op_of(node: Node) -> object:
    """A node's op without its overload, such as `aten.add`."""
    return getattr(node.target, "overloadpacket", None)


def schema_of(node: Node) -> Handle:
    return private.schema(node.target)


def parameter_names(node: Node) -> list[str]:
    schema = schema_of(node)
    return [parameter.name for parameter in schema.arguments] if schema else []


def arguments(node: Node) -> dict[str, Runtime]:
    """All of an op's arguments by name, in the schema's order, with the defaults filled in."""
    return {
        p.name: node.args[i] if i < len(node.args) else node.kwargs.get(p.name, p.default_value)
        for i, p in enumerate(schema_of(node).arguments)
    }


def is_mutation(node: Node) -> bool:
    schema = schema_of(node)
    return schema is not None and schema.is_mutable


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_pure(node: Node) -> bool:
    """Whether a call's result depends on its arguments alone, and it does nothing else."""
    if node.op != "call_function" or isinstance(node.target, private.HigherOrderOperator):
        return False
    if schema_of(node) is None:
        return True
    return bool(schema_of(node).returns) and not is_mutation(node) and not is_random(node)


def is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments(node)
    return not (given.get("train") is False or given.get("dropout_p") == 0)


def owner_of(node: Node) -> GraphModule:
    assert node.graph.owning_module is not None
    return node.graph.owning_module


def attribute(graph: nn.Module, node: Node) -> Runtime:
    return functools.reduce(getattr, str(node.target).split("."), graph)


def constant_of(node: object) -> torch.Tensor | None:
    """The tensor that a node reads from its module, unless the graph also writes to it."""
    if not isinstance(node, Node) or node.op != "get_attr":
        return None
    if any(is_mutation(user) and user.args[0] is node for user in node.users):
        return None
    tensor = attribute(owner_of(node), node)
    return tensor.detach() if isinstance(tensor, torch.Tensor) else None


def store(
    root: nn.Module, name: str, value: torch.Tensor | nn.Module, *, buffer: bool = False
) -> str:
    """Keep a tensor or a module under `name`, or under a free and valid name like it.

    Float tensors become frozen parameters, which `.half()` converts, unless `buffer` is set.
    """
    *parents, leaf = (re.sub(r"\W", "_", part, flags=re.ASCII) or "_" for part in name.split("."))
    path = []
    for part in parents:
        while keyword.iskeyword(part) or (_taken(root, part) and not _is_child(root, part)):
            part += "_"
        if not _is_child(root, part):
            root.add_module(part, nn.Module())
        root = root.get_submodule(part)
        path.append(part)
    free, count = leaf, 0
    while keyword.iskeyword(free) or _taken(root, free):
        count += 1
        free = f"{leaf}_{count}"
    if isinstance(value, nn.Module):
        root.add_module(free, value)
    elif _holds_floats(value) and not buffer:
        root.register_parameter(free, nn.Parameter(value, requires_grad=False))
    else:
        root.register_buffer(free, value)
    return ".".join([*path, free])


def _is_child(module: nn.Module, name: str) -> bool:
    return name in private.members_of(module)[2]


def _taken(module: nn.Module, name: str) -> bool:
    return hasattr(module, name) or hasattr(GraphModule, name) or name in ("meta", "signature")


def add_constant(before: Node, name: str, tensor: torch.Tensor, *, buffer: bool = False) -> Node:
    """Store a tensor in the graph's module, and read it just ahead of `before`."""
    target = store(owner_of(before), name, tensor, buffer=buffer)
    with before.graph.inserting_before(before):
        return before.graph.create_node("get_attr", target)


def lay_out(constant: Node, layout: torch.memory_format) -> None:
    """Store a conv's weight in another layout, if it is on the CPU."""
    graph = owner_of(constant)
    owner, _, name = str(constant.target).rpartition(".")
    if (old := attribute(graph, constant)).ndim == 4 and old.is_cpu:
        new = old.detach().to(memory_format=layout)
        new = nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new
        setattr(graph.get_submodule(owner), name, new)


def add_call(before: Node, op: Function, *args: Argument, **kwargs: Argument) -> Node:
    """Call an op just ahead of `before`, as a part of the same module of the user's."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    node.meta = {k: v for k, v in before.meta.items() if k in ("nn_module_stack", "stack_trace")}
    if "nn_module_stack" in node.meta:
        node.meta["nn_module_stack"] = stack_of(before)
    return node


def stack_of(node: Node) -> dict[str, tuple[str, str]]:
    """The modules that a node's successors are in. One in the top `forward` passes on its name."""
    stack = node.meta.get("nn_module_stack", {})
    named = node.op != "call_function" or any(path for path, _ in stack.values())
    return stack if named else {**stack, node.name: (node.name, "")}


def size_at(before: Node, x: Node, axis: int) -> int | Node:
    """The size of one of a tensor's axes, read just ahead of `before` if it varies."""
    size = value_of(x).shape[axis]
    return size if isinstance(size, int) else add_call(before, torch.ops.aten.sym_size.int, x, axis)


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def prune(graph: GraphModule) -> None:
    """Drop the nodes, tensors and submodules that no output needs, and regenerate the code."""
    for node in reversed(graph.graph.nodes):
        if not node.users and (node.op == "get_attr" or is_pure(node)):
            graph.graph.erase_node(node)
    used = {node.target for node in graph.graph.nodes if node.op in ("get_attr", "call_module")}
    _drop_unused(graph, "", used)
    graph.recompile()


def _drop_unused(module: nn.Module, prefix: str, used: set[object]) -> None:
    for name in [name for members in private.members_of(module) for name in members]:
        if prefix + name in used:
            continue
        child = private.members_of(module)[2].get(name)
        if child is not None:
            _drop_unused(child, f"{prefix}{name}.", used)
        if child is None or not any(private.members_of(child)):
            delattr(module, name)
