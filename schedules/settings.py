"""What a schedule may choose. None of it changes a result's bits."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from .. import checks
from ..errors import ArgumentError
from ..ir.layout import PANEL
from ..runtime.communicators.gathering import Gathering

# A task's tiles are on its thread's stack.
_RANGES = {
    "up_to": (0, checks.MAX_EXTENT),
    "rows": (1, 32),
    "panels": (1, 8),
    "blocks": (1, 16),
    "row_tiles": (1, 512),
    "strips": (1, 256),
    "lookahead": (0, checks.MAX_EXTENT),
    "unroll": (1, 8),
}
TALLEST_TILE = _RANGES["rows"][1]
MOST_STRIPS = _RANGES["strips"][1]
MOST_SUMS = 1 << 17
MOST_CHUNK = 512


@dataclass(frozen=True)
class Tiling:
    """One loop nest. From the outside in: tasks, chunks of k, strips of columns, register tiles."""

    up_to: int
    """It serves calls of at most this many rows; 0 for any number."""
    rows: int
    """Rows of a register tile."""
    panels: int
    """Panels of 16 columns in a register tile, and so in a strip."""
    blocks: int = 1
    """Blocks of k in a chunk."""
    row_tiles: int = 1
    """Register tiles down a task."""
    strips: int = 1
    """Strips across a task."""
    lookahead: int = 1
    """Chunks of weights that are prefetched, in memory order, while as many are multiplied; 0 for none."""
    buffered: bool = False
    """Whether the first tile of a strip keeps the weights that it decodes for the others, or each decodes its own."""
    bursts: bool = False
    """Whether prefetches are issued once a register tile, which takes fewer instructions, or evenly at every step."""
    unroll: int = 1
    """Steps of k in the body of the innermost loop."""
    sideways: bool = False
    """Whether a strip prefetches the next one's share of its chunk, and not later chunks. It suits wide tasks, where
    storage runs across the columns."""

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            checks.integer(name, getattr(self, name), least, most)
        for name in ("buffered", "bursts", "sideways"):
            checks.flag(name, getattr(self, name))
        checks.integer("the number of sums in a task", self.task_rows * self.task_columns, 1, MOST_SUMS)
        checks.integer("blocks * panels * strips", self.blocks * self.panels * self.strips, 1, MOST_CHUNK)

    @property
    def task_rows(self) -> int:
        return self.rows * self.row_tiles

    @property
    def task_columns(self) -> int:
        return PANEL * self.panels * self.strips


@dataclass(frozen=True)
class Override:
    """A tiling for calls of `first` to `tiling.up_to` rows."""

    first: int
    tiling: Any

    def __post_init__(self) -> None:
        checks.integer("the first number of rows", self.first, 1, self.tiling.up_to or checks.MAX_EXTENT)


@dataclass(frozen=True)
class Schedule:
    tilings: tuple[Any, ...]
    """In order of `up_to`; the last serves any number of rows."""
    gathering: Gathering = field(default_factory=Gathering)

    def __post_init__(self) -> None:
        if not isinstance(self.tilings, tuple | list) or not all(hasattr(each, "up_to") for each in self.tilings):
            raise ArgumentError(f"tilings is {self.tilings!r}, but must be a tuple of Tiling or of GpuTiling.")
        if not isinstance(self.gathering, Gathering):
            raise ArgumentError(f"gathering is a {type(self.gathering).__name__}, but must be a Gathering.")
        vars(self).update(tilings=tuple(self.tilings))
        *limited, last = [tiling.up_to for tiling in self.tilings] or [-1]
        if last != 0 or limited != sorted(set(limited) - {0}):
            raise ArgumentError(
                f"the tilings serve up to {[*limited, last]} rows, but those must rise, and end with 0."
            )

    def tiling_for(self, rows: int) -> Any:
        return next(tiling for tiling in self.tilings if rows <= (tiling.up_to or rows))

    def pieces(self, first: int = 1, last: int = 0) -> list[Override]:
        """What serves calls of `first` to `last` rows; 0 for any number."""
        found: list[Override] = []
        for tiling in self.tilings:
            if last and not 0 < tiling.up_to < last:
                return [*found, Override(first, replace(tiling, up_to=last))]
            if first <= (tiling.up_to or first):
                found.append(Override(first, tiling))
                first = tiling.up_to + 1
        return found

    def with_changes(self, changes: Iterable[Override | Gathering]) -> Schedule:
        """Later changes lie over earlier ones."""
        schedule = self
        for change in changes:
            schedule = replace(schedule, gathering=change) if isinstance(change, Gathering) else schedule._under(change)
        return schedule

    def _under(self, override: Override) -> Schedule:
        before, last = override.first - 1, override.tiling.up_to
        below, above = self.pieces(1, before) if before else [], self.pieces(last + 1) if last else []
        pieces = [piece.tiling for piece in (*below, override, *above)]
        distinct = [one for one, following in pairwise(pieces) if replace(one, up_to=following.up_to) != following]
        return replace(self, tilings=(*distinct, pieces[-1]))
