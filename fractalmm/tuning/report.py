"""What a tuning run found."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

from ..formats.files import PathLike
from ..operators import Operator

if TYPE_CHECKING:
    from ..schedules.settings import Schedule
    from .database import Trial

History = list[tuple[float, float]]
"""After each trial, the seconds spent on its m, and the best time so far over the default's."""
_MOMENTS = (0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class Timing:
    """The seconds of a call on `m` rows."""

    m: int
    default: float
    tuned: float
    floor: float


@dataclass(frozen=True)
class Report:
    op: Operator
    target: str
    hardware: str
    schedule: Schedule
    """What `compile` now takes from the database."""
    timings: list[Timing]
    """Empty if the time ran out before they were measured."""
    history: dict[int, History]
    trials: int
    resumed: int
    """How many of the trials came from earlier runs."""
    errors: list[str]
    """Why each failed trial did."""

    def plot(self, path: PathLike) -> None:
        """Draws the report, in the format that the path's suffix names."""
        from .picture import check_path, draw

        draw({f"k={self.op.k}, n={self.op.n}": self}, check_path(path))

    def __str__(self) -> str:
        counts = f"{self.trials} trials, {self.resumed} of them from earlier runs, {len(self.errors)} failed"
        lines = [f"{self.target} on {self.hardware}", counts, *(f"  {error}" for error in list(set(self.errors))[:3])]
        if not self.timings:
            return "\n".join([*lines, "The time ran out before anything could be chosen. Run it again, for longer."])
        lines.append(f"{'m':>6} {'default, ms':>12} {'tuned, ms':>10} {'speed-up':>9} {'of the floor':>13}")
        for t in self.timings:
            times = f"{1e3 * t.default:>12.4g} {1e3 * t.tuned:>10.4g}"
            lines.append(f"{t.m:>6} {times} {t.default / t.tuned:>8.2f}x {t.floor / t.tuned:>13.0%}")
        lines.append("the best trial's time over the default's, after each quarter of the search:")
        for m, history in self.history.items():
            reached = (history[bisect_right(history, (history[-1][0] * part, 2)) - 1][1] for part in _MOMENTS)
            lines.append(f"{m:>6} " + " ".join(f"{best:>6.2f}" for best in reached))
        return "\n".join(lines)


def history_of(trials: Sequence[Trial]) -> History:
    spent = accumulate((trial.spent for trial in trials), initial=0.0)
    return list(zip(spent, accumulate((trial.ratio for trial in trials), min, initial=1.0), strict=True))
