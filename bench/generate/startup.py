"""The time from `qfx.load` to a decoder's first token, and the memory that it takes to generate.

usage: python -m bench.generate.startup FILE.qfx [OTHER_CHECKOUT ...]

Each run is a fresh process. Other checkouts of qfx take turns with this one. It needs Linux.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS, PROMPT, TOKENS = 9, 32, 128


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 977


def measure(file: str) -> dict[str, float]:
    import torch
    import transformers.models.auto.modeling_auto  # noqa: F401

    import qfx.api
    import qfx.bridges.transformers
    from qfx.engines.onnx.openvino import OpenVINO

    OpenVINO()  # This imports the library.
    imports, start = megabytes("VmRSS"), time.perf_counter()
    fast, ids = qfx.lower(qfx.load(file)), torch.randint(100, 10_000, (1, PROMPT))
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    fast.generate(ids, max_new_tokens=1, **options)
    first = time.perf_counter() - start
    fast.generate(ids, max_new_tokens=4, min_new_tokens=4, **options)
    start = time.perf_counter()
    fast.generate(ids, max_new_tokens=TOKENS, min_new_tokens=TOKENS, **options)
    rate, size = TOKENS / (time.perf_counter() - start), Path(file).stat().st_size / 1e6
    return {
        "to the first token, s": first,
        "tokens a second": rate,
        "imports, MB": imports,
        "peak over that, in files": (megabytes("VmHWM") - imports) / size,
        "at the end, in files": (megabytes("VmRSS") - imports) / size,
    }


def main(file: str, *others: str) -> None:
    runs: dict[str, list[dict]] = {folder: [] for folder in (".", *others)}
    for _ in range(ROUNDS):
        for folder, found in runs.items():
            command = [sys.executable, "-P", __file__, "--once", file]
            output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": folder})
            found.append(json.loads(output.splitlines()[-1]))
    names = list(runs["."][0])
    print("| |", " | ".join(names), "|\n|" + " --- |" * (len(names) + 1))
    for folder, found in runs.items():
        medians = (statistics.median(run[name] for run in found) for name in names)
        print(f"| {folder} |", " | ".join(f"{x:.2f}" for x in medians), "|")


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[2]))) if sys.argv[1] == "--once" else main(*sys.argv[1:])
