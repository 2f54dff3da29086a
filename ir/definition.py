"""The matmul in TE, in two functions: `prepare` decodes rows of A once, and `multiply` does the rest."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

from tvm import te, tirx

from ..formats.table import E8M0, FP8, cdiv, round_up
from . import decode
from .decode import Expr, cast, times
from .finish import finish_element
from .inputs import Inputs
from .layout import PANEL, WeightLayout
from .matmul import WIDE, Arithmetic, Factor, Matmul
from .rounding import nearest_byte
from .tensors import PrimFunc, Tensor, block_maxima, compute, index, reduce_axis, zero_unless

PRESCALE = 2.0**64
"""A CPU computes this multiple of each sum, so that even a subnormal activation's products are normal float32s.

Nothing can then go wrong unseen: what overflows stays infinite or NaN, and its row is computed again in `WIDE`.
"""
_LEAST_MAGNITUDE = (127 - 100) << 23
"""The bits of 2^-100. It is below any prescaled activation, and keeps a block of zeros from dividing by zero."""
_SAFE_FACTORS = (2.0**-60, 2.0**60)
"""A GPU multiplies x as it is, so there a factor outside this range becomes NaN, to the same effect."""


def _nan_outside_safe_range(number: Expr) -> Expr:
    size, (least, most) = tirx.abs(number), _SAFE_FACTORS
    return decode.select(tirx.any(tirx.all(size > 0, size < least), size > most), math.nan, number)


def weight_element(layout: WeightLayout, operand: str, lines: Tensor, depth: Expr, column: Expr) -> Expr:
    """The operand at (depth, column), given B's storage units as plain lines."""
    line, position = layout.orient(depth, column)
    return decode.element_as(lines[line, position // layout.format.per_unit], layout.format.name, position, operand)


def part_element(
    layout: WeightLayout, operand: str, source: Tensor, origin: tuple[Expr, ...], depth: Expr, column: Expr
) -> Expr:
    """The operand at (depth, column) within the part of a panel that starts at `origin` in `source`."""
    *tile, first_line, first_unit = origin
    together, depth = layout.side_by_side, layout.depth_at(depth)
    line, position = (depth // together, column * together + depth % together) if together > 1 else (depth, column)
    unit = source[(*tile, first_line + line, first_unit + position // layout.format.per_unit)]
    return decode.element_as(unit, layout.format.name, position, operand)


def scaled_operand(operand: Expr, scale: Expr, shift: Expr = None) -> Expr:
    return operand * scale if shift is None else operand * scale + shift


def transposed_unit(layout: WeightLayout, source: Tensor, origin: tuple[Expr, ...], word: Expr, unit: Expr) -> Expr:
    """A unit of line `word` of a transposed step, given where that step of a panel starts in `source`."""
    *tile, first_line, first_unit = origin
    per_word = layout.panel_units // PANEL
    return source[(*tile, first_line + unit // per_word, first_unit + word * per_word + unit % per_word)]


def product(arithmetic: Arithmetic, a: Expr, b: Expr) -> Expr:
    dtype = arithmetic.accumulator
    return decode.from_operand(a, arithmetic.a, dtype) * decode.from_operand(b, arithmetic.b, dtype)


def row_term(arithmetic: Arithmetic, a: Expr) -> Expr:
    """Of a row's sum, which has the same gain as its products with B."""
    return times(decode.from_operand(a, arithmetic.a, arithmetic.real), decode.KEPT_GAINS.get(arithmetic.b, 1))


def block_sum(arithmetic: Arithmetic, sums: Callable[[int], Expr], biases: Callable[[int], Expr]) -> Expr:
    """A column's integer sums as one int32, without what B's bias put into them. Until then they may wrap around."""
    return reduce(add, (cast(sums(way) + biases(way), "int32") for way in range(arithmetic.ways)))


@dataclass(frozen=True)
class Padding:
    """The multiples to which `multiply` rounds its extents, so that tiles are whole."""

    rows: int = 1
    columns: int = PANEL
    blocks: int = 1
    is_skipped: bool = False
    """Whether the loops will stop before any step that is past k. Otherwise such a step reads the last one again."""


class Definition:
    """`matmul` in the given arithmetic, for the `rows` rows of A that start at row `first`.

    `on_gpu`, each prepared value depends on x alone, so that no thread waits for another. What is `unprepared` is
    left to `multiply`, which can save a launch.
    """

    def __init__(
        self, matmul: Matmul, arithmetic: Arithmetic, on_gpu: bool = False, unprepared: Collection[str] = ()
    ) -> None:
        self.matmul = replace(matmul, b=arithmetic.reading(matmul.b, in_order=on_gpu))
        self.arithmetic, self.on_gpu = arithmetic, on_gpu
        self.rows, self.first = te.var("rows", "int64"), te.var("first", "int64")
        self.sizes = self.rows, self.first, *((matmul.ranks.count, matmul.ranks.rows) if matmul.ranks else ())
        self.block = arithmetic.block(matmul)
        self.blocks: int = cdiv(matmul.k, self.block)
        self.rounds = arithmetic.rounds(matmul)
        self._gain, self._bias = decode.KEPT_GAINS.get(arithmetic.b, 1), decode.BYTES.get(arithmetic.b, (1, 0))[1]
        # A power of two scales A exactly, once, instead of every block sum. Rounded rows are restored, like any x.
        self._row_scale_folded = bool(matmul.rounded_from or (matmul.row_scale and matmul.row_scale.rule == E8M0))
        # An offset times the row's sum would turn one infinite term into NaN.
        self._offset_folded = arithmetic is WIDE
        self._checks_range = self.can_overflow and on_gpu
        self._prescale = PRESCALE if self.can_overflow and not on_gpu else 1.0
        shapes = self._prepared_shapes()
        self.prepared = {name: shape for name, shape in shapes.items() if name not in unprepared}
        self.unprepared = [name for name in shapes if name in unprepared]

    def _prepared_shapes(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """What `prepare` hands to `multiply` for each row: name, shape and dtype."""
        matmul, real = self.matmul, self.arithmetic.real
        # Rows an odd number of cache lines apart do not compete for cache sets.
        dtype = decode.operand_storage(self.arithmetic.a)
        line = max(32, 64 // decode.size_of(dtype))
        shapes: dict[str, tuple[tuple[int, ...], str]] = {
            "a": (((cdiv(self.blocks * self.block, line) | 1) * line,), dtype)
        }
        if matmul.offset and not self._offset_folded:
            shapes["row_sum"] = (self.blocks,), real
        if self._bias:
            shapes["row_bias"] = (self.blocks, self.arithmetic.ways), self.arithmetic.accumulator
        if self.rounds:
            shapes["row_scale"] = (cdiv(matmul.k, matmul.rounding_block),), real
        if matmul.row_scale and not self._row_scale_folded:
            shapes["row_scale"] = (self.blocks,), real
        if matmul.row_factor:
            shapes["row_factor"] = (1,), real
        return shapes

    @property
    def can_overflow(self) -> bool:
        """Whether float32 may be too narrow. Products of narrower types stay far inside its range."""
        matmul = self.matmul
        factors = (
            matmul.row_scale,
            matmul.column_scale,
            matmul.offset,
            matmul.row_factor,
            matmul.depth_scale,
            matmul.depth_offset,
        )
        types = {matmul.a.name, *(factor.rule for factor in factors if factor)}
        return self.arithmetic is not WIDE and (self.rounds or not types.isdisjoint(("bfloat16", "float32", E8M0)))

    @property
    def needs_wide(self) -> bool:
        """An offset is applied to a row's sum, so even in float16 an infinite activation would give NaN."""
        return self.can_overflow or (self.matmul.offset is not None and self.arithmetic is not WIDE)

    @property
    def a_is_x(self) -> bool:
        """Whether x already holds the operands."""
        changed = self._row_scale_folded or self.matmul.order or self._prescale != 1
        return self.arithmetic.a == self.matmul.a.name and not changed

    def stages(self) -> dict[str, PrimFunc]:
        return {"prepare": self.prepare(), "multiply": self.multiply()}

    def prepare(self) -> PrimFunc:
        """Rows of A as operands, with what else depends on the row alone."""
        inputs = Inputs(self.arithmetic.real)
        return self._function(inputs, self._prepare(inputs).values())

    def whole(self) -> PrimFunc:
        """`prepare` and `multiply` as one function."""
        inputs = Inputs(self.arithmetic.real)
        return self._function(inputs, [self._multiply(inputs, self._prepare(inputs), Padding())])

    def find_nan(self) -> PrimFunc:
        """`has_nan` marks the rows that hold NaN, or whose scales do. All their results are NaN in any arithmetic."""
        matmul, inputs = self.matmul, Inputs("float32")

        def is_nan(i: Expr, depth: Expr) -> Expr:
            number = cast(self._element(inputs, i, depth), "float32")
            for factor in filter(None, (matmul.row_scale, matmul.row_factor)):
                number = number * inputs.read(factor, depth, self.first + i)
            return zero_unless(depth < matmul.k, cast(decode.magnitude_bits(number) > decode.INFINITY_BITS, "int32"))

        nan = compute("nan", (self.rows, round_up(matmul.k, PANEL)), is_nan)
        part, lane = reduce_axis("part", cdiv(matmul.k, PANEL)), reduce_axis("lane", PANEL)
        lanes = compute("lane_nan", (self.rows, PANEL), lambda i, c: te.max(nan[i, part * PANEL + c], axis=part))
        return self._function(inputs, [compute("has_nan", (self.rows,), lambda i: te.max(lanes[i, lane], axis=lane))])

    def _function(self, inputs: Inputs, outputs: Iterable[Tensor]) -> PrimFunc:
        return te.create_prim_func([*self.sizes, *inputs.tensors.values(), *outputs])

    def _nan_if_unsafe(self, number: Expr) -> Expr:
        return _nan_outside_safe_range(number) if self._checks_range else number

    def _infinite_if_huge(self, factor: Expr) -> Expr:
        """`factor`, or infinity if it is large enough to undo the prescale and expose an earlier underflow."""
        return factor if self._prescale == 1 else factor * self._prescale * (1 / self._prescale)

    def _element(self, inputs: Inputs, i: Expr, depth: Expr) -> Expr:
        """A[i, depth], without its scales."""
        matmul = self.matmul
        x = inputs.declare("x", (self.rows, matmul.row_units), matmul.a.storage)
        if matmul.order is None:
            return decode.element(x[i, depth // matmul.a.per_unit], matmul.a.name, depth)
        # A caller in C may pass any order at all.
        source, last = inputs.code(matmul.order, depth, i), tirx.const(matmul.k - 1, matmul.order.storage)
        number = decode.element(x[i, cast(tirx.min(source, last), "int64")], matmul.a.name, depth)
        return decode.select(source > last, math.nan, number)

    def _prepare(self, inputs: Inputs) -> dict[str, Tensor]:
        matmul, arithmetic, rows, block = self.matmul, self.arithmetic, self.rows, self.block
        x = inputs.declare("x", (rows, matmul.row_units), matmul.a.storage)
        out: dict[str, Tensor] = {}

        def output(name: str, body: Any) -> None:
            if name in self.prepared:
                out[name] = compute(name, (rows, *self.prepared[name][0]), body)

        def value(i: Expr, depth: Expr) -> Expr:
            """The prescale goes with the row's scale or factor, if it has one."""
            number = self._element(inputs, i, depth)
            if self._row_scale_folded and matmul.row_scale:
                scale = times(inputs.read(matmul.row_scale, depth, self.first + i), self._prescale)
                if self._checks_range:  # a block of zeros often has the least scale
                    scale = tirx.Select(number == 0, scale, self._nan_if_unsafe(scale))
                return cast(number, arithmetic.real) * scale
            return number if matmul.row_scale or matmul.row_factor else times(number, self._prescale)

        def term(i: Expr, depth: Expr) -> Expr:
            return row_term(arithmetic, a(i, depth) if self.on_gpu else out["a"][i, depth])

        def a(i: Expr, depth: Expr) -> Expr:
            if arithmetic.a in FP8:
                return zero_unless(depth < matmul.k, x[i, depth])
            number = value(i, depth)
            if self.rounds:
                step = times(out["row_scale"][i, depth // matmul.rounding_block], self._gain)
                number = cast(nearest_byte(number / step), "int8")
            number = decode.to_operand(number, arithmetic.a)
            return zero_unless(depth < matmul.k, number)

        if self.rounds:
            largest = self._largest(value)
            output("row_scale", lambda i, r: decode.bitcast(largest(i, r), "float32") / (127 * self._gain))
        if matmul.b.spread > 1:
            in_order = compute("in_order", (rows, *self.prepared["a"][0]), a)
            output("a", lambda i, position: in_order[i, matmul.b.depth_at(position)])
        else:
            output("a", a)
        if self._bias:
            output("row_bias", self._bias_of(out["a"]))
        if "row_sum" in self.prepared:
            part, lane = reduce_axis("part", block // PANEL), reduce_axis("lane", PANEL)
            lane_sum = compute(
                "lane_sum",
                (rows, self.blocks, PANEL),
                lambda i, b, c: te.sum(term(i, b * block + part * PANEL + c), axis=part),
            )
            output("row_sum", lambda i, b: te.sum(lane_sum[i, b, lane], axis=lane))
        if matmul.row_scale and not self._row_scale_folded:
            output("row_scale", lambda i, b: times(self._of_row(inputs, matmul.row_scale, i, b), self._prescale))
        output("row_factor", lambda i, b: self._of_row(inputs, matmul.row_factor, i, b))
        return out

    def _of_row(self, inputs: Inputs, factor: Factor | None, i: Expr, b: Expr) -> Expr:
        assert factor
        return self._nan_if_unsafe(inputs.read(factor, b * self.block, self.first + i))

    def _unprepared(self, inputs: Inputs, a: Tensor, blocks: int) -> dict[str, Tensor]:
        """As `_prepare` would make them on a GPU, but for all of the padded rows of `a`."""
        matmul, arithmetic, q, shape = self.matmul, self.arithmetic, reduce_axis("q", self.block), (a.shape[0], blocks)

        def row_scale(i: Expr, b: Expr) -> Expr:
            return zero_unless(tirx.all(i < self.rows, b < self.blocks), self._of_row(inputs, matmul.row_scale, i, b))

        stages = {
            "row_sum": (shape, lambda i, b: te.sum(row_term(arithmetic, a[i, b * self.block + q]), axis=q)),
            "row_scale": (shape, row_scale),
            "row_factor": ((self.rows, 1), lambda i, b: self._of_row(inputs, matmul.row_factor, i, 0)),
        }
        return {name: compute(name, *stages[name]) for name in self.unprepared}

    def _largest(self, value: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
        """The bits of the greatest magnitude in each rounding block, or of NaN if it holds one."""
        size, (count,) = self.matmul.rounding_block, self.prepared["row_scale"][0]

        def magnitude(i: Expr, r: Expr, lane: Expr, part: Expr) -> Expr:
            depth = r * size + part * PANEL + lane
            return zero_unless(depth < self.matmul.k, decode.magnitude_bits(value(i, depth)))

        largest = block_maxima("largest", (self.rows, count), PANEL, (size // PANEL,), magnitude)
        return lambda i, r: tirx.max(largest[i, r], _LEAST_MAGNITUDE)

    def _bias_of(self, a: Tensor) -> Callable[[Expr, Expr, Expr], Expr]:
        """What takes B's bias out of each of a block's sums again."""
        dtype, depth, share = (
            self.arithmetic.accumulator,
            self.arithmetic.depth,
            self.arithmetic.depth // self.arithmetic.ways,
        )
        part, word, e = (
            reduce_axis("part", self.block // PANEL),
            reduce_axis("word", PANEL // depth),
            reduce_axis("e", share),
        )
        lanes = compute(
            "lane_bias",
            (self.rows, self.blocks, PANEL),
            lambda i, b, c: te.sum(cast(a[i, b * self.block + part * PANEL + c], dtype), axis=part),
        )
        bias = tirx.const(-self._bias, dtype)
        return lambda i, b, way: te.sum(lanes[i, b, word * depth + way * share + e] * bias, axis=[word, e])

    def multiply(self, padding: Padding = Padding()) -> PrimFunc:
        """From prepared rows, B and the columns' factors to y."""
        inputs, rows = Inputs(self.arithmetic.real), round_up(self.rows, padding.rows)
        row = {name: inputs.declare(name, (rows, *shape), dtype) for name, (shape, dtype) in self.prepared.items()}
        row |= self._unprepared(inputs, row["a"], round_up(self.blocks, padding.blocks))
        y = self._multiply(inputs, row, padding)
        return te.create_prim_func([*(self.sizes if self.unprepared else [self.rows]), *inputs.tensors.values(), y])

    def _by_half(self, name: str, shape: tuple[Expr, ...], body: Callable[..., Expr]) -> Callable[[Expr], Any]:
        """A stage for each half of B's columns. It has an axis for those only if there are two."""
        if self.matmul.halves == 1:
            tensor = compute(name, shape, partial(body, 0))
            return lambda half: tensor
        return partial(_Half, compute(name, (2, *shape), body))

    def _multiply(self, inputs: Inputs, row: dict[str, Tensor], padding: Padding) -> Tensor:
        matmul, arithmetic, block, n = self.matmul, self.arithmetic, self.block, self.matmul.n
        rows, columns = round_up(self.rows, padding.rows), round_up(n, padding.columns)
        blocks, depth = round_up(self.blocks, padding.blocks), arithmetic.depth
        weight = self._weight(inputs, blocks * block, columns, padding.is_skipped)

        def by_block(name: str, factor: Factor | None, checked: Callable[[Expr], Expr]) -> Any:
            def code(h: Expr, b: Expr, j: Expr, convert: Callable[[Expr], Expr] = lambda code: code) -> Expr:
                assert factor
                return zero_unless(tirx.all(b < self.blocks, j < n), convert(inputs.code(factor, b * block, h * n + j)))

            def value(code: Expr) -> Expr:
                assert factor
                return checked(inputs.value(factor, code))

            if not (factor and self.on_gpu):
                return factor and self._by_half(name, (blocks, columns), lambda h, b, j: code(h, b, j, value))
            # The codes are a stage of their own, so that a schedule can copy them as they are stored.
            codes = self._by_half(f"{name}_codes", (blocks, columns), lambda h, b, j: code(h, b, j))
            return self._by_half(name, (blocks, columns), lambda h, b, j: value(codes(h)[b, j]))

        # A row's sum times a tiny offset is the one product that can underflow before it is scaled.
        tiny_offsets = matmul.offset is not None and matmul.offset.rule != "float16"

        def column_scale(value: Expr) -> Expr:
            """Where rows are rounded, their scales take out B's gain."""
            return times(self._infinite_if_huge(value) if tiny_offsets else value, 1 if self.rounds else 1 / self._gain)

        scale = by_block("column_scale", matmul.column_scale, column_scale)
        offset = by_block("column_offset", matmul.offset, self._nan_if_unsafe if tiny_offsets else lambda o: o)
        ways, share = arithmetic.ways, depth // arithmetic.ways
        axes = [reduce_axis("q", block // depth)] + ([reduce_axis("e", share)] if depth > 1 else [])

        def block_dot(h: Expr, b: Expr, i: Expr, lane: Expr) -> Expr:
            q, e = b * (block // depth) + axes[0], axes[1] if depth > 1 else 0
            w = weight(h)[q, lane * share + e]
            if offset and self._offset_folded:
                w = w + offset(h)[b, lane]
            return te.sum(product(arithmetic, row["a"][i, q * depth + lane % ways * share + e], w), axis=axes)

        def whole_sum(h: Expr, b: Expr, i: Expr, j: Expr) -> Expr:
            return block_sum(arithmetic, lambda w: dot(h)[b, i, j * ways + w], lambda w: row["row_bias"][i, b, w])

        dot = self._by_half("dot", (blocks, rows, columns * ways), block_dot)
        # Adding a column's sums takes an instruction of its own, so it is a stage.
        sums = self._by_half("block_sum", (blocks, rows, columns), whole_sum) if ways > 1 else dot
        b = reduce_axis("b", blocks)

        def scaled_sum(h: Expr, i: Expr, j: Expr) -> Expr:
            term = cast(whole_sum(h, b, i, j) if self._bias and ways == 1 else sums(h)[b, i, j], arithmetic.real)
            if "row_sum" in row:
                row_sum = (
                    self._nan_if_unsafe(row["row_sum"][i, b]) if matmul.a.name == "bfloat16" else row["row_sum"][i, b]
                )
                term = term + row_sum * offset(h)[b, j]
            if "row_scale" in row:
                term = term * row["row_scale"][i, b * block // matmul.rounding_block if self.rounds else b]
            return te.sum(term * scale(h)[b, j] if scale else term, axis=b)

        total = self._by_half("total", (rows, columns), scaled_sum)

        def finished(h: int, i: Expr, j: Expr) -> Expr:
            value = total(h)[i, j] if matmul.row_factor else times(total(h)[i, j], 1 / self._prescale)
            if matmul.bias:
                value = value + inputs.read(matmul.bias, 0, h * n + j)
            if matmul.row_factor:
                value = times(value, self._prescale) * row["row_factor"][i, 0]
            if matmul.column_factor:
                factor = inputs.read(matmul.column_factor, 0, j)
                value = value * (self._infinite_if_huge(factor) if matmul.row_factor and matmul.bias else factor)
            return times(value, 1 / self._prescale) if matmul.row_factor else value

        element = partial(finish_element, inputs, matmul.epilogue, matmul.out, (self.rows, n), finished)
        return compute("y", (self.rows, n), lambda i, j: element(i, j, self.on_gpu))

    def _weight(self, inputs: Inputs, k: int, columns: int, skips_padding: bool) -> Callable[[Expr], Any]:
        """B as operands, with the `depth` values that one lane multiplies side by side."""
        layout, depth, operand_type, n = self.matmul.b, self.arithmetic.depth, self.arithmetic.b, self.matmul.n
        stored = inputs.declare("w", layout.shape, layout.format.storage)
        in_place = layout.in_whole_steps and not self.on_gpu
        source = (lambda half: stored) if in_place else self._zero_padded(stored, k, columns)
        if self.on_gpu:
            return self._by_half(
                "b", (k, columns), lambda h, q, j: weight_element(layout, operand_type, source(h), q, j)
            )

        def origin(h: Expr, step: Expr, panel: Expr) -> tuple[Expr, ...]:
            if not in_place:
                return layout.step_origin(step, panel, tiled=False)[1:]
            # Padding repeats the last step or panel, which A's zeros or y's bounds then discard.
            step = step if skips_padding else _clamp(step, cdiv(layout.k, layout.step), k // layout.step)
            return layout.step_origin(
                step, _clamp(panel, cdiv(n, PANEL), columns // PANEL) + h * (n // PANEL), layout.nz
            )

        words, units = layout.step // layout.side_by_side, layout.panel_units

        def transpose(h: Expr, word: Expr, unit: Expr) -> Expr:
            return transposed_unit(
                layout, source(h), origin(h, word // words, unit // units), word % words, unit % units
            )

        shape = k // layout.side_by_side, columns // PANEL * units
        transposed = self._by_half("transposed", shape, transpose) if layout.transposed else None

        def operand(h: Expr, q: Expr, lane: Expr) -> Expr:
            per_part, per_panel = layout.part // depth, PANEL * depth
            part, panel = q // per_part, lane // per_panel
            within = q % per_part * depth + lane % depth, lane % per_panel // depth
            if transposed is None:
                return part_element(layout, operand_type, source(h), origin(h, part, panel), *within)
            start = part * (layout.part // layout.side_by_side), panel * units
            return part_element(layout, operand_type, transposed(h), start, *within)

        factors = self._depth_factors(inputs, k, columns // PANEL)

        def scaled(h: Expr, q: Expr, lane: Expr) -> Expr:
            return scaled_operand(operand(h, q, lane), *(each[lane // PANEL, q] for each in factors))

        return self._by_half("b", (k // depth, columns * depth), scaled if factors else operand)

    def _depth_factors(self, inputs: Inputs, k: int, panels: int) -> list[Tensor]:
        """For each panel and k, what multiplies the operand, and what is then added to it."""
        matmul, scale, offset = self.matmul, self.matmul.depth_scale, self.matmul.depth_offset

        def stage(name: str, value: Callable[[Expr, Expr], Expr]) -> Tensor:
            last = cdiv(matmul.n, PANEL)
            return compute(
                name, (panels, k), lambda p, q: zero_unless(q < matmul.k, value(q, _clamp(p, last, panels) * PANEL))
            )

        def read(factor: Factor, q: Expr, j: Expr) -> Expr:
            """B is not prescaled, so a factor that could make it underflow sends the row to float64."""
            may_underflow = factor.rule in ("bfloat16", "float32") and self.arithmetic is not WIDE
            return _nan_outside_safe_range(inputs.read(factor, q, j)) if may_underflow else inputs.read(factor, q, j)

        def shift(q: Expr, j: Expr) -> Expr:
            assert scale and offset
            return decode.to_operand(read(offset, q, j) * read(scale, q, j), self.arithmetic.b)

        scales = [stage("depth_scale", partial(read, scale))] if scale else []
        return scales + ([stage("depth_offset", shift)] if offset else [])

    def _zero_padded(self, stored: Tensor, k: int, columns: int) -> Callable[[Expr], Any]:
        """The storage units of B as plain lines, with zeros past its edges."""
        layout, n = self.matmul.b, self.matmul.n
        per_unit, width = layout.format.per_unit, layout.shape[2]
        (lines, length), (padded_lines, padded_length) = layout.orient(layout.k, n), layout.orient(k, columns)
        lines_apart, apart = layout.orient(0, n)

        def unit(h: Expr, line: Expr, u: Expr) -> Expr:
            own_line, own = line + h * lines_apart, u + h * (apart // per_unit)
            value = stored[own // width, own_line, own % width] if layout.nz else stored[0, own_line, own]
            return zero_unless(tirx.all(line < lines, u < cdiv(length, per_unit)), value)

        return self._by_half("staged", (padded_lines, padded_length // per_unit), unit)


@dataclass(frozen=True)
class _Half:
    tensor: Tensor
    number: Expr

    def __getitem__(self, indices: tuple[Expr, ...]) -> Expr:
        return self.tensor[self.number, *indices]


def _clamp(position: Expr, count: int, padded: int) -> Expr:
    return position if count >= padded else tirx.min(position, index(count - 1))
