"""The schedule that a GPU kernel gets without tuning."""

from dataclasses import replace

from ...formats.table import cdiv
from ...ir.matmul import Matmul
from ...signatures.all_gather import Gathering
from ...targets.cuda import Gpu
from ..settings import Schedule
from .tiling import LARGEST_CLUSTER, GpuTiling, Plan, copies_whole

GATHERING = Gathering(overlap_from=1024, chunk_rows=512, most_chunks=4)
"""A launch on fewer rows would leave multiprocessors idle."""
_FEWEST_CHUNKS = 2
_MOST_PARTS = 32


def fitted(matmul: Matmul, gpu: Gpu, tiling: GpuTiling) -> GpuTiling:
    """`tiling` with fewer stages, or shorter chunks, until its blocks fit in a multiprocessor."""
    while not Plan(matmul, gpu, tiling).fits_shared_memory and (tiling.stages, tiling.depth) != (2, 32):
        shorter = tiling.stages <= 3 and tiling.depth > 32
        tiling = replace(tiling, depth=tiling.depth // 2) if shorter else replace(tiling, stages=tiling.stages - 1)
    return tiling


def _split(matmul: Matmul, gpu: Gpu, tiling: GpuTiling, most: int) -> GpuTiling:
    """With as many parts of k as fill each multiprocessor with the blocks that it can hold."""
    while tiling.resident > 1 and Plan(matmul, gpu, tiling).spills:
        tiling = replace(tiling, resident=tiling.resident - 1)
    tiling = fitted(matmul, gpu, tiling)
    tiles = cdiv(matmul.n, tiling.task_columns) * cdiv(tiling.up_to, tiling.task_rows)
    most = min(Plan(matmul, gpu, tiling).chunks // _FEWEST_CHUNKS, most)
    return replace(tiling, parts=max(1, min(tiling.resident * gpu.multiprocessors // tiles, most)))


def _by_warps(matmul: Matmul, gpu: Gpu) -> list[GpuTiling]:
    large = GpuTiling(0, 64, 2, row_warps=2, depth=128 if matmul.a.integer else 64)
    few = GpuTiling(16, 16, 2, resident=3), GpuTiling(64, 32, 2, row_warps=2), replace(large, up_to=256)
    *small, middle = (_split(matmul, gpu, tiling, _MOST_PARTS) for tiling in few)
    return [*small, *[middle] * (middle.parts > 1), fitted(matmul, gpu, large)]


def _by_warpgroups(matmul: Matmul, gpu: Gpu) -> list[GpuTiling]:
    large = GpuTiling(0, 128, 1, column_warps=8, stages=8, warpgroups=True)
    few = replace(large, up_to=16, rows=16, resident=2), replace(large, up_to=64, rows=64), replace(large, up_to=128)
    return [
        *(_split(matmul, gpu, tiling, LARGEST_CLUSTER) for tiling in few),
        fitted(matmul, gpu, replace(large, multicast=2)),
    ]


def default_gpu_schedule(matmul: Matmul, gpu: Gpu) -> Schedule:
    if matmul.n == 0:
        return Schedule((GpuTiling(0, 8, 2),), GATHERING)
    tilings = _by_warpgroups if gpu.warpgroups and copies_whole(matmul) else _by_warps
    return Schedule(tuple(tilings(matmul, gpu)), GATHERING)
