"""A rough count of the cycles that a Hopper tiling takes, which is enough to rank tilings and splits of k.

Its constants are rounded from least-squares fits to the logarithms of timings on an H200, at 1.9 GHz.
The sizes are integers when a schedule is chosen, and expressions in the host code that splits k at each call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from math import hypot
from operator import floordiv, mod

from tvm import tirx

from ...formats.table import FP4, cdiv, round_up
from ...ir.decode import Expr
from ..sharing import divided_up
from .tiling import LARGEST_CLUSTER, Plan

_SHORTEST_PRODUCT = 18
"""A wgmma takes a cycle for two rows, but no fewer than this."""
_DECODING, _SLOW_DECODING, _LOOP = 0.57, 1.8, 45
"""Instructions for each byte of a lane's operands; the factor for fp4 and transposed storage; and a chunk's others."""
_ALONE = 0.55
"""What each instruction adds to the time that one warp needs for a chunk."""
_L2_BYTES, _MEMORY_BYTES, _LATENCY = 80, 2200, 1300
"""That reach one multiprocessor in a cycle, and all of them; and the wait for the first."""
_LAUNCH, _START, _MEETING, _CROWDING = 4000, 3200, 400, 150
"""Once in a call; for each block; more where k is split; and more where blocks share a multiprocessor."""
_STORING, _SENDING = 10, 13
"""For each of a lane's totals; the second also for each warp."""
_GROUPS = 18, 18, 16, 16, 16, 16, 16, 8
"""Of a typical chip's multiprocessors. A cluster of more than two stays within one, and the rest are in none."""
Operation = Callable[[Expr, Expr], Expr]


def _either(on_integers: Operation, on_expressions: Operation) -> Operation:
    return lambda a, b: (on_integers if isinstance(a, int) and isinstance(b, int) else on_expressions)(a, b)


_least, _most = _either(min, tirx.min), _either(max, tirx.max)
# TVM's own `//` and `%` take minutes to lower, where several divisors are known only at the call.
_quotient, _remainder = _either(floordiv, tirx.truncdiv), _either(mod, tirx.truncmod)
_divided_up = _either(cdiv, divided_up)


@lru_cache(256)
def _chunk_cycles(plan: Plan, together: int, peers: int) -> int:
    """For `together` blocks to take a chunk each. The limits overlap, but not fully, so this is their norm."""
    tiling, layout, size = plan.tiling, plan.matmul.b, plan.multiply.operand_bytes
    products = plan.depth // plan.multiply.step * (tiling.panels + bool(plan.row_sums))
    multiplying = products * max(tiling.rows / 2, _SHORTEST_PRODUCT)
    decoding = _DECODING * plan.depth * tiling.panels * size * (1 if layout.format.bits < 8 * size else 0.5)
    decoding *= _SLOW_DECODING if layout.transposed or layout.format.name == FP4 else 1
    scaling = 0 if plan.carries else plan.blocks * plan.sums * plan.passes * max(len(plan.factors), 1)
    issuing, warpgroups = decoding + scaling + _LOOP, together * tiling.warps / 4
    copying = together * (plan.stage_bytes - plan.rows.bytes * (1 - 1 / peers)) / _L2_BYTES
    waits = (_ALONE * issuing + multiplying) / tiling.teams, _LATENCY / (tiling.stages - tiling.teams)
    return round(hypot(warpgroups * multiplying, warpgroups * issuing, copying, *waits))


@dataclass(frozen=True)
class Room:
    multiprocessors: Expr
    clusters: Callable[[Expr], Expr]
    """From a size, to how many such clusters of a kernel's blocks the GPU holds at once."""
    named: Callable[[Expr], Expr] = lambda value: value
    """For a value that is used again. TVM and LLVM would go through its whole expression at each use."""


@dataclass(frozen=True)
class Launch:
    """A call's `tiles`, of which those that do not fill a wave are each cut into `parts`."""

    plan: Plan
    tiles: Expr
    room: Room
    parts: Expr

    @property
    def cluster(self) -> Expr:
        """It is a tile's parts, or pairs of whole tiles that may share their rows."""
        return _most(self.parts, self.plan.tiling.multicast)

    @cached_property
    def _slots(self) -> Expr:
        wanted = _quotient(self.plan.tiling.resident * self.room.multiprocessors, self.cluster)
        return self.room.named(_most(_least(self.room.clusters(self.cluster), wanted) * self.cluster, 1))

    @cached_property
    def whole(self) -> Expr:
        """The tiles that one block takes alone. They fill whole clusters."""
        return self.room.named(self.tiles - _remainder(self.tiles, self._slots)) if self.plan.splits_at_launch else 0

    @property
    def blocks(self) -> Expr:
        return self.whole + (self.tiles - self.whole) * self.parts

    def _waves_cycles(self, blocks: Expr, parts: int) -> Expr:
        plan, tiling, resident = self.plan, self.plan.tiling, self.plan.tiling.resident
        peers, blocks = tiling.multicast if parts == 1 else 1, self.room.named(blocks)
        alone, crowded = (_chunk_cycles(plan, together, peers) for together in (1, resident))
        others = self.room.named(_least(_divided_up(blocks, self.room.multiprocessors), resident) - 1)
        chunk = alone + others * ((crowded - alone) // max(resident - 1, 1))
        chunks = round_up(plan.matmul.halves * cdiv(plan.chunks, parts), tiling.teams)
        meeting = _MEETING + _SENDING * plan.totals * tiling.warps
        ends = _STORING * plan.totals + meeting * (parts > 1) + _START * (not self._stays) + _CROWDING * others
        return _divided_up(blocks, self._slots) * (chunks * chunk + ends)

    @property
    def _stays(self) -> bool:
        """Whether a block goes on to another tile."""
        return self.parts == 1 and self.plan.persistent

    @property
    def cycles(self) -> Expr:
        """`parts` must be an integer."""
        waves = self._waves_cycles(self.whole, 1) + self._waves_cycles(self.blocks - self.whole, self.parts)
        busy, layout = self.room.named(waves + _START * self._stays), self.plan.matmul.b
        reading = layout.k * layout.n * layout.format.bits // 8 // _MEMORY_BYTES
        return _LAUNCH + _most(busy, reading + _quotient(busy, 8))

    @property
    def filled(self) -> float:
        """The share of the GPU's room for blocks that is in use, on average."""
        waves = self.whole / self._slots + cdiv(self.blocks - self.whole, self._slots) / self.parts
        return float(self.tiles / (waves * self.plan.tiling.resident * self.room.multiprocessors))


def best_parts(plan: Plan, tiles: Expr, room: Room) -> Expr:
    if len(plan.possible_parts) == 1:
        return plan.possible_parts[0]
    base = LARGEST_CLUSTER + 1
    ranked = (Launch(plan, tiles, room, parts).cycles * base + parts for parts in plan.possible_parts)
    return _remainder(reduce(_least, ranked), base)


def typical_launch(plan: Plan, rows: int) -> Launch:
    def clusters(size: int) -> int:
        groups = _GROUPS if size > 2 else (plan.gpu.multiprocessors,)
        return sum(group * plan.tiling.resident // size for group in groups)

    sizes = plan.tiles_for(rows), Room(plan.gpu.multiprocessors, clusters)
    return Launch(plan, *sizes, best_parts(plan, *sizes))
