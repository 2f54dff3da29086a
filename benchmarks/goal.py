"""What counts as fast enough."""


def distance(seconds: float, peer: float, floor: float) -> float:
    """The time over the goal's: half the peer's or the floor over 0.85, and never more than the peer's."""
    return seconds / min(max(peer / 2, floor / 0.85), peer)
