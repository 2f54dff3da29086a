"""What describes a CPU target."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..formats.table import FORMATS, FP8, Format
from ..ir.decode import Expr
from ..ir.matmul import WIDE, Arithmetic, Matmul
from .matrix import MatrixDot
from .vectors import llvm


@dataclass(frozen=True)
class Dot:
    """An instruction that adds `arithmetic.depth` products to each of 16 lanes."""

    name: str
    arithmetic: Arithmetic
    emit: Callable[[Expr, Expr, Expr], Expr]
    """From the accumulators, A's operands (the same in every lane) and B's, to the new accumulators."""
    exact_for: Callable[[Format], bool] = lambda format: True
    suits: Callable[[Matmul], bool] = lambda matmul: True
    wrappers: str = ""
    """LLVM IR for an instruction whose types TVM cannot name."""
    widen: Callable[[Expr], Expr] | None = None
    """Where a column has several sums: from them to their total in int32."""


def fits_bfloat16(format: Format) -> bool:
    return format.bits <= 8 or format.name == "bfloat16"


def _multiply_add(total: Expr, a: Expr, b: Expr) -> Expr:
    return llvm(str(total.ty.dtype), "llvm.fmuladd", a, b, total)


FMA = Dot("fma", Arithmetic("float32", "float32", "float32", 1), _multiply_add)
WIDE_FMA = Dot("fma64", WIDE, _multiply_add)


def for_e4m3(fma: Dot) -> Dot:
    """B keeps the bias of the float16 that it is decoded through, which saves a product, and A is scaled to match."""
    arithmetic = replace(fma.arithmetic, a="float32*2^8", b="float32*2^-8")
    return replace(
        fma, name=f"{fma.name}_e4m3", arithmetic=arithmetic, suits=lambda matmul: matmul.b.format.name == FP8[0]
    )


_FMA_E4M3 = for_e4m3(FMA)

Lookup = Callable[[Expr, np.ndarray], Expr]
"""From lanes with a code in their low bits, and the operand bits of each code, to lanes of operand bits."""


@dataclass(frozen=True, eq=False)
class Cpu:
    name: str
    machine: str
    """The architecture, as `platform.machine()` names it."""
    model: str
    """LLVM's name for the baseline."""
    features: tuple[str, ...] = ()
    """Extensions, in LLVM's names, that the kernels use and the CPU must have."""
    tuning: tuple[str, ...] = ()
    """Further LLVM attributes, which ask nothing of the CPU."""
    vector_bits: int = 128
    registers: int = 16
    dots: tuple[Dot | MatrixDot, ...] = ()
    """Instructions faster than `FMA`, best first."""
    rounding_dots: tuple[Dot | MatrixDot, ...] = ()
    """Those for an A that may be rounded to int8. Without one, it is multiplied as it is."""
    for_one_row: Mapping[Any, Dot] = field(default_factory=dict)
    """For a matrix instruction, one that gives the same bits from the same prepared rows."""
    lookups: dict[tuple[str, str], Lookup] = field(default_factory=dict)
    """By weight format and operand type: a table lookup that beats the format's decode rule."""
    base: Cpu | None = None
    """The target that this one adds nothing to but its dots."""

    def dot_for(self, matmul: Matmul) -> Dot | MatrixDot:
        """The best instruction that multiplies these formats exactly, or that A may be rounded for."""
        for dot in self.rounding_dots if matmul.rounding_block else ():
            if dot.suits(matmul) and dot.exact_for(matmul.b.format):
                return dot
        a = FORMATS["float32"] if matmul.rounded_from else matmul.a  # its scales are folded into it
        return next(
            dot
            for dot in (*self.dots, _FMA_E4M3, FMA)
            if (dot.arithmetic.depth == 1 or not matmul.depth_scale)  # only a float32 can hold a scaled weight
            and dot.suits(matmul)
            and dot.exact_for(a)
            and dot.exact_for(matmul.b.format)
        )

    def adds_nothing_for(self, matmul: Matmul) -> bool:
        """Whether `base` would give the same code."""
        return self.base is not None and self.dot_for(matmul) is self.base.dot_for(matmul)

    @property
    def llvm_options(self) -> dict[str, object]:
        return {
            "kind": "llvm",
            "mtriple": f"{self.machine}-unknown-linux-gnu",
            "mcpu": self.model,
            "mattr": [*(f"+{feature}" for feature in self.features), *self.tuning],
        }
