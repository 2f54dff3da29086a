"""The quantisers of rows, in TE. Each block of x gets the least scale under which none of its elements clips."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from ..formats.quantize import reach
from ..formats.table import E8M0, FORMATS, Format, cdiv, round_up
from .decode import INFINITY_BITS, RULES, Expr, bitcast, cast, constant, magnitude_bits, select
from .rounding import hifloat8_code, nearest_code, nearest_hifloat8
from .tensors import PrimFunc, Tensor, block_maxima, compute, placeholder, zero_unless

_FLOAT32 = FORMATS["float32"]


@dataclass(frozen=True)
class Quantization:
    x: Format
    out: Format
    scale: Format
    k: int
    height: int
    """Of a block; 0 if all the rows share one scale."""
    width: int
    blocks: int
    """Across a row. Those past k hold zeros."""
    step: str | None = None
    """Where all the rows share a scale: only "extents", or only "codes" from the greatest of those."""
    symmetric: bool = False
    """Whether an integer format's lowest code goes unused. Rounding the result again then changes no code."""

    @property
    def arguments(self) -> tuple[str, ...]:
        return "x", *["extents"] * (self.step == "codes"), "y", *["scale"] * (self.step != "extents")

    @property
    def workspace_per_row(self) -> int:
        """Bytes, for the extents that one function hands to the next."""
        return 0 if self.height or self.step else 4


