"""qfx beside its peers on the CPU: time to a model, accuracy and latency.

    python -m bench.speed --models resnet50

Each stage adds to results.json in the work folder, so stages can be run one at a time.
"""

import argparse
import compileall
import functools
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch

from bench.memory import peak
from bench.models import MODELS, batches, sqnr
from bench.speed import kernels, tables
from bench.speed.contenders import CONTENDERS

BATCHES = (1, 8)


def record(work: Path, model: str, contender: str, **facts: object) -> None:
    path = work / model / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    results.setdefault(contender, {}).update(facts)
    path.write_text(json.dumps(results, indent=1))
    print(model, contender, facts, file=sys.stderr)


def make_here(options: argparse.Namespace, name: str, contenders: list[str]) -> None:
    """From the loaded model and data to the first result, with the tool's own imports."""
    [contender], entry = contenders, MODELS[name]
    model, data = entry.module(), entry.load("calibration", 1)[0]
    file = options.work / name / CONTENDERS[contender].file
    start = time.perf_counter()
    run, save = CONTENDERS[contender].make(model, data, entry.transformer, file)
    run(*(x[:1].clone() for x in data))
    seconds = time.perf_counter() - start
    memory = peak()
    save()
    weights = file.with_suffix(".bin") if file.suffix == ".xml" else file
    print(json.dumps([seconds, memory, weights.stat().st_size]))


def make(options: argparse.Namespace, name: str, contenders: list[str]) -> None:
    # pip compiles each peer's bytecode when it installs, but not that of an editable qfx.
    compileall.compile_dir(Path(__file__).parents[2] / "qfx", quiet=1)
    runs: dict[str, list] = {c: [] for c in contenders if CONTENDERS[c].make}
    for contender in list(runs) * options.repeats:
        command = [sys.executable, "-m", "bench.speed", "--stages", "make_here", "--work"]
        command += [options.work, "--models", name, "--contenders", contender]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            record(options.work, name, contender, failure=run.stderr[-2000:])
            continue
        runs[contender].append(json.loads(run.stdout.splitlines()[-1]))
        seconds, memory, size = zip(*runs[contender], strict=True)
        record(options.work, name, contender, seconds=seconds, memory=max(memory), size=size[0])


def _made(options: argparse.Namespace, name: str, contenders: list[str]) -> dict[str, Path]:
    files = {c: options.work / name / CONTENDERS[c].file for c in contenders}
    return {c: file for c, file in files.items() if file.exists() or CONTENDERS[c].kind == "float"}


def accuracy(options: argparse.Namespace, name: str, contenders: list[str]) -> None:
    entry = MODELS[name]
    if not entry.trained:
        return
    model, (samples, labels) = entry.module(), entry.load("eval", options.every)
    kept = options.work / name / f"float-{options.every}.pt"
    if not kept.exists():
        torch.save(torch.cat([model(*batch) for batch in batches(samples, 4)]), kept)
    expected, singles = torch.load(kept), batches(samples, 1)
    for contender, file in _made(options, name, contenders).items():
        logits = expected
        if CONTENDERS[contender].kind != "float":
            run = CONTENDERS[contender].start(model, file, singles[0])
            logits = torch.cat([torch.as_tensor(run(*one)).clone() for one in singles])
        elif contender != "pytorch":
            continue
        top1 = float((logits.argmax(1) == labels).double().mean())
        quality = {} if logits is expected else {"sqnr": sqnr(expected, logits)}
        record(options.work, name, contender, top1=top1, samples=len(labels), **quality)


def latency(options: argparse.Namespace, name: str, contenders: list[str]) -> None:
    from qfx.engines.timing import interleaved

    model, samples = MODELS[name].module(), MODELS[name].load("calibration", 12)[0]
    # Rounding the weights in another way changes no op, so effort 2 is as fast as effort 1.
    files = _made(options, name, [c for c in contenders if c != "qfx-effort2"])
    for size in options.batches:
        example = tuple(x[:size].clone() for x in samples)
        calls = {
            c: functools.partial(CONTENDERS[c].start(model, file, example), *example)
            for c, file in files.items()
        }
        if size == 1 and "qfx" in files:
            calls["peak"] = kernels.peak(options.work)
            record(options.work, name, "qfx", **kernels.profile(files["qfx"], example))
        for call in (*calls.values(), *calls.values()):
            call()
        for contender, times in interleaved(calls, rounds=options.rounds, seconds=0.1).items():
            record(options.work, name, contender, **{f"latency{size}": times})
    record(options.work, name, "pytorch", cpu=tables.cpu_name())


def main() -> None:
    stages = {f.__name__: f for f in (make, accuracy, latency, make_here)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--stages", nargs="*", choices=stages, default=list(stages)[:3])
    parser.add_argument("--batches", nargs="+", type=int, choices=BATCHES, default=BATCHES)
    parser.add_argument("--rounds", type=int, default=21, help="of latency")
    parser.add_argument("--repeats", type=int, default=1, help="of the time to a model")
    parser.add_argument("--every", type=int, default=1, help="evaluate on every Nth sample")
    parser.add_argument("--work", type=Path, default=Path("build/bench"))
    parser.add_argument("--chart", type=Path, help="write an SVG chart of the latencies here")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    for name in options.models:
        (options.work / name).mkdir(parents=True, exist_ok=True)
        kinds = (None, MODELS[name].transformer)
        contenders = [c for c in options.contenders if CONTENDERS[c].transformers in kinds]
        for stage in options.stages:
            stages[stage](options, name, contenders)
    if "make_here" not in options.stages:
        results = {
            m: json.loads((options.work / m / "results.json").read_text()) for m in options.models
        }
        print(tables.markdown(results))
        if options.chart:
            tables.chart(results, options.chart)


if __name__ == "__main__":
    main()
