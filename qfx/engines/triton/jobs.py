"""From a fused op's operands to a kernel's arguments. Only their shapes and types are read."""

import abc
import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from qfx.engines.triton.forms import Form, Tile
from qfx.engines.triton.gpu import Gpu
from qfx.engines.triton.kernels.attention import attention
from qfx.engines.triton.kernels.depthwise import depthwise
from qfx.engines.triton.kernels.experts import experts
from qfx.engines.triton.kernels.norm import norm
from qfx.engines.triton.kernels.product import product
from qfx.ir.numbers.fused import Attention, Epilogue, Experts, Layer, Norm
from qfx.ir.types import Handle, Runtime

Tensors = Sequence[Runtime]
"""An op's operands, with None for any that it lacks. For `arguments`, its results follow."""


class Job(abc.ABC):
    """One op on operands of one shape.

    Attributes:
        shape: The result's.
    """

    kernel: Handle
    form: Form
    shape: list[int]

    @abc.abstractmethod
    def __init__(self, gpu: Gpu, tensors: Tensors, text: str) -> None:
        """`text` is the op's options."""

    @staticmethod
    def addressable(operands: Tensors) -> Tensors:
        """The operands, or copies of those that do not lie in memory as the kernel assumes."""
        return [
            x if x is None or (x.is_contiguous() and _aligned(x)) else _copy(x) for x in operands
        ]

    def results(self, device: torch.device) -> list[Tensor]:
        return [torch.empty(self.shape, dtype=self.form.result, device=device)]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @abc.abstractmethod
    def tiles(self, tile: Tile) -> int: ...

    def programs(self, tile: Tile) -> int:
        return min(self.tiles(tile), tile.persistent * self.form.gpu.processors or 2**31)

    def largest_index(self, tile: Tile) -> int:
        """Of those that the kernel holds in 32 bits. Offsets into tensors have 64."""
        return max(self.rows + tile.rows, self.tiles(tile))

    @abc.abstractmethod
    def arguments(self, tensors: Tensors, tile: Tile) -> tuple[Runtime, ...]: ...


def _aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _form(gpu: Gpu, tensors: Tensors, options: Epilogue, **facts: object) -> Form:
    types = tuple(None if x is None else x.dtype for x in tensors)
    return Form.of(options, gpu=gpu, types=types, **facts)


def _numbers(options: Epilogue) -> tuple[float, ...]:
    return tuple(map(float, (options.residual_scale, *options.limits)))


