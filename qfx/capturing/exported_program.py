"""From an `ExportedProgram` to a graph with its own weights, and its conditions on sizes."""

import re
from collections.abc import Sequence

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from qfx.capturing.tracing import ORIGIN
from qfx.errors import Error
from qfx.ir import conditions, shapes
from qfx.ir.edit import attribute, prune, results_of, store, value_of
from qfx.ir.module import Module
from qfx.ir.origin import class_name, modules_of
from qfx.ir.roles import WEIGHTED, role_of


def to_module(program: ExportedProgram, names: Sequence[str]) -> Module:
    """A module with its own copies of the weights, from the export of a wrapper's `model`."""
    module = Module(nn.Module(), Graph())
    graph, copies, by_name = module.graph, dict[Node, Node](), dict[str | None, Node]()
    state = {**program.state_dict, **program.constants}
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    placeholders = program.graph.find_nodes(op="placeholder")
    own = [node for node in placeholders if specs[node.name].kind == InputKind.USER_INPUT]
    for node, name in zip(own, names, strict=True):
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        copy = graph.placeholder("self_" if name == "self" else name)
        copy.target = copy.name
        copies[node] = by_name[node.name] = copy
        copy.meta["val"] = value_of(node)
    written = {spec.target for spec in program.graph_signature.output_specs}
    for node in program.graph.nodes:
        if node.op == "call_function":
            copies[node] = copy = graph.node_copy(node, copies.__getitem__)
            copy.meta = {k: v for k, v in node.meta.items() if k in ("val", "stack_trace")}
            copy.meta["nn_module_stack"] = _module_stack(copy, node)
        elif node.op == "get_attr":
            body = attribute(program.graph_module, node)
            copies[node] = graph.get_attr(store(module, str(node.target), body))
        elif node.op == "placeholder" and node not in copies:
            target = specs[node.name].target
            if node.users or target in written:
                tensor = state.get(target or "")
                if not isinstance(tensor, torch.Tensor):
                    raise Error(f"The model holds {target!r}, which is no tensor. Replace it.")
                name = store(
                    module, _unwrapped(target), tensor.detach().clone(), buffer=target in written
                )
                copies[node] = by_name[target] = graph.create_node("get_attr", name)
                copies[node].meta["val"] = value_of(node)
    outputs = []
    results = map_arg(results_of(program.graph_module), copies.__getitem__)
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(result)
        elif spec.target in by_name:
            graph.call_function(torch.ops.aten.copy_.default, (by_name[spec.target], result))
    graph.output(outputs)
    shapes.complete(module)
    prune(module)
    return module


def _unwrapped(path: str | None) -> str:
    return "" if path in (None, "model") else str(path).removeprefix("model.")


def _module_stack(copy: Node, node: Node) -> dict[str, tuple[str, str]]:
    if (found := node.meta.get("custom", {}).get(ORIGIN)) is None:
        found = [(_unwrapped(path.split("@")[0]), cls) for path, cls in modules_of(node)[1:]]
    stack = {path.split("@")[0]: str(cls) for path, cls in found}
    # A layer that is used through its weight, like attention's `out_proj`, keeps its name.
    weight = copy.args[1] if role_of(copy) in WEIGHTED else None
    if isinstance(weight, Node) and weight.op == "get_attr":
        owner, innermost = str(weight.target).rpartition(".")[0], next(reversed(stack), "")
        if owner != innermost and owner.startswith(f"{innermost}." if innermost else ""):
            stack[owner] = class_name(nn.Module)
    return {path: (path, cls) for path, cls in stack.items()}


def input_sizes(
    program: ExportedProgram, libraries: tuple[str, ...]
) -> tuple[list[tuple[int, ...]], tuple[conditions.Condition, ...]]:
    """Each input's dynamic axes, and what the model's code assumed of their sizes.

    What `libraries` assumed is left out: PyTorch's shape rules branch on sizes, to choose strides
    and kernels, in ways that do not change any result.
    """
    own = program.graph_signature.user_inputs
    values = [value_of(n) for n in program.graph.find_nodes(op="placeholder") if n.name in own]
    sizes = {
        (i, axis): size.node
        for i, value in enumerate(values)
        for axis, size in enumerate(value.shape)
        if isinstance(size, torch.SymInt) and not size.node.expr.is_Number
    }
    symbols = {size.expr: at for at, size in reversed(sizes.items()) if size.expr.is_Symbol}
    env = next((size.shape_env for size in sizes.values()), None)
    try:
        assumed = [
            ("Equality", ("size", *at), conditions.encode(size.expr, symbols))
            for at, size in sizes.items()
            if symbols.get(size.expr) != at
        ]
        guards, replacements = (env.guards, env.replacements) if env else ((), {})
        for guard in guards:
            expression = guard.expr.xreplace(replacements)
            place = str(getattr(guard.sloc.framework_loc, "filename", guard.sloc.framework_loc))
            if expression.free_symbols and not place.startswith(libraries):
                assumed.append(conditions.encode(expression, symbols))
    except KeyError:  # A condition that cannot be checked later leaves only these sizes safe.
        return [() for _ in values], ()
    dynamic = [tuple(axis for at, axis in sizes if at == i) for i in range(len(values))]
    return dynamic, tuple(dict.fromkeys(assumed))
