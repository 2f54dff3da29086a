"""The outer routine of a CPU kernel: it lays out the workspace, and picks a loop nest by the number of rows."""

from functools import partial

from tvm import tirx

from ..errors import ArgumentError
from ..formats.table import round_up
from ..ir.decode import Expr
from ..ir.definition import Definition
from ..ir.matmul import WIDE, Matmul, Reduction
from ..ir.tensors import PrimFunc, index
from ..schedules.cpu import schedule_find_nan, schedule_multiply, schedule_prepare
from ..schedules.reduction import schedule_sum
from ..schedules.settings import TALLEST_TILE, Schedule, Tiling
from ..targets.cpu import WIDE_FMA, Cpu
from . import experts
from .dispatch import by_rows, carve, for_expert, on_range, parameters_of, row_bytes_of
from .flushing import add_flush_check, can_flush
from .lower import lower
from .routines import Routine, Routines, Stmt, pointer, serial, typed

_SPARE_BYTES = 1856 * 1024
"""What the workspace may take beyond the size of x. With a thread's tiles, it stays under 2 MiB."""
_SLAB_BYTES = 4 << 20
"""Prepared rows should still be in the cache when they are used. A slab may outgrow this to fill `_SLAB_ROWS`."""
_SLAB_ROWS = 256
_MOST_BYTES = 24 << 20
"""A larger workspace would be mapped, and its pages faulted in, anew at each call."""
_WIDE_TILING = Tiling(up_to=1, rows=1, panels=1, lookahead=0)
_FLAG_BYTES = 4
"""The workspace starts with an int32 for each row of a slab, which says whether to compute it again in float64."""


def _carve(definition: Definition, workspace: Expr, start: Expr, rows: Expr) -> tuple[dict[str, Expr], Expr]:
    return carve(row_bytes_of(definition), workspace, start, rows)


