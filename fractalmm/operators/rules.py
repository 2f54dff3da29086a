"""Rules for the arguments that several operators have."""

from typing import Any

import numpy as np

from .. import checks
from ..runtime.arrays import as_array

QUANT_SCALE_TYPES = ("float32", "int64", "uint64")


def optional_dtype(argument: str, value: Any, default: str, allowed: tuple[str, ...]) -> str | None:
    """The dtype of an optional tensor, given as None or False (absent), True (`default`), or a dtype."""
    if value is None or value is False:
        return None
    return checks.dtype_name(argument, default if value is True else value, allowed)


def check_bias(bias: Any, n: int) -> np.ndarray | None:
    array = None if bias is None else as_array("bias", bias)
    if array is None or array.shape == (0,):
        return None
    checks.shape("bias", array, ((n,), (1, n)), f"n={n}", "Pass one element per column.")
    return array
