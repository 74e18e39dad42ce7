"""Saying so if a quantized program is slower than float16 on this GPU."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from qfx.engines import forking
from qfx.engines.wrappers import Program
from qfx.engines.wrappers.checked import is_recording
from qfx.errors import warn
from qfx.ir.edit import add_constant, operand, prune, replace, value_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.layers import known_value

_LEAST_RATIO, _LEAST_SECONDS = 1.1, 1e-4  # So that noise does not warn.


class Raced:
    """The first call also times the program against the part in float16, run by PyTorch.

    A compiler's float16 is faster still, so a program that loses here is surely no gain.

    Args:
        alike: Gives a program what this one has beside its engine, such as replay.
    """

    def __init__(
        self, program: Program, part: GraphModule, engine: str, alike: Callable[[Program], Program]
    ) -> None:
        self.current, self._part, self._engine, self._alike = program, part, engine, alike
        self._due, self.remarks = any(map(qdq.is_qdq, part.graph.nodes)), list[str]()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        outputs = self.current(*inputs)
        if self._due and not is_recording(inputs):
            self._due = False
            with forking.compiling, torch.no_grad():
                self._race(inputs)
        return outputs

    def _race(self, inputs: Sequence[Tensor]) -> None:
        try:
            narrow = _seconds(self._alike(_in_float16(self._part)), inputs)
        except RuntimeError:  # There is no room for it, or PyTorch has such an op in one type only.
            return
        own = _seconds(self.current, inputs)
        if own > max(narrow * _LEAST_RATIO, narrow + _LEAST_SECONDS):
            times = f"{own * 1e3:.2f} ms against {narrow * 1e3:.2f}"
            self.remarks.append(f"slower on this GPU than float16 in PyTorch, at {times}")
            warn(f"{self._engine}'s program is {self.remarks[-1]}. Try `engine='triton'`.")


def _in_float16(part: GraphModule) -> Program:
    graph = GraphModule(part, copy.deepcopy(part.graph))
    types = {getattr(value_of(node), "dtype", None) for node in graph.graph.nodes}
    dtype = torch.bfloat16 if torch.bfloat16 in types else torch.float16
    for node in filter(qdq.is_dequantize, list(graph.graph.nodes)):
        if (weight := known_value(node)) is not None:
            layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
            narrow = weight.to(dtype, memory_format=layout) if weight.ndim > 1 else weight
            replace(node, add_constant(node, "narrow", narrow, buffer=True))
        elif qdq.is_quantize(source := operand(node)):
            replace(node, operand(source))
    prune(graph)
    return torch.autocast("cuda", dtype, cache_enabled=False)(graph.forward)


def _seconds(program: Program, inputs: Sequence[Tensor]) -> float:
    times = []
    for _ in range(9):  # The first few may tune or record.
        start = time.perf_counter()
        program(*inputs)
        torch.cuda.current_stream().synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[4:])
