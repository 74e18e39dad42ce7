"""Telling an engine's fault from its rounding error.

An engine rounds a few near-ties the other way, and in a deep graph that spreads until most values
differ. Its results can then be as far from the Q/DQ graph's as a fault would put them. So both are
compared with the graph run *without* rounding, and the engine's error must not exceed that of the
Q/DQ graph run with random noise.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from qfx.engines.reference import run
from qfx.ir.edit import arguments, constant_of, is_float, results_of, value_of
from qfx.ir.numbers import float4, fused, qdq
from qfx.ir.numbers.grid import Grid
from qfx.ir.roles import is_product, role_of
from qfx.ir.types import Function, Runtime

_FLOAT_ERROR = 2.0**-15  # Relative, of a long sum in another order.
_TF32 = 2.0**-10  # What PyTorch's own convs round their operands to on a GPU.
_APPROXIMATION = 2.0**-21  # Absolute, of an engine's exp, tanh or erf.
_AT_ONCE = 2**24
_MARGIN = 1.1
_ENOUGH = 256  # The error of so many values varies by 4%.
_TRIALS = 32  # A result of one number needs this many. Most need none.


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The error that a program may have beyond float32's.

    Attributes:
        dtype: Each float op may round to this type.
        harmless: An output with this SQNR against the graph's passes, whatever the cause.
        by_chance: Whether the error may be as large as chance makes it. If not, the output must
            have enough values to show that it is within 10% of the graph's own.
    """

    dtype: torch.dtype = torch.float32
    harmless: float = -20 * math.log10(_FLOAT_ERROR)
    by_chance: bool = True


def unexplained_sqnr(
    part: GraphModule,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    rounding: Rounding = Rounding(),
) -> float | None:
    """An output's SQNR against the graph's, if it is further off than rounding can explain.

    It is NaN if these inputs show nothing, because the graph makes NaN of them.
    """
    with torch.no_grad():
        expected = [torch.as_tensor(x) for x in run(part, inputs)]
        outputs = [torch.as_tensor(x) for x in outputs]
        if any(a.shape != b.shape for a, b in zip(expected, outputs, strict=True)):
            return None if any(map(_has_own_sizes, results_of(part))) else -math.inf
        gaps = list(map(_error, expected, outputs))
        allowed = [_spread(x) / 10 ** (rounding.harmless / 20) for x in expected]
        off = [i for i, gap in enumerate(gaps) if gap > allowed[i]]
        if not off:
            return math.nan if any(x.numel() and x.isnan().all() for x in expected) else None
        # With no activation to round, each run would repeat one, and a large model's is long.
        rounds, unrounded = any(map(_rounds, part.graph.nodes)), _Unrounded()
        exact = run(part, inputs, unrounded) if rounds else expected
        if unrounded.met_nan:  # A Q has no one result for NaN.
            return math.nan
        errors = {i: _error(exact[i], outputs[i]) for i in off}
        seen: dict[int, list[float]] = {i: [] for i in off}
        for trial in range(0, _TRIALS * rounding.by_chance + 1, 1 if rounds else 2):
            results = run(part, inputs, _Dithered(trial, rounding)) if trial else expected
            for i in off:
                seen[i].append(_error(exact[i], results[i]))
            few = [] if rounding.by_chance else [i for i in off if exact[i].numel() < _ENOUGH]
            off = [i for i in off if errors[i] > _explained(seen[i]) or i in few]
            if not off:
                return None
    size = _error(worst := expected[off[0]], torch.zeros_like(worst))
    return 20 * float(torch.tensor(size / gaps[off[0]]).log10())


def _spread(x: Tensor) -> float:
    """The root mean square without the offset that all values share, which would hide an error."""
    if not x.is_floating_point():
        return 0.0
    return _error(x, x.where(x.abs() < 1e30, 0).mean(dtype=torch.float32).expand_as(x))


def _has_own_sizes(node: Node) -> bool:
    """Whether they depend on the values, so that one that rounds the other way can change them."""
    return bool(free_unbacked_symbols(value_of(node)))


def is_constant(x: Tensor) -> bool:
    """Constant inputs, as in a warm-up, hide most faults."""
    return x.numel() > 1 and bool((x == x[(0,) * x.ndim]).all())


