"""Starts a task's buffers at cache lines. TVM aligns the stack to 16 bytes, so every wide access would span two."""

from collections.abc import Collection

import tvm_ffi
from tvm import tirx

from ..ir.decode import size_of
from ..ir.tensors import PrimFunc
from ..runtime.arrays import CACHE_LINE
from .rewriting import stage_buffers, with_llvm
from .routines import Stmt, typed

_NEXT_LINE = f"""
declare ptr @llvm.ptrmask.p0.i64(ptr, i64)
define ptr @fmm_next_line(ptr %address) alwaysinline {{
  %later = getelementptr i8, ptr %address, i64 {CACHE_LINE - 1}
  %line = call ptr @llvm.ptrmask.p0.i64(ptr %later, i64 -{CACHE_LINE})
  ret ptr %line
}}
"""


def align_buffers(func: PrimFunc, stages: Collection[str]) -> PrimFunc:
    """The flat buffers of those stages. LLVM can then no longer keep them in registers."""
    buffers = set(stage_buffers(func.body, stages).values())

    def align(allocation: Stmt) -> Stmt:
        buffer = allocation.buffer
        if buffer not in buffers:
            return allocation
        (length,), dtype = buffer.shape, str(buffer.dtype)
        room = tirx.decl_buffer(
            (int(length) + CACHE_LINE // size_of(dtype),), dtype, "room", scope="local", layout=None
        )
        line = tirx.call_pure_extern("handle", "fmm_next_line", tirx.reinterpret("handle", room.data))
        return tirx.SeqStmt(
            [tirx.AllocBuffer(room, allocation.annotations), tirx.DeclBuffer(buffer, data=typed(line, dtype, "local"))]
        )

    return func.with_body(with_llvm(_NEXT_LINE, tvm_ffi.structural_map(func.body, (tirx.AllocBuffer, align))))
