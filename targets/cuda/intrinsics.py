"""TVM tensor intrinsics for a warp. Each is declared beside the plain loops that say what it computes.

`tensorize` leaves a call that names the first element of each operand. `Expansion` turns that into instructions once
the operands have their places in registers and in shared memory.
"""

from dataclasses import dataclass
from math import gcd

from tvm import tirx

from ...ir.decode import KEPT_GAINS, Expr, operand_storage
from ...ir.definition import product, row_term, weight_element
from ...ir.tensors import index
from ..declaration import Buffer, Stmt, operand_buffer, register
from .fragments import Adjustment, Decoding, Gather, SharedWeights, WarpTile
from .instructions import address, do, word
from .words import pair_of

DECODE, MULTIPLY, ADD_ROWS = "fractalmm.decode", "fractalmm.multiply", "fractalmm.add_rows"
CORE_BYTES = 16
"""Of a row of a core matrix, which has 8 rows."""


def _call(name: str, *operands: Buffer) -> Stmt:
    return do(name, *(operand[0, 0] for operand in operands))


def decode_intrinsic(tile: WarpTile) -> str:
    """Registers, and names, the decoding of one instruction's k of the tile's columns."""
    layout, operand, shape = tile.layout, tile.multiply.arithmetic.b, (tile.multiply.step, tile.columns)
    lines, length = layout.orient(*shape)

    def buffers() -> list[Buffer]:
        return [
            operand_buffer("b", shape, operand_storage(operand), "local"),
            operand_buffer("w", (lines, length // layout.format.per_unit), layout.format.storage, "shared"),
        ]

    def meaning(b: Buffer, w: Buffer, depth: Expr, column: Expr) -> Stmt:
        return tirx.BufferStore(b, weight_element(layout, operand, w, depth, column), [depth, column])

    name = f"{DECODE}.cuda.{layout.format.name}.{layout.transposed}.{operand}.{tile.panels}"
    return register(name, buffers, shape, (), meaning, lambda *operands: _call(DECODE, *operands))


def multiply_intrinsic(tile: WarpTile, depth: int) -> str:
    """Registers, and names, the products of `depth` terms of each of the tile's sums."""
    arithmetic = tile.multiply.arithmetic

    def buffers() -> list[Buffer]:
        return [
            operand_buffer("dot", (tile.rows, tile.columns), arithmetic.accumulator, "local"),
            operand_buffer("a", (tile.rows, depth), operand_storage(arithmetic.a), "shared"),
            operand_buffer("b", (depth, tile.columns), operand_storage(arithmetic.b), "local"),
        ]

    def meaning(dot: Buffer, a: Buffer, b: Buffer, i: Expr, j: Expr, q: Expr) -> Stmt:
        return tirx.BufferStore(dot, dot[i, j] + product(arithmetic, a[i, q], b[q, j]), [i, j])

    name = f"{MULTIPLY}.{arithmetic.a}.{arithmetic.b}.{tile.rows}.{tile.panels}.{depth}"
    shape = tile.rows, tile.columns
    return register(name, buffers, shape, (depth,), meaning, lambda *each: _call(MULTIPLY, *each), accumulates=True)


def add_rows_intrinsic(tile: WarpTile, depth: int) -> str:
    """Registers, and names, the sums of `depth` terms of each of the tile's rows."""
    arithmetic = tile.multiply.arithmetic

    def buffers() -> list[Buffer]:
        return [
            operand_buffer("row_sum", (tile.rows, 1), arithmetic.real, "local"),
            operand_buffer("a", (tile.rows, depth), operand_storage(arithmetic.a), "shared"),
        ]

    def meaning(sums: Buffer, a: Buffer, i: Expr, q: Expr) -> Stmt:
        return tirx.BufferStore(sums, sums[i, index(0)] + row_term(arithmetic, a[i, q]), [i, index(0)])

    name = f"{ADD_ROWS}.{arithmetic.a}.{arithmetic.b}.{tile.rows}.{depth}"
    return register(name, buffers, (tile.rows,), (depth,), meaning, lambda *each: _call(ADD_ROWS, *each), True)


@dataclass(frozen=True)
class SharedRows:
    """`rows` rows of `size` bytes of operands in shared memory."""

    rows: int
    size: int
    swizzled: bool
    """Whether they lie as a tensor map leaves them for wgmma: the first `span` bytes of every row, then the next."""

    @property
    def span(self) -> int:
        return gcd(self.size, 128)

    @property
    def alignment(self) -> int:
        return 1024 if self.swizzled else 128

    @property
    def bytes(self) -> int:
        return self.rows * (self.size + CORE_BYTES * (not self.swizzled))

    def offset(self, row: Expr, byte: Expr) -> Expr:
        """Before any swizzle, which the hardware applies to addresses."""
        if self.swizzled:
            return (byte // self.span * self.rows + row) * self.span + byte % self.span
        return row * (self.size + CORE_BYTES) + byte  # an odd pitch spreads ldmatrix's rows over the banks


@dataclass(frozen=True)
class Expansion:
    """The instructions behind the calls. Positions are int32, and count from the start of the shared tiles."""

    weights: SharedWeights
    rows: SharedRows
    steps: int
    """Of the k in one call of `multiply`."""
    lane: Expr
    dot: Buffer
    b: Buffer
    fetched: Buffer
    """The stored bits of a batch of weights."""
    operands: Buffer
    adjust: Adjustment
    table: Expr
    carries: bool
    """Whether a block's first wgmma adds to the sums. Otherwise it overwrites them, and they need no zeroing."""
    block: int

    def _weights(self, depth: Expr) -> Expr:
        """The first register of the weights at `depth`. There is room for a step, or for two batches of them."""
        tile = self.weights.tile
        return depth // tile.multiply.step * tile.panels * 4 % int(self.b.shape[0])

    def decode(self, base: Expr, depth: Expr, column: Expr, depth_left: Expr | None) -> Decoding:
        gather = Gather(self.weights, self.lane, base, self.table, self.adjust, self.fetched)
        return gather.run(depth, column, depth_left, self.b, self._weights(depth))

    def multiply(self, base: Expr, row: Expr, depth: Expr) -> Stmt:
        """With wgmma it starts a batch of steps, which is yet to be committed."""
        tile, multiply = self.weights.tile, self.weights.tile.multiply
        if not multiply.warpgroup_rows:
            return tirx.SeqStmt(self._by_warp(base, row, depth, self.dot, self.b, tile.panels))
        first = self._weights(int(depth))
        statements = [pinned(self.b, first, self.steps * tile.panels * 4), do("fmm_wgmma_fence")]
        for step, along in enumerate(range(int(depth), int(depth) + self.steps * multiply.step, multiply.step)):
            for panel in range(tile.panels):
                sums = address(self.dot, panel * tile.rows // 2)
                weights = address(self.b, first + (step * tile.panels + panel) * 4)
                statements.append(self._by_warpgroup(base, row, along, sums, weights))
        return tirx.SeqStmt(statements)

    def fill_ones(self, ones: Buffer) -> Stmt:
        """With B's gain. Were they known to be constants, they would be set after wgmma's fence, which is too late."""
        arithmetic = self.weights.tile.multiply.arithmetic
        one = pair_of(KEPT_GAINS.get(arithmetic.b, 1), arithmetic.a)
        return tirx.SeqStmt([tirx.BufferStore(ones, word("fmm_shuffle", one, at), [at]) for at in range(4)])

    def add_rows(self, base: Expr, row: Expr, depth: Expr, sums: Buffer, ones: Buffer) -> Stmt:
        """A block of them, as their products with a panel of ones. With wgmma, those join the batch before them."""
        multiply = self.weights.tile.multiply
        steps, matrices = range(0, self.block, multiply.step), (address(sums, 0), address(ones, 0))
        if multiply.warpgroup_rows:
            return tirx.SeqStmt([self._by_warpgroup(base, row, int(depth) + at, *matrices) for at in steps])
        zeros = (tirx.BufferStore(sums, tirx.const(0, "float32"), [at]) for at in range(int(sums.shape[0])))
        products = (each for at in steps for each in self._by_warp(base, row, depth + at, sums, ones, 1))
        return tirx.SeqStmt([*zeros, *products])

    def _by_warp(self, base: Expr, row: Expr, depth: Expr, sums: Buffer, weights: Buffer, panels: int) -> list[Stmt]:
        tile, lane, operands = self.weights.tile, self.lane, self.operands
        eights, byte, statements = tile.rows // 8, depth * tile.multiply.operand_bytes, []
        for first in range(0, eights, 2):
            count = min(2, eights - first)
            own = self.rows.offset(row + (first + lane // 16 % count) * 8 + lane % 8, byte + lane // 8 % 2 * CORE_BYTES)
            statements.append(do(f"fmm_ldmatrix_{2 * count}", address(operands, 0), base + own))
            for panel in range(panels):
                for eight in range(count):
                    matrices = address(sums, (panel * eights + first + eight) * 4), address(weights, panel * 4)
                    statements.append(do(tile.multiply.name, *matrices, address(operands, 2 * eight)))
        return statements

    def _by_warpgroup(self, base: Expr, row: Expr, depth: int, sums: Expr, weights: Expr) -> Stmt:
        multiply, start = self.weights.tile.multiply, base + self.rows.offset(row, 0)
        along = self.rows.offset(0, depth * multiply.operand_bytes)
        rows = tirx.call_extern("uint64", f"fmm_descriptor<{self.rows.span}>", start, along)
        return do(multiply.name, sums, weights, rows, int(self.carries or depth % self.block > 0))


def pinned(registers: Buffer, first: int, count: int) -> Stmt:
    """Keeps the compiler from moving the registers' uses past this point."""
    number = tirx.Var("number", "int32")
    return tirx.For(number, 0, count, tirx.ForKind.UNROLLED, do("fmm_pin", address(registers, first + number)))
