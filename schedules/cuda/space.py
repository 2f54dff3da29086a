"""The settings that the tuner may try on a GPU."""

from dataclasses import asdict, replace

from ...ir.matmul import Matmul
from ...targets.cuda import Gpu
from ..space import Point
from .defaults import fitted
from .estimate import typical_launch
from .tiling import CHOICES, GpuTiling, Plan, copies_whole

_PARTS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32


class GpuSpace:
    """The tilings for calls of `rows` rows."""

    def __init__(self, matmul: Matmul, gpu: Gpu, rows: int) -> None:
        self._matmul, self._gpu, self._rows = matmul, gpu, rows
        hopper = gpu.warpgroups and copies_whole(matmul)
        self.axes = {
            **CHOICES,
            "rows": [height for height in CHOICES["rows"] if height < 2 * max(rows, 8) and (hopper or height <= 128)],
            "parts": (1,) if matmul.experts else (0,) * hopper + (_PARTS if rows <= 1024 else (1,)),
            "warpgroups": (False, True) if hopper else (False,),
            "multicast": CHOICES["multicast"] if hopper else (1,),
            "teams": CHOICES["teams"] if hopper else (1,),
        }

    def setting(self, point: Point) -> GpuTiling:
        """The nearest tiling that can be built, and that keeps its values in registers."""
        rows, panels, warpgroups = point["rows"], min(point["panels"], 256 // point["rows"]), point["warpgroups"]
        column_warps = max(point["column_warps"], 4 if warpgroups else 2 // panels)
        needed = 1 << (max(self._rows - 1, 0) // rows).bit_length()
        row_warps = min(point["row_warps"], 8 // column_warps, 256 // rows, needed)
        multicast = point["multicast"] if warpgroups and point["parts"] <= 1 and rows > 8 else 1
        parts = point["parts"] or int(not warpgroups)
        teams = min(point["teams"], 16 // (row_warps * column_warps)) if warpgroups and multicast == 1 else 1
        shape = {"panels": panels, "row_warps": row_warps, "column_warps": column_warps, "multicast": multicast}
        shape |= {"teams": teams, "stages": max(point["stages"] // teams, 2) * teams}
        tiling = fitted(self._matmul, self._gpu, GpuTiling(**{**point, **shape, "parts": parts, "up_to": 0}))
        plan = Plan(self._matmul, self._gpu, tiling)
        if plan.obstacle or plan.spills:
            name = next((name for name in ("resident", "teams", "panels") if getattr(tiling, name) > 1), "rows")
            return self.setting({**point, name: getattr(tiling, name) // 2})
        return replace(tiling, parts=parts and plan.parts)

    def point(self, setting: GpuTiling) -> Point:
        """If a call of these rows would cut every tile, its parts stand for 0, so that their neighbours get tried."""
        launch = typical_launch(Plan(self._matmul, self._gpu, setting), self._rows)
        return asdict(setting) | ({"parts": launch.parts} if launch.parts > 1 and not launch.whole else {})
