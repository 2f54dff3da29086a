"""The one computation that every mode of every operator is, described as data.

    total[i, j] = sum over k-blocks b of  column_scale[b, j] * row_scale[i, b] * dot_b(A[i, :], B[:, j] + offset[b, j])
    y[i, j]     = round(epilogue((total[i, j] + bias[j]) * row_factor[i] * column_factor[j]))

A factor that a mode lacks is None.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod

from tvm import te

from ..formats.formula import Formula, parse
from ..formats.table import FORMATS, Format, cdiv
from .decode import Expr, size_of
from .layout import WeightLayout

_WORDS = {"packed_scale": "uint64", "packed_offset": "uint64", "index": "uint32"}


def _storage(rule: str) -> str:
    return _WORDS.get(rule) or FORMATS[rule].storage


@dataclass(frozen=True)
class Factor:
    """A scale, offset, bias or order: the argument that holds it, and where."""

    argument: str
    rule: str
    """Its key in `decode.RULES`, or "index"."""
    size: Expr
    """Elements in the argument."""
    index: Callable[[Expr, Expr], Expr]
    """From a position along k, and a row or column, to the index of the element."""
    shard_size: Expr = None
    """For a factor that is gathered with A, the elements from each rank."""

    @property
    def storage(self) -> str:
        return _storage(self.rule)

    @staticmethod
    def per_column(argument: str, rule: str | None, n: int) -> Factor | None:
        return Factor(argument, rule, n, lambda depth, j: j) if rule else None

    @staticmethod
    def per_block(argument: str, rule: str, k: int, n: int, side: int) -> Factor:
        across = cdiv(n, side)
        return Factor(argument, rule, cdiv(k, side) * across, lambda depth, j: depth // side * across + j // side)


@dataclass(frozen=True)
class Operand:
    """An array that an epilogue reads."""

    argument: str
    rule: str
    """Its key in `decode.RULES`."""
    width: int
    """1, or n if it has a value for each column."""
    by_row: bool = False

    @property
    def storage(self) -> str:
        return _storage(self.rule)


@dataclass(frozen=True)
class Epilogue:
    formula: Formula = field(default_factory=lambda: parse("t0"))
    halves: int = 1
    """With 2, B has 2n columns, and y[i, j] is made of the totals of columns j and n + j."""
    operands: tuple[Operand, ...] = ()


@dataclass(frozen=True)
class Experts:
    count: int
    dtype: str
    """Of the argument `counts`, which has each one's number of rows."""


@dataclass(frozen=True)
class Ranks:
    """The sizes of a collective, as variables."""

    count: Expr
    rows: Expr
    """On each rank."""

    @staticmethod
    def variables() -> Ranks:
        return Ranks(te.var("ranks", "int64"), te.var("shard_rows", "int64"))


@dataclass(frozen=True)
class Reduction:
    """What follows the matmul where each rank has a part of k: y = round(epilogue(the sum of their results + bias))."""

    scatter: bool
    """Whether each rank gets only its share of the rows."""
    out: Format
    bias: Factor | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)


@dataclass(frozen=True)
class Matmul:
    a: Format
    b: WeightLayout
    out: Format
    group: int = 0
    """How many steps along k share their scales; 0 for all."""
    row_scale: Factor | None = None
    column_scale: Factor | None = None
    offset: Factor | None = None
    depth_scale: Factor | None = None
    depth_offset: Factor | None = None
    """B is (B + depth_offset) * depth_scale, where those change at every k, but not within a panel of columns."""
    bias: Factor | None = None
    row_factor: Factor | None = None
    column_factor: Factor | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)
    order: Factor | None = None
    """If set, A[i, p] is x[i, order[p]]."""
    ranks: Ranks | None = None
    """Set for a collective. Unless there is a `reduction`, A is the AllGather of each rank's rows."""
    reduction: Reduction | None = None
    rounded_from: Format | None = None
    """If set, each rank first rounds its rows from that format to A and `row_scale`, in `rounding_block`s."""
    experts: Experts | None = None
    """Set if there are several B, each with its own factors and its own run of rows."""
    fast_accumulate: bool = False
    """Whether a block's sum may keep fewer bits than a float32."""
    rounding_block: int = 0
    """If set, a target may round A to int8, with a scale for each so many k of a row."""

    @property
    def k(self) -> int:
        return self.b.k

    @property
    def n(self) -> int:
        """The columns of y."""
        return self.b.n // self.halves

    @property
    def halves(self) -> int:
        return self.epilogue.halves

    @property
    def factors(self) -> dict[str, Factor]:
        """By argument."""
        return {factor.argument: factor for factor in vars(self).values() if isinstance(factor, Factor)}

    @property
    def arguments(self) -> tuple[str, ...]:
        operands = dict.fromkeys(each.argument for each in self.epilogue.operands)
        return "x", "w", *self.factors, *["counts"] * bool(self.experts), *operands, "y"

    @property
    def expert_bytes(self) -> dict[str, int]:
        """For each argument of which an expert has its own."""
        factors = {name: factor.size * size_of(factor.storage) for name, factor in self.factors.items()}
        return {"w": prod(self.b.shape) * size_of(self.b.format.storage)} | factors

    @property
    def row_bytes(self) -> dict[str, int]:
        """For each argument that has a row for each of y's."""
        operands = {each.argument: each.width * size_of(each.storage) for each in self.epilogue.operands if each.by_row}
        return {"x": self.row_units * size_of(self.a.storage), "y": self.n * size_of(self.out.storage)} | operands

    @property
    def row_units(self) -> int:
        """Storage units in one row of A."""
        return cdiv(self.k, self.a.per_unit)


@dataclass(frozen=True)
class Arithmetic:
    """The types that an instruction multiplies and sums. With the `Matmul`, this alone fixes a result's bits."""

    a: str
    b: str
    accumulator: str
    depth: int
    """Products that one lane sums in one instruction."""
    longest: int = 0
    """The most k in a block; 0 for 128 instructions, whose int32 sum is exact as a float32 too."""
    reach: int = 0
    """The k that a matrix instruction takes in one step; 0 for one that takes vectors."""

    @property
    def real(self) -> str:
        """The type of the scales and the total."""
        return "float64" if self.accumulator == "float64" else "float32"

    @property
    def ways(self) -> int:
        """The sums that a column has. Each takes its share of an instruction's products, and they fill 32 bits."""
        return 2 if self.accumulator == "int16" else 1

    def reading(self, layout: WeightLayout, in_order: bool = False) -> WeightLayout:
        """`layout` as this instruction takes it."""
        any_order = layout.transposed and self.accumulator.startswith("int") and not in_order
        spread = layout.side_by_side // min(self.depth, 4) if any_order else 1
        return replace(layout, depth=self.depth, reach=self.reach, spread=spread)

    def rounds(self, matmul: Matmul) -> bool:
        return matmul.rounding_block > 0 and self.accumulator.startswith("int")

    def block(self, matmul: Matmul) -> int:
        """The k of one block."""
        longest, group = (
            self.longest or 128 * self.depth,
            matmul.rounding_block if self.rounds(matmul) else matmul.group,
        )
        if group == 0 or group >= matmul.k:
            return min(longest, cdiv(matmul.k, 32) * 32)
        return max(size for size in range(32, longest + 1, 32) if group % size == 0)


WIDE = Arithmetic("float64", "float64", "float64", 1)
"""For rows where float32 overflows on the way to a result that it can hold."""
