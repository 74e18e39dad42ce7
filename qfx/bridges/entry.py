"""What the verbs call. It imports torchao only when it is given something of torchao's."""

import functools
from typing import Protocol, TypeVar, cast

from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from qfx.bridges import KEY
from qfx.drivers.recipes import Annotator
from qfx.errors import Error, warn
from qfx.targets import Target, get_target

Model = TypeVar("Model")


class AnyQuantizer(Protocol):
    """An instance of a subclass of torchao's `Quantizer`."""

    def annotate(self, model: GraphModule, /) -> object: ...


def resolve(target: Target | str | AnyQuantizer) -> Target | Annotator:
    if isinstance(target, Target | str) or not hasattr(target, "annotate"):
        return get_target(cast("Target | str", target))  # It refuses anything else.
    if isinstance(target, type):
        raise Error(f"`target` takes a quantizer, not its class. Write `{target.__name__}()`.")
    from qfx.bridges.annotate import AnnotateWith

    return functools.partial(AnnotateWith, target)


def with_marks(model: Model, target: Target | Annotator) -> Model | nn.Module:
    """The model, or a copy in which torchao's annotations will last through copies and capture."""
    parts = model.modules() if isinstance(model, nn.Module) else [model]
    graphs = (part.graph for part in parts if isinstance(part, GraphModule | ExportedProgram))
    if not any(KEY in node.meta for graph in graphs for node in graph.nodes):
        return model
    if isinstance(target, Target):
        warn(
            "This graph has torchao's annotations, which only a quantizer reads. To have them "
            "honoured, pass `target=qfx.Quantizer(target)`."
        )
        return model
    if not isinstance(model, nn.Module):
        raise Error("A program's annotations cannot be kept. Annotate `program.module()` instead.")
    from qfx.bridges.marks import packed

    return packed(model)
