"""The check that a kernel must pass on a GPU before it is used there."""

from collections.abc import Sequence

import numpy as np

from ...operators import Operator, WeightQuantMatmul, samples
from ...operators.all_gather import Gathering
from ..all_gather import AllGatherCaller
from ..communicators.local import only_rank
from ..library import Entry
from ..weight_quant import WeightQuantCaller

_COLUMNS = 24
_SPARE_ROWS = 10


def checked_rows(first_rows: Sequence[int], tile_rows: Sequence[int]) -> list[int]:
    """For each of the nests that start at `first_rows`: more rows than its tile has, if it takes so many."""
    nests = zip(first_rows, tile_rows, [*first_rows[1:], np.inf], strict=True)
    return [int(min(max(first, tile) + _SPARE_ROWS, following - 1)) for first, tile, following in nests]


def check(op: Operator, entry: Entry, heights: Sequence[int]) -> None:
    """Raises AssertionError unless a call on each of these numbers of rows matches the reference.

    `entry` takes NumPy arrays. The kernel is compiled for one k and n, so only the rows and the columns that are
    compared can be few.
    """
    if op.n == 0:
        return
    rng = np.random.default_rng(0)
    weights, columns = samples.random_weights(op, rng), samples.some_columns(op.n, _COLUMNS, rng)
    for rows in heights:
        arguments = samples.random_rows(op, rows, rng) | weights
        expected = samples.expected_for(op, [arguments], 0, columns)
        if isinstance(op, WeightQuantMatmul):
            y = WeightQuantCaller(lambda *_: entry)(**arguments, out=None)
        else:
            gathering = AllGatherCaller(lambda *_: (entry, Gathering()), op)
            y, _ = gathering(**arguments, comm=only_rank(), out_dtype=op.out, gather_out=False, timeout=None)
        expected.check(y[:, columns])
