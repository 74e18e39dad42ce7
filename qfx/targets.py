"""The presets. A target says what an engine wants from a Q/DQ graph, as data."""

import dataclasses
import os
import platform

import torch

from qfx.errors import Error
from qfx.ir import private
from qfx.ir.numbers.float4 import MXFP4, NVFP4
from qfx.ir.numbers.formats import FLOAT4, INT4, UINT4
from qfx.ir.numbers.spec import Spec
from qfx.ir.numbers.target import Repair, Target
from qfx.ir.roles import ROLES

_LIMITS = ("ONEDNN_MAX_CPU", "DNNL_MAX_CPU", "OV_CPU_MAX")


def _roles(names: str) -> frozenset[str]:
    return frozenset(names.split())


_SYMMETRIC = Spec(symmetric=True)
_PER_CHANNEL = Spec(symmetric=True, bounds=(-127, 127), axis=0)
_PAIRED = dataclasses.replace(_PER_CHANNEL, observer="paired")
_ROWS = Spec(dtype=torch.uint8, axis=0)
_BLOCKS = Spec(dtype=UINT4, block_size=64, observer="search")
_SYMMETRIC_BLOCKS = dataclasses.replace(_BLOCKS, dtype=INT4, symmetric=True)

_CPU = Target(
    name="cpu-vnni",
    activation=Spec(dtype=torch.uint8),
    weight=_PER_CHANNEL,
    operand=_SYMMETRIC,
    embedding=_ROWS,
    followers=_roles("add mul cat max_pool avg_pool reshape"),
    fused=_roles("relu clamp activation gate"),
    attention="scores",
)

_PORTABLE = dataclasses.replace(_CPU, name="cpu", weight=_PAIRED)

_POWER_OF_TWO = Spec(symmetric=True, observer="power_of_two")

_NPU = Target(
    name="ryzenai-int8",
    engine="onnxruntime",
    activation=Spec(dtype=torch.uint8),
    weight=Spec(symmetric=True, bounds=(-127, 127)),
    bias=Spec(dtype=torch.int32, symmetric=True),
    anchors=_roles(
        "conv conv_transpose linear matmul add mul cat max_pool avg_pool relu clamp activation "
        "gate softmax reshape select resize"
    ),
    shared=_roles("max_pool reshape resize"),
    fused=frozenset(),  # `AnnotateForNpu` has the rules, which are finer than roles.
    quantize_outputs=True,
    whole_graph=True,
)

_TENSORRT = Target(
    name="tensorrt",
    engine="tensorrt",
    activation=_SYMMETRIC,
    weight=_PER_CHANNEL,
    followers=_roles("add cat max_pool avg_pool reshape"),
    fuse_residual=True,
    attention="float",
    int32_bias=False,
)

# MIGraphX has quantized kernels for convolution and dot alone.
_MIGRAPHX = dataclasses.replace(
    _TENSORRT, name="migraphx", engine="migraphx", anchors=_roles("conv linear matmul")
)

_GPU = dataclasses.replace(
    _TENSORRT,
    name="gpu",
    engine="triton",
    followers=_TENSORRT.followers | _roles("resize"),
    fused=_CPU.fused,
)


def _weights_only(name: str, engine: str, weight: Spec) -> Target:
    rows = _PER_CHANNEL if weight.symmetric else _ROWS
    embedding = dataclasses.replace(rows, observer="search")
    return Target(name=name, engine=engine, activation=None, weight=weight, embedding=embedding)


def _float8(name: str, int8: Target, dtype: torch.dtype) -> Target:
    """Only products have FP8 kernels, so rounding anywhere else would gain nothing."""
    return Target(
        name=name,
        engine=int8.engine,
        activation=Spec(dtype=dtype),
        weight=Spec(dtype=dtype, axis=0),
        anchors=_roles("conv linear matmul"),
        attention=int8.attention,
        int32_bias=False,
    )


def _float4(name: str, block: int) -> Target:
    return dataclasses.replace(
        _float8(name, _TENSORRT, torch.float8_e4m3fn),
        activation=Spec(dtype=FLOAT4, block_size=block, dynamic=True),
        weight=Spec(dtype=FLOAT4, block_size=block, observer="search"),
    )


