"""The settings that the tuner may try, as named axes of ordered values."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from math import prod
from typing import Any, Protocol

from ..formats.table import cdiv
from ..ir.matmul import Matmul
from ..runtime.communicators.gathering import Gathering
from ..targets.cpu import Cpu
from ..targets.matrix import MatrixDot
from .settings import MOST_CHUNK, MOST_SUMS, TALLEST_TILE, Tiling

Point = Mapping[str, Any]
_HEIGHTS = (4, 5, 6, 8, 10, 12, 14, 16)


class Space(Protocol):
    @property
    def axes(self) -> Mapping[str, Sequence[int]]: ...

    def setting(self, point: Point) -> Any:
        """The valid setting that is nearest to `point`. Points that would give the same code give the same one."""

    def point(self, setting: Any) -> Point:
        """Where `setting` lies. Its values may fall between those of the axes."""


class CpuSpace:
    """The tilings for calls of `rows` rows."""

    def __init__(self, matmul: Matmul, cpu: Cpu, rows: int) -> None:
        self._blocks = cdiv(matmul.k, (dot := cpu.dot_for(matmul)).arithmetic.block(matmul))
        self._panels = cdiv(matmul.n, 16)
        in_tiles = isinstance(dot, MatrixDot) and not dot.in_vectors and dot.tile
        self._most_sums = prod(in_tiles) if in_tiles else (cpu.registers - 2) * cpu.vector_bits // 512
        # With many rows, a tile that leaves half of the registers empty cannot keep the multipliers busy.
        self._fewest_sums = self._most_sums // 2 if rows > 8 else 1
        self._decodes = matmul.b.format.bits < 16
        tallest = min(TALLEST_TILE, self._most_sums, rows)
        self.axes = {
            "rows": sorted({min(height, tallest) for height in ((16, 32) if in_tiles else _HEIGHTS)}),
            "panels": (1, 2, 3, 4, 6, 8),
            "blocks": sorted({min(blocks, self._blocks) for blocks in (1, 2, 4, 8, 16)}),
            "task_rows": sorted({min(height, rows) for height in (32, 64, 128, 256, 512)}),
            "strips": (1, 2, 4, 8, 16, 32, *(() if matmul.b.along_k else (64, 128))),
            "lookahead": sorted({min(chunks, self._blocks) for chunks in (0, 1, 2, 4, 8, 16, 64, 256)}),
            "buffered": (False, True),
            "bursts": (False, True),
            "unroll": (1, 2, 4),
            "sideways": (False,) if matmul.b.along_k else (False, True),
        }

    def setting(self, point: Point) -> Tiling:
        rows, blocks = point["rows"], point["blocks"]
        tiles = cdiv(point["task_rows"], rows)
        panels = min(max(point["panels"], cdiv(self._fewest_sums, rows)), self._most_sums // rows, self._panels)
        most_strips = min(MOST_CHUNK // blocks, MOST_SUMS // (tiles * rows * 16), self._panels) // panels
        sideways = point["sideways"] and point["lookahead"] > 0
        lookahead = min(point["lookahead"], 1 if sideways else cdiv(self._blocks, blocks))
        buffered = tiles > 1 and (point["buffered"] or (self._decodes and tiles > 4))
        strips, bursts = min(point["strips"], most_strips), point["bursts"] and lookahead > 0
        return Tiling(0, rows, panels, blocks, tiles, strips, lookahead, buffered, bursts, point["unroll"], sideways)

    def point(self, setting: Tiling) -> Point:
        return asdict(setting) | {"task_rows": setting.task_rows}


class GatheringSpace:
    """The ways to cut shards of each of `sizes` rows into chunks."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.axes = {
            "overlap_from": sorted({Gathering().overlap_from, *sizes, max(sizes) + 1}),
            "chunk_rows": (8, 16, 32, 64, 128, 256),
            "most_chunks": (1, 2, 4, 8, 16, 32),
        }

    def setting(self, point: Point) -> Gathering:
        return Gathering(**point)

    def point(self, setting: Gathering) -> Point:
        return asdict(setting)
