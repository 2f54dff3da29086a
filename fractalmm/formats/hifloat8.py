"""HiFloat8: an 8-bit float that trades mantissa bits for exponent bits away from 1."""

import numpy as np

NAN, INFINITY = 0x80, 0x6F
FIELDS = ((0b11, 4, 1), (0b10, 3, 2), (0b01, 2, 3), (0b001, 1, 3), (0b0001, 0, 3))
"""After the sign: a prefix, and the numbers of exponent and mantissa bits that follow it."""


def _magnitudes() -> np.ndarray:
    """The number that each of the 128 patterns spells, before one of them is set aside for infinity."""
    table = np.zeros(128)
    table[1:8] = 2.0 ** np.arange(-22, -15)
    for prefix, exponent_bits, mantissa_bits in FIELDS:
        field, mantissa = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
        half = (1 << exponent_bits) // 2
        exponent = np.where(field < half, half + field, -field)
        first = prefix << (exponent_bits + mantissa_bits)
        table[first : first + field.size] = 2.0**exponent * (1 + mantissa / (1 << mantissa_bits))
    return table


_MAGNITUDES = _magnitudes()
_ASCENDING = np.argsort(_MAGNITUDES).astype(np.uint8)
_MIDPOINTS = (_MAGNITUDES[_ASCENDING][1:] + _MAGNITUDES[_ASCENDING][:-1]) / 2
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES]).astype(np.float32)
_VALUES[[NAN, INFINITY, 0x80 | INFINITY]] = np.nan, np.inf, -np.inf


def decode(codes: np.ndarray) -> np.ndarray:
    return _VALUES[codes]


def encode(values: np.ndarray) -> np.ndarray:
    """Rounds to nearest, with ties away from zero."""
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
    codes = _ASCENDING[np.searchsorted(_MIDPOINTS, np.abs(wide), side="right")]
    return np.where(np.isnan(wide), NAN, np.where((wide < 0) & (codes != 0), codes | 0x80, codes)).astype(np.uint8)
