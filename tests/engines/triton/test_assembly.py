"""Each kernel as it is compiled for four GPUs, none of which need be here."""

import fnmatch
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# For the operands' type, the instruction that multiplies them.
MATRIX = {
    "sm_80": {"int8": "mma.sync*.s8.s8", "float16": "mma.sync*.f16.f16"},
    "sm_89": {
        "int8": "mma.sync*.s8.s8",
        "float8_e4m3fn": "mma.sync*.e4m3.e4m3",
        "float16": "mma.sync*.f16.f16",
    },
    "sm_90": {
        "int8": "wgmma*.s8.s8",
        "float8_e4m3fn": "wgmma*.e4m3.e4m3",
        "float16": "wgmma*.f16.f16",
    },
    "gfx942": {
        "int8": "v_mfma*_i8",
        "float8_e4m3fnuz": "v_mfma*_fp8_fp8",
        "float16": "v_mfma*_f16",
    },
}


@pytest.mark.parametrize("architecture", MATRIX)
def test_every_tile_uses_the_matrix_unit_and_fits_without_spilling(architecture):
    command = [sys.executable, "-m", "tests.engines.triton.assembly", architecture]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    root = Path(__file__).parents[3]
    run = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
    kernels, wanted = list(map(json.loads, run.stdout.splitlines())), MATRIX[architecture]
    assert {x["kernel"] for x in kernels} == {
        "product",
        "depthwise",
        "attention",
        "norm",
        "experts",
    }
    assert [x["what"] for x in kernels if x["spilled"] or not x["fits"]] == []
    products = [x for x in kernels if x["kernel"] not in ("depthwise", "norm") and x["rows"] > 1]
    assert {x["operands"] for x in products} == set(wanted)
    for x in products:
        small = architecture == "sm_90" and x["rows"] < 64  # Hopper's own instruction takes 64.
        pattern = "mma.sync" if small else wanted[x["operands"]]
        assert x["matrix"] and fnmatch.filter(x["matrix"], f"{pattern}*") == x["matrix"], x["what"]
