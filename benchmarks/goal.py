"""What counts as fast enough, and as a peer."""

from typing import Any

import numpy as np

from fractalmm.runtime.arrays import as_numpy

SHARE_OF_FLOOR = 0.85


def distance(seconds: float, peer: float, floor: float) -> float:
    """The time over the goal's: half the peer's or the floor over its share, and never more than the peer's."""
    return seconds / min(max(peer / 2, floor / SHARE_OF_FLOOR), peer)


def verdict(seconds: float, peer: float, floor: float) -> dict[str, float]:
    return {"speedup": peer / seconds, "of floor": floor / seconds, "of goal": distance(seconds, peer, floor)}


def check_peer(name: str, result: Any, expected: np.ndarray) -> None:
    """A peer's result may have more rows, and padding."""
    found = as_numpy(name, result)[: len(expected), : expected.shape[1]].astype(np.float64)
    if not np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected.astype(np.float64)):
        raise AssertionError(f"{name} computes something else")
