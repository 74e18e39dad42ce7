"""Telling an engine's fault from its rounding.

An engine rounds a few near-ties the other way, and in a deep graph that grows until every value is
rounded anew. Its results can then be as far from the Q/DQ graph's as a fault would put them. But
they are no further from the results *without* rounding than the graph's own are, so that is the
distance that is judged.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from qfx.ir import qdq
from qfx.ir.edit import arguments, constant_of
from qfx.ir.roles import role_of

_FLOAT_ERROR = 2.0**-15  # Relative, of a long sum in another order.
_APPROXIMATION = 2.0**-21  # Absolute, of an engine's exp, tanh or erf.
_MARGIN = 1.1
_TRIALS = 32  # A result of one number needs this many. Most need none.


def unexplained_sqnr(
    part: GraphModule, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> float | None:
    """An output's SQNR against the graph's, if it is further off than rounding can explain."""
    with torch.no_grad():
        expected = part(*inputs)
        gaps = list(map(_error, expected, outputs))
        sizes = [_error(x, torch.zeros_like(x)) for x in expected]
        off = [i for i, gap in enumerate(gaps) if gap > _FLOAT_ERROR * sizes[i]]
        if not off:
            return None
        unrounded = _Unrounded(part)
        exact = unrounded.run(*inputs)
        if unrounded.met_nan:  # A Q has no one result for NaN.
            return None
        errors = {i: _error(exact[i], outputs[i]) for i in off}
        seen: dict[int, list[float]] = {i: [] for i in off}
        for trial in range(_TRIALS + 1):
            results = _Dithered(part, trial).run(*inputs) if trial else expected
            for i in off:
                seen[i].append(_error(exact[i], results[i]))
            off = [i for i in off if errors[i] > _explained(seen[i])]
            if not off:
                return None
    return 20 * float(torch.tensor(sizes[off[0]] / gaps[off[0]]).log10())


def _explained(errors: Sequence[float]) -> float:
    """The errors of a large result hardly vary, and those of a small one need a wide berth."""
    return _MARGIN * max(errors) + 2 * (max(errors) - min(errors))


def _error(expected: Tensor, actual: Tensor) -> float:
    """The root mean square difference. A value that a mask or an overflow made has none."""
    expected, actual = expected.double(), actual.double()
    gaps = (expected - actual).nan_to_num(torch.inf).where(expected.abs() < 1e30, 0)
    return float(gaps.norm()) / max(gaps.numel(), 1) ** 0.5


def _rounds_activation(node: Node) -> bool:
    return qdq.is_quantize(node) and constant_of(node.args[0]) is None


def _parameters(node: Node, x: Tensor, *given: Any) -> list[Tensor]:
    """A Q's scale and zero point, in shapes that broadcast over its input."""
    axis = arguments(node).get("axis")
    shape = () if axis is None else (-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return [torch.as_tensor(p, device=x.device).float().reshape(shape) for p in given[:2]]


class _Unrounded(Interpreter):
    """Clamps each activation to its Q's range, but does not round it."""

    met_nan = False

    def run_node(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if _rounds_activation(node):
            self.met_nan |= bool(args[0].isnan().any())
            if all(map(qdq.is_dequantize, node.users)):
                scale, zero_point = _parameters(node, *args)
                return args[0].clamp(*((end - zero_point) * scale for end in args[-3:-1]))
        if qdq.is_dequantize(node) and args[0].is_floating_point():
            return args[0].to(kwargs.get("out_dtype") or torch.float32)
        return super().run_node(node)


class _Dithered(Interpreter):
    """Moves values as an engine's arithmetic might, and further.

    Odd trials move each value before a Q on its own. Even ones move them all one way, as a rounded
    bias or another rule for ties does, and also give each float op its error.
    """

    def __init__(self, graph: GraphModule, trial: int) -> None:
        super().__init__(graph)
        self.together, self.generator = trial % 2 == 0, torch.Generator().manual_seed(trial)

    def run_node(self, node: Node) -> Any:
        if _rounds_activation(node):
            (x, *rest), kwargs = self.fetch_args_kwargs_from_env(node)
            steps = self._noise(x.new_empty(())) / 64 if self.together else self._noise(x) / 8
            moved = x.float() + steps * _parameters(node, x, *rest)[0]
            return self.call_function(node.target, (moved, *rest), kwargs)
        value = super().run_node(node)
        computed = node.op == "call_function" and not qdq.is_dequantize(node)
        if self.together and computed and isinstance(value, Tensor) and value.is_floating_point():
            relative = max(torch.finfo(value.dtype).eps, _FLOAT_ERROR)
            absolute = _APPROXIMATION * (role_of(node) in (None, "activation", "gate"))
            moved = value + self._noise(value) * (value.abs() * relative + absolute)
            return moved.to(value.dtype).where(value.abs() < 1e30, value)
        return value

    def _noise(self, like: Tensor) -> Tensor:
        """Uniform from -1 to 1."""
        noise = torch.rand(like.shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return (2 * noise - 1).to(like.device)
