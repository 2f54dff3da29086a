"""The schedule that a GPU kernel gets without tuning."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, pairwise
from statistics import geometric_mean

from ...formats.table import FP8
from ...ir.matmul import Matmul
from ...runtime.communicators.gathering import Gathering
from ...targets.cuda import Gpu
from ..settings import Schedule
from .estimate import typical_launch
from .tiling import CHOICES, FEWEST_CHUNKS, GpuTiling, Plan, copies_whole

GATHERING = Gathering(overlap_from=1024, chunk_rows=512, most_chunks=4)
"""A launch on fewer rows would leave multiprocessors idle."""
_MOST_PARTS = 32
_HOPPER_TILES = (
    *((rows, 1, 4, 4, 1) for rows in (8, 16, 32)),
    *((rows, panels, 4, 2, 2) for rows in (8, 16) for panels in (1, 2)),
    *((rows, 1, 4, 1, 2) for rows in (32, 64)),
    *((rows, 2, 4, 2, 1) for rows in (32, 64)),
    (64, 1, 4, 2, 1),
    *((rows, 1, 8, 1, 1) for rows in (64, 128, 256)),
)
"""Rows, panels, column warps, teams, and blocks in a multiprocessor. With few rows, only many warps hide the waits."""
_EXPERT_TILES = ((16, 2, 4, 2, 2), (16, 1, 4, 1, 2)), ((64, 2, 4, 1, 2), (64, 1, 4, 1, 2)), ((128, 1, 8, 1, 1),)
"""For each range of rows, the best first."""
_HOPPER_LIMITS = 0, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096
_WORTH_A_KERNEL = 0.92
_LEAST_CHUNK_BYTES = 8 << 10
"""Of weights, where teams take them so fast that issuing smaller copies would hold them up."""


def fitted(matmul: Matmul, gpu: Gpu, tiling: GpuTiling) -> GpuTiling:
    """`tiling` with fewer stages, or shorter chunks, until its blocks fit in a multiprocessor."""
    while not Plan(matmul, gpu, tiling).fits_shared_memory and (tiling.stages, tiling.depth) != (2 * tiling.teams, 32):
        if tiling.stages <= 3 * tiling.teams and tiling.depth > 32:
            tiling = replace(tiling, depth=tiling.depth // 2)
        else:
            fewer = (stages for stages in CHOICES["stages"] if stages < tiling.stages and stages % tiling.teams == 0)
            tiling = replace(tiling, stages=max(fewer))
    return tiling


def buildable(matmul: Matmul, gpu: Gpu, tiling: GpuTiling) -> GpuTiling:
    """`fitted`, after giving up any of its blocks in a multiprocessor that lack registers."""
    while tiling.resident > 1 and Plan(matmul, gpu, tiling).spills:
        tiling = replace(tiling, resident=tiling.resident - 1)
    return fitted(matmul, gpu, tiling)


def _split(matmul: Matmul, gpu: Gpu, tiling: GpuTiling) -> GpuTiling:
    """With as many parts of k as fill each multiprocessor with the blocks that it can hold."""
    tiling = buildable(matmul, gpu, tiling)
    plan = Plan(matmul, gpu, tiling)
    tiles, most = plan.tiles_for(tiling.up_to), min(plan.chunks // FEWEST_CHUNKS, _MOST_PARTS)
    return replace(tiling, parts=max(1, min(tiling.resident * gpu.multiprocessors // tiles, most)))


def _by_warps(matmul: Matmul, gpu: Gpu) -> list[GpuTiling]:
    large = GpuTiling(0, 64 // matmul.halves, 2, row_warps=2, depth=128 if matmul.a.integer else 64)
    few = GpuTiling(16, 16, 2, resident=3), GpuTiling(64, 32, 2, row_warps=2)
    middle = (_split(matmul, gpu, replace(large, up_to=rows)) for rows in (128, 256))
    # A range needs a kernel of its own only if it splits k more than the next.
    ranges = pairwise([*middle, last := fitted(matmul, gpu, large)])
    return [*(_split(matmul, gpu, tiling) for tiling in few), *(a for a, b in ranges if a.parts > b.parts), last]


def _candidates(matmul: Matmul, gpu: Gpu, tiles: Iterable[tuple[int, ...]]) -> Iterator[GpuTiling]:
    """Those of `tiles` that can be built."""
    has_bytes = gpu.arithmetic(matmul, True, 128).a in ("int8", *FP8)
    for rows, panels, column_warps, teams, resident in tiles:
        depth = 128 if rows * panels <= 128 or has_bytes else 64
        tile = GpuTiling(
            0, rows, panels, 1, column_warps, depth, stages=8, warpgroups=True, resident=resident, teams=teams
        )
        if teams > 1:
            is_small = teams == 4 and depth * tile.task_columns * matmul.b.format.bits // 8 < _LEAST_CHUNK_BYTES
            tile = replace(tile, stages=16, depth=depth * (1 + is_small))
        tile = fitted(matmul, gpu, replace(tile, depth=64) if Plan(matmul, gpu, tile).spills else tile)
        # Wider operands are not short of shared memory's bandwidth, which is what two passes save.
        if not ((plan := Plan(matmul, gpu, tile)).obstacle or plan.spills) and (has_bytes or plan.passes == 1):
            yield tile


def _by_warpgroups(matmul: Matmul, gpu: Gpu) -> list[GpuTiling]:
    """The best estimate for each range of rows. A range is dropped if the next one's tiling is nearly as good."""
    tiles, tilings = [replace(tile, parts=0) for tile in _candidates(matmul, gpu, _HOPPER_TILES)], list[GpuTiling]()
    tiles += [replace(tile, multicast=2) for tile in tiles if tile.rows >= 128]
    plans = [Plan(matmul, gpu, tile) for tile in tiles]
    for below, most in reversed(list(pairwise(_HOPPER_LIMITS))):
        heights = range(most, below, (below - most) // 8)
        cycles = {plan.tiling: geometric_mean(typical_launch(plan, m).cycles for m in heights) for plan in plans}
        best = min(cycles, key=cycles.__getitem__)
        # Most calls have the fewest rows. And where memory is the limit, the estimate is too kind to a taller tile.
        worth = 1 if not below or (tilings and tilings[0].rows > 2 * most) else _WORTH_A_KERNEL
        if not tilings or cycles[best] < worth * cycles[replace(tilings[0], up_to=0)]:
            tilings.insert(0, replace(best, up_to=most if tilings else 0))
    return tilings


def _for_experts(matmul: Matmul, gpu: Gpu) -> list[GpuTiling]:
    """A tile that would hold an expert with somewhat more than the mean number of rows. There are many tasks."""
    assert matmul.experts
    if gpu.warpgroups:
        tilings = [tile for tiles in _EXPERT_TILES for tile in islice(_candidates(matmul, gpu, tiles), 1)]
    else:
        tilings = [replace(each, parts=1) for each in _by_warps(replace(matmul, experts=None), gpu)]
        tilings = [tilings[0], tilings[-1]]
    limits = [matmul.experts.count * each.task_rows * 3 // 4 for each in tilings[:-1]]
    return [replace(each, up_to=limit) for each, limit in zip(tilings, [*limits, 0], strict=True)]


def default_gpu_schedule(matmul: Matmul, gpu: Gpu) -> Schedule:
    if matmul.n == 0:
        return Schedule((GpuTiling(0, 8, 2),), GATHERING)
    tilings = _by_warpgroups if gpu.warpgroups and copies_whole(matmul) else _by_warps
    tilings = _for_experts if matmul.experts else tilings
    return Schedule(tuple(tilings(matmul, gpu)), GATHERING)
