"""How much room the kernels leave: this CPU's peak, and where OpenVINO's time goes."""

import collections
import ctypes
import functools
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch

from bench.models import Samples

PEAK_WORK = 4 * 10**9


def peak(work: Path) -> Callable[[], None]:
    """A call that does `PEAK_WORK` int8 multiply-adds as fast as the CPU can. It needs g++."""
    source, library = Path(__file__).with_name("peak.cpp"), work.resolve() / "peak.so"
    flags = "-std=c++20", "-O2", "-march=native", "-shared", "-fPIC", "-pthread"
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    function = ctypes.CDLL(str(library)).multiply_add
    return functools.partial(function, ctypes.c_long(PEAK_WORK), torch.get_num_threads())


def profile(file: Path, example: Samples) -> dict[str, float]:
    """One sample's int8 multiply-adds, and the share of the time that their kernels take."""
    import qfx
    from qfx.engines.wrappers.bound import runner_of

    fast = qfx.lower(qfx.load(file), config={"PERF_COUNT": True})
    [part] = fast.static_plan(tuple(x.shape for x in example)).parts
    request = runner_of(part.program).compiled.create_infer_request()
    for _ in range(30):
        request.infer([x.numpy() for x in example])
    seconds = collections.Counter[bool]()
    for kernel in request.profiling_info:
        is_product = any(kind in kernel.node_type for kind in ("Conv", "FullyConn", "MatMul"))
        is_int8 = is_product and kernel.node_type != "Convert" and "I8" in kernel.exec_type
        seconds[is_int8] += kernel.real_time.total_seconds()
    return {
        "multiply_adds": fast.engine.multiply_adds(part.graph, "int8"),
        "in_kernels": seconds[True] / seconds.total(),
    }
