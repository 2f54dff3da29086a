"""x86-64: AVX2 and AVX-512, with and without their dot products."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import xor

import numpy as np
from tvm import tirx

from ..formats.table import FORMATS, FP4, FP8, Format
from ..ir.decode import BYTES, Expr, constant, select
from ..ir.matmul import Arithmetic, Matmul
from .cpu import FMA, Cpu, Dot, Lookup, fits_bfloat16, for_e4m3
from .vectors import by_register, fenced, llvm, shuffle, vector, view

# TVM widens bfloat16 vectors to float32, so the bits travel as integers and become bfloat only in here.
_DPBF16PS = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define <16 x float> @fmm_dpbf16ps(<16 x float> %total, <32 x i16> %a, <32 x i16> %b) alwaysinline {
  %x = bitcast <32 x i16> %a to <32 x bfloat>
  %w = bitcast <32 x i16> %b to <32 x bfloat>
  %sum = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %total, <32 x bfloat> %w, <32 x bfloat> %x)
  ret <16 x float> %sum
}
"""

BF16_DOT = Dot(
    "vdpbf16ps",
    Arithmetic("bfloat16", "bfloat16", "float32", 2),
    lambda total, a, b: tirx.call_pure_extern("float32x16", "fmm_dpbf16ps", total, a, b),
    exact_for=fits_bfloat16,
    wrappers=_DPBF16PS,
)


def _is_integer(format: Format) -> bool:
    return format.integer


def _only(name: str) -> Callable[[Format], bool]:
    return lambda format: format.name == name


_NIBBLES = {"int4": "int4+8", FP4: "fp4*2+12"}
"""The unsigned byte that each 4-bit format becomes."""


def _vpdpbusd(width: int, operand: str = "int8+128", takes: Callable[[Format], bool] = _is_integer) -> Dot:
    """Its first bytes are unsigned, so B comes with a bias, which the definition takes off again."""

    def instruction(total: Expr, a: Expr, b: Expr) -> Expr:
        return llvm(str(total.ty.dtype), f"llvm.x86.avx512.vpdpbusd.{width}", total, b, a)

    arithmetic = Arithmetic("int8", operand, "int32", 4)
    return Dot(f"vpdpbusd{width}.{operand}", arithmetic, partial(by_register, width, instruction), takes)


def _pairwise(width: int, a: Expr, b: Expr) -> Expr:
    return llvm(f"int32x{width // 32}", f"llvm.x86.{'avx512.pmaddw.d.512' if width == 512 else 'avx2.pmadd.wd'}", a, b)


def _adding(width: int, dtype: str, products: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr, Expr], Expr]:
    """Left to itself, LLVM would add up integers as a tree, and spill its branches."""
    return partial(by_register, width, lambda total, a, b: fenced(total + products(a, b), dtype))


def _vpmaddwd(width: int) -> Dot:
    """Half the rate of vpmaddubsw, whose 16-bit sums would saturate on bytes."""
    emit = _adding(width, "int32", partial(_pairwise, width))
    return Dot(f"vpmaddwd{width}", Arithmetic("int16", "int16", "int32", 2), emit, _is_integer)


def _vpmaddubsw(width: int, name: str) -> Dot:
    """For 4-bit weights, of which each 16-bit sum has room for half a block's products."""
    intrinsic = "llvm.x86.avx512.pmaddubs.w.512" if width == 512 else "llvm.x86.avx2.pmadd.ub.sw"
    gain, largest = BYTES[_NIBBLES[name]][0], np.abs(FORMATS[name].values).max()
    arithmetic = Arithmetic(
        "int8", _NIBBLES[name], "int16", 4, longest=int(2 * 32767 / (127 * gain * largest)) // 32 * 32
    )
    emit = _adding(width, "int16", lambda a, b: llvm(f"int16x{width // 16}", intrinsic, b, a))
    widen = partial(by_register, width, lambda sums: _pairwise(width, sums, constant(1, sums)))
    return Dot(f"vpmaddubsw{width}.{name}", arithmetic, emit, _only(name), widen=widen)


def _integer_dots(width: int) -> tuple[Dot, ...]:
    return *(_vpmaddubsw(width, name) for name in _NIBBLES), _vpmaddwd(width)


def _vnni_dots(width: int) -> tuple[Dot, ...]:
    return *(_vpdpbusd(width, operand, _only(name)) for name, operand in _NIBBLES.items()), _vpdpbusd(width)


def _vpermi2b(codes: Expr, table: np.ndarray) -> Expr:
    first, second = (vector(half, "uint8") for half in np.split(table, 2))
    return llvm("uint8x64", "llvm.x86.avx512.vpermi2var.qi.512", first, codes, second)


def _eight_vpshufb(width: int, codes: Expr, table: np.ndarray) -> Expr:
    """The same, 16 entries at a time. Each gives zero for a code past its own, or else its change to the next."""
    rows, magnitude = table.reshape(8, 16), codes & constant(0x7F, codes)
    changes = rows ^ np.vstack([rows[1:], 0 * rows[:1]])
    return reduce(xor, (_vpshufb(width, magnitude + constant(0x70 - 16 * i, codes), changes[i]) for i in range(8)))


