"""Cutting a graph into the parts that an engine runs, with PyTorch running what lies between."""

import collections
import operator
from collections.abc import Collection, Iterable

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from qfx.converters.table import is_number
from qfx.ir.edit import attribute, is_pure, value_of
from qfx.ir.numbers import qdq
from qfx.ir.run import Interpreted


def partition(
    graph: GraphModule, reasons: dict[Node, str], constants: set[Node]
) -> tuple[GraphModule, dict[str, GraphModule], dict[Node, str]]:
    """A flat graph that calls each part, the parts by name, and why each other op is left out.

    `reasons` and `constants` are an engine's answer to `unsupported`.

    Nodes go into stages, each as early as its inputs allow: PyTorch runs the even stages and the
    engine the odd ones. Constants, sizes and DQs belong to no stage, and are copied to wherever
    they are used. That keeps every DQ with its op, and integers on the edges between the stages.
    """
    nodes = list(graph.graph.nodes)
    results = graph.graph.output_node().all_input_nodes
    cheap = {node for node in nodes if is_number(node) or qdq.is_dequantize(node)}
    copied = constants | (cheap - reasons.keys())
    stage = _stages(nodes, reasons, copied, results)
    members = collections.defaultdict(list)
    for node in nodes:
        if node.op.startswith("call") and (node not in copied or node in results):
            members[stage[node]].append(node)

    outer, root, parts = Graph(), dict[str, object](), dict[str, GraphModule]()
    done = {node: outer.placeholder(node.name) for node in nodes if node.op == "placeholder"}

    def fetch(node: Node) -> Node:
        if node not in done:
            if node.op in ("get_attr", "call_module"):
                root[str(node.target)] = attribute(graph, node)
            done[node] = outer.node_copy(node, fetch)
        return done[node]

    for number in sorted(members):
        if number % 2 == 0:
            for node in members[number]:
                fetch(node)
            continue
        part, inputs, outputs = _extract(graph, members[number], copied, results)
        parts[name := f"qfx_part_{number // 2}"] = part
        call = outer.call_module(name, tuple(map(fetch, inputs)))
        for index, node in enumerate(outputs):
            done[node] = outer.call_function(operator.getitem, (call, index))
    outer.output(map_arg(graph.graph.output_node().args[0], fetch))
    return GraphModule(root | parts, outer), parts, reasons


def _stages(
    nodes: list[Node], reasons: dict[Node, str], copied: set[Node], results: Collection[Node]
) -> dict[Node, int]:
    stage: dict[Node, int] = {}
    for node in nodes:
        ready = max((stage[x] for x in node.all_input_nodes), default=0)
        source = node.args[0] if node.args else None
        if node.target is operator.getitem and source in reasons:
            reasons.pop(node, None)
            stage[node] = ready
        elif qdq.is_quantize(node) and ready % 2 == 0 and _only_pytorch_reads(node, reasons):
            stage[node] = ready
        elif node in copied or not node.op.startswith("call"):
            # The engine computes its own results' DQs, but no sizes for PyTorch.
            stage[node] = ready + (ready % 2 == 1 and node in results and is_number(node))
        else:
            stage[node] = ready + (ready % 2 == (node in reasons))
    # Writes to inputs and buffers come last, after everything that reads the old values.
    last = max(stage.values()) + 1
    for node in reasons:
        if not node.users and not is_pure(node):
            stage[node] = last + last % 2
    return stage


def _only_pytorch_reads(quantize: Node, reasons: dict[Node, str]) -> bool:
    readers = (reader for dequantize in quantize.users for reader in dequantize.users)
    return all(reader in reasons or reader.op == "output" for reader in readers)


def _extract(
    graph: GraphModule, members: list[Node], copied: set[Node], results: Collection[Node]
) -> tuple[GraphModule, list[Node], list[Node]]:
    """One stage as a graph of its own, with the nodes that it reads and those that it provides."""
    own = set(members)
    inside, inputs, pending = set(members), dict[Node, None](), list(members)
    while pending:
        for x in pending.pop().all_input_nodes:
            if x not in inside and x in copied:
                inside.add(x)
                pending.append(x)
            elif x not in inside:
                inputs[x] = None

    def read_outside(users: Iterable[Node]) -> bool:
        return any(
            read_outside(user.users) if user in copied and user not in results else user not in own
            for user in users
        )

    # A returned DQ is computed here, but another stage that reads it makes its own copy.
    remade = [n for n in own & copied if read_outside(u for u in n.users if u.op != "output")]
    sources = {x for node in remade for x in node.all_input_nodes}
    outputs = [n for n in members if n in sources or read_outside(n.users)]
    part, done = Graph(), dict[Node, Node]()
    ordered = sorted(inputs)
    for node in ordered:
        done[node] = part.placeholder(node.name)
        done[node].meta["val"] = value_of(node)
    for node in sorted(inside):
        done[node] = part.node_copy(node, done.__getitem__)
    part.output([done[node] for node in outputs])
    return Interpreted(graph, part), ordered, outputs
