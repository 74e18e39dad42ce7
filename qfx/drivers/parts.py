"""Quantizing the largest submodules that can be captured, in a model that cannot be."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from qfx.capturing import autocast
from qfx.capturing.dynamic_axes import DynamicShapes
from qfx.capturing.eval_mode import evaluating
from qfx.capturing.failure import CaptureError
from qfx.capturing.model import Capture
from qfx.capturing.recording import Recording, recording
from qfx.capturing.varying import with_capture
from qfx.data.batches import Batches, ShapeMismatch
from qfx.errors import Error, warn
from qfx.ir.analysis.origin import classes_of, modules_of
from qfx.ir.module import Module
from qfx.ir.partial import Partial, copy_of
from qfx.ir.state import State
from qfx.passes.quantize.annotate import NothingToQuantize

Quantize = Callable[[Module, Batches], Module]


@dataclasses.dataclass(frozen=True)
class Joints:
    """What a model's library knows of its parts.

    Attributes:
        capture_of: How to capture a module, given its path.
        in_python: The modules that are not worth a try, with the reasons.
        inner: Modules inside a part that the code around it calls too.
    """

    capture_of: Callable[[str, nn.Module], Capture]
    in_python: Mapping[str, str] = dataclasses.field(default_factory=dict)
    inner: Sequence[str] = ()


@autocast.only({})
def quantize_parts(
    model: nn.Module,
    batches: Batches,
    dynamic_shapes: DynamicShapes | None,
    quantize: Quantize,
    joints: Joints,
) -> Module | Partial:
    """The whole model's graph if there is one. If not, try its children, then theirs, and so on."""
    left_out = dict(joints.in_python)
    if "" not in left_out:
        try:
            use, capture = lambda graph: quantize(graph, batches), joints.capture_of("", model)
            return with_capture(model, batches, dynamic_shapes, use, capture=capture)
        except CaptureError as error:
            left_out[""] = _reason(error)
    model = copy_of(model)
    parts: dict[str, nn.Module] = {}
    pending, unreached = [*_children(model, [""]), *joints.inner], []
    while pending:
        split = []
        for path, calls in recording(model, pending, batches).items():
            if path in joints.in_python:
                split.append(path)
                continue
            if not len(calls) and not calls.problem:
                split.append(path)  # A container is never called, though its children may be.
                if not _children(model, [path]):
                    unreached.append(path)
                    left_out[path] = "no calibration batch reached it"
                continue
            try:
                parts[path] = _quantize_one(model, path, calls, quantize, joints)
            except NothingToQuantize as error:
                left_out[path] = _reason(error)
            except (CaptureError, ShapeMismatch) as error:
                split.append(path)
                left_out[path] = _reason(error)
        pending = [path for path in _children(model, split) if path not in joints.inner]
    if not parts:
        raise NothingToQuantize(
            f"No submodule with weights can be captured and quantized either. {left_out['']}. "
            "Exclude less, or move the layers into modules of their own."
        )
    if unreached:
        warn(
            f"No calibration batch reached {len(unreached)} modules, such as {unreached[0]!r}, so "
            "they stay in float. If the model uses them, add data that takes those branches."
        )
    return Partial(model, parts, left_out, _multiply_adds_outside(model, parts, batches))


def _reason(error: Error) -> str:
    return str(error).split("\n")[0]


def _children(model: nn.Module, parents: Iterable[str]) -> list[str]:
    """The paths of the children that hold a matrix or a kernel. A shared module has one path."""
    paths = {module: path for path, module in model.named_modules()}
    return [
        path
        for parent in parents
        for name, child in model.get_submodule(parent).named_children()
        if (path := f"{parent}.{name}".lstrip(".")) == paths[child]
        and any(weight.ndim > 1 for weight in child.parameters())
    ]


def _quantize_one(
    model: nn.Module, path: str, calls: Recording, quantize: Quantize, joints: Joints
) -> Module:
    if calls.problem:
        raise CaptureError(calls.problem)
    module = model.get_submodule(path)
    batches, capture = Batches(calls, module), joints.capture_of(path, module)
    batches.look_ahead = True
    if calls.dtypes:  # The block is in the code around the module, where capture does not look.
        module = copy.copy(module)
        module.forward = autocast.only(calls.dtypes)(module.forward)

    def in_the_models_names(graph: Module) -> Module:
        State(graph).modules = classes_of(model)
        for node in graph.graph.nodes:
            stack = [(f"{path}.{inner}".rstrip("."), cls) for inner, cls in modules_of(node)]
            node.meta["nn_module_stack"] = {entry[0]: entry for entry in stack}
        return quantize(graph, batches)

    # Inside such a model any size may depend on the data, whatever calibration happens to show.
    return with_capture(
        module, batches, None, in_the_models_names, every_axis=True, capture=capture
    )


def _multiply_adds_outside(model: nn.Module, paths: Iterable[str], batches: Batches) -> int:
    counter, marks = FlopCounterMode(display=False), []
    hooks = [
        register(lambda *_: marks.append(counter.get_total_flops()))
        for module in map(model.get_submodule, paths)
        for register in (module.register_forward_pre_hook, module.register_forward_hook)
    ]
    with evaluating(model), counter:
        next(iter(batches)).map(torch.clone)(model)
    for hook in hooks:
        hook.remove()
    return (counter.get_total_flops() - sum(marks[1::2]) + sum(marks[::2])) // 2
