"""Running a compiled MIGraphX program on PyTorch's tensors."""

import ctypes
import re
import threading
import types
from collections.abc import Sequence

import torch

from qfx.engines.migraphx import binding as migraphx_c
from qfx.engines.migraphx.binding import Layout, Program
from qfx.engines.streams import OwnStream
from qfx.errors import EngineFailure, Error


class Runner:
    """A compiled program, which reads PyTorch's memory directly.

    Compiled for a GPU, it has a parameter for each result that it computes, and writes that one
    straight into PyTorch's tensor if the layouts agree. Any other result is copied on the device:
    one that is transposed, an input, a constant, the same as another, or from `ref`.
    """

    def __init__(self, program: Program, inputs: Sequence[str], device: torch.device) -> None:
        self.program, self._device = program, device
        self._stream = OwnStream(device) if device.type == "cuda" else None
        self._lock = threading.Lock()  # A program has one scratch buffer.
        shapes, self._results = program.parameters(), program.result_layouts()
        self._inputs = [(name, shapes.pop(name), i) for i, name in enumerate(inputs)]
        self._plain = [_example(layout).is_contiguous() for layout in self._results]
        self._outputs, self._spare = [], []
        for name, shape in shapes.items():
            example = _example(layout := migraphx_c.layout(shape))
            index = re.search(r"#output_:?(\d+)$", name)
            if index and example.is_contiguous() and self._results[int(index[1])] == layout:
                self._outputs.append((name, shape, int(index[1])))
            else:
                self._spare.append((name, shape, example.untyped_storage().nbytes()))

    def __call__(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        device = self._device
        tensors = [(name, shape, inputs[i]) for name, shape, i in self._inputs]
        for name, shape, i in self._outputs:
            tensors.append((name, shape, outputs[i]))
        for name, shape, size in self._spare:
            tensors.append((name, shape, torch.empty(size, dtype=torch.uint8, device=device)))
        for *_, x in tensors:
            if x.device != device:
                raise Error(f"An input is on {x.device}, not on migraphx's {device}. Move it.")
        with self._lock:
            for name, shape, x in tensors:
                self.program.bind(name.encode(), shape, x.data_ptr())
            if self._stream is None:
                self._run(None, outputs)
                return
            with torch.cuda.device(device), self._stream.after_the_callers() as stream:
                self._run(stream.cuda_stream, outputs)

    def _run(self, stream: int | None, outputs: Sequence[torch.Tensor]) -> None:
        try:
            results = self.program.run(stream)
        except Error as error:
            raise EngineFailure(f"the part that holds it does not run. {error}") from error
        for i, output in enumerate(outputs):
            address = migraphx_c.result_address(results, i)
            if address == output.data_ptr():
                continue
            if self._plain[i] and output.is_cpu:
                ctypes.memmove(output.data_ptr(), address, output.nbytes)
            else:
                _copy(address, self._results[i], output)


def _example(layout: Layout) -> torch.Tensor:
    return torch.empty_strided(layout[0], layout[1], dtype=layout[2], device="meta")


def _copy(address: int, layout: Layout, output: torch.Tensor) -> None:
    """From MIGraphX's memory, on the same device."""
    sizes, strides, dtype = layout
    length = _example(layout).untyped_storage().nbytes()
    if output.is_cpu:
        data = torch.frombuffer((ctypes.c_char * length).from_address(address), dtype=dtype)
    else:
        interface = {"shape": (length,), "typestr": "|u1", "data": (address, False), "version": 2}
        memory = types.SimpleNamespace(__cuda_array_interface__=interface)
        data = torch.as_tensor(memory, device=output.device).view(dtype)
    output.copy_(data.as_strided(sizes, strides) if output.ndim else data[0])
