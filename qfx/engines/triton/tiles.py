"""Which tiles a kernel is compiled with, and which of them a call takes.

The rules are fitted to times on an H100, from `python -m bench.tiles`.
"""

import dataclasses

from triton import cdiv, next_power_of_2

from qfx.engines.triton.forms import Form, Tile
from qfx.engines.triton.jobs import Attend, Depthwise, Job


def ladder(job: Job) -> list[Tile]:
    """From the tile for many rows to that for few. It depends on the job's form alone."""
    form = job.form
    if isinstance(job, Depthwise):
        return [Tile(8, 512, 3 if form.taps <= 9 else 1, 4, 1)]
    if isinstance(job, Attend):
        return [Tile(64, 64, 16, 4, 2)]
    operand = form.types[0]
    assert operand
    if operand.itemsize > 1:
        tiles = [Tile(128, 128, 64, 8, 3), Tile(16, 32, 256, 4, 4)]
    elif form.depth and form.depth <= 256 and form.rank == 0:
        tiles = [Tile(64, 64, 128, 4, 3), Tile(64, 32, 256, 4, 3)]
    else:
        tma = _may_describe(form)
        first = Tile(128, 128, 128, 4 if not form.types[4] else 8, 3, described=tma, early=not tma) if tma and form.outputs > 512 else Tile(64, 128, 128, 4, 3)
        if form.outputs and form.outputs <= 64:
            first = Tile(256, 64, 64, 8, 4)
        tiles = [first, Tile(64, 64, 128, 4, 4), Tile(64, 32, 256, 4, 4), Tile(16, 32, 256, 2, 4)]
    return list(dict.fromkeys(_fitted(tile, form) for tile in tiles))


def choose(job: Job, tiles: list[Tile]) -> Tile:
    """The first tile that leaves few of the GPU's processors idle."""
    enough = 0.7 * job.form.gpu.processors
    return next((tile for tile in tiles if job.programs(tile) >= enough), tiles[-1])


def candidates(job: Job, rule: Tile) -> list[Tile]:
    return list(dict.fromkeys([rule, *ladder(job)]))


def _may_describe(form: Form) -> bool:
    aligned = form.inputs % 16 == 0 and form.outputs % 32 == 0
    return form.gpu.capability >= 90 and form.groups == 1 and form.rank == 0 and aligned


def _fitted(tile: Tile, form: Form) -> Tile:
    columns = min(tile.columns, max(next_power_of_2(form.outputs or tile.columns), 32))
    depth = min(tile.depth, max(next_power_of_2(form.depth or tile.depth), 32))
    stages = min(tile.stages, cdiv(form.depth or 2**20, depth) + 1)
    return dataclasses.replace(tile, columns=columns, depth=depth, stages=stages)
