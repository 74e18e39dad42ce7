"""Running `torch.export` once, and reading its result into a graph with a signature."""

import contextlib
import re
import warnings
from collections.abc import Sequence

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from qfx.capturing import autocast, loops, reference, tracing
from qfx.capturing.dynamic_axes import Axes
from qfx.capturing.eval_mode import evaluating
from qfx.capturing.failure import LIBRARIES, CaptureError, explain, quiet, where
from qfx.capturing.flat import Flat, LostWrite, Untraced
from qfx.data.calls import Parameters
from qfx.errors import Error, Unsupported, progress, summary
from qfx.ir.analysis import shapes
from qfx.ir.analysis.mutation import remove_local_mutation
from qfx.ir.analysis.origin import class_name, classes_of, modules_of
from qfx.ir.calls import conditions
from qfx.ir.calls.conditions import Condition
from qfx.ir.calls.signature import Input, Signature, SignatureCodeGen
from qfx.ir.edit import attribute, prune, results_of, store, value_of
from qfx.ir.module import Module
from qfx.ir.roles import WEIGHTED, role_of
from qfx.ir.state import State

_SIMPLE = (type(None), bool, int, float, str)


def export(flat: Flat, axes: Axes) -> Module:
    # PyTorch takes a size of 1 for a fixed one, so repeat the example along such axes.
    tensors = [x.clone(memory_format=torch.contiguous_format) for x in flat.example()]
    for i, axis in axes:
        if tensors[i].shape[axis] == 1:
            tensors[i] = tensors[i].repeat_interleave(2, axis)
    progress.info("Capture")
    program = _trace(flat, tensors, axes)
    run = flat.runs()[-1]
    tracing.restore(program.graph)
    graph = _to_module(program, flat.names)
    if any(run.autocasts):
        autocast.match_results(graph, flat.eagerly(flat.example()))
    dynamic, assumed = _input_sizes(program)
    inputs = tuple(
        Input(name, x.dtype, tuple(a if i in free else b for i, (a, b) in enumerate(sizes)), free)
        for name, x, traced, free in zip(flat.names, flat.example(), tensors, dynamic, strict=True)
        for sizes in [zip(x.shape, traced.shape, strict=True)]
    )
    earlier = flat.model.signature if isinstance(flat.model, Module) else None
    if earlier and sorted(x.name for x in earlier.inputs) == sorted(flat.names):
        places = [flat.names.index(x.name) for x in earlier.inputs]
        kept = [_renumbered(condition, places) for condition in earlier.conditions]
        assumed = tuple(dict.fromkeys([*kept, *assumed]))
    defaults = Parameters.of(flat.model).defaults
    defaults = {name: value for name, value in defaults.items() if isinstance(value, _SIMPLE)}
    own_dtypes = bool(run.autocasts or (earlier and earlier.own_dtypes))
    names = earlier.file_names if earlier else getattr(flat.model, "qfx_file_names", {})
    arguments = (flat.positional, defaults, flat.arguments, inputs)
    signature = Signature(*arguments, assumed, run.result, run.state, own_dtypes, names)
    graph.graph.set_codegen(SignatureCodeGen(signature))
    known = State(flat.model).modules if isinstance(flat.model, torch.fx.GraphModule) else {}
    State(graph).modules = known or classes_of(flat.model)
    graph.recompile()
    return graph.eval()


def _renumbered(condition: Condition, places: Sequence[int]) -> Condition:
    """The condition for inputs in another order, as keywords may be."""
    if isinstance(condition, int | float):
        return condition
    if condition[0] == "size":
        return ("size", places[condition[1]], condition[2])
    return (condition[0], *(_renumbered(part, places) for part in condition[1:]))


def _trace(flat: Flat, tensors: list[torch.Tensor], axes: Axes) -> ExportedProgram:
    dims = [{axis: d for (i, axis), d in axes.items() if i == at} for at in range(len(tensors))]
    try:
        with quiet(), warnings.catch_warnings():
            # A recurrent layer, or a weight norm, sets attributes that no later call reads.
            warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
            with evaluating(flat), tracing.Tracing():
                program = torch.export.export(
                    flat, (tensors,), dynamic_shapes=(dims,), strict=False
                )
            autocast.insert_casts(program.graph_module)
            functional = remove_local_mutation(program.graph)
            return program if functional else program.run_decompositions({})
    except LostWrite as write:
        why = f"{write}, and a graph can only replace the tensors that an argument already has"
        remedy = "Return the new value in place of storing it"
        raise CaptureError.of(where(flat.model), why, remedy) from None
    except Exception as error:
        try:
            with quiet(), contextlib.suppress(LostWrite):
                flat.eagerly(flat.example())
        except Unsupported as own:
            raise own from None
        except Exception as own:
            given = ", ".join(f"{x.dtype} of shape {tuple(x.shape)}" for x in flat.example()[:8])
            raise Error(
                f"The model itself fails on batch 0 ({given}){where(flat.model, own)}: "
                f"{summary(own)}\nCheck the data's shape and dtype, and that it has a batch axis."
            ) from own
        cause = error.__cause__ if isinstance(error, Untraced) else None
        raise explain(cause or error, flat.model) from error


