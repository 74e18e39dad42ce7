"""Compiles the kernels of some layers for a GPU that is not here, and prints what each came to.

    python -m tests.engines.triton.assembly sm_90

It is a process of its own, as Triton either interprets or compiles.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from torch import nn

import qfx
from qfx.converters.partition import partition
from qfx.engines.triton import tiles
from qfx.engines.triton.compiler import build
from qfx.engines.triton.gpu import Gpu
from qfx.engines.triton.library import jobs_of
from qfx.engines.triton.programs import fused_graph
from tests.engines.triton.layers import LAYERS
from tests.models import Experts, Function

GPUS = {
    "sm_80": Gpu("sm_80", 108, 163 << 10),
    "sm_89": Gpu("sm_89", 128, 99 << 10),
    "sm_90": Gpu("sm_90", 132, 227 << 10),
    "gfx942": Gpu("gfx942", 304, 64 << 10),
}
ENCODER = nn.TransformerEncoderLayer(768, 12, 1024, activation="gelu", batch_first=True), (8, 768)
MODELS = LAYERS | {"encoder": ENCODER, "matmul": (Function(lambda x: x @ x.mT), (2, 40, 64))}
MODELS |= {"experts": (Experts(512, 256), (512,))}
USUAL = {
    "gpu": "stem deep residual depthwise depthwise_7 encoder normed gated causal matmul",
    "gpu-fp8": "deep depthwise encoder",
    "gpu-w8": "encoder experts",
    "gpu-w4": "gated experts",
    "qnnpack": "deep",
}


def spilled(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def describe(name, target, gpu, seen):
    model, shape = MODELS[name]
    graph = qfx.quantize(model, torch.randn(2, *shape), target=target, effort=0)
    [part] = partition(graph, {}, set(graph.graph.find_nodes(op="get_attr")))[1].values()
    for job, tensors in jobs_of(fused_graph(part, gpu, torch.float16), gpu):
        for tile in () if job.form in seen else {rung.tile for rung in tiles.ladder(job)}:
            kernel = build(job, tensors, tile)
            code = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
            yield {
                "what": f"{name} for {target}, {tile}",
                "kernel": job.kernel.__name__,
                "operands": str(job.form.types[0]).removeprefix("torch."),
                "rows": tile.rows,
                "matrix": sorted(set(re.findall(r"\b(?:wgmma\.mma|mma\.sync|v_mfma)\S+", code))),
                "spilled": spilled(kernel),
                "fits": kernel.metadata.shared <= gpu.shared,
            }
        seen.add(job.form)


if __name__ == "__main__":
    gpu, seen = GPUS[sys.argv[1]], set()
    for target, names in USUAL.items():
        for name in names.split() if "fp8" not in target or len(gpu.formats) > 1 else ():
            for row in describe(name, target, gpu, seen):
                print(json.dumps(row))
