"""The operators in float64 NumPy, to check kernels against. It shares no decoding or indexing with them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from . import intervals
from .formats.formula import parse
from .formats.packing import Packed
from .formats.weights import QuantizedWeight

Columns = slice | np.ndarray
"""Which columns of a result to compute. A sample of a large one takes a fraction of the time and memory."""
_ALL = slice(None)
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Expected:
    """The exact result, and how far a float32 sum in any order may stray from it before it is rounded to `dtype`."""

    value: np.ndarray
    slack: np.ndarray
    dtype: np.dtype[Any]
    ends: np.ndarray | None = None
    """After an epilogue, the least and the greatest value. If only the greatest is NaN, any result will do."""

    def rows(self, which: slice) -> "Expected":
        ends = None if self.ends is None else self.ends[:, which]
        return Expected(self.value[which], self.slack[which], self.dtype, ends)

    @property
    def unbounded(self) -> np.ndarray:
        return (
            np.zeros(self.value.shape, bool) if self.ends is None else np.isnan(self.ends[1]) & ~np.isnan(self.ends[0])
        )

    @property
    def interval(self) -> intervals.Interval:
        with np.errstate(all="ignore"):
            slack = np.where(np.isfinite(self.value), self.slack, 0)
            return (self.value - slack, self.value + slack) if self.ends is None else (self.ends[0], self.ends[1])

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest result that each element may have. Rounding is monotonic, so they are rounded."""
        with np.errstate(all="ignore"):
            return self._round(self.interval[0]), self._round(self.interval[1])

    def misses(self, result: np.ndarray) -> np.ndarray:
        """Which elements lie outside their bounds."""
        with np.errstate(all="ignore"):
            low, high, found = (array.astype(np.float64) for array in (*self.bounds(), result))
            return ~((low <= found) & (found <= high) | np.isnan(low) & np.isnan(found) | self.unbounded)

    def _round(self, values: np.ndarray) -> np.ndarray:
        if self.dtype == np.int8:
            values = np.clip(np.rint(np.where(np.isnan(values), 0, values)), -128, 127)
        return values.astype(self.dtype)

    def check(self, result: np.ndarray) -> None:
        """Raises AssertionError unless every element is within its bound."""
        if (result.shape, result.dtype) != (self.value.shape, self.dtype):
            raise AssertionError(f"got {result.dtype} {result.shape}, not {self.dtype} {self.value.shape}")
        wrong = np.argwhere(self.misses(result))
        if len(wrong):
            at = tuple(map(int, wrong[0]))
            raise AssertionError(
                f"{len(wrong)} of {result.size} elements are out of bounds. "
                f"{at} is {result[at]}, not {self.value[at]} +- {self.slack[at]:.3g}"
            )


def _expected(
    value: np.ndarray, magnitude: np.ndarray, k: int, dtype: Any, truncation: float = 0, more: Any = 0
) -> Expected:
    smallest = float(np.finfo(np.float32).smallest_subnormal)
    return Expected(value, ((k + 4) * 2.0**-24 + truncation) * magnitude + smallest + more, np.dtype(dtype))


def _real(array: np.ndarray) -> np.ndarray:
    if array.dtype == ml_dtypes.float8_e8m0fnu:
        codes = array.view(np.uint8)
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127.0))
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


def _hifloat8(bits: str) -> float:
    sign, rest = -1 if bits[0] == "1" else 1, bits[1:]
    if rest.startswith("0000"):
        return sign * 2.0 ** (int(rest, 2) - 23) if "1" in rest else 0.0 if sign > 0 else np.nan
    if rest == "1101111":
        return sign * np.inf
    prefix, width = next(
        (p, d) for p, d in (("11", 4), ("10", 3), ("01", 2), ("001", 1), ("0001", 0)) if rest.startswith(p)
    )
    field, mantissa = rest[len(prefix) :][:width], rest[len(prefix) + width :]
    exponent = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if field else 0
    return float(sign * 2.0 ** (exponent - len(mantissa)) * int("1" + mantissa, 2))


