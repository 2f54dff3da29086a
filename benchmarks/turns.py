"""Times calls of different libraries in turns."""

import statistics
import time
from collections.abc import Mapping

from fractalmm.tuning.measure import Call, median_seconds

_ROUNDS = 5
_TURN_SECONDS = 0.02
LONG_SECONDS = 0.15
_HOPELESS = 2.5
"""A peer this much slower than the best rival in the first round runs no more rounds."""


def wait_for_quiet() -> None:
    """Each library's threads spin for a while after a call, which would slow the next library."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.004)
        if time.process_time() - before < 0.001:
            return


def race_apart(ours: Mapping[str, Call], peers: Mapping[str, Call], rivals: list[str]) -> dict[str, float]:
    """Median times. Each peer waits until the threads of the library before it are idle."""
    times: dict[str, list[float]] = {name: [] for name in (*ours, *peers)}
    for turn in range(_ROUNDS):
        for group in (ours, *({name: call} for name, call in peers.items())):
            wait_for_quiet()
            for name, call in group.items():
                if turn and min(times[name]) < LONG_SECONDS:
                    call()  # it wakes the threads, and faults in memory that the last library had the allocator return
                times[name].append(median_seconds(call, _TURN_SECONDS))
        best = min(min(times[name]) for name in rivals)
        peers = {name: call for name, call in peers.items() if min(times[name]) < _HOPELESS * best}
        if turn == 2 and best > LONG_SECONDS:
            break
    return {name: statistics.median(found) for name, found in times.items()}


def warm(call: Call, copies: int) -> None:
    """Lets every copy build its kernel for this shape, where that is quick."""
    deadline = time.perf_counter() + 0.2
    for _ in range(copies):
        if time.perf_counter() < deadline:
            call()
