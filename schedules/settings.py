"""What a schedule may choose. None of it changes a result's bits."""

from dataclasses import dataclass, field

from .. import checks
from ..errors import ArgumentError
from ..ir.layout import PANEL
from ..signatures.all_gather import Gathering

# A task's tiles are on its thread's stack.
_RANGES = {
    "up_to": (0, checks.MAX_EXTENT),
    "rows": (1, 16),
    "panels": (1, 8),
    "blocks": (1, 16),
    "row_tiles": (1, 512),
    "strips": (1, 32),
    "lookahead": (0, checks.MAX_EXTENT),
}
_MOST_SUMS = 1 << 17
_MOST_CHUNK = 256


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
    """Whether prefetches are issued once a block, which takes fewer instructions, or evenly at every step."""

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            checks.integer(name, getattr(self, name), least, most)
        checks.integer("the number of sums in a task", self.task_rows * self.task_columns, 1, _MOST_SUMS)
        checks.integer("blocks * panels * strips", self.blocks * self.panels * self.strips, 1, _MOST_CHUNK)

    @property
    def task_rows(self) -> int:
        return self.rows * self.row_tiles

    @property
    def task_columns(self) -> int:
        return PANEL * self.panels * self.strips


@dataclass(frozen=True)
class Schedule:
    tilings: tuple[Tiling, ...]
    """In order of `up_to`; the last serves any number of rows."""
    gathering: Gathering = field(default_factory=Gathering)

    def __post_init__(self) -> None:
        *limited, last = [tiling.up_to for tiling in self.tilings] or [-1]
        if last != 0 or limited != sorted(set(limited) - {0}):
            raise ArgumentError(
                f"the tilings serve up to {[*limited, last]} rows, but those must rise, and end with 0."
            )
