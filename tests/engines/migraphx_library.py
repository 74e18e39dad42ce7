"""The real MIGraphX for tests. `.ci/migraphx` provides it on a machine without ROCm."""

import collections
import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

import qfx
from qfx.converters import build
from qfx.engines.migraphx import binding as migraphx_c
from qfx.engines.migraphx.binding import Program
from qfx.engines.migraphx.engine import MIGraphX
from qfx.engines.migraphx.runner import Runner
from qfx.ir.edit import value_of


def _missing():
    try:
        migraphx_c.library()
    except qfx.Error:
        return True
    return False


needed = pytest.mark.skipif(
    _missing() and "CI" not in os.environ, reason="MIGraphX is not installed. Run .ci/migraphx."
)


@functools.cache
def _passes():
    migraphx_c.library()
    library = Path(re.search(r"/.*/libmigraphx\.so.*", Path("/proc/self/maps").read_text())[0])
    source = Path(__file__).with_name("migraphx_passes.cpp")
    # Debian and ROCm both keep the private headers beside the library, and the rest under a prefix.
    includes = [f"-I{folder}/include" for folder in library.parents[1:-1] if folder != Path("/usr")]
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-std=c++17", "-shared", "-fPIC", *includes, source, library]
        subprocess.run([*command, "-o", f"{folder}/passes.so"], check=True)
        return ctypes.CDLL(f"{folder}/passes.so")


def simplified(program, optimize=False):
    """A program after `simplify_qdq`, and how many of each instruction it then has."""
    with tempfile.TemporaryDirectory() as folder:
        path, listing = Path(folder, "program.mxr"), Path(folder, "names")
        program.save(path)
        assert _passes().simplify(bytes(path), bytes(listing), optimize) == 0
        return Program(path), collections.Counter(listing.read_text().split())


def fused(path):
    """A saved program's instructions after pointwise fusion, as `bench.gpu.launches` reads them."""
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "kernels")
        assert _passes().fuse(bytes(path), bytes(listing)) == 0
        return listing.read_text()


def products(graph, **options):
    """The convolutions and matrix products that MIGraphX makes of a graph."""
    [part] = qfx.lower(graph, engine="migraphx", target="ref", strict=True).plan.parts
    names = simplified(build(part.graph, MIGraphX(**options).builder()))[1]
    return {name: n for name, n in names.items() if "convolution" in name or "dot" in name}


class AsForGpu(MIGraphX):
    """Runs on `ref` what the gpu target's rewrites make of a program, which `ref` itself skips.

    They are slow, so they are applied only for the first input shape that an instance meets.
    """

    def compile(self, part):
        inputs = part.graph.find_nodes(op="placeholder")
        shapes = [value_of(node).shape for node in inputs]
        if self.__dict__.setdefault("first", shapes) != shapes:
            return super().compile(part)
        builder = self.builder()
        builder.for_ref = False
        program = simplified(build(part, builder), optimize=True)[0]
        program.compile("ref")
        return Runner(program, [node.name for node in inputs], torch.device("cpu"))
