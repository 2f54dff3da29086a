"""A rough count of the cycles that a Hopper tiling takes, which is enough to rank tilings."""

from ...formats.table import cdiv
from .tiling import Plan

_OPERATIONS = 8192
"""That a multiprocessor's tensor cores do in a cycle, on operands of one byte."""
_L2_BYTES = 32
"""That reach a multiprocessor in a cycle, when all are reading."""
_START, _MEETING = 1500, 700


def _usable_slots(plan: Plan) -> int:
    """A cluster stays within a group of multiprocessors. Those come in pairs, so larger clusters leave some idle."""
    slots = plan.tiling.resident * plan.gpu.multiprocessors
    return slots if 2 * plan.tiling.resident % plan.cluster == 0 else slots * 9 // 10


def _chunk_cycles(plan: Plan, together: int) -> float:
    """The busiest of the tensor cores, the schedulers and L2, and a little of the others, which never overlap fully."""
    tiling, size = plan.tiling, plan.multiply.operand_bytes
    multiplying = 2 * tiling.task_rows * tiling.task_columns * plan.depth * size / _OPERATIONS
    decoding = plan.depth * tiling.panels * size * (0.5 if plan.matmul.b.format.bits < 8 * size else 0.25)
    scaling = 0 if plan.carries else plan.blocks * plan.sums * max(len(plan.factors), 1)
    issuing = tiling.warps / 4 * (1.5 * decoding + scaling + 80)
    copying = (plan.stage_bytes - plan.rows.bytes * (1 - 1 / tiling.multicast)) / _L2_BYTES
    if tiling.warps * together == 4:  # nothing hides a lone warpgroup's waits
        issuing = 1.5 * issuing + multiplying
    *lesser, busiest = sorted((multiplying, issuing, copying))
    return busiest + sum(lesser) / 4


def cycles(plan: Plan, rows: int) -> float:
    tiling, blocks = plan.tiling, plan.blocks_for(rows)
    waves, sent = cdiv(blocks, _usable_slots(plan)), 4 * tiling.task_rows * tiling.task_columns
    together = min(tiling.resident, cdiv(blocks, plan.gpu.multiprocessors))
    ending = 12 * plan.sums + (_MEETING + sent / _L2_BYTES) * (plan.parts > 1)
    return float(_START + waves * (together * cdiv(plan.chunks, plan.parts) * _chunk_cycles(plan, together) + ending))
