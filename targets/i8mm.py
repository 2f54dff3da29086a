"""Arm's matrix instructions, which multiply two rows by two columns: smmla on bytes, and bfmmla on bfloat16."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
from tvm import tirx

from ..formats.table import FP4, round_up
from ..ir.decode import Expr, constant
from ..ir.layout import PANEL
from ..ir.matmul import Arithmetic
from ..ir.tensors import index
from .arm import NEON_DOT, SDOT, SDOTS
from .cpu import Dot, fits_bfloat16
from .declaration import Buffer, Stmt
from .matrix import MatrixDot, tile_size
from .vectors import bind, by_register, concatenate, llvm, run_of, shuffle, vector, view

_SUMS = 4
"""In a register: the first row's two, and then the second's."""


def _registers(held: Buffer) -> Iterator[tuple[int, int, tuple[Expr, Expr]]]:
    """Each one's first row and column, and its place in `held`: those of a panel fill its two rows, in order."""
    rows, panels = tile_size(held)
    for column, row in product(range(0, panels * PANEL, 2), range(0, rows, 2)):
        line, lane = divmod(column % PANEL * 2, PANEL)
        yield row, column, (index(row + line), run_of(column // PANEL * PANEL + lane, _SUMS))


class Mmla(MatrixDot):
    shape, tile, in_vectors = (2, 2), (4, 1), True
    wrappers = """
declare <4 x float> @llvm.aarch64.neon.bfmmla(<4 x float>, <8 x bfloat>, <8 x bfloat>)
define <4 x float> @fmm_bfmmla(<4 x float> %total, <8 x i16> %a, <8 x i16> %b) alwaysinline {
  %x = bitcast <8 x i16> %a to <8 x bfloat>
  %w = bitcast <8 x i16> %b to <8 x bfloat>
  %sum = call <4 x float> @llvm.aarch64.neon.bfmmla(<4 x float> %total, <8 x bfloat> %x, <8 x bfloat> %w)
  ret <4 x float> %sum
}
"""

    def fitted(self, rows: int, panels: int) -> tuple[int, int]:
        return round_up(rows, 2), panels

    def zero(self, held: Buffer, height: Expr) -> Stmt:
        zeros = tirx.Broadcast(tirx.const(0, str(held.dtype)), _SUMS)
        return tirx.SeqStmt([tirx.BufferStore(held, zeros, place) for *_, place in _registers(held)])

    def step(self, held: Buffer, a: Buffer, b: Buffer, height: Expr) -> Stmt:
        """Two instructions deep, so that a row's operands fill a register. An odd last row is taken twice."""
        depth, statements = self.arithmetic.depth, list[Stmt]()
        lines = [
            bind(statements, a[tirx.min(index(i), height - 1), run_of(0, 2 * depth)]) for i in range(int(a.shape[0]))
        ]
        for q in (0, 1):
            lanes = [(q + 2 * second) * depth + e for second in (0, 1) for e in range(depth)]
            pairs = {i: bind(statements, shuffle(lines[i : i + 2], lanes)) for i in range(0, len(lines), 2)}
            for row, column, place in _registers(held):
                operands = held[place], pairs[row], b[index(q), run_of(column * depth, 2 * depth)]
                if self.arithmetic.a == "int8":
                    total = llvm("int32x4", "llvm.aarch64.neon.smmla", *operands)
                else:
                    total = tirx.call_pure_extern("float32x4", "fmm_bfmmla", *operands)
                statements.append(tirx.IfThenElse(height > row, tirx.BufferStore(held, total, place), None))
        return tirx.SeqStmt(statements)

    def store(self, dot: Buffer, held: Buffer, height: Expr) -> Stmt:
        (rows, panels), statements = tile_size(held), []
        for row, first in product(range(rows), range(0, panels * PANEL, PANEL)):
            both = concatenate([held[index(row // 2 * 2 + line), run_of(first, PANEL)] for line in (0, 1)])
            own = shuffle([both], (column // 2 * _SUMS + row % 2 * 2 + column % 2 for column in range(PANEL)))
            statements.append(tirx.BufferStore(dot, own, [index(row), run_of(first, PANEL)]))
        return tirx.SeqStmt(statements)


def _smmla(sdot: Dot) -> Mmla:
    """Its blocks are those of `sdot`, so that one row, which would waste half of it, gets the same bits from that."""
    arithmetic = replace(sdot.arithmetic, depth=8, reach=16, longest=512)
    return Mmla(f"smmla.{arithmetic.b}", arithmetic, sdot.exact_for)


def _tbl_halves(codes: Expr, table: np.ndarray) -> Expr:
    low, high = (vector((table >> shift) & 0xFF, "uint8") for shift in (0, 8))
    indices = view((codes & constant(15, codes)) * constant(0x0101, codes) + constant(0x1000, codes), "uint8")
    return view(
        by_register(128, lambda part: llvm("uint8x16", "llvm.aarch64.neon.tbl2", low, high, part), indices), "uint16"
    )


_SMMLA = {sdot: _smmla(sdot) for sdot in SDOTS}
_BLOCK = 256
# It rounds to odd, which may lose twice as much as rounding to nearest, but it does so once for two terms. So a block
# takes as much of the bound as an FMA's would at worst, and the rest of k leaves room for its few extra roundings.
_BFMMLA = Mmla(
    "bfmmla",
    Arithmetic("bfloat16", "bfloat16", "float32", 4, longest=_BLOCK, reach=8),
    fits_bfloat16,
    lambda matmul: matmul.k >= _BLOCK + 32,
)
I8MM = replace(
    NEON_DOT,
    name="aarch64-i8mm",
    features=(*NEON_DOT.features, "i8mm", "bf16"),
    dots=(_SMMLA[SDOT], _BFMMLA),
    rounding_dots=tuple(_SMMLA.values()),
    for_one_row={smmla: sdot for sdot, smmla in _SMMLA.items()},
    lookups=NEON_DOT.lookups | {(name, "bfloat16"): _tbl_halves for name in ("int4", FP4)},
    base=NEON_DOT,
)
