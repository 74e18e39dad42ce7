"""Number formats: the one place that knows a format's range, rounding and storage."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qfx.errors import Error


@dataclasses.dataclass(frozen=True, eq=False)
class Format:
    """What quantized values are stored as.

    Attributes:
        dtype: What a `Spec` and a Q op call it.
        min, max: Its range.
        storage: The dtype of a tensor that holds one value in each element.
        precision: For floats, the step from 1 to the next value.
    """

    dtype: torch.dtype
    bits: int
    min: int
    max: int
    storage: torch.dtype
    precision: float = 1.0

    @property
    def name(self) -> str:
        """For reports, which do not tell signed from unsigned."""
        return str(self.dtype).removeprefix("torch.").removeprefix("u").partition("_")[0]

    @property
    def signed(self) -> bool:
        return self.min < 0

    @property
    def integer(self) -> bool:
        """Whether its values are evenly spaced."""
        return not self.storage.is_floating_point

    @property
    def packed(self) -> bool:
        """Whether a constant has two values in each byte."""
        return self.storage != self.dtype

    def round(self, x: Tensor) -> Tensor:
        """From reals, in units of the scale, to the nearest of its steps, with ties to even."""
        if self.integer:
            return x.round()
        if self.packed:  # Its steps are a half up to 2, then 1 up to 4, and then 2.
            step = x.detach().abs().mul_(0.5).floor_().clamp_(0.5, 2)
            return x.clamp(self.min, self.max).div_(step).round_().mul_(step)
        return x.clamp(self.min, self.max).to(self.storage).to(x.dtype)

    def pack(self, values: Tensor) -> Tensor:
        """As ONNX stores them: in row-major order, with the first of each two in the low bits.

        The result has half the last axis if that is even, and is a vector otherwise.
        """
        if not self.packed:
            return values.to(self.storage)
        values = values if self.integer else _float4_codes(values.float())
        if not values.ndim or values.shape[-1] % 2:
            values = torch.nn.functional.pad(values.flatten(), (0, values.numel() % 2))
        nibbles = values.to(torch.uint8)
        return (nibbles[..., ::2] & 15 | nibbles[..., 1::2] << 4).contiguous()

    def unpack(self, data: Tensor, shape: Sequence[int]) -> Tensor:
        if not self.packed:
            return data
        # Shifting right extends the sign, if the type has one.
        kind = self.storage if self.integer else torch.uint8
        pairs = [(half.to(kind) >> 4) for half in (data << 4, data)]
        values = torch.stack(pairs, -1).flatten()[: math.prod(shape)].reshape(shape)
        return values if self.integer else _float4_values(values).to(self.storage)


def _float4_codes(x: Tensor) -> Tensor:
    """The codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and the fourth bit is the sign."""
    size = x.abs()
    return (2 * size).minimum(size + 2).minimum(size / 2 + 4) + 8 * x.signbit()


def _float4_values(codes: Tensor) -> Tensor:
    index = (codes & 7).float()
    size = (index / 2).maximum(index - 2).maximum(2 * index - 8)
    return size.where(codes < 8, -size)


def _integers(dtype: torch.dtype) -> Format:
    info = torch.iinfo(dtype)
    return Format(dtype, info.bits, info.min, info.max, dtype)


def _floats(dtype: torch.dtype) -> Format:
    info, mantissa = torch.finfo(dtype), int(str(dtype).rpartition("m")[2][0])
    return Format(dtype, info.bits, int(info.min), int(info.max), dtype, 2.0**-mantissa)


INT4: torch.dtype = vars(torch)["int4"]  # PyTorch's type hints have neither.
UINT4: torch.dtype = vars(torch)["uint4"]
FLOAT4 = torch.float4_e2m1fn_x2
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
FORMATS = {
    number.dtype: number
    for number in (
        *map(_integers, (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32)),
        Format(INT4, 4, -8, 7, torch.int8),
        Format(UINT4, 4, 0, 15, torch.uint8),
        *map(_floats, FLOAT8),
        Format(FLOAT4, 4, -6, 6, torch.float8_e4m3fn, 0.5),
    )
}


def format_of(dtype: torch.dtype) -> Format:
    if dtype not in FORMATS:
        raise Error(f"A quantized dtype must be one of {tuple(FORMATS)}, not {dtype!r}.")
    return FORMATS[dtype]
