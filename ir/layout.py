"""Where the elements of B lie: FRACTAL_NZ or ND, transposed or not."""

from dataclasses import dataclass

from ..formats.table import TILE_HEIGHT, Format, cdiv, round_up
from .decode import Expr

PANEL = 16
"""Columns in a panel: one float32 each fills the widest vector."""


@dataclass(frozen=True)
class WeightLayout:
    """Storage seen as (tiles, lines, units). A line is a row of B, or a column if B is transposed.

    FRACTAL_NZ cuts each line into tiles of C0 elements. ND is the case of one tile as wide as the line.
    """

    format: Format
    k: int
    n: int
    nz: bool = True
    transposed: bool = False
    depth: int = 1
    """How many of a column's elements an instruction takes side by side."""
    reach: int = 0
    """The k that it multiplies at once, if that can be more than a step."""
    spread: int = 1
    """How far apart along k its side-by-side elements are. See `depth_at`."""

    def orient(self, depth: Expr, column: Expr) -> tuple[Expr, Expr]:
        """Which of a position along k and a column picks the line, and which runs along it."""
        return (column, depth) if self.transposed else (depth, column)

    @property
    def along_k(self) -> bool:
        """Whether long contiguous runs of storage go along k, and not across the columns."""
        return self.nz != self.transposed

    @property
    def shape(self) -> tuple[int, int, int]:
        lines, length = self.orient(self.k, self.n)
        if not self.nz:
            return 1, lines, cdiv(length, self.format.per_unit)
        width = self.format.tile_width
        return cdiv(length, width), round_up(lines, TILE_HEIGHT), width // self.format.per_unit

    @property
    def step(self) -> int:
        """The k of a step: how much of a panel is read from storage at once."""
        return self.format.tile_width if self.transposed else max(4, self.depth)

    @property
    def part(self) -> int:
        """The k of a part of a step: how much of a panel is decoded at once."""
        return max(4, self.side_by_side, self.depth)

    @property
    def side_by_side(self) -> int:
        """How many of a column's elements lie together when they are decoded.

        A step of transposed storage is first transposed back in 32-bit words, so each line has a word of every column.
        """
        return 32 // self.format.bits if self.transposed else 1

    def depth_at(self, position: Expr) -> Expr:
        """The k of the product at `position` in a sum.

        Integer sums are exact in any order. So an instruction can take the elements of a transposed word that are
        already in its lanes, such as every byte's low nibble, and A is put in that order instead.
        """
        if self.spread == 1:
            return position
        word, lanes = self.side_by_side, self.side_by_side // self.spread
        return position // word * word + position % lanes * self.spread + position % word // lanes

    @property
    def panel_units(self) -> int:
        """The storage units of one line of a panel, as it is decoded."""
        return PANEL * self.side_by_side // self.format.per_unit

    @property
    def in_whole_steps(self) -> bool:
        """Whether every step of every panel can be read in place and whole.

        The loops stop after the last part that has any k, and its padding is multiplied by zero, so must be finite.
        """
        if not self.format.finite and self.k % max(self.part, self.reach):
            return False
        return self.nz or (self.k % self.step == 0 and self.n % PANEL == 0)

    def step_origin(self, step: Expr, panel: Expr, tiled: bool) -> tuple[Expr, Expr, Expr]:
        """The (tile, line, unit) of the first element of a step of a panel, in storage that is `tiled` or is not."""
        line, position = self.orient(step * self.step, panel * PANEL)
        if not tiled:
            return 0, line, position // self.format.per_unit
        if self.transposed:
            return step, line, 0
        panels = self.format.tile_width // PANEL
        return panel // panels, line, panel % panels * (PANEL // self.format.per_unit)
