"""`tune`: a search for faster schedules, whose findings `compile` and `export` take from a database."""

import time
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from .. import checks
from ..errors import ArgumentError
from ..formats.files import PathLike
from ..operators import Operator
from ..packaging import sources
from ..packaging.compiler import check_operator
from ..packaging.host import is_gpu
from .progress import progress_bar
from .ranks import TuningRanks
from .report import Report

ROWS = (1, 16, 512)
MOST_ROWS = 1 << 16
_MOST_SECONDS = 7 * 86400


def tune(
    op: Operator,
    target: str = "cpu",
    m: int | Iterable[int] = ROWS,
    seconds: float = 60,
    database: PathLike = "tuning",
    *,
    comm: Any = None,
) -> Report:
    """Searches at each number of rows in `m`, for `seconds` in all, going on from the trials in `database`.

    With `comm`, all its ranks call this together, and the way that an AllGather's rows travel is tuned too.
    """
    return tune_all([op], target, m, seconds, database, comm=comm)[op]


def tune_all(
    operators: Sequence[Operator], target: str, m: Any, seconds: Any, database: PathLike, *, comm: Any = None
) -> dict[Operator, Report]:
    """`tune` for each distinct operator, with an equal share of the `seconds`."""
    start, ranks = time.monotonic(), TuningRanks(comm)
    with ranks.propagating_errors():
        for op in operators:
            check_operator("op", op)
            checks.integer("n", op.n, 1)
            if not op.is_tunable:
                raise ArgumentError(f"op is a {type(op).__name__}, which has nothing to tune. Compile it as it is.")
        sizes = sorted({checks.integer("m", size, 1, MOST_ROWS) for size in (m if isinstance(m, Iterable) else [m])})
        if not sizes:
            raise ArgumentError(f"m is empty, but must list numbers of rows. Try {list(ROWS)}.")
        if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) <= _MOST_SECONDS:
            raise ArgumentError(f"seconds is {seconds!r}, but must be above 0, and at most a week.")

        from .database import Database
        from .lookup import key_here
        from .run import Run
        from .workers import Workers

        searched = {op: op.tuned_as(is_gpu(target)) for op in operators}
        keys = [key_here(op, target) for op in dict.fromkeys(searched.values())]
        records = Database(database, create=True)
    # Ranks may have different shares of the weight.
    ranks.check_same({"m": sizes, "op": [key.op.shared_facts for key in keys], "target": keys[0].target})
    budget, reports = float(seconds), {}
    with Workers(ranks.size == 1, is_gpu(target)) as workers, progress_bar("tuning", ranks.rank == 0) as bar:

        def progress() -> None:
            bar(round(time.monotonic() - start), round(budget))

        workers.open(keys[0], start + budget)  # starting them is not the first operator's cost alone
        for number, key in enumerate(keys):
            now = time.monotonic()
            deadline = now + (start + budget - now) / (len(keys) - number)
            reports[key.op] = Run(key, sizes, records, workers, ranks, deadline, progress).finish()
    sources.forget_kernels()
    return {op: reports[own] for op, own in searched.items()}
