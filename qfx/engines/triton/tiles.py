"""Which tiles a kernel is compiled with, and which of them a call takes.

The rules are fitted to times on an H100. On other GPUs a tile is only cut down until it fits.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from qfx.engines.triton.forms import Form, Tile
from qfx.engines.triton.jobs import Attend, Depthwise, Job, Normalize, Product, Route

_TO_TUNE = [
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


class Rung(NamedTuple):
    """A tile for jobs that give each processor so many `waves` of it, and have so many `rows`."""

    tile: Tile
    waves: float = 0
    rows: int = 0


def ladder(job: Job) -> list[Rung]:
    """From the tile for many rows to that for few. It depends on the job's form alone."""
    form = job.form
    if isinstance(job, Depthwise):
        return _for_depthwise(form)
    if isinstance(job, Normalize):
        width = next_power_of_2(form.columns)
        many, few = (max(values // width, 1) for values in (4096, 1024))
        return [Rung(Tile(many, width, 1, 8, 1), 3), Rung(Tile(few, width, 1, 4, 1))]
    if isinstance(job, Attend):
        return _for_attention(form)
    rungs = _for_compressed_weights(form) if form.operand.itemsize > 1 else _for_8_bits(form)
    rungs = _for_experts(form) if isinstance(job, Route) else rungs
    return [rung._replace(tile=_fitted(rung.tile, form)) for rung in rungs]


def choose(job: Job, rungs: list[Rung]) -> Tile:
    for tile, waves, rows in rungs[:-1]:
        if job.tiles(tile) >= waves * job.form.gpu.processors and job.rows >= rows:
            return tile
    return rungs[-1].tile


def candidates(job: Job, rule: Tile) -> list[Tile]:
    """For tuning: the rule's tile, then others of about its size that have won on some layer."""
    tiles, form = [rule, *(rung.tile for rung in ladder(job))], job.form
    if isinstance(job, Product):
        near = [x for x in _TO_TUNE if 1 / 4 <= x.area / rule.area <= 4]
        near += [replace(x, described=True) for x in near if _may_describe(form) and x.rows > 64]
        tiles += [_fitted(tile, form) for tile in near]
    return list(dict.fromkeys(tiles))


def _for_8_bits(form: Form) -> list[Rung]:
    depth = form.depth or 512
    rungs = [*_for_many_rows(form), Rung(Tile(64, 64, 128, 4, 4), 0.5)]
    rungs.append(Rung(Tile(64, 32, 256, 4, 4), 0.35))
    if depth >= (4096 if form.rank else 1024):
        rungs.append(Rung(Tile(16, 32, 512, 4, 3)))
    elif depth > 256:
        rungs.append(Rung(Tile(16, 32, 256, 2, 4)))
    return rungs


def _for_many_rows(form: Form) -> list[Rung]:
    outputs, depth, residual = form.outputs or 128, form.depth or 512, form.types[4]
    thin = form.rank and form.inputs < 32  # Plain loads go through the cache, which windows share.
    if outputs <= 32 or (outputs <= 160 and 0 < outputs % 64 <= 32 and depth <= 256):
        return [Rung(Tile(256, 32, 32, 4, 1) if thin else Tile(256, 32, 64, 4, 4), 0.7)]
    if outputs <= 64 and form.rank:
        return [Rung(Tile(256, 64, 64, 8, 1 if thin else 4), 1.4)]
    tall = Tile(128, 64, 128, 4, 3)
    if outputs <= 64:
        return [Rung(tall, 0.7)]
    if depth <= 128 and not form.rank and form.groups == 1 and form.gpu.capability >= 90:
        # A tile is one step, so only a loop over tiles can load while it computes.
        programs = 3 if residual and depth <= 64 else 2
        return [Rung(replace(tall, persistent=programs), 3), Rung(tall, 0.7)]
    described, integers = _may_describe(form), form.operand == torch.int8
    rungs = [Rung(Tile(64, 128, 128, 4, 3, described), 0.7)]
    if not form.rank and outputs >= 384 and (depth >= 1536 or not residual):
        warps = 8 if residual and integers else 4
        rungs.insert(0, Rung(Tile(128, 128, 128, warps, 3, described), 1.4))
    if described and not (integers or residual) and outputs % 256 == 0:
        rungs.insert(0, Rung(Tile(128, 256, 128, 8, 4, described, persistent=1), 3))
    return rungs


def _for_compressed_weights(form: Form) -> list[Rung]:
    if form.operand == torch.float32:
        return [Rung(Tile(64, 64, 32, 4, 2), 0.5, 33), Rung(Tile(16, 32, 64, 4, 2))]
    large, bare = Tile(128, 128, 64, 8, 3), not (form.rank or form.types[4] or form.activation)
    if form.gpu.capability == 90 and bare and form.result.itemsize == 2:  # Or it would spill.
        large = Tile(256, 128, 64, 8, 3, swapped=True)
    rungs = [Rung(large, 0.7, large.rows // 2 + 1), Rung(Tile(64, 64, 128, 4, 3), 0.5, 33)]
    rungs.append(Rung(Tile(16, 32, 256, 4, 4), 0, 3))
    return rungs if form.rank else [*rungs, Rung(Tile(1, 8, 1024, 4, 1))]


def _for_experts(form: Form) -> list[Rung]:
    """A tile works once for each expert among its rows, so it has about as many as one gets."""
    depth = 128 // form.operand.itemsize
    many, some = Tile(64, 64, depth, 4, 2), Tile(16, 32, depth, 4, 2)
    return [
        Rung(many, 0, 48 * form.groups),
        Rung(some, 0, 4 * form.groups),
        Rung(Tile(1, 8, 512, 4, 1)),
    ]


def _may_describe(form: Form) -> bool:
    """TMA fills what lies past a row's end with zeros, which a weight's zero point would count."""
    plain = form.groups == 1 and not (form.rank or form.asymmetric) and form.operand.itemsize == 1
    return plain and form.gpu.capability >= 90 and form.inputs % 16 == 0


def _fitted(tile: Tile, form: Form) -> Tile:
    """No larger than the layer, nor than the GPU's shared memory."""
    gpu, total, size = form.gpu, form.depth or 2**20, form.operand.itemsize
    tile = replace(tile, columns=min(tile.columns, max(next_power_of_2(form.outputs or 256), 32)))
    depth, stages = min(tile.depth, max(next_power_of_2(total), 32)), tile.stages
    if form.rank and form.inputs in (32, 64) and tile.area > 2048 and depth > form.inputs:
        depth, stages = form.inputs, 4  # A step within one tap has cheaper masks.
    if not tile.persistent:
        room = gpu.shared // ((tile.rows + tile.columns) * depth * size)
        stages = min(stages, cdiv(total, depth) + 1, max(room, 2) if gpu.nvidia else 2)
    cold = total >= 512 and size == 1 and not (form.computed or tile.persistent)
    return replace(
        tile,
        depth=depth,
        stages=stages,
        warps=8 if gpu.capability < 90 and tile.area > 8192 else tile.warps,
        prefetch=cold and gpu.overlaps_launches,
        overlaps=tile.area <= 4096,
    )


def _for_depthwise(form: Form) -> list[Rung]:
    """A tile's rows are its run, and its depth is how many lines of the kernel are unrolled."""
    lines, values = form.taps // form.kernel[-1], 16 * form.gpu.lanes
    few = Rung(Tile(2, values, min(lines, 7), 4, 1))
    if not form.gpu.nvidia or form.kernel[-1] + 8 * form.stride[-1] > 24 or form.dilation[-1] > 1:
        return [few]
    return [Rung(Tile(8, values, lines if lines <= 3 else 1, 4, 1), 3), few]


def _for_attention(form: Form) -> list[Rung]:
    """A tile's columns are keys, and its depth is how many it takes at an edge."""
    many, few = Tile(64, 32, 16, 4, 3, overlaps=False), Tile(64, 128, 32, 4, 2)
    if (row := next_power_of_2(max(form.inputs, form.outputs)) * form.operand.itemsize) > 128:
        many, few = (replace(x, columns=8192 // row, depth=16) for x in (many, few))
    if not form.gpu.nvidia or form.operand == torch.float32:
        many, few = replace(many, stages=1), replace(few, stages=1)
    return [Rung(many, 2), Rung(few)]
