"""Running an ONNX file as a user would, and comparing it with its graph."""

import io
import math
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from qfx.converters import Network
from qfx.engines import precisions, reference
from qfx.engines.onnx.builder import OnnxBuilder
from qfx.engines.verify import Rounding, unexplained_sqnr
from qfx.errors import Error, summary, warn
from qfx.ir.calls import conditions
from qfx.ir.calls.signature import Input
from qfx.ir.edit import readers, value_of
from qfx.ir.module import Module
from qfx.ir.numbers import qdq
from qfx.ir.numbers.grid import Grid
from qfx.ir.roles import role_of
from qfx.ir.state import State


def check(graph: Module, path: Path, ways: Iterable[tuple[str, str]]) -> None:
    """`ways` are pairs of an engine and one of the settings that `run_file.py` has."""
    for ranges in (State(graph).input_ranges, {}):
        try:
            reference.run(graph, inputs := _made_up_inputs(graph, ranges))
            break
        except (RuntimeError, IndexError) as error:
            problem = summary(error)
    else:
        warn(f"The file is not checked, as the graph rejects random inputs: {problem}")
        return
    boundary_type = Network(OnnxBuilder()).boundary_type
    np.savez(given := io.BytesIO(), *(x.to(boundary_type(x.dtype)).numpy() for x in inputs))
    for engine, settings in ways:
        # In a process of its own, since an engine's fault may be a crash.
        command = [sys.executable, "-P", str(Path(__file__).with_name("run_file.py"))]
        command += [engine, settings, str(path)]
        run = subprocess.run(command, input=given.getvalue(), capture_output=True)
        if run.returncode:
            last = run.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
            problem = "crashes" if run.returncode < 0 else f"fails ({last})"
        else:
            outputs = [*map(torch.from_numpy, np.load(io.BytesIO(run.stdout)).values())]
            narrows = (engine, settings) == ("openvino", "default")
            rounding = precisions.as_chosen("bfloat16") if narrows else Rounding()
            sqnr = unexplained_sqnr(graph, inputs, outputs, rounding)
            if sqnr is None or math.isnan(sqnr):
                continue
            problem = f"is wrong, at {sqnr:.1f} dB from the graph"
        raise Error(
            f"The file is not written, because on {engine} it {problem}. Name the other engine "
            "alone in `engines=`, or use `qfx.lower`, which runs in PyTorch what an engine cannot."
        )


def _made_up_inputs(graph: Module, ranges: Mapping[str, tuple[float, float]]) -> list[Tensor]:
    """At the example's shapes, with a batch of two if the graph takes that."""
    declared = graph.signature.inputs
    shapes = [(min(x.shape[0], 2), *x.shape[1:]) if 0 in x.dynamic else x.shape for x in declared]
    if not conditions.hold(graph.signature.conditions, shapes):
        shapes = [x.shape for x in declared]
    generator = torch.Generator().manual_seed(0)

    def draw(node: Node, x: Input, shape: tuple[int, ...]) -> Tensor:
        uniform = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        if x.dtype.is_floating_point:
            low, high = _calibrated_range(node) or ranges.get(x.name, (0.0, 1.0))
        elif (span := ranges.get(x.name)) and span[1] > 1:
            low, high = span
        else:  # 0 and 1 are valid as tokens, indices and masks.
            return (uniform < 0.8).to(x.dtype)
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