def _by_magnitude(lookup: Lookup, codes: Expr, table: np.ndarray) -> Expr:
    """From 64 codes of an 8-bit float. Each byte of a magnitude is looked up in 128 entries, and the sign is copied."""

    def byte(shift: int) -> Expr:
        return lookup(codes, table[:128] >> shift & 0xFF)

    low, high = byte(0), byte(8) | codes & constant(0x80, codes)
    if table[0x80] != 0x8000:  # HiFloat8 has NaN where the others have minus zero
        is_nan = codes == constant(0x80, codes)
        low, high = (select(is_nan, int(table[0x80]) >> shift & 0xFF, b) for shift, b in ((0, low), (8, high)))
    return view(shuffle([low, high], (place // 2 + place % 2 * 64 for place in range(128))), "uint16")


def _vpermw(codes: Expr, table: np.ndarray) -> Expr:
    # The instruction reads five bits of each index, so the table stands twice.
    return llvm("uint16x32", "llvm.x86.avx512.permvar.hi.512", vector(np.tile(table, 2), "uint16"), codes)


def _vpermd(codes: Expr, table: np.ndarray) -> Expr:
    return llvm("uint32x16", "llvm.x86.avx512.permvar.si.512", vector(table, "uint32"), codes)


def _vpshufb(width: int, codes: Expr, table: np.ndarray) -> Expr:
    """It reads the low four bits of a code, and gives zero if the top one is set."""
    name = "llvm.x86.avx512.pshuf.b.512" if width == 512 else "llvm.x86.avx2.pshuf.b"
    repeated = vector(np.tile(table, width // 128), "uint8")
    return by_register(width, lambda part: llvm(f"uint8x{width // 8}", name, repeated, part), codes)


def _byte_lookups(width: int) -> dict[tuple[str, str], Lookup]:
    return {
        (FP4, "int8"): lambda codes, table: _vpshufb(width, codes & constant(15, codes), table),
        ("hifloat8", "bfloat16"): partial(_by_magnitude, partial(_eight_vpshufb, width)),
    }


_LONG_FMA = replace(FMA, name="fma256", arithmetic=replace(FMA.arithmetic, longest=256))
"""A block's end costs as much as four of its steps, and AVX2's narrow strips leave room in the cache for long ones."""


def _fma_on_top(bits: int) -> Dot:
    """B is converted from the top of a word, which saves it a shift, and A is scaled down to match."""

    def gains(matmul: Matmul) -> bool:
        # Bytes that are not transposed are widened as they are loaded.
        return matmul.b.format.finite and matmul.b.format.bits == bits and (bits < 8 or matmul.b.transposed)

    arithmetic = replace(_LONG_FMA.arithmetic, a=f"float32*2^{bits - 32}", b=f"float32*2^{32 - bits}")
    return replace(FMA, name=f"fma_on_top{bits}", arithmetic=arithmetic, suits=gains)


_FLOAT_DOTS = _fma_on_top(4), _fma_on_top(8), for_e4m3(_LONG_FMA), _LONG_FMA
AVX2 = Cpu(
    "x86-64-v3",
    machine="x86_64",
    model="x86-64-v3",
    features=("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"),
    vector_bits=256,
    dots=(_vpmaddwd(256), *_FLOAT_DOTS),
    rounding_dots=_integer_dots(256),
    lookups=_byte_lookups(256),
)
AVX512 = Cpu(
    "x86-64-v4",
    machine="x86_64",
    model="x86-64-v4",
    features=(*AVX2.features, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    tuning=("-prefer-256-bit",),
    vector_bits=512,
    registers=32,
    dots=(_vpmaddwd(512),),
    rounding_dots=_integer_dots(512),
    lookups={("int4", "float32"): _vpermd, (FP4, "float32"): _vpermd, **_byte_lookups(512)},
)
AVX2_VNNI = replace(
    AVX2,
    name="x86-64-v3-vnni",
    features=(*AVX2.features, "avxvnni"),
    dots=(_vpdpbusd(256), *_FLOAT_DOTS),
    rounding_dots=_vnni_dots(256),
    base=AVX2,
)
AVX512_VNNI = replace(
    AVX512,
    name="x86-64-v4-vnni",
    features=(*AVX512.features, "avx512vnni"),
    dots=(_vpdpbusd(512),),
    rounding_dots=_vnni_dots(512),
    base=AVX512,
)
AVX512_BF16 = replace(
    AVX512_VNNI,
    name="x86-64-v4-bf16",
    base=None,
    features=(*AVX512_VNNI.features, "avx512vbmi", "avx512bf16"),
    dots=(*AVX512_VNNI.dots, BF16_DOT),
    lookups={
        **AVX512.lookups,
        **{(name, "bfloat16"): _vpermw for name in ("int4", FP4)},
        **{(name, "bfloat16"): partial(_by_magnitude, _vpermi2b) for name in (*FP8, "hifloat8")},
    },
)

TARGETS = (AVX512_BF16, AVX512_VNNI, AVX512, AVX2_VNNI, AVX2)
