"""Finds a block's expert and rows from the counts, on the GPU. Each tile of an expert's rows has a slot."""

from collections.abc import Callable

from tvm import tirx

from ...formats.table import cdiv
from ...ir.decode import Expr
from ...ir.tensors import index
from ...schedules.cuda.tiling import Plan
from ...targets.cuda.instructions import WARP, number
from ...targets.declaration import Stmt
from ..dispatch import counts_of, row_bytes_of
from .memory import Memory
from .statements import only_if


class ExpertTiles:
    """Within a task, the definition's rows are those of one tile, and each array starts at that tile's own part.

    Counts are cut to fit `all_rows`, so no wrong ones lead out of bounds.
    """

    def __init__(self, plan: Plan, memory: Memory, lane: Expr) -> None:
        self._plan, self._memory, self._lane = plan, memory, lane
        self.all_rows, self.first, self._expert = (tirx.Var(name, "int64") for name in ("rows", "tile_first", "expert"))
        self._across = cdiv(plan.matmul.n, plan.tiling.task_columns * plan.tiling.multicast)
        by_row = plan.matmul.row_bytes | row_bytes_of(plan.definition)
        memory.starts |= {name: self.first * size for name, size in by_row.items()}
        memory.starts |= {name: self._expert * size for name, size in plan.matmul.expert_bytes.items()}

    def tasks(self, rows: Expr) -> Expr:
        """The most that any counts can need."""
        assert self._plan.matmul.experts
        slots = tirx.min(rows, rows // self._plan.tiling.task_rows + self._plan.matmul.experts.count)
        return slots * self._across

    def on_task(self, task: Expr, body: Callable[[Expr], Stmt]) -> Stmt:
        """`body` takes the task's number within its tile of rows. It does not run for a slot that is not needed.

        Each lane adds up some experts' rows and tiles, learns from the others where those start, and looks there.
        """
        plan, lane, height = self._plan, self._lane, self._plan.tiling.task_rows
        assert plan.matmul.experts
        experts, rows, slot = plan.matmul.experts.count, self.all_rows, (task // self._across).astype("int64")
        declaration, counts = counts_of(plan.matmul, self._memory.pointer("counts", plan.matmul.experts.dtype))
        self._memory.adopt(counts)
        before, found = self._memory.allocate("before", 2, "int64"), self._memory.allocate("found", 3, "int32")

        def put(array: Expr, *values: Expr) -> list[Stmt]:
            return [tirx.BufferStore(array, value.astype(str(array.dtype)), [at]) for at, value in enumerate(values)]

        def past_own_experts(look: Callable[[Expr, Expr], list[Stmt]]) -> Stmt:
            turn, own = tirx.Var("turn", "int32"), tirx.Var("own_rows", "int64")
            expert = lane * cdiv(experts, WARP) + turn
            count = tirx.Bind(own, tirx.min(tirx.max(counts[expert].astype("int64"), index(0)), rows))
            steps = (
                count,
                *look(expert, own),
                *put(before, tirx.min(before[0] + own, rows), tirx.min(before[1] + cdiv(own, height), rows)),
            )
            return tirx.For(turn, 0, cdiv(experts, WARP), tirx.ForKind.SERIAL, only_if(expert < experts, *steps))

        def from_lane(distance: int) -> list[Expr]:
            values = (number("fmm_shuffle", before[at].astype("int32"), (lane - distance) % WARP) for at in (0, 1))
            return [value.astype("int64") * (lane >= distance).astype("int64") for value in values]

        def look(expert: Expr, own: Expr) -> list[Stmt]:
            done = (slot - before[1]) * height
            left = tirx.min(own, rows - before[0]) - done
            return [
                only_if(
                    tirx.all(done >= 0, left > 0), *put(found, expert, before[0] + done, tirx.min(left, index(height)))
                )
            ]

        statements = [declaration, *put(before, *[index(0)] * 2), *put(found, *[index(0)] * 3)]
        statements.append(past_own_experts(lambda *_: []))
        for distance in (1, 2, 4, 8, 16):
            statements += put(
                before, *(tirx.min(before[at] + more, rows) for at, more in enumerate(from_lane(distance)))
            )
        statements += [*put(before, *from_lane(1)), past_own_experts(look)]
        for at, name in enumerate((self._expert, self.first, plan.definition.rows)):
            statements.append(tirx.Bind(name, number("fmm_warp_max", found[at]).astype("int64")))
        return tirx.SeqStmt([*statements, only_if(plan.definition.rows > 0, body(task % self._across))])
