"""From a model to a graph of functional ATen ops. The model is left as it was."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from qfx.capturing import autocast, exported, tracing
from qfx.capturing.failure import LIBRARIES, CaptureError, explain, quiet, where
from qfx.data.batches import Call, Parameters
from qfx.data.snapshot import Change, Snapshot, same
from qfx.errors import Error, summary, warn
from qfx.ir import conditions
from qfx.ir.module import Module
from qfx.ir.mutation import remove_local_mutation
from qfx.ir.origin import classes_of
from qfx.ir.signature import Input, Signature, SignatureCodeGen
from qfx.ir.state import State
from qfx.ir.tree import Tree, tensors_in

Axes = dict[tuple[int, int], Any]
"""The axes that are to take any size: from (index of the tensor, axis) to a `torch.export.Dim`."""

_SIMPLE = (type(None), bool, int, float, str)


@dataclasses.dataclass(frozen=True)
class _Run:
    """What one call of the model showed, for its `Signature`."""

    result: Tree
    state: tuple[tuple[int, int], ...]
    autocasts: list[bool]


class _LostWrite(Exception):
    """The name of a part of an argument that the model changed in a way that no graph can."""


class _Flat(nn.Module):
    """The model as a function from flat tensors to flat tensors."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model = model
        names = Parameters.of(model).positional
        self.positional = (*names, *(f"args[{i}]" for i in range(len(call.args) - len(names))))
        self.count = len(call.args)
        leaves: list[tuple[str, torch.Tensor]] = []
        given = dict(zip(self.positional, call.args, strict=False)) | call.kwargs
        self.arguments = {name: Tree.of(item, name, leaves) for name, item in given.items()}
        # A closure, because export restores the module's attributes and rejects tensors in them.
        tensors, results = [x for _, x in leaves], list[_Run]()
        self.names = [name for name, _ in leaves]
        self.example, self.results = lambda: tensors, lambda: results

    def forward(self, tensors: list[torch.Tensor]) -> list[Any]:
        remaining = iter(tensors)
        items = [(name, tree.build(remaining)) for name, tree in self.arguments.items()]
        args = [item for _, item in items[: self.count]]
        leaves: list[tuple[str, Any]] = []
        with Snapshot(dict(items)) as arguments:
            result = tracing.call(self.model, args, dict(items[self.count :]))
            tree, changes = Tree.of(result, "The model's result", leaves), arguments.changes()
        outputs, state = [output for _, output in leaves], []
        inputs = {id(x): i for i, x in enumerate(tensors)}
        places = {id(x): i for i, x in enumerate(outputs)}
        for change in changes:
            for index, new in _replaced(change, inputs):
                if places.setdefault(id(new), len(outputs)) == len(outputs):
                    outputs.append(new)
                state.append((index, places[id(new)]))
        self.results().append(_Run(tree, tuple(state), autocast.dissolve_blocks()))
        return outputs


