"""Between a layer, and its scheme and tensors in compressed-tensors.

Only schemes for which vLLM has kernels are written. docs/serving.md lists them.
"""

import dataclasses
from collections.abc import Mapping

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from torch import Tensor

from qfx.bridges.checkpoints.layers import Input, Layer, unfit
from qfx.errors import Error
from qfx.ir.numbers import float4
from qfx.ir.numbers.compressed import Compressed
from qfx.ir.numbers.formats import FLOAT4, INT4, UINT4, Format, format_of
from qfx.ir.numbers.grid import Grid
from qfx.ir.types import Anything

FP8 = torch.float8_e4m3fn
_BLOCKS = (None, 32, 64, 128)
_EXPONENT_BIAS = 127


def _offset(number: Format) -> int:
    """The format has only signed integers."""
    return 0 if number.signed else 2 ** (number.bits - 1)


def arguments_for(dtype: torch.dtype, strategy: str, **others: object) -> Anything:
    kind = "int" if format_of(dtype).integer else "float"
    given: Anything = {"num_bits": format_of(dtype).bits, "type": kind, "strategy": strategy}
    return QuantizationArgs(**given | others)


def scheme_of(key: str, grid: Grid, given: Input | None) -> Anything:
    number, zeros = grid.format, bool((grid.zero_point != _offset(grid.format)).any())
    if grid.dtype == FLOAT4:
        nvfp4 = grid.global_scale is not None
        alike = not given or (given.dtype == FLOAT4 and (given.global_scale is not None) == nvfp4)
        if alike and grid.axis == 1 and grid.block == (float4.NVFP4 if nvfp4 else float4.MXFP4):
            name = "nvfp4" if nvfp4 else "mxfp4"
            scheme = preset_name_to_scheme(name + "a16" * (not given), [])
            return scheme.model_copy(update={"format": f"{name}-pack-quantized"})
    by_rows = grid.axis in (None, 1 if grid.block else 0)
    strategy = "group" if grid.block else "channel"
    if number.integer and number.bits <= 8 and not given and by_rows and grid.block in _BLOCKS:
        weights = arguments_for(grid.dtype, strategy, group_size=grid.block, symmetric=not zeros)
        return QuantizationScheme(targets=[], weights=weights, format="pack-quantized")
    kinds = (FP8,) if grid.dtype == FP8 else (torch.int8, torch.uint8)
    alike = grid.dtype in kinds and (not given or given.dtype in kinds)
    if not (alike and by_rows) or grid.block or zeros:
        has = f"{number.name} weights" + f" in blocks of {grid.block}" * bool(grid.block)
        has += " with zero points" * zeros + (f" and {given.dtype} inputs" if given else "")
        raise unfit(f"{key} has {has}, for which vLLM has no kernel")
    inputs = None
    if given and given.scale is None:
        inputs = arguments_for(given.dtype, "token", dynamic=True)
    elif given:
        symmetric = given.zero_point == _offset(format_of(given.dtype))
        inputs = arguments_for(given.dtype, "tensor", symmetric=symmetric)
    return QuantizationScheme(
        targets=[],
        weights=arguments_for(grid.dtype, strategy),
        input_activations=inputs,
        format="int-quantized" if number.integer else "float-quantized",
    )


def tensors_of(
    weight: Compressed, rows: Tensor, given: Input | None, scheme: Anything
) -> dict[str, Tensor]:
    """Those of a module that has these rows of a weight."""
    grid, count = weight.grid, weight.shape[0]
    parts = (x if grid.block else x.expand(count)[:, None] for x in (grid.scale, grid.zero_point))
    scale, zero_point = (x[rows] for x in parts)
    found = _input_tensors(given, scheme.input_activations) if given else {}
    data = weight.data.reshape(count, -1)[rows]
    if grid.dtype == FLOAT4 and grid.global_scale is None:
        exponents = (scale.log2().round() + _EXPONENT_BIAS).to(torch.uint8)
        return found | {"weight_packed": data, "weight_scale": exponents}
    if grid.global_scale is not None:
        found["weight_global_scale"] = torch.tensor([grid.global_scale])
        return found | {"weight_packed": data, "weight_scale": (scale * grid.global_scale).to(FP8)}
    found["weight_scale"] = scale.half() if scale.half().float().equal(scale) else scale
    if grid.dtype == FP8:
        return found | {"weight": data}
    number, shape = grid.format, (len(rows), weight.shape[1])
    values, zero_point = (
        (x.short() - _offset(number)).to(torch.int8)
        for x in (number.unpack(data, shape), zero_point)
    )
    if scheme.format != "pack-quantized":
        return found | {"weight": values}
    if not scheme.weights.symmetric:
        found["weight_zero_point"] = pack_to_int32(zero_point, number.bits, packed_dim=0)
    packed = pack_to_int32(values, number.bits)
    return found | {"weight_packed": packed, "weight_shape": torch.tensor(shape)}


