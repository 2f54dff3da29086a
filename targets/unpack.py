"""From the stored bytes of one step of one panel to vectors of operands, in registers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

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
        if format.bits == 4 and self.arithmetic.depth == 1 and self.cpu.vector_bits < 512:
            # No shuffle crosses these vectors cheaply, but a load can repeat one word's eight nibbles for free.
            for line in range(self.layout.step):
                words = [tirx.Broadcast(view(load(line, first, 4), "uint32"), 8) for first in (0, 4)]
                data = view(concatenate(words), "uint8")
                yield _Window(data, range(line, line + 1), lambda k, column: column * 32 + column % 8 * 4)
            return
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
            table = FORMATS[operand].encode(format.values)
            for word, shifts in self._fields(window, depth, bare=format.bits == 8):
                yield view(lookup(self.bind(_lowered(word, shifts)), table), decode.operand_storage(operand))
        elif operand == "bfloat16" and format.name != operand:
            # Widening within 32-bit lanes and merging two vectors costs less than narrowing across lanes.
            values = [view(decode.cast(value, "float32"), "uint32") for value in self._values(window, 1)]
            for even, odd in zip(values[::2], values[1::2], strict=True):
                yield view(even >> decode.constant(16, even) | odd, "uint16")
        else:
            yield from (decode.to_operand(value, operand) for value in self._values(window, depth))

    def _values(self, window: _Window, depth: int) -> Iterator[Expr]:
        format = self.layout.format
        for word, shifts in self._fields(window, depth):
            width = decode.lane_bits(word)
            if format.integer and width > 8:
                # The decode rule, with its shift to the top merged into ours.
                top = view(word, f"int{width}") << vector([width - format.bits - s for s in shifts], f"int{width}")
                yield top >> decode.constant(width - format.bits, top)
            else:
                yield decode.value_of(self.bind(_lowered(word, shifts)), format.name, self.bind)

    def _fields(self, window: _Window, depth: int, bare: bool = False) -> Iterator[tuple[Expr, list[int]]]:
        """Vectors of `16 * depth` lanes that each hold a code, with the bit at which it starts in each lane.

        `bare` lanes are as wide as the code.
        """
        bits, width = self.layout.format.bits, 32 // depth
        lanes = list(product(range(PANEL), range(depth)))
        starts = [[window.bit(q + e, column) for column, e in lanes] for q in range(0, len(window.depths), depth)]
        if bare or bits == width or (bits >= 8 and not self.layout.transposed):
            width = bits
        # One shuffle gives each lane the codes of as many vectors as it has room for.
        while starts:
            count = len(starts)
            while any(len(_bytes_of(lane, bits)) > width // 8 for lane in zip(*starts[:count], strict=True)):
                count //= 2
            served, starts = starts[:count], starts[count:]
            held = [_filled(_bytes_of(lane, bits), width // 8) for lane in zip(*served, strict=True)]
            word = self.bind(view(shuffle([window.data], [byte for lane in held for byte in lane]), f"uint{width}"))
            for start in served:
                yield word, [lane.index(bit // 8) * 8 + bit % 8 for lane, bit in zip(held, start, strict=True)]


def _lowered(word: Expr, shifts: list[int]) -> Expr:
    """Each lane shifted down by its own amount, with anything in the bits above the code."""
    if not any(shifts):
        return word
    if decode.lane_bits(word) > 8:
        return word >> vector(shifts, f"uint{decode.lane_bits(word)}")
    # x86 shifts no bytes, and here a shift is 0 or 4: shift wider lanes, and blend.
    pairs = view(word, "uint16")
    high = view(pairs >> decode.constant(4, pairs), "uint8")
    return shuffle([word, high], (lane + len(shifts) * (shift > 0) for lane, shift in enumerate(shifts)))


def _bytes_of(starts: tuple[int, ...], bits: int) -> list[int]:
    return sorted({bit // 8 for start in starts for bit in range(start, start + bits, 4)})


def _filled(needed: list[int], size: int) -> list[int]:
    """`size` bytes that include those needed: an aligned word where one does, which is cheaper to move."""
    first = needed[0] // size * size
    return list(range(first, first + size)) if needed[-1] < first + size else (needed * size)[:size]
