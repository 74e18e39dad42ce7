"""The fused ops: a quantized layer, attention or a norm, with all the work up to the next Q.

Each is defined here in PyTorch, so a fused graph runs anywhere. An op's options are one string,
which lists those that are not the defaults.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from qfx.ir.edit import literal
from qfx.ir.numbers.formats import UINT4, format_of
from qfx.ir.ops.experts import routed
from qfx.ir.types import Runtime

SCALE, BIAS, FACTOR, SHIFT, WEIGHT_ZERO = range(5)
"""The rows of an op's `channels`, a float32 matrix with a column for each output channel."""

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": F.sigmoid,
    "tanh": F.tanh,
    "mish": F.mish,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
}
"""Those that have no parameter. "clamp" and "leaky_relu" are the others."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Epilogue:
    """What becomes of an op's sums, in this order.

    Attributes:
        residual_scale: The residual is multiplied by it, and added. `residual_last` moves that to
            after the activation.
        activation: Its name. "clamp" has `bounds`, and "leaky_relu" a `slope`.
        gated: Whether channels come in pairs, of which the activation takes the first, and is
            multiplied by the second. The rest goes by the first one's column of `channels`.
        rescaled: Whether each channel is then multiplied by its factor, and shifted.
        limits: The result is clamped to these.
        dtype: The result's. In 8 bits it is rounded and saturated.
    """

    residual_scale: float = 1.0
    residual_last: bool = False
    activation: str | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    slope: float = 0.0
    gated: bool = False
    rescaled: bool = False
    limits: tuple[float, float] = (-math.inf, math.inf)
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        fields = {f.name: (getattr(self, f.name), f.default) for f in dataclasses.fields(self)}
        given = {name: value for name, (value, default) in fields.items() if value != default}
        return json.dumps(given, default=lambda dtype: str(dtype).removeprefix("torch."))

    @classmethod
    @functools.lru_cache(4096)
    def parse(cls, text: str) -> Self:
        given: dict[str, Runtime] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()
        }
        return cls(dtype=getattr(torch, given.pop("dtype", "float32")), **given)

    def finish(self, sums: Tensor, channels: Tensor, residual: Tensor | None = None) -> Tensor:
        added = (
            0 if residual is None else residual.float().reshape(sums.shape) * self.residual_scale
        )
        y = sums * channels[SCALE] + channels[BIAS] + (0 if self.residual_last else added)
        if self.gated:
            y, channels = self._activate(y[..., ::2]) * y[..., 1::2], channels[:, ::2]
        else:
            y = self._activate(y) + (added if self.residual_last else 0)
        y = (y * channels[FACTOR] + channels[SHIFT] if self.rescaled else y).clamp(*self.limits)
        if self.dtype.itemsize == 1:
            number = format_of(self.dtype)
            y = number.round(y).clamp(number.min, number.max)
        return y.to(self.dtype).contiguous()

    def _activate(self, y: Tensor) -> Tensor:
        if self.activation == "clamp":
            return y.clamp(*self.bounds)
        if self.activation == "leaky_relu":
            return F.leaky_relu(y, self.slope)
        return ACTIVATIONS[self.activation](y) if self.activation else y


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer(Epilogue):
    """A conv, with channels last. With no `kernel`, it is a linear layer on an input of any rank.

    Attributes:
        zero_point: The input's, with which it is padded too.
        asymmetric: Whether the weight has zero points, in `channels`.
        block: If the weight has `blocks`, how many neighbours share a scale.
        computed: Whether the weight is no constant. One column of `channels` then serves all.
    """

    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    zero_point: int = 0
    asymmetric: bool = False
    block: int = 0
    computed: bool = False

    def sliding(
        self,
        kernel: Sequence[int],
        stride: Sequence[int] = (1,),
        padding: Sequence[int] = (0,),
        dilation: Sequence[int] = (1,),
    ) -> Self:
        """With this window. As in ATen, a list of one number stands for every axis."""
        a, b, c = (tuple(x) * (len(kernel) // len(x)) for x in (stride, padding, dilation))
        return dataclasses.replace(self, kernel=tuple(kernel), stride=a, padding=b, dilation=c)

    def positions(self, shape: Sequence[int]) -> list[int]:
        """The result's shape without its channels, for an input of this shape."""
        lead = len(shape) - 1 - len(self.kernel)
        axes = zip(
            shape[lead:-1], self.kernel, self.stride, self.padding, self.dilation, strict=True
        )
        return [*shape[:lead], *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)]

    def empty_result(self, x: Tensor, channels: int) -> Tensor:
        width = channels // 2 if self.gated else channels
        return x.new_empty([*self.positions(x.shape), width], dtype=self.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(Layer):
    """Linear layers with compressed weights, of which there are `count`, one under another."""

    count: int = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Epilogue):
    """Scaled dot-product attention, whose result is (batch, query, heads × head size)."""

    scale: float = 1.0
    causal: bool = False

    def empty_result(self, query: Tensor, value: Tensor) -> Tensor:
        batch, heads, length, _ = query.shape
        return query.new_empty([batch, length, heads * value.shape[3]], dtype=self.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Norm(Epilogue):
    """A layer norm over the last axis. Its weight and bias are the scale and bias of `channels`."""

    eps: float = 1e-5


def layer(
    x: Tensor,
    weight: Tensor,
    channels: Tensor,
    blocks: Tensor | None,
    residual: Tensor | None,
    options: str,
) -> Tensor:
    """`weight` is (groups, outputs, kernel × inputs). With `blocks`, a pair of a scale and a zero
    point for each block of that, it has two unsigned values in each byte. The residual has the
    result's values in order, in any shape.
    """
    own, groups = Layer.parse(options), len(weight)
    x, weight = x.float() - own.zero_point, _steps(weight, channels, blocks, own.block)
    if own.kernel:
        weight = weight.unflatten(1, (*own.kernel, -1)).movedim(-1, 1)
        conv = getattr(F, f"conv{len(own.kernel)}d")
        sums = conv(x.movedim(-1, 1), weight, None, own.stride, own.padding, own.dilation, groups)
        return own.finish(sums.movedim(1, -1), channels, residual)
    pair = x.unflatten(-1, (groups, -1)), weight.unflatten(0, (groups, -1))
    return own.finish(torch.einsum("...gk,gnk->...gn", *pair).flatten(-2), channels, residual)


def _steps(weight: Tensor, channels: Tensor, blocks: Tensor | None, block: int) -> Tensor:
    """A weight's matrix, in units of each channel's scale."""
    if blocks is not None:
        weight = format_of(UINT4).unpack(weight, (*weight.shape[:2], 2 * weight.shape[2]))
        scale, zero_point = blocks.float().repeat_interleave(block, -1)
        weight = (weight - zero_point) * scale
    return weight.flatten(0, 1).float() - channels[WEIGHT_ZERO, :, None]


def experts(
    x: Tensor,
    weight: Tensor,
    channels: Tensor,
    blocks: Tensor | None,
    chosen: Tensor,
    order: Tensor,
    options: str,
) -> Tensor:
    """`order` sorts the flattened choices, which only makes a kernel quicker."""
    own = Experts.parse(options)
    reals = _steps(weight, channels, blocks, own.block) * channels[SCALE, :, None]
    return routed(x.float(), reals.__getitem__, chosen, len(reals) // own.count).to(own.dtype)


def empty_experts(x: Tensor, weight: Tensor, *rest: Runtime) -> Tensor:
    own = Experts.parse(rest[-1])
    return x.new_empty([*rest[2].shape, weight.shape[1] // own.count], dtype=own.dtype)


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, channels: Tensor, options: str
) -> Tensor:
    own = Attention.parse(options)
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    operands = query.float(), key.float(), value.float(), mask
    heads = F.scaled_dot_product_attention(
        *operands, is_causal=own.causal, scale=own.scale, enable_gqa=True
    )
    return own.finish(heads.transpose(1, 2).flatten(2), channels)


def norm(x: Tensor, channels: Tensor, options: str) -> Tensor:
    own = Norm.parse(options)
    return own.finish(F.layer_norm(x.float(), x.shape[-1:], eps=own.eps), channels)


def empty_norm(x: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape, dtype=Norm.parse(str(rest[-1])).dtype)


def empty_layer(x: Tensor, weight: Tensor, *rest: object) -> Tensor:
    return Layer.parse(str(rest[-1])).empty_result(x, weight.shape[0] * weight.shape[1])


def empty_attention(query: Tensor, key: Tensor, value: Tensor, *rest: object) -> Tensor:
    return Attention.parse(str(rest[-1])).empty_result(query, value)


LAYER_SCHEMA = (
    "(Tensor input, Tensor weight, Tensor channels, Tensor? blocks, Tensor? residual, str options)"
    " -> Tensor"
)
EXPERTS_SCHEMA = LAYER_SCHEMA.replace("Tensor? residual", "Tensor chosen, Tensor order")
ATTENTION_SCHEMA = (
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor channels, str options) -> Tensor"
)

# Not in the namespace `qfx`, whose ops a file may hold: these change with the kernels.
_LIBRARY = torch.library.Library("qfx_fused", "DEF")
for _kernel, _schema, _empty in (
    (layer, LAYER_SCHEMA, empty_layer),
    (experts, EXPERTS_SCHEMA, empty_experts),
    (attention, ATTENTION_SCHEMA, empty_attention),
    (norm, "(Tensor input, Tensor channels, str options) -> Tensor", empty_norm),
):
    _LIBRARY.define(_kernel.__name__ + _schema)
    _LIBRARY.impl(_kernel.__name__, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qfx_fused::{_kernel.__name__}", _empty, lib=_LIBRARY)

LAYER, ATTENTION = torch.ops.qfx_fused.layer.default, torch.ops.qfx_fused.attention.default
NORM, EXPERTS = torch.ops.qfx_fused.norm.default, torch.ops.qfx_fused.experts.default
_OPTIONS: dict[object, type[Epilogue]] = {
    LAYER: Layer,
    ATTENTION: Attention,
    NORM: Norm,
    EXPERTS: Experts,
}


def is_fused(node: object) -> bool:
    return isinstance(node, Node) and node.target in _OPTIONS


def layer_of(node: Node) -> Layer:
    return Layer.parse(literal(node, -1))


def epilogue_of(node: Node) -> Epilogue:
    return _OPTIONS[node.target].parse(literal(node, -1))
