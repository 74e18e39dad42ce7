"""How much a model file may ask for. Each limit is checked before the work that it bounds."""

import functools
import math
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch.fx import Node

from qfx.errors import Error
from qfx.ir import private
from qfx.ir.analysis.shapes import example_size
from qfx.ir.edit import parameter_names, schema_of, value_of
from qfx.ir.module import Module
from qfx.ir.private import tree_leaves
from qfx.ir.types import Function, Runtime

MAX_FILE_BYTES = 16 << 30
MAX_HEADER_BYTES = 64 << 20
MAX_NODES = 250_000
MAX_ITEMS = 1 << 16
MAX_ELEMENTS = 1 << 40
MAX_RANK = 64
MAX_DEPTH = 200
MAX_TERMS = 10_000
MAX_NUMBER = 1 << 128
BYTES = f"{MAX_FILE_BYTES >> 30} GiB in all, {MAX_HEADER_BYTES >> 20} MiB of graph"

# The ops that repeat a step, and the argument that says how often.
_REPEATS = {"aten::diff": "n", "aten::combinations": "r", "aten::mvlgamma": "p"}


class PastLimit(Error):
    def __init__(self, what: str) -> None:
        super().__init__(f"past the limits of a model file ({what})")


def check(count: float, limit: int, what: str) -> None:
    if count > limit:
        raise PastLimit(f"{limit:,} {what}")


def check_nodes(count: int) -> None:
    check(count, MAX_NODES, "nodes and results")


def check_items(count: int) -> None:
    check(count, MAX_ITEMS, "items in a list")


def check_shape(shape: Sequence[int | torch.SymInt]) -> None:
    check(len(shape), MAX_RANK, "axes of a tensor")
    # An empty tensor's other axes can still be looped over.
    check(math.prod(max(example_size(n), 1) for n in shape), MAX_ELEMENTS, "elements of a tensor")


def check_sizes(sizes: Collection[object]) -> None:
    check(len(sizes), MAX_RANK * 2, "sizes in a list")
    for size in sizes:
        _check_number(size)


def check_conditions(conditions: Iterable[object]) -> None:
    pending, terms = list(conditions), 0
    while pending:
        terms += 1
        check(terms, MAX_TERMS, "terms in its conditions on sizes")
        if isinstance(term := pending.pop(), tuple | list):
            pending += term
        elif isinstance(term, int):
            _check_number(term)


def check_values(module: Module) -> None:
    """Check a graph whose nodes have their shapes."""
    total = 0
    for node in module.graph.nodes:
        values = tree_leaves(value_of(node))
        check(len(values), MAX_ITEMS, "results of one op")
        check_nodes(total := total + max(len(values), 1))
        for value in values:
            if isinstance(value, torch.Tensor):
                check_shape(value.shape)


def infer_shapes(module: Module, device: torch.device | None = None) -> None:
    """Infer a loaded graph's shapes, bounding the ops that can be slow even on fake tensors."""
    for x in module.signature.inputs:
        check_shape(x.shape)
    counted = [len(module.graph.nodes)]
    ops = {node: node.target for node in module.graph.nodes if _is_unbounded(node)}
    for node, op in ops.items():
        node.target = _guarded(op, parameter_names(node), counted)
    try:
        module.infer_shapes(device=device)
    except Error as error:
        raise (error.__cause__ if isinstance(error.__cause__, PastLimit) else error) from None
    finally:
        for node, op in ops.items():
            node.target = op
    check_values(module)


def _is_unbounded(node: Node) -> bool:
    if (schema := schema_of(node)) is None:
        return node.op == "call_function" and node.target is not operator.getitem
    return schema.name in _REPEATS or any(
        isinstance(x.type, torch.ListType) for x in schema.returns
    )


def _guarded(op: Runtime, names: list[str], counted: list[int]) -> Function:
    @functools.wraps(op, updated=())
    def run(*args: object, **kwargs: object) -> object:
        if not names:
            return _arithmetic(op, args)
        count = _count(private.schema(op).name, dict(zip(names, args, strict=False)) | kwargs)
        check(count, MAX_ITEMS, "results of one op")
        counted[0] += max(count, 0)
        check_nodes(counted[0])
        return op(*args, **kwargs)

    return run


def _count(name: str, given: Mapping[str, Runtime]) -> int:
    """At most how many results an op makes, or steps it takes, beyond one for each operand."""
    for key in (_REPEATS.get(name, ""), "sections", "chunks"):
        if key in given:
            return example_size(given[key])
    if "tensor_indices_or_sections" in given:
        raise ValueError("it splits a tensor into a number of parts that depends on the data")
    step = given.get("split_size", 1 if "unbind" in name else None)
    if not isinstance(step, int | torch.SymInt):
        return max((len(x) for x in given.values() if isinstance(x, list | tuple)), default=1)
    size = example_size(given["self"].shape[given.get("dim", 0)])
    return -(-size // max(example_size(step), 1))


def _arithmetic(op: Function, args: Sequence[Runtime]) -> object:
    """Python's operators repeat lists, and its integers and SymPy's terms grow without end."""
    operands = args[0] if op is torch.sym_sum else args
    if any(isinstance(x, list | tuple) for x in operands):
        raise ValueError("it does arithmetic on a list")
    result = op(*args)
    if isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool):
        check(len(str(result)), MAX_TERMS, "characters in the formula of a size")
        _check_number(result.node.hint or 0)
    elif isinstance(result, int):
        _check_number(result)
    return result


def _check_number(number: object) -> None:
    if isinstance(number, int) and abs(number) > MAX_NUMBER:
        raise PastLimit("numbers up to 2^128")
