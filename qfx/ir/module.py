"""The GraphModule that qfx returns: one that stays right through `.to()` and `load_state_dict`."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import NoReturn

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.graph import PythonCode
from torch.fx.node import map_aggregate

from qfx.errors import Error
from qfx.ir import private
from qfx.ir.analysis import nan, shapes
from qfx.ir.calls.conditions import Condition
from qfx.ir.calls.interface import Interface
from qfx.ir.calls.signature import Input, Signature, SignatureCodeGen
from qfx.ir.edit import attribute, is_float, nodes_in, value_of
from qfx.ir.numbers import qdq
from qfx.ir.private import tree_leaves
from qfx.ir.run import Interpreted
from qfx.ir.state import State
from qfx.ir.types import Anything, Runtime

_QPARAMS = "activation_qparams"
_revisions = itertools.count()


class Module(GraphModule):
    """A graph of functional ATen ops behind the signature of the model that it came from."""

    @property
    def signature(self) -> Signature:
        codegen = private.codegen_of(self.graph)
        assert isinstance(codegen, SignatureCodeGen)
        return codegen.signature

    def recompile(self) -> PythonCode:
        """Also give `forward` the model's parameters, to which export matches `dynamic_shapes`."""
        code, self.qfx_revision = super().recompile(), str(next(_revisions))
        if isinstance(private.codegen_of(self.graph), SignatureCodeGen):
            vars(type(self).forward)["__signature__"] = self.signature.of_forward()
            if self.signature.interface:  # Each GraphModule has a class of its own.
                type(self).__name__ = self.signature.interface.name
        return code

    def change_signature(self, **changes: Anything) -> None:
        self.graph.set_codegen(SignatureCodeGen(dataclasses.replace(self.signature, **changes)))
        self.recompile()

    def __getattr__(self, name: str) -> Anything:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if interface := _interface_of(self):
                return interface.attribute(self, name)
            raise

    def __setattr__(self, name: str, value: Anything) -> None:
        if not ((interface := _interface_of(self)) and interface.assign(name, value)):
            super().__setattr__(name, value)

    def __call__(self, *args: object, **kwargs: object) -> Anything:
        if private.any_autocast() and self.signature.own_dtypes:
            with private.no_autocast():
                return self(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self.check_file()
            has_nan = any(map(_has_nan, tree_leaves((args, kwargs))))
            if has_nan and nan.keep_nan(keeping := self.sharing_weights()):
                return keeping.forward(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def check_file(self) -> None:
        if check := State(self).file:
            check()

    def sharing_weights(self) -> "Module":
        """A copy whose nodes may be edited, and whose tensors are this one's."""
        other = _Draft(self, copy.deepcopy(self.graph))
        other.meta = self.meta
        return other

    def infer_shapes(
        self, inputs: list[Input] | None = None, device: torch.device | None = None
    ) -> None:
        """Work out every node's shape again, for the signature's inputs unless others are given."""
        equal = [
            (tuple(c[1][1:]), tuple(c[2][1:]))
            for c in self.signature.conditions
            if c[0] == "Equality" and all(_is_size(side) for side in c[1:])
        ]
        shapes.propagate(self, inputs or self.signature.inputs, device or device_of(self), equal)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Module":
        """Follow `.to()`, `.half()` and the like into the devices and dtypes that ops name."""
        rounding = [n for n in self.graph.nodes if qdq.is_qdq(n)]
        # Scales and FP8 weights keep their dtypes.
        operands = nodes_in([node.args[qdq.is_quantize(node) : 2] for node in rounding])
        scales = {x: attribute(self, x) for x in operands if x.op == "get_attr"}
        floats = [value_of(x).dtype for x in self.graph.nodes if is_float(x) and x not in scales]
        before = torch.empty(0, dtype=floats[0] if floats else None, device=device_of(self))
        after = fn(before)
        if rounding and after.dtype == torch.float64:
            raise Error("PyTorch's Q/DQ ops do not take float64. Keep the graph in float32.")
        super()._apply(fn, recurse)
        for node, scale in scales.items():
            owner, _, name = str(node.target).rpartition(".")
            setattr(self.get_submodule(owner), name, scale.to(after.device))
        if (before.dtype, before.device) != (after.dtype, after.device):
            self._retype({before.dtype: after.dtype, before.device: after.device})
            self.infer_shapes(device=after.device)
        return self

    def _retype(self, change: Mapping[object, object]) -> None:
        def follow(x: object) -> Runtime:
            return change.get(x, x) if isinstance(x, torch.dtype | torch.device) else x

        for node in self.graph.nodes:
            if qdq.is_dequantize(node):
                node.update_kwarg("out_dtype", value_of(node).dtype)
            elif "device" in node.kwargs and value_of(node).is_floating_point():
                node.update_kwarg("dtype", value_of(node).dtype)
            node.args = map_aggregate(node.args, follow)
            node.kwargs = map_aggregate(node.kwargs, follow)
        inputs = [dataclasses.replace(x, dtype=follow(x.dtype)) for x in self.signature.inputs]
        self.change_signature(inputs=tuple(inputs))

    def _with_literals(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.target in (qdq.Q, qdq.DQ)]

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        """Per-tensor scales are literals in the graph, so add them to the weights they go with."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if literals := [node.args[1:3] for node in self._with_literals()]:
            destination[prefix + _QPARAMS] = torch.tensor(literals, dtype=torch.float64)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: object
    ) -> None:
        if (nodes := self._with_literals()) or any(map(qdq.is_qdq, self.graph.nodes)):
            for key, mine in self.state_dict(prefix=prefix).items():
                theirs = state_dict.get(key)
                if theirs is None or theirs.shape != mine.shape or _kind(theirs) != _kind(mine):
                    raise Error(
                        f"This state dict has no {key!r} like the quantized graph's. Weights load "
                        "only whole and with their scales, from a graph that was quantized in the "
                        "same way. To use new float weights, quantize the model again."
                    )
            literals = state_dict.pop(prefix + _QPARAMS).tolist() if nodes else []
            for node, (scale, zero_point) in zip(nodes, literals, strict=True):
                node.args = (node.args[0], scale, int(zero_point), *node.args[3:])
            self.recompile()
        for x in (x for x in (*self.parameters(), *self.buffers()) if _kind(x) != "float"):
            x.data = x.data.clone()  # A lowered module may share it.
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce__(self) -> NoReturn:
        raise Error("A qfx graph cannot be pickled. Use `qfx.save(graph, path)` and `qfx.load`.")


class _Draft(Interpreted, Module):
    def forward(self, *args: Anything, **kwargs: object) -> Anything:
        outputs = super().forward(*self.signature.flatten(args, kwargs))
        return self.signature.unflatten(outputs, args, kwargs)


def _interface_of(module: Module) -> Interface | None:
    codegen = (graph := private.graph_in(module)) and private.codegen_of(graph)
    return codegen.signature.interface if isinstance(codegen, SignatureCodeGen) else None


def _has_nan(x: object) -> bool:
    return type(x) is Tensor and x.is_cpu and x.is_floating_point() and nan.is_in(x)


def _kind(tensor: torch.Tensor) -> object:
    return "float" if tensor.is_floating_point() and tensor.itemsize > 1 else tensor.dtype


def _is_size(condition: Condition) -> bool:
    return not isinstance(condition, int | float) and condition[0] == "size"


def device_of(module: torch.nn.Module) -> torch.device:
    """Where a module computes: with its weights, or else with the example that it was traced on."""
    nodes = module.graph.nodes if isinstance(module, GraphModule) else ()
    places = (module.parameters(), module.buffers(), map(value_of, nodes))
    tensors = (x for place in places for x in place if isinstance(x, torch.Tensor))
    return next((x.device for x in tensors), torch.device("cpu"))
