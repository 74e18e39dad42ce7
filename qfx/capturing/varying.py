"""Capturing a model for all the shapes that its calibration data turns out to have."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import nn
from torch.export import Dim

from qfx.capturing.foreign import with_annotations, with_origins
from qfx.capturing.model import Axes, capture, named_axes
from qfx.data.batches import Batches, Call, ShapeMismatch
from qfx.ir.module import Module

Result = TypeVar("Result")


def with_capture(
    model: nn.Module,
    batches: Batches,
    dynamic_shapes: Any,
    use: Callable[[Module], Result],
    *,
    every_axis: bool = False,
) -> Result:
    """Capture on the first batch, and call `use`, which goes through the batches.

    When a later batch differs on an axis that was taken as fixed, free that axis and start again.
    Data that is in memory is looked through first, which saves that. With `every_axis`, each
    axis that the model's code does not fix is free from the start.
    """
    model, first = with_origins(model), next(iter(batches))
    axes = named_axes(model, first, dynamic_shapes)
    axes |= _differences(first, batches if batches.look_ahead else ())
    for i, x in enumerate(first.tensors() if every_axis else ()):
        axes |= {(i, axis): Dim.AUTO for axis, size in enumerate(x.shape) if size > 1}
    while True:
        graph = with_annotations(model, capture(model, first, axes))
        try:
            if batches.look_ahead:
                for index, call in enumerate(batches):
                    batches.check(index, call, graph.signature)
            return use(graph)
        except ShapeMismatch as mismatch:
            more = _differences(first, [mismatch.call])
            if more.keys() <= axes.keys():
                raise
            axes |= more


def _differences(first: Call, others: Iterable[Call]) -> Axes:
    shapes = [x.shape for x in first.tensors()]
    return {
        (i, axis): Dim.AUTO
        for call in others
        for i, (shape, x) in enumerate(zip(shapes, call.tensors(), strict=False))
        for axis, (a, b) in enumerate(zip(shape, x.shape, strict=False))
        if a != b and len(shape) == x.ndim
    }
