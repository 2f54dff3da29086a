"""What a GPU schedule may choose, and what follows from it."""

from dataclasses import dataclass
from functools import cached_property

from ... import checks
from ...errors import ArgumentError
from ...formats.table import E8M0, FP4, FP8, cdiv, round_up
from ...ir.decode import Expr, size_of
from ...ir.definition import Definition
from ...ir.layout import PANEL
from ...ir.matmul import Factor, Matmul
from ...targets.cuda import Gpu
from ...targets.cuda.fragments import WarpTile, shared_weights
from ...targets.cuda.instructions import WARP, WARPGROUP, Multiply
from ...targets.cuda.intrinsics import SharedRows
from ...targets.cuda.words import RULES

COPY_BYTES = 16
LARGEST_CLUSTER = 8
FEWEST_CHUNKS = 2
"""That are worth a part of k."""
_LONGEST_BLOCK = 128
_LONGEST_INTEGER_SUM = (1 << 17) - 1
_MOST_SUMS = 128
"""That a lane can hold beside whole batches of weights."""
_FEW_ROWS = 32
"""Up to here the tensor cores have time to add up the rows as well. Above, `prepare` does that once for all tiles."""
_BARRIER_BYTES = 512
_TABLE_BYTES = 512
_RESERVED_BYTES = 1024
"""Of shared memory, which the system takes for each block."""
_REGISTER_FILE = 1 << 16
CHOICES = {
    "rows": (8, 16, 32, 64, 128, 256),
    "panels": (1, 2, 4),
    "row_warps": (1, 2, 4),
    "column_warps": (1, 2, 4, 8),
    "depth": (32, 64, 128, 256, 512),
    "stages": (2, 3, 4, 5, 6, 7, 8, 12, 16),
    "resident": (1, 2, 3, 4),
    "multicast": (1, 2),
    "teams": (1, 2, 4),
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
    """Of k. Their sums are added in order: within a cluster of up to 8 with `warpgroups`, or by a second kernel.

    With 0, which needs `warpgroups`, each call splits its last wave of tiles to suit its rows and the GPU.
    """
    warpgroups: bool = False
    """Whether it uses wgmma and bulk copies, or mma.sync and cp.async."""
    resident: int = 1
    """Its registers and shared memory must let this many blocks share a multiprocessor."""
    multicast: int = 1
    """Blocks side by side that share one copy of their rows. It needs `warpgroups`, and only whole tiles do."""
    teams: int = 1
    """Sets of warps that take a block's chunks in turn. More hide each other's waits, and need `warpgroups`."""

    def __post_init__(self) -> None:
        checks.integer("up_to", self.up_to, 0)
        checks.integer("parts", self.parts, 0 if checks.flag("warpgroups", self.warpgroups) else 1, 64)
        for name, allowed in CHOICES.items():
            if checks.integer(name, getattr(self, name), 1) not in allowed:
                raise ArgumentError(f"{name} is {getattr(self, name)}, but must be one of {allowed}.")
        checks.integer("rows * panels", self.rows * self.panels, 8, 256)
        checks.integer("the number of warps", self.warps, 1, 8)
        checks.integer("panels * column_warps", self.panels * self.column_warps, 2)
        if self.warpgroups and self.column_warps % 4:
            raise ArgumentError(f"column_warps is {self.column_warps}, but a warpgroup needs 4 or 8.")
        if self.multicast > 1 and not (self.warpgroups and self.parts <= 1 and self.task_rows > 8):
            raise ArgumentError(
                "multicast is 2, but that needs warpgroups, parts of 0 or 1, and a tile of over 8 rows."
            )
        if self.teams > 1 and not (self.warpgroups and self.multicast == 1):
            raise ArgumentError(f"teams is {self.teams}, but more than one need warpgroups, and no multicast.")
        checks.integer("the number of warps in all teams", self.all_warps, 1, 16)
        if self.stages % self.teams or self.stages < 2 * self.teams:
            raise ArgumentError(f"stages is {self.stages}, but each of {self.teams} teams needs as many, at least two.")

    @property
    def warps(self) -> int:
        """Of a team."""
        return self.row_warps * self.column_warps

    @property
    def all_warps(self) -> int:
        """Those of a block that multiply."""
        return self.warps * self.teams

    @property
    def task_rows(self) -> int:
        return self.rows * self.row_warps

    @property
    def task_columns(self) -> int:
        return PANEL * self.panels * self.column_warps


def copies_whole(matmul: Matmul) -> bool:
    """Whether the weight's lines are aligned well enough for asynchronous copies."""
    return matmul.b.nz or matmul.b.shape[2] * size_of(matmul.b.format.storage) % COPY_BYTES == 0


@dataclass(frozen=True)
class SharedFactor:
    """A chunk's scales, offsets or sums in shared memory: a line of `across` elements for each block."""

    start: int
    """Within a stage."""
    dtype: str
    across: int
    factor: Factor | None
    """The argument whose codes they are, or None if they are values for each row."""

    @property
    def line_bytes(self) -> int:
        return self.across * size_of(self.dtype)


class Plan:
    """`tiling` applied to `matmul`: its arithmetic, its extents, its registers and its shared memory."""

    def __init__(self, matmul: Matmul, gpu: Gpu, tiling: GpuTiling) -> None:
        arithmetic = gpu.arithmetic(matmul, tiling.warpgroups, min(tiling.depth, _LONGEST_BLOCK))
        self.matmul, self.gpu, self.tiling = matmul, gpu, tiling
        unprepared = ["row_factor", *["row_scale"] * tiling.warpgroups, *["row_sum"] * (tiling.rows <= _FEW_ROWS)]
        self.definition = definition = Definition(matmul, arithmetic, True, unprepared)
        self.arithmetic = arithmetic
        self.passes = 2 if tiling.rows > 128 and not self.carries else 1
        """Over a block's weights, each for some of the rows. Only one pass's sums fit beside all the totals."""
        self.pass_rows = tiling.task_rows // self.passes
        self.multiply = Multiply(arithmetic, tiling.rows // self.passes * tiling.warpgroups, gpu.converts_fp8)
        self.tile = WarpTile(matmul.b, self.multiply, tiling.rows // self.passes, tiling.panels)
        self.blocks = min(tiling.depth // definition.block, definition.blocks)
        """In a chunk."""
        self.depth, self.chunks = self.blocks * definition.block, cdiv(definition.blocks, self.blocks)
        parts = min(tiling.parts or 1, LARGEST_CLUSTER) if tiling.warpgroups else tiling.parts
        self.parts = cdiv(self.chunks, cdiv(self.chunks, parts))
        self.second_kernel = self.parts > 1 and not tiling.warpgroups
        self.scheduled_parts = self.parts if self.second_kernel else 1
        """Those that the schedule has a loop over. A cluster's blocks instead each run over some of the chunks."""
        self.threads = WARP * tiling.all_warps + WARPGROUP * tiling.warpgroups
        self.ragged_n = matmul.n % (tiling.task_columns * tiling.multicast) > 0
        self.reads_x = definition.a_is_x and matmul.k * self.multiply.operand_bytes % COPY_BYTES == 0

        self.sums = self.tile.rows * tiling.panels // 2
        """That each lane holds, for a pass over a half of the weight's columns."""
        self.totals = self.sums * self.passes * matmul.halves
        is_crowded = self.totals + self.sums > _MOST_SUMS and not self.carries and self.passes == 1
        in_block = definition.block // self.multiply.step
        most = max((2 if is_crowded else 4) // tiling.panels, 1) if tiling.warpgroups else 1
        self.steps = max(steps for steps in range(1, most + 1) if in_block % steps == 0)
        """Instructions along k that are decoded, and then multiplied, together."""
        self.batches = in_block // self.steps
        """Of steps, in a block."""
        self.decoded_batches = 2 if tiling.warpgroups and self.passes == 1 else 1
        """That registers hold. With two, one is decoded while the other is multiplied."""
        self.chunks_in_a_turn = 2 if tiling.warpgroups and tiling.rows <= 16 else 1
        """Of the main loop. With so few rows, the loop's own instructions count."""
        self.row_sums = tiling.rows // 2 * ("row_sum" in definition.unprepared)
        """Registers for the sums of a lane's rows, which are their products with one more panel, of ones."""
        self._lay_out_shared_memory()

    def _lay_out_shared_memory(self) -> None:
        matmul, tiling = self.matmul, self.tiling
        self.weights = shared_weights(self.tile, self.depth, tiling.task_columns)
        self.rows = SharedRows(tiling.task_rows, self.depth * self.multiply.operand_bytes, tiling.warpgroups)
        self.table = 0 if (matmul.b.format.name, self.arithmetic.b) in RULES else _BARRIER_BYTES
        """Where the format's values lie, if they are looked up."""
        end, self.factors = self.rows.bytes + self.weights.runs * self.weights.pitch, dict[str, SharedFactor]()
        if tiling.warpgroups and (self.scales_weights or not self.carries):
            columns = {"column_scale_codes": matmul.column_scale, "column_offset_codes": matmul.offset}
            found = [(name, factor.storage, tiling.task_columns, factor) for name, factor in columns.items() if factor]
            rows = ["row_sum"] * ("row_sum" in self.definition.prepared)
            rows += ["row_scale"] * ("row_scale" in self.definition.unprepared)
            for name, *about in (*found, *((name, "float32", tiling.task_rows, None) for name in rows)):
                self.factors[name] = SharedFactor(end, *about)  # type: ignore[arg-type]
                end += self.blocks * self.factors[name].line_bytes
        self.first_stage = round_up(_BARRIER_BYTES + _TABLE_BYTES * bool(self.table), self.rows.alignment)
        self.stage_bytes = round_up(end, self.rows.alignment)
        self.shared_bytes = self.first_stage + max(tiling.stages * self.stage_bytes, self._arriving(self.parts))

    def _arriving(self, parts: int) -> int:
        """The bytes of sums that a block's first team gets at once. They land where the stages were."""
        tiling = self.tiling
        from_cluster = int(round_up(tiling.warps, parts)) if tiling.warpgroups and parts > 1 else 0
        return max(from_cluster, (tiling.teams - 1) * tiling.warps) * WARP * self.totals * 4

    @cached_property
    def possible_parts(self) -> tuple[int, ...]:
        if self.tiling.parts:
            return (self.parts,)
        most, room = min(max(self.chunks // FEWEST_CHUNKS, 1), LARGEST_CLUSTER), self.shared_bytes - self.first_stage
        counts = dict.fromkeys((1, *range(self.tiling.multicast, most + 1, self.tiling.multicast)))
        return tuple(parts for parts in counts if self._arriving(parts) <= room)

    @property
    def splits_at_launch(self) -> bool:
        return len(self.possible_parts) > 1

    @property
    def persistent(self) -> bool:
        """Whether a block may stay for more tasks. It cannot once sums have landed on its stages."""
        return 1 in self.possible_parts and self.tiling.teams == 1

    @property
    def carries(self) -> bool:
        """Whether the tensor cores carry one sum through a whole part of k, which is then scaled once.

        Hopper's lose under 2^-24 of S for each term, as float32 does, except in FP8.
        """
        matmul, arithmetic = self.matmul, self.arithmetic
        exact = matmul.k <= _LONGEST_INTEGER_SUM if matmul.a.integer else arithmetic.a not in FP8
        return self.tiling.warpgroups and exact and not matmul.offset and (self.scales_weights or not matmul.group)

    @property
    def scales_weights(self) -> bool:
        """Whether weights are scaled as they are decoded. In bfloat16, fp4 times an mx scale is exact or infinite."""
        matmul, scale = self.matmul, self.matmul.column_scale
        exact = scale and (scale.rule, matmul.b.format.name, self.arithmetic.b) == (E8M0, FP4, "bfloat16")
        return bool(self.tiling.warpgroups and exact and not matmul.offset)

    @property
    def shifts_weights(self) -> bool:
        """Whether offsets that are small integers, as zero points are, join the weights as those are decoded."""
        return "row_sum" in self.factors and self.matmul.b.format.integer and self.passes == 1

    @property
    def fetches_ahead(self) -> bool:
        """Whether a batch's stored bits are fetched two batches before it is multiplied, or one."""
        return self.decoded_batches == 2 and self.blocks * self.batches % 2 == 0 and not self.fetches_operands

    @property
    def fetches_operands(self) -> bool:
        """Whether the stored words are operands already. The assembler then gives both the same registers."""
        return self.matmul.b.transposed and self.matmul.b.format.name == self.arithmetic.b

    def tiles_for(self, rows: Expr) -> Expr:
        across = round_up(cdiv(self.matmul.n, self.tiling.task_columns), self.tiling.multicast)
        return cdiv(rows, self.tiling.task_rows) * across

    @property
    def _first_registers(self) -> int:
        """Those that each thread starts with."""
        return min(_REGISTER_FILE // (self.tiling.resident * self.threads) // 8 * 8, 255)

    @property
    def registers(self) -> tuple[int, int]:
        """How many a thread may have if it multiplies, and if it only copies."""
        tiling, each = self.tiling, self._first_registers
        if not tiling.warpgroups or each >= 232:
            return each, each
        copying = 40 if each > 80 else 32
        return (each * (tiling.all_warps + 4) - 4 * copying) // tiling.all_warps // 8 * 8, copying

    @property
    def _registers_needed(self) -> int:
        """An estimate, with a margin for addresses and for decoding."""
        sums, panels = self.totals + self.sums * (not self.carries) + self.row_sums, self.tiling.panels
        factors = 2 * panels * sum(factor is not None for factor in (self.matmul.column_scale, self.matmul.offset))
        if self.tiling.warpgroups:
            # The assembler loads the factors of a lane's rows early, and the more so the more blocks there are.
            early = sum(not shared.factor for shared in self.factors.values()) * self.blocks * self.tiling.rows // 8
            if self.passes > 1:  # there is no room for that, nor to fetch until the last pass is multiplied
                return sums + 4 * self.steps * panels + 24
            decoding = self.steps * (8 * panels + max(self.weights.words, 5 * panels))
            return sums + decoding + factors * bool(self.factors) + early + 12
        copies = self.stage_bytes // (COPY_BYTES * self.threads)  # the assembler keeps each one's addresses
        return int(sums + 16 * panels + self.blocks * factors + max(48, 16 + 6 * copies))

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be built, if it cannot."""
        tiling, gpu = self.tiling, self.gpu
        if tiling.warpgroups and not gpu.warpgroups:
            return f"{gpu.name} has no wgmma"
        if tiling.warpgroups and not copies_whole(self.matmul):
            return f"bulk copies need the weight's lines to be multiples of {COPY_BYTES} bytes"
        if self.matmul.experts and max(self.possible_parts) > 1:
            return "experts take k in one part"
        if tiling.warpgroups and tiling.task_rows > 256:
            return "a tensor map copies at most 256 rows"
        if not self.fits_shared_memory:
            return (
                f"it needs {self.shared_bytes} bytes of shared memory, and {gpu.name} has {self._room} for each block"
            )
        if tiling.resident * tiling.teams > 1 and self.spills:
            return f"a multiprocessor has too few registers for resident={tiling.resident} and teams={tiling.teams}"
        if self.passes > 1 and not (tiling.warpgroups and self.batches == 1 and self.matmul.halves == 1):
            return "with scales along k, 256 rows need warpgroups, short blocks, and columns that are not paired"
        if self.sums > 64 and not self.carries:
            return "rows * panels may be over 128 only with warpgroups, and with no scales or offsets along k"
        return None

    @property
    def _room(self) -> int:
        return (self.gpu.shared_bytes + _RESERVED_BYTES) // self.tiling.resident - _RESERVED_BYTES

    @property
    def fits_shared_memory(self) -> bool:
        return self.shared_bytes <= self._room

    @property
    def spills(self) -> bool:
        """The assembler also wants any one instruction to fit in the registers that a thread starts with."""
        longest = self.multiply.warpgroup_rows // 2 + 32
        return self._registers_needed > self.registers[0] or longest > self._first_registers
