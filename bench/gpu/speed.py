"""The triton engine beside Inductor's float16 and torchao, as plain calls on a GPU.

    python -m bench.gpu.speed --models resnet50 --batches 1 64

Each model and batch size has a process. They compile side by side, and are then timed one by one.
"""

import argparse
import copy
import functools
import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch._inductor.config
from torch import nn

import qfx
from bench.gpu.models import MODELS
from bench.gpu.precisions import seconds_per_call
from bench.models import sqnr
from qfx.engines.timing import interleaved
from qfx.engines.triton.gpu import Gpu

Call = Callable[[], torch.Tensor]
FLOAT16 = ("float16", "float16 frozen")


def replayed(model: nn.Module, x: torch.Tensor, freezing: bool) -> Call:
    """A peer at its best: compiled for one shape, in a CUDA graph whose result is not copied."""
    compiled = torch.compile(model, dynamic=False, options={"freezing": freezing})
    own, graph = x.clone(), torch.cuda.CUDAGraph()
    with torch._inductor.config.patch(freezing=freezing):
        for _ in range(3):
            compiled(own)
        with torch.cuda.graph(graph):
            result = compiled(own)

    def call(keep: object = compiled) -> torch.Tensor:
        own.copy_(x)
        graph.replay()
        return result

    return call


def peers(model: nn.Module, x: torch.Tensor, transformer: bool, float8: bool) -> dict[str, Call]:
    def narrow(dtype: torch.dtype) -> tuple[nn.Module, torch.Tensor]:
        layout = torch.preserve_format if transformer else torch.channels_last
        own = x.to(dtype, memory_format=layout) if x.is_floating_point() else x
        return copy.deepcopy(model).to(dtype, memory_format=layout), own

    found = {name: replayed(*narrow(torch.float16), "frozen" in name) for name in FLOAT16}
    if float8 and importlib.util.find_spec("torchao"):
        from torchao import quantization

        theirs, own = narrow(torch.bfloat16)
        quantization.quantize_(theirs, quantization.Float8DynamicActivationFloat8WeightConfig())
        found["torchao FP8"] = replayed(theirs, own, freezing=False)
    return found


@torch.no_grad()
def race(name: str, batch: int, ready: Any, turn: Any) -> list[str]:
    try:
        entry = MODELS[name]
        model, x = entry.module(), entry.sample(batch)
        calls, float8 = {}, entry.transformer and len(Gpu.of(x.device).formats) > 1
        for target in ("gpu", "gpu-fp8") if float8 else ("gpu",):
            fast = qfx.lower(qfx.quantize(model, entry.calibration(), target=target), strict=True)
            calls[f"qfx {target}"] = functools.partial(fast, x)
            for _ in range(3):
                fast(x)
        torch.backends.cudnn.benchmark = True
        calls |= peers(model, x, entry.transformer, float8)
        torch.cuda.empty_cache()
    finally:
        ready.wait()
    with turn:
        times: dict[str, list[float]] = {contender: [] for contender in calls}
        for _ in range(9):
            for contender, call in calls.items():
                call()
                times[contender].append(seconds_per_call(call, 20 if batch < 32 else 10, x.device))
        alone = interleaved(calls, rounds=3, seconds=0.02)
        expected = model(x)
        errors = {contender: sqnr(expected, call()) for contender, call in calls.items()}
    base = min((times[contender] for contender in FLOAT16), key=statistics.median)
    waited = min(statistics.median(alone[contender]) for contender in FLOAT16)
    rows = []
    for contender, own in times.items():
        low, gain, high = statistics.quantiles(a / b for a, b in zip(base, own, strict=True))
        cells = [name, batch, contender, f"{statistics.median(own) * 1e3:.3f}"]
        cells += [f"{gain:.2f}× ({low:.2f}–{high:.2f})"]
        cells += [
            f"{waited / statistics.median(alone[contender]):.2f}×",
            f"{errors[contender]:.1f}",
        ]
        rows.append(f"| {' | '.join(map(str, cells))} |")
    return rows


@torch.no_grad()
def first_result(name: str, folder: str) -> float:
    """From the quantized graph to its first result, with the engine's imports and its check."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = folder
    entry = MODELS[name]
    graph = qfx.quantize(entry.module(), entry.calibration(), target="gpu")
    start = time.perf_counter()
    qfx.lower(graph, strict=True)(entry.sample(8)).cpu()
    return time.perf_counter() - start


def one_core() -> None:
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 8, 64])
    parser.add_argument(
        "--first",
        nargs="*",
        choices=MODELS,
        default=list(MODELS)[:3],
        help="also time these models' first result",
    )
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    if jobs := [(name, batch) for name in options.models for batch in options.batches]:
        print("| model | batch | | ms | over float16 | waiting for each call | SQNR, dB |")
        print("| --- " * 7 + "|")
        with spawn.Manager() as shared, spawn.Pool(len(jobs), one_core) as pool:
            ready, turn = shared.Barrier(len(jobs)), shared.Lock()
            for result in [pool.apply_async(race, (*job, ready, turn)) for job in jobs]:
                try:
                    print(*result.get(), sep="\n", flush=True)
                except Exception:  # The other rows took minutes.
                    traceback.print_exc()
    for name in options.first:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
        ):
            cold, warm = (fresh.submit(first_result, name, folder).result() for _ in range(2))
        print(f"\n{name}: the first result takes {cold:.1f} s, and {warm:.1f} s from the cache")


if __name__ == "__main__":
    main()
