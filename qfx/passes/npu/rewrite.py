"""Rewriting a graph in the ops that Ryzen AI's NPU has."""

import dataclasses
import math
import operator
import sys
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from qfx.errors import warn
from qfx.ir.analysis import shapes
from qfx.ir.analysis.origin import Pattern, describe, name_of, select
from qfx.ir.edit import (
    add_call,
    add_constant,
    arguments,
    is_float,
    is_pure,
    literal,
    op_of,
    value_of,
)
from qfx.ir.numbers.annotations import annotation_of
from qfx.ir.roles import role_of
from qfx.passes.base import Pass
from qfx.passes.rewrite.fold_batch_norm import statistics_of
from qfx.targets import Target, get_target

aten = torch.ops.aten
ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
_COPIES = (aten.dropout, aten.feature_dropout, aten.clone, aten.contiguous, aten.detach, aten.alias)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default)
_GATES = {aten.silu.default: aten.sigmoid.default, aten.hardswish.default: aten.hardsigmoid.default}
_LARGEST_WINDOW = 512
# What the NPU multiplies by to divide by 6, and by the size of a few common square windows.
_SIXTH = 2731 / 2**14
_RECIPROCALS = {3: 7 / 64, 5: 10 / 256, 6: 7 / 256, 7: 21 / 1024, 14: 21 / 4096}


@dataclasses.dataclass(frozen=True)
class RewriteForNpu(Pass):
    """For a target with `whole_graph`, rewrites that keep the function:

    batch_norm(x)            →  a depthwise conv
    silu(x), hardswish(x)    →  x * sigmoid(x), x * hardsigmoid(x)
    split(x)[i], select(x)   →  slice(x)
    x * 2                    →  x * constant, which can be quantized
    a very large global pool →  two pools

    With `fixed_point` too, the graph computes what the NPU does:

    sigmoid(x)               →  hardsigmoid(x), with a warning
    leaky_relu(x, slope)     →  the slope in 256ths
    hardsigmoid, a mean      →  the same, times the error of the NPU's division

    Other targets' graphs, and excluded ops, stay as they are.
    """

    target: Target | str = "ryzenai"
    _: dataclasses.KW_ONLY
    exclude: Iterable[Pattern] = ()

    needs = ("canonical",)
    precedes = ("annotated", "observed", "quantized")

    def run(self, graph: GraphModule) -> bool:
        target = get_target(self.target)
        if not target.rules.every_op:
            return False
        excluded = select(graph, self.exclude)

        def ops() -> list[Node]:
            calls = (node for node in graph.graph.nodes if node.op == "call_function")
            return [node for node in calls if node not in excluded and node.users]

        for node in filter(is_float, ops()):
            if not annotation_of(node) and (new := _replacement(node)) is not None:
                new.meta.setdefault("val", value_of(node))
                node.replace_all_uses_with(new)
        if target.fixed_point:
            shapes.complete(graph)
            sigmoids = [node for node in ops() if node.target is aten.sigmoid.default]
            for node in ops():
                _approximate(node)
            if sigmoids:
                warn(
                    f"The NPU computes each sigmoid as a hard sigmoid ({len(sigmoids)}, the first "
                    f"in {name_of(sigmoids[0])!r}). If that costs too much, `exclude` them."
                )
        return True


def _replacement(node: Node) -> Node | None:
    if not node.args:
        return None
    x = literal(node, 0)
    if op_of(node) in _COPIES and is_pure(node):
        return x
    if node.target in _GATES:
        return add_call(node, aten.mul.Tensor, x, add_call(node, _GATES[node.target], x))
    if node.target in ARITHMETIC and is_float(x) and isinstance(node.args[1], int | float):
        example = value_of(node)
        number = torch.tensor(node.args[1], dtype=example.dtype, device=example.device)
        node.update_arg(1, add_constant(node, f"{node.name}_operand", number))
    if node.target is operator.getitem and x.target in _SPLITS:
        return _slice(node, x)
    if node.target is aten.select.int and isinstance(index := node.args[2], int):
        end = index + 1 or sys.maxsize
        part = add_call(node, aten.slice.Tensor, x, node.args[1], index, end, 1)
        return add_call(node, aten.squeeze.dim, part, node.args[1])
    if node.target is aten.batch_norm.default:
        return _depthwise(node)
    if role_of(node) == "avg_pool" and _is_global(node):
        return _global_pool(node, x)
    return None


