"""The importer for FP8, with scales by tensor, channel or block."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from ..errors import FormatError
from ..formats.packing import pack_codes
from ..formats.table import E8M0, FLOATS, FORMATS, FP8, cdiv
from ..formats.weights import QuantizedWeight
from ..operators.scaled import SCALE_BLOCK
from .gptq import ACTIVATIONS, check_no_overrides
from .importing import Importer, Layer, Weights, by_suffix, check_known, checked_group, checked_tensor, one_of
from .source import Checkpoint

Block = tuple[int, int]
"""The columns and the depth that one scale covers. 0 is all of them."""
TENSOR, CHANNEL = (0, 0), (1, 0)


def checked_block(key: str, value: Any) -> Block:
    if not isinstance(value, list) or len(value) != 2 or not all(type(side) is int and side > 0 for side in value):
        raise FormatError(f"the checkpoint's {key} is {value!r}, but must be two positive integers.")
    return value[0], checked_group(value[1], key)


def fp8_layer(
    checkpoint: Checkpoint, layer: str, *, scale_name: str, blocks: Iterable[Block], inverse: bool = False
) -> Weights:
    """Its scale's shape tells which of `blocks` it has. An `inverse` scale divides the codes."""
    values, name = checked_tensor(checkpoint, f"{layer}.weight", FP8, None, None), layer + scale_name
    (n, k), shape = values.shape, checkpoint.shape(name)
    scale = checked_tensor(checkpoint, name, (*FLOATS, E8M0), *shape).astype(np.float32)
    scale = scale.reshape(-1, 1) if scale.ndim < 2 else scale
    fitting = {(w, d) for w, d in blocks if scale.shape == (cdiv(n, w or max(n, 1)), cdiv(k, d or max(k, 1)))}
    if len({(min(width or n, n), min(depth or k, k)) for width, depth in fitting}) != 1:
        raise FormatError(f"{name} has shape {shape}, which the checkpoint's settings do not give a {(n, k)} weight.")
    width, depth = max(fitting)
    if inverse:
        with np.errstate(all="ignore"):
            scale = 1 / scale
        if not np.isfinite(scale).all():
            raise FormatError(f"{name} holds 0 or NaN, but its weight_scale_semantics divides by it.")
    packed = pack_codes(values.view(np.uint8).T, FORMATS[values.dtype.name], "nz", False)
    if width == depth == SCALE_BLOCK:  # in this form it is an x2 and x2_scale for per_block too
        yield f"{layer}.weight", packed
        yield f"{layer}.weight_scale", np.ascontiguousarray(scale.T)
    else:
        scale = scale if width == depth else scale.repeat(width, 0)[:n]
        yield f"{layer}.weight", QuantizedWeight(packed, scale.T, None, depth)


def fp8(settings: dict[str, Any]) -> Importer:
    check_known(
        settings,
        "activation_scheme weight_block_size weight_scale_method weight_scale_semantics expert_dtype dynamic",
        "fmt format checkpoint_format scale_fmt data_type",  # each tensor has its own dtype
        "dequantize ignored_layers modules_to_convert kv_cache_scheme bits group_size sym pack_dtype",
        ACTIVATIONS,
    )
    one_of(settings, "activation_scheme", ("dynamic", "static"), "dynamic")
    one_of(settings, "expert_dtype", ("fp8",), "fp8")
    check_no_overrides(settings)
    # GPTQModel, which writes a weight_scale_method, has stored both kinds of scale under one name.
    usual = None if "weight_scale_method" in settings else "multiplier"
    inverse = one_of(settings, "weight_scale_semantics", ("multiplier", "inverse"), usual) == "inverse"
    blocks = [TENSOR, CHANNEL]
    method = one_of(settings, "weight_scale_method", (None, "tensor", "row", "block"))
    if method == "block" or settings.get("weight_block_size") is not None:
        blocks = [checked_block("weight_block_size", settings.get("weight_block_size"))]
    importers = [
        by_suffix(name, (".weight",), partial(fp8_layer, scale_name=name, blocks=blocks, inverse=inverse))
        for name in (".weight_scale_inv", ".weight_scale")
    ]

    def importer(checkpoint: Checkpoint, name: str) -> Layer | None:
        return importers[0](checkpoint, name) or importers[1](checkpoint, name)

    return importer
