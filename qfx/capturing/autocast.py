"""Turning a model's autocast and grad-mode blocks into plain ops.

    with autocast("cpu", bfloat16): linear(x, w, b)   →  linear(x.to(bfloat16), w.to(…), b.to(…))
    with autocast(…, enabled=False), no_grad(): f(x)  →  f(x)

Export would wrap each block in a subgraph, where no pass sees its layers and no file can hold it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeGuard

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.node import map_arg

from qfx.ir import private
from qfx.ir.analysis import shapes
from qfx.ir.edit import add_call, attribute, is_mutation, nodes_in, results_of, schema_of, value_of
from qfx.ir.private import TorchDispatchMode, enable_python_dispatcher, tree_leaves
from qfx.ir.types import Function, Runtime

Dtypes = dict[str, torch.dtype]
"""The dtype that autocast casts to, for each device type on which it is enabled."""

_DTYPES = "qfx.autocast"
_CAST = torch.ops.aten._to_copy.default
_DEVICES = ("cpu", "cuda", "xpu", "mps")


def current() -> Dtypes:
    return {d: torch.get_autocast_dtype(d) for d in _DEVICES if torch.is_autocast_enabled(d)}


@contextlib.contextmanager
def only(dtypes: Dtypes) -> Iterator[None]:
    """Set autocast to exactly `dtypes`, whatever the caller's is. `only({})` turns it off."""
    with contextlib.ExitStack() as stack:
        for device in current() | dtypes:
            enabled = device in dtypes
            stack.enter_context(torch.autocast(device, dtypes.get(device), enabled, False))
        yield


def erase_blocks() -> list[bool]:
    """Erase the blocks from the graph being traced. Return whether each autocast was enabled."""
    if (mode := get_proxy_mode()) is None:
        return []
    graph, stack, marks = mode.tracer.graph, [Dtypes()], list[Node]()
    for node in graph.nodes:
        if node.target is private.enter_autocast:
            device, dtype, enabled = node.args[:3]
            others = {k: v for k, v in stack[-1].items() if k != device}
            stack.append(others | {device: dtype} if enabled else others)
        elif node.target is private.exit_autocast:
            stack.pop()
        elif node.target is not private.set_grad_enabled:
            if stack[-1]:
                node.meta[_DTYPES] = stack[-1]
            continue
        marks.append(node)
    found = [bool(node.args[2]) for node in marks if node.target is private.enter_autocast]
    for node in reversed(marks):
        graph.erase_node(node)
    return found


def insert_casts(module: GraphModule, around: Dtypes | None = None) -> None:
    """Write out the casts that autocast made in the erased blocks, in branches too."""
    graph: Graph = module.graph
    for node in list(graph.nodes):
        if not (dtypes := node.meta.pop(_DTYPES, around)):
            continue
        if node.op == "get_attr" and isinstance(body := attribute(module, node), GraphModule):
            insert_casts(body, dtypes)
        elif schema_of(node) is not None and not is_mutation(node):
            _cast_operands(node, dtypes)
    module.recompile()


def match_results(module: GraphModule, expected: Sequence[object]) -> None:
    """Cast outputs to the dtypes of an eager run, whose fused LSTMs and encoders have their own."""
    output = module.graph.output_node()
    results = nodes_in(output.args)
    if len(results) == len(expected) == len(results_of(module)):
        for i, x in enumerate(expected):
            if _is_eligible(x) and value_of(results[i]).dtype != x.dtype:
                results[i] = add_call(output, _CAST, results[i], dtype=x.dtype)
        output.args = (results,)
        shapes.complete(module)


def _cast_operands(node: Node, dtypes: Dtypes) -> None:
    """Under each of autocast's policies, an op computes in the dtype of its result."""
    results = [x for x in tree_leaves(value_of(node)) if _is_eligible(x)]
    if not results or _dtypes_in(node, results[0], dtypes) == _dtypes_in(node, results[0], {}):
        return
    dtype, casts = results[0].dtype, dict[Node, Node]()
    for operand in node.all_input_nodes:
        value = value_of(operand)
        if _is_eligible(value) and value.dtype != dtype:
            casts[operand] = add_call(node, _CAST, operand, dtype=dtype)
            with value_of(operand).fake_mode, enable_python_dispatcher():
                casts[operand].meta["val"] = value.to(dtype)
    node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda x: casts.get(x, x))


def _is_eligible(x: object) -> TypeGuard[torch.Tensor]:
    """Whether autocast may cast it."""
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64


class _DtypeSpy(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[torch.dtype] = []

    def __torch_dispatch__(
        self, func: Function, types: object, args: Runtime = (), kwargs: Runtime = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        self.seen += [x.dtype for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        return result


def _dtypes_in(node: Node, result: Runtime, dtypes: Dtypes) -> list[torch.dtype] | None:
    """The dtypes that an op goes through. PyTorch has no list of the ops that autocast changes."""
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    assert callable(node.target)
    mode = result.fake_mode
    guards, symbols = mode.shape_env.suppress_guards(), mode.shape_env.ignore_fresh_unbacked_symbols
    try:
        with torch.no_grad(), only(dtypes), mode, guards, symbols(), enable_python_dispatcher():  # noqa: SIM117
            with _DtypeSpy() as spy:
                node.target(*args, **kwargs)
    except RuntimeError:  # Its operands' dtypes differ.
        return None
    return spy.seen
