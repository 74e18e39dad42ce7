"""Writing ONNX files that are right on the engines that they are for, with default settings."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import onnx

from qfx.converters import build
from qfx.engines.onnx import file_check
from qfx.engines.onnx.builder import OnnxBuilder
from qfx.engines.onnx.cpu import Weights
from qfx.engines.onnx.file_builder import ForBothEngines
from qfx.engines.onnx.names import rename
from qfx.engines.onnx.onnxruntime_builder import OnnxRuntimeBuilder
from qfx.errors import Error, warn
from qfx.formats.atomic import replacing
from qfx.ir.module import Module
from qfx.ir.numbers import qdq
from qfx.ir.numbers.target import CPU_ENGINES
from qfx.ir.state import State
from qfx.targets import host_saturates

_ALIGNMENT = 4096  # So that a reader can map each weight.


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnnxFile:
    """Options of `.onnx` files.

    Attributes:
        engines: The CPU engines that the file is for. By default, both if the graph's own engine is
            OpenVINO. A graph for a GPU or an NPU keeps the plain form that their compilers match.
        vnni: Whether the file will only run on CPUs whose int8 kernels do not saturate.
        verify: Whether the file is first run on those engines, and compared with the graph.
        external_data: Whether the weights go in a file of their own, even if 2 GiB holds them.
        data_file: That file's name, in the same folder. By default, the model's with ".data" added.
    """

    engines: Sequence[str] | None = None
    vnni: bool = False
    verify: bool = True
    external_data: bool = False
    data_file: str = "weights.data"

    dynamic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if Path(self.data_file).name != self.data_file or not self.data_file.strip("."):
            raise Error(f"`data_file` is a file's name with no folder, not {self.data_file!r}.")
        if self.engines is not None and not (self.engines and {*self.engines} <= {*CPU_ENGINES}):
            raise Error(
                f"`engines` is a list of some of {list(CPU_ENGINES)}, not {self.engines!r}."
            )

    def builder(self) -> OnnxBuilder:
        return OnnxBuilder()

    def _engines(self, graph: Module) -> Sequence[str]:
        state = State(graph)
        if self.engines or _has_float8(graph) or (state.rules.every_op):
            return self.engines or ()
        return {"openvino": CPU_ENGINES, "onnxruntime": ("onnxruntime",)}.get(state.engine, ())

    def _builder(self, graph: Module) -> OnnxBuilder:
        if "openvino" in self._engines(graph):
            return ForBothEngines(self.vnni)
        return OnnxRuntimeBuilder("ONNX", not self.vnni) if self._engines(graph) else self.builder()

    def _ways(self, graph: Module) -> Iterator[tuple[str, str]]:
        """A file for another machine is read op by op, as the standard defines each."""
        engines = () if self.vnni and host_saturates() else self._engines(graph)
        for engine in filter(importlib.util.find_spec, engines or ["onnxruntime"]):
            if engine == "openvino":  # Its default is bfloat16 on some CPUs, which hides much.
                yield engine, "float32"
            yield engine, "default" if engines else "as written"

    def write(self, graph: Module, path: Path) -> None:
        builder = self._builder(graph)
        builder.weights_apart = self.external_data
        model = build(graph, builder)
        if isinstance(builder, ForBothEngines) and (slow := list(builder.float_layers)):
            warn(
                f"In this file, {len(slow)} layers such as {slow[0]} compute in float, since their "
                "weights would saturate a CPU without VNNI. Quantize with `target='cpu'`, or pass "
                "`vnni=True` if the file is for no such CPU."
            )
        with contextlib.ExitStack() as drafts:
            locations = []
            if builder.weights:
                data = drafts.enter_context(replacing(path.with_name(self.data_file)))
                locations = write_apart(model.graph, builder.weights, data)
            rename(model.graph, graph.signature)
            path.write_bytes(model.SerializeToString())
            if self.verify:
                file_check.check(graph, path, self._ways(graph))
            if locations:  # An older pair of files has stayed as it was until now.
                for location in locations:
                    location.value = self.data_file
                path.write_bytes(model.SerializeToString())


def write_apart(
    graph: onnx.GraphProto, weights: Weights, path: Path
) -> list[onnx.StringStringEntryProto]:
    """Write the weights one by one, and return the entries that name their file."""
    types, locations = {x.name: x.type.tensor_type for x in graph.value_info}, []
    with path.open("wb") as file:
        for name, x in weights.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            shape = [size.dim_value for size in types[name].shape.dim]
            tensor = graph.initializer.add(name=name, data_type=types[name].elem_type, dims=shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            locations.append(tensor.external_data.add(key="location", value=path.name))
            tensor.external_data.add(key="offset", value=str(file.tell()))
            tensor.external_data.add(key="length", value=str(x.nbytes))
            file.write(x.contiguous().numpy().data)
    del graph.value_info[:]
    return locations


def _has_float8(graph: Module) -> bool:
    """OpenVINO refuses some FP8 types, and does not round to the others."""
    return any(qdq.is_qdq(x) and not qdq.format_in(x).integer for x in graph.graph.nodes)
