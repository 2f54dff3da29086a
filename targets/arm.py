"""64-bit Arm: NEON, with and without its dot product."""

from dataclasses import replace
from functools import partial

import numpy as np

from ..formats.table import FP4
from ..ir.decode import Expr, constant
from ..ir.matmul import Arithmetic
from .cpu import Cpu, Dot
from .vectors import by_register, llvm, vector, view


def _tbl(codes: Expr, table: np.ndarray) -> Expr:
    """Looks up the two high bytes of each float32. The other two get an index past the table, which gives zero."""
    third, fourth = (vector((table >> shift) & 0xFF, "uint8") for shift in (16, 24))
    indices = (codes & constant(15, codes)) * constant(0x01010000, codes) + constant(0x1000FFFF, codes)
    found = by_register(
        128, lambda part: llvm("uint8x16", "llvm.aarch64.neon.tbl2", third, fourth, part), view(indices, "uint8")
    )
    return view(found, "uint32")


def _tbl_bytes(codes: Expr, table: np.ndarray) -> Expr:
    lookup = partial(llvm, "uint8x16", "llvm.aarch64.neon.tbl1", vector(table, "uint8"))
    return by_register(128, lookup, codes & constant(15, codes))


def _sdot(total: Expr, a: Expr, b: Expr) -> Expr:
    return llvm("int32x4", "llvm.aarch64.neon.sdot", total, b, a)


SDOT = Dot("sdot", Arithmetic("int8", "int8", "int32", 4), partial(by_register, 128, _sdot), lambda f: f.integer)
_SDOT_FP4 = Dot("sdot.fp4", replace(SDOT.arithmetic, b="fp4*2"), SDOT.emit, lambda format: format.name == FP4)
_SDOT_INT4 = Dot("sdot.int4", replace(SDOT.arithmetic, b="int4*16"), SDOT.emit, lambda format: format.name == "int4")
SDOTS = _SDOT_INT4, SDOT, _SDOT_FP4

NEON = Cpu(
    "aarch64",
    machine="aarch64",
    model="generic",
    features=("neon",),
    registers=32,
    lookups={(FP4, "float32"): _tbl, (FP4, "int8"): _tbl_bytes},
)
NEON_DOT = replace(
    NEON,
    name="aarch64-dotprod",
    features=("neon", "dotprod"),
    dots=(SDOT,),
    rounding_dots=SDOTS,
    base=NEON,
)

TARGETS = (NEON_DOT, NEON)
