"""Importers for MXFP4 and for FP8 in blocks."""

from functools import partial
from typing import Any

import numpy as np

from ..formats.packing import Packed, pack_codes
from ..formats.table import E8M0, FLOATS, FORMATS, FP4, FP8, cdiv
from ..formats.weights import MX_GROUP, QuantizedWeight
from ..signatures.all_gather import SCALE_BLOCK
from .importing import Importer, Weights, by_suffix, checked_tensor, one_of
from .source import Checkpoint


def from_mx(pairs: np.ndarray, scale: np.ndarray) -> QuantizedWeight:
    """From (n, k / 2) bytes and (n, k / 32) scales."""
    stored = Packed(pairs, FP4, (2 * pairs.shape[1], len(pairs)), "nd", transposed=True)
    return QuantizedWeight(stored.with_layout("nz", False), scale.T, group_size=MX_GROUP)


def mxfp4(settings: dict[str, Any]) -> Importer:
    """As in gpt-oss, whose tensors hold all of a layer's experts. Each becomes a weight."""

    def read(checkpoint: Checkpoint, layer: str) -> Weights:
        *experts, n, blocks, _ = (None, None, None, *checkpoint.shape(f"{layer}_blocks"))[-4:]
        leading = [count for count in experts if count is not None]
        pairs = checked_tensor(checkpoint, f"{layer}_blocks", ("uint8",), *leading, n, blocks, MX_GROUP // 2)
        scale = checked_tensor(checkpoint, f"{layer}_scales", ("uint8",), *leading, n, blocks)
        for expert in np.ndindex(*leading):
            name = ".".join([layer.removesuffix(".weight"), *map(str, expert), "weight"])
            yield name, from_mx(pairs[expert].reshape(pairs.shape[-3], -1), scale[expert])

    return by_suffix("_blocks", ("_scales",), read)


def fp8_blocks(scale_name: str, checkpoint: Checkpoint, layer: str) -> Weights:
    values = checked_tensor(checkpoint, f"{layer}.weight", FP8, None, None)
    blocks = (cdiv(size, SCALE_BLOCK) for size in values.shape)
    scale = checked_tensor(checkpoint, layer + scale_name, (*FLOATS, E8M0), *blocks)
    yield f"{layer}.weight", pack_codes(values.view(np.uint8).T, FORMATS[values.dtype.name], "nz", False)
    yield f"{layer}.weight_scale", scale.T.astype(np.float32, order="C")


def fp8(settings: dict[str, Any]) -> Importer:
    one_of(settings, "weight_block_size", ([SCALE_BLOCK, SCALE_BLOCK],))
    one_of(settings, "activation_scheme", ("dynamic",), "dynamic")
    return by_suffix(".weight_scale_inv", (".weight",), partial(fp8_blocks, ".weight_scale_inv"))
