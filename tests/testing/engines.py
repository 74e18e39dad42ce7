"""Each engine with its own target, in the form in which it runs without a GPU."""

import pytest

from qfx.engines.migraphx.engine import MIGraphX
from qfx.engines.onnx.onnxruntime import OnnxRuntime
from qfx.engines.onnx.openvino import OpenVINO
from tests.engines import migraphx_library, tensorrt_engines

NO_KERNEL = "ignore:(openvino|onnxruntime) computes in float:qfx.Warning"
"""For tests of results. Which odd layers get an int8 kernel depends on the CPU."""

UNREACHED = "ignore:.*calibration reached it:qfx.Warning"

TARGETS = [
    "cpu",
    pytest.param("migraphx", marks=migraphx_library.needed),
    pytest.param("tensorrt", marks=tensorrt_engines.needs_tensorrt),
]


class DynamicOpenVINO(OpenVINO):
    static_shapes = 0


class DynamicOnnxRuntime(OnnxRuntime):
    static_shapes = 0


def engines_for(target):
    if target == "migraphx":
        return [MIGraphX(target="ref")]
    return [tensorrt_engines.ReadBack()] if target == "tensorrt" else ["openvino", "onnxruntime"]
