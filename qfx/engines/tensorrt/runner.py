"""Running a serialized TensorRT engine on PyTorch's tensors and streams."""

from collections.abc import Mapping
from types import ModuleType

import torch
from torch import Tensor
from torch.cuda import Stream

from qfx.engines.streams import OwnStream
from qfx.engines.tensorrt import binding as library
from qfx.errors import EngineFailure, Error
from qfx.ir.types import Handle

_Shapes = dict[str, tuple[int, ...]]
_ALIGNMENT = 256


def check_not_capturing() -> None:
    """Building an engine, and its first run at a shape, allocate and wait for the GPU."""
    if library.has_gpu() and torch.cuda.is_current_stream_capturing():
        raise Error(
            "TensorRT cannot be captured in a CUDA graph on its first call with these shapes. "
            "Call the model on inputs of the same shapes just before the capture."
        )


class Context:
    """An engine and its working memory. It queues one call at a time, without waiting for it.

    Attributes:
        captured: The execution contexts that CUDA graphs replay, which must not change or go.
    """

    def __init__(self, trt: ModuleType, serialized: bytes, device: torch.device) -> None:
        self._device, self._stream = device, OwnStream(device)
        self.captured: list[object] = []
        with torch.cuda.device(device), library.errors() as errors:
            self._runtime = trt.Runtime(library.logger(trt))  # It must outlive the engine.
            self._engine = engine = self._runtime.deserialize_cuda_engine(serialized)
            self._renew(errors)
        self._names = {engine.get_tensor_name(i) for i in range(engine.num_io_tensors)}

    def _renew(self, errors: library.Errors) -> None:
        context: Handle = None if self._engine is None else self._engine.create_execution_context()
        if context is None:
            gpu = torch.cuda.get_device_name(self._device)
            raise EngineFailure(
                f"TensorRT could not load the engine on {gpu}: {errors}. "
                "Free some GPU memory, narrow `profile`, or use `engine='triton'`."
            )
        self._context = context
        self._shapes: _Shapes | None = None

    def __call__(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        with torch.cuda.device(self._device), library.errors() as errors:
            # Only a view into another tensor can be misaligned. Its copy stays on the GPU.
            inputs = {
                name: x.clone() if x.data_ptr() % _ALIGNMENT else x
                for name, x in inputs.items()
                if name in self._names
            }
            shapes = {name: tuple(x.shape) for name, x in inputs.items()}
            if shapes != self._shapes:
                check_not_capturing()
            caller = torch.cuda.current_stream()
            if torch.cuda.is_current_stream_capturing():  # That is never the default stream.
                self.captured.append(self._context)
                done = self._enqueue(shapes, {**inputs, **outputs}, caller)
            else:
                if self.captured and self.captured[-1] is self._context:
                    self._renew(errors)
                with self._stream.after_the_callers() as stream:
                    done = self._enqueue(shapes, {**inputs, **outputs}, stream)
        if not done:
            raise EngineFailure(f"TensorRT could not run the part that holds it: {errors}")

    def _enqueue(self, shapes: _Shapes, tensors: Mapping[str, Tensor], stream: Stream) -> bool:
        context, changed = self._context, {} if shapes == self._shapes else shapes
        done = (
            all(context.set_input_shape(name, shape) for name, shape in changed.items())
            and all(context.set_tensor_address(name, x.data_ptr()) for name, x in tensors.items())
            and context.execute_async_v3(stream.cuda_stream)
        )
        self._shapes = shapes if done else None
        return done

    def close(self) -> None:
        """Let queued work finish, and free the memory that no CUDA graph uses."""
        self._stream.synchronize()
        self._context = None
        if not self.captured:
            self._engine = None
