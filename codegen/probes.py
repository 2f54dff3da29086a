"""Two tiny kernels that show what the machine can do at best: read memory, and issue one instruction."""

from math import prod
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..ir.decode import Expr, operand_storage
from ..ir.layout import PANEL
from ..ir.tensors import index
from ..targets.cpu import Cpu, Dot
from ..targets.matrix import MatrixDot
from ..targets.vectors import view
from . import toolchain
from .build import object_code
from .module import to_llvm
from .rewriting import with_llvm
from .routines import Stmt, serial

_PLENTY_OF_CYCLES = 1 << 40


def _vector(first: Expr, count: int) -> Expr:
    return tirx.Ramp(first, index(1), count)


def _library(cpu: Cpu, params: list[Any], task: Expr, body: Stmt, wrappers: str = "") -> bytes:
    tasks = params[0].shape[0]
    loop = tirx.For(task, index(0), tasks, tirx.ForKind.PARALLEL, body)
    plan = tirx.Evaluate(tirx.call_extern("int32", "fmm_plan", tasks, index(_PLENTY_OF_CYCLES)))
    whole = tirx.SeqStmt([plan, loop])
    if wrappers:
        whole = with_llvm(wrappers, whole)
    func = tirx.PrimFunc(params, whole).with_attr({"global_symbol": "probe", "s_tir": True})
    module = tirx.transform.StmtSimplify()(tirx.transform.FlattenBuffer()(tvm.IRModule({"probe": func})))
    return toolchain.link_kernels(cpu.machine, [object_code(to_llvm(module, cpu, "probe"))])


def function_at(address: int) -> Any:
    """A probe, as a function of arrays."""
    return tvm_ffi.Function.__from_extern_c__(address)


def _array(name: str, shape: tuple[Expr, ...], dtype: str, scope: str = "global") -> Any:
    return tirx.decl_buffer(shape, dtype, name, scope=scope, data_alignment=1 if scope == "global" else 64, layout=None)


def _on_stack(buffer: Any) -> Stmt:
    return tirx.AllocBuffer(buffer, {"disable_lower_builtin": tirx.const(1, "int32")})


def read_probe(cpu: Cpu) -> bytes:
    """`probe(data, sums)` XORs each row of `data`, which is uint32 (tasks, lines, 16), into a row of `sums`."""
    tasks, lines, task, line = (tirx.Var(name, "int64") for name in ("tasks", "lines", "task", "line"))
    data, sums = _array("data", (tasks, lines, index(16)), "uint32"), _array("sums", (tasks, index(16)), "uint32")
    total, whole = _array("total", (index(16),), "uint32", "local"), _vector(index(0), 16)
    body = [
        _on_stack(total),
        tirx.BufferStore(total, sums[task, whole], [whole]),
        serial(line, lines, tirx.BufferStore(total, total[whole] ^ data[task, line, whole], [whole])),
        tirx.BufferStore(sums, total[whole], [task, whole]),
    ]
    return _library(cpu, [data, sums], task, tirx.SeqStmt(body))


def chains(cpu: Cpu, dot: Dot | MatrixDot) -> int:
    """As many accumulators of 16 lanes as leave room for the operands."""
    return prod(dot.tile) if isinstance(dot, MatrixDot) else cpu.registers * 3 // 4 * cpu.vector_bits // 512


def operand_count(cpu: Cpu, dot: Dot | MatrixDot) -> int:
    """The elements of `peak_probe`'s a and b."""
    return PANEL * dot.arithmetic.depth if isinstance(dot, Dot) else PANEL * dot.arithmetic.reach * prod(dot.tile)


def _matrix_steps(dot: MatrixDot, task: Expr, repeats: Expr, totals: Any, a: Any, b: Any) -> Stmt:
    """Its best tile, on operands that stay in the nearest cache."""
    (rows, panels), arithmetic, height = dot.tile, dot.arithmetic, index(dot.tile[0])
    sums = rows, panels * PANEL

    def matrix(shape: tuple[int, int], flat: Any) -> Any:
        strides = [index(shape[1]), index(1)]
        return tirx.decl_buffer(
            tuple(map(index, shape)), str(flat.dtype), "matrix", None, strides, data_alignment=1, layout=None
        )

    held = tirx.decl_buffer(tuple(map(index, sums)), arithmetic.accumulator, "held", scope="local", layout=None)
    left, right = (
        matrix((rows, arithmetic.reach), a),
        matrix((arithmetic.reach // arithmetic.depth, sums[1] * arithmetic.depth), b),
    )
    own, around = matrix(sums, totals), dot.set_up(rows, panels, height) or ()
    start = tirx.address_of(totals[task, index(0)])
    places = (tirx.DeclBuffer(left, data=a.data), tirx.DeclBuffer(right, data=b.data), tirx.DeclBuffer(own, data=start))
    steps = serial(tirx.Var("turn", "int64"), repeats, dot.step(held, left, right, height))
    work = dot.zero(held, height), steps, dot.store(own, held, height)
    return tirx.SeqStmt([_on_stack(held), *places, *around[:1], *work, *around[1:]])


def peak_probe(cpu: Cpu, dot: Dot | MatrixDot) -> bytes:
    """`probe(totals, a, b, repeats)` applies `dot` `repeats` times to each vector of each row of `totals`."""
    tasks, repeats, task, turn = (tirx.Var(name, "int64") for name in ("tasks", "repeats", "task", "turn"))
    arithmetic, count, width = dot.arithmetic, chains(cpu, dot), operand_count(cpu, dot)
    sums = PANEL * arithmetic.ways
    totals = _array("totals", (tasks, index(count * sums)), arithmetic.accumulator)
    a, b = (_array(name, (index(width),), operand_storage(getattr(arithmetic, name))) for name in "ab")
    if isinstance(dot, MatrixDot):
        steps = _matrix_steps(dot, task, repeats, totals, a, b)
        return _library(cpu, [totals, a, b, repeats], task, steps, dot.wrappers)
    held = _array("held", (index(count * sums),), arithmetic.accumulator, "local")
    vectors, operand = [_vector(index(chain * sums), sums) for chain in range(count)], _vector(index(0), width)
    # Integer products may be an instruction of their own, which LLVM would hoist unless they depend on the sums.
    rows = [view(held[v], str(a.dtype)) if arithmetic.accumulator.startswith("int") else a[operand] for v in vectors]
    updates = [
        tirx.BufferStore(held, dot.emit(held[v], row, b[operand]), [v]) for v, row in zip(vectors, rows, strict=True)
    ]
    body = [
        _on_stack(held),
        *(tirx.BufferStore(held, totals[task, v], [v]) for v in vectors),
        serial(turn, repeats, tirx.SeqStmt(updates)),
        *(tirx.BufferStore(totals, held[v], [task, v]) for v in vectors),
    ]
    return _library(cpu, [totals, a, b, repeats], task, tirx.SeqStmt(body), dot.wrappers)
