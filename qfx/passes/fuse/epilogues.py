"""Taking what follows a fused op into it, one op at a time."""

import dataclasses
import math

import torch
from torch import Tensor
from torch.fx import Node

from qfx.ir.analysis.shapes import inferred
from qfx.ir.edit import arguments, constant_of, is_float, op_of, operand, value_of
from qfx.ir.numbers import fused, qdq
from qfx.ir.numbers.formats import format_of
from qfx.ir.numbers.fused import BIAS, FACTOR, SCALE, SHIFT
from qfx.ir.numbers.grid import Grid
from qfx.ir.types import Runtime
from qfx.passes.fuse.edits import (
    constant,
    moves_values,
    only_user,
    order_of,
    permuted,
    plain_grid,
    same_shape,
)

aten = torch.ops.aten
_RESHAPES = (aten.reshape, aten.flatten, aten.unflatten, aten.unsqueeze, aten.squeeze)
_UNLIMITED = (-math.inf, math.inf)


def plain_channels(scale: Tensor, count: int) -> Tensor:
    """`channels` for sums that are only scaled."""
    channels = torch.zeros(5, count, device=scale.device)
    channels[SCALE], channels[FACTOR] = scale, 1
    return channels


def ends_in_q(node: Node, user: Node | None) -> bool:
    """Whether this user of a result leads to a Q, through nothing but views and constants."""
    while user and not qdq.is_quantize(user):
        constants = all(constant_of(x) is not None for x in user.all_input_nodes if x is not node)
        if not (moves_values(user) or (op_of(user) in (aten.mul, aten.add) and constants)):
            return False
        node, user = user, only_user(user)
    return plain_grid(user) is not None


def absorb(node: Node) -> None:
    """Extend a fused op's epilogue for as long as its result has one user that fits."""
    fusion = _Fusion(node)
    while (user := only_user(fusion.path[-1])) and user.op == "call_function":
        if moves_values(user):
            fusion.follow(user)
        elif fusion.options.dtype.itemsize > 1 and fusion.take(user):
            user.replace_all_uses_with(fusion.path[-1])
            node.graph.erase_node(user)
        else:
            break
    fusion.write()