def elements(packed: Packed | np.ndarray, columns: Columns = _ALL) -> np.ndarray:
    """The values of a matrix. Each element of a packed one is fetched from its own index."""
    if not isinstance(packed, Packed):
        return _real(packed[..., columns])
    depth, column = np.arange(packed.shape[0])[:, None], np.arange(packed.shape[1])[None, columns]
    lines, length = packed.shape[::-1] if packed.transposed else packed.shape
    row, along = (column, depth) if packed.transposed else (depth, column)
    nibbles = packed.dtype in ("int4", "float4_e2m1fn")
    if packed.layout == "nz":
        c0 = 16 if nibbles or packed.data.itemsize == 2 else 32
        position = (along // c0 * -(-lines // 16) * 16 + row) * c0 + along % c0
    else:
        position = row * (length + length % 2 * nibbles) + along
    stored = packed.data.reshape(-1)
    if packed.dtype == "hifloat8":
        return np.array([_hifloat8(f"{code:08b}") for code in range(256)])[stored[position]]
    if not nibbles:
        return _real(stored[position].view(packed.dtype))
    codes = stored[position // 2] >> (position % 2 * 4).astype(np.uint8) & 15
    return codes - 16.0 * (codes > 7) if packed.dtype == "int4" else _FP4[codes]


def _scale_words(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bits = words.view(np.uint64)
    offset = (bits >> 37 & 0x1FF).astype(np.float64)
    return _real((bits & 0xFFFFE000).astype(np.uint32).view(np.float32)), offset - 512 * (offset > 255)


def _per_column(values: Any, n: int, columns: Columns) -> np.ndarray:
    return np.broadcast_to(values, (*np.shape(values)[:-1], n))[..., columns]


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # Not every BLAS keeps 0 * infinity.
    return a @ b if np.isfinite(a).all() and np.isfinite(b).all() else np.einsum("...k,kn->...n", a, b)


def _rounding_errors(magnitudes: np.ndarray, group: int) -> np.ndarray:
    """How far int8 may move each activation: a little over half a step, where its block's largest is 127 steps."""
    size, k = 32 if group % 64 else 64, magnitudes.shape[-1]
    return np.maximum.reduceat(magnitudes, np.arange(0, k, size), -1).repeat(size, -1)[..., :k] / 253


def after_epilogue(epilogue: Any, totals: list[Expected], n: int, columns: np.ndarray, dtype: Any) -> Expected:
    operands = (_per_column(_real(np.atleast_1d(each)), n, columns) for each in epilogue.operands)
    exact = {f"a{number}": (values, values) for number, values in enumerate(operands)}
    ends = intervals.evaluate(parse(epilogue.formula), exact | {f"t{i}": t.interval for i, t in enumerate(totals)})
    with np.errstate(all="ignore"):
        return Expected((ends[0] + ends[1]) / 2, (ends[1] - ends[0]) / 2, np.dtype(dtype), np.stack(ends))


def _by_element(w: QuantizedWeight, columns: Columns) -> tuple[np.ndarray, Any, np.ndarray]:
    """Each stored element's code, offset and scale."""
    k, n = w.shape
    group = np.arange(k) // (w.group_size or k)
    scales = w.scale.repeat(w.group_size, 1)[:, :n] if w.group_size and w.scale.shape[1] < n else w.scale
    offset = 0.0 if w.offset is None else _real(_per_column(np.atleast_2d(w.offset), n, columns))[group]
    return elements(w.packed, columns), offset, _real(_per_column(np.atleast_2d(scales), n, columns))[group]


def weight_quant_gradient(gradient: np.ndarray, w: QuantizedWeight, columns: Columns = _ALL) -> Expected:
    """That of x, in the order of the weight's stored rows, from that of y."""
    codes, offset, scale = _by_element(w, _ALL)
    with np.errstate(all="ignore"):
        value = _product(_real(gradient), ((codes + offset) * scale)[columns].T)
        magnitude = _product(np.abs(_real(gradient)), ((np.abs(codes) + np.abs(offset)) * np.abs(scale))[columns].T)
        return _expected(value, magnitude, w.shape[1], gradient.dtype)


def weight_quant_matmul(
    x: np.ndarray,
    w: QuantizedWeight,
    bias: np.ndarray | None = None,
    quant_scale: np.ndarray | None = None,
    quant_offset: np.ndarray | None = None,
    columns: Columns = _ALL,
    activations: Any = None,
    epilogue: Any = None,
    out_dtype: Any = None,
) -> Expected:
    if epilogue is not None:
        own = np.arange(n := w.shape[1] // epilogue.parts)[columns]
        totals = (
            weight_quant_matmul(x, w, bias, None, None, own + half * n, activations) for half in range(epilogue.parts)
        )
        return after_epilogue(epilogue, list(totals), n, own, out_dtype or x.dtype)
    (k, n), x = w.shape, x if w.order is None else x[..., w.order]
    codes, offset, scale = _by_element(w, columns)
    added = 0.0 if bias is None or 0 in bias.shape else _real(bias).reshape(-1)[columns]
    with np.errstate(all="ignore"):
        value = _product(_real(x), (codes + offset) * scale) + added
        magnitude = _product(np.abs(_real(x)), (np.abs(codes) + np.abs(offset)) * np.abs(scale)) + np.abs(added)
        rounding: Any = 0.0
        if activations:
            errors = _rounding_errors(np.abs(_real(x)), w.group_size if w.group_size < k else 0)
            rounding = _product(errors, np.abs((codes + offset) * scale))
            magnitude = magnitude + _product(errors, (np.abs(codes) + np.abs(offset)) * np.abs(scale))
        if quant_scale is None:
            return _expected(value, magnitude, k, out_dtype or x.dtype, more=rounding)
        if quant_scale.dtype == np.float32:
            factor, shift = _real(quant_scale), np.zeros(1) if quant_offset is None else _real(quant_offset)
        else:
            factor, shift = _scale_words(quant_scale)
        factor, shift = (_per_column(values.reshape(-1), n, columns) for values in (factor, shift))
        return _expected(
            value * factor + shift,
            magnitude * np.abs(factor) + np.abs(shift),
            k,
            np.int8,
            more=rounding * np.abs(factor),
        )


def grouped_matmul(
    x: np.ndarray, w: Any, counts: Any, bias: np.ndarray | None = None, epilogue: Any = None, **options: Any
) -> Expected:
    """It takes `weight_quant_matmul`'s options."""
    ends, found = np.cumsum(counts), []
    for expert in np.flatnonzero(counts) if len(x) else [0]:
        rows = slice(ends[expert] - counts[expert], ends[expert])
        own = epilogue and replace(
            epilogue, operands=[each[rows] if each.shape[:-1] == (len(x),) else each for each in epilogue.operands]
        )
        found.append(
            weight_quant_matmul(x[rows], w[expert], None if bias is None else bias[expert], epilogue=own, **options)
        )
    value, slack = (np.concatenate([getattr(each, name) for each in found]) for name in ("value", "slack"))
    return Expected(value, slack, found[0].dtype, epilogue and np.concatenate([each.interval for each in found], 1))


def all_gather_matmul(
    shards: list[Any],
    x2: Any,
    bias: np.ndarray | None = None,
    x1_scales: list[Any] | None = None,
    x2_scale: np.ndarray | None = None,
    out_dtype: Any = None,
    columns: Columns = _ALL,
    fast_accumulate: bool = False,
) -> Expected:
    """One rank's result, from every rank's x1 and x1_scale. For `local_scale`, pass this rank's scale for them all."""
    parts, b, (k, n) = [elements(shard) for shard in shards], elements(x2, columns), x2.shape
    # FP8 tensor cores cut each term, and their running sum, 13 bits below the largest. They sum up to 128 terms.
    product = partial(_scaled_product, truncation=(min(k, 128) + 4) * 2.0**-13 * fast_accumulate)
    rows, depth, columns = np.arange(len(parts[0]))[:, None], np.arange(k), np.arange(n)[columns]
    added = 0.0 if bias is None else _real(bias).reshape(-1)[columns]
    if x2_scale is None:
        return product(np.concatenate(parts), b, added, 1.0, out_dtype or shards[0].dtype)
    out_dtype = out_dtype or "bfloat16"
    firsts = [_real(_e8m0_if_bytes(scale)) for scale in x1_scales or [np.ones(1)] * len(parts)]
    second = _scale_words(x2_scale)[0] if x2_scale.itemsize == 8 else _real(_e8m0_if_bytes(x2_scale))
    with np.errstate(all="ignore"):
        if second.ndim == 3:
            parts = [
                part * first[rows, depth // 64, depth // 32 % 2] for part, first in zip(parts, firsts, strict=True)
            ]
            b = b * second[depth[:, None] // 64, columns, depth[:, None] // 32 % 2]
        elif second.ndim == 2 and "int" not in str(x2.dtype):
            parts = [part * first[rows // 128, depth // 128] for part, first in zip(parts, firsts, strict=True)]
            b = b * second[depth[:, None] // 128, columns // 128]
        else:
            by_row = np.concatenate([np.broadcast_to(first.reshape(-1, 1), rows.shape) for first in firsts])
            factor = by_row * _per_column(second.reshape(-1), n, columns)
            return product(np.concatenate(parts), b, added, factor, out_dtype)
    return product(np.concatenate(parts), b, added, 1.0, out_dtype)


def sum_of(parts: list[Expected], bias: np.ndarray | None, columns: Columns, dtype: Any) -> Expected:
    """The ranks' float32 `parts`, added up. Each addition rounds once."""
    added = 0.0 if bias is None else _real(bias).reshape(-1)[columns]
    with np.errstate(all="ignore"):
        value, slack = (np.sum([getattr(part, name) for part in parts], 0) for name in ("value", "slack"))
        magnitude = np.sum([np.abs(part.value) for part in parts], 0) + slack + np.abs(added)
        return Expected(value + added, slack + (len(parts) + 1) * 2.0**-24 * magnitude, np.dtype(dtype))


def _e8m0_if_bytes(scale: np.ndarray) -> np.ndarray:
    return scale.view(ml_dtypes.float8_e8m0fnu) if scale.dtype == np.uint8 else scale


def _scaled_product(a: np.ndarray, b: np.ndarray, added: Any, factor: Any, dtype: Any, truncation: float) -> Expected:
    with np.errstate(all="ignore"):
        magnitude = (_product(np.abs(a), np.abs(b)) + np.abs(added)) * np.abs(factor)
        return _expected((_product(a, b) + added) * factor, magnitude, len(b), dtype, truncation)
