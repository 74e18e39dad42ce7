"""PyTorch against one engine in float32, float16 and int8, timed by device events on a GPU.

python -m bench.gpu.precisions --engine migraphx --model resnet50.a1_in1k --batch 1 8
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import timm
import torch

import qfx
from bench import data
from qfx.engines import get_engine


def seconds_per_call(call: Callable[[], Any], calls: int, device: torch.device) -> float:
    if device.type != "cuda":
        time.sleep(0.05)  # The previous contender's threads are still spinning.
        begin = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - begin) / calls
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls


def contenders(model: Any, calibration: torch.Tensor, engine: str) -> dict[str, Callable]:
    """Each takes and returns float32."""
    found = {"PyTorch float32": model}
    if calibration.is_cuda:
        half = copy.deepcopy(model).half()
        found["PyTorch float16"] = lambda x: half(x.half()).float()
    target = engine if engine in ("migraphx", "tensorrt") else "cpu"
    graphs = {
        "": qfx.capture(model, calibration[:1]),
        "int8 and ": qfx.quantize(model, calibration.split(8), target=target),
    }
    for prefix, graph in graphs.items():
        found[f"{engine} {prefix}float32"] = qfx.lower(graph, engine=engine, strict=True)
        if target != "cpu":  # The CPU engines have no float16.
            narrow = qfx.lower(graph, engine=engine, strict=True, precision="float16")
            found[f"{engine} {prefix}float16"] = narrow
    return found


@torch.no_grad()
def main(argv: list[str] | None = None, contenders: Callable = contenders) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="migraphx")
    parser.add_argument("--model", default="resnet50.a1_in1k", help="a timm name")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--size", type=int, default=224, help="the images' side")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--calls", type=int, default=20, help="in each round")
    args = parser.parse_args(argv)

    device = get_engine(args.engine, {}).device()
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(args.model, pretrained=True).eval().to(device)
    norm = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    seen, unseen = (
        torch.nn.functional.interpolate(data.images(split, norm, step)[0], args.size, mode="area")
        for split, step in (("calibration", 3), ("eval", 15))
    )
    runs = contenders(model, seen.to(device), args.engine)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(f"{args.model} at {args.size} × {args.size}, on {where}\n")
    print("| batch | | ms | speed against PyTorch float32 | SQNR, dB |\n" + "| --- " * 5 + "|")
    for batch in args.batch:
        x = unseen[torch.arange(batch) % len(unseen)].to(device)
        results = {name: run(x).double() for name, run in runs.items()}  # This compiles.
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(args.rounds):
            for name, run in runs.items():
                times[name].append(seconds_per_call(lambda r=run, x=x: r(x), args.calls, device))
        exact, base = results["PyTorch float32"], statistics.median(times["PyTorch float32"])
        for name, result in results.items():
            median = statistics.median(times[name])
            sqnr = 20 * torch.log10(exact.norm() / (exact - result).norm())
            print(f"| {batch} | {name} | {median * 1e3:.2f} | {base / median:.3g}× | {sqnr:.1f} |")


if __name__ == "__main__":
    main()
