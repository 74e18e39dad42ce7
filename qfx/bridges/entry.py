"""What the verbs call. It imports a library only when it is given something of that library's."""

import functools
import importlib
import sys
from typing import Protocol, TypeVar, cast

from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.torch_version import TorchVersion

from qfx.bridges import DIFFUSERS, KEY, NOTE
from qfx.capturing.model import Capture, capture
from qfx.drivers.recipes import Annotator
from qfx.errors import Error, warn
from qfx.ir.module import Module
from qfx.ir.private import uncompiled
from qfx.ir.state import State
from qfx.ir.types import Anything
from qfx.targets import Target, get_target

Model = TypeVar("Model")
LOWEST_TRANSFORMERS = "5.5"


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


def capture_of(model: Anything) -> Capture:
    """How to capture this model: so that it still works with its own library, if it has one."""
    model = uncompiled(model)
    notes = State(model).notes if isinstance(model, Module) else {}
    if DIFFUSERS in notes or _is_a(model, "diffusers.models.modeling_utils", "ModelMixin"):
        from qfx.bridges import diffusers

        return diffusers.capture
    inner = model.get_base_model() if _is_a(model, "peft", "PeftModel") else model
    own = _is_a(inner, "transformers.modeling_utils", "PreTrainedModel")
    if not (own or (isinstance(model, Module) and model.signature.interface)):
        return capture
    check_transformers()
    from qfx.bridges.transformers import capture as theirs

    return theirs


def _is_a(model: Anything, library: str, name: str) -> bool:
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))


def check_transformers() -> None:
    import transformers

    if TorchVersion(transformers.__version__) < LOWEST_TRANSFORMERS:
        raise Error(
            f"qfx needs transformers {LOWEST_TRANSFORMERS} or later, not "
            f"{transformers.__version__}. Upgrade it with `pip install -U transformers`."
        )


def with_interface(graph: Module) -> Module:
    """Give a loaded graph what its notes say of the model, if that model's library is installed."""
    for library in {NOTE, DIFFUSERS} & State(graph).notes.keys():
        try:
            if library == NOTE:
                check_transformers()
            bridge = importlib.import_module(f"qfx.bridges.{library}")
        except ImportError as error:
            names = ", ".join(graph.signature.arguments)
            warn(f"Without {library} ({error}), this graph takes only its own {names}.")
        else:
            bridge.restore(graph)
    return graph
