"""Decode rules for a 32-bit word of two or four elements. Each starts at bit `shift` of its field, amid junk."""

from collections.abc import Callable
from functools import partial

import ml_dtypes

from ...formats.table import FORMATS, FP4, FP8
from ...ir.decode import KEPT_GAINS, QUARTER, Expr, bitcast, cast, to_operand
from .instructions import unsigned, word

Rule = Callable[[Expr, int], Expr]
_HALVES = ("float16", "bfloat16")


def _twice(bits: int) -> Expr:
    return unsigned(bits * 0x10001)


def _bits(number: float, operand: str) -> int:
    format = FORMATS[operand]
    return int(format.scalar(number).view(format.storage))


def pair_of(number: float, operand: str) -> Expr:
    return _twice(_bits(number, operand))


def _fma(operand: str, a: Expr, factor: float, addend: Expr) -> Expr:
    return word(f"fmm_fma_{operand}", a, pair_of(factor, operand), addend)


def _masked(elements: Expr, mask: int, flip: int) -> Expr:
    return word("fmm_mask_and_flip", elements, _twice(mask), _twice(flip))


def _from_low_bits(rule: Callable[..., Expr], *arguments: object) -> Rule:
    return lambda elements, shift: rule(*arguments, elements >> unsigned(shift))


def _biased(bits: int, operand: str, elements: Expr, low: int = 0, gain: float = 1) -> Expr:
    """An integer that starts at bit `low` is made unsigned where it lies, and one product takes the bias off."""
    limits, sign = ml_dtypes.finfo(FORMATS[operand].dtype), 1 << bits - 1
    if low + bits <= limits.nmant:  # from this power of two up, those bits count in ones
        base, step = 2.0 ** (limits.nmant - low), 1.0
    else:  # it reaches the exponent's lowest bit, which goes on counting only from the subnormals
        base, step = 0, float(limits.smallest_subnormal) * 2**low
    biased = _masked(elements, 2 * sign - 1 << low, _bits(base, operand) | sign << low)
    return _fma(operand, biased, gain / step, pair_of(-(base + sign) * gain, operand))


def _nibble(operand: str, gain: float, elements: Expr, shift: int) -> Expr:
    """A byte's two nibbles are each decoded where they lie, so one shift serves both."""
    return _biased(4, operand, elements >> unsigned(shift // 8 * 8), shift % 8, gain)


def _integer(bits: int, operand: str, elements: Expr) -> Expr:
    base, sign = 2 ** ml_dtypes.finfo(FORMATS[operand].dtype).nmant, 1 << bits - 1
    if 2 * sign <= base:
        return _biased(bits, operand, elements)
    # The sign bit lands on the exponent, and doubles what is taken away.
    rest, weight = (_masked(elements, mask, _bits(base, operand)) for mask in (sign - 1, sign))
    return _fma(operand, weight, -1, rest)


def _small_float(name: str, operand: str, elements: Expr) -> Expr:
    """The fields move to the operand's places, where subnormals line up, and a product corrects the bias."""
    format = FORMATS[name]
    small, wide = ml_dtypes.finfo(format.dtype), ml_dtypes.finfo(FORMATS[operand].dtype)
    spare = wide.nexp - small.nexp
    if not spare:
        return (elements << unsigned(8)) & _twice(0xFF00)
    magnitude = elements & _twice((1 << format.bits - 1) - 1)
    fields = magnitude << unsigned(wide.nmant - small.nmant) | elements << unsigned(16 - format.bits) & _twice(0x8000)
    if not format.finite:  # infinity and NaN are the highest codes, and must fill the wider exponent too
        specials = sum(not abs(value) < float("inf") for value in format.values[:128])
        fields |= ((magnitude + _twice(specials)) & _twice(0x80)) * unsigned((1 << spare) - 1 << 8 - spare)
    return _fma(operand, fields, 2.0 ** (small.minexp - wide.minexp), _twice(0x8000))


def _fp4_as_bfloat16(elements: Expr, shift: int) -> Expr:
    """As `_small_float`, but one product makes two copies of the code: for its magnitude, and for its sign."""
    elements, low = elements >> unsigned(shift // 8 * 8), shift % 8
    copies = (elements & _twice(15 << low)) * unsigned((1 << 6 | 1 << 12) >> low)
    return _fma("bfloat16", copies & _twice(0x81C0), 2.0**126, _twice(0x8000))


def _converted(operand: str, elements: Expr, shift: int) -> Expr:
    """e4m3, whose NaN takes the most work to move by hand."""
    halves = word("fmm_widen_e4m3", word("fmm_permute", elements, 0, 0x4420 + shift // 8 * 0x11))
    if operand == "float16":
        return halves
    return word("fmm_permute", word("fmm_widen_half", halves), word("fmm_widen_half", halves >> unsigned(16)), 0x7632)


def _int4_as_int8(elements: Expr) -> Expr:
    return (_masked(elements, 0x0F0F, 0x0808) + _twice(0x7878)) ^ _twice(0x8080)


def scaled(operands: Expr, power_of_two: Expr) -> Expr:
    """Two bfloat16 operands times a float32 whose top half holds all of it."""
    bits = bitcast(power_of_two, "uint32")
    return word("fmm_fma_bfloat16", operands, word("fmm_permute", bits, bits, 0x3232), _twice(0x8000))


def packed_twice(number: Expr, operand: str) -> Expr:
    """A float32 that is exact in the operands' type, with their gain, in both halves of a word."""
    bits = cast(bitcast(to_operand(number, operand), "uint16"), "uint32")
    return word("fmm_permute", bits, bits, 0x1010)


def shifted(operands: Expr, half: str, pair: Expr) -> Expr:
    return _fma(half, operands, 1, pair)


RULES: dict[tuple[str, str], Rule] = {
    **{(name, name): _from_low_bits(lambda elements: elements) for name in (*_HALVES, *FP8, "int8")},
    **{(f"int{bits}", half): _from_low_bits(_integer, bits, half) for bits in (4, 8) for half in _HALVES},
    **{(name, half): _from_low_bits(_small_float, name, half) for name in (FP4, *FP8) for half in _HALVES},
    ("int4", "int8"): _from_low_bits(_int4_as_int8),
    (FP4, "bfloat16"): _fp4_as_bfloat16,
    ("int4", "float16"): partial(_nibble, "float16", 1),
    ("int4", QUARTER): partial(_nibble, "bfloat16", KEPT_GAINS[QUARTER]),
}
"""By format and operand type. Any other format is looked up in a table, which its rule in `ir.decode` fills."""
CONVERTING_RULES = RULES | {(FP8[0], half): partial(_converted, half) for half in _HALVES}
"""For GPUs that have instructions to convert FP8."""
