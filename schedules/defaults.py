"""The schedule that a kernel gets without tuning."""

from dataclasses import replace

from ..formats.table import cdiv
from ..ir.layout import PANEL
from ..ir.matmul import Matmul
from ..targets.cpu import Cpu
from ..targets.cuda import Gpu
from .cuda.defaults import default_gpu_schedule
from .settings import Schedule, Tiling

_TASK_ROWS = 256
"""Enough rows that decoding costs 1% of a task, and few enough that its sums stay in the L2 cache."""
_TASK_COLUMNS = 128
_SLAB_BYTES = 256 << 10
"""The most that is prefetched at once: the L2 cache has to hold it beside the slab in use."""
_FLOAT_SLAB_BYTES = 32 << 10
"""The same for 8-bit and 16-bit floats under a dot product, which are read in at most two streams."""
_SHORT_STRIP_BYTES = 48 << 10
"""Up to here, a strip is better prefetched whole than a chunk at a time."""
_ACROSS_SLAB_BYTES = 32 << 10
"""The same for storage that does not run along k, whose pieces compete for a few of the cache's sets."""
_FEWEST_TASKS = 8


def default_schedule(matmul: Matmul, target: Cpu | Gpu) -> Schedule:
    return default_gpu_schedule(matmul, target) if isinstance(target, Gpu) else _default_cpu_schedule(matmul, target)


def _default_cpu_schedule(matmul: Matmul, cpu: Cpu) -> Schedule:
    if matmul.n == 0:
        return Schedule((Tiling(0, 1, 1),))
    layout, arithmetic = matmul.b, cpu.dot_for(matmul).arithmetic
    block = arithmetic.block(matmul)
    blocks = min(256 // block if block < 128 else 1, cdiv(matmul.k, block))
    along_k, in_panels = layout.nz != layout.transposed, layout.nz and not layout.transposed
    wide_floats = in_panels and layout.format.bits >= 8 and not layout.format.integer and arithmetic.depth == 2

    def strips(panels: int, columns: int) -> int:
        """As many as make `columns`, short of leaving threads without tasks."""
        return max(1, min(columns, matmul.n // _FEWEST_TASKS) // (panels * PANEL))

    def slab(tiling: Tiling, most_bytes: int) -> Tiling:
        chunk_bytes = tiling.blocks * block * tiling.task_columns * layout.format.bits // 8
        return replace(tiling, lookahead=min(cdiv(matmul.k, tiling.blocks * block), max(most_bytes // chunk_bytes, 1)))

    def streaming(up_to: int, rows: int, panels: int) -> Tiling:
        """For few rows, where what counts is reading the weights in order and decoding them on the way."""
        # Scales that are converted a block at a time hide behind the multiplications.
        tiling = Tiling(up_to, rows, panels, 1 if layout.nz else blocks, cdiv(up_to, rows))
        if not along_k:
            return slab(replace(tiling, strips=strips(panels, 128 if layout.nz else 256)), _ACROSS_SLAB_BYTES)
        if layout.nz:
            tiling = replace(tiling, strips=cdiv(layout.format.tile_width, panels * PANEL))
        return slab(tiling, _FLOAT_SLAB_BYTES if wide_floats else _SLAB_BYTES)

    def blocked(up_to: int, rows: int, panels: int) -> Tiling:
        """For many rows, where what counts is keeping the multipliers busy."""
        tiles, across = cdiv(up_to or _TASK_ROWS, rows), strips(panels, _TASK_COLUMNS)
        # A burst for an instruction that takes more weights would flood the miss queues.
        bursts = not up_to and layout.format.bits == 4 and arithmetic.depth <= 2
        tiling = Tiling(up_to, rows, panels, blocks, tiles, across, buffered=True, bursts=bursts)
        strip_bytes = matmul.k * panels * PANEL * layout.format.bits // 8
        if up_to and along_k and strip_bytes <= (_SHORT_STRIP_BYTES if layout.nz else _SLAB_BYTES):
            return replace(tiling, strips=1, lookahead=cdiv(matmul.k, blocks * block))
        return replace(tiling, strips=min(across, 2)) if up_to and layout.nz and layout.transposed else tiling

    bits, depth = layout.format.bits, arithmetic.depth
    if layout.format.name == "hifloat8" and (layout.format.name, arithmetic.b) not in cpu.lookups:
        # Its rule is long enough to hide any latency, and each copy of it takes long to compile.
        return Schedule((blocked(0, 6, 2 if cpu.vector_bits == 512 else 1),))
    if cpu.vector_bits < 512:
        # Up to three tiles, decoding int4 again in each costs less than keeping them.
        several = (streaming(16, 6, 1),) if in_panels and layout.format.name == "int4" and depth == 1 else ()
        return Schedule((streaming(1, 1, 4), streaming(2, 2, 2), *several, blocked(0, 6, 1)))
    # Tiles of 8 rows are the fastest, but splitting a few rows into those leaves tiles too short to hide latency.
    # Taller ones leave few registers for decoding.
    tall = 12 if bits == 4 or bits * depth == 32 else 10
    some, many = blocked(4 * tall, tall, 2), blocked(0, 8, 2)
    if not layout.nz and layout.transposed:  # 16 lines of storage are all that share a cache set in peace
        return Schedule((streaming(12, 12, 1), some, many))
    if not layout.nz:  # a strip should take whole cache lines
        return Schedule((streaming(5, 5, 4), blocked(24, 6, 4), blocked(0, 6, 4)))
    if wide_floats:  # one tile reads each weight once, and keeps none
        one_tile = (
            (blocked(10, 10, 2), replace(streaming(16, 16, 1), unroll=2)) if bits == 8 else (streaming(12, 12, 2),)
        )
        return Schedule((streaming(4, 4, 2), *one_tile, some, many))
    # Panels hide latency, but each is one more stream. Two will do where an instruction takes 64 bytes of weights.
    most = 5 if in_panels else 4
    few = streaming(4, 4, 2) if bits * max(depth, 2) >= 32 else streaming(most, most, 4)
    # Where decoding is the limit, two rows run a tenth faster in a nest of their own.
    fewest = (streaming(2, 2, 4),) if depth == 1 and bits == 4 and in_panels else ()
    # With one product an instruction, decoding again in a second tile costs less than keeping the weights.
    return Schedule((*fewest, few, streaming(2 * tall, tall, 2) if depth == 1 else some, many))
