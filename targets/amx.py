"""Intel's AMX: eight tile registers of up to 16 lines of 64 bytes, and instructions that multiply them.

A register tile's sums are in the first four. Two more hold A, and two B.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product as pairs

import tvm_ffi
from tvm import tirx

from ..arrays import CACHE_LINE
from ..formats.table import cdiv
from ..ir.decode import Expr, cast, operand_storage, size_of
from ..ir.definition import PrimFunc, index, product
from ..ir.layout import PANEL
from ..ir.matmul import Arithmetic, Matmul
from .cpu import TileDot
from .declaration import Buffer, Stmt, operand_buffer, register

LINES = 16
MOST_SUMS = 4
_FIRST_A, _FIRST_B = 4, 6
_PIECES = {"float16": 2, "float32": 3}

_HEIGHT = tirx.Var("tile_height", "int64")
"""The rows that the registers are shaped for, until `with_height` says."""


def _floats(pieces: int) -> TileDot:
    """bfloat16 has eight bits, so two hold a float16 exactly, and three a float32."""

    def serves(matmul: Matmul) -> bool:
        # A piece that is zero must not meet an infinite weight.
        exact = matmul.b.format.bits <= 8 and (pieces == 1 or matmul.b.format.finite)
        return _PIECES.get(matmul.a.name, 1) == pieces and (exact or matmul.a.name == matmul.b.format.name == "bfloat16")

    arithmetic = Arithmetic("bfloat16", "bfloat16", "float32", 2, longest=512, reach=32, pieces=pieces)
    return TileDot(f"tdpbf16ps{pieces}", arithmetic, "tdpbf16ps", serves)


_INTEGERS = TileDot(
    "tdpbssd",
    Arithmetic("int8", "int8", "int32", 4, longest=1024, reach=64),
    "tdpbssd",
    lambda matmul: matmul.a.integer and matmul.b.format.integer,
)
DOTS = (_INTEGERS, *map(_floats, (1, 2, 3)))


def _issue(instruction: str, registers: tuple[int, ...], *operands: Expr) -> Stmt:
    numbers = (tirx.const(number, "int8") for number in registers)
    return tirx.Evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{instruction}", *numbers, *operands))


def _move(instruction: str, number: int, buffer: Buffer, *corner: int) -> Stmt:
    address = tirx.reinterpret("handle", tirx.address_of(buffer[*map(index, corner)]))
    return _issue(instruction, (number,), address, buffer.strides[0] * size_of(str(buffer.dtype)))


def shape_registers(rows: int, panels: int, height: Expr) -> Stmt:
    """Readies this thread's registers for the intrinsics of that size, to multiply their first `height` rows alone."""
    halves = [tirx.min(height, index(LINES)), tirx.max(height - LINES, index(1))]
    lines = {half * panels + panel: halves[half] for half, panel in pairs(range(cdiv(rows, LINES)), range(panels))}
    lines |= {_FIRST_A: halves[0], _FIRST_A + 1: halves[rows > LINES]}
    lines |= {_FIRST_B: index(LINES), _FIRST_B + 1: index(LINES)}
    # The instruction's format: the palette, then each register's bytes in a line from 16, and its lines from 48.
    fields = {0: index(1)} | {16 + 2 * number: index(CACHE_LINE) for number in lines}
    fields |= {48 + number: count for number, count in lines.items()}
    shapes = tirx.decl_buffer((64,), "uint8", "shapes", scope="local", layout=None)
    return tirx.SeqStmt(
        [
            tirx.AllocBuffer(shapes, {"disable_lower_builtin": tirx.const(1, "int32")}),
            tirx.BufferStore(shapes, tirx.Broadcast(tirx.const(0, "uint8"), 64), [tirx.Ramp(0, 1, 64)]),
            *(tirx.BufferStore(shapes, cast(value, "uint8"), [byte]) for byte, value in fields.items()),
            _issue("ldtilecfg", (), tirx.reinterpret("handle", shapes.data)),
        ]
    )


def with_height(func: PrimFunc, height: Expr) -> PrimFunc:
    """It goes by name, since `tensorize` copies an intrinsic's variables."""
    replacement = tirx.Var, lambda found: height if found.name == _HEIGHT.name else found
    return func.with_body(tvm_ffi.structural_map(func.body, replacement))