def _to_module(program: ExportedProgram, names: Sequence[str]) -> Module:
    """A module that shares the constant weights, from the export of a wrapper's `model`."""
    module = Module(nn.Module(), Graph())
    graph, copies, by_name = module.graph, dict[Node, Node](), dict[str | None, Node]()
    state = {**program.state_dict, **program.constants}
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    placeholders = program.graph.find_nodes(op="placeholder")
    own = [node for node in placeholders if specs[node.name].kind == InputKind.USER_INPUT]
    for node, name in zip(own, names, strict=True):
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        copy = graph.placeholder("self_" if name == "self" else name)
        copy.target = copy.name
        copies[node] = by_name[node.name] = copy
        copy.meta["val"] = value_of(node)
    written = {spec.target for spec in program.graph_signature.output_specs}
    for node in program.graph.nodes:
        if node.op == "call_function":
            copies[node] = copy = graph.node_copy(node, copies.__getitem__)
            copy.meta = {k: v for k, v in node.meta.items() if k in ("val", "stack_trace")}
            copy.meta["nn_module_stack"] = _module_stack(copy, node)
        elif node.op == "get_attr":
            body = attribute(program.graph_module, node)
            copies[node] = graph.get_attr(store(module, str(node.target), body))
        elif node.op == "placeholder" and node not in copies:
            target = specs[node.name].target
            if node.users or target in written:
                tensor = state.get(target or "")
                if not isinstance(tensor, torch.Tensor):
                    raise Error(f"The model holds {target!r}, which is no tensor. Replace it.")
                shared = target not in written and tensor.is_contiguous()
                tensor = tensor.detach() if shared else tensor.detach().clone()
                name = store(module, _unwrapped(target), tensor, buffer=target in written)
                copies[node] = by_name[target] = graph.create_node("get_attr", name)
                copies[node].meta["val"] = value_of(node)
    outputs = []
    results = map_arg(results_of(program.graph_module), copies.__getitem__)
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(result)
        elif spec.target in by_name:
            graph.call_function(torch.ops.aten.copy_.default, (by_name[spec.target], result))
    graph.output(outputs)
    reference.restore(module)
    shapes.complete(module)
    loops.close(module)
    prune(module)
    return module


def _unwrapped(path: str | None) -> str:
    return "" if path in (None, "model") else str(path).removeprefix("model.")


def _module_stack(copy: Node, node: Node) -> dict[str, tuple[str, str]]:
    if (found := node.meta.get("custom", {}).get(tracing.ORIGIN)) is None:
        found = [(_unwrapped(path.split("@")[0]), cls) for path, cls in modules_of(node)[1:]]
    stack = {path.split("@")[0]: str(cls) for path, cls in found}
    # A layer that is used through its weight, like attention's `out_proj`, keeps its name.
    weight = copy.args[1] if role_of(copy) in WEIGHTED else None
    if isinstance(weight, Node) and weight.op == "get_attr":
        owner, innermost = str(weight.target).rpartition(".")[0], next(reversed(stack), "")
        if owner != innermost and owner.startswith(f"{innermost}." if innermost else ""):
            stack[owner] = class_name(nn.Module)
    return {path: (path, cls) for path, cls in stack.items()}


def _input_sizes(program: ExportedProgram) -> tuple[list[tuple[int, ...]], tuple[Condition, ...]]:
    """Each input's dynamic axes, and what the model's code assumed of their sizes.

    What PyTorch assumed is left out: its shape rules branch on sizes, to choose strides
    and kernels, in ways that do not change any result.
    """
    own = program.graph_signature.user_inputs
    values = [value_of(n) for n in program.graph.find_nodes(op="placeholder") if n.name in own]
    sizes = {
        (i, axis): size.node
        for i, value in enumerate(values)
        for axis, size in enumerate(value.shape)
        if isinstance(size, torch.SymInt) and not size.node.expr.is_Number
    }
    symbols = {size.expr: at for at, size in reversed(sizes.items()) if size.expr.is_Symbol}
    env = next((size.shape_env for size in sizes.values()), None)
    try:
        assumed = [
            ("Equality", ("size", *at), conditions.encode(size.expr, symbols))
            for at, size in sizes.items()
            if symbols.get(size.expr) != at
        ]
        guards, replacements = (env.guards, env.replacements) if env else ((), {})
        for guard in guards:
            expression = guard.expr.xreplace(replacements)
            place = str(getattr(guard.sloc.framework_loc, "filename", guard.sloc.framework_loc))
            if expression.free_symbols and not place.startswith(LIBRARIES):
                assumed.append(conditions.encode(expression, symbols))
    except KeyError:  # A condition that cannot be checked later leaves only these sizes safe.
        return [() for _ in values], ()
    dynamic = [tuple(axis for at, axis in sizes if at == i) for i in range(len(values))]
    return dynamic, tuple(dict.fromkeys(assumed))
