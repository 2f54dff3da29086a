"""Decode rules. Each works on a scalar or a vector, so TE and the intrinsics share them."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from ..formats import hifloat8
from ..formats.scale_words import SCALE_MASK
from ..formats.table import FORMATS, FP8

Expr = Any
INFINITY_BITS = 0x7F800000


def lanes(value: Expr) -> int:
    return int(value.expr_ty().dtype.lanes)


def lane_bits(value: Expr) -> int:
    return int(value.expr_ty().dtype.bits)


def size_of(dtype: str) -> int:
    return lane_bits(tirx.const(0, dtype)) // 8


def _typed(dtype: str, like: Expr) -> str:
    return dtype if lanes(like) == 1 else f"{dtype}x{lanes(like)}"


def cast(value: Expr, dtype: str) -> Expr:
    return value.astype(_typed(dtype, value))


def bitcast(value: Expr, dtype: str) -> Expr:
    """The same bits as `dtype`, which has the same width."""
    return tirx.reinterpret(_typed(dtype, value), value)


def constant(number: float, like: Expr) -> Expr:
    """`number` in the type and lane count of `like`."""
    scalar = tirx.const(number, str(like.expr_ty().dtype).split("x")[0])
    return scalar if lanes(like) == 1 else tirx.Broadcast(scalar, lanes(like))


def select(condition: Expr, number: float, otherwise: Expr) -> Expr:
    return tirx.Select(condition, constant(number, otherwise), otherwise)


def times(value: Expr, power_of_two: float) -> Expr:
    """`value * power_of_two`. If `value` is itself such a product, the two factors become one, or none."""
    factor = getattr(value.b, "value", None) if isinstance(value, tirx.Mul) else None
    factor = factor.value if isinstance(factor, tirx.FloatImm) else factor
    if isinstance(factor, float):
        value, power_of_two = value.a, power_of_two * factor
    return value if power_of_two == 1 else value * constant(power_of_two, value)


def magnitude_bits(value: Expr) -> Expr:
    """Of a float32, as an int32. They are ordered as magnitudes are, with NaN above `INFINITY_BITS`."""
    bits = bitcast(value, "int32")
    return bits & constant(0x7FFFFFFF, bits)


def _signed(code: Expr, bits: int) -> Expr:
    """The low `bits` of `code` as a two's complement integer of the same width as `code`."""
    width = lane_bits(code)
    number = bitcast(code, f"int{width}")
    if width == bits:
        return number
    if width == 8:  # x86 shifts no bytes
        half = constant(1 << bits - 1, number)
        return ((number & constant((1 << bits) - 1, number)) ^ half) - half
    return (number << constant(width - bits, number)) >> constant(width - bits, number)


def _half(bits: Expr) -> Expr:
    return cast(bitcast(cast(bits, "uint16"), "float16"), "float32")


def _on_top(code: Expr, bits: int) -> Expr:
    """The low `bits` of `code` as the top bits of an int16."""
    wide = cast(code, "int16")
    return wide << constant(16 - bits, wide)


def _as_half_fields(top: Expr, exponent_bits: int) -> Expr:
    """A small float's sign, exponent and mantissa in float16's places. Subnormals line up; the bias differs."""
    gap = 5 - exponent_bits
    return (top >> constant(gap, top)) & constant(-0x8000 | (0x7FFF >> gap), top)


def _e4m3(code: Expr) -> Expr:
    # The shift leaves a copy of the sign in the exponent's top bit. Only NaN carries into that bit, and so sets it.
    wide = cast(_signed(code, 8), "int16")
    fields = wide << constant(7, wide)
    return times(_half(fields ^ (fields + constant(0x80, wide)) & constant(0x4000, wide)), 2.0**8)


def _hifloat8(code: Expr, name: Callable[[Expr], Expr] = lambda value: value) -> Expr:
    # It builds a bfloat16. In int32, tensorize would take the comparisons for index arithmetic and break them.
    top = name(_on_top(code, 8))

    def c(number: int) -> Expr:
        return constant(number, top)

    rest = name((top >> c(8)) & c(0x7F))
    # Each prefix starts a range of codes. `aligned` has three mantissa bits, under an exponent of 2 * half values.
    aligned, half = rest, c(0)
    for prefix, exponent_bits, mantissa_bits in reversed(hifloat8.FIELDS[:-1]):
        within = rest >= c(prefix << exponent_bits + mantissa_bits)
        half = select(within, 1 << exponent_bits - 1, half)
        aligned = tirx.Select(within, rest << c(3 - mantissa_bits), aligned) if mantissa_bits < 3 else aligned
    aligned, half = name(aligned), name(half)
    field = name((aligned >> c(3)) & (tirx.max(half * c(2), c(1)) - c(1)))
    normal = (tirx.Select(field < half, half + field, c(0) - field) + c(127)) << c(7) | (aligned & c(7)) << c(4)
    magnitude = tirx.Select(rest < c(8), select(rest == c(0), 0, (rest + c(104)) << c(7)), normal)
    signed = select(rest == c(hifloat8.INFINITY), 0x7F80, magnitude) | top & c(-0x8000)
    return RULES["bfloat16"](select(top == c(-0x8000), 0x7FC0, signed))