class _Fusion:
    """A fused op while it grows.

    Attributes:
        path: The op, and the reshapes and permutes of its result that have been passed.
        order: For each axis of the last of those, its place in memory. None once it is a copy or a
            slice, after which only ops that treat all values alike can join.
    """

    def __init__(self, node: Node) -> None:
        self.path, self.order = [node], list[int](range(value_of(node).ndim)) or None
        self.options, given = fused.epilogue_of(node), arguments(node)
        self.residual: Node | None = given.get("residual")
        channels = constant_of(given["channels"])
        assert channels is not None
        self.channels, self.changed = channels.clone(), False

    def follow(self, view: Node) -> None:
        if self.order and (axes := order_of(view)):
            self.order = [self.order[axis] for axis in axes]
        elif self.order and self.order == sorted(self.order) and op_of(view) in _RESHAPES:
            self.order = list(range(value_of(view).ndim))
        else:
            self.order = None
        self.path.append(view)

    def take(self, user: Node) -> bool:
        if grid := plain_grid(user):
            taken = self._quantize(grid)
        elif (
            not is_float(user)
            or not same_shape(user, self.path[-1])
            or value_of(user).dtype != self.options.dtype
        ):
            taken = False
        elif user.target in (aten.add.Tensor, aten.mul.Tensor, aten.sub.Tensor, aten.div.Tensor):
            taken = self._arithmetic(user)
        else:
            taken = self._activation(user)
        self.changed |= taken
        return taken

    def write(self) -> None:
        if not self.changed:
            return
        node = self.path[0]
        at = list(arguments(node)).index("channels")
        node.update_arg(at, constant(node, "channels", self.channels))
        node.update_arg(len(node.args) - 1, str(self.options))
        if self.residual:
            node.update_arg(4, self.residual)
        if value_of(node).dtype != self.options.dtype:
            for x in self.path:
                inferred(x, node)

    def _set(self, **changes: Runtime) -> None:
        self.options = dataclasses.replace(self.options, **changes)

    def _activation(self, user: Node) -> bool:
        found = _activation_of(user)
        if not found or self.options.activation or self.options.rescaled:
            return False
        self._set(**found)
        return True

    def _arithmetic(self, user: Node) -> bool:
        own, (a, b) = self.path[-1], user.args
        commutes = op_of(user) in (aten.add, aten.mul)
        if a is b or user.kwargs.get("alpha", 1) != 1 or not (commutes or a is own):
            return False
        other = b if a is own else a
        if (vector := self._by_channel(other)) is None:
            return op_of(user) is aten.add and isinstance(other, Node) and self._add(other, user)
        if op_of(user) in (aten.add, aten.sub):
            return self._affine(1.0, vector if commutes else -vector)
        return self._affine(vector if commutes else 1 / vector, 0.0)

    def _by_channel(self, other: object) -> Tensor | None:
        """An operand as a number or a vector over `channels`, if it is constant but for those."""
        if isinstance(other, int | float):
            return self.channels.new_tensor(other)
        if (tensor := constant_of(other)) is None or tensor.numel() == 1:
            return None if tensor is None else tensor.to(self.channels).reshape(())
        halves = 2 if self.options.gated else 1
        if not self.order or tensor.numel() * halves != self.channels.shape[1]:
            return None
        from_end = len(self.order) - self.order.index(len(self.order) - 1)
        if tensor.ndim < from_end or tensor.shape[-from_end] != tensor.numel():
            return None
        return tensor.flatten().float().repeat_interleave(halves)

    def _affine(self, factor: Tensor | float, shift: Tensor | float) -> bool:
        if not torch.as_tensor(factor + shift).isfinite().all():
            return False
        late = self.options.activation or self.options.rescaled or self.residual
        first, second = (FACTOR, SHIFT) if late else (SCALE, BIAS)
        self.channels[first] *= factor
        self.channels[second] = self.channels[second] * factor + shift
        self._set(rescaled=bool(late))
        return True

    def _add(self, other: Node, user: Node) -> bool:
        options, node = self.options, self.path[0]
        if node.target is not fused.LAYER or self.residual or options.rescaled or options.gated:
            return False
        if not (self.order and is_float(other) and same_shape(other, user)):
            return False
        scale, grid = 1.0, plain_grid(other)
        if grid and qdq.is_dequantize(other):
            other, scale = operand(other), float(grid.scale)
        if grid and (shift := -scale * int(grid.zero_point)):
            self.channels[SHIFT if options.activation else BIAS] += shift
            self._set(rescaled=bool(options.activation))
        back = sorted(range(len(self.order)), key=self.order.__getitem__)
        self.residual = permuted(user, other, back)
        for x in self.path:  # The residual may be computed after the layer's input is.
            user.prepend(x)
        self._set(residual_scale=scale, residual_last=bool(options.activation))
        return True

    def _quantize(self, grid: Grid) -> bool:
        if grid.dtype == torch.uint8:
            return False
        options, factor, shift = self.options, 1 / float(grid.scale), int(grid.zero_point)
        low, high = float(grid.qmin), float(grid.qmax)
        if options.activation in (None, "clamp") and not (
            options.rescaled or options.residual_last or options.gated
        ):  # Nothing but a clamp is left after the bias, and the Q has one anyway.
            ends = (end * factor + shift for end in options.bounds)
            low, high = (min(max(end, grid.qmin), grid.qmax) for end in ends)
            self.channels[SCALE] *= factor
            self.channels[BIAS] = self.channels[BIAS] * factor + shift
            scale = options.residual_scale * factor if self.residual else 1.0
            self._set(activation=None, bounds=_UNLIMITED, residual_scale=scale)
        else:
            self._set(rescaled=True)
            self._affine(factor, shift)
        number = format_of(grid.dtype)  # The cast saturates at its ends.
        limits = (low if low > number.min else -math.inf, high if high < number.max else math.inf)
        self._set(limits=limits, dtype=grid.dtype)
        return True


def _activation_of(node: Node) -> dict[str, object] | None:
    """The options that stand for it."""
    if len(node.all_input_nodes) > 1 or op_of(node) is None:
        return None
    name, given = str(op_of(node)).removeprefix("aten."), list(arguments(node).values())[1:]
    if name in ("relu", "hardtanh", "clamp"):
        ends = zip([0, None] if name == "relu" else given, _UNLIMITED, strict=True)
        low, high = (far if end is None else float(end) for end, far in ends)
        return {"activation": "clamp", "bounds": (low, high)} if low <= high else None
    if name == "leaky_relu":
        return {"activation": name, "slope": float(given[0])}
    name = "gelu_tanh" if (name, given) == ("gelu", ["tanh"]) else name
    return {"activation": name} if name in fused.ACTIVATIONS else None
