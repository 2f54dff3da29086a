"""Declares a TVM tensor intrinsic from its meaning and its implementation."""

from collections.abc import Callable
from typing import Any

from tvm import ir, s_tir, tirx

from ..ir.tensors import index

Buffer = Any
Stmt = Any


def operand_buffer(name: str, shape: tuple[int, ...], dtype: str, scope: str = "global") -> Buffer:
    strides = [tirx.Var("stride", "int64") for _ in shape[1:]] + [index(1)] * bool(shape)
    # Users' arrays promise no alignment beyond that of an element.
    return tirx.decl_buffer(
        [index(extent) for extent in shape], dtype, name, None, strides, None, scope, 1, offset_factor=1, layout=None
    )


def register(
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
