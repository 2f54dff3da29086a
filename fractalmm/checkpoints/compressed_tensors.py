"""The importer for compressed-tensors, whose layers may each be of another kind."""

from typing import Any

import numpy as np

from ..errors import FormatError
from ..formats.table import FLOATS, FP8, cdiv
from ..formats.weights import MX_GROUP, QuantizedWeight
from ..signatures.all_gather import SCALE_BLOCK
from .block_scaled import fp8_blocks, from_mx
from .importing import Importer, Weights, by_suffix, checked_group, checked_tensor, fields_of, from_unsigned, one_of
from .source import Checkpoint


def _scheme(group: dict[str, Any], default_format: Any) -> tuple[str, int, int]:
    """The format, the bits and the group size of one of compressed-tensors' config_groups."""
    weights = group["weights"]
    formats = "pack-quantized", "int-quantized", "naive-quantized", "float-quantized", "mxfp4-pack-quantized"
    format = one_of({"format": group.get("format") or default_format}, "format", formats)
    if format == formats[-1]:
        one_of(weights, "symmetric", (True,), True)
        return "mx", 4, one_of(weights, "group_size", (MX_GROUP,))
    if one_of(weights, "type", ("int", "float"), "int") == "float":
        one_of(weights, "strategy", ("block",))
        one_of(weights, "block_structure", ([SCALE_BLOCK, SCALE_BLOCK],))
        return "fp8", 8, SCALE_BLOCK
    grouped = one_of(weights, "strategy", ("group", "channel", "tensor")) == "group"
    kind = "packed" if format == formats[0] else "plain"
    return kind, one_of(weights, "num_bits", (4, 8)), checked_group(weights.get("group_size")) if grouped else 0


def compressed_tensors(settings: dict[str, Any]) -> Importer:
    one_of(settings, "transform_config", (None, {}))
    one_of(settings, "quantization_status", ("compressed",), "compressed")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise FormatError(f"the checkpoint's sparsity_config is {sparsity!r}, which is not supported.")
    schemes = {
        _scheme(group, settings.get("format")) for group in settings["config_groups"].values() if group["weights"]
    }

    def read(checkpoint: Checkpoint, layer: str) -> Weights:
        name = f"{layer}.weight_packed" if f"{layer}.weight_packed" in checkpoint else f"{layer}.weight"
        stored = checked_tensor(checkpoint, name, ("int32", "int8", "uint8", *FP8), None, None)
        kind = {"int32": "packed", "int8": "plain", "uint8": "mx"}.get(stored.dtype.name, "fp8")
        if kind not in {scheme[0] for scheme in schemes}:
            raise FormatError(f"{name} is {stored.dtype}, which none of the checkpoint's config_groups explains.")
        if kind == "fp8":
            yield from fp8_blocks(".weight_scale", checkpoint, layer)
        elif kind == "mx":
            shape = len(stored), cdiv(2 * stored.shape[1], MX_GROUP)
            yield (
                f"{layer}.weight",
                from_mx(stored, checked_tensor(checkpoint, f"{layer}.weight_scale", ("uint8",), *shape)),
            )
        else:
            yield f"{layer}.weight", _integers(checkpoint, layer, stored, [s[1:] for s in schemes if s[0] == kind])

    parts = ".weight", ".weight_packed", ".weight_shape", ".weight_zero_point", ".weight_g_idx"
    return by_suffix(".weight_scale", (*parts, ".input_scale", ".input_zero_point"), read)


def _integers(
    checkpoint: Checkpoint, layer: str, stored: np.ndarray, schemes: list[tuple[int, int]]
) -> QuantizedWeight:
    """Which group of settings a layer has depends on its class, which is not stored. Its shapes must tell."""
    packed, scale = stored.dtype == np.int32, checkpoint[f"{layer}.weight_scale"]
    n, k = (
        map(int, checked_tensor(checkpoint, f"{layer}.weight_shape", ("int32", "int64"), 2)) if packed else stored.shape
    )
    scale = (
        scale.reshape(1, 1) if scale.size == 1 else checked_tensor(checkpoint, f"{layer}.weight_scale", FLOATS, n, None)
    )
    fitting = {
        (bits if packed or len(schemes) == 1 else 8, group if 0 < group < k else 0)
        for bits, group in schemes
        if scale.shape[1] == cdiv(k, group or max(k, 1)) and (not packed or stored.shape == (n, cdiv(k * bits, 32)))
    }
    if len(fitting) != 1:
        raise FormatError(f"the shapes of {layer} fit {len(fitting)} of the checkpoint's config_groups, not just one.")
    ((bits, group),) = fitting
    middle, zeros_name, groups_name = 1 << bits - 1, f"{layer}.weight_zero_point", f"{layer}.weight_g_idx"
    zeros: Any = middle
    if zeros_name in checkpoint and checkpoint.dtype(zeros_name) == "int32":
        words = checked_tensor(checkpoint, zeros_name, ("int32",), cdiv(n * bits, 32), scale.shape[1])
        zeros = fields_of(words.T, bits)[:, :n]
    elif zeros_name in checkpoint:
        zeros = checked_tensor(checkpoint, zeros_name, ("int8",), *checkpoint.shape(f"{layer}.weight_scale"))
        zeros = zeros.reshape(scale.shape).T.astype(np.int16) + middle
    codes = fields_of(stored, bits)[:, :k] if packed else stored.view(np.uint8) + np.uint8(middle)
    groups = checked_tensor(checkpoint, groups_name, ("int32", "int64"), k) if groups_name in checkpoint else None
    # A g_idx of -1 was never filled in.
    return from_unsigned(codes.T, bits, scale.T, zeros, group, None if groups is None or (groups < 0).all() else groups)
