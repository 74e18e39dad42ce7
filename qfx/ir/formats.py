"""Number formats: the one place that knows a format's range, rounding and storage."""

import dataclasses
from collections.abc import Callable, Mapping

import torch

from qfx.errors import Error
from qfx.ir import qdq
from qfx.ir.types import Op


@dataclasses.dataclass(frozen=True, eq=False)
class Format:
    """What quantized values are stored as.

    Attributes:
        dtype: What a `Spec` and a Q op call it.
        min, max: Its range.
        storage: The dtype of a tensor that holds it.
        round: From reals, in units of the scale, to the nearest values that it has.
        ops: Its quantize and dequantize op, for a scale per "tensor" and per "channel".
    """

    dtype: torch.dtype
    bits: int
    min: int
    max: int
    storage: torch.dtype
    round: Callable[[torch.Tensor], torch.Tensor]
    ops: Mapping[str, tuple[Op, Op]]

    @property
    def name(self) -> str:
        """For reports, which do not tell signed from unsigned."""
        return str(self.dtype).removeprefix("torch.").removeprefix("u")

    @property
    def signed(self) -> bool:
        return self.min < 0


def _integers(dtype: torch.dtype) -> Format:
    info = torch.iinfo(dtype)
    ops = {"tensor": (qdq.Q, qdq.DQ), "channel": (qdq.Q_PER_CHANNEL, qdq.DQ_PER_CHANNEL)}
    return Format(dtype, info.bits, info.min, info.max, dtype, torch.round, ops)


FORMATS = {
    dtype: _integers(dtype)
    for dtype in (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32)
}


def format_of(dtype: torch.dtype) -> Format:
    if dtype not in FORMATS:
        raise Error(f"A quantized dtype must be one of {tuple(FORMATS)}, not {dtype!r}.")
    return FORMATS[dtype]
