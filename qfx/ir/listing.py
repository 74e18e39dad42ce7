"""A graph as text, one node a line, with all that passes change: shapes and annotations too."""

import dataclasses
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qfx.ir.analysis.origin import op_name
from qfx.ir.edit import parameter_names, value_of
from qfx.ir.numbers.annotations import Group, annotation_of, groups_of, reason_of
from qfx.ir.numbers.spec import Spec


def listing(graph: GraphModule) -> list[str]:
    return [_line(node) for node in graph.graph.nodes if node.op != "get_attr"]


def _line(node: Node) -> str:
    operands = [*map(_operand, node.args), *(f"{k}={_operand(v)}" for k, v in node.kwargs.items())]
    if node.op == "output":
        return f"return {operands[0]}"
    value, called = value_of(node), op_name(node) if callable(node.target) else node.target
    line = f"{node.name}: {_type(value)}" if isinstance(value, torch.Tensor) else node.name
    if node.op != "placeholder":
        line += f" = {called}({', '.join(operands)})"
    remarks = list(_remarks(node))
    return f"{line}  # {'; '.join(remarks)}" if remarks else line


def _type(value: torch.Tensor) -> str:
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _operand(x: object) -> str:
    if isinstance(x, list | tuple):
        return f"[{', '.join(map(_operand, x))}]"
    if isinstance(x, Node):
        return f"self.{x.target}" if x.op == "get_attr" else x.name
    return f"{x:.6g}" if isinstance(x, float) else repr(x)


def _remarks(node: Node) -> Iterator[str]:
    if annotation := annotation_of(node):
        names = parameter_names(node)
        edges = [(names[at] if names else at, spec) for at, spec in annotation.inputs]
        edges += [(f"{names[at] if names else at}[{i}]", spec) for at, i, spec in annotation.items]
        edges += [("output", annotation.output)] if annotation.output else []
        yield from (f"{name}: {_spec(spec)}" for name, spec in edges)
        yield from ["shared"] if annotation.share else []
    if groups := groups_of(node):
        yield f"group {', '.join(map(str, groups.values()))}"
    if reason := reason_of(node):
        yield f"in float, as {reason}"


def _spec(spec: Spec) -> str:
    """Its dtype, and what is not the default."""
    fields = [f for f in dataclasses.fields(Spec)[1:] if getattr(spec, f.name) != f.default]
    if isinstance(spec, Group):
        fields = [f for f in fields if f.name not in ("observer", "eps")]
    words = [f"{field.name}={_operand(getattr(spec, field.name))}" for field in fields]
    if isinstance(spec, Group):
        words += [f"#{spec.number}", *(f"from #{source.number}" for source in spec.sources)]
    return " ".join([str(spec.dtype).removeprefix("torch."), *words])
