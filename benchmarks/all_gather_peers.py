"""What PyTorch offers for each mode once the rows are gathered. Weights stay in their own type between calls."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch

import fractalmm as fm
from fractalmm.formats.table import FORMATS, FP8
from fractalmm.runtime.arrays import like

Multiply = Callable[[list[Any], Any], Any]
"""From the gathered bytes of `sent_by`, and this rank's x1_scale, to y."""

_BAND = 512
"""Weights are dequantised this many columns at a time, so that they are still in the cache when multiplied."""


def _padded(operand: Any, mode: str) -> np.ndarray:
    """The bytes of an ND matrix, with zeros up to a whole number of scales."""
    data = operand.data if isinstance(operand, fm.Packed) else operand
    multiple = {"per_block": 128, "mx": 64 * operand.format.bits // 8 if data is not operand else 64}.get(mode, 1)
    return np.pad(data.view(np.uint8), ((0, 0), (0, -data.shape[1] % multiple)))


def sent_by(mode: str, x1: Any, x1_scale: Any) -> list[np.ndarray]:
    """Any padding, and giving each row its own scales, is left out of the time."""
    rows = _padded(x1, mode)
    if x1_scale is None or mode == "per_tensor":
        return [rows]
    return [rows, x1_scale.reshape(len(x1_scale), -1).repeat(128 if mode == "per_block" else 1, 0)[: len(rows)]]


def _tensor(array: np.ndarray) -> Any:
    return like(np.ascontiguousarray(array), torch.empty(0)).clone()


def _decoder(dtype: str) -> Callable[[Any], Any]:
    """From bytes to bfloat16, or to int8 for the integers."""
    if dtype == "int8":
        return lambda data: data.view(torch.int8)
    if dtype == "int4":
        return lambda data: torch.stack([data.view(torch.int8) << 4 >> 4, data.view(torch.int8) >> 4], -1).flatten(-2)
    if dtype in FP8:
        return lambda data: data.view(getattr(torch, dtype)).to(torch.bfloat16)
    values, codes = FORMATS[dtype].values.astype("bfloat16"), np.arange(256)
    table = _tensor(
        values if dtype == "hifloat8" else np.stack([values[codes & 15], values[codes >> 4]], -1).view(np.int32)[:, 0]
    )
    return lambda data: table.index_select(0, data.flatten().int()).view(torch.bfloat16).view(len(data), -1)


def _int_mm(x: Any, w: Any) -> Any:
    return torch._int_mm(x, w.T)


def _widened(x: Any, w: Any) -> Any:
    rows = x.float()
    return torch.cat([torch.nn.functional.linear(rows, band.float()) for band in w.split(_BAND)], 1)


def matmuls(mode: str, x1_type: str, x2: fm.Packed, x2_scale: Any, copies: int) -> dict[str, Multiply]:
    """Each candidate, over its own rotation of cold weights. All are stored as (n, k), as PyTorch prefers.

    They are let off any bias, and give bfloat16 in every scaled mode.
    """
    stored = _padded(x2.with_layout("nd", transposed=True), mode)
    if mode == "plain":
        return _plain(_tensor(stored.view(x2.dtype)), copies)
    weights, decode = cycle([_tensor(stored) for _ in range(copies)]), _decoder(x2.dtype)
    decode_rows, n = _decoder(x1_type), len(stored)
    if x2_scale.itemsize == 8:
        x2_scale = (x2_scale.astype(np.uint32) & 0xFFFFE000).view(np.float32)
    if mode == "per_block":
        x2_scale = x2_scale.repeat(128, 1)[:, :n]
    scale = _tensor(x2_scale.swapaxes(0, 1) if x2_scale.ndim > 1 else x2_scale)

    def integers(product: Callable[[Any, Any], Any], gathered: list[Any], _: Any) -> Any:
        y = product(decode(gathered[0]), decode(next(weights))) * scale.T
        return (y.mul_(gathered[1].view(torch.float32)) if mode == "per_token" else y).bfloat16()

    def scaled(values: Any, scales: Any) -> Any:
        """`values` times scales that each cover an equal share of a row."""
        if mode == "per_tensor":
            return values
        scales = scales.view(torch.float8_e8m0fnu if mode == "mx" else torch.float32).to(values.dtype).flatten(1)
        return values.view(*scales.shape, -1).mul_(scales[..., None]).view(values.shape)

    def dequantise(dtype: Any, gathered: list[Any], x1_scale: Any) -> Any:
        x, w = scaled(decode_rows(gathered[0]).to(dtype), gathered[-1]), next(weights)
        bands = [
            torch.nn.functional.linear(x, scaled(decode(w[j : j + _BAND]).to(dtype), scale[j : j + _BAND])).bfloat16()
            for j in range(0, n, _BAND)
        ]
        y = torch.cat(bands, 1) if len(bands) > 1 else bands[0]
        return y.mul_(float(x1_scale[0] * x2_scale[0])) if mode == "per_tensor" else y

    def scaled_mm(gathered: list[Any], x1_scale: Any) -> Any:
        x, w = gathered[0].view(getattr(torch, x1_type)), next(weights).view(getattr(torch, x2.dtype))
        return torch._scaled_mm(x, w.T, torch.from_numpy(x1_scale), scale, out_dtype=torch.bfloat16)

    if x2.format.integer:
        # Without VNNI, _int_mm sums pairs of int8 products in 16 bits, which saturate.
        largest = torch.full((32, 64), 127 if x2.dtype == "int8" else 7, dtype=torch.int8)
        exact = _int_mm(largest, largest)[0, 0] == 64 * int(largest[0, 0]) ** 2
        found: dict[str, Multiply] = {"float32 matmul": partial(integers, _widened)}
        return found | ({"_int_mm": partial(integers, _int_mm)} if exact else {})
    found = {"dequantise + matmul": partial(dequantise, torch.bfloat16)}
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        found["dequantise + float32 matmul"] = partial(dequantise, torch.float32)
    return found | ({"_scaled_mm": scaled_mm} if mode == "per_tensor" and x2.dtype in FP8 else {})


def _plain(weight: Any, copies: int) -> dict[str, Multiply]:
    weights, dtype = cycle([weight.clone() for _ in range(copies)]), weight.dtype

    found: dict[str, Multiply] = {
        "matmul": lambda gathered, _: torch.nn.functional.linear(gathered[0].view(dtype), next(weights))
    }
    if dtype == torch.float16 or not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        found["float32 matmul"] = lambda gathered, _: _widened(gathered[0].view(dtype), next(weights)).to(dtype)
    else:
        packed = cycle([torch.ops.mkldnn._reorder_linear_weight(weight, 256) for _ in range(copies)])
        linear = torch.ops.mkldnn._linear_pointwise
        found["prepacked matmul"] = lambda gathered, _: linear(
            gathered[0].view(dtype), next(packed), None, "none", [], ""
        )
    return found
