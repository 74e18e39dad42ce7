"""Results a second with several callers, beside OpenVINO's own asynchronous queue on NNCF's model.

python -m bench.speed --stages make --contenders nncf qfx
python -m bench.speed.serving [NAME …]
"""

import argparse
import concurrent.futures
import statistics
from collections.abc import Callable
from pathlib import Path

import openvino
import torch

import qfx
from bench.models import MODELS, Samples
from bench.speed.contenders import CONTENDERS
from bench.speed.tables import cpu_name, gain
from qfx.engines.timing import interleaved


def threaded(file: Path, example: Samples, callers: int, calls: int) -> Callable[[], None]:
    fast = qfx.lower(qfx.load(file), strict=True)
    pool = concurrent.futures.ThreadPoolExecutor(callers)

    def serve() -> None:
        list(pool.map(lambda _: fast(*example), range(calls)))

    fast(*example)
    list(pool.map(lambda _: fast(*example), range(32)))
    fast.wait()
    return serve


def queued(file: Path, example: Samples, callers: int, calls: int) -> Callable[[], None]:
    model = (core := openvino.Core()).read_model(file)
    model.reshape({i: list(x.shape) for i, x in enumerate(example)})
    config = {"PERFORMANCE_HINT": "THROUGHPUT", "PERFORMANCE_HINT_NUM_REQUESTS": callers}
    queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", config), callers)

    def serve() -> None:
        for _ in range(calls):
            queue.start_async([x.numpy() for x in example], share_inputs=True)
        queue.wait_all()

    return serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--callers", type=int, default=4)
    parser.add_argument("--calls", type=int, default=32, help="in each round")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--work", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    print(f"{cpu_name()}\n\n| | NNCF | qfx | ratio, quartiles |\n{'| --- ' * 4}|")
    for name in options.names or MODELS:
        example = tuple(x[:1].clone() for x in MODELS[name].load("calibration", 100)[0])
        load = example, options.callers, options.calls
        calls = {
            contender: start(options.work / name / CONTENDERS[contender].file, *load)
            for contender, start in (("nncf", queued), ("qfx", threaded))
        }
        theirs, own = interleaved(calls, rounds=options.rounds).values()
        rates = " | ".join(f"{options.calls / statistics.median(x):.1f}" for x in (theirs, own))
        print(f"| {name} | {rates} | {gain(own, theirs)} |", flush=True)


if __name__ == "__main__":
    main()
