"""How a collective's rows travel."""

from dataclasses import dataclass

from ... import checks
from ...formats.table import cdiv


@dataclass(frozen=True)
class Gathering:
    """The part of a schedule that says how a collective's rows travel. If all ranks overlap, they follow rank 0's.

    Args:
        overlap_from: From this many rows a rank, they travel in chunks while the arithmetic goes on.
        chunk_rows: The fewest rows in a chunk.
        most_chunks: The most chunks from a rank.
    """

    overlap_from: int = 64
    """With fewer rows on a rank, there is one transfer and one matmul, which reads x2 only once."""
    chunk_rows: int = 32
    """The fewest rows in a chunk: x2 is read and decoded again for each."""
    most_chunks: int = 16
    """On a slow link, the last chunk's arithmetic is all that is not hidden."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checks.integer(name, value, 1)

    def rows_per_chunk(self, m: int, ranks: int) -> int:
        """0 for no overlap."""
        if ranks == 1 or m < self.overlap_from:
            return 0
        return int(cdiv(m, max(1, min(m // self.chunk_rows, self.most_chunks))))