class Quantizer:
    """`lanes` look through a block side by side, each at `run` adjacent elements at a time.

    The blocks across a row are padded to a multiple of `group`, and those down to one of `band`.
    """

    def __init__(self, quantization: Quantization, lanes: int, run: int = 1, band: int = 1, group: int = 1) -> None:
        self.quantization = q = quantization
        self.lanes, self.run, self.band, self.group, self.height = lanes, run, band, group, q.height or 1
        self.rows = te.var("rows", "int64")
        self.lanes_across = lanes if self.height == 1 else min(lanes, q.width // run)
        self._x = placeholder("x", (self.rows, q.k), q.x.storage)
        self._down = (self.rows - 1) // self.height + 1  # TVM sees that this covers every row, and cdiv's form not
        self._padded = round_up(self._down, band), round_up(q.blocks, group)

    def functions(self) -> dict[str, PrimFunc]:
        """In the order that they run."""
        if self.quantization.height:
            return {"quantize": self._whole()}
        step = self.quantization.step
        first = {} if step == "codes" else {"extents": self._extents("y" if step else "extents")}
        return first if step == "extents" else first | {"scale": self._shared_scale(), "codes": self._shared_codes()}

    def _whole(self) -> PrimFunc:
        q = self.quantization
        if q.out.integer and not q.symmetric:  # it reaches one further below zero than above
            sign = -1 << q.x.bits - 1
            high = self._largest("highest", lambda bits: bits)
            low = self._largest("lowest", lambda bits: bits ^ constant(sign, bits))
        else:
            high, low = self._largest("largest"), None
        found = compute("found", self._padded, lambda i, b: _covering(q, high(i, b), low and low(i, b)))
        steps = compute("step", self._padded, lambda i, b: RULES[q.scale.name](found[i, b]))
        scale = compute("scale", (self._down, q.blocks), lambda i, b: found[i, b])
        y = self._codes(lambda i, depth: steps[i // q.height, depth // q.width if q.blocks > 1 else 0])
        return te.create_prim_func([self.rows, self._x, y, scale])

    def _extents(self, name: str) -> PrimFunc:
        largest = self._largest("largest")
        return te.create_prim_func([self.rows, self._x, compute(name, (self.rows, 1), largest)])

    def _shared_scale(self) -> PrimFunc:
        count = 1 if self.quantization.step else self.rows
        extents = placeholder("extents", (count, 1), "float32")

        def term(i: Expr, b: Expr, lane: Expr, part: Expr) -> Expr:
            row = part * self.lanes + lane
            return zero_unless(row < count, magnitude_bits(extents[row, 0]))

        largest = block_maxima("largest", (1, 1), self.lanes, (cdiv(count, self.lanes),), term)
        scale = compute("scale", (1, 1), lambda i, b: _covering(self.quantization, bitcast(largest[i, b], "float32")))
        return te.create_prim_func([self.rows, extents, scale])

    def _shared_codes(self) -> PrimFunc:
        scale = placeholder("scale", (1, 1), _FLOAT32.storage)
        steps = compute("step", self._padded, lambda i, b: bitcast(scale[0, 0], "float32"))
        return te.create_prim_func([self.rows, self._x, scale, self._codes(lambda i, depth: steps[i, 0])])

    def _largest(self, name: str, key: Callable[[Expr], Expr] | None = None) -> Callable[[Expr, Expr], Expr]:
        """Each block's greatest magnitude, among the elements whose `key` is their magnitude's bits, or among all.

        A float's bits are ordered as its magnitude is, with NaN last, so they are compared as they are stored.
        """
        q, across = self.quantization, self.lanes_across
        down = self.lanes // across

        def term(i: Expr, b: Expr, lane: Expr, line: Expr, part: Expr, e: Expr) -> Expr:
            row = i * self.height + line * down + (lane // across if down > 1 else 0)
            first = b * q.width + (part * across + (lane % across if down > 1 else lane)) * self.run
            depth = first + e
            bits = bitcast(self._x[row, depth], f"int{q.x.bits}")
            own = key(bits) if key else bits & constant((1 << q.x.bits - 1) - 1, bits)
            return zero_unless(tirx.all(row < self.rows, (depth if q.k % self.run else first) < q.k), own)

        parts = self.height // down, cdiv(q.width, across * self.run), self.run
        found = block_maxima(name, self._padded, self.lanes, parts, term)
        return lambda i, b: RULES[q.x.name](tirx.max(found[i, b], constant(0, found[i, b])))

    def _quotient(self, x: Expr, step: Expr) -> Expr:
        return x / step

    def _code(self, quotient: Expr) -> Expr:
        return nearest_code(quotient, self.quantization.out)

    def _codes(self, step: Callable[[Expr, Expr], Expr]) -> Tensor:
        q, shape = self.quantization, (self.rows, round_up(self.quantization.k, self.quantization.out.per_unit))

        def quotient(i: Expr, depth: Expr) -> Expr:
            return self._quotient(RULES[q.x.name](self._x[i, depth]), step(i, depth))

        if q.out.name == "hifloat8":
            nearest = compute("nearest", shape, lambda i, depth: nearest_hifloat8(quotient(i, depth)))
            return compute("y", shape, lambda i, depth: hifloat8_code(nearest[i, depth]))
        if q.out.per_unit == 1:
            return compute("y", shape, lambda i, depth: self._code(quotient(i, depth)))
        codes = compute("nearest", shape, lambda i, d: zero_unless(d < q.k, self._code(quotient(i, d))))
        low, four = tirx.const(15, "uint8"), tirx.const(4, "uint8")
        return compute("y", (self.rows, cdiv(q.k, 2)), lambda i, u: codes[i, 2 * u] & low | codes[i, 2 * u + 1] << four)


def _covering(q: Quantization, high: Expr, low: Expr = None) -> Expr:
    """The bits of the scale for these magnitudes above and below zero. It is NaN unless they are finite."""
    above, below = reach(q.out, q.scale)
    largest = bitcast(high, "int32") if low is None else tirx.max(bitcast(high, "int32"), bitcast(low, "int32"))
    if q.scale.name == E8M0:
        exponent = (largest + ((1 << 23) - 1 - int(np.float32(above).view(np.int32)))) >> 23
        one, nan, code = 127, 255, tirx.max(exponent + 127, 0)
    else:
        needed = cast(high, "float64") / above
        needed = needed if low is None else tirx.max(needed, cast(low, "float64") / below)
        nearest = cast(needed, "float32")
        one, nan = 0x3F800000, 0x7FC00000
        code = bitcast(nearest, "int32") + cast(cast(nearest, "float64") < needed, "int32")
    return cast(select(largest >= INFINITY_BITS, nan, select(largest == 0, one, code)), q.scale.storage)
