"""Capturing a model, for any batch size if its code allows. The model is left as it was."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.export import Dim
from torch.fx import GraphModule

from qfx.capturing import autocast, tracing
from qfx.capturing.dynamic_axes import Axes, is_program
from qfx.capturing.eval_mode import evaluating
from qfx.capturing.export import export
from qfx.capturing.failure import quiet
from qfx.capturing.flat import Flat, Invoke
from qfx.data.calls import Call
from qfx.errors import Error, warn
from qfx.ir.calls import conditions
from qfx.ir.calls.conditions import Condition
from qfx.ir.calls.tree import tensors_in
from qfx.ir.edit import value_of
from qfx.ir.module import Module
from qfx.ir.private import uncompiled

_Place = tuple[int, int]
Capture = Callable[[nn.Module, Call, Axes], Module]
"""`capture`, or a bridge's own."""

lock = threading.RLock()
"""Held while capturing, since `torch.export` changes global state."""


def check_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise Error(f"The model must be a Python torch.nn.Module, not a {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise Error("The model has lazy parameters. Call it once first, so that it makes them.")
    return model


def capture(
    model: nn.Module,
    call: Call,
    axes: Axes | None = None,
    *,
    batch: bool = True,
    invoke: Invoke = tracing.call,
) -> Module:
    """Capture one call, for any size on `axes`, and for any batch size if `batch` is set.

    The graph shares the model's weights. `own` copies them, for one that a user is to get.
    """
    batch = batch and not is_program(model)  # A program has said which of its axes vary.
    try:
        with lock, autocast.only({}):
            flat = Flat(uncompiled(model), call, invoke)
            graph = _with_dynamic_batch(flat, axes or {}, batch)
            # A graph has no branches left, and a bridge's own call knows which sizes to try.
            tries = axes and invoke is tracing.call and not isinstance(flat.model, GraphModule)
            return _with_sizes_of_one(graph, flat, batch) if tries else graph
    except Error as error:
        # The message has the line that matters, and the frames of export would only bury it.
        raise error.with_traceback(None) from None


def _with_dynamic_batch(flat: Flat, axes: Axes, batch: bool) -> Module:
    example = flat.example()
    first = next((x.shape[0] for x in example if x.ndim), None)
    rows = {(i, 0): Dim.AUTO for i, x in enumerate(example) if batch and x.shape[:1] == (first,)}
    problem = "its code fixes the batch size"
    # Another `len` is only for models that turn out to need it.
    for context in (contextlib.nullcontext, tracing.symbolic_len) if rows else ():
        try:
            with context(flat.model):
                graph = export(flat, rows | axes)
            if all(0 in graph.signature.inputs[i].dynamic for i, _ in rows):
                return _with_batch_of_one(graph, flat, [i for i, _ in rows])
        except Error as error:
            problem = str(error).split("\n")[0]
            break
    graph = export(flat, axes)
    if rows and any(0 not in graph.signature.inputs[i].dynamic for i, _ in rows):
        warn(f"The graph takes only a batch size of {first}, unlike the usual one: {problem}")
    return graph


def _with_batch_of_one(graph: Module, flat: Flat, batched: list[int]) -> Module:
    """Export assumes a batch of 2 or more without recording it, so try a batch of 1."""
    one = [x[:1] if i in batched else x for i, x in enumerate(flat.example())]
    holds = conditions.hold(graph.signature.conditions, [x.shape for x in one])
    if not (holds and agree(graph, flat, one)):
        if all(flat.example()[i].shape[0] == 1 for i in batched):
            raise Error("the model treats a batch of 1 unlike larger ones")
        _require(graph, ("GreaterThan", ("size", batched[0], 0), 2))
    for condition in graph.signature.conditions:
        _warn_of(graph, condition)
    return graph


def _with_sizes_of_one(graph: Module, flat: Flat, batch: bool) -> Module:
    """It assumes the same of every other size. So try 1 for each, and then for all that allow it.

    State is also tried empty, as it starts.
    """
    places = collections.defaultdict[str, list[_Place]](list)
    inputs, state = graph.graph.find_nodes(op="placeholder"), dict(graph.signature.state)
    for i, (x, node) in enumerate(zip(graph.signature.inputs, inputs, strict=True)):
        for axis in x.dynamic:
            places[str(value_of(node).shape[axis])].append((i, axis))

    def differs(cut: Iterable[_Place], size: int) -> bool:
        tensors = list(flat.example())
        for i, axis in cut:
            tensors[i] = tensors[i].narrow(axis, 0, min(size, tensors[i].shape[axis]))
        holds = conditions.hold(graph.signature.conditions, [x.shape for x in tensors])
        return holds and not agree(graph, flat, tensors)

    allowed, known = list[list[_Place]](), len(graph.signature.conditions)
    for own in places.values():
        if not (batch and own[0][1] == 0) and differs(own, 1):
            _require(graph, ("GreaterThan", ("size", *own[0]), 2))
            continue
        allowed.append(own)
        if own[0][1] and own[0][0] in state and differs(own, 0):
            _require(graph, ("GreaterThan", ("size", *own[0]), 1))
    if len(allowed) > 1 and differs((at for own in allowed for at in own), 1):
        _require(graph, ("Or", *(("GreaterThan", ("size", *own[0]), 2) for own in allowed)))
    for condition in graph.signature.conditions[known:]:
        _warn_of(graph, condition)
    return graph


def _require(graph: Module, condition: Condition) -> None:
    graph.change_signature(conditions=(*graph.signature.conditions, condition))


def _warn_of(graph: Module, condition: Condition) -> None:
    if len(conditions.sizes_in(condition)) == 1:  # That inputs must match is no surprise.
        warn(f"The model's code makes its graph hold only where {graph.signature.show(condition)}.")


def agree(graph: Module, flat: Flat, tensors: list[torch.Tensor]) -> bool:
    """Whether the graph gives the model's results for these inputs."""
    try:
        with quiet():
            outputs = flat.eagerly(tensors)
        expected = tensors_in(flat.runs()[-1].result.build(iter(outputs)))
    except Exception:  # Only the graph's failure is a difference that anyone could meet.
        return True
    try:
        with evaluating(graph), quiet(), torch.random.fork_rng(devices=[]):
            actual = tensors_in(graph(**flat.build([x.clone() for x in tensors])))
    except Exception:
        return False
    least = 1e-2 if graph.signature.own_dtypes else 0
    pairs = zip(expected, actual, strict=False)
    same = all(close(a, b, max(least, tolerance_for(a))) for a, b in pairs)
    return same and len(expected) == len(actual)


def tolerance_for(x: torch.Tensor) -> float:
    """What another order of the same sums may change."""
    rounding = 4 * torch.finfo(x.dtype).eps if x.is_floating_point() else 0
    return max(1e-3 if x.is_cuda else 1e-4, rounding)


def close(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    if a.shape != b.shape:
        return False
    a, b = (x.double().nan_to_num(0, 0, 0) for x in (a, b))
    return bool((a - b).norm() <= tolerance * a.norm())
