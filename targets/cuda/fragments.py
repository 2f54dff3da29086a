"""Which lane holds which element of a warp's tile, and how the lanes gather their weights from shared memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import batched, islice
from math import gcd
from typing import NamedTuple

from tvm import tirx

from ...formats.table import cdiv
from ...ir.decode import Expr
from ...ir.layout import PANEL, WeightLayout
from ..declaration import Buffer, Stmt
from .instructions import C_TYPES, WARP, Multiply, address, do, unsigned, word
from .words import CONVERTING_RULES, RULES

_BANKS = 32
Fields = tuple[Expr, int]
"""A word, and the bit at which an operand's element starts in each of its fields."""
Adjustment = Callable[[Expr, int], Expr]
"""From a word of decoded weights, and which of the lane's columns they are in, to what is multiplied."""


@dataclass(frozen=True)
class WarpTile:
    """`rows` by `panels`. An instruction's columns may be any, so a lane's are those that one load brings."""

    layout: WeightLayout
    multiply: Multiply
    rows: int
    panels: int

    @property
    def columns(self) -> int:
        return self.panels * PANEL

    @property
    def span(self) -> int:
        """How many of a lane's columns lie side by side."""
        return 1 if self.layout.transposed else 2 if self.loads_matrices else 2 * self.panels

    @property
    def per_word(self) -> int:
        """Operands in a register."""
        return 4 // self.multiply.operand_bytes

    @property
    def loads_matrices(self) -> bool:
        """Whether lanes get their weights from ldmatrix alone, which takes two columns' bytes for one element."""
        return not self.layout.transposed and self.layout.format.bits == 8

    def matrix_depth(self, line: Expr) -> Expr:
        """The k, within a step, of one of the lines of a panel's matrices. A lane gets two lines of each matrix."""
        if self.per_word == 2:
            return line
        # Two matrices fill a register. Half of the lanes take them in the other order, which halves bank conflicts.
        return line // 16 * 16 + line % 8 // 2 * 4 + (line // 8 + line // 4) % 2 * 2 + line % 2

    @property
    def swaps_lines(self) -> bool:
        """Whether lanes get their weights from ldmatrix and one shuffle, where they would load a byte at a time."""
        layout = self.layout
        return layout.nz and not layout.transposed and (layout.format.bits, self.panels, self.per_word) == (4, 1, 2)

    def group(self, lane: Expr) -> Expr:
        """Which of the eight groups of columns a lane has."""
        return lane // 4 % 4 * 2 + lane // 16 if self.swaps_lines else lane // 4

    def column(self, group: Expr, own: int) -> Expr:
        """The column that is number `own` for the lanes of `group`."""
        return (own // self.span * 8 + group) * self.span + own % self.span

    def own_column(self, j: Expr) -> Expr:
        return j % self.columns // (8 * self.span) * self.span + j % self.span

    def register(self, i: Expr, j: Expr) -> Expr:
        """Where the lane that holds the sum at (i, j) keeps it."""
        own = self.own_column(j)
        return (own // 2 * (self.rows // 8) + i % self.rows // 8) * 4 + own % 2 * 2 + i % 2


@dataclass(frozen=True)
class SharedWeights:
    """`depth` by `columns` of stored weights in shared memory, as the runs of bytes that are contiguous in storage."""

    tile: WarpTile
    depth: int
    columns: int
    padding: int = 0
    """Bytes between runs."""
    rotation: int = 0
    """Lanes take their lines in an order that differs with this many of the top bits of lane % 4."""

    @property
    def runs(self) -> int:
        layout = self.tile.layout
        lines, length = layout.orient(self.depth, self.columns)
        return length // layout.format.tile_width if layout.nz else lines

    @property
    def run_bytes(self) -> int:
        return self.depth * self.columns * self.tile.layout.format.bits // 8 // self.runs

    @property
    def pitch(self) -> int:
        return self.run_bytes + self.padding

    def locate(self, line: Expr, position: Expr) -> tuple[Expr, Expr]:
        """The run that holds an element, and its byte within that run."""
        format = self.tile.layout.format
        if not self.tile.layout.nz:
            return line, position * format.bits // 8
        return position // format.tile_width, (
            line * format.tile_width + position % format.tile_width
        ) * format.bits // 8

    def offset(self, depth: Expr, column: Expr) -> Expr:
        run, byte = self.locate(*self.tile.layout.orient(depth, column))
        return run * self.pitch + byte

    def swizzle(self, lane: Expr) -> Expr:
        return lane % 4 // (4 >> self.rotation)

    @property
    def load_bytes(self) -> int:
        tile = self.tile
        return (tile.per_word if tile.layout.transposed else tile.span) * tile.layout.format.bits // 8

    @property
    def words(self) -> int:
        """That a lane fetches for each step."""
        tile = self.tile
        if tile.loads_matrices:
            return tile.panels * tile.per_word
        if tile.swaps_lines:
            return 1
        return 4 * tile.panels if tile.layout.transposed else 2 * tile.per_word * cdiv(self.load_bytes, 4)

    def _conflicts(self) -> int:
        """The cycles that one load by a warp takes. Lanes are served 128 bytes at a time."""
        tile, words = self.tile, cdiv(self.load_bytes, 4)
        if tile.loads_matrices:
            return max(Counter(self.offset(tile.matrix_depth(line), 0) // 16 % 8 for line in range(8)).values())
        starts = [
            self.offset(lane % 4 * tile.per_word + self.swizzle(lane), tile.column(lane // 4, 0)) // 4
            for lane in range(WARP)
        ]
        groups = (starts[first : first + WARP // words] for first in range(0, WARP, WARP // words))
        banks = (
            Counter(at % _BANKS for at in {start + w for start in group for w in range(words)}) for group in groups
        )
        return sum(max(bank.values()) for bank in banks)


@cache
def shared_weights(tile: WarpTile, depth: int, columns: int) -> SharedWeights:
    """The arrangement with the fewest bank conflicts, and of those the simplest."""
    rotations = range(1 if tile.layout.transposed else tile.per_word.bit_length())
    plain = SharedWeights(tile, depth, columns)
    paddings = [padding for padding in range(0, 128, 16) if padding <= max(plain.run_bytes // 4, 16)]
    options = (replace(plain, padding=padding, rotation=rotation) for rotation in rotations for padding in paddings)
    return min(options, key=SharedWeights._conflicts)


class Decoding(NamedTuple):
    """Shared memory is slow to answer while the tensor cores read it, so other work may go between the two."""

    fetch: list[Stmt]
    convert: list[Stmt]


class Gather:
    """Decodes one instruction's worth of weights for each panel of a warp's tile, into the instructions' registers."""

    def __init__(
        self, shared: SharedWeights, lane: Expr, base: Expr, table: Expr, adjust: Adjustment, fetched: Buffer
    ) -> None:
        """`base` is where the weights lie in shared memory, and `table` the values of a format without a rule.

        `fetched` holds the words of a batch of steps.
        """
        self._adjust, self._fetched, self._steps = adjust, fetched, int(fetched.shape[0]) // shared.words
        self._shared, self._tile, self._lane, self._base, self._table = shared, shared.tile, lane, base, table
        self._format, self._fetches, self._statements = shared.tile.layout.format, list[Stmt](), list[Stmt]()

    def _name(self, value: Expr) -> Expr:
        variable = tirx.Var("bits", "uint32")
        self._statements.append(tirx.Bind(variable, value))
        return variable

    def run(self, depth: Expr, column: Expr, depth_left: Expr | None, into: Buffer, first: Expr) -> Decoding:
        """From (depth, column) within the shared weights. Past `depth_left`, the operands are zeros."""
        tile, shared = self._tile, self._shared
        rules = CONVERTING_RULES if tile.multiply.converts_fp8 else RULES
        rule = rules.get((self._format.name, tile.multiply.arithmetic.b), self._look_up)
        halves, step = (0, tile.multiply.step // 2), depth // tile.multiply.step % self._steps
        self._places = (step * shared.words + number for number in range(shared.words))
        starts = [self._base + shared.offset(depth + along, 0) + shared.offset(0, column) for along in halves]
        if tile.loads_matrices:
            gathered = self._by_matrices(starts[0])
        elif tile.swaps_lines:
            gathered = self._by_swapping(starts[0], step)
        else:
            gathered = list(map(self._along_lines if tile.layout.transposed else self._across_lines, starts))
        for half, elements in enumerate(gathered):
            own_depth = halves[half] + self._lane % 4 * tile.per_word
            keep = None if depth_left is None else self._name(self._first_fields(depth_left - own_depth))
            for own, (fields, shift) in enumerate(elements):
                operands = self._adjust(rule(fields, shift), own)
                register = first + own // 2 * 4 + half * 2 + own % 2
                self._statements.append(
                    tirx.BufferStore(into, operands if keep is None else operands & keep, [register])
                )
        return Decoding(self._fetches, self._statements)

    def _by_matrices(self, start: Expr) -> list[list[Fields]]:
        """Both halves of a step. Each matrix gives a lane two lines of its two columns of a panel."""
        tile, shared, lane = self._tile, self._shared, self._lane
        per_panel, words = tile.per_word, list[Expr]()
        count = min(tile.panels * per_panel, 4)
        line = shared.offset(
            tile.matrix_depth(lane % (8 * per_panel)), lane // (8 * per_panel) % (count // per_panel) * PANEL
        )
        for panel in range(0, tile.panels, count // per_panel):
            at = start + line + shared.offset(0, panel * PANEL)
            places = list(islice(self._places, count))
            self._fetches.append(do(f"fmm_ldmatrix_transposed_{count}", address(self._fetched, places[0]), at))
            words += [self._fetched[place] for place in places]
        if per_panel == 2:
            return [[(both, shift) for both in words[half::2] for shift in (0, 8)] for half in (0, 1)]
        selectors = [tirx.Select(lane % 4 < 2, unsigned(each), unsigned(each ^ 0x4444)) for each in (0x6420, 0x7531)]
        pairs = list(batched(words, 2, strict=True))
        return [
            [(self._name(word("fmm_permute", *pair, each)), 0) for pair in pairs[half::2] for each in selectors]
            for half in (0, 1)
        ]

    def _by_swapping(self, start: Expr, step: Expr) -> list[list[Fields]]:
        """Both halves of a step. Each 16 bytes hold two lines, so ldmatrix gives the first 16 lanes four columns of
        the even lines, and the others the same columns of the odd ones. Each keeps two columns, of both.
        """
        lane, own, together = self._lane, self._fetched[step], gcd(self._steps, 4)
        line = lane // 8 % together * 16 + (lane % 8 // 2 + lane % 2 * 4) * 2
        fetch = do(
            f"fmm_ldmatrix_transposed_{together}", address(self._fetched, step), start + self._shared.offset(line, 0)
        )
        self._fetches.append(tirx.IfThenElse(step % together == 0, fetch, None))
        selector = tirx.Select(lane < 16, unsigned(0x6420), unsigned(0x3175))
        both = self._name(word("fmm_permute", own, word("fmm_swap_halves", own), selector))
        return [[(both, half + column) for column in (0, 4)] for half in (0, 8)]

    def _load(self, start: Expr, line: Expr, own: int) -> Expr:
        """Offsets within a step add up. Kept apart, all but the lane's fold into the instruction."""
        tile, shared = self._tile, self._shared
        lanes = shared.offset(self._lane % 4 * tile.per_word + line, tile.column(self._lane // 4, 0))
        at, place = start + lanes + shared.offset(0, tile.column(0, own)), next(self._places)
        loaded = word(f"fmm_load<{C_TYPES[min(shared.load_bytes, 4)]}>", at)
        self._fetches.append(tirx.BufferStore(self._fetched, loaded, [place]))
        return self._fetched[place]

    def _along_lines(self, start: Expr) -> list[Fields]:
        """A register's elements are adjacent, and need only be spread over its fields."""

        def spread(bits: Expr) -> Expr:
            if self._format.bits * self._tile.per_word == 32:
                return bits
            if self._format.bits == 8:
                return word("fmm_permute", bits, 0, 0x4140)
            return word("fmm_permute", bits, bits >> unsigned(4), 0x5140 if self._tile.per_word == 4 else 0x2420)

        return [(self._name(spread(self._load(start, 0, own))), 0) for own in range(2 * self._tile.panels)]

    def _across_lines(self, start: Expr) -> list[Fields]:
        """Each load brings one k of all the lane's columns, and byte permutations transpose them."""
        per_word, swizzle = self._tile.per_word, self._shared.swizzle(self._lane)

        @cache
        def loaded(line: int, byte: int) -> Expr:
            return self._load(start + byte, swizzle ^ line if self._shared.rotation else line, 0)

        def merged(a: Expr, b: Expr, selector: int, level: int) -> Expr:
            swapped = (
                (swizzle // 2**level % 2).astype("uint32") * unsigned(0x4444) if self._shared.rotation else unsigned(0)
            )
            return self._name(word("fmm_permute", a, b, unsigned(selector) ^ swapped))

        @cache
        def pair(line: int, half: int) -> Expr:
            """Two lines' halves of a word: one after the other, or byte by byte if there are two more to come."""
            selector = (0x5410 if per_word == 2 else 0x5140) + half % 2 * 0x2222
            return merged(loaded(line, half // 2 * 4), loaded(line + 1, half // 2 * 4), selector, 0)

        @cache
        def fields(number: int) -> Expr:
            if per_word == 2:
                return pair(0, number)
            return merged(pair(0, number // 2), pair(2, number // 2), 0x5410 + number % 2 * 0x2222, 1)

        places = (divmod(own * self._format.bits, 32 // per_word) for own in range(self._tile.span))
        return [(fields(number), shift) for number, shift in places]

    def _look_up(self, fields: Expr, shift: int) -> Expr:
        codes = ((fields >> unsigned(shift + field)) & unsigned((1 << self._format.bits) - 1) for field in (0, 16))
        low, high = (word("fmm_load<uint16_t>", code.astype("int32") * 2 + self._table) for code in codes)
        return word("fmm_permute", low, high, 0x5410)

    def _first_fields(self, count: Expr) -> Expr:
        """A mask of a word's first `count` fields."""
        per_word = self._tile.per_word
        bits = (tirx.min(tirx.max(count, 0), per_word) * (32 // per_word)).astype("uint64")
        return ((tirx.const(1, "uint64") << bits) - tirx.const(1, "uint64")).astype("uint32")
