"""The packed 64-bit scale: 19 bits of a float32 scale, and a 9-bit offset."""

from typing import Any

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..runtime.arrays import as_numpy, like

SCALE_MASK = -0x2000
"""The bits of a float32 that a word keeps, as an int32."""
_MARKER = 1 << 46
_OFFSET_SHIFT = 37


def trans_quant_param(scale: Any, offset: Any = None, round_mode: int = 0) -> Any:
    """Packs a float32 `scale` and `offset` into int64 words. `round_mode` 0 truncates the scale, and 1 rounds it."""
    scales = as_numpy("scale", scale, constant=True)
    offsets = np.zeros((), np.float32) if offset is None else as_numpy("offset", offset, constant=True)
    checks.dtype_name("scale", scales.dtype, ("float32",))
    checks.dtype_name("offset", offsets.dtype, ("float32",))
    if scales.size != 1 and offsets.size != 1:
        checks.shape(
            "offset", offsets, (scales.shape, (1,)), "scale", "Pass one offset for each scale, or one for all."
        )
    if np.isnan(offsets).any():
        raise ArgumentError("offset holds NaN, which a 9-bit integer cannot represent. Pass finite offsets.")
    bits = scales.view(np.uint32).astype(np.int64)
    if checks.integer("round_mode", round_mode, 0, 1):
        nearest = np.where(bits & 0x7F800000, bits + 0xFFF + (bits >> 13 & 1), bits & 0x80000000)
        bits = np.where(np.isnan(scales), bits | 0x400000, nearest)
    whole = np.clip(np.rint(offsets), -256, 255).astype(np.int64)
    return like(np.asarray(bits & SCALE_MASK & 0xFFFFFFFF | _MARKER | (whole & 0x1FF) << _OFFSET_SHIFT), scale)
