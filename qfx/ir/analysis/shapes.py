"""Working out each node's shape and dtype, without data."""

import contextlib
from collections.abc import Collection, Hashable, Sequence

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental import symbolic_shapes
from torch.fx.node import map_arg

from qfx.errors import Error, summary
from qfx.ir import private
from qfx.ir.analysis import origin
from qfx.ir.analysis.origin import describe
from qfx.ir.analysis.recurrent import RECURRENT, empty_results
from qfx.ir.calls.signature import Input
from qfx.ir.edit import attribute, is_pure, owner_of, schema_of, value_of
from qfx.ir.numbers import qdq
from qfx.ir.private import FakeTensor, FakeTensorMode, enable_python_dispatcher
from qfx.ir.roles import role_of
from qfx.ir.types import Handle, Runtime

Equal = Collection[tuple[tuple[int, int], tuple[int, int]]]
"""Pairs of an (input, axis) that have one size."""


def propagate(
    graph: GraphModule,
    inputs: Sequence[Input],
    device: torch.device,
    equal: Equal = (),
) -> None:
    """Set every node's example value afresh. The inputs' dynamic axes become symbols."""
    fakes = examples(inputs, device, equal)
    for node in graph.graph.nodes:
        node.meta.pop("val", None)
    for node, fake in zip(graph.graph.find_nodes(op="placeholder"), fakes, strict=True):
        node.meta["val"] = fake
    complete(
        graph, fakes[0].fake_mode if fakes else _mode(), symbolic=any(x.dynamic for x in inputs)
    )


def _mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(), allow_non_fake_inputs=True)


def examples(inputs: Sequence[Input], device: torch.device, equal: Equal = ()) -> list[FakeTensor]:
    """Tensors without data, in a mode of their own."""
    mode, fakes, kinds = _mode(), list[Runtime](), symbolic_shapes.DimDynamic
    earlier = {max(pair): min(pair) for pair in equal if pair[0][0] != pair[1][0]}
    for i, x in enumerate(inputs):
        if x.dynamic and all((i, axis) in earlier for axis in x.dynamic):  # New symbols are slow.
            places = (earlier.get((i, axis)) for axis in range(len(x.shape)))
            pairs = zip(places, x.shape, strict=True)
            with mode:
                sizes = [fakes[at[0]].shape[at[1]] if at else n for at, n in pairs]
                fakes.append(torch.empty(sizes, dtype=x.dtype, device=device))
            continue
        dynamic = [kinds.DYNAMIC if i in x.dynamic else kinds.STATIC for i in range(len(x.shape))]
        # PyTorch treats a size of 1 as fixed.
        shape = [max(n, 2) if i in x.dynamic else n for i, n in enumerate(x.shape)]
        context: Handle = symbolic_shapes.StatelessSymbolicContext(dynamic_sizes=dynamic)
        example = torch.empty(shape, dtype=x.dtype, device=device)
        fakes.append(mode.from_tensor(example, symbolic_context=context))
    for (a, i), (b, j) in equal:
        private.assume(fakes[a].shape[i] == fakes[b].shape[j])
    return fakes


def complete(
    graph: GraphModule, mode: FakeTensorMode | None = None, *, symbolic: bool = True
) -> None:
    """Give an example value to each node that lacks one, such as those a pass has just added."""
    origin.complete(graph)
    nodes = graph.graph.nodes
    missing = [node for node in nodes if "val" not in node.meta and node.op != "output"]
    modes = (getattr(value_of(node), "fake_mode", None) for node in nodes)
    mode = mode or next(filter(None, modes), None)
    if mode is None or any(node.op == "placeholder" and node.users for node in missing):
        raise Error("This graph has no shapes. Make it with `qfx.capture(model, example)`.")
    known: dict[Hashable, object] = {}
    with torch.no_grad(), enable_python_dispatcher() if symbolic else contextlib.nullcontext():
        for node in missing:
            try:
                key = _key(graph, node, symbolic)
                node.meta["val"] = value = known[key] if key in known else _infer(graph, node, mode)
                if _is_plain(value):
                    known[key] = value
            except Exception as error:
                raise Error(f"{describe(node)} rejects its operands: {summary(error)}") from error


def inferred(node: Node, like: Node) -> Node:
    """A new or changed node, with its example value at once. `like` is any node that has one."""
    with torch.no_grad(), enable_python_dispatcher():
        node.meta["val"] = _infer(owner_of(node), node, value_of(like).fake_mode)
    return node


def _is_plain(x: object) -> bool:
    """Whether it is a tensor that another call like its own would give too."""
    return isinstance(x, torch.Tensor) and not symbolic_shapes.free_unbacked_symbols(x)


def _key(graph: GraphModule, node: Node, symbolic: bool) -> Hashable:
    """All that a node's shape depends on. Layers repeat, and rules on symbols are slow."""

    def facts(x: Runtime) -> Hashable:
        x = value_of(x) if isinstance(x, Node) else x
        if isinstance(x, torch.Tensor):
            if getattr(x, "constant", None) is not None:  # A rule may read its values.
                return id(x)
            return facts(x.shape), facts(x.stride()), x.dtype, x.device
        if isinstance(x, list | tuple):
            return tuple(map(facts, x))
        return x.node.expr if isinstance(x, torch.SymInt) else repr(x)

    if node.op == "get_attr" and isinstance(found := attribute(graph, node), torch.Tensor):
        return facts(found)
    if qdq.is_qdq(node):
        args = node.args[:1] + node.args[3:] if node.target in (qdq.Q, qdq.DQ) else node.args
        return node.target, *map(facts, args), str(node.kwargs)
    if symbolic and schema_of(node) and is_pure(node):
        return node.target, facts(node.args), facts(list(node.kwargs.items()))
    return node


def _infer(graph: GraphModule, node: Node, mode: FakeTensorMode) -> object:
    if node.op == "get_attr":
        found = attribute(graph, node)
        if not isinstance(found, torch.Tensor):
            return found
        with mode:
            return torch.empty(found.shape, dtype=found.dtype, device=found.device)
    args: Runtime = map_arg(node.args, value_of)
    kwargs: Runtime = map_arg(node.kwargs, value_of)
    if not callable(node.target):  # A module in an ATen graph is an observer or a check.
        return args[0] if args else None
    if node.target in RECURRENT.values():
        with mode:
            return empty_results(*args)
    # A conv's shape rule also asks about sizes to pick a kernel, which says nothing of the graph.
    guarded = mode.shape_env if role_of(node) in ("conv", "conv_transpose") else None
    with mode, guarded.suppress_guards() if guarded else contextlib.nullcontext():
        return node.target(*args, **kwargs)


def example_size(size: int | torch.SymInt) -> int:
    """A size as it was in the example. One that depends on the data counts as 1."""
    if isinstance(size, int):
        return size
    return int(size.node.hint or 0) if size.node.has_hint() else 1


def example_shape(node: object) -> tuple[int, ...]:
    return tuple(map(example_size, value_of(node).shape))
