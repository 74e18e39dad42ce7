"""Compiling all that lies between the kernels."""

import hashlib
import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from qfx.capturing.model import lock as capture_lock
from qfx.engines.sizes import Guards
from qfx.engines.triton import arithmetic, layouts
from qfx.engines.wrappers import Program
from qfx.ir import private
from qfx.ir.analysis import shapes
from qfx.ir.calls.signature import Input
from qfx.ir.edit import attribute, value_of
from qfx.ir.numbers import blocks, formats
from qfx.ir.private import FakeTensor
from qfx.ir.types import Runtime

_USUAL_BATCH = 32  # Inductor sizes its kernels for the example, and they must serve any batch.
_BY_NAME = {op.Scalar: op.Tensor for op in (torch.ops.aten.add, torch.ops.aten.sub)}
_FUNCTIONS = (*layouts.FUNCTIONS, *arithmetic.PLAIN.values())


def _settings() -> dict[str, object]:
    sources = "".join(map(inspect.getsource, (layouts, arithmetic, blocks, formats)))
    version = hashlib.sha256(sources.encode()).hexdigest()
    return {
        "unsafe_marked_cacheable_functions": {
            f"{function.__module__}.{function.__name__}": version for function in _FUNCTIONS
        },
        "triton.autotune_at_compile_time": False,
        "triton.autotune_pointwise": False,  # It would choose for the first call's size.
        "size_asserts": False,
        "alignment_asserts": False,
    }


def compiled(graph: GraphModule, inputs: Sequence[Tensor]) -> tuple[Program, Guards]:
    """For the widest range of shapes that holds these inputs'. Inductor caches it on disk."""
    actual = [tuple(x.shape) for x in inputs]
    declared = [value_of(node).shape for node in graph.graph.find_nodes(op="placeholder")]
    sizes = {
        str(size): (n, axis)
        for own, shape in zip(declared, actual, strict=True)
        for axis, (size, n) in enumerate(zip(own, shape, strict=True))
        if not isinstance(size, int)
    }
    plural = {name: max(n, 2) for name, (n, _) in sizes.items()}
    usual = {name: plural[name] if axis else _USUAL_BATCH for name, (_, axis) in sizes.items()}
    assumed = Guards.of(graph)

    def shapes_for(example: dict[str, int]) -> list[list[int]]:
        return [[example.get(str(size), size) for size in own] for own in declared]

    for example in (usual, plural) if sizes else ():
        if assumed.hold_for(shapes_for(example)):
            program, guards = _compile(graph, shapes_for(example), declared)
            if guards.hold_for(actual):
                return program, guards
    return _compile(graph, actual, actual)


def _examples(
    nodes: Sequence[Node], example: Sequence[Sequence[int]], declared: Sequence[Sequence[object]]
) -> list[FakeTensor]:
    inputs, first, equal = [], dict[str, tuple[int, int]](), []
    for i, (node, shape, own) in enumerate(zip(nodes, example, declared, strict=True)):
        axes = tuple(axis for axis, size in enumerate(own) if not isinstance(size, int))
        inputs.append(Input(node.name, value_of(node).dtype, tuple(shape), axes))
        equal += [((i, axis), first.setdefault(str(own[axis]), (i, axis))) for axis in axes]
    return shapes.examples(inputs, value_of(nodes[0]).device, equal)


def _lifted(graph: Graph, sizes: int, tensors: Sequence[Node]) -> Graph:
    """A copy that takes some sizes and then these tensors, in the ops that Inductor needs."""
    lifted = Graph()
    for i in range(sizes):
        lifted.placeholder(f"size{i}")
    copies = {node: lifted.placeholder(f"tensor{i}") for i, node in enumerate(tensors)}
    lifted.output(lifted.graph_copy(graph, copies))
    for node in lifted.nodes:
        node.target, node.meta = arithmetic.PLAIN.get(node.target, node.target), {}
        if node.target in _BY_NAME and len(node.args) == 3:  # Inductor fails on this `alpha`.
            node.target, node.kwargs = _BY_NAME[node.target], {"alpha": node.args[2]}
            node.args = node.args[:2]
    return lifted


def _compile(
    graph: GraphModule, example: Sequence[Sequence[int]], declared: Sequence[Sequence[object]]
) -> tuple[Program, Guards]:
    """The weights are arguments, so that the cache's key is quick to find, and holds none."""
    nodes = graph.graph.find_nodes(op="placeholder")
    stored = [x for x in graph.graph.find_nodes(op="get_attr") if torch.is_tensor(value_of(x))]
    weights = [attribute(graph, node).detach() for node in stored]
    fakes = _examples(nodes, example, declared)
    mode = fakes[0].fake_mode
    # The cache keeps its guards only on sizes that are arguments.
    places = {
        str(size): (i, axis)
        for i, x in enumerate(fakes)
        for axis, size in enumerate(x.shape)
        if not isinstance(size, int)
    }
    axes = list(places.values())
    lifted = _lifted(graph.graph, len(axes), [*nodes, *stored])
    for node in lifted.output_node().all_input_nodes:
        node.meta["example_value"] = fakes[0]  # From which Inductor takes the mode.
    arguments: list[Runtime] = [*(fakes[i].shape[axis] for i, axis in axes), *fakes]
    arguments += [mode.from_tensor(x, static_shapes=True) for x in weights]
    with capture_lock, torch.no_grad():
        run = private.inductor().standalone_compile(
            GraphModule(graph, lifted),
            arguments,
            dynamic_shapes="from_graph",
            options={"config_patches": _settings()},
        )

    def program(*inputs: Tensor) -> Sequence[Tensor]:
        return run(*[inputs[i].shape[axis] for i, axis in axes], *inputs, *weights)

    return program, Guards(fakes)
