"""The host's part of a GPU kernel: it lays out the workspace, and launches what serves the number of rows."""

from functools import reduce

from tvm import tirx

from ...errors import ArgumentError
from ...formats.table import round_up
from ...ir.decode import Expr
from ...ir.finish import SUM_SIZES
from ...ir.matmul import Matmul, Reduction
from ...ir.tensors import PrimFunc, index
from ...schedules.cuda.estimate import Launch, Room, best_parts
from ...schedules.cuda.tiling import GpuTiling, Plan
from ...schedules.settings import Schedule
from ...targets.cuda import Gpu
from ..dispatch import by_rows, carve, on_range, parameters_of, row_bytes_of
from ..rewriting import substitute
from ..routines import Routine, Routines, Stmt, pointer
from .cluster import split_arguments
from .lower import Kernel, kernels_of, sum_kernel
from .memory import PARTIAL_SUMS
from .task import ROW_MAP, row_source


def _workspace(plan: Plan, address: Expr, rows: Expr) -> tuple[dict[str, Expr], Expr]:
    sizes = {name: size for name, size in row_bytes_of(plan.definition).items() if name != "a" or not plan.reads_x}
    if plan.second_kernel:
        sizes[PARTIAL_SUMS] = 4 * plan.parts * plan.matmul.halves * round_up(plan.matmul.n, plan.tiling.task_columns)
    # An expert's last tile may start at any row.
    return carve(
        sizes, address, index(0), round_up(rows, height := plan.tiling.task_rows) + height * bool(plan.matmul.experts)
    )


class GpuDriver:
    """`kernels` has each by name, in the order in which a launcher numbers them, once the routines are added."""

    def __init__(self, matmul: Matmul, gpu: Gpu, schedule: Schedule) -> None:
        if not all(isinstance(tiling, GpuTiling) for tiling in schedule.tilings):
            raise ArgumentError(f"schedule has a CPU's tilings, but {gpu.name} needs GpuTiling.")
        if matmul.depth_scale:
            raise ArgumentError("the gradient's kernel is for CPUs alone. Leave out the GPU's target.")
        if matmul.rounded_from:
            raise ArgumentError("rounds_first is set, but a GPU multiplies x as it is. Drop it.")
        self._matmul, self.plans = matmul, [Plan(matmul, gpu, tiling) for tiling in schedule.tilings]
        for plan in self.plans:
            if plan.obstacle:
                raise ArgumentError(f"schedule has {plan.tiling}, but {plan.obstacle}.")
        self.instructions = tuple(plan.multiply for plan in self.plans)
        self.kernels: dict[str, Kernel] = {}

    def stages(self) -> dict[str, PrimFunc]:
        return self.plans[-1].definition.stages()

    def workspace_size(self, rows: Expr) -> Expr:
        sizes, fewest = [], 1
        for plan in self.plans:
            most = tirx.min(rows, index(plan.tiling.up_to)) if plan.tiling.up_to else rows
            sizes.append(tirx.Select(rows >= fewest, _workspace(plan, pointer("workspace"), most)[1], index(0)))
            fewest = plan.tiling.up_to + 1
        return reduce(tirx.max, sizes)

    def add_routines(self, routines: Routines) -> Routine:
        first, rows = tirx.Var("first", "int64"), tirx.Var("rows", "int64")
        given = parameters_of(self._matmul) | {"launcher": pointer("launcher")}
        calls = []
        for plan in self.plans:
            arguments = on_range(self._matmul, given, first, rows) | _workspace(plan, given["workspace"], rows)[0]
            launches = []
            for job, kernel in kernels_of(plan).items():
                blocks = substitute(kernel.blocks, plan.definition.rows, rows)
                queued = _launch_in_clusters if job == "multiply" and plan.tiling.warpgroups else launch
                launches += queued(len(self.kernels), kernel, blocks, arguments, plan)
                self.kernels[f"{job}_{plan.tiling.up_to or 'any'}"] = kernel
            calls.append((plan.tiling.up_to, tirx.SeqStmt(launches)))
        body = tirx.IfThenElse(rows > 0, by_rows(rows, calls), None)
        return routines.add("matmul", [first, rows, *given.values()], body)

    def add_sum(self, routines: Routines, reduction: Reduction) -> Routine:
        kernel = sum_kernel(reduction)
        own = {str(each.name): each for each in kernel.func.params}
        given = {name: tirx.Var(name, "int64") if name in SUM_SIZES else pointer(name) for name in (*own, "launcher")}
        blocks = substitute(substitute(kernel.blocks, own["rows"], given["rows"]), own["width"], given["width"])
        launches = launch(len(self.kernels), kernel, blocks, given)
        self.kernels["finish_sum"] = kernel
        return routines.add("sum_of_parts", list(given.values()), tirx.SeqStmt(launches))


def _launch_in_clusters(number: int, kernel: Kernel, tiles: Expr, arguments: dict[str, Expr], plan: Plan) -> list[Stmt]:
    """Unless k is split, the blocks that the GPU holds at once share out the others' work."""
    names, tiling = list[Stmt](), plan.tiling

    def named(value: Expr) -> Expr:
        names.append(tirx.Bind(name := tirx.Var("size", "int64"), index(0) + value))
        return name

    def asked(function: str, *values: Expr) -> Expr:
        return tirx.call_extern("int64", function, arguments["launcher"], *values)

    room = Room(named(asked("fmm_multiprocessors")), lambda size: asked("fmm_clusters", number, index(0) + size), named)
    tiles = named(tiles)
    split = Launch(plan, tiles, room, parts := named(best_parts(plan, tiles, room)))
    arguments = arguments | split_arguments(split)
    shape = split.cluster.astype("int32"), tirx.Select(parts == 1, tiling.resident * plan.persistent, 0)
    launching = launch(number, kernel, split.blocks, arguments, plan, *shape)
    return [*names, *launching]


def launch(
    number: int,
    kernel: Kernel,
    blocks: Expr,
    arguments: dict[str, Expr],
    plan: Plan | None = None,
    cluster: Expr = 1,
    persistent: Expr = 0,
) -> list[Stmt]:
    def call(name: str, *values: Expr) -> Stmt:
        return tirx.Evaluate(tirx.call_extern("int32", name, arguments["launcher"], *values))

    def push(name: str) -> Stmt:
        if plan and name == ROW_MAP:
            array, row_bytes = row_source(plan)
            box = plan.rows.span, plan.rows.rows // plan.tiling.multicast
            return call("fmm_push_map", arguments[array], index(row_bytes), arguments["rows"], *box)
        return call("fmm_push_size" if str(arguments[name].ty) == "int64" else "fmm_push_address", arguments[name])

    pushes, shape = [push(str(param.name)) for param in kernel.func.params], (kernel.threads, kernel.shared_bytes)
    if plan and plan.tiling.warpgroups:
        return [*pushes, call("fmm_launch_early", number, blocks, *shape, cluster, persistent)]
    return [*pushes, call("fmm_launch", number, blocks, *shape)]
