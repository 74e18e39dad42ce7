"""The names of an exported ONNX file's inputs and outputs."""

import re
from collections.abc import Container

import onnx

from qfx.converters.builder import output_names
from qfx.ir.calls.signature import Signature
from qfx.ir.calls.tree import Tree


def rename(graph: onnx.GraphProto, signature: Signature) -> None:
    """Give a built graph the model's own names. An inner tensor that has one of them gives way."""
    own = signature.file_names
    inputs = [str(own.get(x.name, _word(x.name))) for x in signature.inputs]
    numbered, keyed = output_names(inputs, len(graph.output)), _keys(signature.result)
    keyed += [None] * (len(numbered) - len(keyed))  # State that the model does not return.
    outputs = [str(own.get(i, keyed[i] or name)) for i, name in enumerate(numbered)]
    new, taken = dict[str, str](), {""}
    inner = [x.name for x in (*graph.initializer, *graph.value_info)]
    inner += [x for node in graph.node for x in node.output]
    ends = [x.name for x in (*graph.input, *graph.output)]
    for old, wanted in [*zip(ends, inputs + outputs, strict=True), *((x, x) for x in inner if x)]:
        if old not in new:
            new[old] = _free(wanted, taken)
            taken.add(new[old])
    for x in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        x.name = new[x.name]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new.get(name, name) for name in names]


def _keys(tree: Tree, path: tuple[object, ...] = ()) -> list[str | None]:
    """Each result's keys, joined. None for one that only has a position."""
    if tree.kind != "leaf":
        parts = zip(tree.keys, tree.children, strict=True)
        return [name for key, child in parts for name in _keys(child, (*path, key))]
    if not any(isinstance(key, str) for key in path):
        return [None]
    return ["_".join(map(str, path if isinstance(path[0], str) else ("output", *path)))]


def _word(name: str) -> str:
    return re.sub(r"\W", "_", name)


def _free(name: str, taken: Container[str]) -> str:
    free, count = name, 0
    while free in taken:
        count += 1
        free = f"{name}_{count}"
    return free
