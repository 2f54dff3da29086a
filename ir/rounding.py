"""Rounding rules, from a float32 to a format's bits."""

import ml_dtypes
import numpy as np
from tvm import tirx

from ..formats import hifloat8
from ..formats.table import FORMATS, Format
from .decode import INFINITY_BITS, Expr, bitcast, cast, constant, magnitude_bits, select

ROUNDING_SUM = 1.5 * 2**23
"""Beside it a float32 has no fraction, so adding it rounds."""


def nearest_byte(value: Expr) -> Expr:
    """The nearest integer, in an int32's low byte."""
    return bitcast(value + ROUNDING_SUM, "int32")


def rounded(value: Expr, format: str, on_gpu: bool = False) -> Expr:
    """The bits of `value` rounded to an output format: to nearest, ties to even. Not every CPU can cast to bfloat16."""
    single = cast(value, "float32")
    bits = bitcast(single, "int32")
    is_nan = magnitude_bits(single) > INFINITY_BITS  # TVM does not vectorise isnan
    if format == "int8":
        clamped = tirx.min(tirx.max(select(is_nan, 0, single), constant(-128, single)), constant(127, single))
        return cast(nearest_byte(clamped), "uint8")
    if format == "bfloat16" and not on_gpu:
        number = select(is_nan, 0x7FC00000, bits)
        return cast((number + 0x7FFF + ((number >> 16) & 1)) >> 16, "uint16")
    return bitcast(cast(single, format), FORMATS[format].storage)


def _small_float(value: Expr, format: Format) -> Expr:
    """Beside a power of two that is so much larger, a float32 keeps only the format's bits, and the sum rounds."""
    info, bits = ml_dtypes.finfo(format.dtype), bitcast(value, "int32")
    dropped, least = 23 - info.nmant, 127 + info.minexp << 23
    size = magnitude_bits(value)
    if format.finite:
        size = tirx.min(size, int(np.float32(info.max).view(np.int32)))
    power = tirx.max(bits & INFINITY_BITS, least)
    # Its lowest bits hold the code's exponent, so the sum's hold the whole code.
    beside = power + (power >> dropped) + ((dropped << 23) - (least >> dropped))
    code = bitcast(bitcast(size, "float32") + bitcast(beside, "float32"), "int32")
    return cast(code | (bits >> 32 - format.bits) & 1 << format.bits - 1, "uint8")


def nearest_hifloat8(value: Expr) -> Expr:
    """As a bfloat16. Ties go away from zero, so the lower half of a float32 cannot matter."""
    top = cast(bitcast(value, "int32") >> 16, "int16")
    size, half = top & constant(0x7FFF, top), constant(0x40, top)
    for _, exponent_bits, mantissa_bits in hifloat8.FIELDS[:3]:
        reach = (1 << exponent_bits) - 1
        within = bitcast(size - constant(127 - reach << 7, top), "uint16") < tirx.const(2 * reach + 1 << 7, "uint16")
        half = select(within, 0x40 >> mantissa_bits, half)
    nearest = tirx.max((size + half) & half * constant(-2, top), constant(127 - 22 << 7, top))
    return select(size < constant(127 - 23 << 7, top), 0, nearest | top & constant(-0x8000, top))


def hifloat8_code(exact: Expr) -> Expr:
    """Of a bfloat16 that it can hold, as an int16."""

    def c(number: int) -> Expr:
        return constant(number, exact)

    exponent, mantissa = ((exact >> c(7)) & c(0xFF)) - c(127), exact & c(0x7F)
    distance, code = tirx.max(exponent, c(0) - exponent), tirx.max(exponent + c(23), c(0))
    for prefix, exponent_bits, mantissa_bits in hifloat8.FIELDS:
        field = distance - select(exponent <= c(0), 0, c(1 << exponent_bits >> 1))
        own = (field + c(prefix << exponent_bits)) << c(mantissa_bits) | mantissa >> c(7 - mantissa_bits)
        code = tirx.Select(distance < c(1 << exponent_bits), own, code)
    return cast(code | (exact >> c(8)) & c(0x80), "uint8")


def nearest_code(value: Expr, format: Format) -> Expr:
    """Of a float32 within the range of an integer format, or of a small float of IEEE's kind. Higher bits are junk."""
    return cast(nearest_byte(value), "uint8") if format.integer else _small_float(value, format)
