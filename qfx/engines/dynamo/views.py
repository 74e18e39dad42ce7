"""Keeping the views among a Dynamo graph's results.

An engine returns new tensors. But the code after a graph break may write to a result that is a
view of an argument or of another result, and count on both to change.
"""

import collections

import torch
from torch import nn
from torch.autograd import grad_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from qfx.ir import private
from qfx.ir.analysis.shapes import example_size
from qfx.ir.types import Runtime

_MODES = (
    private.set_grad_enabled,
    grad_mode._enter_inference_mode,
    grad_mode._exit_inference_mode,
)


def example_of(node: Node) -> Runtime:
    return node.meta.get("example_value")


def split_views(graph: Graph) -> GraphModule:
    """Move shared views and switches of the grad mode out of a graph, into one that finishes it.

    That one takes two sequences: the graph's arguments, and its remaining results.
    """
    placeholders, output = graph.find_nodes(op="placeholder"), graph.output_node()
    owners = collections.Counter(map(_storage, {*placeholders, *output.all_input_nodes}))
    finish, kept, done = Graph(), list[Node](), dict[Node, Node]()
    args, results = finish.placeholder("args"), finish.placeholder("results")

    def item(sequence: Node, index: int) -> Node:
        return finish.call_method("__getitem__", (sequence, index))

    def fetch(node: Node) -> Node:
        if node not in done:
            done[node] = make(node)
        return done[node]

    def make(node: Node) -> Node:
        if node.op == "placeholder":
            return item(args, placeholders.index(node))
        storage, example = _storage(node), example_of(node)
        shared = storage is not None and owners[storage] > 1
        bases = [x for x in node.all_input_nodes if shared and _storage(x) == storage]
        if same := [x for x in bases if example_of(x) is example]:  # An in-place op, or a no-op.
            return fetch(same[0])
        if bases:
            return finish.node_copy(node, fetch)
        kept.append(node)
        result = item(results, len(kept) - 1)
        if not isinstance(example, torch.Tensor):
            return result
        result = finish.call_function(_moved, (result, example.device))
        strides = list(map(example_size, example.stride()))
        order = sorted(range(example.ndim), key=strides.__getitem__, reverse=True)
        return finish.call_function(_with_layout, (result, order)) if shared else result

    returned = map_arg(output.args[0], fetch)
    output.args = (tuple(kept),)
    switches = [node for node in graph.nodes if node.target in _MODES]
    for node in switches:
        done[node] = finish.node_copy(node, fetch)
    for node in reversed(switches):
        graph.erase_node(node)
    finish.output(returned)
    return GraphModule(nn.Module(), finish)


def _storage(node: Node) -> StorageWeakRef | None:
    example = example_of(node)
    tensors = example if isinstance(example, tuple | list) else [example]
    storages = {StorageWeakRef(x.untyped_storage()) for x in tensors if torch.is_tensor(x)}
    return storages.pop() if len(storages) == 1 else None


def _moved(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    return x if x.device == device else x.to(device)  # `to` is slow to find that it has no work.


def _with_layout(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """With its axes in this order in memory, which the views of it assume."""
    return x.permute(order).contiguous().movedim(list(range(x.ndim)), order)
