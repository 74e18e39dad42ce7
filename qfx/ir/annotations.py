"""Annotations: which edges of the graph are to be quantized, and why others are not.

They are immutable, sit under `node.meta["custom"]` and hold no `Node`, so they survive
`deepcopy` and rewrites.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch.fx import Graph, Node

from qfx.errors import Error
from qfx.ir.edit import are_floats, is_float, nodes_in, parameter_names
from qfx.ir.origin import describe
from qfx.ir.spec import Spec

Point = tuple[Node, Spec]
"""A tensor on one grid. All the edges that leave one producer with one spec are one point."""


@dataclasses.dataclass(frozen=True)
class Annotation:
    inputs: tuple[tuple[int, Spec], ...] = ()
    output: Spec | None = None
    share: bool = False
    by_hand: bool = True


def annotate(
    node: Node,
    *,
    inputs: Mapping[str | int, Spec] | None = None,
    output: Spec | None = None,
    share: bool = False,
) -> None:
    """Mark a node's edges for quantization.

    Args:
        inputs: A spec for each argument to quantize, by its position or its name in the op's
            schema. The spec of a list argument holds for every tensor in it.
        output: A spec for the result, which all its users then see quantized.
        share: Whether the inputs and the output have one scale and zero point.
    """
    names = parameter_names(node)
    edges = []
    for key, spec in (inputs or {}).items():
        position = names.index(key) if key in names else key
        if not isinstance(position, int) or not 0 <= position < len(node.args):
            known = ", ".join(names[: len(node.args)])
            raise Error(f"{describe(node)} has no argument {key!r}. Annotate one of: {known}.")
        if not are_floats(node.args[position]):
            raise Error(
                f"Argument {key!r} of {describe(node)} is not a float tensor. Leave it out."
            )
        edges.append((position, spec))
    if output is not None and not is_float(node):
        raise Error(f"The result of {describe(node)} is not a float tensor. Leave `output` out.")
    set_note(node, "float_reason", None)
    set_note(node, "annotation", Annotation(tuple(edges), output, share))


def annotate_for_target(node: Node, **edges: Any) -> None:
    """`annotate`, as a target's rules have it. They give way to an annotation made by hand."""
    if not by_hand(node):
        annotate(node, **edges)
        set_note(node, "annotation", dataclasses.replace(note(node, "annotation"), by_hand=False))


def by_hand(node: Node) -> bool:
    annotation = annotation_of(node)
    return annotation is not None and annotation.by_hand


def annotation_of(node: Node) -> Annotation | None:
    return note(node, "annotation")


def input_points(node: Node) -> list[Point]:
    annotation = annotation_of(node) or Annotation()
    return [(x, spec) for at, spec in annotation.inputs for x in nodes_in(node.args[at])]


def output_point(node: Node) -> Point | None:
    annotation = annotation_of(node)
    return (node, annotation.output) if annotation and annotation.output else None


def points(graph: Graph) -> Iterator[Point]:
    """Every annotated edge's point, in the graph's order, with repeats."""
    for node in graph.nodes:
        yield from input_points(node)
        if point := output_point(node):
            yield point


def note(node: Node, key: str) -> Any:
    return node.meta.get("custom", {}).get(f"qfx.{key}")


def set_note(node: Node, key: str, value: Any) -> None:
    # Copies of a graph share their nodes' inner dicts, so replace the dict and never edit it.
    node.meta["custom"] = {**node.meta.get("custom", {}), f"qfx.{key}": value}
