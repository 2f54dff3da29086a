"""`tune`: a search for faster schedules, whose findings `compile` and `export` take from a database."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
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
from .workers import Workers

ROWS = (1, 16, 512)
MOST_ROWS = 1 << 16
_MOST_SECONDS = 7 * 86400


def tune(
    op: Operator | Mapping[str, Operator],
    target: str = "cpu",
    m: int | Iterable[int] = ROWS,
    seconds: float = 60,
    database: PathLike = "tuning",
    *,
    comm: Any = None,
) -> Any:
    """Searches for faster schedules, and keeps what it finds for `compile`, `export` and `use`.

    Args:
        op: An operator, or several by name. Those that have nothing to tune are then passed over.
        target: "cpu", "cuda" or a target's name. This machine must run it.
        m: The numbers of rows to search at.
        seconds: The time for the whole run. Several operators get equal shares.
        database: A folder. The search goes on from the trials in it, and tries first what won on other shapes.
        comm: A communicator, all of whose ranks call this together. The way that data travels is then tuned too.

    Returns:
        A `Report`, or for several operators a dict of them.
    """
    if not isinstance(op, Mapping):
        return _tune_each([op], target, m, seconds, database, comm)[op]
    tunable = {name: each for name, each in op.items() if getattr(each, "is_tunable", True)} or op
    reports = _tune_each(list(tunable.values()), target, m, seconds, database, comm)
    return {name: reports[each] for name, each in tunable.items()}


def _tune_each(
    operators: Sequence[Operator], target: str, m: Any, seconds: Any, database: PathLike, comm: Any
) -> dict[Operator, Report]:
    start, ranks = time.monotonic(), TuningRanks(comm)
    with ranks.propagating_errors():
        if not operators:
            raise ArgumentError("op is empty, but must name an operator. Run the model before `used_operators`.")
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

    with ExitStack() as stack, progress_bar("tuning", ranks.rank == 0) as bar:
        with ranks.propagating_errors():
            workers = stack.enter_context(Workers(ranks.size == 1, is_gpu(target)))
            workers.start()  # they import the compiler while this process does
            from .database import Database
            from .lookup import key_here
            from .run import Run

            searched = {op: op.tuned_as(is_gpu(target)) for op in operators}
            keys = [key_here(op, target) for op in dict.fromkeys(searched.values())]
            records = Database(database, create=True)
        # Ranks may have different shares of the weight.
        ranks.check_same({"m": sizes, "op": [key.op.shared_facts for key in keys], "target": keys[0].target})
        budget, reports = float(seconds), {}

        def progress() -> None:
            bar(round(time.monotonic() - start), round(budget))

        workers.open(keys[0], start + budget)  # starting them is not the first operator's cost alone
        for number, key in enumerate(keys):
            now = time.monotonic()
            deadline = now + (start + budget - now) / (len(keys) - number)
            reports[key.op] = Run(key, sizes, records, workers, ranks, deadline, progress).finish()
    sources.forget_kernels()
    return {op: reports[own] for op, own in searched.items()}
