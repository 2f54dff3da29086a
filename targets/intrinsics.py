"""TVM tensor intrinsics for CPUs. Each is declared beside the plain loops that say what it computes."""

from collections.abc import Callable
from typing import Any

from tvm import ir, s_tir, tirx

from ..ir.decode import Expr, operand_storage
from ..ir.definition import index, product, weight_element
from ..ir.layout import PANEL, WeightLayout
from ..ir.matmul import Arithmetic
from .cpu import Cpu, Dot
from .unpack import Unpacker
from .vectors import view

Buffer = Any
Stmt = Any


def dot_intrinsic(dot: Dot) -> str:
    """Registers, and names, one instruction on one row and one panel."""
    arithmetic, depth = dot.arithmetic, dot.arithmetic.depth

    def buffers() -> list[Buffer]:
        return [
            _buffer("dot", (PANEL,), arithmetic.accumulator, "local"),
            _buffer("a", (depth,), operand_storage(arithmetic.a)),
            _buffer("b", (PANEL * depth,), operand_storage(arithmetic.b), "local"),
        ]

    def meaning(total: Buffer, a: Buffer, b: Buffer, column: Expr, e: Expr) -> Stmt:
        return tirx.BufferStore(total, total[column] + product(arithmetic, a[e], b[column * depth + e]), [column])

    def implementation(total: Buffer, a: Buffer, b: Buffer) -> Stmt:
        if depth == 1:
            repeated = tirx.Broadcast(a[0], PANEL)
        else:
            repeated = view(tirx.Broadcast(view(a[_run(0, depth)], "uint32"), PANEL), operand_storage(arithmetic.a))
        updated = dot.emit(total[_run(0, PANEL)], repeated, b[_run(0, PANEL * depth)])
        return tirx.BufferStore(total, updated, [_run(0, PANEL)])

    return _register(f"fractalmm.{dot.name}", buffers, (PANEL,), (depth,), meaning, implementation, accumulates=True)


def decode_intrinsic(cpu: Cpu, layout: WeightLayout, arithmetic: Arithmetic, line_stride: int) -> str:
    """Registers, and names, the decoding of one step of one panel, whose lines lie `line_stride` units apart."""
    depth, format = arithmetic.depth, layout.format
    shape = layout.step // depth, PANEL * depth
    lines, length = layout.orient(layout.step, PANEL)
    scope = "global" if layout.in_whole_steps else "local"

    def buffers() -> list[Buffer]:
        return [
            _buffer("b", shape, operand_storage(arithmetic.b), "local"),
            _buffer("w", (lines, length // format.per_unit), format.storage, scope),
        ]

    def meaning(b: Buffer, w: Buffer, q: Expr, lane: Expr) -> Stmt:
        value = weight_element(layout, arithmetic.b, w, (0, 0), q * depth + lane % depth, lane // depth)
        return tirx.BufferStore(b, value, [q, lane])

    def implementation(b: Buffer, w: Buffer) -> Stmt:
        return tirx.SeqStmt(
            Unpacker(cpu, layout, arithmetic, line_stride).run(
                load=lambda line, first, count: w[line, _run(first, count)],
                store=lambda q, operands: tirx.BufferStore(b, operands, [index(q), _run(0, shape[1])]),
            )
        )

    parts = cpu.name, format.name, "nk" if layout.transposed else "kn", scope, line_stride, arithmetic.b
    return _register("fractalmm.decode." + ".".join(map(str, parts)), buffers, shape, (), meaning, implementation)


def _run(first: int, count: int) -> Expr:
    return tirx.Ramp(index(first), index(1), count)


def _buffer(name: str, shape: tuple[int, ...], dtype: str, scope: str = "global") -> Buffer:
    strides = [tirx.Var("stride", "int64") for _ in shape[1:]] + [index(1)]
    # Users' arrays promise no alignment beyond that of an element.
    return tirx.decl_buffer(
        [index(extent) for extent in shape], dtype, name, None, strides, None, scope, 1, offset_factor=1, layout=None
    )


def _register(
    name: str,
    buffers: Callable[[], list[Buffer]],
    spatial: tuple[int, ...],
    reduced: tuple[int, ...],
    meaning: Callable[..., Stmt],
    implementation: Callable[..., Stmt],
    accumulates: bool = False,
) -> str:
    """The first buffer is written. `meaning` gives the statement for one point of the spatial and reduced axes."""

    def function(body: Callable[..., Stmt]) -> Any:
        params = buffers()
        whole = [tirx.BufferRegion(buffer, [ir.Range(index(0), size) for size in buffer.shape]) for buffer in params]
        root = s_tir.SBlock([], whole if accumulates else whole[1:], whole[:1], "root", body(*params))
        return tirx.PrimFunc(params, s_tir.SBlockRealize([], True, root)).with_attr("s_tir", True)

    def loops(*params: Buffer) -> Stmt:
        kinds = [tirx.IterVar.DataPar] * len(spatial) + [tirx.IterVar.CommReduce] * len(reduced)
        axes, point = [], []
        for extent, kind in zip((*spatial, *reduced), kinds, strict=True):
            if extent > 1:  # TVM drops the others from the block that this must match
                axes.append(tirx.IterVar(ir.Range(index(0), index(extent)), tirx.Var("v", "int64"), kind))
            point.append(axes[-1].var if extent > 1 else index(0))
        store = meaning(*params, *point)
        known = {buffer: buffer for buffer in params}
        reads, writes, _ = s_tir.analysis.get_sblock_access_region(s_tir.SBlock(axes, [], [], "point", store), known)
        counters = [tirx.Var("i", "int64") for _ in axes]
        nest = s_tir.SBlockRealize(counters, True, s_tir.SBlock(axes, reads, writes, "point", store))
        for counter, axis in zip(reversed(counters), reversed(axes), strict=True):
            nest = tirx.For(counter, index(0), axis.dom.extent, tirx.ForKind.SERIAL, nest)
        return nest

    if s_tir.TensorIntrin.get(name, allow_missing=True) is None:
        s_tir.TensorIntrin.register(name, function(loops), function(implementation), override=True)
    return name
