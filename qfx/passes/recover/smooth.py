"""SmoothQuant and AWQ: moving scale between a layer's input channels and its weights."""

import collections
import dataclasses
import functools
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx.ir.analysis.origin import name_of
from qfx.ir.analysis.served import is_served
from qfx.ir.analysis.shapes import example_shape
from qfx.ir.edit import add_call, add_constant, literal, operand, owner_of, value_of
from qfx.ir.numbers.annotations import annotation_of, input_edges, input_points, set_reason
from qfx.ir.numbers.reasons import SMOOTHING
from qfx.ir.private import Op
from qfx.ir.roles import is_lookup, multiply_adds, role_of
from qfx.ir.state import State
from qfx.passes import distributed
from qfx.passes.recover.channel_scales import Channels, Layers, for_both, for_weights
from qfx.passes.recover.quotient import Quotient
from qfx.passes.recover.sources import Source, note_factor, source_of
from qfx.passes.running import DataPass, watch
from qfx.passes.weights import constant_parameters, set_parameters

aten = torch.ops.aten

_LEAST_GAIN = 1.25  # A layer's noise must fall by 1 dB, to be worth two more ops.
_LEAST_CONV_GAIN = 4.0  # 6 dB, as a depthwise conv is little more work than the multiply.
_LEAST_SHARE = 0.1  # Of the multiply-adds. Below that, linear layers are not worth a run.
_MOST_LEFT_OUT = 0.25
_Readers = dict[tuple[Node, int, int], list[Node]]
"""Layers by their input, its axis of channels, and the number of their quantized operands."""
_LARGE = 2**29  # Bytes of weights. Past this, dividing them for each batch beats keeping a copy.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmoothQuant(DataPass):
    """linear(x, w, b)    →    linear((x - c) / s, w × s, b + w c)

    `c` centres each channel, and `s` is its spread to some power. Each layer gets the power with
    the least predicted noise from quantizing its input and weights, or stays as it is.
    If the input stays in float and the weights have 4 bits, this is activation-aware scaling: `c`
    is 0, and `s` evens out the weights' columns, but favours those with large inputs.
    Layers that read one tensor share `c` and `s`. An input with rows of zeros is not centred.
    Linear layers stay as they are if they have under a tenth of the multiply-adds.

    In a graph that is to fit a checkpoint, `c` is 0, and the norm or the layer before takes the
    division. If none can, the layer stays. So it is in any model of transformers whose weights
    alone are quantized, if that leaves out less than a quarter of the work.

    A conv's input is scaled too, if the conv is depthwise or follows a GELU, SiLU or Mish. If the
    input comes from a conv, directly or past a ReLU, that conv's weights take the division.

    Attributes:
        batches, inputs, distributed: The calibration data, as for `qfx.quantize`.
        samples: About how many samples it looks at.
    """

    samples: int = 16

    needs = ("annotated",)
    precedes = ("observed",)

    def run(self, graph: GraphModule) -> bool:
        found = list(filter(_may_gain, graph.graph.nodes))
        work = {n: multiply_adds(n, example_shape) for n in graph.graph.nodes}
        own = sum(work[node] for node in found if role_of(node) == "linear")
        readers: _Readers = collections.defaultdict(list)
        for node in found:
            if role_of(node) == "conv" or own >= _LEAST_SHARE * sum(work.values()):
                axis = 1 - value_of(node.args[1]).ndim
                readers[operand(node), axis, len(input_points(node))].append(node)
        if not readers:
            return False
        seen: dict[tuple[Node, int], list[Channels]] = {(x, axis): [] for x, axis, _ in readers}
        watchers = [(x, functools.partial(Channels.note, seen[x, axis], axis)) for x, axis in seen]
        watch(graph, self._data(graph).first(self.samples, graph), watchers)
        sharded, changed = distributed.is_sharded(self.distributed), False
        weights = (value_of(node.args[1]) for nodes in readers.values() for node in nodes)
        large = sum(weight.nbytes for weight in weights) > _LARGE
        must_fold = is_served(graph) or _nearly_all_fold(readers, work)
        for (x, axis, quantized), nodes in readers.items():
            shards = distributed.gathered(seen[x, axis], sharded)
            if not (parts := [part for shard in shards for part in shard]):
                continue
            channels = functools.reduce(Channels.merge, parts)
            layers = {node: both for node in nodes if (both := constant_parameters(node))}
            folds = axis == -1 and must_fold
            before = source_of(x, layers) if folds else None
            if folds and not before:
                continue
            channels = dataclasses.replace(channels, padded=True) if folds else channels
            source = None if axis == -1 else _source(x, layers)
            least = _LEAST_GAIN if source or axis == -1 else _LEAST_CONV_GAIN
            both_sides = quantized == 2 and input_points(nodes[0])[0][1].format.integer
            scales = (
                for_both(channels, layers, least) if both_sides else for_weights(channels, layers)
            )
            if scales and axis == -1:
                lazily = State(graph).settles and (large or not both_sides)
                _smooth_linears(before or x, layers, *scales, lazily=lazily)
            elif scales:
                _smooth_convs(x, layers, scales[1], source)
            changed |= bool(scales)
        return changed


