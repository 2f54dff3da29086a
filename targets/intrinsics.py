"""TVM tensor intrinsics for CPUs. Each is declared beside the plain loops that say what it computes."""

from operator import add
from typing import Any

from tvm import tirx

from ..ir.decode import Expr, operand_storage
from ..ir.definition import block_sum, part_element, product, scaled_operand, transposed_unit
from ..ir.layout import PANEL, WeightLayout
from ..ir.matmul import Arithmetic
from ..ir.tensors import index
from .cpu import FMA, Cpu, Dot
from .declaration import Buffer, Stmt, operand_buffer, register
from .unpack import transpose, unpack
from .vectors import bind, llvm, run_of, shuffle, view


def dot_intrinsic(dot: Dot) -> str:
    """Registers, and names, one instruction on one row and one panel."""
    arithmetic, depth, ways = dot.arithmetic, dot.arithmetic.depth, dot.arithmetic.ways
    sums, share = PANEL * ways, depth // ways

    def buffers() -> list[Buffer]:
        return [
            operand_buffer("dot", (sums,), arithmetic.accumulator, "local"),
            operand_buffer("a", (depth,), operand_storage(arithmetic.a)),
            operand_buffer("b", (PANEL * depth,), operand_storage(arithmetic.b), "local"),
        ]

    def meaning(total: Buffer, a: Buffer, b: Buffer, lane: Expr, e: Expr) -> Stmt:
        term = product(arithmetic, a[lane % ways * share + e if ways > 1 else e], b[lane * share + e])
        return tirx.BufferStore(total, total[lane] + term, [lane])

    def implementation(total: Buffer, a: Buffer, b: Buffer) -> Stmt:
        if depth == 1:
            repeated = tirx.Broadcast(a[0], PANEL)
        else:
            repeated = view(tirx.Broadcast(view(a[run_of(0, depth)], "uint32"), PANEL), operand_storage(arithmetic.a))
        updated = dot.emit(total[run_of(0, sums)], repeated, b[run_of(0, PANEL * depth)])
        return tirx.BufferStore(total, updated, [run_of(0, sums)])

    return register(f"fractalmm.{dot.name}", buffers, (sums,), (share,), meaning, implementation, accumulates=True)


def block_sum_intrinsic(dot: Dot) -> str:
    """Registers, and names, the adding of each column's sums, on one row and one panel."""
    arithmetic, ways = dot.arithmetic, dot.arithmetic.ways

    def buffers() -> list[Buffer]:
        return [
            operand_buffer("block_sum", (PANEL,), "int32", "local"),
            operand_buffer("dot", (PANEL * ways,), arithmetic.accumulator, "local"),
            operand_buffer("row_bias", (ways,), arithmetic.accumulator),
        ]

    def meaning(total: Buffer, sums: Buffer, biases: Buffer, column: Expr) -> Stmt:
        value = block_sum(arithmetic, lambda way: sums[column * ways + way], lambda way: biases[index(way)])
        return tirx.BufferStore(total, value, [column])

    def implementation(total: Buffer, sums: Buffer, biases: Buffer) -> Stmt:
        assert dot.widen
        repeated = view(tirx.Broadcast(view(biases[run_of(0, ways)], "uint32"), PANEL), arithmetic.accumulator)
        return tirx.BufferStore(total, dot.widen(sums[run_of(0, PANEL * ways)] + repeated), [run_of(0, PANEL)])

    return register(f"fractalmm.block_sum.{dot.name}", buffers, (PANEL,), (), meaning, implementation)


def across_lanes_intrinsic(dtype: str, lanes: int, scope: str) -> str:
    """Registers, and names, the sum of a vector's floats, or the greatest of its integers, a half at a time.

    LLVM would take them out one by one.
    """
    combine = add if dtype.startswith("float") else tirx.max

    def buffers() -> list[Buffer]:
        return [operand_buffer("result", (), dtype, scope), operand_buffer("lanes", (lanes,), dtype, "local")]

    def meaning(result: Buffer, values: Buffer, lane: Expr) -> Stmt:
        return tirx.BufferStore(result, combine(result[()], values[lane]), [])

    def implementation(result: Buffer, values: Buffer) -> Stmt:
        if combine is tirx.max:  # x86 has an instruction for some of these
            found = llvm(dtype, "llvm.vector.reduce.smax", values[run_of(0, lanes)])
            return tirx.BufferStore(result, tirx.max(result[()], found), [])
        statements, sums = list[Stmt](), values[run_of(0, lanes)]
        for half in (lanes >> level for level in range(1, lanes.bit_length())):
            sums = bind(statements, shuffle([sums], range(half)) + shuffle([sums], range(half, 2 * half)))
        return tirx.SeqStmt([*statements, tirx.BufferStore(result, result[()] + sums, [])])

    name = f"fractalmm.across_lanes.{dtype}x{lanes}.{scope}"
    return register(name, buffers, (), (lanes,), meaning, implementation, accumulates=True)


