"""The kernels of one program."""

import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.node import map_arg
from triton.compiler import CompiledKernel

from qfx.engines.triton import ops, tiles, tuning
from qfx.engines.triton.compiler import build
from qfx.engines.triton.forms import Form, Tile
from qfx.engines.triton.gpu import Gpu
from qfx.engines.triton.jobs import Job, Tensors
from qfx.errors import Error
from qfx.ir.analysis.shapes import example_shape
from qfx.ir.edit import value_of
from qfx.ir.private import triton_cache_dir
from qfx.ir.types import Function, Runtime

_KEPT_LAUNCHES = 2**13
_interpreter = threading.Lock()  # It keeps the running program's index in a global.


def jobs_of(graph: GraphModule, gpu: Gpu) -> Iterator[tuple[Job, Tensors]]:
    """Each kernel's job for the example's shapes, with tensors that have no data."""
    for node in graph.graph.nodes:
        if kind := ops.JOBS.get(node.target):
            *operands, options = map_arg(
                node.args,
                lambda x: torch.empty(example_shape(x), dtype=value_of(x).dtype, device="meta"),
            )
            job = kind(gpu, operands, options)
            yield job, [*operands, *job.results(torch.device("meta"))]


class Library:
    """Compiles each kernel with every tile of its ladder, so that no later shape compiles.

    Attributes:
        tunes: Whether a job's rung gets the tile that is fastest for it.
    """

    def __init__(self, graph: GraphModule, device: torch.device, tunes: bool) -> None:
        self._graph, self._device, self._gpu = graph, device, Gpu.of(device)
        self.tunes = tunes and not self._gpu.interpreted
        self._ladders: dict[Form, list[tiles.Rung]] = {}
        self._tuned: dict[tuple[Form, Tile], Tile] = {}
        self._kernels: dict[tuple[Form, Tile], CompiledKernel] = {}
        self._launches: dict[Hashable, tuple[Job, Tile, Function]] = {}

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Compile the kernels on other threads, while the caller does something else."""
        if not self._gpu.interpreted:  # Inductor would set this midway, and split the cache.
            os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(self._device.index))
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            pending = []
            for job, tensors in jobs_of(self._graph, self._gpu):
                if job.form not in self._ladders:
                    self._ladders[job.form] = tiles.ladder(job)
                    own = {rung.tile for rung in self._ladders[job.form]}
                    pending += [pool.submit(self._load, job, tensors, tile) for tile in own]
            yield
            for future in pending:
                future.result()

    def launch(self, kind: type[Job], operands: Tensors, options: str) -> list[Tensor]:
        operands = kind.addressable(operands)
        key = kind, options, *[x if x is None else (x.shape, x.dtype) for x in operands]
        job, tile, start = self._launches.get(key) or self._prepare(key, kind, operands, options)
        results = job.results(self._device)
        if all(job.shape):
            start(*job.arguments([*operands, *results], tile), job.form, tile)
        return results

    def _prepare(
        self, key: Hashable, kind: type[Job], operands: Tensors, options: str
    ) -> tuple[Job, Tile, Function]:
        job = kind(self._gpu, operands, options)
        rule = tiles.choose(job, self._ladders[job.form])
        if job.largest_index(rule) >= 2**31:
            raise Error(f"A result of {job.shape} has too many positions. Split the batch.")
        if self.tunes and all(job.shape) and (job.form, rule) not in self._tuned:
            tensors, others = [*operands, *job.results(self._device)], tiles.candidates(job, rule)
            load = functools.partial(self._load, job, tensors)
            self._tuned[job.form, rule] = tuning.fastest(job, tensors, others, load)
            load(self._tuned[job.form, rule])
        tile = self._tuned.get((job.form, rule), rule)
        if len(self._launches) >= _KEPT_LAUNCHES:
            self._launches.clear()
        self._launches[key] = found = job, tile, self._load(job, (), tile)
        return found

    def _load(self, job: Job, tensors: Tensors, tile: Tile) -> Function:
        """What starts a job. `tensors` are needed only if its kernel has yet to be compiled."""
        if self._gpu.interpreted:
            return functools.partial(_interpret, job.kernel[job.programs(tile),])
        if (job.form, tile) not in self._kernels:
            self._kernels[job.form, tile] = build(job, tensors, tile)
        with torch.cuda.device(self._device):
            return self._kernels[job.form, tile][job.programs(tile), 1, 1]


def _interpret(start: Function, *arguments: Runtime) -> None:
    with _interpreter:
        start(*arguments)
