"""The engine for NVIDIA's and AMD's GPUs that needs only PyTorch and its own Triton."""

from qfx.errors import require

require("triton", "The triton engine", "torch  # its build for CUDA or ROCm")

from qfx.engines.triton.engine import Triton  # noqa: E402

__all__ = ["Triton"]
