"""Ops and their arguments as JSON, and back, without running or importing what the JSON names."""

import collections
import dataclasses
import json
import math
import operator
import re
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument

from qfx.errors import Error
from qfx.formats import limits
from qfx.ir import private
from qfx.ir.calls.signature import Input, Signature
from qfx.ir.calls.tree import Tree
from qfx.ir.edit import literal, parameter_names, schema_of
from qfx.ir.numbers.spec import Spec
from qfx.ir.ops import experts, scan  # noqa: F401  They register their ops.
from qfx.ir.types import Function, Handle, Runtime
from qfx.targets import Target

Json = Mapping[str, Handle]
"""An object from `parse`. Readers index it unchecked, and report any exception as damage."""

_OPERATORS = "getitem add sub mul truediv floordiv mod pow neg eq ne lt le gt ge and_ or_"
_FUNCTIONS: dict[str, Function] = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in (
        (operator, _OPERATORS),
        (math, "ceil floor trunc"),
        (torch, "sym_float sym_int sym_max sym_min sym_not sym_ite _sym_sqrt sym_sum"),
    )
    for name in names.split()
}
"""What export writes for arithmetic on sizes."""

# ATen ops that reach past their tensors: to files, the terminal, or any memory.
_FORBIDDEN = re.compile(
    r"from_file|_print|set_?$|resize_|_reshape_alias|.*_unsafe_index|.*sparse|_test_"
)
_CLASSES = {cls.__name__: cls for cls in (Signature, Input, Tree, Target, Spec)}
_ENUMS = {
    str(value): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
}
_STANDARD = {"tuple": tuple, "list": list, "dict": dict, "OrderedDict": collections.OrderedDict}


def op_name(op: object, in_place: bool = False) -> str | None:
    """The name that a file has for an op, or None if a file may not hold it."""
    if not isinstance(op, private.OpOverload):
        return next((name for name, known in _FUNCTIONS.items() if known is op), None)
    if op.namespace not in ("aten", "quantized_decomposed", "qfx", "torchvision"):
        return None
    # The dispatcher has kernels on tensors. The rest of `aten` is TorchScript's Python runtime.
    if not private.has_kernel(op.name()) or _FORBIDDEN.match(private.name_of(op)):
        return None
    allowed = in_place or op is torch.ops.aten.copy_.default or not private.schema(op).is_mutable
    return str(op) if allowed else None


def op_named(name: str, in_place: bool = False) -> Function:
    op = _FUNCTIONS.get(name)
    if op is None and (match := re.fullmatch(r"(\w+)\.(\w+)\.(\w+)", name, re.ASCII)):
        namespace, base, overload = match.groups()
        if namespace == "torchvision":
            __import__("torchvision")
        # Ask the dispatcher first, so that the name never selects a Python attribute.
        schemas = private.schemas_named(f"{namespace}::{base}")
        if any((schema.overload_name or "default") == overload for schema in schemas):
            op = getattr(getattr(getattr(torch.ops, namespace), base), overload)
    if op is None or op_name(op, in_place) != name:
        raise ValueError(f"it uses {name!r:.80}, which is not an op that qfx loads")
    return op


def add_call(graph: Graph, op: Function, args: Sequence[Argument], kwargs: Json) -> Node:
    """Add a file's call. Keywords reach the generated code, so they are taken from the schema."""
    node = graph.call_function(op, tuple(args))
    known = {name: name for name in parameter_names(node)}
    node.kwargs = {known[name]: value for name, value in kwargs.items()}
    if schema_of(node) is None:  # Python's operators take any object.
        operands = literal(node, 0) if op is torch.sym_sum else args
        if not all(isinstance(x, Node | int | float) for x in operands):
            raise ValueError(f"it gives {op!r} something other than numbers")
        if op is operator.pow and abs(literal(node, 1)) > 64:
            raise ValueError("it raises a size to a power above 64")
    return node


def encode(item: object, nodes: Mapping[Node, int]) -> object:
    """Plain JSON values stand for themselves, and anything else is `{tag: contents}`."""
    if isinstance(item, float) and not math.isfinite(item):
        return {"float": repr(item)}
    if item is None or type(item) in (bool, int, float, str):
        return item
    if isinstance(item, Node):
        return {"node": nodes[item]}
    if isinstance(item, list):
        limits.check_items(len(item))
        return [encode(part, nodes) for part in item]
    if isinstance(item, tuple):
        return {"tuple": encode(list(item), nodes)}
    if isinstance(item, frozenset):
        return {"set": sorted(item)}
    if isinstance(item, dict):
        return {"dict": [encode(list(pair), nodes) for pair in item.items()]}
    if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(item)}
    if isinstance(item, torch.device):
        return {"device": None}
    if dataclasses.is_dataclass(item) and type(item) in _CLASSES.values():
        fields = {name: getattr(item, name) for name in _saved_fields(type(item))}
        if isinstance(item, Tree) and item.kind != "constant":
            fields["value"] = next((k for k, v in _STANDARD.items() if v is item.value), None)
        if isinstance(item, Spec) and callable(item.observer):
            fields["observer"] = "custom"
        return {type(item).__name__: {k: encode(v, nodes) for k, v in fields.items()}}
    raise Error(
        f"A .qfx file cannot hold {item!r:.80}, which the model takes or returns. Wrap the model "
        "so that it takes and returns only tensors, numbers and strings, in any containers."
    )


def _saved_fields(cls: Runtime) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if field.metadata.get("saved", True)]


def parse(text: str | bytearray) -> Json:
    try:
        return json.loads(text)
    except RecursionError:
        raise limits.PastLimit(f"{limits.MAX_DEPTH} levels of nesting") from None


def decode(data: object, nodes: Sequence[Node], depth: int = 0) -> Runtime:
    limits.check(depth := depth + 1, limits.MAX_DEPTH, "levels of nesting")
    if isinstance(data, list):
        limits.check_items(len(data))
        return [decode(part, nodes, depth) for part in data]
    if not isinstance(data, dict):
        return data
    [(tag, contents)] = data.items()
    match tag:
        case "float":
            return float(contents)
        case "node":
            return nodes[contents]
        case "tuple":
            return tuple(decode(contents, nodes, depth))
        case "set":
            return frozenset(contents)
        case "dict":
            return dict(decode(contents, nodes, depth))
        case "torch":
            return _ENUMS[contents]
        case "device":
            return torch.device("cpu")
    fields = {name: decode(value, nodes, depth) for name, value in contents.items()}
    if tag == "Tree" and fields["kind"] != "constant":
        fields["value"] = _STANDARD.get(fields["value"])
    if unknown := fields.keys() - _saved_fields(_CLASSES[tag]):
        raise ValueError(f"its {tag} has a field {min(unknown)!r:.80}")
    return _CLASSES[tag](**fields)
