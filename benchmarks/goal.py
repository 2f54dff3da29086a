"""What counts as fast enough."""


def distance(seconds: float, peer: float, floor: float) -> float:
    """The time over the goal: twice the peer's speed or 85% of the floor, and never behind the peer. 1 or less meets it."""
    return seconds / min(max(peer / 2, floor / 0.85), peer)
