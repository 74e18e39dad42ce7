"""Each real architecture on each engine: the share in int8, what is left to PyTorch, and the SQNR.

    python -m bench.coverage.architectures [NAME …] > table.md

The CPU engines run the model, and their share is counted from the kernels that they chose. For
MIGraphX and TensorRT the real builders say what they take, and without a GPU the share and the
SQNR are those of the Q/DQ graph.
"""

import argparse
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch

import qfx
from bench.coverage import zoo
from qfx.capturing.varying import with_capture
from qfx.data.batches import Batches
from qfx.drivers.recipes import Recipe
from qfx.engines import Engine, get_engine
from qfx.ir.calls.tree import tensors_in

ENGINES = {"cpu": ("openvino", "onnxruntime"), "migraphx": ("migraphx",), "tensorrt": ("tensorrt",)}


def _engine(name: str) -> tuple[Engine, bool]:
    """The engine, and whether it can run a model here."""
    engine = get_engine(name, {})
    if name in ENGINES["cpu"] or torch.cuda.is_available():
        return engine, True
    return type(name, (type(engine),), {"device": lambda _: torch.device("cpu")})(), False


def _sqnr(expected: Any, actual: Any) -> float:
    a, b = (tensors_in(x)[0].double() for x in (expected, actual))
    return float(10 * torch.log10(a.square().sum() / (a - b).square().sum()))


def _cells(name: str, small: bool, targets: list[str]) -> Iterator[str]:
    model, data = zoo.load(name, small=small)
    batches, [unseen] = Batches(data[:-1], model), Batches(data[-1:], model)
    expected = unseen(model)
    # What `qfx.quantize(model, data, target=…)` does, with one capture for all the targets.
    graph = with_capture(model, batches, None, lambda graph: graph)
    for target in targets:
        quantized = Recipe(qfx.get_target(target), 1, True, None).run(graph, batches, ())
        for engine in ENGINES[target]:
            try:
                chosen, runs = _engine(engine)
            except qfx.Error as error:
                print(error, file=sys.stderr)
                yield "not installed"
                continue
            lowered = qfx.lower(quantized, engine=chosen)
            sqnr = _sqnr(expected, unseen(lowered if runs else quantized))
            report = qfx.inspect(lowered)  # After the run, which may leave a part to PyTorch.
            share = report.executed_int8_share if target == "cpu" else report.int8_share
            yield f"{share:.1%}, {len(report.in_pytorch)}, {report.partitions}, {sqnr:.1f} dB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(zoo.ARCHITECTURES))
    parser.add_argument("--small", action="store_true", help="shrunken models, on noise")
    parser.add_argument("--targets", nargs="+", choices=ENGINES, default=list(ENGINES))
    options = parser.parse_args()
    warnings.simplefilter("ignore", qfx.Warning)  # The table says the same.
    columns = [engine for target in options.targets for engine in ENGINES[target]]
    print(f"| int8, in PyTorch, partitions, SQNR | {' | '.join(columns)} |")
    print("| --- " * (len(columns) + 1) + "|")
    with torch.no_grad():
        for name in options.names or zoo.ARCHITECTURES:
            cells = _cells(name, options.small, options.targets)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
