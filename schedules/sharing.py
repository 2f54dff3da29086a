"""How finely a call's tasks are cut, so that any number of threads get even shares."""

from tvm import tirx

from ..formats.table import cdiv, round_up
from ..ir.decode import Expr
from ..ir.definition import Definition
from ..ir.layout import PANEL
from ..ir.tensors import index
from .settings import Tiling

PIECES_PER_WORKER = 8
"""The last worker to finish is at most one piece behind the mean."""
_FEWEST_ROWS = 32
"""Each task decodes its weights anew, which takes as long as multiplying a few rows."""


def divided_up(a: Expr, b: Expr) -> Expr:
    """For a divisor that is known only at the call. TVM's own takes minutes to lower, where several are nested."""
    return tirx.truncdiv(a + b - 1, b)


def cycles(definition: Definition, rows: Expr) -> Expr:
    """Roughly what one core needs: two instructions a cycle, and reading a weight costs as much as four rows."""
    matmul = definition.matmul
    return (rows + 4) * index(matmul.k * matmul.b.n // (2 * PANEL * definition.arithmetic.depth))


def most_pieces(definition: Definition, tiling: Tiling) -> int:
    """A piece is some of a task's strips. Where memory is the limit, threads should not share its cache lines."""
    layout = definition.matmul.b
    if tiling.buffered or layout.transposed:
        return tiling.strips
    return max(1, min(tiling.strips, tiling.task_columns // layout.format.tile_width))


def cuts_rows(tiling: Tiling) -> bool:
    return tiling.row_tiles > 1 and tiling.task_rows >= 2 * _FEWEST_ROWS


def task_rows(definition: Definition, tiling: Tiling, rows: Expr, workers: Expr) -> Expr:
    """An even share of the rows. It is under the tiling's only where the columns are too few for the workers."""
    across = cdiv(definition.matmul.n, tiling.task_columns // most_pieces(definition, tiling))
    wanted = tirx.min(cdiv(workers * PIECES_PER_WORKER, across), rows // _FEWEST_ROWS)
    down = tirx.max(cdiv(rows, tiling.task_rows), tirx.Select(workers == 1, index(1), wanted))
    return round_up(divided_up(rows, down), tiling.rows)


def pieces(definition: Definition, tiling: Tiling, rows: Expr, workers: Expr, height: Expr) -> Expr:
    """Into how many pieces to cut each task of `height` rows. Whole tasks are the fastest, so as few as will do."""
    n, most, height = definition.matmul.n, most_pieces(definition, tiling), tirx.min(rows, height)
    tasks = divided_up(rows, height) * cdiv(n, tiling.task_columns)
    unit = tiling.task_columns // most
    widest = tirx.truncdiv(rows * n, height * workers * PIECES_PER_WORKER * unit)
    small = divided_up(index(most), tirx.max(widest, index(1)))
    # If the workers get equally many pieces, each has one run of neighbouring units, however large the pieces are.
    as_if_busiest, whole = divided_up(tasks * most, workers) * workers * height * unit, rows * round_up(n, unit)
    # Narrow pieces read memory badly, which costs few rows more than an eighth.
    is_close = as_if_busiest == whole if tiling.buffered else as_if_busiest * 8 <= whole * 9
    even = index(most) if tiling.buffered else workers
    for few in (1,) if tiling.buffered else (4, 2, 1):
        even = tirx.Select(tirx.truncmod(tasks * few, workers) == 0, index(few), even)
    return tirx.Select(workers == 1, index(1), tirx.min(small, tirx.Select(is_close, even, index(most))))
