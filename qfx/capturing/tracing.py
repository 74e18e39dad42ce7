"""The calls that export must see differently, for its graph to be as general as the model."""

import builtins
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Interpreter, Node, traceback
from torch.overrides import TorchFunctionMode

from qfx.ir.module import Module
from qfx.ir.origin import modules_of
from qfx.ir.recurrent import RECURRENT, empty_results

_library = torch.library.Library("qfx", "FRAGMENT")
_library.define(
    "recurrent(str op, Tensor input, Tensor[] hx, Tensor[] params, bool has_biases, "
    "int num_layers, float dropout, bool train, bool bidirectional, bool batch_first) -> Tensor[]"
)
torch.library.register_fake("qfx::recurrent", lambda _, *args: empty_results(*args), lib=_library)
ORIGIN = "qfx.origin"
"""Key in a node's custom meta: the modules that it was in, in a graph that is captured again."""

_NAMES = {getattr(torch, name): name for name in RECURRENT}


class Tracing(TorchFunctionMode):
    """Export under this, then call `restore` on the graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.dropout:
            # Idle dropout returns its very input, and export would route the input's later
            # readers through it. Canonicalize removes the alias.
            args = (torch.ops.aten.alias.default(args[0]), *args[1:])
        elif func in _NAMES and len(args) == 9 and isinstance(args[3], bool):  # Not packed.
            state = [args[1]] if isinstance(args[1], torch.Tensor) else list(args[1])
            x, dtype = args[0], args[2][0].dtype
            if torch.is_autocast_enabled(x.device.type):  # It does not know the stand-in.
                x, *state = (y if y.dtype == dtype else y.to(dtype) for y in (x, *state))
            return tuple(torch.ops.qfx.recurrent(_NAMES[func], x, state, *args[2:]))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def symbolic_len() -> Iterator[None]:
    """Python's `len` insists on an int, and so `x.view(len(x), -1)` would fix the batch size."""
    plain = builtins.len

    def size(x: Any) -> Any:
        return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else plain(x)

    builtins.len = size
    try:
        yield
    finally:
        builtins.len = plain


class _Naming(Interpreter):
    def run_node(self, node: Node) -> Any:
        with traceback.annotate({ORIGIN: tuple(modules_of(node))}):
            return super().run_node(node)


def call(model: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call a model. One that is a graph already passes on where its nodes came from."""
    if not (isinstance(model, GraphModule) and torch.compiler.is_exporting()):
        return model(*args, **kwargs)
    with traceback.preserve_node_meta():
        if isinstance(model, Module):
            inputs = model.signature.flatten(args, kwargs)
            outputs = _Naming(model).run(*inputs, enable_io_processing=False)
            return model.signature.unflatten(outputs, args, kwargs)
        exported = all("val" in node.meta for node in model.graph.find_nodes(op="placeholder"))
        return _Naming(model).run(*args) if exported and not kwargs else model(*args, **kwargs)


def restore(graph: Graph) -> None:
    """Put PyTorch's own recurrent ops in place of the one that stood in for them."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.qfx.recurrent.default):
        given: Any = node.args
        name, x, state, *rest = given
        with graph.inserting_before(node):
            own = graph.call_function(RECURRENT[name], (x, state if state[1:] else state[0], *rest))
        node.replace_all_uses_with(own, propagate_meta=True)
        graph.erase_node(node)
