"""The rows of an operator's table of parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, Literal

import numpy as np

from ..errors import ArgumentError
from ..formats.packing import storage_shape
from ..formats.sharding import bounds_of
from ..formats.table import FORMATS, cdiv

Whose = Literal["own", "all", "share"]
"""An array's rows: the call's own, as many from each rank, or this rank's share of the call's."""


def rows_for(whose: Whose, ranks: int, rank: int, row_shape: tuple[int, ...]) -> tuple[int, ...]:
    """From the axes of x before k."""
    if whose == "own":
        return row_shape
    if not row_shape:
        raise ArgumentError("x1 has one axis, but must be (m, k). Give it an axis of rows.")
    first, *others = row_shape
    if whose == "share" and others and first % ranks:
        raise ArgumentError(
            f"x1's first axis has {first} items, which {ranks} ranks cannot share evenly. Reshape it to (m, k)."
        )
    share = bounds_of(first, 1, rank, ranks)
    return first * ranks if whose == "all" else share.stop - share.start, *others


@dataclass(frozen=True)
class Tensor:
    """An array as a kernel reads or writes it."""

    dtype: str
    shape: tuple[int, ...]
    rows: int = 0
    """If set, there is one more axis before `shape`, with an element for each so many of the call's m rows."""
    layout: str | None = None
    """ "nz" or "nd", for a packed (k, n) matrix."""
    transposed: bool = False
    """Whether the first two axes are swapped in memory."""
    copies: int = 0
    """If set, there are so many, one after another."""

    @property
    def itemsize(self) -> int:
        return (FORMATS[self.dtype].dtype if self.dtype in FORMATS else np.dtype(self.dtype)).itemsize

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        if self.layout:
            return storage_shape(FORMATS[self.dtype], (self.shape[0], self.shape[1]), self.layout, self.transposed)
        return (*self.shape[:-1], cdiv(self.shape[-1], 2)) if self._is_in_pairs else self.shape

    @property
    def _is_in_pairs(self) -> bool:
        return self.dtype in FORMATS and FORMATS[self.dtype].bits == 4

    @cached_property
    def nbytes(self) -> int:
        """Without the axis of rows."""
        return prod(self._stored_shape) * self.itemsize * (self.copies or 1)

    def bytes_for(self, m: int) -> int:
        return int(self.nbytes * (cdiv(m, self.rows) if self.rows else 1))

    def shape_for(self, m: int) -> tuple[int, ...]:
        return (cdiv(m, self.rows), *self.shape) if self.rows else self.shape

    def description(self, m: str) -> str:
        rows = [m if self.rows == 1 else f"ceil({m} / {self.rows})"] * bool(self.rows)
        text = f"{f'{self.copies} of ' * bool(self.copies)}{self.dtype} {(*rows, *self.shape)}".replace("'", "")
        if not self.layout:
            swapped = ", with the first two axes swapped in memory"
            return text + ", two to a byte" * self._is_in_pairs + swapped * self.transposed
        order = ("FRACTAL_NZ" if self.layout == "nz" else "ND") + ", transposed" * self.transposed
        return f"{text}, {order}: {self._stored_shape} of {FORMATS[self.dtype].storage}"


@dataclass(frozen=True)
class Parameter:
    name: str
    tensor: Callable[[Any], Any]
    """From an operator to its `Tensor`, or to something false if it has none."""
    gathers: str | None = None
    """The input of which this holds every rank's copy."""
    is_public: bool = True
    """Whether C callers pass it. A gathered array that they do not is part of the workspace."""
    is_result: bool = False
    """Whether it is written, beside y."""
    has_rows_of_y: bool = False
    """Whether an input with rows has as many as y, and not as x."""

    @property
    def role(self) -> Literal["input", "result", "gathered"]:
        return "gathered" if self.gathers else "result" if self.name == "y" or self.is_result else "input"
