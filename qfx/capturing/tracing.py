"""The calls that export must see differently, for its graph to be as general as the model."""

import contextlib
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node, traceback
from torch.overrides import TorchFunctionMode

from qfx.capturing.reference import STAND_INS
from qfx.ir import private
from qfx.ir.analysis.origin import modules_of
from qfx.ir.analysis.recurrent import RECURRENT, empty_results
from qfx.ir.edit import literal
from qfx.ir.module import Module
from qfx.ir.run import run
from qfx.ir.types import Function, Runtime

_library = torch.library.Library("qfx", "FRAGMENT")
_library.define(
    "recurrent(str op, Tensor input, Tensor[] hx, Tensor[] params, bool has_biases, "
    "int num_layers, float dropout, bool train, bool bidirectional, bool batch_first) -> Tensor[]"
)
torch.library.register_fake("qfx::recurrent", lambda _, *args: empty_results(*args), lib=_library)
ORIGIN = "qfx.origin"
"""Key in a node's custom meta: the modules that it was in, in a graph that is captured again."""

_NOT_THE_MODELS = {"torch", "qfx", *sys.stdlib_module_names}
_NAMES = {getattr(torch, name): name for name in RECURRENT}


class Tracing(TorchFunctionMode):
    """Hides recurrent ops from export, which would unroll them. `restore` puts them back.

    Ops on quantized tensors get their stand-ins too.
    """

    def __torch_function__(
        self, func: Function, _: object, args: Runtime = (), kwargs: Runtime = None
    ) -> object:
        if func is nn.functional.dropout:
            # In eval mode dropout returns its input itself, and export would route the input's
            # later readers through it. Canonicalize removes the alias.
            args = (torch.ops.aten.alias.default(args[0]), *args[1:])
        elif func in _NAMES and len(args) == 9 and isinstance(args[3], bool):  # Not packed.
            state = [args[1]] if isinstance(args[1], torch.Tensor) else list(args[1])
            x, dtype = args[0], args[2][0].dtype
            if torch.is_autocast_enabled(x.device.type):  # Autocast does not know our op.
                x, *state = (y if y.dtype == dtype else y.to(dtype) for y in (x, *state))
            return tuple(torch.ops.qfx.recurrent(_NAMES[func], x, state, *args[2:]))
        return STAND_INS.get(func, func)(*args, **(kwargs or {}))


@contextlib.contextmanager
def symbolic_len(model: nn.Module) -> Iterator[None]:
    """Python's `len` insists on an int, and so `x.view(len(x), -1)` would fix the batch size.

    As `torch.fx.wrap` does, this shadows it in the files that hold the model's code.
    """
    files = [names for names in _files_of(model) if "len" not in names]
    try:
        for names in files:
            names["len"] = _len
        yield
    finally:
        for names in files:
            names.pop("len", None)


def _len(x: Sized, /) -> int:
    return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x)


def _files_of(model: nn.Module) -> list[dict[str, object]]:
    """The globals of its modules' functions, and of the functions and files that those name."""
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    own = _globals_in(vars(owner) for owner in (*classes, *model.modules()))
    return [*own, *_globals_in(own)]


def _globals_in(namespaces: Iterable[Mapping[str, object]]) -> list[dict[str, object]]:
    items = [item for names in namespaces for item in list(names.values())]
    functions = [x for x in items if type(x) is types.FunctionType]
    found = [x.__globals__ for x in map(inspect.unwrap, functions) if hasattr(x, "__globals__")]
    found += [vars(x) for x in items if type(x) is types.ModuleType]
    packages = {id(names): (names, str(names.get("__name__")).partition(".")[0]) for names in found}
    return [names for names, package in packages.values() if package not in _NOT_THE_MODELS]


def _with_origin(node: Node, args: Sequence[object], compute: Function) -> object:
    meta = traceback.get_current_meta()
    if "custom" in meta:  # `annotate` would write to the dict of the user's node.
        meta["custom"] = dict(meta["custom"])
    with traceback.annotate({ORIGIN: tuple(modules_of(node))}):
        return compute(*args)


def call(model: nn.Module, args: list[object], kwargs: dict[str, object]) -> object:
    """Call a model. If it is a graph already, the new nodes keep its nodes' module paths."""
    if not (isinstance(model, GraphModule) and torch.compiler.is_exporting()):
        return model(*args, **kwargs)
    with traceback.preserve_node_meta():
        if isinstance(model, Module):
            outputs = run(model, model.signature.flatten(args, kwargs), _with_origin)
            return model.signature.unflatten(outputs, args, kwargs)
        graph = model.graph
        if any("val" not in node.meta for node in graph.find_nodes(op="placeholder")):
            return model(*args, **kwargs)
        if not kwargs:
            return graph.process_outputs(run(model, graph.process_inputs(*args), _with_origin))
        info = getattr(private.codegen_of(graph), "pytree_info", None)
        inputs, spec = private.tree_flatten((tuple(args), kwargs))
        if info is None or spec != info.in_spec:
            return model(*args, **kwargs)
        return graph.process_outputs(run(model, inputs, _with_origin))


def restore(graph: Graph) -> None:
    """Put PyTorch's own recurrent ops in place of the one that stood in for them."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.qfx.recurrent.default):
        name, state = literal(node, 0), literal(node, 2)
        args = (node.args[1], state if state[1:] else state[0], *node.args[3:])
        with graph.inserting_before(node):
            own = graph.call_function(RECURRENT[name], args)
        node.replace_all_uses_with(own, propagate_meta=True)
        graph.erase_node(node)
