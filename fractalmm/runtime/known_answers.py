"""The inputs that a kernel is tried on before its first use, and the bounds that its results must lie within."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..formats.random import some_columns
from . import native

if TYPE_CHECKING:
    from ..operators import Operator
    from .entry import Entry

_PERIOD = 1021
"""Inputs repeat after so many elements, so that a package need not hold a whole weight. It is a prime, so no tile's
elements are those of another."""
_COLUMNS = 24
_SPARE_ROWS = 10


def checked_rows(about: Mapping[str, Any]) -> list[int]:
    """For each nest of a library that is described so: more rows than its tile has, if it takes so many.

    A nest that splits k for some numbers of rows and not for others names `other_rows` that go the other way.
    """
    first_rows = about["first_rows"]
    nests = zip(first_rows, about.get("tile_rows", first_rows), [*first_rows[1:], np.inf], strict=True)
    usual = (int(min(max(first, tile) + _SPARE_ROWS, following - 1)) for first, tile, following in nests)
    return sorted({*usual, *about.get("other_rows", ())})


def _ordered(values: np.ndarray) -> np.ndarray:
    bits = values.view(f"int{8 * values.itemsize}")
    return bits if values.dtype == np.int8 else np.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits)


def _words(array: np.ndarray) -> np.ndarray:
    return np.frombuffer(array.tobytes() + bytes(-array.nbytes % 8), np.int64)


def _inputs(patterns: Mapping[str, np.ndarray], heights: Sequence[int]) -> Iterator[np.ndarray]:
    """For each call and input, what to fill that with, or nothing to keep it. Experts' counts are cut to the rows."""
    for number, height in enumerate(heights):
        for name, pattern in patterns.items():
            if name == "counts":
                pattern = np.diff(np.minimum(pattern.cumsum(), height), prepend=0).astype(pattern.dtype)
            yield np.r_[pattern.nbytes, _words(pattern)] if number == 0 or name == "counts" else np.zeros(0, np.int64)


def known_answers(op: "Operator", heights: Sequence[int], rows_of_each: int | None = None) -> np.ndarray:
    """What known_answers.c reads. There is a call for each of `heights`, of which all rows or some are compared."""
    if op.n == 0:
        return np.zeros(1, np.int64)
    rng, patterns = np.random.default_rng(0), {}
    arguments, columns = op.random_arguments(heights[-1], rng), some_columns(op.n, _COLUMNS, rng)
    if getattr(op, "activations", None):  # however these repeat, rounding loses nothing of them
        arguments["x"] = np.sign(arguments["x"])
    for name, array in zip(op.inputs(), op.bind(op, **arguments).inputs, strict=True):
        if array is not None:  # an order cannot repeat, and nor can counts
            patterns[name] = array.reshape(-1)[: None if array.dtype in (np.int32, np.int64) else _PERIOD].copy()
            array.reshape(-1, copy=False)[:] = np.resize(patterns[name], array.size)
    rows = np.arange(heights[-1])
    if rows_of_each:
        rows = np.unique([[height - 1, *rng.integers(0, height, rows_of_each - 1)] for height in heights])
    expected = op.expected([arguments], 0, columns)
    bounds = np.stack([_ordered(bound).astype(np.int32) for bound in expected.bounds()], -1)
    bounds[np.isnan(expected.interval[1])] = -(2**31), 2**31 - 1  # NaN has many bit patterns
    lists = np.array(heights), rows, columns, _words(bounds[rows]), *_inputs(patterns, heights)
    return np.concatenate([np.r_[len(each), each] for each in lists])


def check_on_cpu(entry: "Entry", heights: Sequence[int]) -> None:
    """Raises DeviceError unless the kernel gives the known answers."""
    if heights:
        known = known_answers(entry.op, heights)
        native.check_answers(entry.handle, known.ctypes.data)


def warn_of_stand_in(failure: Exception, target: str) -> None:
    warnings.warn(f"{failure} The {target} kernel takes its place.", RuntimeWarning, stacklevel=3)
