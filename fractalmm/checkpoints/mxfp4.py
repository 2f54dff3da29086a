"""The importer for MXFP4."""

from typing import Any

import numpy as np

from ..formats.packing import Packed
from ..formats.table import FP4
from ..formats.weights import MX_GROUP, QuantizedWeight
from .experts import expert_key
from .importing import Importer, Weights, by_suffix, check_known, checked_tensor
from .source import Checkpoint


def from_mx(pairs: np.ndarray, scale: np.ndarray) -> QuantizedWeight:
    """From (n, k / 2) bytes and (n, k / 32) scales."""
    stored = Packed(pairs, FP4, (2 * pairs.shape[1], len(pairs)), "nd", transposed=True)
    return QuantizedWeight(stored.with_layout("nz", False), scale.T, group_size=MX_GROUP)


def mxfp4(settings: dict[str, Any]) -> Importer:
    """As in gpt-oss, whose tensors hold all of a layer's experts. Each becomes a weight."""
    check_known(settings, "dequantize")

    def read(checkpoint: Checkpoint, layer: str) -> Weights:
        *experts, n, blocks, _ = (None, None, None, *checkpoint.shape(f"{layer}_blocks"))[-4:]
        leading = [count for count in experts if count is not None]
        pairs = checked_tensor(checkpoint, f"{layer}_blocks", ("uint8",), *leading, n, blocks, MX_GROUP // 2)
        scale = checked_tensor(checkpoint, f"{layer}_scales", ("uint8",), *leading, n, blocks)
        for expert in np.ndindex(*leading):
            stack = layer.removesuffix(".weight")
            name = expert_key(stack, expert[0], k_first=True) if expert else f"{stack}.weight"
            yield name, from_mx(pairs[expert].reshape(pairs.shape[-3], -1), scale[expert])

    return by_suffix("_blocks", ("_scales",), read)
