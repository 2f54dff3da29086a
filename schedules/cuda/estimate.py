"""A rough count of the cycles that a Hopper tiling takes, which is enough to rank tilings and splits of k.

The sizes are integers when a schedule is chosen, and expressions in the host code that splits k at each call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import floordiv, mod

from tvm import tirx

from ...formats.table import cdiv
from ...ir.decode import Expr
from ..sharing import divided_up
from .tiling import LARGEST_CLUSTER, Plan

_OPERATIONS = 8192
"""That a multiprocessor's tensor cores do in a cycle, on operands of one byte."""
_L2_BYTES = 32
"""That reach a multiprocessor in a cycle, when all are reading."""
_START, _MEETING = 1500, 700
_GROUPS = 18, 18, 18, 18, 18, 16, 16, 10
Operation = Callable[[Expr, Expr], Expr]


def _either(on_integers: Operation, on_expressions: Operation) -> Operation:
    return lambda a, b: (on_integers if isinstance(a, int) and isinstance(b, int) else on_expressions)(a, b)


_least, _most = _either(min, tirx.min), _either(max, tirx.max)
# TVM's own `//` and `%` take minutes to lower, where several divisors are known only at the call.
_quotient, _remainder = _either(floordiv, tirx.truncdiv), _either(mod, tirx.truncmod)
_divided_up = _either(cdiv, divided_up)


def _chunk_cycles(plan: Plan, together: int, peers: int) -> int:
    """The busiest of the tensor cores, the schedulers and L2, and a little of the others, which never overlap fully."""
    tiling, size = plan.tiling, plan.multiply.operand_bytes
    multiplying = 2 * tiling.task_rows * tiling.task_columns * plan.depth * size / _OPERATIONS
    multiplying *= 1 + plan.row_sums / plan.sums
    decoding = plan.depth * tiling.panels * size * (0.5 if plan.matmul.b.format.bits < 8 * size else 0.25)
    scaling = 0 if plan.carries else plan.blocks * plan.sums * max(len(plan.factors), 1)
    issuing = tiling.warps / 4 * (1.5 * decoding + scaling + 80)
    copying = (plan.stage_bytes - plan.rows.bytes * (1 - 1 / peers)) / _L2_BYTES
    if tiling.warps * together == 4:  # nothing hides a lone warpgroup's waits
        issuing = 1.5 * issuing + multiplying
    *lesser, busiest = sorted((multiplying, issuing, copying))
    return round(together * (busiest + sum(lesser) / 4))


@dataclass(frozen=True)
class Room:
    multiprocessors: Expr
    clusters: Callable[[Expr], Expr]
    """From a size, to how many such clusters of a kernel's blocks the GPU holds at once."""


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

    @property
    def _slots(self) -> Expr:
        wanted = _quotient(self.plan.tiling.resident * self.room.multiprocessors, self.cluster)
        return _most(_least(self.room.clusters(self.cluster), wanted) * self.cluster, 1)

    @property
    def whole(self) -> Expr:
        """The tiles that one block takes alone. They fill whole clusters."""
        return self.tiles - _remainder(self.tiles, self._slots) if self.plan.splits_at_launch else 0

    @property
    def blocks(self) -> Expr:
        return self.whole + (self.tiles - self.whole) * self.parts

    def _waves_cycles(self, blocks: Expr, parts: int) -> Expr:
        plan, resident = self.plan, self.plan.tiling.resident
        peers = plan.tiling.multicast if parts == 1 else 1
        alone, crowded = (_chunk_cycles(plan, together, peers) for together in (1, resident))
        others = _least(_divided_up(blocks, self.room.multiprocessors), resident) - 1
        chunk = alone + others * ((crowded - alone) // max(resident - 1, 1))
        meeting = _MEETING + 4 * plan.tiling.task_rows * plan.tiling.task_columns // _L2_BYTES
        # Only where no tile is cut does a block stay for the next one.
        ends = 6 * plan.sums + meeting * (parts > 1) + _START * (self.parts > 1)
        return _divided_up(blocks, self._slots) * (plan.matmul.halves * cdiv(plan.chunks, parts) * chunk + ends)

    @property
    def cycles(self) -> Expr:
        """`parts` must be an integer."""
        waves = self._waves_cycles(self.whole, 1) + self._waves_cycles(self.blocks - self.whole, self.parts)
        return waves + _START * (self.parts == 1)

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
    room = Room(sum(_GROUPS), lambda size: sum(group * plan.tiling.resident // size for group in _GROUPS))
    sizes = plan.tiles_for(rows), room
    return Launch(plan, *sizes, best_parts(plan, *sizes))