def release_registers() -> Stmt:
    """Otherwise every switch of threads would save them."""
    return _issue("tilerelease", ())


def multiply(dot: TileDot, sums: int, a: int, b: int) -> Stmt:
    return _issue(dot.instruction, (sums, _FIRST_A + a, _FIRST_B + b))


class Intrinsics:
    """Registers, and names, what is done to a register tile: zeroing it, one step along k, and storing it."""

    def __init__(self, dot: TileDot, rows: int, panels: int) -> None:
        self._dot, self._rows, self._panels = dot, rows, panels
        self._sums = partial(operand_buffer, shape=(rows, panels * PANEL), dtype=dot.arithmetic.accumulator, scope="local")

    def _register(self, name: str, *parts: Callable[..., object], reduced: tuple[int, ...] = ()) -> str:
        buffers, meaning, implementation = parts
        full_name, shape = f"fractalmm.{self._dot.name}.{name}.{self._rows}x{self._panels}", (self._rows, self._panels * PANEL)
        return register(full_name, buffers, shape, reduced, meaning, implementation, accumulates=bool(reduced))

    def _by_half(self, statements: Callable[[int], Iterator[Stmt]]) -> Stmt:
        """For the first 16 rows, and for the others if there are any."""
        second = [tirx.IfThenElse(_HEIGHT > LINES, tirx.stmt_seq(*statements(1)), None)] if self._rows > LINES else []
        return tirx.stmt_seq(*statements(0), *second)

    def _each(self, statement: Callable[[int, int, int], Stmt]) -> Stmt:
        """`statement` takes a register's number, and its first row and column."""
        panels = self._panels
        return self._by_half(lambda half: (statement(half * panels + p, half * LINES, p * PANEL) for p in range(panels)))

    def zero(self) -> str:
        return self._register(
            "zero",
            lambda: [self._sums("held")],
            lambda held, i, j: tirx.BufferStore(held, tirx.const(0, str(held.dtype)), [i, j]),
            lambda held: self._each(lambda number, *_: _issue("tilezero", (number,))),
        )

    def store(self) -> str:
        return self._register(
            "store",
            lambda: [self._sums("dot"), self._sums("held")],
            lambda dot, held, i, j: tirx.BufferStore(dot, held[i, j], [i, j]),
            lambda dot, held: self._each(lambda number, *corner: _move("tilestored64", number, dot, *corner)),
        )

    def step(self) -> str:
        arithmetic, panels = self._dot.arithmetic, self._panels
        depth, pieces = arithmetic.depth, arithmetic.pieces

        def buffers() -> list[Buffer]:
            a = operand_buffer("a", (self._rows, 1, pieces, arithmetic.reach), operand_storage(arithmetic.a))
            b = operand_buffer("b", (LINES, panels * PANEL * depth), operand_storage(arithmetic.b), "local")
            return [self._sums("held"), a, b]

        def meaning(held: Buffer, a: Buffer, b: Buffer, i: Expr, j: Expr, piece: Expr, q: Expr, e: Expr) -> Stmt:
            term = product(arithmetic, a[i, index(0), piece, q * depth + e], b[q, j * depth + e])
            return tirx.BufferStore(held, held[i, j] + term, [i, j])

        def implementation(held: Buffer, a: Buffer, b: Buffer) -> Stmt:
            # Where there are many rows they pass through the cache once, and should not push B out of it.
            load_a = "tileloaddt164" if self._rows > LINES else "tileloadd64"

            def products(half: int) -> Iterator[Stmt]:
                for first, piece in pairs(range(0, panels, 2), range(pieces)):
                    slot = half if self._rows > LINES else piece % 2
                    if first == 0 or pieces > 2:
                        yield _move(load_a, _FIRST_A + slot, a, half * LINES, 0, piece, 0)
                    for panel in range(first, min(first + 2, panels)):
                        if half == piece == 0:
                            yield _move("tileloadd64", _FIRST_B + panel % 2, b, 0, panel * PANEL * depth)
                        yield multiply(self._dot, half * panels + panel, slot, panel % 2)

            return self._by_half(products)

        return self._register("step", buffers, meaning, implementation, reduced=(pieces, LINES, depth))
