"""The schedule that a kernel gets without tuning."""

from dataclasses import replace

from ..formats.table import cdiv
from ..ir.layout import PANEL
from ..ir.matmul import Matmul
from ..ir.quantizer import Quantization
from ..targets.cpu import Cpu
from ..targets.cuda import Gpu
from ..targets.matrix import MatrixDot
from .cuda.defaults import default_gpu_schedule
from .quantizer import Untiled
from .settings import MOST_CHUNK, Schedule, Tiling

_SLAB_BYTES = 256 << 10
"""The most that is prefetched at once: the L2 cache has to hold it beside the slab in use."""
_FLOAT_SLAB_BYTES = 32 << 10
"""The same for 16-bit floats under a dot product, which are read in at most two streams."""
_NARROW_SLAB_BYTES = 16 << 10
"""The same with narrow vectors, where memory is the limit: a slab this small is still in the nearest cache."""
_SHORT_STRIP_BYTES = 48 << 10
"""Up to here, a strip is better prefetched whole than a chunk at a time."""
_ACROSS_SLAB_BYTES = 32 << 10
"""The same for storage that does not run along k, whose pieces compete for a few of the cache's sets."""
_LONG_RUN_COLUMNS = 2048
"""Of a transposed weight. With so many, each run of storage spans pages, and memory serves it at full speed."""
_TILE_CHUNK = 512
"""The k of a strip whose decoded weights stay in the nearest cache."""


def default_schedule(matmul: Matmul | Quantization, target: Cpu | Gpu) -> Schedule:
    if isinstance(matmul, Quantization):
        return Schedule((Untiled(),))
    if isinstance(target, Gpu):
        return default_gpu_schedule(matmul, target)
    return Schedule(_Rules(matmul, target).tilings() if matmul.n else (Tiling(0, 1, 1),))


