"""From a scheduled function to flat loops that take plain pointers."""

from collections.abc import Iterable
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..ir.tensors import PrimFunc
from ..schedules.scheduled import STAGE, Scheduled
from .alignment import align_buffers
from .guards import hoist_guards
from .loops import finish_loops
from .overflow import flag_overflow
from .rewriting import stage_buffers
from .routines import Stmt
from .vector_loads import widen_loads


def run_passes(func: PrimFunc, *passes: Any) -> PrimFunc:
    module = tvm.IRModule({"main": func})
    for one in passes:
        module = one(module)
    return module["main"]


def lower_blocks(func: PrimFunc, stages: Iterable[str]) -> PrimFunc:
    """TVM drops a block's annotations with the block, so those of `stages` move to their buffers' allocations."""
    stage_of = {buffer: stage for stage, buffer in stage_buffers(func.body, stages).items()}

    def annotate(allocation: Stmt) -> Stmt:
        if allocation.buffer not in stage_of:
            return allocation
        return tirx.AllocBuffer(allocation.buffer, {**allocation.annotations, STAGE: stage_of[allocation.buffer]})

    func = run_passes(func, s_tir.transform.LowerOpaqueBlock())
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.AllocBuffer, annotate)))


def with_final_buffers(func: PrimFunc) -> PrimFunc:
    """Each buffer shrunk to what one iteration of the loop around it needs."""
    return run_passes(
        func,
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerMatchBuffer(),
    )


def lower(scheduled: Scheduled, flags_overflow: bool = False) -> PrimFunc:
    """The CPU's part of TVM's own pipeline, around our passes. Indices stay 64 bits wide."""
    # Our passes copy loops, and TVM's go wrong, silently, unless each copy has variables of its own.
    func = run_passes(finish_loops(with_final_buffers(scheduled.func), scheduled), s_tir.transform.ConvertSSA())
    func = hoist_guards(lower_blocks(func, scheduled.aligned), scheduled.usual_extents)
    func = run_passes(func, tirx.transform.ConvertSSA(), tirx.transform.FlattenBuffer(), tirx.transform.VectorizeLoop())
    func = widen_loads(func)
    if flags_overflow:
        func = flag_overflow(func, columns=int(scheduled.func.params[-1].shape[1]))
    return align_buffers(func, scheduled.aligned)
