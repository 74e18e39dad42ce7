"""Running a float graph on calibration data, in less time than its own `forward` takes."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.data.batches import Batches, Data, Inputs, blaming
from qfx.errors import Error
from qfx.ir import private
from qfx.ir.edit import arguments, attribute, is_mutation, nodes_in, operand, value_of
from qfx.ir.module import Module
from qfx.ir.roles import WEIGHTED, role_of
from qfx.ir.run import Step, run
from qfx.ir.types import Function, Runtime
from qfx.observers.base import NotFinite
from qfx.passes.base import Pass
from qfx.passes.recover.layers import observed_constant

aten = torch.ops.aten
Watcher = tuple[Node, Callable[[Tensor], None]]

_IN_PLACE = {aten.relu.default: aten.relu_.default, aten.hardtanh.default: aten.hardtanh_.default}


@dataclasses.dataclass(frozen=True)
class DataPass(Pass):
    """A pass that runs the graph on calibration data. Its options are those of `qfx.quantize`."""

    batches: Data = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    inputs: Inputs | None = None
    distributed: bool | None = None

    def _data(self, graph: GraphModule) -> Batches:
        return Batches.of(self.batches, graph, self.inputs)


def observe(graph: GraphModule, batches: Batches) -> None:
    """Run every batch through the observers. They see the same bits as when the graph is called."""
    _for_each_batch(graph, batches, _with_fast_kernels(graph))


def watch(graph: GraphModule, batches: Batches, watchers: Iterable[Watcher]) -> None:
    """Call each watcher with its node's results, which it must not keep.

    Observers are skipped, and so is whatever no watcher depends on.
    """
    if not isinstance(graph, Module):
        raise Error("This pass needs a graph that `qfx.capture(model, example)` made.")
    fast, watching = _with_fast_kernels(graph), collections.defaultdict(list)
    for node, watcher in watchers:
        watching[node].append(watcher)
    needed = set(watching)
    for node in reversed(graph.graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())

    def step(node: Node, args: Sequence[Runtime], compute: Function) -> Runtime:
        if node not in needed:
            return None
        result = args[0] if node.op == "call_module" else fast(node, args, compute)
        for watcher in watching.get(node, ()):
            if result.numel():
                watcher(result)
        return result

    _for_each_batch(graph, batches, step)


def _for_each_batch(graph: GraphModule, batches: Batches, step: Step) -> None:
    """The batches and the graph's own state stay as they were, and an error names its batch."""

    def forward(*args: object, **kwargs: object) -> object:
        if isinstance(graph, Module):
            return run(graph, graph.signature.flatten(args, kwargs), step)
        return graph(*args, **kwargs)

    written = [x for n in graph.graph.nodes if is_mutation(n) for x in nodes_in(n.args[:1])]
    state = [attribute(graph, node) for node in written if node.op == "get_attr"]
    before = [tensor.clone() for tensor in state]
    with torch.no_grad():
        for index, call in enumerate(batches):
            if isinstance(graph, Module):
                batches.check(index, call, graph.signature)
            with blaming(f"Calibration batch {index}", NotFinite):
                (call.map(torch.clone) if written else call)(forward)
        for tensor, value in zip(state, before, strict=True):
            tensor.copy_(value)


def is_plain_conv(node: Node) -> bool:
    """Channels last, oneDNN can crash on dilation together with more padding than a window uses."""
    if node.target is not aten.conv2d.default or len(node.args) < 7:
        return False
    _, weight, _, _, padding, dilation, _ = arguments(node).values()
    kernel = value_of(weight).shape[2:]
    sides = zip(list(padding) * 2, kernel, strict=False)
    return set(dilation) == {1} and all(isinstance(n, int) and pad < n for pad, n in sides)


def _with_fast_kernels(graph: GraphModule) -> Step:
    """Rectifiers run in place where nothing else reads their input, and convs pack their weight."""
    kernels: dict[Node, Function] = {}
    for node in (node for node in graph.graph.nodes if not node.kwargs):
        if node.target in _IN_PLACE:
            if role_of(x := operand(node)) in (*WEIGHTED, "add") and len(x.users) == 1:
                kernels[node] = _IN_PLACE[node.target]
        elif is_plain_conv(node) and observed_constant(operand(node, 1)) is not None:
            kernels[node] = _Conv()
    return lambda node, args, compute: kernels.get(node, compute)(*args)


class _Conv:
    """Copies its weight to oneDNN's layout once, which PyTorch's conv does on each call."""

    packed: Tensor | None = None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Runtime) -> Tensor:
        stride, padding, dilation = (list(option) * (2 // len(option)) for option in options[:3])
        if not _is_onednn(x, weight, bias, stride, padding, dilation, False, [0, 0], options[3]):
            return aten.conv2d.default(x, weight, bias, *options)
        window, ops = (padding, stride, dilation, options[3]), torch.ops.mkldnn
        if self.packed is None:
            self.packed = ops._reorder_convolution_weight(weight, *window, list(x.shape))
        return ops._convolution_pointwise(x, self.packed, bias, *window, "none", [], "")


def _is_onednn(x: Tensor, weight: Tensor, *options: Runtime) -> bool:
    """Whether PyTorch would itself run oneDNN's channels-last kernel."""
    last = weight.stride(1) == 1 < weight.stride(0) and weight.stride(3) == weight.shape[1]
    plain = last and x.is_cpu and x.ndim == 4 and x.dtype == torch.float32
    return plain and private.conv_backend(x, weight, *options).name == "Mkldnn"
