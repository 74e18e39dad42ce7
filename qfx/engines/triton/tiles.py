"""Which tiles a kernel is compiled with, and which of them a call takes.

The rules are fitted to times on an H100. On other GPUs a tile is only cut down until it fits.
"""

from dataclasses import replace

import torch
from triton import cdiv, next_power_of_2

from qfx.engines.triton.forms import Form, Tile
from qfx.engines.triton.jobs import Attend, Depthwise, Job, Normalize, Product

_MEDIUM, _SMALL, _SMALLER = (
    Tile(64, 128, 128, 4, 3),
    Tile(64, 64, 128, 4, 4),
    Tile(64, 32, 256, 4, 4),
)
_OTHERS = [
    Tile(128, 256, 128, 8, 3),
    Tile(128, 128, 128, 8, 3),
    Tile(128, 128, 128, 4, 3),
    Tile(256, 64, 64, 8, 4),
    Tile(128, 64, 128, 4, 3),
    Tile(128, 64, 64, 4, 1),
    Tile(128, 32, 64, 4, 3),
    Tile(32, 32, 256, 4, 4),
    Tile(16, 16, 512, 2, 4),
]


def ladder(job: Job) -> list[Tile]:
    """From the tile for many rows to that for few. It depends on the job's form alone."""
    form = job.form
    if isinstance(job, Depthwise):  # Its depth is how many lines of the kernel are unrolled.
        lines, width = form.taps // form.kernel[-1], 128 * 4 * form.gpu.lanes // 32
        run = (
            8
            if form.gpu.nvidia and form.kernel[-1] * form.dilation[-1] + 8 * form.stride[-1] <= 24
            else 2
        )
        tiles = [
            Tile(run, width, lines if lines <= 3 else 1, 4, 1),
            Tile(2, width, min(lines, 7), 4, 1),
        ]
    elif isinstance(job, Normalize):
        width = next_power_of_2(form.columns)
        tiles = [Tile(max(n // width, 1), width, 1, w, 1) for n, w in ((4096, 8), (1024, 4))]
    elif isinstance(job, Attend):  # Its depth is how many keys it takes at the edge.
        tiles = [
            _fitted_attention(x, form)
            for x in (Tile(64, 32, 16, 4, 3, overlaps=False), Tile(64, 128, 32, 4, 2))
        ]
    else:
        own = _for_8_bits(form) if form.operand.itemsize == 1 else _for_compressed_weights(form)
        tiles = [_fitted(tile, form) for tile in own]
    return list(dict.fromkeys(tiles))


def choose(job: Job, tiles: list[Tile]) -> Tile:
    """The first that leaves few of the GPU's processors idle, and few of its own rows empty."""
    return next((tile for tile in tiles if _suits(job, tile)), tiles[-1])


def candidates(job: Job, rule: Tile) -> list[Tile]:
    """For tuning: the rule's tile, then others that have won on some layer."""
    tiles, form = [rule, *ladder(job)], job.form
    if isinstance(job, Product):
        near = [x for x in _OTHERS if 0.25 <= x.rows * x.columns / (rule.rows * rule.columns) <= 4]
        described = [
            replace(x, described=True) for x in near if _may_describe(form) and x.rows > 64
        ]
        tiles += [_fitted(tile, form) for tile in (*near, *described)]
    return list(dict.fromkeys(tiles))


def _suits(job: Job, tile: Tile) -> bool:
    waves = job.programs(replace(tile, persistent=0)) / job.form.gpu.processors
    if not isinstance(job, Product):
        return waves >= (2 if isinstance(job, Attend) else 3)
    if job.form.operand.itemsize > 1 and job.rows <= max(tile.rows // 2 * (tile.rows > 16), 2):
        return False
    area = tile.rows * tile.columns
    least = (
        3
        if tile.persistent
        else 1.4
        if area > 8192
        else 0.7
        if area > 4096
        else 0.5
        if area > 2048
        else 0.35
    )
    return waves >= least or (tile.rows == 16 and job.rows > 2)


def _for_8_bits(form: Form) -> list[Tile]:
    outputs, depth = form.outputs or 128, form.depth or 512
    residual, narrow = (
        form.types[4],
        outputs <= 32 or (outputs <= 160 and outputs % 64 in range(1, 33) and depth <= 256),
    )
    least = (
        Tile(16, 32, 512, 4, 3)
        if depth >= (4096 if form.rank else 1024)
        else Tile(16, 32, 256, 2, 4)
    )
    few = [_SMALL, _SMALLER] if depth <= 256 else [_SMALL, _SMALLER, least]
    if outputs <= 64 or narrow:
        tall = Tile(256, 32, 64, 4, 4) if narrow else Tile(256, 64, 64, 8, 4)
        if form.rank and form.inputs < 32:  # Plain loads go through the cache that windows share.
            tall = replace(tall, depth=tall.columns, stages=1)
        elif not form.rank and not narrow:
            tall = Tile(128, 64, 128, 4, 3)
        return [tall, *few]
    if depth <= 128 and not form.rank and form.groups == 1 and form.gpu.capability >= 90:
        return [
            Tile(128, 64, 128, 4, 3, persistent=3 if residual and depth <= 64 else 2),
            Tile(128, 64, 128, 4, 3),
            *few,
        ]
    described = _may_describe(form)
    many = [replace(_MEDIUM, described=described)]
    if not form.rank and outputs >= 384 and (depth >= 1536 or not residual):
        many.insert(
            0,
            Tile(128, 128, 128, 8 if residual and form.operand == torch.int8 else 4, 3, described),
        )
    if described and form.operand != torch.int8 and outputs % 256 == 0 and not residual:
        many.insert(0, Tile(128, 256, 128, 8, 4, described, persistent=1))
    return many + few


def _for_compressed_weights(form: Form) -> list[Tile]:
    if form.operand == torch.float32:
        return [Tile(64, 64, 32, 4, 2), Tile(16, 32, 64, 4, 2)]
    tiles = [Tile(128, 128, 64, 8, 3), Tile(64, 64, 128, 4, 3), Tile(16, 32, 256, 4, 4)]
    if (
        form.gpu.capability == 90
        and not (form.rank or form.types[4] or form.activation)
        and form.result.itemsize == 2
    ):
        tiles[0] = Tile(256, 128, 64, 8, 3, swapped=True)
    return tiles if form.rank else [*tiles, Tile(1, 8, 1024, 4, 1)]


def _may_describe(form: Form) -> bool:
    """TMA fills what lies past a row's end with zeros, which a zero point would count."""
    plain = form.groups == 1 and not (form.rank or form.asymmetric) and form.operand.itemsize == 1
    return plain and form.gpu.capability >= 90 and form.inputs % 16 == 0


def _fitted(tile: Tile, form: Form) -> Tile:
    gpu, total = form.gpu, form.depth or 2**20
    columns = min(tile.columns, max(next_power_of_2(form.outputs or tile.columns), 32))
    depth, stages = min(tile.depth, max(next_power_of_2(total), 32)), tile.stages
    if form.rank and form.inputs in (32, 64) and tile.rows * columns > 2048 and depth > form.inputs:
        depth, stages = form.inputs, 4  # A step within one tap has cheaper masks.
    if not tile.persistent:
        stages = min(stages, cdiv(total, depth) + 1, 9 if gpu.nvidia else 2)
    while (
        tile.rows + columns
    ) * depth * form.operand.itemsize * stages > gpu.shared and stages > 2:
        stages -= 1
    warps = 8 if gpu.capability < 90 and tile.rows * columns > 8192 else tile.warps
    cold = total >= 512 and form.operand.itemsize == 1 and not (form.computed or tile.persistent)
    prefetch = cold and gpu.overlaps_launches
    return replace(
        tile,
        columns=columns,
        depth=depth,
        stages=stages,
        warps=warps,
        prefetch=prefetch,
        overlaps=tile.rows * columns <= 4096,
    )


def _fitted_attention(tile: Tile, form: Form) -> Tile:
    row = next_power_of_2(max(form.inputs, form.outputs)) * form.operand.itemsize
    if row > 128:
        tile = replace(tile, columns=32 if row == 256 else 16, depth=16)
    return tile if form.gpu.nvidia and form.operand.itemsize == 2 else replace(tile, stages=1)
