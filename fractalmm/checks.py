"""Checks on single arguments, shared by every front end."""

import operator
from typing import Any

import numpy as np

from .errors import ArgumentError

MAX_EXTENT = 2**31 - 1
"""The limit on k, on n and on a group."""


def dtype_name(argument: str, dtype: Any, allowed: tuple[str, ...]) -> str:
    """The name of `dtype` (a name, or a NumPy or PyTorch dtype), which must be one of `allowed`."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in allowed:
        raise ArgumentError(
            f"{argument} is {name or 'empty'}, but must be {' or '.join(dict.fromkeys(allowed))}. "
            "Use one of those types."
        )
    return name


def integer(argument: str, value: Any, least: int, most: int = MAX_EXTENT) -> int:
    is_integer = type(value) is int or (isinstance(value, int | np.integer) and not isinstance(value, bool))
    if not is_integer or not least <= value <= most:
        raise ArgumentError(f"{argument} is {value!r}, but must be an integer from {least} to {most}.")
    return operator.index(value)


def flag(argument: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{argument} is {value!r}, but must be True or False.")
    return bool(value)


def choice(argument: str, value: Any, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{argument} is {value!r}, but must be {' or '.join(map(repr, allowed))}.")
    return value


def shape(argument: str, array: np.ndarray, allowed: tuple[tuple[int, ...], ...], why: str, way_out: str) -> None:
    if array.shape not in allowed:
        wanted = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ArgumentError(f"{argument} has shape {array.shape}, but {why} needs {wanted}. {way_out}")


def width_of_a_part(columns: int, parts: int) -> int:
    if columns % parts:
        raise ArgumentError(f"the weight has {columns} columns, which parts=2 cannot pair. Pass 2n.")
    return columns // parts
