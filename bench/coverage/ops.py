"""The share of core ATen, and of the float32 ops in PyTorch's `OpInfo` database, that engines run.

    python -m bench.coverage.ops [NAME ...] [--engines openvino onnxruntime] [--results FILE]
    .ci/migraphx python -m bench.coverage.ops --engines migraphx

A name is an `OpInfo`'s, or a core overload such as aten.add.Tensor. With `--results`, a run goes
on from where the last one stopped.
"""

import argparse
import collections
import json
from pathlib import Path

from bench.coverage import core_aten, operators
from bench.coverage.operators import CRASH, RUNS, WRONG
from qfx.engines import Engine, get_engine

TOGETHER = 24
BEYOND = ("random", "does not compute in", "not captured", "depends on the data", "cannot be given")
"""In these reasons, the op is no function of float32 tensors whose shapes are known."""


def engine_of(name: str) -> Engine:
    if name == "tensorrt":
        from tests.engines.tensorrt_engines import ReadBack

        return ReadBack()
    return get_engine(name, {"target": "ref"} if name == "migraphx" else {"verify": False})


def measure(ops: dict[str, list[operators.Sample]], engines: dict[str, Engine]) -> dict:
    """How many samples had each outcome. Those with an empty tensor count only if they go wrong."""
    counts = {(op, engine): collections.Counter() for op in ops for engine in engines}
    pairs = [(op, sample) for op in ops for sample in ops[op]]
    for start in range(0, len(pairs), TOGETHER):
        names, samples = zip(*pairs[start : start + TOGETHER], strict=True)
        for engine, found in operators.outcomes(samples, engines).items():
            for op, sample, outcome in zip(names, samples, found, strict=True):
                if not sample.is_empty or outcome.startswith((WRONG, CRASH)):
                    counts[op, engine][outcome] += 1
    return counts


def report(results: dict[tuple[str, str], dict[str, int]]) -> None:
    for engine in dict.fromkeys(engine for _, engine in results):
        for core in (True, False):
            ops = {op: x for (op, e), x in results.items() if e == engine and is_core(op) == core}
            if not ops:
                continue
            for op, counts in ops.items():
                if set(counts) != {RUNS}:
                    faults = [x for x in counts if x.startswith((WRONG, CRASH))]
                    why = next(iter(faults or set(counts) - {RUNS}), "it has no sample")
                    print(f"  {op}: {counts.get(RUNS, 0)} of {sum(counts.values())}: {why}")
            whole = sum(set(counts) == {RUNS} for counts in ops.values())
            within = sum(
                bool(x) and not any(y in " ".join(x) for y in BEYOND) for x in ops.values()
            )
            total = sum(map(collections.Counter, ops.values()), collections.Counter())
            wrong, crashes = (
                sum(n for x, n in total.items() if x.startswith(kind)) for kind in (WRONG, CRASH)
            )
            print(
                f"{engine}, {'core ATen' if core else 'OpInfo'}: {whole} of {len(ops)} ops "
                f"({whole / len(ops):.1%}), or of {within} within reach, "
                f"{total[RUNS]} of {total.total()} samples, "
                f"{wrong} wrong, {crashes} crashes"
            )


def is_core(name: str) -> bool:
    return name.startswith("aten.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--engines", nargs="+", default=["openvino", "onnxruntime"])
    parser.add_argument("--most", type=int, help="samples of one op, drawn with a fixed seed")
    parser.add_argument("--results", type=Path)
    options = parser.parse_args()
    lines = (
        options.results.read_text().splitlines()
        if options.results and options.results.exists()
        else []
    )
    results = {(op, engine): counts for op, engine, counts in map(json.loads, lines)}
    names, core = options.names or [*operators.database(), *core_aten.overloads()], {}
    engines, pending = {x: engine_of(x) for x in options.engines}, {}
    left = [name for name in names if any((name, x) not in results for x in engines)]
    for name in left:
        if is_core(name):
            core = core or core_aten.samples()
            pending[name] = core[name][: options.most]
        else:
            pending[name] = operators.samples_of(name, options.most)
        if name == left[-1] or sum(map(len, pending.values())) >= TOGETHER:
            results |= (found := measure(pending, engines))
            pending = {}
            if options.results:
                with options.results.open("a") as file:
                    file.writelines(json.dumps([*key, found[key]]) + "\n" for key in found)
    report({(name, x): results[name, x] for x in options.engines for name in names})


if __name__ == "__main__":
    main()