class _Rules:
    def __init__(self, matmul: Matmul, cpu: Cpu) -> None:
        self.cpu, self.layout, self.dot = cpu, matmul.b, cpu.dot_for(matmul)
        self.arithmetic, self.n = self.dot.arithmetic, matmul.n
        layout, self.block, self.is_narrow = matmul.b, self.arithmetic.block(matmul), cpu.vector_bits < 512
        short = self.block < 128 or self.is_narrow
        self.rounds, self.all_blocks = self.arithmetic.rounds(matmul), cdiv(layout.k, self.block)
        chunk = 128 * self.arithmetic.depth if self.rounds else 256 if short else 0
        self.blocks = self._blocks_in(chunk)
        self.in_panels = layout.nz and not layout.transposed
        self.sideways = self.is_narrow and layout.nz and layout.transposed
        self.wide_floats = self.in_panels and layout.format.bits == 16 and self.arithmetic.depth == 2

    def tilings(self) -> tuple[Tiling, ...]:
        name = self.layout.format.name
        if isinstance(self.dot, MatrixDot):
            return self._for_matrices(self.dot)
        if name == "hifloat8" and (name, "bfloat16") not in self.cpu.lookups:
            return (self.blocked(0, 6, 1),)  # each copy of its rule takes long to compile
        return self._for_narrow_vectors() if self.is_narrow else self._for_512_bits()

    def _for_matrices(self, dot: MatrixDot) -> tuple[Tiling, ...]:
        """No timing has confirmed these."""
        rows, panels = dot.tile
        if dot.in_vectors:
            one = [self.streaming(1, 1, 2)] * (dot in self.cpu.for_one_row)
            few = [] if self.layout.format.name == "hifloat8" else [*one, self.streaming(rows, rows, panels)]
            return *few, self.blocked(0, rows, panels)
        # Tile registers load from memory, so even few rows keep their weights. Many need wide tasks: A comes from L3.
        blocks = self._blocks_in(_TILE_CHUNK)
        few_rows = replace(self.streaming(rows, rows, panels), buffered=True)
        return few_rows, replace(self.blocked(0, rows, panels), blocks=blocks, strips=self._strips(panels, 512))

    def _for_narrow_vectors(self) -> tuple[Tiling, ...]:
        layout = self.layout
        # The last few registers are for decoding, unless the load does that.
        one_tile = 6 if self.in_panels and layout.format.bits > 4 else 5
        few = self.streaming(1, 1, 2), self.streaming(2, 2, 2), self.streaming(one_tile, one_tile, 1)
        many = self.blocked(0, 6, 1)
        if layout.format.name == "hifloat8":  # its lookup hides any latency, and each copy takes long to compile
            return self.streaming(1, 1, 1), few[-1], many
        if self.rounds and self.in_panels:
            return self._for_rounded_rows(few, many)
        # These are so quick to decode that doing it again in a second tile costs less than keeping them.
        if self.in_panels and layout.format.bits == 16:
            return *few[:2], self.streaming(18, 6, 1), many
        integer_to_float = layout.format.integer and self.arithmetic.depth == 1
        if self.in_panels and integer_to_float:
            return *few, self.streaming(10, 5, 1), many
        if layout.nz and layout.transposed and (integer_to_float or self.rounds or layout.format.bits == 4):
            two_tiles = Tiling(10, 5, 1, self._blocks_in(256), 2, self._strips(1, 128), sideways=True)
            one, two = (replace(tiling, unroll=2 if self.rounds else 1) for tiling in few[:2])
            return one, two, two_tiles, many
        # The nearest cache keeps neither 32 long lines, nor two panels of 16-bit weights that do not lie in panels.
        takes_two_panels = self.in_panels or (layout.format.bits < 16 and not layout.along_k)
        return *(few if takes_two_panels else few[-1:]), many

    def _for_rounded_rows(self, few: tuple[Tiling, ...], many: Tiling) -> tuple[Tiling, ...]:
        """Their arithmetic is so quick that a few tiles still wait for memory, unless they read it in order."""
        blocks, strips = min(2 * self.blocks, 16, self.all_blocks), self.layout.format.tile_width // PANEL
        some = self._in_slabs(Tiling(24, 6, 1, blocks, 4, strips, buffered=True), _ACROSS_SLAB_BYTES)
        tilings = *few, some, many
        # A step of nibbles, or of one row, is too short to pay for its own loop.
        return tuple(
            replace(tiling, unroll=2 if self.layout.format.bits == 4 or tiling.rows == 1 else 1) for tiling in tilings
        )

    def _for_512_bits(self) -> tuple[Tiling, ...]:
        layout, streaming, blocked = self.layout, self.streaming, self.blocked
        bits, depth = layout.format.bits, self.arithmetic.depth
        # Tiles of 8 rows are the fastest, but splitting a few rows into those leaves tiles too short to hide latency.
        # Taller ones leave few registers for decoding.
        tall = 12 if bits == 4 or bits * depth == 32 else 10
        some, many = blocked(4 * tall, tall, 2), blocked(0, 8, 2)
        if not layout.nz and layout.transposed:  # 16 lines of storage are all that share a cache set in peace
            return streaming(12, 12, 1), some, many
        if not layout.nz:  # a strip should take whole cache lines
            return streaming(5, 5, 4), blocked(24, 6, 4), blocked(0, 6, 4)
        if self.wide_floats:  # one tile reads each weight once, and keeps none
            return streaming(4, 4, 2), streaming(12, 12, 2), some, many
        # Panels hide latency, but each is one more stream. Two will do where an instruction takes 64 bytes of weights.
        most = 5 if self.in_panels else 4
        few = streaming(4, 4, 2) if bits * max(depth, 2) >= 32 else streaming(most, most, 4)
        # Where decoding is the limit, two rows run a tenth faster in a nest of their own.
        fewest = (streaming(2, 2, 4),) if depth == 1 and bits == 4 and self.in_panels else ()
        # With one product an instruction, decoding again in a second tile costs less than keeping the weights.
        return *fewest, few, streaming(2 * tall, tall, 2) if depth == 1 else some, many

    def streaming(self, up_to: int, rows: int, panels: int) -> Tiling:
        """For few rows, where what counts is reading the weights in order and decoding them on the way."""
        layout = self.layout
        # Scales that are converted a block at a time hide behind the multiplications.
        blocks = self._blocks_in(128) if self.is_narrow and layout.transposed else 1
        tiling = Tiling(up_to, rows, panels, blocks if layout.nz else self.blocks, cdiv(up_to, rows))
        if self.sideways:
            # With more rows, the sums of a wide task would leave the nearest cache.
            columns = min(_LONG_RUN_COLUMNS if rows <= 2 else 256, MOST_CHUNK // blocks * PANEL)
            return replace(tiling, strips=self._strips(panels, columns), sideways=True)
        if not layout.along_k:
            strips = self._strips(panels, 128 if layout.nz and not self.is_narrow else 256)
            return self._in_slabs(replace(tiling, strips=strips), _ACROSS_SLAB_BYTES)
        if layout.nz:
            tiling = replace(tiling, strips=cdiv(layout.format.tile_width, panels * PANEL))
        if self.is_narrow and layout.nz and layout.format.bits > 4:
            return self._in_slabs(tiling, _NARROW_SLAB_BYTES)
        return self._in_slabs(tiling, _FLOAT_SLAB_BYTES if self.wide_floats else _SLAB_BYTES)

    def blocked(self, up_to: int, rows: int, panels: int) -> Tiling:
        """For many rows, where what counts is keeping the multipliers busy."""
        layout = self.layout
        # Enough rows that decoding costs 1% or 2% of a task, and few enough that its sums stay in the L2 cache.
        task_rows, task_columns = (128, 128 if layout.transposed else 256) if self.is_narrow else (256, 128)
        tiles, across = cdiv(up_to or task_rows, rows), self._strips(panels, task_columns)
        # A burst for an instruction that takes more weights would flood the miss queues.
        most_bits = 8 if self.is_narrow and self.block == 32 else 4
        bursts = not up_to and layout.format.bits <= most_bits and self.arithmetic.depth <= 2
        # On narrow vectors, a step of integers has no room for another instruction.
        bursts |= self.is_narrow and self.arithmetic.accumulator.startswith("int")
        tiling = Tiling(
            up_to, rows, panels, self.blocks, tiles, across, buffered=True, bursts=bursts, sideways=self.sideways
        )
        strip_bytes = layout.k * panels * PANEL * layout.format.bits // 8
        if up_to and layout.along_k and strip_bytes <= (_SHORT_STRIP_BYTES if layout.nz else _SLAB_BYTES):
            return replace(tiling, strips=1, lookahead=cdiv(layout.k, self.blocks * self.block))
        return replace(tiling, strips=min(across, 2)) if up_to and layout.nz and layout.transposed else tiling

    def _blocks_in(self, depth: int) -> int:
        return min(max(depth // self.block, 1), self.all_blocks)

    def _strips(self, panels: int, columns: int) -> int:
        """Even shares of up to `columns`. Where they are too few for the threads, the call cuts them further."""
        total = cdiv(self.n, panels * PANEL)
        return int(cdiv(total, cdiv(total, max(1, columns // (panels * PANEL)))))

    def _in_slabs(self, tiling: Tiling, most_bytes: int) -> Tiling:
        depth = tiling.blocks * self.block
        chunk_bytes = depth * tiling.task_columns * self.layout.format.bits // 8
        return replace(tiling, lookahead=min(cdiv(self.layout.k, depth), max(most_bytes // chunk_bytes, 1)))
