"""What each recovery pass adds, as the SQNR of the logits on OpenVINO.

python -m bench.accuracy.recovery --models resnet18
"""

import argparse
import copy
import dataclasses

import torch

import qfx
from bench.models import MODELS, batches, sqnr
from qfx import passes as P
from qfx.drivers import recipes
from qfx.observers import MSE, Percentile
from qfx.passes.base import observers


def with_ranges(prepared, kind):
    """A copy whose activations get other ranges, from the same counts. None is min and max."""
    graph = copy.deepcopy(prepared)
    for observer in (one for one in observers(graph) if isinstance(one, MSE)):
        ends = observer.low, observer.high
        if kind is Percentile:
            other = Percentile(observer.spec)
            other.merge(observer)
            ends = other.range()
        observer.range = lambda ends=ends: ends
    return graph


def variants(graph, data, transformer):
    """Each step keeps the last, apart from the percentile and the per-tensor ones."""
    target = qfx.get_target("cpu")

    def run(graph, *steps):
        return qfx.Pipeline(steps)(graph).graph_module

    def calibrated(target, *early, equalize=False):
        steps = [*recipes.rewrites(target, equalize=equalize), P.Annotate(target), *early]
        steps += [P.ShareObservers(), P.InsertObservers(), P.ClipRanges(), P.Calibrate(data)]
        return run(graph, *steps)

    prepared = calibrated(target)
    yield "min and max", with_ranges(prepared, None)
    yield "percentile", with_ranges(prepared, Percentile)
    yield "ClipRanges", prepared
    yield "SmoothQuant", (prepared := calibrated(target, P.SmoothQuant(data)))
    yield "CorrectBias", run(prepared, P.CorrectBias(data))
    yield (
        "first layers",
        run(prepared, P.RoundWeights(data, samples=16, depth=2), P.CorrectBias(data)),
    )
    yield "RoundWeights", run(prepared, P.RoundWeights(data))
    if not transformer:
        per_tensor = dataclasses.replace(
            target, weight=dataclasses.replace(target.weight, axis=None)
        )
        yield "per-tensor weights", calibrated(per_tensor)
        yield "Equalize", calibrated(per_tensor, equalize=True)


def main() -> None:
    trained = [name for name, entry in MODELS.items() if entry.trained]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=trained, default=trained)
    parser.add_argument("--calibration", type=int, default=32, help="how many samples")
    parser.add_argument("--evaluation", type=int, default=48, help="how many samples")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in options.models:
        entry, model = MODELS[name], MODELS[name].module()
        data, new = (
            batches(tuple(x[:: len(x) // count][:count] for x in entry.load(split, 1)[0]), 4)
            for split, count in (("calibration", options.calibration), ("eval", options.evaluation))
        )
        expected = torch.cat([model(*batch) for batch in new])
        for label, prepared in variants(qfx.capture(model, data[0]), data, entry.transformer):
            fast = qfx.lower(qfx.convert(prepared))
            found = sqnr(expected, torch.cat([fast(*batch) for batch in new]))
            print(f"{name:12}{label:20}{found:.1f} dB", flush=True)


if __name__ == "__main__":
    main()
