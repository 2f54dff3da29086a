"""How evenly 2 to 192 threads share a call. It counts tasks, so it needs no more cores than one."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise, product
from typing import Any

from tvm import sym

import fractalmm as fm
from fractalmm.formats.table import cdiv
from fractalmm.ir.definition import Definition
from fractalmm.ir.layout import PANEL
from fractalmm.ir.tensors import index
from fractalmm.schedules import sharing
from fractalmm.schedules.defaults import default_schedule
from fractalmm.targets import CPUS

THREADS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192)
ROWS = (1, 4, 16, 64, 140, 256)
"""More rows are multiplied a slab at a time."""
_MODELS = ((2048, 8192, 512), (3072, 8192, 1024), (4096, 14336, 1024), (5120, 27648, 1024), (8192, 28672, 1024))
"""Of 1B, 3B, 8B, 32B and 70B weights: the hidden and inner sizes, and the width of the keys."""
SHAPES = tuple(shape for h, inner, keys in _MODELS for shape in ((h, h), (h, keys), (h, inner), (inner, h)))
ENOUGH = 7
"""With fewer of the smallest pieces for each thread, one more piece is over 15% more."""


def _busiest(sizes: list[int], threads: int) -> int:
    """The most that one thread does, if each takes its own run of tasks and then helps the next, as threads.c does."""
    runs = [deque(sizes[first:last]) for first, last in pairwise(len(sizes) * t // threads for t in range(threads + 1))]
    free = [(0, thread, 0) for thread in range(threads)]
    while free:
        done, thread, turn = heapq.heappop(free)
        turn = next((later for later in range(turn, threads) if runs[(thread + later) % threads]), threads)
        if turn < threads:
            heapq.heappush(free, (done + runs[(thread + turn) % threads].popleft(), thread, turn))
    return done


def count(op: fm.WeightQuantMatmul, target: str, rows: Iterable[int], teams: Iterable[int]) -> Iterator[dict[str, Any]]:
    matmul, cpu = op.computation(), CPUS[target]
    definition, schedule = Definition(matmul, cpu.dot_for(matmul).arithmetic), default_schedule(matmul, cpu)
    simplify = sym.Analyzer().simplify
    for m, threads in product(rows, teams):
        tiling = schedule.tiling_for(m)
        call = definition, tiling, index(m), index(threads)
        height = int(simplify(sharing.task_rows(*call))) if sharing.cuts_rows(tiling) else tiling.task_rows
        pieces = int(simplify(sharing.pieces(*call, index(height))))
        heights = [min(height, m - first) for first in range(0, m, height)]
        strips = cdiv(op.n, tiling.panels * PANEL)
        widths = [min(tiling.strips, strips - first) for first in range(0, strips, tiling.strips)]
        shares = [
            (piece + 1) * width // pieces - piece * width // pieces for width in widths for piece in range(pieces)
        ]
        mean, smallest = m * strips / threads, heights[0] * cdiv(tiling.strips, sharing.most_pieces(definition, tiling))
        yield {
            "target": target,
            "weight": op.weight,
            "activations": op.activations,
            "k": op.k,
            "n": op.n,
            "m": m,
            "threads": threads,
            "enough": mean >= ENOUGH * smallest,
            "over the mean": _busiest([height * share for height in heights for share in shares], threads) / mean,
        }


def run() -> Iterator[dict[str, Any]]:
    modes = ("int4", 128, None), ("int8", 0, None), ("int4", 128, "int8")
    for target, (weight, group, activations), (k, n) in product(("x86-64-v3", "x86-64-v4-bf16"), modes, SHAPES):
        op = fm.WeightQuantMatmul(k, n, "bfloat16", weight, group, activations=activations)
        yield from count(op, target, ROWS, THREADS)
