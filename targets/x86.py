"""x86-64: AVX2, AVX-512, and AVX-512 with BF16."""

from dataclasses import replace

import numpy as np
from tvm import tirx

from ..formats.table import FP4
from ..ir.decode import Expr
from ..ir.matmul import Arithmetic
from .cpu import Cpu, Dot
from .vectors import by_register, llvm, vector, view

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
    exact_for=lambda format: format.bits <= 8 or format.name == "bfloat16",
    wrappers=_DPBF16PS,
)


def _vpermw(codes: Expr, table: np.ndarray) -> Expr:
    # The instruction reads five bits of each index, so the table stands twice.
    return llvm("uint16x32", "llvm.x86.avx512.permvar.hi.512", vector(np.tile(table, 2), "uint16"), codes)


def _vpermd(codes: Expr, table: np.ndarray) -> Expr:
    return llvm("uint32x16", "llvm.x86.avx512.permvar.si.512", vector(table, "uint32"), codes)


def _vpermd_signed(codes: Expr, table: np.ndarray) -> Expr:
    """Eight magnitudes by lookup. XOR with the code brings in its sign; the table undoes its other three bits."""
    magnitudes = vector(table[:8] ^ (np.arange(8, dtype=np.uint32) << 28), "uint32")
    found = by_register(256, lambda part: llvm("uint32x8", "llvm.x86.avx2.permd", magnitudes, part), codes)
    return view(view(found, "int32") ^ (view(codes, "int32") << 28), "uint32")


AVX2 = Cpu(
    "x86-64-v3",
    machine="x86_64",
    model="x86-64-v3",
    features=("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"),
    vector_bits=256,
    lookups={(FP4, "float32"): _vpermd_signed},
)
AVX512 = Cpu(
    "x86-64-v4",
    machine="x86_64",
    model="x86-64-v4",
    features=(*AVX2.features, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    tuning=("-prefer-256-bit",),
    vector_bits=512,
    registers=32,
    lookups={("int4", "float32"): _vpermd, (FP4, "float32"): _vpermd},
)
AVX512_BF16 = replace(
    AVX512,
    name="x86-64-v4-bf16",
    features=(*AVX512.features, "avx512vbmi", "avx512vnni", "avx512bf16"),
    dots=(BF16_DOT,),
    lookups={**AVX512.lookups, ("int4", "bfloat16"): _vpermw, (FP4, "bfloat16"): _vpermw},
)

TARGETS = (AVX512_BF16, AVX512, AVX2)
