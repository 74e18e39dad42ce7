"""What every kernel does with its sums: the Triton of `qfx.ir.numbers.fused.Epilogue`."""

import triton
import triton.language as tl

from qfx.ir.numbers.fused import BIAS, FACTOR, SCALE, SHIFT

_SCALE, _BIAS, _FACTOR, _SHIFT = map(tl.constexpr, (SCALE, BIAS, FACTOR, SHIFT))
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it leaves the nearest integer in the low bits.
_TO_INT8 = tl.constexpr(
    """{ .reg .s32 a, b, c, d;
    cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.s8.s32.b32 c, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, c; }"""
)


@triton.jit
def await_inputs(F: tl.constexpr) -> None:
    """Where a kernel may start before the last one has ended, it waits here to touch memory."""
    if F.gpu.overlaps_launches:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if a.dtype == tl.bfloat16 and F.gpu.interpreted:  # NumPy would multiply their bits.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision=F.gpu.exact_product, out_dtype=sums.dtype)


@triton.jit
def as_float(x: tl.tensor, zero_point: tl.tensor) -> tl.tensor:
    """`x - zero_point`. A byte put into the bits of 2**23 needs no conversion, which is slow."""
    if x.dtype == tl.int8:
        bits = x.to(tl.uint8, bitcast=True).to(tl.int32) ^ 0x4B000080
        y = bits.to(tl.float32, bitcast=True) - (8388736.0 + zero_point)
    else:
        y = x.to(tl.float32) - zero_point
    return y


@triton.jit
def _sigmoid(v: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The hardware's tanh is good to 11 bits, which is enough for a result in 8."""
    if F.gpu.nvidia and F.quantized:
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [0.5 * v], tl.float32, True, 1
        )
        y = 0.5 * tanh + 0.5
    else:
        y = 1 / (1 + tl.exp2(tl.minimum(-1.4426950408889634 * v, 126.0)))
    return y


@triton.jit
def _clamp(v: tl.tensor, low: tl.tensor, high: tl.tensor, SIDES: tl.constexpr) -> tl.tensor:
    if SIDES[0]:
        v = tl.maximum(v, low, propagate_nan=tl.PropagateNan.ALL)
    if SIDES[1]:
        v = tl.minimum(v, high, propagate_nan=tl.PropagateNan.ALL)
    return v


@triton.jit
def _activate(v: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.activation == "clamp":
        v = _clamp(v, F.bounds[0], F.bounds[1], F.bounded)
    elif F.activation == "leaky_relu":
        v = tl.where(v < 0, v * F.slope, v)
    elif F.activation == "gelu" and F.quantized:  # Within 3e-4. erf takes as long as the product.
        v *= _sigmoid(v * (1.6003141 + 0.0694018 * v * v), F)
    elif F.activation == "gelu":
        v *= 0.5 + 0.5 * tl.erf(v * 0.7071067811865476)
    elif F.activation == "gelu_tanh":
        v *= _sigmoid(v * (1.5957691216057308 + 0.07135481627260025 * v * v), F)
    elif F.activation == "silu":
        v *= _sigmoid(v, F)
    elif F.activation == "sigmoid":
        v = _sigmoid(v, F)
    elif F.activation == "tanh":
        v = 2 * _sigmoid(2 * v, F) - 1
    elif F.activation == "mish":
        e = tl.exp(tl.minimum(v, 20.0))
        v *= e * (e + 2) / (e * (e + 2) + 2)
    elif F.activation == "hardswish":
        v *= _clamp(v * (1 / 6) + 0.5, 0.0, 1.0, (True, True))
    elif F.activation == "hardsigmoid":
        v = _clamp(v * (1 / 6) + 0.5, 0.0, 1.0, (True, True))
    return v


@triton.jit
def _convert(v: tl.tensor, dtype: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """Rounded to nearest even, and in 8 bits saturated."""
    if dtype == tl.int8 and F.gpu.nvidia:  # One instruction for two values.
        y = tl.inline_asm_elementwise(_TO_INT8, "=r,f,f,f,f", [v], tl.int8, True, 4)
    elif dtype == tl.int8:
        y = (tl.clamp(v, -128.0, 127.0) + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        if dtype.primitive_bitwidth == 8 and not F.gpu.nvidia:
            v = tl.clamp(v, -F.largest, F.largest)
        if dtype.primitive_bitwidth == 8 and F.gpu.interpreted:  # Its casts only cut bits off.
            power = (v.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            power = tl.maximum(power, 2.0 ** (1 - dtype.exponent_bias))
            rounder = power * (_ROUNDER / 2**dtype.fp_mantissa_width)
            v = (v + rounder) - rounder
        y = v.to(dtype)
    return y


@triton.jit
def channel_row(channels: tl.tensor, row: tl.constexpr, n: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """One row of `channels`, at the channels `n`. A single column serves them all."""
    return tl.load(channels + row * F.columns + (0 if F.columns == 1 else n))


@triton.jit
def affine(v: tl.tensor, channels: tl.tensor, n: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return v * channel_row(channels, _SCALE, n, F) + channel_row(channels, _BIAS, n, F)


@triton.jit
def finish(
    sums: tl.tensor,
    channels: tl.tensor,
    n: tl.tensor,
    residual: tl.tensor,
    numbers: tl.tuple,
    dtype: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """`n` is each sum's channel, and `numbers` are the residual's scale and the two limits."""
    v = affine(sums.to(tl.float32), channels, n, F)
    if residual is not None and not F.residual_last:
        v += as_float(residual, 0) * numbers[0]
    if F.gated:
        v, other = tl.split(v.reshape(v.shape[0], v.shape[1] // 2, 2))
        n, _ = tl.split(n.reshape(1, n.shape[1] // 2, 2))
        v = _activate(v, F) * other
    else:
        v = _activate(v, F)
    if residual is not None and F.residual_last:
        v += as_float(residual, 0) * numbers[0]
    if F.rescaled:
        v = v * channel_row(channels, _FACTOR, n, F) + channel_row(channels, _SHIFT, n, F)
    return _convert(_clamp(v, numbers[1], numbers[2], F.limited), dtype, F)
