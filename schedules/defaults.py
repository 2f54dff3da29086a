"""The schedule that a kernel gets without tuning."""

from ..ir.matmul import Matmul
from ..targets.cpu import Cpu
from .settings import Schedule, Tiling


def default_schedule(matmul: Matmul, cpu: Cpu) -> Schedule:
    if cpu.vector_bits < 512:
        return Schedule((Tiling(1, 1, 2, 1, 2, 1, 1, 99), Tiling(0, 6, 1, 1, 1, 43, 8, 1)))
    return Schedule((Tiling(4, 4, 4, 1, 2, 1, 1, 99), Tiling(0, 6, 4, 1, 1, 43, 1, 16)))
