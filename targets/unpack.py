"""From the stored bytes of one step of one panel to vectors of operands, in registers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from tvm import tirx

from ..formats.table import FORMATS
from ..ir import decode
from ..ir.decode import Expr
from ..ir.layout import PANEL, WeightLayout
from ..ir.matmul import Arithmetic
from .cpu import Cpu
from .vectors import concatenate, shuffle, vector, view

Load = Callable[[int, int, int], Expr]
"""From a line, a first unit and a count, to that many storage units."""


@dataclass
class _Window:
    """Up to one vector of stored bytes, which holds `depths` of all 16 columns."""

    data: Expr
    depths: range
    bit: Callable[[int, int], int]
    """From a depth within the window and a column, to the first bit of that element."""


class Unpacker:
    """Builds the statements that decode a step. Lane `column * depth + e` of vector q is B[q * depth + e, column]."""

    def __init__(self, cpu: Cpu, layout: WeightLayout, arithmetic: Arithmetic, line_stride: int) -> None:
        self.cpu, self.layout, self.arithmetic, self.line_stride = cpu, layout, arithmetic, line_stride
        self.statements: list[Expr] = []

    def run(self, load: Load, store: Callable[[int, Expr], Expr]) -> list[Expr]:
        depth = self.arithmetic.depth
        for window in self._transposed_windows(load) if self.layout.transposed else self._windows(load):
            for index, operands in enumerate(self._operands(window)):
                self.statements.append(store(window.depths.start // depth + index, operands))
        return self.statements

    def bind(self, value: Expr) -> Expr:
        """A name for `value`, since TVM would otherwise emit it again at each use."""
        name = tirx.Var("lanes", value.ty)
        self.statements.append(tirx.Bind(name, value))
        return name

    def _lines(self, load: Load, first: int, count: int, units: int) -> Expr:
        if units == self.line_stride:
            return load(first, 0, count * units)
        return concatenate([load(first + line, 0, units) for line in range(count)])

    def _windows(self, load: Load) -> Iterator[_Window]:
        format = self.layout.format
        count = self.layout.step if format.bits == 4 else self.arithmetic.depth
        for first in range(0, self.layout.step, count):
            data = self.bind(view(self._lines(load, first, count, PANEL // format.per_unit), "uint8"))
            yield _Window(data, range(first, first + count), lambda k, column: (k * PANEL + column) * format.bits)

    def _transposed_windows(self, load: Load) -> Iterator[_Window]:
        """Transposes 32-bit words, so that each window has one word of every column."""
        format = self.layout.format
        per_word = 32 // format.bits
        words = self.layout.step // per_word
        lines, units = PANEL // words, self.layout.step // format.per_unit
        parts = [self.bind(view(self._lines(load, i * lines, lines, units), "uint32")) for i in range(words)]
        for _ in range(words.bit_length() - 1):
            pairs = list(zip(parts[::2], parts[1::2], strict=True))
            parts = [self.bind(shuffle(pair, range(odd, 2 * PANEL, 2))) for odd in (0, 1) for pair in pairs]
        for word, part in enumerate(parts):
            depths = range(word * per_word, (word + 1) * per_word)
            yield _Window(view(part, "uint8"), depths, lambda k, column: column * 32 + k * format.bits)

    def _operands(self, window: _Window) -> Iterator[Expr]:
        format, operand, depth = self.layout.format, self.arithmetic.b, self.arithmetic.depth
        if lookup := self.cpu.lookups.get((format.name, operand)):
            table = FORMATS[operand].encode(format.values) if operand in FORMATS else np.empty(0)
            for codes in self._codes(window, depth, 32 // depth):
                yield view(lookup(codes, table), decode.operand_storage(operand))
        elif operand == "bfloat16" and format.name != operand:
            # Widening within 32-bit lanes and merging two vectors costs less than narrowing across lanes.
            values = [decode.cast(decode.RULES[format.name](codes), "float32") for codes in self._codes(window, 1, 32)]
            for even, odd in zip(values[::2], values[1::2], strict=True):
                low = view(even, "uint32") >> decode.constant(16, view(even, "uint32"))
                yield view(low | view(odd, "uint32"), "uint16")
        else:
            for codes in self._codes(window, depth, 32 // depth):
                yield decode.to_operand(decode.RULES[format.name](codes), operand)

    def _codes(self, window: _Window, depth: int, width: int) -> Iterator[Expr]:
        """Vectors of `16 * depth` lanes with a code in the low bits of each, and anything above it."""
        bits = self.layout.format.bits
        lanes = list(product(range(PANEL), range(depth)))
        starts = [[window.bit(q + e, column) for column, e in lanes] for q in range(0, len(window.depths), depth)]
        if bits >= 8 and (bits == width or not self.layout.transposed):
            units = view(window.data, f"uint{bits}")
            yield from (self.bind(shuffle([units], [bit // bits for bit in start])) for start in starts)
            return
        # One byte shuffle gives each lane the codes of several vectors; a shift then picks each.
        while starts:
            count = len(starts)
            while any(len(_bytes_of(lane, bits)) > width // 8 for lane in zip(*starts[:count], strict=True)):
                count //= 2
            served, starts = starts[:count], starts[count:]
            held = [(_bytes_of(lane, bits) * 4)[: width // 8] for lane in zip(*served, strict=True)]
            gathered = self.bind(view(shuffle([window.data], [byte for lane in held for byte in lane]), f"uint{width}"))
            for start in served:
                shifts = [lane.index(bit // 8) * 8 + bit % 8 for lane, bit in zip(held, start, strict=True)]
                yield self.bind(gathered >> vector(shifts, f"uint{width}"))


def _bytes_of(starts: tuple[int, ...], bits: int) -> list[int]:
    return sorted({bit // 8 for start in starts for bit in range(start, start + bits, 4)})