class Product(Job):
    kernel = product

    def __init__(self, gpu: Gpu, tensors: Tensors, text: str) -> None:
        own, (x, weight, channels, *_) = Layer.parse(text), tensors
        groups, outputs = weight.shape[:2]
        positions, inputs = own.positions(x.shape), x.shape[-1] // groups
        self.groups, self.outputs = groups, outputs
        self.shape = [*positions, groups * outputs // (2 if own.gated else 1)]
        if {*own.kernel, *own.stride} == {1} and not any(own.padding):
            own = dataclasses.replace(own, kernel=(), stride=(), padding=(), dilation=())
        varies, space = own.computed and not own.kernel, slice(-1 - len(own.kernel), -1)
        fixed = {"groups": groups, "outputs": outputs, "inputs": inputs}
        fixed = dict.fromkeys(fixed, 0) if varies else fixed
        shifted = own.zero_point != 0
        self.form = _form(gpu, tensors, own, **fixed, columns=channels.shape[1], shifted=shifted)
        sizes = (groups, outputs, inputs // 16), (*x.shape[space], 1), (*self.shape[space], 1)
        self._rest = self.rows, *sizes, own.zero_point, _numbers(own)

    def tiles(self, tile: Tile) -> int:
        return cdiv(self.rows, tile.rows) * cdiv(self.outputs, tile.columns) * self.groups

    def arguments(self, tensors: Tensors, tile: Tile) -> tuple[Runtime, ...]:
        if not tile.described:
            return tuple(tensors), None, None, *self._rest
        x, weight, *_ = tensors
        return (
            tuple(tensors),
            _matrix(x, self.rows, [tile.rows, tile.depth]),
            _matrix(weight, self.outputs, [tile.columns, tile.depth]),
            *self._rest,
        )


def _matrix(x: Tensor, rows: int, block: list[int]) -> TensorDescriptor:
    return TensorDescriptor(x, [rows, x.shape[-1]], [x.shape[-1], 1], block)


class Route(Job):
    kernel = experts

    def __init__(self, gpu: Gpu, tensors: Tensors, text: str) -> None:
        own, (x, weight, _, _, chosen, _) = Experts.parse(text), tensors
        self.shape, self._numbers = [*chosen.shape, weight.shape[1] // own.count], _numbers(own)
        sizes = {"outputs": self.shape[-1], "inputs": x.shape[-1], "columns": weight.shape[1]}
        sharing = chosen.shape[1] // x.shape[1]
        self.form = _form(gpu, tensors, own, **sizes, groups=own.count, sharing=sharing)

    def tiles(self, tile: Tile) -> int:
        return cdiv(self.rows, tile.rows) * cdiv(self.form.outputs, tile.columns)

    def arguments(self, tensors: Tensors, tile: Tile) -> tuple[Runtime, ...]:
        return tuple(tensors), self.rows, self._numbers


class Depthwise(Job):
    kernel = depthwise

    def __init__(self, gpu: Gpu, tensors: Tensors, text: str) -> None:
        self._own, x = Layer.parse(text), tensors[0]
        self.shape, self._sizes = [*self._own.positions(x.shape), x.shape[-1]], (*x.shape[1:-1],)
        sizes = {"groups": x.shape[-1], "columns": x.shape[-1], "outputs": 1, "inputs": 1}
        self.form = _form(gpu, tensors, self._own, **sizes, shifted=self._own.zero_point != 0)

    def _counts(self, tile: Tile) -> tuple[int, ...]:
        return *self.shape[:-2], cdiv(self.shape[-2], tile.rows)

    def tiles(self, tile: Tile) -> int:
        return cdiv(math.prod(self._counts(tile)) * self.shape[-1], tile.columns)

    def largest_index(self, tile: Tile) -> int:
        return self.tiles(tile) * tile.columns

    def arguments(self, tensors: Tensors, tile: Tile) -> tuple[Runtime, ...]:
        counts, own = self._counts(tile), self._own
        sizes = math.prod(counts), self._sizes, counts[1:], self.shape[-2]
        return tuple(tensors), *sizes, own.zero_point, _numbers(own)


class Attend(Job):
    kernel = attention

    @staticmethod
    def addressable(operands: Tensors) -> Tensors:
        *heads, mask, channels = operands
        for i, x in enumerate(heads):
            a, b, c, d = x.stride()
            if d != 1 or (a | b | c) % 8 or not _aligned(x):
                heads[i] = _copy(x)
        return *heads, mask if mask is None or _aligned(mask) else _copy(mask), channels

    def __init__(self, gpu: Gpu, tensors: Tensors, text: str) -> None:
        own, (query, key, value, _, channels) = Attention.parse(text), tensors
        batch, heads, queries, inputs = query.shape
        self.shape, self.keys = [batch, queries, channels.shape[1]], key.shape[2]
        self.form = _form(
            gpu,
            tensors,
            own,
            groups=heads,
            inputs=inputs,
            outputs=value.shape[3],
            columns=channels.shape[1],
            sharing=heads // key.shape[1],
        )
        self._rest = float(own.scale), _numbers(own)

    def tiles(self, tile: Tile) -> int:
        return self.shape[0] * self.form.groups * cdiv(self.shape[1], tile.rows)

    def arguments(self, tensors: Tensors, tile: Tile) -> tuple[Runtime, ...]:
        *operands, mask = tensors[:4]
        strides = [tuple(n // 8 for n in x.stride()[:3]) for x in operands]
        whole = (self.shape[0], self.form.groups, 1, self.keys)
        strides.append((0, 0, 0) if mask is None else mask.expand(whole)[:, :, 0].stride())
        return tuple(tensors), self.shape[1], self.keys, *strides, *self._rest


@dataclasses.dataclass(frozen=True, kw_only=True)
class Norms(Norm):
    """Two norms of one input. The second has only a scale and a bias, and this type."""

    other: str = ""


class Normalize(Job):
    kernel = norm

    def __init__(self, gpu: Gpu, tensors: Tensors, text: str) -> None:
        own, self.shape = Norms.parse(text), list(tensors[0].shape)
        width = self.shape[-1]
        form = _form(gpu, tensors, own, groups=1, outputs=width, inputs=width, columns=width)
        self._others = [getattr(torch, own.other)] if own.other else []
        self.form = dataclasses.replace(form, types=(*form.types, *self._others))
        self._rest = self.rows, float(own.eps), _numbers(own)

    def results(self, device: torch.device) -> list[Tensor]:
        others = [torch.empty(self.shape, dtype=dtype, device=device) for dtype in self._others]
        return [*super().results(device), *others]

    def tiles(self, tile: Tile) -> int:
        return cdiv(self.rows, tile.rows)

    def arguments(self, tensors: Tensors, tile: Tile) -> tuple[Runtime, ...]:
        return tuple(tensors), *self._rest