PRESETS = {
    target.name: target
    for target in (
        _CPU,
        # Without VNNI, two uint8 × int8 products are summed in 16 bits: 2 × 255 × 64 just fits.
        dataclasses.replace(
            _CPU,
            name="cpu-avx2",
            weight=_PAIRED,
            operand=dataclasses.replace(_SYMMETRIC, bounds=(-64, 64)),
            attention="float",
        ),
        Target(
            name="cpu-dynamic",
            engine="onnxruntime",
            activation=Spec(dtype=torch.uint8, dynamic=True),
            weight=_PAIRED,
            embedding=_ROWS,
            anchors=_roles("linear matmul"),
            int32_bias=False,
        ),
        # AMD Quark's XINT8, INT8_CNN_DEFAULT and INT16_CNN_DEFAULT.
        dataclasses.replace(
            _NPU,
            name="ryzenai",
            activation=dataclasses.replace(_POWER_OF_TWO, dtype=torch.uint8),
            weight=dataclasses.replace(_POWER_OF_TWO, bounds=(-127, 127)),
            bias=dataclasses.replace(_POWER_OF_TWO, bounds=(-127, 127)),
            shared=_NPU.shared | _roles("avg_pool cat select"),
            int32_bias=False,
            fixed_point=True,
        ),
        _NPU,
        dataclasses.replace(
            _NPU,
            name="ryzenai-int16",
            activation=Spec(dtype=torch.uint16),
            weight=Spec(dtype=torch.int16, symmetric=True, bounds=(-32767, 32767)),
        ),
        _MIGRAPHX,
        _TENSORRT,
        _GPU,
        dataclasses.replace(_float8("gpu-fp8", _GPU, torch.float8_e4m3fn), anchors=_GPU.anchors),
        dataclasses.replace(
            _float8("gpu-fp8-dynamic", _GPU, torch.float8_e4m3fn),
            activation=Spec(dtype=torch.float8_e4m3fn, per_token=True),
            anchors=_roles("linear matmul"),
        ),
        _weights_only("gpu-w8", "triton", dataclasses.replace(_PER_CHANNEL, observer="search")),
        _weights_only("gpu-w4", "triton", _BLOCKS),
        _weights_only("cpu-w8", "openvino", dataclasses.replace(_ROWS, observer="search")),
        _weights_only("cpu-w4", "openvino", _BLOCKS),
        _weights_only("migraphx-w4", "migraphx", _BLOCKS),
        _weights_only("tensorrt-w4", "tensorrt", _SYMMETRIC_BLOCKS),  # It has no zero points.
        _float8("migraphx-fp8", _MIGRAPHX, torch.float8_e4m3fn),
        _float8("tensorrt-fp8", _TENSORRT, torch.float8_e4m3fn),
        _float4("nvfp4", NVFP4),
        _float4("mxfp4", MXFP4),
        Target(
            name="qnnpack",
            activation=Spec(observer="histogram", eps=2**-12),
            weight=dataclasses.replace(_PER_CHANNEL, eps=2**-12),
            anchors=frozenset(ROLES.values()) - _roles("attention gate select"),
            shared=_roles("max_pool avg_pool cat reshape resize relu clamp"),
            fused=_roles("relu"),
            quantize_outputs=True,
            int32_bias=False,
            fx_exact=True,
        ),
    )
}


def repairs_for(target: Target) -> dict[Repair, Target]:
    """The targets whose specs a linear layer may get, as far as the engine runs them fast."""
    found = {}
    if target.activation and target.activation.format.bits == 8:
        tokens = Spec(dtype=target.activation.dtype, per_token=True)
        found[Repair.PER_TOKEN] = dataclasses.replace(target, activation=tokens)
    if target.on_cpu or target.engine == _GPU.engine:  # The others fold such weights to float.
        found[Repair.WEIGHTS] = found[Repair.BIAS] = PRESETS[
            "cpu-w8" if target.on_cpu else "gpu-w8"
        ]
    return found


def host_saturates() -> bool:
    """Whether this is an x86 CPU without VNNI, whose int8 kernels can saturate."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    limits = {os.environ.get(f"{name}_ISA", "").upper() for name in _LIMITS}
    if limits & {"SSE41", "AVX", "AVX2", "AVX512_CORE"}:
        return True  # OpenVINO is held to kernels without VNNI.
    return not private.has_vnni()


def get_target(target: Target | str) -> Target:
    """The preset of that name. "cpu" is the fastest here whose weights are safe on any CPU."""
    if isinstance(target, Target):
        return target
    if target == "cpu":
        return PRESETS["cpu-avx2"] if host_saturates() else _PORTABLE
    if not isinstance(target, str) or target not in PRESETS:
        names = ", ".join(map(repr, ["cpu", *PRESETS]))
        raise Error(f"There is no target {target!r}. Use a qfx.Target or one of: {names}.")
    return PRESETS[target]
