"""The time from a Q/DQ graph to a TensorRT network and engine. On a GPU, ResNet-18's speed too.

python -m bench.gpu.tensorrt
python -m bench.gpu.tensorrt --speed
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch

import qfx
from bench import data
from bench.coverage import zoo
from bench.gpu import precisions, tensorrt_implicit
from qfx.converters import build
from qfx.engines.plan import specialize
from qfx.engines.tensorrt import profile as tensorrt_profile
from qfx.engines.tensorrt.engine import EngineFile

MODELS = ["resnet18.a1_in1k", "resnet50.a1_in1k", "distilbert"]


def quantized(name: str) -> Any:
    if name in zoo.ARCHITECTURES:
        model, batches = zoo.load(name)
    else:
        model = timm.create_model(name, pretrained=True)
        batches = data.images("calibration", step=25)[0].split(1)
    return qfx.quantize(model, batches, target="tensorrt", effort=0)


def measure(name: str, rounds: int) -> str:
    """`export` refuses a graph with an op that would stay in PyTorch, so each is one network."""
    graph, options = quantized(name), EngineFile()
    dynamic = specialize(graph, None, torch.device("cpu"))
    shapes = [x.shape for x in graph.signature.inputs]
    profile = tensorrt_profile.choose(dynamic, None, shapes, signature=graph.signature)
    built = build(dynamic, options.builder())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.engine"
        steps = [
            lambda: build(dynamic, options.builder()),
            lambda: options.serialize(built, profile),
            lambda: qfx.export(graph, path),
        ]
        times = [[seconds(step) for step in steps] for _ in range(rounds)]
        megabytes = path.stat().st_size / 1e6
    cells = " | ".join(f"{statistics.median(step):.2f} s" for step in zip(*times, strict=True))
    return f"| {name} | {built.network.num_layers} | {cells} | {megabytes:.1f} MB |"


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def with_implicit(model: Any, calibration: torch.Tensor, engine: str) -> dict[str, Callable]:
    found, implicit = (
        precisions.contenders(model, calibration, engine),
        tensorrt_implicit.Implicit(),
    )
    if implicit.available():
        graph = qfx.quantize(model, calibration.split(8), target=tensorrt_implicit.TARGET)
        found["tensorrt implicit int8"] = qfx.lower(graph, engine=implicit, strict=True)
    else:
        print(f"{implicit.trt.__name__} {implicit.trt.__version__} has no implicit int8.\n")
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", action="store_true", help="run ResNet-18, which needs a GPU")
    parser.add_argument("--model", nargs="+", default=MODELS, help="timm's or the zoo's names")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.speed:
        for batch in ("1", "32"):  # Each gets engines that are tuned for it.
            options = ["--engine", "tensorrt", "--model", args.model[0], "--batch", batch]
            precisions.main(options, with_implicit)
        return
    trt = EngineFile().trt
    print(f"{trt.__name__} {trt.__version__}, medians of {args.rounds}\n")
    print("| | layers | graph to network | network to engine | `qfx.export` in all | file |")
    print("| --- " * 6 + "|")
    for name in args.model:
        print(measure(name, args.rounds), flush=True)


if __name__ == "__main__":
    main()
