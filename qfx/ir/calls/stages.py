"""Cutting a graph into stages, so that what stays the same between calls is computed once."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Graph, Node

from qfx.errors import Error
from qfx.ir.analysis.origin import describe
from qfx.ir.analysis.shapes import example_shape
from qfx.ir.calls.signature import Input, Signature, SignatureCodeGen
from qfx.ir.calls.tree import Tree
from qfx.ir.edit import nodes_in, reachable, value_of
from qfx.ir.module import Module
from qfx.ir.numbers import qdq
from qfx.ir.private import tree_map
from qfx.ir.types import Runtime

_SIZE = torch.ops.aten.sym_size.int


def frontier(graph: Module, source: Node) -> list[Node]:
    """The last tensors that are computed from `source` and constants alone. DQs are not."""
    own, constants, sizes = {source}, set[Node](), _sizes(source)
    for node in graph.graph.nodes:
        operands = set(node.all_input_nodes)
        if isinstance(size := value_of(node), torch.SymInt):
            constants.update([node] if size.node.expr.free_symbols <= sizes else [])
        elif node.op != "placeholder" and operands <= constants:
            constants.add(node)
        elif operands and operands <= own | constants and node.op != "output":
            own.add(node)

    def is_read(node: Node) -> bool:
        users = (x for x in node.users if x.op != "output" and x.target is not _SIZE)
        return any(x not in own or (qdq.is_dequantize(x) and is_read(x)) for x in users)

    return [n for n in sorted(own) if is_read(n) and (n is source or not qdq.is_dequantize(n))]


def extract(
    graph: Module,
    arguments: Mapping[str, Runtime],
    result: Runtime,
    state: Sequence[tuple[Node, Node]] = (),
) -> Module:
    """The graph from some nodes to others, both in any containers. It shares the weights.

    `state` pairs inputs with the nodes that replace them. They become the last argument, `cache`.
    """
    arguments = {**arguments, **({"cache": [old for old, _ in state]} if state else {})}
    named: list[tuple[str, Runtime]] = []
    trees = {k: Tree.of(tree_map(value_of, v), k, named) for k, v in arguments.items()}
    sources = nodes_in(list(arguments.values()))
    outputs = [*nodes_in(result), *(new for _, new in state)]
    part, copies, inputs = Graph(), dict[Node, Node](), list[Input]()
    sizes: dict[object, tuple[int, int]] = {}
    conditions = []
    for i, (node, (name, x)) in enumerate(zip(sources, named, strict=True)):
        copies[node] = part.placeholder(f"input_{i}")
        dynamic = [(axis, n.node.expr) for axis, n in enumerate(x.shape) if _varies(n)]
        inputs.append(Input(name, x.dtype, example_shape(node), tuple(a for a, _ in dynamic)))
        for axis, size in dynamic:
            if sizes.setdefault(size, (i, axis)) != (i, axis):
                conditions.append(("Equality", ("size", i, axis), ("size", *sizes[size])))

    def place(node: Node) -> tuple[int, int] | None:
        size = value_of(node)
        return sizes.get(size.node.expr) if isinstance(size, torch.SymInt) else None

    needed = reachable(outputs, lambda x: () if x in copies or place(x) else x.all_input_nodes)
    for node in sorted(needed - copies.keys()):
        if node.op == "placeholder":
            raise Error(f"The graph cannot be cut, as both sides read {describe(node)}.")
        if at := place(node):
            copies[node] = part.call_function(_SIZE, (copies[sources[at[0]]], at[1]))
        else:
            copies[node] = part.node_copy(node, copies.__getitem__)
    for node, own in copies.items():
        own.meta["val"] = value_of(node)
    part.output([copies[node] for node in outputs])
    pairs = [
        (sources.index(old), len(outputs) - len(state) + i) for i, (old, _) in enumerate(state)
    ]
    built = Tree.of(tree_map(value_of, result), "", [])
    signature = Signature((), {}, trees, tuple(inputs), tuple(conditions), built, tuple(pairs))
    part.set_codegen(SignatureCodeGen(signature))
    module = Module(graph, part)
    module.meta = copy.copy(graph.meta)
    return module.eval()


def _varies(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_Number


def _sizes(node: Node) -> set[object]:
    return {n.node.expr for n in value_of(node).shape if _varies(n)}