def _input_tensors(given: Input, arguments: Anything) -> dict[str, Tensor]:
    found = {"input_scale": given.scale, "input_global_scale": given.global_scale}
    tensors = {name: torch.tensor([x]) for name, x in found.items() if x is not None}
    if not arguments.symmetric:
        zero_point = given.zero_point - _offset(format_of(given.dtype))
        tensors["input_zero_point"] = torch.tensor([zero_point], dtype=torch.int8)
    return tensors


def layer_from(path: str, tensors: Mapping[str, Tensor], scheme: Anything) -> Layer:
    """The weight has a scale for each row or block, whatever the checkpoint's strategy."""
    if "weight_g_idx" in tensors or scheme.output_activations:
        what = "groups in another order" if "weight_g_idx" in tensors else "a quantized output"
        raise unreadable(f"{path} has {what}")
    return Layer(_weight_from(path, tensors, scheme.weights), _input_from(path, tensors, scheme))


def unreadable(why: str) -> Error:
    return Error(f"qfx cannot read this checkpoint: {why}. Quantize its float model with qfx.")


def _weight_from(path: str, tensors: Mapping[str, Tensor], own: Anything) -> Compressed:
    scale, bits, block = tensors["weight_scale"], own.num_bits, own.group_size
    if (own.type, bits) == ("float", 4):
        data, whole = tensors["weight_packed"], tensors.get("weight_global_scale")
        scale = (
            torch.exp2(scale.float() - _EXPONENT_BIAS) if whole is None else scale.float() / whole
        )
        grid = Grid.whole(FLOAT4, scale.clamp(min=float4.LEAST_POWER), 1)
        if whole is not None:  # A block of zeros may have a scale of 0.
            grid = dataclasses.replace(grid, scale=scale.clamp(min=float4.LEAST_SCALE / whole))
        grid = dataclasses.replace(
            grid, block=block, global_scale=None if whole is None else float(whole)
        )
        return Compressed(data, (len(data), 2 * data.shape[1]), grid)
    if own.type != "int" and ((own.type, bits) != ("float", 8) or scale.dtype == torch.uint8):
        raise unreadable(f"{path} is in a format of {bits} bits that qfx does not have")
    zero_point = tensors.get("weight_zero_point", torch.zeros(scale.shape))
    if "weight_packed" in tensors:
        values = unpack_from_int32(tensors["weight_packed"], bits, tensors["weight_shape"].tolist())
        if zero_point.dtype == torch.int32:
            zero_point = unpack_from_int32(zero_point, bits, scale.shape, packed_dim=0)
    else:
        values = tensors["weight"]
    parts = [torch.atleast_2d(x) for x in (scale.float(), zero_point.float().long())]
    if own.block_structure:
        height, block = own.block_structure
        parts = [x.repeat_interleave(height, 0)[: len(values)] for x in parts]
    parts = [x.expand(len(values), -1).contiguous() for x in parts]
    if bool((parts[0] < 0).any()):  # Some tools mirror a block, to use its spare integer.
        values, parts = _mirrored(values, parts[0], parts[1], block or values.shape[1])
    dtype = FP8 if own.type == "float" else torch.int8 if bits > 4 else INT4
    if dtype != FP8 and parts[1].any():  # Engines have more kernels for zero points without a sign.
        dtype = torch.uint8 if bits > 4 else UINT4
        values, parts[1] = (x.long() + _offset(format_of(dtype)) for x in (values, parts[1]))
    number, block = format_of(dtype), block if parts[0].shape[1] > 1 else None
    scale, zero_point = (x if block else x[:, 0] for x in (parts[0].clamp(min=2.0**-40), parts[1]))
    grid = Grid(scale, zero_point, int(bool(block)), number.min, number.max, dtype, block)
    return Compressed(number.pack(values), tuple(values.shape), grid)


def _mirrored(
    values: Tensor, scale: Tensor, zero_point: Tensor, block: int
) -> tuple[Tensor, list[Tensor]]:
    """(q − z) × −s is ((−1 − q) − (−1 − z)) × s, in the same range of integers."""
    flipped = (scale < 0).repeat_interleave(block, 1)[:, : values.shape[1]]
    parts = [scale.abs(), zero_point.where(scale >= 0, -1 - zero_point)]
    return values.where(~flipped, -1 - values), parts


def _input_from(path: str, tensors: Mapping[str, Tensor], scheme: Anything) -> Input | None:
    if not (own := scheme.input_activations):
        return None
    dtype = {("int", 8): torch.int8, ("float", 8): FP8, ("float", 4): FLOAT4}.get(
        (own.type, own.num_bits)
    )
    if dtype == FLOAT4:
        whole = tensors["input_global_scale"] if own.group_size == float4.NVFP4 else None
        return Input(FLOAT4, global_scale=None if whole is None else float(whole))
    if dtype and own.strategy == "token" and own.symmetric:
        return Input(dtype)
    if dtype and own.strategy == "tensor" and not own.dynamic:
        zero_point = int(tensors["input_zero_point"].float()) if not own.symmetric else 0
        return Input(dtype, float(tensors["input_scale"]), zero_point)
    raise unreadable(f"the input of {path} has {own.num_bits} bits, with scales by {own.strategy}")
