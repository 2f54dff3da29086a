"""A kernel as one TVM module: its routines, and the two functions that the native entry calls."""

from collections.abc import Iterable
from typing import Any, Protocol

import tvm
from tvm import s_tir, tirx

from ..formats.table import FORMATS, cdiv
from ..ir.collective import with_collective
from ..ir.decode import Expr
from ..ir.matmul import Matmul, Reduction
from ..ir.quantizer import Quantization
from ..ir.tensors import PrimFunc, index
from ..operators import Operator
from ..runtime.entry import Convention
from ..targets.cpu import Cpu
from .collective import lower_collective
from .lower import run_passes
from .pipeline import Pipeline
from .quantizer import QuantizerDriver
from .reduction import Reducer
from .routines import Routine, Routines, Stmt, by_address, pointer, typed


class Driver(Protocol):
    def stages(self) -> dict[str, PrimFunc]:
        """The TE, before it is scheduled."""

    def workspace_size(self, rows: Expr) -> Expr:
        """The bytes needed by a call on up to `rows` rows."""

    def add_routines(self, routines: Routines) -> Routine:
        """Adds a routine of `(first, rows, workspace, x, y, ...)`, where x and y point at row 0."""


class MatmulDriver(Driver, Protocol):
    def add_sum(self, routines: Routines, reduction: Reduction) -> Routine:
        """Adds `sum_of_parts`."""


def kernel_module(op: Operator, driver: Any, name: str, on_gpu: bool = False, routines: Routines | None = None) -> Any:
    """It exports `name_workspace` and `name_run`, in C's convention.

    There is no `Driver` if there are no columns: an AllGather then has only its gathering to do.
    """
    routines, matmul = routines or Routines(), op.computation() if op.is_collective() else None
    multiply = driver.add_routines(routines) if driver else None

    rows, ranks, answer = tirx.Var("rows", "int64"), tirx.Var("ranks", "int64"), pointer("size")
    if matmul and matmul.reduction:
        needed = Reducer(matmul, rows // ranks, ranks).workspace_bytes + driver.workspace_size(rows // ranks)
    else:
        needed = driver.workspace_size(rows) if driver else index(0)
    size = tirx.decl_buffer((1,), "int64", layout=None)
    store = [tirx.DeclBuffer(size, data=typed(answer, "int64")), tirx.BufferStore(size, needed, [0])]
    routines.add(f"{name}_workspace", [rows, answer, ranks], tirx.SeqStmt(store), public=True)

    sizes = {name: tirx.Var(name, "int64") for name in ("m", "ranks", "rank", "chunk_rows")}
    given = {name: sizes[name] if name in sizes else pointer(name) for name in Convention.of(op).arguments}
    if matmul:
        body = _collective(matmul, routines, driver, multiply, given, on_gpu)
    else:
        assert multiply
        body = multiply({**given, "first": index(0), "rows": given["m"]})
    routines.add(f"{name}_run", list(given.values()), body, public=True)
    return tvm.IRModule(routines.functions)


def _collective(
    matmul: Matmul,
    routines: Routines,
    driver: MatmulDriver,
    multiply: Routine | None,
    given: dict[str, Expr],
    on_gpu: bool,
) -> Stmt:
    """The variables of the collective's TE take the place of those `given` by the same names."""
    assert matmul.ranks
    func = with_collective(matmul)
    params, declarations = by_address(func)
    own = {str(param.name): param for param in params}
    shards = ["x_shard", "gathered_scale_shard"] if matmul.rounded_from else []
    given |= {name: own[name] for name in own if name in given and name not in shards} | {"m": matmul.ranks.rows}
    launcher = given["launcher"] if on_gpu else None
    pipeline = Pipeline(matmul.ranks, given["rank"], given["chunk_rows"], given["transport"], launcher)
    arguments, before, reduced = given | {"shard_rows": matmul.ranks.rows}, [], None

    def on_rows(first: Expr, count: Expr) -> Stmt:
        return multiply({**arguments, "first": first, "rows": count}) if multiply else tirx.Evaluate(0)

    if matmul.reduction:  # its matmul is that of one rank alone
        reducer = Reducer(matmul, matmul.ranks.rows, matmul.ranks.count)
        rest = tirx.handle_add_byte_offset(given["workspace"], reducer.workspace_bytes)
        arguments |= {"ranks": index(1), "y": given["workspace"], "workspace": rest}
        before = [tirx.Bind(own["part"], given["workspace"])]
        reduced = reducer.statement(pipeline, given, on_rows, driver.add_sum(routines, matmul.reduction))
    elif matmul.rounded_from:
        before = _round_own_rows(matmul, routines, given, *map(own.get, shards))
    lowered = run_passes(
        func,
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        lower_collective(pipeline, on_rows, reduced),
    )
    return tirx.SeqStmt([*before, *declarations, lowered.body])


def _round_own_rows(
    matmul: Matmul, routines: Routines, given: dict[str, Expr], codes: Expr, scales: Expr
) -> list[Stmt]:
    """Straight into this rank's place among the gathered rows, which `codes` and `scales` are then bound to."""
    assert matmul.rounded_from
    k, blocks, first = matmul.k, cdiv(matmul.k, matmul.rounding_block), given["rank"] * given["m"]
    rounding = Quantization(
        matmul.rounded_from, matmul.a, FORMATS["float32"], k, 1, matmul.rounding_block, blocks, symmetric=True
    )
    arguments = {
        "rows": given["m"],
        "workspace": given["workspace"],
        "x": given["x_shard"],
        "y": codes,
        "scale": scales,
    }
    return [
        tirx.Bind(codes, tirx.handle_add_byte_offset(given["x"], first * k)),
        tirx.Bind(scales, tirx.handle_add_byte_offset(given["gathered_scale"], first * blocks * 4)),
        QuantizerDriver(rounding).add_routines(routines)(arguments),
    ]


def module_of(functions: Iterable[tuple[Any, Any]]) -> Any:
    """For modules that must not import TVM before `ir` has, which keeps TVM's hooks out of the process."""
    return tvm.IRModule(dict(functions))


def to_llvm(module: Any, cpu: Cpu, packed: str | None = None) -> Any:
    target = tvm.target.Target(cpu.llvm_options)
    module = tirx.transform.BindTarget(target.with_host(target))(module)
    module = tirx.transform.ConvertSSA()(tirx.transform.UnrollLoop()(module))
    if packed:  # that function takes tvm-ffi's convention
        entry = tvm.IRModule({module.get_global_var(packed): module[packed]})
        module.update(tirx.transform.LowerTVMBuiltin()(tirx.transform.MakePackedAPI()(entry)))
    return tvm.get_global_func("target.build.llvm")(tirx.transform.LowerIntrin()(module), target)
