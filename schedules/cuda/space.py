"""The settings that the tuner may try on a GPU."""

from dataclasses import asdict

from ...ir.matmul import Matmul
from ...targets.cuda import Gpu
from ..space import Point
from .defaults import fitted
from .tiling import CHOICES, GpuTiling, Plan, copies_whole


class GpuSpace:
    """The tilings for calls of `rows` rows."""

    def __init__(self, matmul: Matmul, gpu: Gpu, rows: int) -> None:
        self._matmul, self._gpu, self._rows = matmul, gpu, rows
        self.axes = {
            **CHOICES,
            "rows": [height for height in CHOICES["rows"] if height < 2 * max(rows, 8)],
            "parts": (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if rows <= 1024 else (1,),
            "warpgroups": (False, True) if gpu.warpgroups and copies_whole(matmul) else (False,),
        }

    def setting(self, point: Point) -> GpuTiling:
        rows, panels = point["rows"], min(point["panels"], 128 // point["rows"])
        column_warps = max(point["column_warps"], 4 if point["warpgroups"] else 2 // panels)
        row_warps = min(point["row_warps"], 8 // column_warps, 1 << (max(self._rows - 1, 0) // rows).bit_length())
        shape = rows, panels, row_warps, column_warps
        tiling = GpuTiling(0, *shape, point["depth"], point["stages"], point["parts"], point["warpgroups"])
        tiling = fitted(self._matmul, self._gpu, tiling)
        return GpuTiling(**asdict(tiling) | {"parts": Plan(self._matmul, self._gpu, tiling).parts})

    def point(self, setting: GpuTiling) -> Point:
        return asdict(setting)
