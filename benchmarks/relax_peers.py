"""TVM's schedules for an int4 dequantise and matmul: dlight's, MetaSchedule's, and some written by hand."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm import ir  # noqa: F401  (it must be the first to import TVM)

# isort: split
import tvm
from tvm import s_tir, te
from tvm.s_tir import dlight
from tvm.s_tir import meta_schedule as ms

_PER_WORD = 8
_MOST_SUMS = 256
"""What AVX-512's registers can hold, with room for the operands."""


@dataclass(frozen=True)
class Candidate:
    schedule: Any
    width: int
    """Of the panels of columns that its weight is stored in. With 1, a column is contiguous, as dlight expects."""


def host() -> Any:
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": fm.get_num_threads()})


def in_panels(w: fm.QuantizedWeight, width: int) -> list[np.ndarray]:
    """Words with eight k each, and float32 scales."""
    (k, n), codes = w.shape, (fm.unpack(w.packed).astype(np.int32) + 8).astype(np.uint32)
    shifts = 4 * np.arange(_PER_WORD, dtype=np.uint32)[:, None]
    words = np.bitwise_or.reduce(codes.reshape(k // _PER_WORD, _PER_WORD, n) << shifts, axis=1)
    panels = (each.reshape(len(each), -1, width).swapaxes(0, 1).copy() for each in (words, w.scale.astype(np.float32)))
    return [each[..., 0] if width == 1 else each for each in panels]


def _definition(m: int, w: fm.QuantizedWeight, width: int) -> Any:
    (k, n), lanes = w.shape, (width,) * (width > 1)
    x = te.placeholder((m, k), "float32", "x")
    words = te.placeholder((n // width, k // _PER_WORD, *lanes), "uint32", "words")
    scale = te.placeholder((n // width, k // w.group_size, *lanes), "float32", "scale")

    def decode(*indices: Any) -> Any:
        panel, depth, *lane = indices
        code = words[panel, depth // _PER_WORD, *lane] >> (depth % _PER_WORD * 4).astype("uint32") & 15
        return (code.astype("int32") - 8).astype("float32") * scale[panel, depth // w.group_size, *lane]

    dense, r = te.compute((n // width, k, *lanes), decode, "dense"), te.reduce_axis((0, k), "r")
    y = te.compute((m, n // width, *lanes), lambda *i: te.sum(x[i[0], r] * dense[i[1], r, *i[2:]], r), "y")
    return te.create_prim_func([x, words, scale, y])


def from_dlight(m: int, w: fm.QuantizedWeight) -> Iterator[Candidate]:
    for rule in (dlight.cpu.GEMV(), dlight.cpu.Reduction()):
        if schedule := rule.apply(_definition(m, w, 1), host(), False):
            yield Candidate(schedule, 1)


def from_meta_schedule(m: int, w: fm.QuantizedWeight, seconds: float) -> Iterator[Candidate]:
    """Random samples. Its cost model is used only after 100 trials, which is about as many as there is time for."""
    logging.disable(logging.INFO)
    contexts = {
        width: ms.TuneContext(
            _definition(m, w, width),
            target=host(),
            space_generator="post-order-apply",
            search_strategy="replay-trace",
            rand_state=1,
            num_threads=1,
        )
        for width in (16, 64)
    }
    for context in contexts.values():
        context.pre_tuning(10**6, 1, context.generate_design_space())
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for width, context in contexts.items():
            yield from (Candidate(each.sch, width) for each in context.generate_measure_candidates() or ())


def by_hand(m: int, w: fm.QuantizedWeight) -> Iterator[Candidate]:
    """A tile of sums stays in registers. Its weights are decoded there too, or once for all the rows."""
    heights = [rows for rows in (1, 2, 4, 8) if m % rows == 0][-3:]
    for width, rows, once in product((16, 32, 64), heights, (False, True)[: 1 + (m > 1)]):
        if rows * width > _MOST_SUMS:
            continue
        sch = s_tir.Schedule(_definition(m, w, width))
        dense, y = sch.get_sblock("dense"), sch.get_sblock("y")
        i, panel, lane, r = sch.get_loops(y)
        (tile, row), (word, nibble) = sch.split(i, [None, rows]), sch.split(r, [None, _PER_WORD])
        sch.reorder(panel, tile, word, nibble, row, lane)
        if once:
            sch.compute_at(dense, panel)
            *_, depth, column = sch.get_loops(dense)
            sch.unroll(sch.split(depth, [None, _PER_WORD])[1])
            sch.vectorize(column)
        else:
            sch.compute_inline(dense)
        store = sch.cache_write(y, 0, "local")
        sch.reverse_compute_at(store, tile)
        sch.vectorize(sch.get_loops(store)[-1])
        sch.parallel(panel), sch.unroll(nibble), sch.unroll(row), sch.vectorize(lane)
        sch.decompose_reduction(y, word)
        yield Candidate(sch, width)
