"""Who holds a weight. No pass or engine writes to a constant, so graphs and programs share them."""

import copy
import weakref
from collections.abc import Container, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from qfx.ir.edit import attribute, constant_of, is_float
from qfx.ir.state import State

G = TypeVar("G", bound=GraphModule)


def shared_copy(graph: G, *, floats: bool = False) -> G:
    """A copy with the same quantized constants. A user may train or edit the float ones."""
    memo: dict[int, object] = {id(State(graph).file): State(graph).file}
    for node in graph.graph.find_nodes(op="get_attr"):
        if (alias := constant_of(node)) is not None and (floats or not is_float(node)):
            stored = attribute(graph, node)
            is_parameter = isinstance(stored, nn.Parameter)
            memo[id(stored)] = nn.Parameter(alias, stored.requires_grad) if is_parameter else alias
    return copy.deepcopy(graph, memo)


def storages_of(graph: nn.Module) -> weakref.WeakSet[torch.UntypedStorage]:
    return weakref.WeakSet(x.untyped_storage() for x in _tensors(graph))


def own(graph: G, shared: Container[torch.UntypedStorage] | None = None) -> G:
    """Give a graph its own copy of the tensors that are in `shared`, or of all."""
    for x in _tensors(graph):
        if shared is None or x.untyped_storage() in shared:
            x.data = x.data.clone()
    return graph


def _tensors(graph: nn.Module) -> Iterator[Tensor]:
    yield from graph.parameters()
    yield from graph.buffers()
