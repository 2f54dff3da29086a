"""From the stored bytes of one part of one panel to vectors of operands, in registers."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import batched, product

from tvm import tirx

from ..formats.table import FORMATS, FP8
from ..ir import decode
from ..ir.decode import Expr
from ..ir.layout import PANEL, WeightLayout
from ..ir.matmul import Arithmetic
from .cpu import Cpu, Lookup
from .vectors import bind, concatenate, fenced, shuffle, vector, view

Load = Callable[[int, int, int], Expr]
"""From a line, a first unit and a count, to that many storage units."""
Store = Callable[[int, Expr], Expr]
"""From a vector's number and its operands, to the statement that keeps them."""


@dataclass
class _Window:
    """Up to one vector of stored bytes, which holds `depths` of all 16 columns."""

    data: Expr
    depths: range
    bit: Callable[[int, int], int]
    """From a depth within the window and a column, to the first bit of that element."""


@dataclass
class _Words:
    data: Expr
    names: list[tuple[int, int]]
    """The column of each lane, and which of that column's words it is."""


class Unpacker:
    """Builds the statements that decode a part. Lane `column * depth + e` of vector q is B[q * depth + e, column]."""

    def __init__(self, cpu: Cpu, layout: WeightLayout, arithmetic: Arithmetic, line_stride: int) -> None:
        self.cpu, self.layout, self.arithmetic, self.line_stride = cpu, layout, arithmetic, line_stride
        self.statements: list[Expr] = []
        self._from_top = decode.GAINS.get(arithmetic.b, 1) > 1
        self._by_bytes = self._from_top and not (layout.format.integer and layout.transposed)
        self._nibbles_to_bytes = layout.format.bits == 4 and arithmetic.depth == 4
        narrow = layout.format.bits == 8 and arithmetic.real == "float32"
        self._as_bfloat16 = cpu.lookups.get((layout.format.name, "bfloat16")) if narrow else None

    def run(self, load: Load, store: Store) -> list[Expr]:
        depth, layout = self.arithmetic.depth, self.layout
        if (layout.format.name, depth, layout.transposed, self.cpu.vector_bits) == ("int8", 2, False, 256):
            for first in range(0, layout.step, 2):
                self.statements.append(store(first // 2, self._pairs_widened(load, first)))
            return self.statements
        for window in self._windows(load):
            for index, operands in enumerate(self._operands(window)):
                self.statements.append(store(window.depths.start // depth + index, operands))
        return self.statements

    def bind(self, value: Expr) -> Expr:
        return bind(self.statements, value)

    def _windows(self, load: Load) -> Iterator[_Window]:
        format, together = self.layout.format, self.layout.side_by_side
        if self.layout.transposed and format.name in FP8 and self.cpu.vector_bits == 256:
            yield from self._in_half_words(load)
            return
        if self.layout.transposed:
            for line in range(self.layout.part // together):
                data = self.bind(view(load(line, 0, self.layout.panel_units), "uint8"))
                depths = range(line * together, (line + 1) * together)
                yield _Window(data, depths, lambda k, column: column * 32 + self.layout.depth_at(k) * format.bits)
            return
        # No shuffle crosses narrow vectors cheaply, but a load can repeat 16 bytes, or one word, for free.
        if self._by_bytes:
            for first in range(0, self.layout.step, 2):
                data = self._two_lines_twice(load, first)
                yield _Window(data, range(first, first + 2), lambda k, c: c % 8 // 4 * 128 + (k * PANEL + c) * 4)
            return
        if self._nibbles_to_bytes and self.cpu.vector_bits == 256:
            data = concatenate([self._two_lines_twice(load, first) for first in (0, 2)])
            yield _Window(data, range(4), lambda k, c: k // 2 * 256 + c % 8 // 4 * 128 + (k % 2 * PANEL + c) * 4)
            return
        if self.cpu.vector_bits == 128 and self.arithmetic.depth == 4:
            yield self._zipped(load)
            return
        if format.bits == 4 and self.arithmetic.depth == 1 and self.cpu.vector_bits < 512:
            for line in range(self.layout.step):
                words = [tirx.Broadcast(view(load(line, first, 4), "uint32"), 8) for first in (0, 4)]
                data = view(concatenate(words), "uint8")
                yield _Window(data, range(line, line + 1), lambda k, column: column * 32 + column % 8 * 4)
            return
        count = self.layout.step if format.bits == 4 or self._as_bfloat16 else self.arithmetic.depth
        for first in range(0, self.layout.step, count):
            data = self.bind(view(_lines(load, self.line_stride, first, count, PANEL // format.per_unit), "uint8"))
            yield _Window(data, range(first, first + count), lambda k, column: (k * PANEL + column) * format.bits)

    def _zipped(self, load: Load) -> _Window:
        """Four lines, byte by byte, in two rounds. As one shuffle, it would be a slow lookup in four registers."""
        bits, units = self.layout.format.bits, self.layout.panel_units

        def zipped(pair: list[Expr]) -> Expr:
            return self._fenced(shuffle(pair, (lane // 2 + lane % 2 * units for lane in range(2 * units))))

        pairs = (zipped([load(first + line, 0, units) for line in (0, 1)]) for first in (0, 2))
        data = zipped([view(pair, "uint16") for pair in pairs])
        return _Window(data, range(4), lambda k, column: (column * bits // 8 * 4 + k) * 8 + column * bits % 8)

    def _in_half_words(self, load: Load) -> Iterator[_Window]:
        """Two depths of transposed bytes in each 16 bits, where an 8-bit float becomes a float16 with no shuffle."""
        words = view(load(0, 0, self.layout.panel_units), "uint16")
        # As three shuffles, only the last crosses 128 bits. The first puts four columns' low halves before their high.
        split = self._fenced(shuffle([words], (lane // 8 * 8 + lane % 4 * 2 + lane % 8 // 4 for lane in range(32))))
        for half in (0, 1):
            fours = self._fenced(shuffle([view(split, "uint64")], (2 * four + half for four in (0, 2, 1, 3))))
            data = self._fenced(shuffle([view(fours, "uint64")], (0, 2, 1, 3)))
            yield _Window(data, range(2 * half, 2 * half + 2), lambda k, column: column * 16 + k * 8)

    def _pairs_widened(self, load: Load, first: int) -> Expr:
        """Two lines of bytes. Left to itself, LLVM would interleave them across the halves of a vector."""
        lines = [self.bind(load(first + e, 0, PANEL)) for e in (0, 1)]
        halves = (shuffle(lines, (e * PANEL + half + c for c in range(8) for e in (0, 1))) for half in (0, 8))
        return concatenate([decode.cast(view(self._fenced(half), "int8"), "int16") for half in halves])

    def _fenced(self, data: Expr) -> Expr:
        """The same bytes, which LLVM will not merge into the next shuffle."""
        return self.bind(fenced(data, "uint8"))

    def _two_lines_twice(self, load: Load, first: int) -> Expr:
        return self._fenced(concatenate([view(_lines(load, self.line_stride, first, 2, PANEL // 2), "float32")] * 2))

    def _operands(self, window: _Window) -> Iterator[Expr]:
        format, operand, depth = self.layout.format, self.arithmetic.b, self.arithmetic.depth
        if self._from_top:
            tops = self._bytes_on_top(window) if self._by_bytes else self._on_top(window)
            yield from (decode.cast(view(top, "int32"), "float32") for top in tops)
        elif self._nibbles_to_bytes:
            yield from self._as_bytes(window)
        elif self._as_bfloat16:
            yield from self._looked_up_in_pairs(window, self._as_bfloat16)
        elif lookup := self.cpu.lookups.get((format.name, operand)):
            table = FORMATS[operand].encode(format.values)
            for word, shifts in self._fields(window, depth):
                yield view(lookup(self.bind(_lowered(word, shifts)), table), decode.operand_storage(operand))
        elif operand == "bfloat16" and format.name != operand:
            # Widening within 32-bit lanes and merging two vectors costs less than narrowing across lanes.
            values = [view(decode.cast(value, "float32"), "uint32") for value in self._values(window, 1)]
            for even, odd in zip(values[::2], values[1::2], strict=True):
                halves = [view(even, "uint16"), view(odd, "uint16")]
                yield shuffle(halves, (lane | 1 | lane % 2 * 2 * PANEL for lane in range(2 * PANEL)))
        else:
            yield from (decode.to_operand(value, operand) for value in self._values(window, depth))

    def _as_bytes(self, window: _Window) -> Iterator[Expr]:
        if self.layout.transposed:
            for word, shifts in self._fields(replace(window, data=self._biased(window.data)), 4):
                yield self._byte_operands(_lowered(word, shifts), biased=True)
        elif self.cpu.vector_bits == 512:
            word = shuffle([window.data], (window.bit(k, column) // 8 for column in range(PANEL) for k in range(4)))
            lowered = _lowered(view(word, "uint32"), [column % 2 * 4 for column in range(PANEL)])
            yield self._byte_operands(view(lowered, "uint8"))
        else:
            # Each word has two columns. They are so ordered that interleaving the words needs no move across 128 bits.
            evens = sorted(range(0, PANEL, 2), key=lambda column: column % 8 // 4 * (self.cpu.vector_bits == 256))
            places = (window.bit(k, column) // 8 for column in evens for k in range(4))
            both = self._biased(self.bind(shuffle([window.data], places)))
            halves = both, view(_lowered(view(both, "uint16"), [4] * PANEL), "uint8")
            operands = [self._byte_operands(half, biased=True) for half in halves]
            if self.arithmetic.b == "int4*16":  # the odd columns are in place already
                operands = [both << decode.constant(4, both), both & decode.constant(0xF0, both)]
            words = [view(self.bind(each), "uint32") for each in operands]
            places = (evens.index(column // 2 * 2) + column % 2 * len(evens) for column in range(PANEL))
            yield view(shuffle(words, places), decode.operand_storage(self.arithmetic.b))

    def _biased(self, data: Expr) -> Expr:
        """One instruction adds an integer's bias to both nibbles of each byte."""
        return self._fenced(data ^ decode.constant(0x88, data)) if self.arithmetic.b == "int4+8" else data

    def _byte_operands(self, codes: Expr, biased: bool = False) -> Expr:
        """From bytes with a code in their low bits. An integer's may be `biased` already."""
        format, operand = self.layout.format, self.arithmetic.b
        if operand == "int4+8":
            return codes & decode.constant(15, codes) ^ decode.constant(0 if biased else 8, codes)
        if format.integer:
            return decode.to_operand(decode.RULES[format.name](codes), operand)
        gain, bias = decode.BYTES[operand]
        table = (format.values * gain + bias).astype("int8").view("uint8")
        return view(self.cpu.lookups[format.name, "int8"](codes, table), decode.operand_storage(operand))

    def _looked_up_in_pairs(self, window: _Window, lookup: Lookup) -> Iterator[Expr]:
        """Four depths of an 8-bit float in one lookup. A float32 is the top half of a word, so it needs no other."""
        table = FORMATS["bfloat16"].encode(self.layout.format.values * decode.GAINS.get(self.arithmetic.b, 1))
        # Bytes are cheapest to widen within 128 bits, so each 16 codes are four columns, in two pairs of depths.
        places = [
            (2 * pair + e, first + c) for first, pair, c, e in product(range(0, PANEL, 4), (0, 1), range(4), (0, 1))
        ]
        found = self.bind(lookup(self.bind(shuffle([window.data], (window.bit(*at) // 8 for at in places))), table))
        for pair in (0, 1):
            both = shuffle([found], (lane for lane, (k, _) in enumerate(places) if k // 2 == pair))
            if self.arithmetic.depth == 2:
                yield both
            else:
                words = self.bind(view(both, "int32"))
                yield view(words << decode.constant(16, words), "float32")
                yield view(words & decode.constant(-1 << 16, words), "float32")

    def _on_top(self, window: _Window) -> Iterator[Expr]:
        """Words with an integer code in their top bits, and zeros below."""
        below = 32 - self.layout.format.bits
        for word, shifts in self._fields(window, 1):
            top = view(word, "int32") << vector([below - shift for shift in shifts], "int32")
            yield top & decode.constant(-1 << below, top)

    def _bytes_on_top(self, window: _Window) -> Iterator[Expr]:
        """The same for nibbles, in fewer instructions: four half panels with the same shifts become bytes at once."""
        halves = [
            tuple(window.bit(k, first + column) for column in range(8))
            for k, first in product(range(len(window.depths)), (0, 8))
        ]
        fours, tops = defaultdict(list), {}
        for bits in halves:
            fours[bits[0] // 256, tuple(bit % 8 for bit in bits)].append(bits)
        for (_, shifts), four in fours.items():
            words = shuffle([window.data], (bit // 8 for lane in zip(*four, strict=True) for bit in lane))
            found = self._top_bytes(view(words, "uint32"), shifts)
            for byte, bits in enumerate(four):
                places = (place for lane in range(8) for place in (32, 32, 32, 4 * lane + byte))
                tops[bits] = shuffle([found, decode.constant(0, found)], places)
        for left, right in zip(halves[::2], halves[1::2], strict=True):
            yield concatenate([tops[left], tops[right]])

    def _top_bytes(self, words: Expr, shifts: tuple[int, ...]) -> Expr:
        """The top byte of each operand's integer, from the nibble that starts at its word's shift."""
        format = self.layout.format
        if format.integer:
            codes = view(words << vector([4 - shift for shift in shifts], "uint32"), "uint8")
            return self._fenced(codes & decode.constant(0xF0, codes))
        table = (format.values * decode.GAINS[self.arithmetic.b] / 2**24).astype("int8").view("uint8")
        return self.bind(self.cpu.lookups[format.name, "int8"](view(_lowered(words, list(shifts)), "uint8"), table))

    def _values(self, window: _Window, depth: int) -> Iterator[Expr]:
        format = self.layout.format
        for word, shifts in self._fields(window, depth):
            width = decode.lane_bits(word)
            if format.integer and width == 32 and self.layout.transposed and self.cpu.vector_bits == 512:
                yield _by_mantissa(word, format.bits, shifts[0])
            elif format.integer and width > 8:
                # The decode rule, with its shift to the top merged into ours.
                top = view(word, f"int{width}") << vector([width - format.bits - s for s in shifts], f"int{width}")
                yield top >> decode.constant(width - format.bits, top)
            else:
                yield decode.value_of(self.bind(_lowered(word, shifts)), format.name, self.bind)

    def _fields(self, window: _Window, depth: int) -> Iterator[tuple[Expr, list[int]]]:
        """Vectors of `16 * depth` lanes that each hold a code, with the bit at which it starts in each lane."""
        bits, width = self.layout.format.bits, 32 // depth
        lanes = list(product(range(PANEL), range(depth)))
        starts = [[window.bit(q + e, column) for column, e in lanes] for q in range(0, len(window.depths), depth)]
        if bits == width or (bits >= 8 and not self.layout.transposed):
            width = bits
        elif bits == 8:  # the window has them in words, or in half words
            width = min(width, bits * len(window.depths))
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


def unpack(
    cpu: Cpu, layout: WeightLayout, arithmetic: Arithmetic, line_stride: int, load: Load, store: Store
) -> list[Expr]:
    """The statements that decode a part. Where a column's operands take two words, it joins two of half the depth."""
    if decode.size_of(decode.operand_storage(arithmetic.b)) * arithmetic.depth <= 4 or arithmetic.depth == 1:
        return Unpacker(cpu, layout, arithmetic, line_stride).run(load, store)
    inner, halves = replace(layout, depth=1), list[Expr]()
    unpacker = Unpacker(cpu, inner, replace(arithmetic, depth=arithmetic.depth // 2), line_stride)

    def keep(q: int, operands: Expr) -> Expr:
        halves.append(unpacker.bind(view(operands, "uint32")))
        return tirx.Evaluate(0)

    for first in range(0, layout.part // layout.side_by_side, inner.part // layout.side_by_side):
        unpacker.run(lambda line, *units: load(first + line, *units), keep)  # noqa: B023
    joined = (
        shuffle(pair, (lane // 2 + lane % 2 * PANEL for lane in range(2 * PANEL)))
        for pair in batched(halves, 2, strict=True)
    )
    stores = (store(q, view(words, decode.operand_storage(arithmetic.b))) for q, words in enumerate(joined))
    return [*unpacker.statements, *stores]


def _lines(load: Load, line_stride: int, first: int, count: int, units: int, start: int = 0) -> Expr:
    if units == line_stride:
        return load(first, 0, count * units)
    return concatenate([load(first + line, start, units) for line in range(count)])


def transpose(cpu: Cpu, layout: WeightLayout, line_stride: int, load: Load) -> tuple[list[Expr], list[Expr]]:
    """Transposes a step's 32-bit words. It gives some statements, and then vectors of one word of every column."""
    statements: list[Expr] = []
    words, per_word = layout.step // layout.side_by_side, layout.panel_units // PANEL

    def loaded(runs: list[tuple[range, range]]) -> _Words:
        """Each run is some words of some columns."""
        pieces = [_lines(load, line_stride, c[0], len(c), len(w) * per_word, w[0] * per_word) for c, w in runs]
        names = [name for run in runs for name in product(*run)]
        return _Words(bind(statements, view(concatenate(pieces), "uint32")), names)

    def picked(pair: tuple[_Words, ...], lanes: list[int]) -> _Words:
        names = [name for part in pair for name in part.names]
        return _Words(bind(statements, shuffle([part.data for part in pair], lanes)), [names[lane] for lane in lanes])

    # Shuffles within 128 bits are the cheapest. Narrow vectors need no others, as loads put each 128 in its place.
    if cpu.vector_bits == 512:
        height = PANEL // words
        parts = [loaded([(range(first, first + height), range(words))]) for first in range(0, PANEL, height)]
        rounds = words.bit_length() - 2
    else:
        width = min(words, 4)
        height, rounds = 4 // width, width.bit_length() - 1
        parts = [
            loaded([(range(column, column + height), range(word, word + width)) for column in range(first, PANEL, 4)])
            for word in range(0, words, width)
            for first in range(0, 4, height)
        ]
    evens = [group + side + lane for group in range(0, PANEL, 4) for side in (0, PANEL) for lane in (0, 2)]
    for _ in range(rounds):
        pairs = list(zip(parts[::2], parts[1::2], strict=True))
        parts = [picked(pair, [lane + odd for lane in evens]) for odd in (0, 1) for pair in pairs]
    transposed = []
    for word in range(words):
        holders = tuple(part for part in parts if word in (name[1] for name in part.names))
        names = [name for part in holders for name in part.names]
        transposed.append(picked(holders, [names.index((column, word)) for column in range(PANEL)]).data)
    return statements, [view(line, layout.format.storage) for line in transposed]


def _by_mantissa(word: Expr, bits: int, shift: int) -> Expr:
    """The integer at bit `shift` as a float32: it becomes the mantissa's units, and their base is taken off.

    Shifts and conversions would all queue for the same two ports. It takes registers for its constants.
    """
    word, shift = (word >> decode.constant(16, word), shift - 16) if shift >= 16 else (word, shift)
    base = (127 + 23 - shift) << 23 | 1 << shift + bits - 1
    biased = view(word & decode.constant((1 << bits) - 1 << shift, word) ^ decode.constant(base, word), "float32")
    return biased - decode.constant(2.0 ** (23 - shift) + 2 ** (bits - 1), biased)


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
