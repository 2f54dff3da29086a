"""What a schedule may choose. None of it changes a result's bits."""

from dataclasses import dataclass, field

from ..signatures.all_gather import Gathering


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


@dataclass(frozen=True)
class Schedule:
    tilings: tuple[Tiling, ...]
    """In order of `up_to`; the last serves any number of rows."""
    gathering: Gathering = field(default_factory=Gathering)