def _replaced(change: Change, inputs: dict[int, int]) -> Iterator[tuple[int, torch.Tensor]]:
    """The inputs that other tensors took the place of. No next call would fit any other write."""
    if list(change.before) != list(change.after):
        raise _LostWrite(f"it adds to or removes from its argument `{change.name}`")
    for key, old in change.before.items():
        name, new = f"{change.name}.{key}", change.after[key]
        if same(old, new):
            continue
        if id(old) in inputs and isinstance(new, torch.Tensor):
            yield inputs[id(old)], new
        elif isinstance(old, tuple) and type(old) is type(new):
            yield from _replaced(Change(name, dict(enumerate(old)), dict(enumerate(new))), inputs)
        else:
            raise _LostWrite(f"it sets `{name}` in its argument")


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run a model in eval mode without gradients, then restore its modes and its buffers."""
    before = [(module, module.training, dict(module._buffers)) for module in model.modules()]
    copies = {id(buffer): buffer.clone() for buffer in model.buffers()}
    try:
        for module, _, buffers in before:
            module.training = False  # Exported modules refuse `.eval()`.
            module._buffers.update({k: copies[id(v)] for k, v in buffers.items() if v is not None})
        with torch.no_grad():
            yield
    finally:
        for module, training, buffers in before:
            module.training = training
            module._buffers.clear()
            module._buffers.update(buffers)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise Error(f"The model must be a Python torch.nn.Module, not a {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise Error("The model has lazy parameters. Call it once first, so that it makes them.")


def capture(
    model: nn.Module, call: Call, axes: Axes | None = None, *, batch: bool = True
) -> Module:
    """Capture one call, for any size on `axes`, and for any batch size if `batch` is set."""
    try:
        with autocast.only({}):
            return _most_general(_Flat(getattr(model, "_orig_mod", model), call), axes, batch)
    except Error as error:
        # The message has the line that matters, and the frames of export would only bury it.
        raise error.with_traceback(None) from None


def _most_general(flat: _Flat, axes: Axes | None, batch: bool) -> Module:
    example = flat.example()
    first = next((x.shape[0] for x in example if x.ndim), None)
    rows = {(i, 0): Dim.AUTO for i, x in enumerate(example) if batch and x.shape[:1] == (first,)}
    problem = "its code fixes the batch size"
    # Replacing `len` slows all of Python, so that is only for models that turn out to need it.
    for context in (contextlib.nullcontext, tracing.symbolic_len) if rows else ():
        try:
            with context():
                graph = _capture(flat, rows | (axes or {}))
            if all(0 in graph.signature.inputs[i].dynamic for i, _ in rows):
                return _with_batch_of_one(graph, flat, [i for i, _ in rows])
        except Error as error:
            problem = str(error).split("\n")[0]
            break
    graph = _capture(flat, axes or {})
    if rows and any(0 not in graph.signature.inputs[i].dynamic for i, _ in rows):
        warn(f"The graph takes only a batch size of {first}, unlike the usual one: {problem}")
    return graph


def _capture(flat: _Flat, axes: Axes) -> Module:
    # PyTorch takes a size of 1 for a fixed one, so repeat the example along such axes.
    tensors = [x.clone(memory_format=torch.contiguous_format) for x in flat.example()]
    for i, axis in axes:
        if tensors[i].shape[axis] == 1:
            tensors[i] = tensors[i].repeat_interleave(2, axis)
    dims = [{axis: d for (i, axis), d in axes.items() if i == at} for at in range(len(tensors))]
    program = _export(flat, tensors, dims)
    run = flat.results()[-1]
    tracing.restore(program.graph)
    graph = exported.to_module(program, flat.names)
    if any(run.autocasts):
        with evaluating(flat), torch.random.fork_rng(devices=[]):
            autocast.match_results(graph, flat([x.clone() for x in flat.example()]))
    dynamic, assumed = exported.input_sizes(program, LIBRARIES)
    inputs = tuple(
        Input(name, x.dtype, tuple(a if i in free else b for i, (a, b) in enumerate(sizes)), free)
        for name, x, traced, free in zip(flat.names, flat.example(), tensors, dynamic, strict=True)
        for sizes in [zip(x.shape, traced.shape, strict=True)]
    )
    if (
        isinstance(flat.model, Module)
        and [x.name for x in flat.model.signature.inputs] == flat.names
    ):
        assumed = tuple(dict.fromkeys([*flat.model.signature.conditions, *assumed]))
    defaults = Parameters.of(flat.model).defaults
    defaults = {name: value for name, value in defaults.items() if isinstance(value, _SIMPLE)}
    own_dtypes = bool(run.autocasts) or (
        isinstance(flat.model, Module) and flat.model.signature.own_dtypes
    )
    signature = Signature(
        flat.positional,
        defaults,
        flat.arguments,
        inputs,
        assumed,
        run.result,
        run.state,
        own_dtypes,
    )
    graph.graph.set_codegen(SignatureCodeGen(signature))
    known = State(flat.model).modules if isinstance(flat.model, torch.fx.GraphModule) else {}
    State(graph).modules = known or classes_of(flat.model)
    graph.recompile()
    return graph.eval()


def _export(flat: _Flat, tensors: list[torch.Tensor], dims: list[Any]) -> ExportedProgram:
    try:
        with quiet():
            with evaluating(flat), tracing.Tracing():
                program = torch.export.export(
                    flat, (tensors,), dynamic_shapes=(dims,), strict=False
                )
            autocast.insert_casts(program.graph_module)
            functional = remove_local_mutation(program.graph)
            return program if functional else program.run_decompositions({})
    except _LostWrite as write:
        cause = f"{write}, and a graph can only replace the tensors that an argument already has"
        remedy = "Return the new value in place of storing it"
        raise CaptureError.of(where(flat.model), cause, remedy) from None
    except Exception as error:
        try:
            with evaluating(flat), quiet(), contextlib.suppress(_LostWrite):
                flat([x.clone() for x in flat.example()])
        except Exception as own:
            given = ", ".join(f"{x.dtype} of shape {tuple(x.shape)}" for x in flat.example()[:8])
            raise Error(
                f"The model itself fails on batch 0 ({given}){where(flat.model, own)}: "
                f"{summary(own)}\nCheck the data's shape and dtype, and that it has a batch axis."
            ) from own
        raise explain(error, flat.model) from error


def _with_batch_of_one(graph: Module, flat: _Flat, batched: list[int]) -> Module:
    """Export assumes a batch of 2 or more without recording it, so try a batch of 1."""
    signature = graph.signature
    one = [x[:1] if i in batched else x for i, x in enumerate(flat.example())]
    alone = all(flat.example()[i].shape[0] == 1 for i in batched)
    holds = all(conditions.evaluate(c, [x.shape for x in one]) for c in signature.conditions)
    if not (holds and _agree(graph, flat, one)):
        if alone:
            raise Error("the model treats a batch of 1 unlike larger ones")
        larger = ("GreaterThan", ("size", batched[0], 0), 2)
        signature = dataclasses.replace(signature, conditions=(*signature.conditions, larger))
        graph.graph.set_codegen(SignatureCodeGen(signature))
        graph.recompile()
    for condition in signature.conditions:
        if len(conditions.sizes_in(condition)) == 1:  # That inputs must match is no surprise.
            warn(f"The model's code makes its graph hold only where {signature.show(condition)}.")
    return graph


def _agree(graph: Module, flat: _Flat, tensors: list[torch.Tensor]) -> bool:
    results = []
    for module in (flat, graph):
        copies = iter([x.clone() for x in tensors])
        try:
            with evaluating(module), quiet(), torch.random.fork_rng(devices=[]):
                if module is flat:
                    outputs = iter(flat(list(copies)))
                    results.append(tensors_in(flat.results()[-1].result.build(outputs)))
                else:
                    given = {name: tree.build(copies) for name, tree in flat.arguments.items()}
                    results.append(tensors_in(graph(**given)))
        except Exception:  # Only the graph's failure is a difference that anyone could meet.
            return module is flat
    return len(results[0]) == len(results[1]) and all(map(_close, *results))


def _close(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape:
        return False
    a, b = (x.double().nan_to_num(0, 0, 0) for x in (a, b))
    return bool((a - b).norm() <= 1e-2 * a.norm())


def named_axes(model: nn.Module, call: Call, dynamic_shapes: Any) -> Axes:
    """Read `dynamic_shapes` as `torch.export` takes it. A list of axes serves for a tensor too."""
    flat = _Flat(model, call)
    if dynamic_shapes is None:
        return {}
    if not isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = dict(zip(flat.arguments, dynamic_shapes, strict=False))
    axes: Axes = {}

    def read(name: str, spec: Any) -> None:
        if spec is None:
            return
        pairs: Any = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
        if name not in flat.names:
            if not any(known.startswith(f"{name}.") for known in flat.names):
                raise Error(f"`dynamic_shapes` names {name!r}. Use one of the inputs {flat.names}.")
            for key, part in pairs:
                read(f"{name}.{key}", part)
            return
        index = flat.names.index(name)
        rank = flat.example()[index].ndim
        if isinstance(spec, Sequence) and all(isinstance(axis, int) for axis in spec):
            pairs = [(axis, Dim.DYNAMIC) for axis in spec]
        for axis, dim in pairs:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise Error(f"`dynamic_shapes` names axis {axis!r} of {name}, which has {rank}.")
            if dim is not None and dim is not Dim.STATIC and not isinstance(dim, int):
                axes[index, axis % rank] = Dim.DYNAMIC

    for name, spec in dynamic_shapes.items():
        read(name, spec)
    return axes
