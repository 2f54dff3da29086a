"""The pass that lowers a collective, and the matmul beside it, into transfers overlapped with arithmetic.

After a transfer has failed, no more rows are multiplied.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import tirx

from ..ir.collective import ALL_GATHER, MATMUL, REDUCE
from ..ir.decode import Expr
from ..ir.tensors import index
from .pipeline import Pipeline
from .rewriting import missing
from .routines import Stmt, serial


@dataclass(frozen=True)
class _Gather:
    shard: Expr
    gathered: Expr
    shard_bytes: Expr
    row_bytes: int


def _arguments_of(statement: Stmt, name: str) -> list[Expr] | None:
    arguments = getattr(statement.value, "args", None)
    return list(arguments)[1:] if arguments and getattr(arguments[0], "value", None) == name else None


def lower_collective(pipeline: Pipeline, multiply: Callable[[Expr, Expr], Stmt], reduced: Stmt = None) -> Any:
    """`multiply(first, count)` gives the matmul on a range of rows. `reduced` is the matmul with the sum after it."""

    def transform(func: Any, module: Any, context: Any) -> Any:
        gathers: list[_Gather] = []
        consumers: list[Stmt] = []

        def rewrite(statement: Stmt) -> Stmt:
            if found := _arguments_of(statement, ALL_GATHER):
                shard, gathered = (tirx.reinterpret("handle", address) for address in found[:2])
                gathers.append(_Gather(shard, gathered, found[2], int(found[3])))
                own = tirx.handle_add_byte_offset(gathered, pipeline.rank * found[2])
                copy = ("fmm_copy",) if pipeline.launcher is None else ("fmm_queue_copy", pipeline.launcher)
                return tirx.Evaluate(tirx.call_extern("int32", *copy, own, shard, found[2]))
            if _arguments_of(statement, REDUCE):
                consumers.append(statement)
                return reduced
            if found := _arguments_of(statement, MATMUL):
                if reduced is not None:
                    return tirx.Evaluate(0)
                if not gathers:
                    raise missing(f"a call of {ALL_GATHER} before the matmul")
                consumers.append(statement)
                plain = _plain(pipeline, gathers, multiply(index(0), found[0]))
                return tirx.IfThenElse(pipeline.chunk_rows > 0, _overlapped(pipeline, gathers, multiply), plain)
            return statement

        body = tvm_ffi.structural_map(func.body, (tirx.Evaluate, rewrite))
        if not consumers:
            raise missing(f"a call of {MATMUL if reduced is None else REDUCE}")
        return func.with_body(body)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="LowerCollective")


def _start(pipeline: Pipeline, chunk: Expr, gather: _Gather, first_byte: Expr, size: Expr) -> Stmt:
    piece = tirx.handle_add_byte_offset(gather.gathered, first_byte)
    return pipeline.call("fmm_gather_start", chunk, piece, gather.shard_bytes, size)


def _plain(pipeline: Pipeline, gathers: list[_Gather], multiply: Stmt) -> Stmt:
    starts = [_start(pipeline, index(0), gather, index(0), gather.shard_bytes) for gather in gathers]
    arrived = tirx.decl_buffer((1,), "int64", "arrived", scope="local", layout=None)
    gather = tirx.SeqStmt([*starts, tirx.BufferStore(arrived, pipeline.wait(index(0)), [0])])
    return tirx.SeqStmt(
        [
            tirx.AllocBuffer(arrived),
            tirx.IfThenElse(pipeline.ranks.count > 1, gather, tirx.BufferStore(arrived, index(1), [0])),
            tirx.IfThenElse(arrived[0] > 0, multiply, None),
        ]
    )


def _overlapped(pipeline: Pipeline, gathers: list[_Gather], multiply: Callable[[Expr, Expr], Stmt]) -> Stmt:
    ranks, rank, rows, height = pipeline.ranks.count, pipeline.rank, pipeline.ranks.rows, pipeline.chunk_rows
    chunks = tirx.truncdiv(rows + height - 1, height)

    def start(gather: _Gather) -> Stmt:
        if gather.row_bytes == 0:  # scales are small, and go whole with the first chunk
            return _start(pipeline, index(0), gather, index(0), gather.shard_bytes)
        chunk = tirx.Var("chunk", "int64")
        first, count = chunk * height, tirx.min(height, rows - chunk * height)
        return serial(
            chunk, chunks, _start(pipeline, chunk, gather, first * gather.row_bytes, count * gather.row_bytes)
        )

    # All the chunks that have arrived are multiplied at once, so on a fast link chunking costs nothing.
    done = tirx.decl_buffer((1,), "int64", "chunks_done", scope="local", layout=None)
    arrived, peer = tirx.Var("arrived", "int64"), tirx.Var("peer", "int64")
    first = done[0] * height
    count = tirx.min(arrived * height, rows) - first
    each_peer = serial(peer, ranks, tirx.IfThenElse(peer != rank, multiply(peer * rows + first, count), None))
    either_side = tirx.SeqStmt(
        [multiply(index(0), rank * rows), multiply((rank + 1) * rows, (ranks - 1 - rank) * rows)]
    )
    on_arrival = [
        tirx.Bind(arrived, pipeline.wait(done[0])),
        tirx.IfThenElse(arrived > 0, tirx.IfThenElse(count == rows, either_side, each_peer), None),
        tirx.BufferStore(done, tirx.Select(arrived > 0, arrived, chunks), [0]),
    ]
    return tirx.SeqStmt(
        [
            *map(start, gathers),
            pipeline.overlapping(multiply(rank * rows, rows)),
            tirx.AllocBuffer(done),
            tirx.BufferStore(done, index(0), [0]),
            tirx.While(done[0] < chunks, tirx.SeqStmt(on_arrival)),
        ]
    )
