"""Importers for GPTQ and AWQ, which pack unsigned codes into words."""

from typing import Any

import numpy as np

from ..errors import FormatError
from ..formats.table import FLOATS, cdiv
from .importing import Importer, Weights, by_suffix, checked_group, checked_tensor, fields_of, from_unsigned, one_of
from .source import Checkpoint

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""The nibble of a word that holds each of its eight columns."""


def gptq(settings: dict[str, Any]) -> Importer:
    bits, group = one_of(settings, "bits", (4, 8)), checked_group(settings.get("group_size"))
    keys = [key for key in ("checkpoint_format", "format") if key in settings] or ["format"]
    versions = {one_of(settings, key, ("gptq", "gptq_v2"), "gptq") for key in keys}
    if len(versions) > 1:
        raise FormatError("the checkpoint's checkpoint_format and format disagree. Correct one of them.")
    one_of(settings, "pack_dtype", ("int32",), "int32")
    for key in ("is_marlin_format", "rotation", "adapter"):
        one_of(settings, key, (None, False))
    if any(not rule.startswith("-:") and own for rule, own in (settings.get("dynamic") or {}).items()):
        raise FormatError("the checkpoint's dynamic gives some layers other settings, which is not supported.")
    # Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so a 0 borrows from the next.
    less_one, borrows = versions == {"gptq"}, "gptqmodel" in str(settings.get("meta")).lower()

    def read(checkpoint: Checkpoint, layer: str) -> Weights:
        words = checked_tensor(checkpoint, f"{layer}.qweight", ("int32",), None, None)
        k, n = len(words) * 32 // bits, words.shape[1]
        has_groups = f"{layer}.g_idx" in checkpoint or settings.get("desc_act")
        groups = checked_tensor(checkpoint, f"{layer}.g_idx", ("int32", "int64"), k) if has_groups else None
        scale = checked_tensor(checkpoint, f"{layer}.scales", FLOATS, cdiv(k, group or k), n)
        stored = checked_tensor(checkpoint, f"{layer}.qzeros", ("int32",), len(scale), cdiv(n * bits, 32)).view(
            np.uint32
        )
        if less_one and borrows:
            zeros = fields_of(stored + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)
        else:
            zeros = (fields_of(stored, bits) + np.uint8(less_one)) & (2**bits - 1)
        yield f"{layer}.weight", from_unsigned(fields_of(words.T, bits).T, bits, scale, zeros[:, :n], group, groups)

    return by_suffix(".qweight", (".qzeros", ".scales", ".g_idx"), read)


def awq(settings: dict[str, Any]) -> Importer:
    one_of(settings, "bits" if "bits" in settings else "w_bit", (4,))
    for key in ("version", "format"):
        one_of(settings, key, ("gemm",), "gemm")
    one_of(settings, "backend", (None, "auto", "autoawq"))
    group = checked_group(settings.get("group_size", settings.get("q_group_size")))

    def columns(words: np.ndarray) -> np.ndarray:
        return fields_of(words, 4).reshape(len(words), -1, 8).take(_AWQ_ORDER, 2).reshape(len(words), -1)

    def read(checkpoint: Checkpoint, layer: str) -> Weights:
        codes = columns(checked_tensor(checkpoint, f"{layer}.qweight", ("int32",), None, None))
        k, n = codes.shape
        scale = checked_tensor(checkpoint, f"{layer}.scales", FLOATS, cdiv(k, group or k), n)
        zeros = columns(checked_tensor(checkpoint, f"{layer}.qzeros", ("int32",), len(scale), n // 8))
        yield f"{layer}.weight", from_unsigned(codes, 4, scale, zeros, group)

    return by_suffix(".qweight", (".qzeros", ".scales"), read)
