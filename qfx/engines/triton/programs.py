"""From a part to the program that runs it in one precision."""

import copy
import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qfx import passes
from qfx.converters.table import shape_of
from qfx.engines.sizes import Guards
from qfx.engines.triton import inductor, ops
from qfx.engines.triton.gpu import Gpu
from qfx.engines.triton.layouts import lay_out
from qfx.engines.triton.library import Library
from qfx.engines.wrappers import Program
from qfx.engines.wrappers.by_shape import Takes
from qfx.engines.wrappers.checked import is_recording
from qfx.errors import EngineFailure, Error, progress, summary
from qfx.ir.analysis.shapes import inferred
from qfx.ir.edit import add_call, results_of, value_of
from qfx.ir.numbers.layers import compressed_layers
from qfx.passes.fuse.recode import recode, without_negative_zero


def fused_graph(part: GraphModule, gpu: Gpu, precision: torch.dtype) -> GraphModule:
    """A copy in which each kernel is one op. It shares the weights that keep their layout."""
    graph = GraphModule(part, copy.deepcopy(part.graph))
    if torch.float8_e4m3fnuz in gpu.formats:
        recode(graph, without_negative_zero)
    steps = [passes.HoistQuantize(), passes.KeepNaN(floats=bool(compressed_layers(graph)))]
    steps += [passes.FuseLayers(), passes.JoinLayers(), passes.FuseAttention(), passes.FuseNorms()]
    if precision != torch.float32:
        steps.append(passes.NarrowFloats(precision))
    for step in steps:
        step(graph)
    end = graph.graph.output_node()
    for x in filter(lambda x: torch.is_tensor(value_of(x)), end.all_input_nodes):
        dense = add_call(end, torch.ops.aten.contiguous.default, x)  # And not channels last.
        end.replace_input_with(x, inferred(dense, x))
    lay_out(graph)
    return graph


def _is_empty(node: Node) -> bool:
    return torch.is_tensor(x := value_of(node)) and 0 in shape_of(x)


class Compiler:
    """Makes the programs of a part in one precision. They share one fused graph and its kernels."""

    def __init__(
        self,
        part: GraphModule,
        device: torch.device,
        precision: torch.dtype,
        inductor: bool,
        tune: bool,
    ) -> None:
        self._part, self._device = part, device
        self._precision, self._inductor, self._tune = precision, inductor, tune

    @functools.cached_property
    def _graph(self) -> GraphModule:
        return fused_graph(self._part, Gpu.of(self._device), self._precision)

    @functools.cached_property
    def _library(self) -> Library:
        return Library(self._graph, self._device, self._tune)

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Program, Takes]:
        if all(map(_is_empty, results_of(self._part))):
            return self._part.forward, Guards.of(
                self._part
            ).hold_for  # There is nothing to compute.
        if is_recording(inputs):
            raise Error(
                "The triton engine cannot compile while a CUDA graph is being recorded. "
                "Call the model once with these shapes before."
            )
        progress.info("Compiling in %s", self._precision)
        try:
            with torch.inference_mode(False), torch.no_grad(), self._library.compiling():
                if self._inductor and inputs:
                    run, guards = inductor.compiled(self._graph, inputs)
                else:
                    run, guards = self._graph.forward, Guards.of(self._graph)
        except (Error, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Two compilers, which fail in many ways.
            raise EngineFailure(
                f"triton could not compile the part that holds it: {summary(error)}"
            ) from error
        if self._device.type == "cuda":  # Other streams may read the weights that were laid out.
            torch.cuda.current_stream(self._device).synchronize()
        return functools.partial(self._run, run), guards.hold_for

    def _run(self, run: Program, *inputs: Tensor) -> Sequence[Tensor]:
        token = ops.launcher.set(self._library.launch)
        try:
            with torch.no_grad():
                return run(*[x.contiguous() for x in inputs])
        finally:
            self._library.tunes = False
            ops.launcher.reset(token)
