"""Instructions that multiply a matrix by a matrix, and the three intrinsics that a register tile is made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx

from ..formats.table import Format
from ..ir.decode import Expr, operand_storage
from ..ir.definition import product
from ..ir.layout import PANEL
from ..ir.matmul import Arithmetic, Matmul
from .declaration import Buffer, Stmt, operand_buffer, register

TILE_ROWS = "fractalmm.tile_rows"
"""A call of this stands for the rows that a register tile really has, until the pass over row tiles knows them."""


@dataclass(frozen=True)
class MatrixDot(ABC):
    """A tile's sums are `held` in an order of the instruction's own, which only its three intrinsics know."""

    name: str
    arithmetic: Arithmetic
    """Its `reach` is the k of one step."""
    exact_for: Callable[[Format], bool]
    suits: Callable[[Matmul], bool] = lambda matmul: True

    shape: ClassVar[tuple[int, int]]
    """The rows and columns of one instruction."""
    tile: ClassVar[tuple[int, int]]
    """The rows and panels of the best register tile."""
    in_vectors: ClassVar[bool]
    """Whether operands and sums are in vector registers, and so whether code is compiled for each number of rows."""
    wrappers: ClassVar[str] = ""

    def fitted(self, rows: int, panels: int) -> tuple[int, int]:
        """The nearest register tile that it can multiply."""
        return rows, panels

    def set_up(self, rows: int, panels: int, height: Expr) -> tuple[Stmt, Stmt] | None:
        """What a thread does before and after it multiplies tiles of that size, of which `height` rows are real."""
        return None

    @abstractmethod
    def zero(self, held: Buffer, height: Expr) -> Stmt: ...

    @abstractmethod
    def step(self, held: Buffer, a: Buffer, b: Buffer, height: Expr) -> Stmt: ...

    @abstractmethod
    def store(self, dot: Buffer, held: Buffer, height: Expr) -> Stmt: ...


def tile_size(held: Buffer) -> tuple[int, int]:
    """Its rows and panels."""
    return int(held.shape[0]), int(held.shape[1]) // PANEL


def matrix_intrinsics(dot: MatrixDot, rows: int, panels: int) -> tuple[str, str, str]:
    """Registers, and names, the zeroing of a register tile, one step along k, and the storing of its sums."""
    arithmetic, shape = dot.arithmetic, (rows, panels * PANEL)
    depth, name = arithmetic.depth, f"fractalmm.{dot.name}.{rows}x{panels}"

    def sums(*names: str) -> Callable[[], list[Buffer]]:
        return lambda: [operand_buffer(each, shape, arithmetic.accumulator, "local") for each in names]

    def operands() -> list[Buffer]:
        a = operand_buffer("a", (rows, arithmetic.reach), operand_storage(arithmetic.a))
        b = operand_buffer("b", (arithmetic.reach // depth, shape[1] * depth), operand_storage(arithmetic.b), "local")
        return [*sums("held")(), a, b]

    def zeroed(held: Buffer, i: Expr, j: Expr) -> Stmt:
        return tirx.BufferStore(held, tirx.const(0, arithmetic.accumulator), [i, j])

    def summed(held: Buffer, a: Buffer, b: Buffer, i: Expr, j: Expr, q: Expr, e: Expr) -> Stmt:
        return tirx.BufferStore(
            held, held[i, j] + product(arithmetic, a[i, q * depth + e], b[q, j * depth + e]), [i, j]
        )

    def stored(total: Buffer, held: Buffer, i: Expr, j: Expr) -> Stmt:
        return tirx.BufferStore(total, held[i, j], [i, j])

    def on_real_rows(method: Callable[..., Stmt]) -> Callable[..., Stmt]:
        return lambda *buffers: method(*buffers, tirx.call_extern("int64", TILE_ROWS))

    terms = arithmetic.reach // depth, depth
    return (
        register(f"{name}.zero", sums("held"), shape, (), zeroed, on_real_rows(dot.zero)),
        register(f"{name}.step", operands, shape, terms, summed, on_real_rows(dot.step), accumulates=True),
        register(f"{name}.store", sums("dot", "held"), shape, (), stored, on_real_rows(dot.store)),
    )
