"""The schedule that a GPU kernel gets without tuning."""

from dataclasses import replace

from ...formats.table import cdiv
from ...ir.matmul import Matmul
from ...signatures.all_gather import Gathering
from ...targets.cuda import Gpu
from ..settings import Schedule
from .tiling import GpuTiling, Plan, copies_whole

GATHERING = Gathering(overlap_from=1024, chunk_rows=512, most_chunks=4)
"""A launch on fewer rows would leave multiprocessors idle."""
_FEWEST_CHUNKS = 2
_MOST_PARTS = 32


def fitted(matmul: Matmul, gpu: Gpu, tiling: GpuTiling, resident: int = 1) -> GpuTiling:
    """`tiling` with fewer stages, or shorter chunks, until `resident` blocks fit in a multiprocessor."""
    while Plan(matmul, gpu, tiling).shared_bytes * resident > gpu.shared_bytes and (tiling.stages, tiling.depth) != (
        2,
        32,
    ):
        shorter = tiling.stages <= 3 and tiling.depth > 32
        tiling = replace(tiling, depth=tiling.depth // 2) if shorter else replace(tiling, stages=tiling.stages - 1)
    return tiling


def default_gpu_schedule(matmul: Matmul, gpu: Gpu) -> Schedule:
    if matmul.n == 0:
        return Schedule((GpuTiling(0, 8, 2),), GATHERING)

    def split(tiling: GpuTiling, resident: int) -> GpuTiling:
        """With as many parts of k as give each multiprocessor `resident` blocks."""
        tiling = fitted(matmul, gpu, tiling, min(resident, 2))
        tiles = cdiv(matmul.n, tiling.task_columns) * cdiv(tiling.up_to, tiling.task_rows)
        most = min(Plan(matmul, gpu, tiling).chunks // _FEWEST_CHUNKS, _MOST_PARTS)
        return replace(tiling, parts=max(1, min(resident * gpu.multiprocessors // tiles, most)))

    if gpu.warpgroups and copies_whole(matmul):
        large = GpuTiling(0, 128, 1, column_warps=8, stages=5, warpgroups=True)
    else:
        large = GpuTiling(0, 64, 2, row_warps=2, depth=128 if matmul.a.integer else 64)
    tilings = [split(GpuTiling(16, 16, 2), 4), split(GpuTiling(64, 32, 2, row_warps=2), 2)]
    if (middle := split(replace(large, up_to=256), 1)).parts > 1:
        tilings.append(middle)
    return Schedule((*tilings, fitted(matmul, gpu, large)), GATHERING)
