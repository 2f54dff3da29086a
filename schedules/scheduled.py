"""A scheduled function, with what TVM's schedule primitives cannot say about its loops."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from ..ir.decode import Expr
from ..ir.tensors import PrimFunc

Var = Any

STAGE = "fractalmm.stage"
"""The key of the annotation by which passes find a stage's buffer. TVM renames buffers, and replaces them."""
SUMS = "total"
"""The stage that holds a task's sums."""


@dataclass(frozen=True)
class Prefetch:
    """`count` cache lines of an argument. `byte` gives the offset of each from its number."""

    argument: str
    count: Expr
    byte: Callable[[Expr], Expr]


@dataclass(frozen=True)
class ByRow:
    """A nest over all of a task's sums. Each register tile does its own share, while that is in the nearest cache."""

    row: Var
    others: dict[Var, Expr]
    """The loops that become one iteration, and which."""
    when: Expr
    inside: Expr = None
    """Unless this fails, the tile is within the bounds that the nest checks."""


@dataclass(frozen=True)
class RowTile:
    """A loop over register tiles, which share their rows evenly: a tile of one row would run at a fraction
    of the speed, waiting on its own sums."""

    loop: Var
    height: Expr
    shorter: Expr
    """How many tiles have one row less than `height`. They come first, where decoding fills their idle cycles."""
    row_loops: list[Var]
    padded_height: int
    heights: range | None
    """The numbers of rows that a tile can have, if each needs code of its own."""
    before: ByRow
    after: ByRow

    @property
    def first_row(self) -> Expr:
        return self.loop * (self.height - 1) + tirx.max(self.loop - self.shorter, 0)

    @property
    def own_rows(self) -> Expr:
        return self.height - (self.loop < self.shorter).astype("int64")


@dataclass(frozen=True)
class Overlap:
    """A producer's loop that runs within the first register tile's, on the units which that leaves idle."""

    producer: Var
    consumer: Var
    iteration: Expr
    """The producer's iteration that an iteration of `consumer` needs."""
    through_memory: bool
    """Whether the consumer loads what is produced. With few registers, LLVM would keep it in them and spill sums."""
    repeats_last: bool = False
    """Whether the last is produced twice, to save a branch. In an unrolled loop, that would make LLVM spill sums."""


@dataclass(frozen=True)
class RowBlocks:
    """Blocks of rows that start `height` apart. The schedule has `padded_count` of them, `padded_height` apart."""

    number: Expr
    """Which one a task has."""
    padded_height: int
    padded_count: Expr
    height: Var
    first_row: Var


@dataclass(frozen=True)
class Cut:
    """Tasks whose size is chosen at the call, by the number of threads."""

    values: dict[Var, Expr]
    """What to compute, in order, before the tasks start. The fields below may use these."""
    tasks: Expr
    row_blocks: RowBlocks | None
    strip: Var
    pieces: Expr
    """How many threads may share a task's loop over `strip`."""
    own_strips: tuple[Var, Var]
    """The first of a piece's, and the one after its last."""


@dataclass
class Scheduled:
    """TVM tensorizes only whole tiles, so extents are padded. `codegen.loops` then keeps the loops off the padding.

    A loop is given by its variable, and a buffer by the `STAGE` annotation of the block that writes it.
    """

    func: PrimFunc
    task: Var
    """The parallel loop."""
    work: Expr
    """Roughly the cycles that one core needs, which decides how many are worth waking."""
    limits: dict[Var, Expr] = field(default_factory=dict)
    """The loops that may stop early, and after how many iterations."""
    row_tile: RowTile | None = None
    overlaps: list[Overlap] = field(default_factory=list)
    prefetches: list[tuple[Var, Prefetch]] = field(default_factory=list)
    """What to fetch at the top of each iteration of a loop."""
    per_task: dict[Var, Expr] = field(default_factory=dict)
    """Values to compute once in each task. LLVM would not move a division out of a loop."""
    in_memory: dict[Var, str] = field(default_factory=dict)
    """Buffers that LLVM must not move to registers for the length of a loop: it would only spill them."""
    aligned: list[str] = field(default_factory=list)
    """Buffers that are too large for registers, and should start at a cache line."""
    places: dict[str, Callable[..., Expr]] = field(default_factory=dict)
    """Matrices with a layout of their own: from an element's indices to its offset."""
    unrolled: dict[Var, int] = field(default_factory=dict)
    """Loops that run this many iterations in one, where that divides their extent."""
    cut: Cut | None = None
    around_task: tuple[Any, Any] | None = None
    """Statements that begin and end each task. They may use `per_task`."""
    usual_extents: dict[Var, int] = field(default_factory=dict)
    """What these parameters mostly are. Their edges then get a narrower vector, and no scalar loop."""
