"""NVIDIA TensorRT: its builder, its binding, its profiles and its runner."""

from qfx.engines.tensorrt.engine import EngineFile, TensorRT

__all__ = ["EngineFile", "TensorRT"]
