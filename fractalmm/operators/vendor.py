"""Rules for the arguments that only the vendor's interfaces have."""

from collections.abc import Sequence
from typing import Any

from .. import checks
from ..errors import ArgumentError
from ..formats.weights import MX_GROUP
from .scaled import SCALE_BLOCK

_GROUP_SIZES = {"per_block": (SCALE_BLOCK,) * 3, "mx": (1, 1, MX_GROUP)}


def check_reserved(quant_scale: Any = None, **zeros: Any) -> None:
    if quant_scale is not None:
        raise ArgumentError("quant_scale is reserved, and must be None.")
    for name, value in zeros.items():
        if checks.integer(name, value, -checks.MAX_EXTENT):
            raise ArgumentError(f"{name} is {value}, but is reserved, and must be 0.")


def check_comm_mode(comm_mode: Any) -> None:
    checks.choice("comm_mode", comm_mode, ("aiv", "ccu", "ai_cpu"))


def check_group_sizes(argument: str, sizes: Sequence[Any], mode: str) -> None:
    """How many elements along M, N and K share a scale. A 0 stands for the mode's own."""
    own = _GROUP_SIZES.get(mode, (0, 0, 0))
    if len(sizes) != 3 or any(size not in (0, wanted) for size, wanted in zip(sizes, own, strict=True)):
        raise ArgumentError(f"{argument} gives (M, N, K) = {tuple(sizes)}, but {mode} mode needs {own}. Pass 0.")


def size_of_group(group: Any) -> int:
    """The number of ranks of a communicator, without using it."""
    size = getattr(group, "size", None) if hasattr(group, "rank") else None
    if size is None:
        raise ArgumentError(
            f"group is {group!r}, but must be a rank from run_local(), an mpi4py communicator or a torch process group."
        )
    return int(size() if callable(size) else size)