def _explained(errors: Sequence[float]) -> float:
    """The errors of a large result hardly vary, and those of a small one need a wide margin."""
    return _MARGIN * max(errors) + 2 * (max(errors) - min(errors))


def _error(expected: Tensor, actual: Tensor) -> float:
    """The root mean square difference. A value that a mask or an overflow made has none."""
    if expected.shape != actual.shape:
        return math.inf
    if expected.is_complex():
        expected, actual = torch.view_as_real(expected), torch.view_as_real(actual)
    total = 0.0
    for a, b in zip(*(x.flatten().split(_AT_ONCE) for x in (expected, actual)), strict=True):
        a, b = a.double(), b.double()
        total += float((a - b).nan_to_num(torch.inf).where(a.abs() < 1e30, 0).square().sum())
    return (total / max(expected.numel(), 1)) ** 0.5


def _quantizes_activation(node: Node) -> bool:
    return qdq.is_quantize(node) and constant_of(node.args[0]) is None


def _rounds(node: Node) -> bool:
    if node.target is float4.ROUND:
        return True
    return value_of(node).itemsize == 1 if fused.is_fused(node) else _quantizes_activation(node)


class _Unrounded:
    """Clamps each activation to its Q's range, but does not round it."""

    met_nan = False

    def __call__(self, node: Node, args: Sequence[Runtime], compute: Function) -> object:
        if node.target is float4.ROUND:
            return args[0]
        if _quantizes_activation(node):
            x, *parameters = args
            self.met_nan |= bool(x.isnan().any())
            if all(map(qdq.is_dequantize, node.users)):
                limits = Grid.from_arguments(x.ndim, *parameters).limits(x.shape)
                return x.clamp(*(end.to(x.device) for end in limits))
        if qdq.is_dequantize(node) and args[0].is_floating_point() and args[0].itemsize > 1:
            return args[0].to(node.kwargs.get("out_dtype") or torch.float32)
        return compute(*args)


class _Dithered:
    """Adds noise, somewhat more than an engine's arithmetic would.

    Odd trials move each value before a Q on its own. Even ones move them all one way, as a rounded
    bias or another rule for ties does, and also give each float op its error.
    """

    def __init__(self, trial: int, rounding: Rounding) -> None:
        self.together, self.rounding = trial % 2 == 0, rounding
        self.generator = functools.cache(lambda device: torch.Generator(device).manual_seed(trial))

    def __call__(self, node: Node, args: Sequence[Runtime], compute: Function) -> object:
        if _quantizes_activation(node):
            x, *parameters = args
            grid = Grid.from_arguments(x.ndim, *parameters)
            # A step in FP8 is an eighth of the value or so.
            step = grid.over(x.shape)[0].to(x.device) if grid.format.integer else x.abs() / 8
            steps = self._noise(x.new_empty(())) / 64 if self.together else self._noise(x) / 8
            return compute(x.float() + steps * step, *parameters)
        if node.target is float4.ROUND:
            return compute(args[0] * (1 + self._noise(args[0]) / 64).to(args[0].dtype), args[1])
        if fused.is_fused(node) and _rounds(node):  # Its Q cannot be reached, but its scales can.
            at = list(arguments(node)).index("channels")
            moved = args[at] * (1 + self._noise(args[at]) / 256)
            moved[fused.WEIGHT_ZERO] = args[at][fused.WEIGHT_ZERO]
            return compute(*args[:at], moved, *args[at + 1 :])
        if self.together and is_product(node) and is_float(node) and (x := args[0]).is_cuda:
            args = [(x * (1 + self._noise(x) * _TF32)).to(x.dtype), *args[1:]]
        value = compute(*args)
        computed = node.op == "call_function" and not qdq.is_qdq(node)
        if self.together and computed and is_float(node):
            types = value.dtype, self.rounding.dtype
            relative = max(_FLOAT_ERROR, *(torch.finfo(dtype).eps for dtype in types))
            absolute = _APPROXIMATION * (role_of(node) in (None, "activation", "gate"))
            moved = value + self._noise(value) * (value.abs() * relative + absolute)
            return moved.to(value.dtype).where(value.abs() < 1e30, value)
        return value

    def _noise(self, like: Tensor) -> Tensor:
        """Uniform from -1 to 1."""
        noise = torch.empty(like.shape, dtype=torch.float32, device=like.device)
        return noise.uniform_(generator=self.generator(like.device)).mul_(2).sub_(1)
