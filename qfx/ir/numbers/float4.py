"""The scales of NVFP4 and MXFP4, and the op that rounds an activation to either.

NVFP4 has blocks of 16. A block's scale is an FP8 number divided by one `global_scale` for the
tensor. MXFP4 has blocks of 32, whose scales are powers of two.
"""

import torch
from torch import Tensor

from qfx.ir.numbers.formats import FLOAT4, format_of
from qfx.ir.ops.library import define

NVFP4, MXFP4 = 16, 32
VALUES, SCALES = format_of(FLOAT4), format_of(torch.float8_e4m3fn)
LEAST_SCALE, LEAST_POWER = 2.0**-9, 2.0**-100
RISES_AT = 1.75  # A block's greatest value rounds up to the next power of two from here on.


def global_scale_for(peak: Tensor) -> float:
    """It takes a tensor's greatest magnitude to the greatest product of a value and a scale."""
    return float(SCALES.max * VALUES.max / peak.float()) if peak > 2.0**-100 else 1.0


def scales(peaks: Tensor, global_scale: float | None) -> Tensor:
    """Of blocks with these greatest magnitudes. Without a `global_scale` they are MXFP4's."""
    if global_scale is None:
        mantissa, exponent = torch.frexp(peaks.clamp(min=LEAST_POWER))
        return torch.exp2((exponent - 3 + (2 * mantissa >= RISES_AT).int()).float())
    return SCALES.round(global_scale * (peaks / VALUES.max)).clamp(min=LEAST_SCALE) / global_scale


def rounded(x: Tensor, global_scale: float | None) -> Tensor:
    """DQ(Q(x)), with a scale for each block along the last axis that is found from that block."""
    size = MXFP4 if global_scale is None else NVFP4
    blocks = x.float().unflatten(-1, (x.shape[-1] // size, size))
    scale = scales(blocks.abs().amax(-1, keepdim=True), global_scale)
    return VALUES.round(blocks / scale).mul_(scale).flatten(-2).to(x.dtype).contiguous()


define("round_to_float4(Tensor input, float? global_scale) -> Tensor", rounded, rounded)
ROUND = torch.ops.qfx.round_to_float4.default
