"""Writing ONNX files, and trying each on the CPU engines as a user would load it."""

import contextlib
import dataclasses
import importlib.util
import io
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnx
import torch
from torch.fx import Node

from qfx.converters import Network, build
from qfx.engines.onnx.builder import OnnxBuilder
from qfx.engines.onnx.cpu import Weights
from qfx.engines.onnx.names import rename
from qfx.engines.onnx.openvino_builder import OpenVinoBuilder
from qfx.engines.verify import unexplained_sqnr
from qfx.errors import Error, summary, warn
from qfx.formats.atomic import replacing
from qfx.ir import conditions, qdq
from qfx.ir.edit import readers, value_of, without_signature
from qfx.ir.grid import Grid
from qfx.ir.module import Module
from qfx.ir.roles import role_of
from qfx.ir.signature import Input
from qfx.ir.state import State

_ENGINES = ("openvino", "onnxruntime")
_ALIGNMENT = 4096  # So that a reader can map each weight.


class _ForBothEngines(OpenVinoBuilder):
    """OpenVINO's forms, but for the one that ONNX Runtime cannot load."""

    scores = OnnxBuilder.scores


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnnxFile:
    """Options of `.onnx` files.

    Attributes:
        verify: Whether the file is run on each CPU engine that is installed, and compared with
            the graph. A warning names an engine that gets it wrong.
        external_data: Whether the weights go in a file of their own, even if 2 GiB holds them.
        data_file: That file's name, in the same folder. By default, the model's with ".data" added.
    """

    verify: bool = True
    external_data: bool = False
    data_file: str = "weights.data"

    dynamic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if Path(self.data_file).name != self.data_file or not self.data_file.strip("."):
            raise Error(f"`data_file` is a file's name with no folder, not {self.data_file!r}.")

    def builder(self) -> OnnxBuilder:
        return OnnxBuilder()

    def write(self, graph: Module, path: Path) -> None:
        # Compilers for NPUs and GPUs match plain Q/DQ patterns, which the workarounds would hide.
        for_openvino = State(graph).engine == "openvino" and not _has_float8(graph)
        builder = _ForBothEngines("ONNX", saturates=False) if for_openvino else self.builder()
        builder.weights_apart = self.external_data
        model = build(graph, builder)
        with contextlib.ExitStack() as drafts:
            locations = []
            if builder.weights:
                data = drafts.enter_context(replacing(path.with_name(self.data_file)))
                locations = _write_apart(model.graph, builder.weights, data)
            rename(model.graph, graph.signature)
            path.write_bytes(model.SerializeToString())
            if self.verify:
                _verify(graph, path)
            if locations:  # An older pair of files has stayed as it was until now.
                for location in locations:
                    location.value = self.data_file
                path.write_bytes(model.SerializeToString())


def _write_apart(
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


def _verify(graph: Module, path: Path) -> None:
    inputs, flat = _made_up_inputs(graph), without_signature(graph)
    try:
        flat(*inputs)
    except (RuntimeError, IndexError) as error:
        warn(f"The file is not checked, as the graph rejects random inputs: {summary(error)}")
        return
    boundary_type = Network(OnnxBuilder()).boundary_type
    np.savez(given := io.BytesIO(), *(x.to(boundary_type(x.dtype)).numpy() for x in inputs))
    for engine in filter(importlib.util.find_spec, _ENGINES[_has_float8(graph) :]):
        # In a process of its own, since an engine's fault may be a crash.
        command = [sys.executable, "-P", str(Path(__file__).with_name("run_file.py"))]
        run = subprocess.run([*command, engine, path], input=given.getvalue(), capture_output=True)
        if run.returncode:
            last = run.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
            problem = "crashes" if run.returncode < 0 else f"fails ({last})"
        else:
            arrays = np.load(io.BytesIO(run.stdout)).values()
            if (sqnr := unexplained_sqnr(flat, inputs, [*map(torch.from_numpy, arrays)])) is None:
                continue
            problem = f"is wrong, at {sqnr:.1f} dB from the graph"
        warn(
            f"On {engine}, the exported file {problem}. Run it on another engine, quantize for "
            "this CPU with target='cpu', or use `qfx.lower`."
        )


def _made_up_inputs(graph: Module) -> list[torch.Tensor]:
    """At the example's shapes, with a batch of two if the graph takes that."""
    declared = graph.signature.inputs
    shapes = [(min(x.shape[0], 2), *x.shape[1:]) if 0 in x.dynamic else x.shape for x in declared]
    if not conditions.hold(graph.signature.conditions, shapes):
        shapes = [x.shape for x in declared]
    generator = torch.Generator().manual_seed(0)

    def draw(node: Node, x: Input, shape: tuple[int, ...]) -> torch.Tensor:
        uniform = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        if not x.dtype.is_floating_point:  # 0 and 1 are valid as tokens, indices and masks.
            return (uniform < 0.8).to(x.dtype)
        low, high = _calibrated_range(node) or (0.0, 1.0)
        return (low + uniform * (high - low)).to(x.dtype)

    return list(map(draw, graph.graph.find_nodes(op="placeholder"), declared, shapes))


def _calibrated_range(node: Node) -> tuple[float, float] | None:
    """The middle half of the first Q's range, since real data is seldom at its ends."""
    for user in readers(node):
        if user.target is qdq.Q and (grid := Grid.of(user)):
            low, high = grid.limits(())
            return float(low) / 2, float(high) / 2
        moves = role_of(user) in ("reshape", "select") and torch.is_tensor(value_of(user))
        if moves and (found := _calibrated_range(user)):
            return found
    return None
