"""Finds a block's expert and rows from the counts, on the GPU. Each tile of an expert's rows has a slot."""

from collections.abc import Callable

from tvm import tirx

from ...formats.table import cdiv
from ...ir.decode import Expr
from ...ir.tensors import index
from ...schedules.cuda.tiling import Plan
from ...schedules.sharing import divided_up
from ...targets.cuda.instructions import WARP, number
from ...targets.declaration import Stmt
from ..dispatch import counts_of, row_bytes_of
from ..routines import typed
from .memory import Memory
from .statements import only_if


class ExpertTiles:
    """Within a task, the definition's rows are those of one tile, and each array starts at that tile's own part.

    Nothing can be raised from here, so counts that do not add up to `all_rows` make all of y NaN.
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
        too_many, are_right = rows + 1, tirx.Var("counts_are_right", "bool")
        before, found = self._memory.allocate("before", 2, "int64"), self._memory.allocate("found", 3, "int32")

        def put(array: Expr, *values: Expr) -> list[Stmt]:
            return [tirx.BufferStore(array, value.astype(str(array.dtype)), [at]) for at, value in enumerate(values)]

        def add(*amounts: Expr) -> list[Stmt]:
            return put(before, *(tirx.min(before[at] + more, too_many) for at, more in enumerate(amounts)))

        def past_own_experts(look: Callable[[Expr, Expr], list[Stmt]]) -> Stmt:
            turn, own = tirx.Var("turn", "int32"), tirx.Var("own_rows", "int64")
            expert = lane * cdiv(experts, WARP) + turn
            given = counts[expert].astype("int64")
            count = tirx.Bind(own, tirx.Select(given < 0, too_many, tirx.min(given, too_many)))
            steps = (
                count,
                *look(expert, own),
                *add(own, cdiv(own, height)),
            )
            return tirx.For(turn, 0, cdiv(experts, WARP), tirx.ForKind.SERIAL, only_if(expert < experts, *steps))

        def from_lane(distance: int) -> list[Expr]:
            return [
                _in_lane(before[at], (lane - distance) % WARP) * (lane >= distance).astype("int64") for at in (0, 1)
            ]

        def look(expert: Expr, own: Expr) -> list[Stmt]:
            done = (slot - before[1]) * height
            tile = put(found, expert, before[0] + done, tirx.min(own - done, index(height)))
            return [only_if(tirx.all(are_right, done >= 0, done < own), *tile)]

        statements = [declaration, *put(before, *[index(0)] * 2), *put(found, *[index(0)] * 3)]
        statements.append(past_own_experts(lambda *_: []))
        for distance in (1, 2, 4, 8, 16):
            statements += add(*from_lane(distance))
        statements.append(tirx.Bind(are_right, _in_lane(before[0], WARP - 1) == rows))
        statements += [*put(before, *from_lane(1)), past_own_experts(look)]
        for at, name in enumerate((self._expert, self.first, plan.definition.rows)):
            statements.append(tirx.Bind(name, number("fmm_warp_max", found[at]).astype("int64")))
        statements.append(only_if(tirx.Not(are_right), self._filled_with_nan(task)))
        return tirx.SeqStmt([*statements, only_if(plan.definition.rows > 0, body(task % self._across))])

    def _filled_with_nan(self, task: Expr) -> Stmt:
        """This task's share of y."""
        out, size = self._plan.matmul.out, self.all_rows * self._plan.matmul.n
        nan = 0 if out.integer else (1 << out.bits - 1) - 1  # every bit but the sign
        y = tirx.decl_buffer((size,), out.storage, "refused", layout=None)
        self._memory.adopt(y)
        turn, lanes = tirx.Var("turn", "int64"), self.tasks(self.all_rows) * WARP
        at = turn * lanes + task.astype("int64") * WARP + self._lane.astype("int64")
        store = only_if(at < size, tirx.BufferStore(y, tirx.const(nan, out.storage), [at]))
        filling = tirx.For(turn, index(0), divided_up(size, lanes), tirx.ForKind.SERIAL, store)
        return tirx.SeqStmt(
            [tirx.DeclBuffer(y, data=typed(self._memory.pointer("y", out.storage), out.storage)), filling]
        )


def _in_lane(count: Expr, lane: Expr) -> Expr:
    """Another lane's `count`, which is at most 2^31."""
    return number("fmm_shuffle", count.astype("int32"), lane).astype("uint32").astype("int64")
