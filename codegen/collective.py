"""The pass that lowers AllGather, and the matmul that consumes it, into transfers overlapped with arithmetic.

Transfers go through the three functions that `transport.h` describes. After one of them fails, the rest do nothing,
and no more rows are multiplied.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import tirx

from ..ir.collective import ALL_GATHER, MATMUL
from ..ir.decode import Expr
from ..ir.matmul import Ranks
from ..ir.tensors import index
from .rewriting import missing
from .routines import Stmt, serial


@dataclass(frozen=True)
class Pipeline:
    """What the lowered code is told at each call."""

    ranks: Ranks
    rank: Expr
    chunk_rows: Expr
    """The rows of a shard that travel together. With 0, nothing overlaps, and the weights are read once."""
    transport: Expr
    launcher: Expr = None
    """On a GPU, what queues copies and kernels on the caller's stream."""


@dataclass(frozen=True)
class _Gather:
    shard: Expr
    gathered: Expr
    shard_bytes: Expr
    row_bytes: int


def _call(name: str, *arguments: Expr) -> Expr:
    return tirx.call_extern("int32", name, *arguments)


def _arguments_of(statement: Stmt, name: str) -> list[Expr] | None:
    arguments = getattr(statement.value, "args", None)
    return list(arguments)[1:] if arguments and getattr(arguments[0], "value", None) == name else None


def lower_all_gather(pipeline: Pipeline, multiply: Callable[[Expr, Expr], Stmt]) -> Any:
    """`multiply(first, count)` gives the matmul on a range of gathered rows."""

    def transform(func: Any, module: Any, context: Any) -> Any:
        gathers: list[_Gather] = []
        consumers: list[Stmt] = []

        def rewrite(statement: Stmt) -> Stmt:
            if found := _arguments_of(statement, ALL_GATHER):
                shard, gathered = (tirx.reinterpret("handle", address) for address in found[:2])
                gathers.append(_Gather(shard, gathered, found[2], int(found[3])))
                own = tirx.handle_add_byte_offset(gathered, pipeline.rank * found[2])
                copy = ("fmm_copy",) if pipeline.launcher is None else ("fmm_queue_copy", pipeline.launcher)
                return tirx.Evaluate(_call(*copy, own, shard, found[2]))
            if found := _arguments_of(statement, MATMUL):
                if not gathers:
                    raise missing(f"a call of {ALL_GATHER} before the matmul")
                consumers.append(statement)
                plain = _plain(pipeline, gathers, multiply(index(0), found[0]))
                return tirx.IfThenElse(pipeline.chunk_rows > 0, _overlapped(pipeline, gathers, multiply), plain)
            return statement

        body = tvm_ffi.structural_map(func.body, (tirx.Evaluate, rewrite))
        if not consumers:
            raise missing(f"a call of {MATMUL}")
        return func.with_body(body)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="LowerAllGather")


def _start(pipeline: Pipeline, chunk: Expr, gather: _Gather, first_byte: Expr, size: Expr) -> Stmt:
    piece = tirx.handle_add_byte_offset(gather.gathered, first_byte)
    return tirx.Evaluate(_call("fmm_gather_start", pipeline.transport, chunk, piece, gather.shard_bytes, size))


def _wait(pipeline: Pipeline, chunk: Expr) -> Expr:
    return tirx.call_extern("int64", "fmm_gather_wait", pipeline.transport, chunk)


def _plain(pipeline: Pipeline, gathers: list[_Gather], multiply: Stmt) -> Stmt:
    starts = [_start(pipeline, index(0), gather, index(0), gather.shard_bytes) for gather in gathers]
    arrived = tirx.decl_buffer((1,), "int64", "arrived", scope="local", layout=None)
    gather = tirx.SeqStmt([*starts, tirx.BufferStore(arrived, _wait(pipeline, index(0)), [0])])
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
        tirx.Bind(arrived, _wait(pipeline, done[0])),
        tirx.IfThenElse(arrived > 0, tirx.IfThenElse(count == rows, either_side, each_peer), None),
        tirx.BufferStore(done, tirx.Select(arrived > 0, arrived, chunks), [0]),
    ]
    return tirx.SeqStmt(
        [
            *map(start, gathers),
            tirx.IfThenElse(_call("fmm_gather_overlap", pipeline.transport) == 0, multiply(rank * rows, rows), None),
            tirx.AllocBuffer(done),
            tirx.BufferStore(done, index(0), [0]),
            tirx.While(done[0] < chunks, tirx.SeqStmt(on_arrival)),
        ]
    )