def _e8m0(code: Expr) -> Expr:
    # 0x00 is the subnormal 2^-127 and 0xFF is NaN: both set the top bit of the mantissa.
    wide = cast(code, "int32")
    return bitcast(tirx.Select(((wide + 1) & 0xFE) == 0, (wide << 23) | 0x400000, wide << 23), "float32")


RULES: dict[str, Callable[[Expr], Expr]] = {
    "float32": lambda code: bitcast(code, "float32"),
    "float16": _half,
    "bfloat16": lambda code: bitcast(cast(code, "int32") << 16, "float32"),
    "float8_e4m3fn": _e4m3,
    "float8_e5m2": lambda code: _half(_on_top(code, 8)),
    "hifloat8": _hifloat8,
    "float8_e8m0fnu": _e8m0,
    "float4_e2m1fn": lambda code: _half(_as_half_fields(_on_top(code, 4), 2)) * 2.0**14,
    "int8": lambda code: _signed(code, 8),
    "int4": lambda code: _signed(code, 4),
    "packed_scale": lambda word: bitcast(cast(word, "int32") & SCALE_MASK, "float32"),
    "packed_offset": lambda word: _signed(cast(cast(word, "int64") >> 37, "int32"), 9),
}
"""From an element's bits to its exact value, as an integer or a float32. Operand rules ignore any higher bits."""


def value_of(code: Expr, format: str, name: Callable[[Expr], Expr]) -> Expr:
    """The format's rule, with `name` applied to what it uses often: TVM's passes would walk that again at each use."""
    return _hifloat8(code, name) if format == "hifloat8" else RULES[format](code)


GAINS = {f"float32*2^{power}": 2.0**power for power in (-28, -24, -8, 8, 24, 28)}
"""Operand types that hold a multiple of the value. A weight decodes to one with a shift or a product less."""
BYTES = {"int8+128": (1, 128), "int4+8": (1, 8), "fp4*2+12": (2, 12), "fp4*2": (2, 0), "int4*16": (16, 0)}
"""Operand types that hold `gain * value + bias` in a byte, by their gain and bias. A bias makes them unsigned."""
QUARTER = "bfloat16/4"
"""An operand type that holds a quarter of the value. It is the most that one product makes of a subnormal nibble."""
KEPT_GAINS = {QUARTER: 0.25, **{name: gain for name, (gain, _) in BYTES.items()}}
"""Those that stay in a block's sum, until a scale takes them out."""
OPERAND_STORAGE = {
    **dict.fromkeys(("bfloat16", QUARTER), "uint16"),
    **{name: "uint8" if bias else "int8" for name, (_, bias) in BYTES.items()},
    **dict.fromkeys(FP8, "uint8"),
    **dict.fromkeys(GAINS, "float32"),
}
"""Operand types that TVM does not compute in, and the type that carries their bits."""


def operand_storage(operand: str) -> str:
    return OPERAND_STORAGE.get(operand, operand)


def to_operand(value: Expr, operand: str) -> Expr:
    """`value` in an instruction's operand type, which holds it exactly."""
    if operand == "bfloat16":
        return cast(bitcast(cast(value, "float32"), "int32") >> 16, "uint16")
    if operand == QUARTER:
        return to_operand(times(cast(value, "float32"), KEPT_GAINS[QUARTER]), "bfloat16")
    if operand == "int8+128":
        byte = cast(value, "uint8")
        return byte ^ constant(128, byte)
    if operand in BYTES:
        gain, bias = BYTES[operand]
        number = cast(times(value, gain), "int32")
        return cast(number + constant(bias, number) if bias else number, operand_storage(operand))
    if operand in GAINS:
        return times(cast(value, "float32"), GAINS[operand])
    return cast(value, operand)


def from_operand(value: Expr, operand: str, dtype: str) -> Expr:
    """An operand as a number of `dtype`. It keeps a kept gain, and a bias, as it does in the instruction."""
    operand = "bfloat16" if operand == QUARTER else operand
    if operand in GAINS:
        return cast(value * (1 / GAINS[operand]), dtype)
    return cast(RULES[operand](value) if operand in ("bfloat16", *FP8) else value, dtype)


def element(unit: Expr, format: str, position: Expr) -> Expr:
    """The value of the element at `position` along the packed axis, given the storage unit that holds it."""
    if FORMATS[format].per_unit == 2:
        unit = cast(unit, "int32") >> cast(position % 2 * 4, "int32")
    return RULES[format](unit)


def element_as(unit: Expr, format: str, position: Expr, operand: str) -> Expr:
    """`element` as an operand."""
    return unit if operand == format and format in FP8 else to_operand(element(unit, format, position), operand)
