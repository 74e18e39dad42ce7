"""The importer on ONNX's own node tests, which the `onnx` package generates.

python -m bench.coverage.onnx_nodes [--capture] [--show refused] [--match resize]

A test often feeds a shape, an axis or a bound as an input, where an exporter writes a constant.
qfx refuses those, so such a test is tried again with those inputs as constants, and counted apart.
So is a test that ONNX's own evaluator fails, if qfx gives what that evaluator does.
"""

import argparse
import collections
import copy
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import qfx
from qfx.formats.onnx_import import import_onnx

VERDICTS = (
    "right",
    "right with constant sizes",
    "as ONNX's evaluator",
    "refused",
    "wrong",
    "crashed",
)


def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The generators overflow on purpose.
        return collect_testcases(None)


def _array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def _results(model, given, path, capture):
    onnx.save(model, path)
    module = import_onnx(path)
    args = tuple(torch.from_numpy(_array(given[x.name]).copy()) for x in module.inputs.values())
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        results = (qfx.capture(module, args) if capture and args else module)(*args)
    return [x.numpy() for x in (results if isinstance(results, tuple) else [results])]


def _with_constant_sizes(model, given):
    """Integers, scalars and a `Resize`'s scales become constants. The first input stays."""
    model, first = copy.deepcopy(model), model.graph.node[0].op_type
    for name, value in list(given.items())[first not in ("Range", "ConstantOfShape", "If") :]:
        if (x := _array(value)).ndim == 0 or (
            x.ndim == 1 and (x.dtype.kind == "i" or first == "Resize")
        ):
            model.graph.initializer.append(numpy_helper.from_array(x, name))
    return model


def _difference(case, expected, actual):
    if len(expected) != len(actual):
        return f"{len(actual)} outputs for {len(expected)}"
    for a, b in zip(map(_array, expected), actual, strict=True):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"{b.dtype} {b.shape} for {a.dtype} {a.shape}"
        rtol, atol = (case.rtol, case.atol) if a.dtype.kind == "f" else (0, 0)
        if not (np.array_equal(a, b) or np.allclose(b, a, rtol, atol, equal_nan=True)):
            return f"off by {np.abs(a.astype(float) - b).max():.3g}"
    return None


def judge(case, folder, capture=False):
    """One of `VERDICTS`, and why. The tolerances are the test's own."""
    path, verdict = Path(folder) / "model.onnx", "right"
    for inputs, expected in case.data_sets:
        given = dict(zip((x.name for x in case.model.graph.input), inputs, strict=True))
        try:
            try:
                actual = _results(case.model, given, path, capture)
            except qfx.Error as error:
                if "computed from the data" not in str(error):
                    raise
                verdict = "right with constant sizes"
                actual = _results(_with_constant_sizes(case.model, given), given, path, capture)
        except qfx.Error as error:
            # An error that quotes another exception says what broke, and not what qfx lacks.
            broke = "cannot be imported (" in str(error) or "itself fails" in str(error)
            return "crashed" if broke else "refused", str(error).replace(str(path), "the file")
        except Exception as error:
            return "crashed", repr(error)
        if difference := _difference(case, expected, actual):
            theirs = ReferenceEvaluator(case.model).run(None, given)
            if _difference(case, theirs, actual):
                return "wrong", difference
            verdict = "as ONNX's evaluator"
    return verdict, ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capture", action="store_true", help="run the captured graph")
    parser.add_argument("--show", nargs="*", choices=VERDICTS, default=["wrong", "crashed"])
    parser.add_argument("--match", default="", help="a part of the tests' names")
    options, counts = parser.parse_args(), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in (case for case in all_cases() if options.match in case.name):
            verdict, why = judge(case, folder, options.capture)
            counts[verdict] += 1
            if verdict in options.show:
                print(f"{verdict:8} {case.name}: {why[:160]}", flush=True)
    print(f"onnx {onnx.__version__}, {counts.total()} tests:")
    print(" / ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS))


if __name__ == "__main__":
    main()
