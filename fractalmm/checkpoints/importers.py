"""Other libraries' quantised layers, as our weights with the same values.

An importer is made from the checkpoint's settings, and refuses what it does not know. It then gives, for each tensor
that marks a layer, the names of all the layer's tensors and a function for its weights.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..errors import FormatError
from ..formats.packing import Packed, pack_codes
from ..formats.table import E8M0, FLOATS, FORMATS, FP4, FP8, cdiv
from ..formats.weights import MX_GROUP, QuantizedWeight
from ..signatures.all_gather import SCALE_BLOCK
from .source import Checkpoint

Weights = Iterator[tuple[str, Any]]
Layer = tuple[list[str], Callable[[], Weights]]
Importer = Callable[[Checkpoint, str], Layer | None]

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""The nibble of a word that holds each of its eight columns."""


def _one_of(settings: dict[str, Any], key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
    value = settings.get(key, default)
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        supported = " or ".join(repr(each) for each in allowed if each not in (None, {})) or "none"
        raise FormatError(f"the checkpoint's {key} is {value!r}, which is not supported. It must be {supported}.")
    return value


def _group_size(value: Any) -> int:
    """0 for one group."""
    if value in (-1, None):
        return 0
    if not isinstance(value, int) or value < 32 or value % 32:
        raise FormatError(
            f"the checkpoint's group_size is {value!r}, which is not supported. It must be a multiple of 32."
        )
    return value


def _tensor(checkpoint: Checkpoint, name: str, dtypes: tuple[str, ...], *shape: int | None) -> np.ndarray:
    found = checkpoint[name]
    fits = found.ndim == len(shape) and all(size in (None, own) for size, own in zip(shape, found.shape, strict=True))
    if not fits or found.dtype.name not in dtypes:
        raise FormatError(
            f"{name} is {found.dtype} {found.shape}, but the checkpoint's settings need {' or '.join(dtypes)} "
            f"{str(shape).replace('None', 'any')}."
        )
    return found


def _fields(words: np.ndarray, bits: int) -> np.ndarray:
    """The unsigned fields of each row of little-endian words, lowest first."""
    units = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return units
    pairs = units.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _unsigned(
    codes: np.ndarray, bits: int, scale: np.ndarray, zeros: Any, group: int, groups: np.ndarray | None = None
) -> QuantizedWeight:
    """`(codes - zeros) * scale`, for (k, n) codes. `groups` says which group each row is in, if they are not in turn."""
    k, middle, order = len(codes), 1 << bits - 1, None
    if groups is not None and not np.array_equal(groups, in_turn := np.arange(k) // (group or k)):
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_turn):
            raise FormatError(f"g_idx does not put {group or k} rows in each group, which is not supported.")
        codes = codes[order]
    packed = pack_codes(codes, FORMATS[f"int{bits}"], "nz", False, lambda block: block ^ middle)
    offset = np.broadcast_to(middle - np.asarray(zeros, np.int16), scale.shape)
    return QuantizedWeight(packed, scale, offset.astype(scale.dtype) if offset.any() else None, group, order)


def _by_suffix(suffix: str, parts: tuple[str, ...], read: Callable[[Checkpoint, str], Weights]) -> Importer:
    def importer(checkpoint: Checkpoint, name: str) -> Layer | None:
        layer = name.removesuffix(suffix)
        return None if layer == name else ([name, *(layer + part for part in parts)], partial(read, checkpoint, layer))

    return importer


def gptq(settings: dict[str, Any]) -> Importer:
    bits, group = _one_of(settings, "bits", (4, 8)), _group_size(settings.get("group_size"))
    keys = [key for key in ("checkpoint_format", "format") if key in settings] or ["format"]
    versions = {_one_of(settings, key, ("gptq", "gptq_v2"), "gptq") for key in keys}
    if len(versions) > 1:
        raise FormatError("the checkpoint's checkpoint_format and format disagree. Correct one of them.")
    _one_of(settings, "pack_dtype", ("int32",), "int32")
    for key in ("is_marlin_format", "rotation", "adapter"):
        _one_of(settings, key, (None, False))
    if any(not rule.startswith("-:") and own for rule, own in (settings.get("dynamic") or {}).items()):
        raise FormatError("the checkpoint's dynamic gives some layers other settings, which is not supported.")
    # Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so a 0 borrows from the next.
    less_one, borrows = versions == {"gptq"}, "gptqmodel" in str(settings.get("meta")).lower()

    def read(checkpoint: Checkpoint, layer: str) -> Weights:
        words = _tensor(checkpoint, f"{layer}.qweight", ("int32",), None, None)
        k, n = len(words) * 32 // bits, words.shape[1]
        has_groups = f"{layer}.g_idx" in checkpoint or settings.get("desc_act")
        groups = _tensor(checkpoint, f"{layer}.g_idx", ("int32", "int64"), k) if has_groups else None
        scale = _tensor(checkpoint, f"{layer}.scales", FLOATS, cdiv(k, group or k), n)
        stored = _tensor(checkpoint, f"{layer}.qzeros", ("int32",), len(scale), cdiv(n * bits, 32)).view(np.uint32)
        if less_one and borrows:
            zeros = _fields(stored + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)
        else:
            zeros = (_fields(stored, bits) + np.uint8(less_one)) & (2**bits - 1)
        yield f"{layer}.weight", _unsigned(_fields(words.T, bits).T, bits, scale, zeros[:, :n], group, groups)

    return _by_suffix(".qweight", (".qzeros", ".scales", ".g_idx"), read)


def awq(settings: dict[str, Any]) -> Importer:
    _one_of(settings, "bits" if "bits" in settings else "w_bit", (4,))
    for key in ("version", "format"):
        _one_of(settings, key, ("gemm",), "gemm")
    _one_of(settings, "backend", (None, "auto", "autoawq"))
    group = _group_size(settings.get("group_size", settings.get("q_group_size")))

    def columns(words: np.ndarray) -> np.ndarray:
        return _fields(words, 4).reshape(len(words), -1, 8).take(_AWQ_ORDER, 2).reshape(len(words), -1)

    def read(checkpoint: Checkpoint, layer: str) -> Weights:
        codes = columns(_tensor(checkpoint, f"{layer}.qweight", ("int32",), None, None))
        k, n = codes.shape
        scale = _tensor(checkpoint, f"{layer}.scales", FLOATS, cdiv(k, group or k), n)
        zeros = columns(_tensor(checkpoint, f"{layer}.qzeros", ("int32",), len(scale), n // 8))
        yield f"{layer}.weight", _unsigned(codes, 4, scale, zeros, group)

    return _by_suffix(".qweight", (".qzeros", ".scales"), read)


def _mx(pairs: np.ndarray, scale: np.ndarray) -> QuantizedWeight:
    """From (n, k / 2) bytes and (n, k / 32) scales."""
    stored = Packed(pairs, FP4, (2 * pairs.shape[1], len(pairs)), "nd", transposed=True)
    return QuantizedWeight(stored.with_layout("nz", False), scale.T, group_size=MX_GROUP)


def mxfp4(settings: dict[str, Any]) -> Importer:
    """As in gpt-oss, whose tensors hold all of a layer's experts. Each becomes a weight."""

    def read(checkpoint: Checkpoint, layer: str) -> Weights:
        *experts, n, blocks, _ = (None, None, None, *checkpoint.shape(f"{layer}_blocks"))[-4:]
        leading = [count for count in experts if count is not None]
        pairs = _tensor(checkpoint, f"{layer}_blocks", ("uint8",), *leading, n, blocks, MX_GROUP // 2)
        scale = _tensor(checkpoint, f"{layer}_scales", ("uint8",), *leading, n, blocks)
        for expert in np.ndindex(*leading):
            name = ".".join([layer.removesuffix(".weight"), *map(str, expert), "weight"])
            yield name, _mx(pairs[expert].reshape(pairs.shape[-3], -1), scale[expert])

    return _by_suffix("_blocks", ("_scales",), read)


def _fp8_blocks(scale_name: str, checkpoint: Checkpoint, layer: str) -> Weights:
    values = _tensor(checkpoint, f"{layer}.weight", FP8, None, None)
    blocks = (cdiv(size, SCALE_BLOCK) for size in values.shape)
    scale = _tensor(checkpoint, layer + scale_name, (*FLOATS, E8M0), *blocks)
    yield f"{layer}.weight", pack_codes(values.view(np.uint8).T, FORMATS[values.dtype.name], "nz", False)
    yield f"{layer}.weight_scale", scale.T.astype(np.float32, order="C")


def fp8(settings: dict[str, Any]) -> Importer:
    _one_of(settings, "weight_block_size", ([SCALE_BLOCK, SCALE_BLOCK],))
    _one_of(settings, "activation_scheme", ("dynamic",), "dynamic")
    return _by_suffix(".weight_scale_inv", (".weight",), partial(_fp8_blocks, ".weight_scale_inv"))


def _scheme(group: dict[str, Any], default_format: Any) -> tuple[str, int, int]:
    """The format, the bits and the group size of one of compressed-tensors' config_groups."""
    weights = group["weights"]
    formats = "pack-quantized", "int-quantized", "naive-quantized", "float-quantized", "mxfp4-pack-quantized"
    format = _one_of({"format": group.get("format") or default_format}, "format", formats)
    if format == formats[-1]:
        _one_of(weights, "symmetric", (True,), True)
        return "mx", 4, _one_of(weights, "group_size", (MX_GROUP,))
    if _one_of(weights, "type", ("int", "float"), "int") == "float":
        _one_of(weights, "strategy", ("block",))
        _one_of(weights, "block_structure", ([SCALE_BLOCK, SCALE_BLOCK],))
        return "fp8", 8, SCALE_BLOCK
    grouped = _one_of(weights, "strategy", ("group", "channel", "tensor")) == "group"
    kind = "packed" if format == formats[0] else "plain"
    return kind, _one_of(weights, "num_bits", (4, 8)), _group_size(weights.get("group_size")) if grouped else 0


def compressed_tensors(settings: dict[str, Any]) -> Importer:
    _one_of(settings, "transform_config", (None, {}))
    _one_of(settings, "quantization_status", ("compressed",), "compressed")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise FormatError(f"the checkpoint's sparsity_config is {sparsity!r}, which is not supported.")
    schemes = {
        _scheme(group, settings.get("format")) for group in settings["config_groups"].values() if group["weights"]
    }

    def read(checkpoint: Checkpoint, layer: str) -> Weights:
        name = f"{layer}.weight_packed" if f"{layer}.weight_packed" in checkpoint else f"{layer}.weight"
        stored = _tensor(checkpoint, name, ("int32", "int8", "uint8", *FP8), None, None)
        kind = {"int32": "packed", "int8": "plain", "uint8": "mx"}.get(stored.dtype.name, "fp8")
        if kind not in {scheme[0] for scheme in schemes}:
            raise FormatError(f"{name} is {stored.dtype}, which none of the checkpoint's config_groups explains.")
        if kind == "fp8":
            yield from _fp8_blocks(".weight_scale", checkpoint, layer)
        elif kind == "mx":
            shape = len(stored), cdiv(2 * stored.shape[1], MX_GROUP)
            yield f"{layer}.weight", _mx(stored, _tensor(checkpoint, f"{layer}.weight_scale", ("uint8",), *shape))
        else:
            yield f"{layer}.weight", _integers(checkpoint, layer, stored, [s[1:] for s in schemes if s[0] == kind])

    parts = ".weight", ".weight_packed", ".weight_shape", ".weight_zero_point", ".weight_g_idx"
    return _by_suffix(".weight_scale", (*parts, ".input_scale", ".input_zero_point"), read)


def _integers(
    checkpoint: Checkpoint, layer: str, stored: np.ndarray, schemes: list[tuple[int, int]]
) -> QuantizedWeight:
    """Which group of settings a layer has depends on its class, which is not stored. Its shapes must tell."""
    packed, scale = stored.dtype == np.int32, checkpoint[f"{layer}.weight_scale"]
    n, k = map(int, _tensor(checkpoint, f"{layer}.weight_shape", ("int32", "int64"), 2)) if packed else stored.shape
    scale = scale.reshape(1, 1) if scale.size == 1 else _tensor(checkpoint, f"{layer}.weight_scale", FLOATS, n, None)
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
        words = _tensor(checkpoint, zeros_name, ("int32",), cdiv(n * bits, 32), scale.shape[1])
        zeros = _fields(words.T, bits)[:, :n]
    elif zeros_name in checkpoint:
        zeros = _tensor(checkpoint, zeros_name, ("int8",), *checkpoint.shape(f"{layer}.weight_scale"))
        zeros = zeros.reshape(scale.shape).T.astype(np.int16) + middle
    codes = _fields(stored, bits)[:, :k] if packed else stored.view(np.uint8) + np.uint8(middle)
    groups = _tensor(checkpoint, groups_name, ("int32", "int64"), k) if groups_name in checkpoint else None
    # A g_idx of -1 was never filled in.
    return _unsigned(codes.T, bits, scale.T, zeros, group, None if groups is None or (groups < 0).all() else groups)


METHODS = {"gptq": gptq, "awq": awq, "compressed-tensors": compressed_tensors, "mxfp4": mxfp4, "fp8": fp8}


def importer_for(settings: dict[str, Any]) -> Importer:
    try:
        return METHODS[_one_of(settings, "quant_method", tuple(METHODS))](settings)
    except (AttributeError, KeyError, TypeError) as error:
        raise FormatError(
            f"the checkpoint's quantisation settings are not as {settings['quant_method']} writes them ({error!r})."
        ) from error
