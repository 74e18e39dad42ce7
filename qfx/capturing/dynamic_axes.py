"""Which axes of the inputs take any size: those that the user names, and those that vary."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeGuard

from torch import nn
from torch.export import Dim

from qfx.capturing.flat import Flat
from qfx.data.calls import Call
from qfx.errors import Error
from qfx.ir.module import Module
from qfx.ir.types import Anything

Axes = dict[tuple[int, int], object]
"""From (index of the input tensor, axis) to a `torch.export.Dim`."""

DECLARED = "qfx.declared_axes"
"""Key in the `meta` of a program's graph: its dynamic axes stay so when it is captured again."""

DynamicShapes = Mapping[str, object] | Sequence[object]
"""Each argument's dynamic axes, by its name or position, as `torch.export` takes them."""


def is_program(model: nn.Module) -> TypeGuard[Module]:
    return isinstance(model, Module) and DECLARED in model.meta


def named_axes(model: nn.Module, call: Call, dynamic_shapes: DynamicShapes | None) -> Axes:
    """Read `dynamic_shapes` as `torch.export` takes it. A list of axes serves for a tensor too."""
    axes: Axes = {}
    if is_program(model):
        try:
            model.signature.flatten(call.args, call.kwargs)
        except Error as error:
            raise Error(
                f"The data does not fit the program. {str(error).split('. ')[0]}. Pass data like "
                "its example, or export it with `dynamic_shapes=` for the axes that vary."
            ) from None
        declared = {x.name: x.dynamic for x in model.signature.inputs}
        names = enumerate(Flat(model, call).names)
        axes = {(i, axis): Dim.AUTO for i, name in names for axis in declared.get(name, ())}
    if dynamic_shapes is None:
        return axes
    flat = Flat(model, call)
    if not isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = dict(zip(flat.arguments, dynamic_shapes, strict=False))

    def read(name: str, spec: Anything) -> None:
        if spec is None:
            return
        pairs = list(spec.items() if isinstance(spec, Mapping) else enumerate(spec))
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


def differing_axes(first: Call, others: Iterable[Call]) -> Axes:
    shapes = [x.shape for x in first.tensors()]
    return {
        (i, axis): Dim.AUTO
        for call in others
        for i, (shape, x) in enumerate(zip(shapes, call.tensors(), strict=False))
        for axis, (a, b) in enumerate(zip(shape, x.shape, strict=False))
        if a != b and len(shape) == x.ndim
    }