class CpuDriver:
    """Multiplies any range of rows, a slab at a time. The workspace holds one slab's prepared rows."""

    def __init__(self, matmul: Matmul, cpu: Cpu, schedule: Schedule) -> None:
        if not all(isinstance(tiling, Tiling) for tiling in schedule.tilings):
            raise ArgumentError(f"schedule has a GPU's tilings, but {cpu.name} needs Tiling.")
        self.matmul, self.cpu, self.schedule = matmul, cpu, schedule
        self.dot = cpu.dot_for(matmul)
        self.definition = Definition(matmul, self.dot.arithmetic)
        self.wide = Definition(matmul, WIDE) if self.definition.needs_wide else None
        self.x_row_bytes = matmul.row_bytes["x"]

    def stages(self) -> dict[str, PrimFunc]:
        return self.definition.stages()

    def _slab_capacity(self, rows: Expr) -> Expr:
        row_bytes = sum(row_bytes_of(self.definition).values()) + _FLAG_BYTES
        most = min(round_up(_SLAB_BYTES // row_bytes, _SLAB_ROWS) or _SLAB_ROWS, _MOST_BYTES // row_bytes)
        affordable = (rows * self.x_row_bytes + _SPARE_BYTES) // row_bytes
        return tirx.max(tirx.min(tirx.min(affordable, index(most)), rows), index(1))

    def workspace_size(self, rows: Expr) -> Expr:
        slab = self._slab_capacity(rows)
        flags = round_up(slab * _FLAG_BYTES, 64)
        size = _carve(self.definition, pointer("workspace"), flags, slab)[1]
        return tirx.max(size, _carve(self.wide, pointer("workspace"), flags, index(1))[1]) if self.wide else size

    def add_routines(self, routines: Routines) -> Routine:
        names = ("first", "rows", "height", "slab", "start", "count")
        first, rows, height, slab, start, count = (tirx.Var(name, "int64") for name in names)
        given = parameters_of(self.matmul)
        workspace, flags = given["workspace"], round_up(height * _FLAG_BYTES, 64)

        def on_rows(definition: Definition, start: Expr, count: Expr, capacity: Expr) -> dict[str, Expr]:
            prepared = _carve(definition, workspace, flags, capacity)[0]
            return on_range(self.matmul, given, start, count) | prepared | {"overflowed": workspace}

        arguments = on_rows(self.definition, start, count, height)

        def for_one_expert(expert: Expr, own_first: Expr, own_rows: Expr) -> Stmt:
            done, sizes = own_first - start, row_bytes_of(self.definition) | {"overflowed": _FLAG_BYTES}
            own = {name: tirx.handle_add_byte_offset(arguments[name], done * size) for name, size in sizes.items()}
            own |= on_range(self.matmul, for_expert(self.matmul, given, expert), own_first, own_rows)
            return self._multiply(routines, own, own_rows)

        if self.matmul.experts:
            multiply = experts.in_parallel(self.definition, given["counts"], start, count, for_one_expert)
        else:  # a nest for a single tile has code only for its own range of rows, so a short slab goes by its own
            multiply = self._multiply(routines, arguments, tirx.Select(count <= TALLEST_TILE, count, rows))
        steps = [
            tirx.Bind(start, first + slab * height),
            tirx.Bind(count, tirx.min(height, rows - slab * height)),
            routines.add_lowered("prepare", lower(schedule_prepare(self.definition)))(arguments),
            multiply,
        ]
        if self.wide:
            row, flagged = tirx.Var("row", "int64"), tirx.decl_buffer((count,), "int32", "overflowed", layout=None)
            clear = serial(row, count, tirx.BufferStore(flagged, 0, [row]))
            steps[2:2] = tirx.DeclBuffer(flagged, data=typed(workspace, "int32")), clear
            if can_flush(self.matmul, self.dot.arithmetic):
                steps.append(add_flush_check(routines, self.matmul)(arguments))
            row = tirx.Var("row", "int64")
            one_row = on_rows(self.wide, start + row, index(1), index(1))
            redo = partial(_float64_fallback, routines, self.wide, self.cpu)
            if self.matmul.experts:
                again = experts.for_each_expert(
                    self.matmul,
                    given["counts"],
                    start + row,
                    index(1),
                    lambda e, *_: redo(for_expert(self.matmul, one_row, e)),
                )
            else:
                again = redo(one_row)
            steps.append(serial(row, count, tirx.IfThenElse(flagged[row] != 0, again, None)))
        even_height = tirx.ceildiv(rows, tirx.ceildiv(rows, self._slab_capacity(rows)))
        slabs = [tirx.Bind(height, even_height), serial(slab, tirx.ceildiv(rows, height), tirx.SeqStmt(steps))]
        body = tirx.SeqStmt(slabs)
        if self.matmul.experts:
            given["transport"] = pointer("transport")
            body = experts.unless_refused(self.matmul, given, rows, body)
        return routines.add("matmul", [first, rows, *given.values()], tirx.IfThenElse(rows > 0, body, None))

    def add_sum(self, routines: Routines, reduction: Reduction) -> Routine:
        return routines.add_lowered("sum_of_parts", lower(schedule_sum(reduction, self.matmul.n)))

    def _multiply(self, routines: Routines, arguments: dict[str, Expr], rows: Expr) -> Stmt:
        """A call of the first loop nest that serves `rows` rows."""
        calls: list[tuple[int, Stmt]] = []
        for piece in reversed(self.schedule.pieces()):  # the last takes longest to compile, so it starts first
            tiling, fewest = piece.tiling, piece.first
            dot = self.cpu.for_one_row.get(self.dot, self.dot) if tiling.rows == 1 else self.dot
            scheduled = schedule_multiply(Definition(self.matmul, dot.arithmetic), self.cpu, dot, tiling, fewest)
            nest = lower(scheduled, flags_overflow=self.wide is not None)
            calls.insert(0, (tiling.up_to, routines.add_lowered(f"multiply_{tiling.up_to or 'any'}", nest)(arguments)))
        return by_rows(rows, calls)


def _float64_fallback(routines: Routines, wide: Definition, cpu: Cpu, arguments: dict[str, Expr]) -> Stmt:
    """One row again, in float64, unless it holds NaN: then its results are right already."""
    has_nan = tirx.decl_buffer((1,), "int32", "has_nan", scope="local", layout=None)
    arguments = arguments | {"has_nan": tirx.reinterpret("handle", has_nan.data)}
    stages = {
        "find_nan": schedule_find_nan(wide),
        "prepare_wide": schedule_prepare(wide),
        "multiply_wide": schedule_multiply(wide, cpu, WIDE_FMA, _WIDE_TILING),
    }
    find_nan, *again = (routines.add_lowered(name, lower(stage))(arguments) for name, stage in stages.items())
    unless_nan = tirx.IfThenElse(has_nan[0] == 0, tirx.SeqStmt(again), None)
    return tirx.SeqStmt([tirx.AllocBuffer(has_nan), find_nan, unless_nan])