def decode_intrinsic(cpu: Cpu, layout: WeightLayout, arithmetic: Arithmetic, line_stride: int, factors: int = 0) -> str:
    """Registers, and names, the decoding of one part of one panel, whose lines lie `line_stride` units apart.

    It takes so many `factors` for each k: a scale, and then a shift.
    """
    depth, format = arithmetic.depth, layout.format
    shape = layout.part // depth, PANEL * depth
    scope = "global" if layout.in_whole_steps and not layout.transposed else "local"

    def buffers() -> list[Buffer]:
        return [
            operand_buffer("b", shape, operand_storage(arithmetic.b), "local"),
            operand_buffer("w", (layout.part // layout.side_by_side, layout.panel_units), format.storage, scope),
            *(operand_buffer("factor", shape[:1], arithmetic.real, "local") for _ in range(factors)),
        ]

    def meaning(b: Buffer, w: Buffer, *rest: Any) -> Stmt:
        *by_depth, q, lane = rest
        value = part_element(layout, arithmetic.b, w, (0, 0), q * depth + lane % depth, lane // depth)
        return tirx.BufferStore(
            b, scaled_operand(value, *(each[q] for each in by_depth)) if factors else value, [q, lane]
        )

    def implementation(b: Buffer, w: Buffer, *by_depth: Buffer) -> Stmt:
        def scaled(q: int, operands: Expr) -> Expr:
            scale, *shift = (tirx.Broadcast(each[index(q)], shape[1]) for each in by_depth)
            return FMA.emit(shift[0], operands, scale) if shift else operands * scale

        return tirx.stmt_seq(
            *unpack(
                cpu,
                layout,
                arithmetic,
                line_stride,
                load=lambda line, first, count: w[line, run_of(first, count)],
                store=lambda q, operands: tirx.BufferStore(
                    b, scaled(q, operands) if factors else operands, [index(q), run_of(0, shape[1])]
                ),
            )
        )

    parts = (
        cpu.name,
        format.name,
        "nk" if layout.transposed else "kn",
        scope,
        line_stride,
        arithmetic.b,
        depth,
        layout.spread,
        factors,
    )
    return register("fractalmm.decode." + ".".join(map(str, parts)), buffers, shape, (), meaning, implementation)


def transpose_intrinsic(cpu: Cpu, layout: WeightLayout, line_stride: int) -> str:
    """Registers, and names, the transpose of one step of one panel, whose lines lie `line_stride` units apart."""
    format, scope = layout.format, "global" if layout.in_whole_steps else "local"
    shape = layout.step // layout.side_by_side, layout.panel_units

    def buffers() -> list[Buffer]:
        return [
            operand_buffer("transposed", shape, format.storage, "local"),
            operand_buffer("w", (PANEL, layout.step // format.per_unit), format.storage, scope),
        ]

    def meaning(transposed: Buffer, w: Buffer, word: Expr, unit: Expr) -> Stmt:
        return tirx.BufferStore(transposed, transposed_unit(layout, w, (0, 0), word, unit), [word, unit])

    def implementation(transposed: Buffer, w: Buffer) -> Stmt:
        statements, lines = transpose(
            cpu, layout, line_stride, lambda line, first, count: w[line, run_of(first, count)]
        )
        stores = (tirx.BufferStore(transposed, line, [index(i), run_of(0, shape[1])]) for i, line in enumerate(lines))
        return tirx.SeqStmt([*statements, *stores])

    parts = cpu.name, format.bits, scope, line_stride
    return register("fractalmm.transpose." + ".".join(map(str, parts)), buffers, shape, (), meaning, implementation)
