"""What a GPU schedule may choose, and what follows from it."""

from dataclasses import dataclass

from ... import checks
from ...errors import ArgumentError
from ...formats.table import cdiv, round_up
from ...ir.decode import size_of
from ...ir.definition import Definition
from ...ir.layout import PANEL
from ...ir.matmul import Matmul
from ...targets.cuda import Gpu
from ...targets.cuda.fragments import WarpTile, shared_weights
from ...targets.cuda.instructions import WARP, Multiply
from ...targets.cuda.intrinsics import SharedRows
from ...targets.cuda.words import RULES

COPY_BYTES = 16
_LONGEST_BLOCK = 128
_BARRIER_BYTES = 128
_TABLE_BYTES = 512
CHOICES = {
    "rows": (8, 16, 32, 64, 128),
    "panels": (1, 2, 4),
    "row_warps": (1, 2, 4),
    "column_warps": (1, 2, 4, 8),
    "depth": (32, 64, 128, 256, 512),
    "stages": (2, 3, 4, 5, 6, 7, 8),
}


@dataclass(frozen=True)
class GpuTiling:
    """One kernel. A block of warps takes a tile of y and a part of k, a chunk at a time through shared memory."""

    up_to: int
    """It serves calls of at most this many rows; 0 for any number."""
    rows: int
    """Of a warp's tile."""
    panels: int
    """Of 16 columns in a warp's tile."""
    row_warps: int = 1
    column_warps: int = 4
    depth: int = 128
    """The k of a chunk, or the most whole blocks that fit in it."""
    stages: int = 4
    """Chunks that shared memory holds."""
    parts: int = 1
    """Of k. With several, a second kernel adds up their sums, in order."""
    warpgroups: bool = False
    """Whether it uses wgmma and bulk copies, or mma.sync and cp.async."""

    def __post_init__(self) -> None:
        checks.integer("up_to", self.up_to, 0)
        checks.integer("parts", self.parts, 1, 64)
        for name, allowed in CHOICES.items():
            if checks.integer(name, getattr(self, name), 1) not in allowed:
                raise ArgumentError(f"{name} is {getattr(self, name)}, but must be one of {allowed}.")
        checks.integer("rows * panels", self.rows * self.panels, 8, 128)
        checks.integer("the number of warps", self.warps, 1, 8)
        checks.integer("panels * column_warps", self.panels * self.column_warps, 2)
        if checks.flag("warpgroups", self.warpgroups) and self.column_warps % 4:
            raise ArgumentError(f"column_warps is {self.column_warps}, but a warpgroup needs 4 or 8.")

    @property
    def warps(self) -> int:
        return self.row_warps * self.column_warps

    @property
    def task_rows(self) -> int:
        return self.rows * self.row_warps

    @property
    def task_columns(self) -> int:
        return PANEL * self.panels * self.column_warps


def copies_whole(matmul: Matmul) -> bool:
    """Whether the weight's lines are aligned well enough for asynchronous copies."""
    return matmul.b.nz or matmul.b.shape[2] * size_of(matmul.b.format.storage) % COPY_BYTES == 0


class Plan:
    """`tiling` applied to `matmul`: its arithmetic, its extents, and its shared memory."""

    def __init__(self, matmul: Matmul, gpu: Gpu, tiling: GpuTiling) -> None:
        arithmetic = gpu.arithmetic(matmul, tiling.warpgroups, min(tiling.depth, _LONGEST_BLOCK))
        self.matmul, self.gpu, self.tiling = matmul, gpu, tiling
        self.definition = definition = Definition(matmul, arithmetic, on_gpu=True)
        self.multiply = Multiply(arithmetic, tiling.rows * tiling.warpgroups)
        self.tile = WarpTile(matmul.b, self.multiply, tiling.rows, tiling.panels)
        self.blocks = min(tiling.depth // definition.block, definition.blocks)
        """In a chunk."""
        self.depth, self.chunks = self.blocks * definition.block, cdiv(definition.blocks, self.blocks)
        self.parts = cdiv(self.chunks, cdiv(self.chunks, tiling.parts))
        self.steps = definition.block // self.multiply.step if tiling.warpgroups else 1
        """Instructions along k that are decoded, and then multiplied, together."""
        self.threads = WARP * (tiling.warps + 4 * tiling.warpgroups)
        aligned = matmul.k * self.multiply.operand_bytes % COPY_BYTES == 0
        self.reads_x = definition.a_is_x and aligned and not tiling.warpgroups

        self.weights = shared_weights(self.tile, self.depth, tiling.task_columns)
        self.rows = SharedRows(tiling.task_rows, self.depth * self.multiply.operand_bytes, tiling.warpgroups)
        self.table = 0 if (matmul.b.format.name, arithmetic.b) in RULES else _BARRIER_BYTES
        """Where the format's values lie, if they are looked up."""
        self.first_stage = _BARRIER_BYTES + _TABLE_BYTES * bool(self.table)
        self.stage_bytes = round_up(self.rows.bytes + self.weights.runs * self.weights.pitch, 128)
        self.shared_bytes = self.first_stage + tiling.stages * self.stage_bytes

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be built, if it cannot."""
        if self.tiling.warpgroups and not self.gpu.warpgroups:
            return f"{self.gpu.name} has no wgmma"
        if self.tiling.warpgroups and not copies_whole(self.matmul):
            return f"bulk copies need the weight's lines to be multiples of {COPY_BYTES} bytes"
        if self.shared_bytes > self.gpu.shared_bytes:
            return (
                f"it needs {self.shared_bytes} bytes of shared memory, and {self.gpu.name} has {self.gpu.shared_bytes}"
            )
        return None