def _slice(part: Node, split: Node) -> Node | None:
    index, axis = literal(part, 1), arguments(split)["dim"]
    sizes = [piece.shape[axis] for piece in value_of(split)]
    if not all(isinstance(size, int) for size in sizes):
        return None
    start = sum(sizes[:index])
    return add_call(part, aten.slice.Tensor, split.args[0], axis, start, start + sizes[index], 1)


def _depthwise(norm: Node) -> Node | None:
    statistics, rank = statistics_of(norm), value_of(norm).ndim - 2
    if statistics is None or not 1 <= rank <= 3:
        return None
    mean, variance, eps, gain, shift = statistics
    weight = (variance + eps).rsqrt() * gain
    constants = (
        add_constant(norm, f"{name_of(norm)}.folded_weight", weight.reshape(-1, *[1] * (rank + 1))),
        add_constant(norm, f"{name_of(norm)}.folded_bias", shift - mean * weight),
    )
    conv, ones = getattr(aten, f"conv{rank}d").default, [1] * rank
    return add_call(norm, conv, norm.args[0], *constants, ones, [0] * rank, ones, len(weight))


def _is_global(pool: Node) -> bool:
    if value_of(pool.args[0]).ndim != 4 or pool.kwargs.get("dtype"):
        return False
    if pool.target is aten.mean.dim:
        return sorted(axis % 4 for axis in arguments(pool)["dim"] or ()) == [2, 3]
    return pool.target is aten.adaptive_avg_pool2d.default and value_of(pool).shape[2:] == (1, 1)


def _global_pool(pool: Node, x: Node) -> Node:
    sizes = value_of(x).shape[2:]
    if all(isinstance(n, int) for n in sizes) and math.prod(sizes) > _LARGEST_WINDOW:
        kernel = [max(k for k in range(1, math.isqrt(n) + 1) if n % k == 0) for n in sizes]
        if math.prod(sizes) // _LARGEST_WINDOW < math.prod(kernel) <= _LARGEST_WINDOW:
            x = add_call(pool, aten.avg_pool2d.default, x, kernel, kernel, [0, 0])
    result = add_call(pool, aten.adaptive_avg_pool2d.default, x, [1, 1])
    keeps_axes = value_of(pool).ndim == 4
    return result if keeps_axes else add_call(pool, aten.flatten.using_ints, result, 1)


def _approximate(node: Node) -> None:
    if node.target is aten.sigmoid.default:
        node.target = aten.hardsigmoid.default
    if node.target is aten.leaky_relu.default:
        node.update_arg(1, round(arguments(node)["negative_slope"] * 256) / 256)
    factor = 6 * _SIXTH if node.target is aten.hardsigmoid.default else 1
    if role_of(node) == "avg_pool":
        factor = _pool_factor(node)
    if factor != 1:
        scaled = add_call(node, aten.mul.Tensor, node, factor)
        scaled.meta["val"] = value_of(node)
        node.append(scaled)
        node.replace_all_uses_with(scaled, lambda user: user is not scaled)


def _pool_factor(pool: Node) -> float:
    """The NPU divides by multiplying with a small integer and shifting."""
    given, before = arguments(pool), value_of(pool.args[0]).shape
    is_mean = pool.target is aten.mean.dim
    if is_mean:
        window = [before[axis] for axis in given["dim"] or range(len(before))]
    elif pool.target is aten.avg_pool2d.default:
        window = (list(given["kernel_size"]) * 2)[:2]
    elif pool.target is aten.adaptive_avg_pool2d.default:
        window = [n // k for n, k in zip(before[-2:], value_of(pool).shape[-2:], strict=True)]
    else:
        return 1
    if not all(isinstance(size, int) for size in window):
        warn(f"The window of {describe(pool)} varies in size, which the NPU does not take.")
        return 1
    count = math.prod(window)
    if not is_mean and (window[0] != window[1] or not 0 < window[0] <= 255):
        return 1
    if not is_mean and window[0] in _RECIPROCALS:
        return count * _RECIPROCALS[window[0]]
    shifts = range(7 + math.ceil(math.log2(count)))
    return min((count * round(2**n / count) / 2**n for n in shifts), key=lambda f: abs(f - 1))
