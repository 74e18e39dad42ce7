"""OpenVINO on the CPU."""

from qfx.engines.onnx.openvino.engine import OpenVINO

__all__ = ["OpenVINO"]
