"""torchao's annotations on a user's graph. They hold nodes, so no copy or capture keeps them."""

import copy
import dataclasses
from collections.abc import Callable

from torch import nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import quantizer as ao

from qfx.bridges import KEY
from qfx.errors import Error
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import nodes_in
from qfx.ir.numbers.annotations import Annotation, annotation_of, set_annotation
from qfx.ir.types import Handle


@dataclasses.dataclass(frozen=True)
class Mark(Annotation):
    """One of torchao's, with a name for each node, and the names of the operands that it had."""

    name: str = ""
    operands: tuple[str, ...] = ()
    theirs: Handle = None


def packed(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for graph in (module for module in model.modules() if isinstance(module, GraphModule)):
        for node in graph.graph.nodes:
            theirs = node.meta.pop(KEY, None)
            if theirs is None or (node.op == "get_attr" and theirs.output_qspec is None):
                continue
            if annotation_of(node):
                raise Error(f"{describe(node)} is annotated for both qfx and torchao. Keep one.")
            operands = tuple(x.name for x in nodes_in(node.args))
            theirs = _renamed(theirs, lambda x, _: x.name, node)
            set_annotation(node, Mark(name=node.name, operands=operands, theirs=theirs))
    return model


def unpack(graph: GraphModule) -> None:
    marks = {n: mark for n in graph.graph.nodes if isinstance(mark := annotation_of(n), Mark)}
    nodes = {mark.name: node for node, mark in marks.items()}

    def find(name: str, user: str | None) -> Node:
        if user is None:
            return nodes[name]
        return nodes_in(nodes[user].args)[marks[nodes[user]].operands.index(name)]

    for node, mark in marks.items():
        try:
            node.meta[KEY] = _renamed(mark.theirs, find, mark.name)
        except (LookupError, ValueError):
            raise Error(
                f"The annotation of {describe(node)} names an edge that the graph does not have, "
                "or that has no spec. Name only a node's own operands, and annotated edges."
            ) from None
        set_annotation(node, None)


def _renamed(theirs: Handle, rename: Callable[[Handle, Handle], object], owner: object) -> Handle:
    """`rename` takes a node, and the user whose operand it is, if any."""

    def edge(x: Handle) -> Handle:
        return (rename(*x), rename(x[1], None)) if isinstance(x, tuple) else rename(x, None)

    def spec(x: Handle) -> Handle:
        if isinstance(x, ao.SharedQuantizationSpec):
            return ao.SharedQuantizationSpec(edge(x.edge_or_node))
        if isinstance(x, ao.DerivedQuantizationSpec):
            return dataclasses.replace(x, derived_from=[edge(y) for y in x.derived_from])
        return x

    inputs = {rename(x, owner): spec(own) for x, own in theirs.input_qspec_map.items()}
    return dataclasses.replace(
        theirs, input_qspec_map=inputs, output_qspec=spec(theirs.output_qspec)
    )
