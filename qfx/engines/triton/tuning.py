"""Timing a kernel's tiles on this GPU."""

import concurrent.futures
import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence

import triton
from triton.runtime.errors import OutOfResources

from qfx import __version__
from qfx.engines.cache import cached
from qfx.engines.timing import LEAST_GAIN
from qfx.engines.triton.forms import Tile
from qfx.engines.triton.jobs import Job, Tensors
from qfx.errors import progress
from qfx.ir.types import Function


def times(
    job: Job, tensors: Tensors, tiles: Sequence[Tile], load: Callable[[Tile], Function]
) -> dict[Tile, float]:
    """Milliseconds for each tile that fits the GPU. `load` gives the function that starts it."""
    found = {}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        futures = {tile: pool.submit(load, tile) for tile in tiles}
    for tile, future in futures.items():
        if not isinstance(future.exception(), OutOfResources):
            start, arguments = future.result(), (*job.arguments(tensors, tile), job.form, tile)
            call = lambda start=start, arguments=arguments: start(*arguments)  # noqa: E731
            found[tile] = triton.testing.do_bench_cudagraph(call, rep=1, return_mode="median")
    return found


def fastest(
    job: Job, tensors: Tensors, tiles: Sequence[Tile], load: Callable[[Tile], Function]
) -> Tile:
    """The first is the rule's. The choice is kept on disk, beside the compiled kernels."""

    def search() -> tuple[Tile, bytes]:
        progress.info("Timing tiles for a result of %s", job.shape)
        found = times(job, tensors, tiles, load)
        best = min(found, key=lambda tile: found[tile] * (1 if tile == tiles[0] else LEAST_GAIN))
        return best, json.dumps(dataclasses.asdict(best)).encode()

    facts = __version__, job.form, job.form.gpu.processors, job.shape, tiles
    key = f"{hashlib.sha256(repr(facts).encode()).hexdigest()}.tile"
    return cached(triton.knobs.cache.dir, key, search, lambda text: Tile(**json.loads(text)))
