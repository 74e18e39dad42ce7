"""What a call costs beyond the engine's own work, on int8 ResNet-50.

python -m bench.speed.overhead --backend qfx_migraphx --size 32

It covers the checks of the inputs, the allocation of results, the binding of arguments and, through
`torch.compile`, Dynamo's guards and the check of the weights. A CPU engine's work pushes all that
out of the CPU's caches, which a GPU's does not. So it is measured both between real runs, and with
the engine's work left out.
"""

import argparse
import statistics
import time
from typing import Any
from unittest import mock

import torch
import torchvision
from openvino import InferRequest

import qfx
from qfx.engines.migraphx import binding as migraphx_c


class Stopwatch:
    """Times an engine's entry point, or with `skip` returns its last result again."""

    def __init__(self, function: Any) -> None:
        self.function, self.seconds, self.skip, self.result = function, 0.0, False, None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        if not self.skip:
            self.result = self.function(*args, **kwargs)
        self.seconds += time.perf_counter() - start
        return self.result


def watch(backend: str) -> Stopwatch:
    if backend != "qfx_migraphx":
        stopwatch = Stopwatch(InferRequest.infer)
        mock.patch.object(InferRequest, "infer", lambda *a, **k: stopwatch(*a, **k)).start()
        return stopwatch
    stopwatch = Stopwatch(handle := migraphx_c.Handle)

    def make(kind: str, *args: Any, **kwargs: Any) -> Any:
        return (stopwatch if kind == "arguments" else handle)(kind, *args, **kwargs)  # A run.

    mock.patch.object(migraphx_c, "Handle", make).start()
    return stopwatch


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["lower", "qfx", "qfx_migraphx"], default="lower")
    parser.add_argument("--size", type=int, default=224, help="the images' side")
    parser.add_argument("--calls", type=int, default=50, help="of real runs")
    args = parser.parse_args()

    x = torch.randn(1, 3, args.size, args.size)
    target = "migraphx" if args.backend == "qfx_migraphx" else "cpu"
    graph = qfx.quantize(torchvision.models.resnet50(), x, target=target, effort=0)
    if target != "cpu" and torch.cuda.is_available():
        graph, x = graph.cuda(), x.cuda()
    compiled = args.backend != "lower"
    fast = torch.compile(graph, backend=args.backend) if compiled else qfx.lower(graph)
    stopwatch = watch(args.backend)
    fast(x)
    for label, calls in (("between real runs", args.calls), ("with the work left out", 2000)):
        times = []
        for _ in range(calls):
            stopwatch.seconds, start = 0.0, time.perf_counter()
            fast(x)
            times.append(time.perf_counter() - start - stopwatch.seconds)
        print(f"{args.backend}, {label}: {statistics.median(times) * 1e3:.3f} ms a call")
        stopwatch.skip = True
        time.sleep(0.5)  # The engine's threads are still spinning.
    if not compiled:
        return
    result = (fast(x),)
    idle, times = torch.compile(graph, backend=lambda *_: lambda *_: result), []
    for _ in range(2000):
        start = time.perf_counter()
        idle(x)
        times.append(time.perf_counter() - start)
    print(f"a backend that does nothing: {statistics.median(times) * 1e3:.3f} ms a call")


if __name__ == "__main__":
    main()