def _nearly_all_fold(readers: _Readers, work: Mapping[Node, int]) -> bool:
    each = {key: sum(map(work.__getitem__, layers)) for key, layers in readers.items()}
    if any(n != 1 or State(owner_of(x)).parameters is None for x, _, n in each):
        return False
    left_out = sum(own for key, own in each.items() if not source_of(key[0], readers[key]))
    return left_out < _MOST_LEFT_OUT * sum(work.values())


def _may_gain(node: Node) -> bool:
    """FP8's error is relative, whatever the range. And a tied table would need a second copy."""
    both = constant_parameters(node) if role_of(node) in ("conv", "linear") else None
    if not both or both[0].ndim < 2 or not (edges := input_edges(node)):
        return False
    linear = role_of(node) == "linear"
    if not (linear or role_of(operand(node)) == "gate" or both[0].shape[1] == 1 < literal(node, 6)):
        return False
    tied = any(is_lookup(user) and annotation_of(user) for user in operand(node, 1).users)
    ranged = (x.per_token or x.in_dynamic_blocks or not x.dynamic for _, _, x in edges)
    if tied or not all(ranged):
        return False
    formats = {position: spec.format for position, _, spec in edges}
    alone = linear and formats.keys() == {1} and formats[1].packed
    return (alone or formats.keys() == {0, 1}) and all(
        x.integer or x.packed for x in formats.values()
    )


def _source(x: Node, layers: Layers) -> Node | None:
    """The conv that makes `x` for these layers alone, if its weights can be scaled at no loss."""
    if x.users.keys() != layers.keys():
        return None
    if x.target in (aten.relu.default, aten.leaky_relu.default) and len(operand(x).users) == 1:
        x = operand(x)
    if role_of(x) != "conv" or not constant_parameters(x):
        return None
    return x if all(spec.axis == 0 for i, _, spec in input_edges(x) if i == 1) else None


def _inserted(op: Op, x: Node, first: Node, name: str, tensor: Tensor) -> Node:
    constant = add_constant(first, f"{name_of(first)}.input_{name}", tensor)
    set_reason(x := add_call(first, op, x, constant), SMOOTHING)
    return x


def _smooth_linears(
    x: Node | Source, layers: Layers, centre: Tensor | None, scale: Tensor, *, lazily: bool
) -> None:
    first = next(iter(layers))
    factor = (1 / scale).to(dtype := value_of(operand(first)).dtype)
    if isinstance(x, Source):
        x.rescale(factor, lazily=lazily)
        note_factor(layers, "input", factor)
        x = operand(first)
    else:
        x = _inserted(aten.mul.Tensor, x, first, "factor", factor)
    if (shift := None if centre is None else (-centre * factor).to(dtype)) is not None:
        x = _inserted(aten.add.Tensor, x, first, "shift", shift)
    for layer, (weight, bias) in layers.items():
        weight = Quotient(weight, factor) if lazily else weight / factor
        if shift is not None:
            moved = weight.float() @ shift.float()
            bias = ((0 if bias is None else bias.float()) - moved).to(dtype)
        layer.update_arg(0, x)
        set_parameters(layer, f"{name_of(layer)}.smoothed", weight, bias)


def _smooth_convs(x: Node, layers: Layers, scale: Tensor, source: Node | None) -> None:
    first, (weight, _) = next(iter(layers.items()))
    factor = (1 / scale).to(weight.dtype).view(-1, *[1] * (weight.ndim - 1))
    if source and (both := constant_parameters(source)):
        bias = None if both[1] is None else both[1] * factor.flatten()
        set_parameters(source, f"{name_of(source)}.smoothed", both[0] * factor, bias)
        note_factor([source], "result", factor[..., 0])
        note_factor(layers, "input", factor[..., 0])
    else:
        x = _inserted(aten.mul.Tensor, x, first, "factor", factor[..., 0])
    for layer, (weight, bias) in layers.items():
        by_group = factor.view(-1, weight.shape[1], *factor.shape[2:])
        weight = weight / by_group.repeat_interleave(len(weight) // len(by_group), 0)
        layer.update_arg(0, x)
        set_parameters(layer, f"{name_of(layer)}.smoothed", weight, bias)
