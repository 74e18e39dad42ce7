"""Annotations: which edges of the graph are to be quantized, and why others are not.

They are immutable, sit under `node.meta["custom"]` and hold no `Node`, so they survive
`deepcopy` and rewrites.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from torch.fx import Graph, Node

from qfx.errors import Error
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import are_floats, is_float, nodes_in, parameter_names
from qfx.ir.numbers.reasons import Reason
from qfx.ir.numbers.spec import Spec
from qfx.ir.types import Runtime

Edges = Mapping[str | int, Spec] | Mapping[str, Spec] | Mapping[int, Spec]
Point = tuple[Node, Spec]
"""A tensor with one spec. All the edges that leave one producer with one spec are one point."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Group(Spec):
    """The spec of edges that have one observer, wherever in the graph they are.

    That observer has the last word: no pass replaces it or widens its scale. One that ignores its
    data makes a fixed spec.

    Attributes:
        number: What tells it from another group with the same settings.
        sources: The groups that its scale and zero point are derived from.
        derive: Makes its observer from theirs, in place of `observer`.
    """

    number: int
    sources: tuple["Group", ...] = ()
    derive: Callable[[list[object]], object] | None = None


@dataclasses.dataclass(frozen=True)
class Annotation:
    """`inputs` are by position, and `items` by position and index in a list of tensors."""

    inputs: tuple[tuple[int, Spec], ...] = ()
    output: Spec | None = None
    share: bool = False
    by_hand: bool = True
    items: tuple[tuple[int, int, Spec], ...] = ()


def annotate(
    node: Node,
    *,
    inputs: Edges | None = None,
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
    set_reason(node, None)
    set_annotation(node, Annotation(tuple(edges), output, share))


def annotate_for_target(
    node: Node, *, inputs: Edges | None = None, output: Spec | None = None, share: bool = False
) -> None:
    """`annotate`, as a target's rules have it. They give way to an annotation made by hand."""
    if not by_hand(node):
        annotate(node, inputs=inputs, output=output, share=share)
        set_annotation(node, dataclasses.replace(_read(node, "annotation"), by_hand=False))


def by_hand(node: Node) -> bool:
    annotation = annotation_of(node)
    return annotation is not None and annotation.by_hand


def annotation_of(node: Node) -> Annotation | None:
    return _read(node, "annotation")


def input_edges(node: Node) -> list[tuple[int, int, Spec]]:
    """For each annotated operand: its position, its index among the tensors there, and its spec."""
    annotation = annotation_of(node) or Annotation()
    whole = [
        (at, index, spec)
        for at, spec in annotation.inputs
        for index in range(len(nodes_in(node.args[at])))
    ]
    return [*whole, *annotation.items]


def input_points(node: Node) -> list[Point]:
    return [(nodes_in(node.args[at])[index], spec) for at, index, spec in input_edges(node)]


def output_point(node: Node) -> Point | None:
    annotation = annotation_of(node)
    return (node, annotation.output) if annotation and annotation.output else None


def points(graph: Graph) -> Iterator[Point]:
    """Every annotated edge's point, in the graph's order, with repeats."""
    for node in graph.nodes:
        yield from input_points(node)
        if point := output_point(node):
            yield point


def set_annotation(node: Node, annotation: Annotation | None) -> None:
    _write(node, "annotation", annotation)


def reason_of(node: Node) -> Reason | None:
    """Why an op stays in float."""
    return _read(node, "float_reason")


def set_reason(node: Node, reason: Reason | None) -> None:
    _write(node, "float_reason", reason)


def groups_of(node: Node) -> dict[Spec, int]:
    """For each spec that a node's result has, the number of its group of shared observers."""
    return dict(_read(node, "groups") or ())


def set_groups(node: Node, groups: Mapping[Spec, int]) -> None:
    _write(node, "groups", tuple(groups.items()))


def _read(node: Node, key: str) -> Runtime:
    return node.meta.get("custom", {}).get(f"qfx.{key}")


def _write(node: Node, key: str, value: object) -> None:
    # Copies of a graph share their nodes' inner dicts, so replace the dict and never edit it.
    node.meta["custom"] = {**node.meta.get("custom", {}), f"qfx.{key}": value}
