"""Intel's AMX: eight tile registers of up to 16 lines of 64 bytes. Four hold sums, two hold A, and two B."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from tvm import tirx

from ..formats.table import FP4, cdiv
from ..ir.decode import Expr, cast, size_of
from ..ir.layout import PANEL
from ..ir.matmul import Arithmetic, Matmul
from ..ir.tensors import index
from .declaration import Buffer, Stmt
from .matrix import MatrixDot, tile_size
from .x86 import AVX512_BF16, BF16_DOT

_LINES, _LINE_BYTES = 16, 64
_SUMS, _FIRST_A, _FIRST_B = 4, 4, 6
_PALETTE, _WIDTHS, _HEIGHTS = 0, 16, 48
"""Bytes of the configuration. A register's width takes two, and its height one."""


def _issue(instruction: str, registers: tuple[int, ...], *operands: Expr) -> Stmt:
    numbers = (tirx.const(number, "int8") for number in registers)
    return tirx.Evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{instruction}", *numbers, *operands))


def _move(instruction: str, register: int, buffer: Buffer, *corner: int) -> Stmt:
    address = tirx.reinterpret("handle", tirx.address_of(buffer[*map(index, corner)]))
    return _issue(instruction, (register,), address, buffer.strides[0] * size_of(str(buffer.dtype)))


def _by_half(held: Buffer, height: Expr, statements: Callable[[int], Iterator[Stmt]]) -> Stmt:
    """For the first 16 rows, and for the others if there are any."""
    halves = [tirx.stmt_seq(*statements(half)) for half in range(cdiv(tile_size(held)[0], _LINES))]
    return tirx.stmt_seq(halves[0], *(tirx.IfThenElse(height > _LINES, second, None) for second in halves[1:]))


def _for_each_sum(held: Buffer, height: Expr, statement: Callable[[int, int, int], Stmt]) -> Stmt:
    """`statement` takes a register's number, and its first row and column."""
    panels = tile_size(held)[1]
    return _by_half(held, height, lambda h: (statement(h * panels + p, h * _LINES, p * PANEL) for p in range(panels)))


class Amx(MatrixDot):
    shape, tile, in_vectors = (_LINES, PANEL), (2 * _LINES, 2), False

    def fitted(self, rows: int, panels: int) -> tuple[int, int]:
        return rows, min(panels, _SUMS // cdiv(rows, _LINES))

    def set_up(self, rows: int, panels: int, height: Expr) -> tuple[Stmt, Stmt]:
        """The registers get only the real rows, so no others are read. Once released, they need not be saved."""
        halves = tirx.min(height, index(_LINES)), tirx.max(height - _LINES, index(1))
        lines = self.arithmetic.reach // self.arithmetic.depth
        shapes = {
            h * panels + p: (halves[h], _LINE_BYTES) for h, p in product(range(cdiv(rows, _LINES)), range(panels))
        }
        shapes |= {_FIRST_A + own: (halves[own], 4 * lines) for own in (0, 1)}
        shapes |= {_FIRST_B + own: (index(lines), _LINE_BYTES) for own in (0, 1)}
        fields = {_PALETTE: index(1)}
        for register, (count, width) in shapes.items():
            fields |= {_HEIGHTS + register: count, _WIDTHS + 2 * register: index(width)}
        config = tirx.decl_buffer((64,), "uint8", "config", scope="local", layout=None)
        statements = [
            tirx.AllocBuffer(config, {"disable_lower_builtin": tirx.const(1, "int32")}),
            tirx.BufferStore(config, tirx.Broadcast(tirx.const(0, "uint8"), 64), [tirx.Ramp(0, 1, 64)]),
            *(tirx.BufferStore(config, cast(value, "uint8"), [byte]) for byte, value in fields.items()),
            _issue("ldtilecfg", (), tirx.reinterpret("handle", config.data)),
        ]
        return tirx.SeqStmt(statements), _issue("tilerelease", ())

    def zero(self, held: Buffer, height: Expr) -> Stmt:
        return _for_each_sum(held, height, lambda register, *_: _issue("tilezero", (register,)))

    def store(self, dot: Buffer, held: Buffer, height: Expr) -> Stmt:
        return _for_each_sum(held, height, lambda register, *corner: _move("tilestored64", register, dot, *corner))

    def step(self, held: Buffer, a: Buffer, b: Buffer, height: Expr) -> Stmt:
        panels, instruction = tile_size(held)[1], "tdpbssd" if self.arithmetic.a == "int8" else "tdpbf16ps"

        def products(half: int) -> Iterator[Stmt]:
            yield _move("tileloadd64", _FIRST_A + half, a, half * _LINES, 0)
            for panel in range(panels):
                if half == 0:  # with two halves there are at most two panels, which stay loaded
                    yield _move("tileloadd64", _FIRST_B + panel % 2, b, 0, panel * PANEL * self.arithmetic.depth)
                yield _issue(instruction, (half * panels + panel, _FIRST_A + half, _FIRST_B + panel % 2))

        return _by_half(held, height, products)


def _for_bytes(operand: str, rounds: bool) -> Iterator[Amx]:
    """A step is half as long where the blocks call for that."""
    for reach in (64, 32):
        arithmetic = Arithmetic("int8", operand, "int32", 4, longest=512, reach=reach)

        def suits(matmul: Matmul, arithmetic: Arithmetic = arithmetic) -> bool:
            # Rounded blocks are so short that scaling them takes longer than multiplying in bfloat16.
            return arithmetic.block(matmul) % arithmetic.reach == 0 and not (rounds and matmul.a.name == "bfloat16")

        takes = (lambda format: format.integer) if operand == "int8" else (lambda format: format.name == FP4)
        yield Amx(f"tdpbssd{reach}.{operand}", arithmetic, takes, suits)


AMX = replace(
    AVX512_BF16,
    name="x86-64-v4-amx",
    features=(*AVX512_BF16.features, "amx-tile", "amx-bf16", "amx-int8"),
    dots=(
        *_for_bytes("int8", rounds=False),
        Amx("tdpbf16ps", replace(BF16_DOT.arithmetic, longest=512, reach=32), BF16_DOT.exact_for),
    ),
    rounding_dots=(*_for_bytes("int8", rounds=True), *_for_bytes("fp4*2", rounds=True)),
    base=AVX512_BF16,
)
