"""Running a float graph on calibration data, in less time than its own `forward` takes."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from qfx.data.batches import Batches, blaming
from qfx.ir.edit import arguments, attribute, is_mutation, value_of
from qfx.ir.module import Module
from qfx.ir.roles import WEIGHTED, role_of
from qfx.observers.base import NotFinite
from qfx.passes.recover.layers import observed_constant

aten = torch.ops.aten
Watcher = tuple[Node, Callable[[Tensor], None]]

_IN_PLACE = {aten.relu.default: aten.relu_.default, aten.hardtanh.default: aten.hardtanh_.default}


def observe(graph: GraphModule, batches: Batches) -> None:
    """Show the observers every batch. They see the same bits as when the graph is called."""
    _for_each_batch(graph, batches, _Run(graph).call if isinstance(graph, Module) else graph)


def watch(graph: GraphModule, batches: Batches, watchers: Iterable[Watcher]) -> None:
    """Show each watcher its node's results, which it must not keep. Observers see nothing."""
    _for_each_batch(graph, batches, _Run(graph, watchers, observing=False).call)


def _for_each_batch(graph: GraphModule, batches: Batches, run: Callable[..., Any]) -> None:
    """The batches and the graph's own state stay as they were, and an error names its batch."""
    written: Any = [node.args[0] for node in graph.graph.nodes if is_mutation(node)]
    state = [attribute(graph, node) for node in written if node.op == "get_attr"]
    before = [tensor.clone() for tensor in state]
    with torch.no_grad():
        for index, call in enumerate(batches):
            if isinstance(graph, Module):
                batches.check(index, call, graph.signature)
            with blaming(f"Calibration batch {index}", NotFinite):
                (call.map(torch.clone) if written else call)(run)
        for tensor, value in zip(state, before, strict=True):
            tensor.copy_(value)


class _Run(Interpreter):
    def __init__(
        self, graph: GraphModule, watchers: Iterable[Watcher] = (), observing: bool = True
    ) -> None:
        super().__init__(graph)
        self.extra_traceback, self.observing = False, observing
        self.watchers = collections.defaultdict(list)
        for node, watcher in watchers:
            self.watchers[node].append(watcher)
        self.quicker = {node: op for node in graph.graph.nodes if (op := _quicker(node))}

    def call(self, *args: Any, **kwargs: Any) -> None:
        signature: Any = self.module.signature
        self.run(*signature.flatten(args, kwargs), enable_io_processing=False)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_module(target, args, kwargs) if self.observing else args[0]

    def run_node(self, node: Node) -> Any:
        if node in self.quicker:
            result = self.quicker[node](*self.fetch_args_kwargs_from_env(node)[0])
        else:
            result = super().run_node(node)
        for watcher in self.watchers.get(node, ()):
            if result.numel():
                watcher(result)
        return result


def is_plain_conv(node: Node) -> bool:
    """Channels last, oneDNN can crash on dilation together with more padding than a window uses."""
    if node.target is not aten.conv2d.default or len(node.args) < 7:
        return False
    _, weight, _, _, padding, dilation, _ = arguments(node).values()
    kernel = value_of(weight).shape[2:]
    sides = zip(list(padding) * 2, kernel, strict=False)
    return set(dilation) == {1} and all(isinstance(n, int) and pad < n for pad, n in sides)


def _quicker(node: Node) -> Callable[..., Tensor] | None:
    args: Any = node.args
    if node.kwargs:
        return None
    if node.target in _IN_PLACE and role_of(args[0]) in (*WEIGHTED, "add"):
        return _IN_PLACE[node.target] if len(args[0].users) == 1 else None
    return _Conv() if is_plain_conv(node) and observed_constant(args[1]) is not None else None


class _Conv:
    """Copies its weight to oneDNN's layout once, which PyTorch's conv does on each call."""

    packed: Tensor | None = None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        stride, padding, dilation = (list(option) * (2 // len(option)) for option in options[:3])
        if not _is_onednn(x, weight, bias, stride, padding, dilation, False, [0, 0], options[3]):
            return aten.conv2d.default(x, weight, bias, *options)
        window, ops = (padding, stride, dilation, options[3]), torch.ops.mkldnn
        if self.packed is None:
            self.packed = ops._reorder_convolution_weight(weight, *window, list(x.shape))
        return ops._convolution_pointwise(x, self.packed, bias, *window, "none", [], "")


def _is_onednn(x: Tensor, weight: Tensor, *options: Any) -> bool:
    """Whether PyTorch would itself run oneDNN's channels-last kernel."""
    last = weight.stride(1) == 1 < weight.stride(0) and weight.stride(3) == weight.shape[1]
    plain = last and x.is_cpu and x.ndim == 4 and x.dtype == torch.float32
    return plain and torch._C._select_conv_backend(x, weight, *options).name == "Mkldnn"
