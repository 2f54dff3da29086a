"""The outer routine of a CPU kernel: it lays out the workspace, and picks a loop nest by the number of rows."""

from math import prod

from tvm import tirx

from ..formats.table import round_up
from ..ir.decode import Expr, size_of
from ..ir.definition import Definition, index
from ..ir.matmul import WIDE, Matmul
from ..schedules.cpu import schedule_multiply, schedule_prepare
from ..schedules.scheduled import Scheduled
from ..schedules.settings import Schedule, Tiling
from ..targets.cpu import WIDE_FMA, Cpu
from .lower import lower
from .routines import Routine, Routines, pointer, serial, typed

_SPARE_BYTES = 1856 * 1024
"""What the workspace may take beyond the size of x. With a thread's tiles, it stays under 2 MiB."""
_MOST_BYTES = 24 * 2**20
"""A larger workspace would be mapped, and its pages faulted in, anew at each call."""
_WIDE_TILING = Tiling(up_to=1, rows=1, panels=1, lookahead=0)


def _row_bytes(definition: Definition) -> dict[str, int]:
    return {name: prod(shape) * size_of(dtype) for name, (shape, dtype) in definition.prepared.items()}


def _carve(definition: Definition, workspace: Expr, start: Expr, rows: Expr) -> tuple[dict[str, Expr], Expr]:
    """The address of each prepared array, other than `extreme`, and the offset past the last."""
    addresses = {}
    for name, size in _row_bytes(definition).items():
        if name != "extreme":
            addresses[name] = tirx.handle_add_byte_offset(workspace, start)
            start = start + round_up(rows * size, 64)
    return addresses, start


class Driver:
    """Multiplies any range of rows, a slab at a time. The workspace holds one slab's prepared rows."""

    def __init__(self, matmul: Matmul, cpu: Cpu, schedule: Schedule) -> None:
        self.matmul, self.cpu, self.schedule = matmul, cpu, schedule
        self.dot = cpu.dot_for(matmul)
        self.definition = Definition(matmul, self.dot.arithmetic)
        self.wide = Definition(matmul, WIDE) if "extreme" in self.definition.prepared else None
        self.x_row_bytes = matmul.row_units * size_of(matmul.a.storage)

    def _slab_capacity(self, rows: Expr) -> Expr:
        budget = tirx.min(rows * self.x_row_bytes + _SPARE_BYTES, index(_MOST_BYTES))
        return tirx.max(tirx.min(budget // sum(_row_bytes(self.definition).values()), rows), index(1))

    def workspace_size(self, rows: Expr) -> Expr:
        """The bytes needed by a call on up to `rows` rows."""
        slab = self._slab_capacity(rows)
        flags = round_up(slab * 4, 64)
        size = _carve(self.definition, pointer("workspace"), flags, slab)[1]
        return tirx.max(size, _carve(self.wide, pointer("workspace"), flags, index(1))[1]) if self.wide else size

    def add_routines(self, routines: Routines, scalars: list[Expr]) -> Routine:
        """Adds `matmul(first, rows, workspace, x, y, ...)`, where x and y point at row 0."""

        def add(name: str, definition: Definition, scheduled: Scheduled) -> Routine:
            return routines.add_lowered(name, lower(scheduled), [definition.rows, definition.first, *scalars])

        prepare = add("prepare", self.definition, schedule_prepare(self.definition))
        nests, fewest = [], 1
        for tiling in self.schedule.tilings:
            scheduled = schedule_multiply(self.definition, self.cpu, self.dot, tiling, fewest)
            nests.append(add(f"multiply_{tiling.up_to or 'any'}", self.definition, scheduled))
            fewest = tiling.up_to + 1
        wide = self.wide and (
            add("prepare_wide", self.wide, schedule_prepare(self.wide)),
            add("multiply_wide", self.wide, schedule_multiply(self.wide, self.cpu, WIDE_FMA, _WIDE_TILING)),
        )
        first, rows, workspace = tirx.Var("first", "int64"), tirx.Var("rows", "int64"), pointer("workspace")
        given = {name: pointer(name) for name in self.matmul.arguments}
        given |= {str(scalar.name): tirx.Var(str(scalar.name), "int64") for scalar in scalars}

        def on_rows(start: Expr, count: Expr) -> dict[str, Expr]:
            x = tirx.handle_add_byte_offset(given["x"], start * self.x_row_bytes)
            y = tirx.handle_add_byte_offset(given["y"], start * (self.matmul.n * size_of(self.matmul.out.storage)))
            return {**given, "x": x, "y": y, "first": start, "rows": count}

        height, slab, start, count = (tirx.Var(name, "int64") for name in ("height", "slab", "start", "count"))
        flags = round_up(height * 4, 64)
        arguments = (
            on_rows(start, count) | _carve(self.definition, workspace, flags, height)[0] | {"extreme": workspace}
        )
        multiply = nests[-1](arguments)
        for tiling, nest in reversed(list(zip(self.schedule.tilings[:-1], nests, strict=False))):
            multiply = tirx.IfThenElse(count <= tiling.up_to, nest(arguments), multiply)
        steps = [
            tirx.Bind(start, first + slab * height),
            tirx.Bind(count, tirx.min(height, rows - slab * height)),
            prepare(arguments),
            multiply,
        ]
        if self.wide and wide:
            row, extreme = tirx.Var("row", "int64"), tirx.decl_buffer((count,), "int32", "extreme", layout=None)
            one_row = on_rows(start + row, index(1)) | _carve(self.wide, workspace, flags, index(1))[0]
            again = tirx.IfThenElse(extreme[row] != 0, tirx.SeqStmt([stage(one_row) for stage in wide]), None)
            steps += [tirx.DeclBuffer(extreme, data=typed(workspace, "int32")), serial(row, count, again)]
        slabs = tirx.ceildiv(rows, self._slab_capacity(rows))
        body = [
            tirx.Bind(height, tirx.ceildiv(rows, slabs)),
            serial(slab, tirx.ceildiv(rows, height), tirx.SeqStmt(steps)),
        ]
        return routines.add(
            "matmul", [first, rows, workspace, *given.values()], tirx.IfThenElse(rows > 0, tirx.SeqStmt(body), None)
        )
