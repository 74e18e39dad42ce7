"""Do the tests bite? Plants ten faults, one at a time, in a temporary copy of the package.

    python -m bench.coverage.mutations [NUMBER …]

Each fault meets the drawn models first, as CI runs them, and the tests with fixed models only if
it survives those.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
DRAWN = "tests/testing/test_differential.py"
FIXED = (
    "tests/passes/test_fold_batch_norm.py",
    "tests/passes/test_ordinary_models.py",
    "tests/engines/test_cpu_converters.py",
)

# What goes wrong, the file, the right code, the wrong code, and the drawn tests to start with.
FAULTS = [
    (
        "batch norm is folded though the conv has a second user",
        "passes/rewrite/fold_batch_norm.py",
        "len(layer.users) > 1",
        "False",
        "float_passes",
    ),
    (
        "folding ignores a batch norm's eps",
        "passes/rewrite/fold_batch_norm.py",
        'given["eps"]',
        "1e-5",
        "float_passes",
    ),
    (
        'uneven padding="same" goes on the wrong side',
        "passes/rewrite/canonicalize.py",
        "(0, total % 2)",
        "(total % 2, 0)",
        "float_passes",
    ),
    (
        "a ReLU is never fused with the op before it",
        "passes/quantize/annotate.py",
        "role_of(user) in target.fused",
        "False",
        "equals_the_fx",
    ),
    (
        "an op's output does not share its input's observer",
        "passes/quantize/share_observers.py",
        "*filter(None, ends)",
        "*()",
        "equals_the_fx",
    ),
    (
        "a histogram's range ends one bin early",
        "observers/histogram.py",
        "width * (last + 1)\n",
        "width * last\n",
        "equals_the_fx",
    ),
    (
        "a conv loses its dilation",
        "converters/ops/convolution.py",
        "stride, padding, padding, dilation)",
        "stride, padding, padding, (1,) * rank)",
        "float_passes",
    ),
    (
        "average pooling never counts its padding",
        "converters/ops/pooling.py",
        "bool(count_padding) and any(window.before)",
        "False",
        "float_passes",
    ),
    (
        "a sum ignores alpha",
        "converters/ops/elementwise.py",
        'b if alpha == 1 else net.binary("mul", b, alpha)',
        "b",
        "float_passes",
    ),
    (
        "Q and DQ lose their zero point",
        "converters/ops/quantization.py",
        "return Grid.from_arguments(x.rank,",
        "return (lambda r, s, z, *rest: Grid.from_arguments(r, s, None, *rest))(x.rank,",
        "cpu_engines",
    ),
]


def _failing_test(folder: Path, *selection: str) -> str | None:
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", "-rf", *selection]
    environment = os.environ | {"PYTHONPATH": str(folder), "QFX_SHRINK": "0"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode not in (0, 1):
        sys.exit(f"pytest could not run:\n{result.stdout}{result.stderr}")
    found = re.search(r"^FAILED \S+?::(\S+)", result.stdout, flags=re.MULTILINE)
    return found[1] if found else None


def catcher(file: str, right: str, wrong: str, first: str) -> str | None:
    """The first test that fails with this fault."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in ("qfx", "tests", "bench"):
            shutil.copytree(ROOT / part, folder / part)
        shutil.copy(ROOT / "pyproject.toml", folder)
        source = (path := folder / "qfx" / file).read_text()
        if source.count(right) != 1:
            sys.exit(f"{file} has changed, and no longer has {right!r} once. Update FAULTS.")
        path.write_text(source.replace(right, wrong))
        selections = (DRAWN, "-k", first), FIXED, (DRAWN, "-k", f"not {first}")
        return next(filter(None, (_failing_test(folder, *one) for one in selections)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("numbers", nargs="*", type=int, default=range(1, len(FAULTS) + 1))
    numbers, caught = parser.parse_args().numbers, 0
    print("Run this on a tree whose tests pass.\n\n| fault | caught by |\n| --- | --- |")
    for number in numbers:
        what, *fault = FAULTS[number - 1]
        test = catcher(*fault)
        caught += test is not None
        print(f"| {what} | {test or 'NOTHING'} |", flush=True)
    print(f"\n{caught} of {len(numbers)} caught")


if __name__ == "__main__":
    main()
