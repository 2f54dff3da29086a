"""The importer for compressed-tensors, whose layers may each be of another kind."""

from typing import Any, NamedTuple

import numpy as np

from ..errors import FormatError
from ..formats.table import FLOATS, FP8, cdiv
from ..formats.weights import MX_GROUP, QuantizedWeight
from .fp8 import CHANNEL, TENSOR, Block, checked_block, fp8_layer
from .importing import (
    Importer,
    Weights,
    by_suffix,
    check_known,
    checked_group,
    checked_tensor,
    fields_of,
    from_unsigned,
    one_of,
)
from .mxfp4 import from_mx
from .source import Checkpoint


class _Scheme(NamedTuple):
    """One of the config_groups."""

    kind: str
    bits: int
    block: Block
    needs: tuple[str, ...] = ()
    """The tensors that a layer must have beside its codes and its scale."""


def _scheme(group: dict[str, Any], default_format: Any) -> _Scheme:
    weights = group["weights"]
    check_known(group, "weights format targets input_activations output_activations")
    check_known(
        weights,
        "num_bits type symmetric strategy group_size block_structure actorder",
        "zp_dtype observer observer_kwargs",
    )
    formats = "pack-quantized", "int-quantized", "naive-quantized", "float-quantized", "mxfp4-pack-quantized"
    format = one_of({"format": group.get("format") or default_format}, "format", formats)
    floats = format == formats[-1] or one_of(weights, "type", ("int", "float"), "int") == "float"
    symmetric = one_of(weights, "symmetric", (True,) if floats else (True, False), True)
    if format == formats[-1]:
        return _Scheme("mx", 4, (1, one_of(weights, "group_size", (MX_GROUP,))))
    strategy = one_of(weights, "strategy", ("group", "channel", "tensor", *["block"] * floats))
    block = TENSOR if strategy == "tensor" else CHANNEL
    if strategy == "block":
        block = checked_block("block_structure", weights.get("block_structure"))
    elif strategy == "group":
        block = 1, checked_group(weights.get("group_size"))
    if floats:
        return _Scheme("fp8", one_of(weights, "num_bits", (8,), 8), block)
    ordered = one_of(weights, "actorder", (None, False, True, "weight", "static", "group", "dynamic"))
    needs = ("weight_zero_point",) * (not symmetric) + ("weight_g_idx",) * (ordered in (True, "group", "dynamic"))
    return _Scheme("packed" if format == formats[0] else "plain", one_of(weights, "num_bits", (4, 8)), block, needs)


def compressed_tensors(settings: dict[str, Any]) -> Importer:
    check_known(
        settings,
        "config_groups format quantization_status sparsity_config",
        "ignore kv_cache_scheme global_compression_ratio version",
    )
    one_of(settings, "quantization_status", ("compressed", "frozen"), "compressed")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise FormatError(f"the checkpoint's sparsity_config is {sparsity!r}, which is not supported.")
    groups = settings["config_groups"].values()
    schemes = {_scheme(group, settings.get("format")) for group in groups if group["weights"]}

    def read(checkpoint: Checkpoint, layer: str) -> Weights:
        name = f"{layer}.weight_packed" if f"{layer}.weight_packed" in checkpoint else f"{layer}.weight"
        stored = checked_tensor(checkpoint, name, ("int32", "int8", "uint8", *FP8), None, None)
        kind = {"int32": "packed", "int8": "plain", "uint8": "mx"}.get(stored.dtype.name, "fp8")
        if not (own := [scheme for scheme in schemes if scheme.kind == kind]):
            raise FormatError(f"{name} is {stored.dtype}, which none of the checkpoint's config_groups explains.")
        if kind in ("packed", "plain"):
            yield f"{layer}.weight", _integers(checkpoint, layer, stored, own)
            return
        for part, idle in ((f"{layer}.weight_zero_point", 0), (f"{layer}.weight_g_idx", -1)):
            if part in checkpoint and (checkpoint[part].astype(np.float32) != idle).any():
                raise FormatError(f"{part} is in use, which is supported only for integers.")
        if kind == "fp8":
            yield from fp8_layer(checkpoint, layer, scale_name=".weight_scale", blocks=[scheme.block for scheme in own])
        else:
            shape = len(stored), cdiv(2 * stored.shape[1], MX_GROUP)
            scale = checked_tensor(checkpoint, f"{layer}.weight_scale", ("uint8",), *shape)
            yield f"{layer}.weight", from_mx(stored, scale)

    parts = ".weight", ".weight_packed", ".weight_shape", ".weight_zero_point", ".weight_g_idx"
    return by_suffix(".weight_scale", parts, read)


def _integers(checkpoint: Checkpoint, layer: str, stored: np.ndarray, schemes: list[_Scheme]) -> QuantizedWeight:
    """Which group of settings a layer has depends on its class, which is not stored. Its shapes must tell."""
    packed, scale = stored.dtype == np.int32, checkpoint[f"{layer}.weight_scale"]
    n, k = (
        map(int, checked_tensor(checkpoint, f"{layer}.weight_shape", ("int32", "int64"), 2)) if packed else stored.shape
    )
    scale = (
        scale.reshape(1, 1) if scale.size == 1 else checked_tensor(checkpoint, f"{layer}.weight_scale", FLOATS, n, None)
    )
    lacking = [[part for part in scheme.needs if f"{layer}.{part}" not in checkpoint] for scheme in schemes]
    if all(lacking):
        raise FormatError(f"the checkpoint lacks {layer}.{lacking[0][0]}, which its config_groups need.")
    fitting = {
        (bits if packed or len(schemes) == 1 else 8, group if 0 < group < k else 0)
        for _, bits, (_, group), _ in schemes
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
