"""Importers for GPTQ, AWQ and auto-round, which pack unsigned codes into words."""

import re
from functools import partial
from typing import Any

import numpy as np

from ..errors import FormatError
from ..formats.table import FLOATS, cdiv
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
from .source import Checkpoint

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""The nibble of a word that holds each of its eight columns."""
_GPTQ_PARTS = (".qzeros", ".scales", ".g_idx")
ACTIVATIONS = "act_bits act_data_type act_dynamic act_group_size act_sym"
_HARMLESS = (
    # How the codes were found. Zero points are read from their tensor, even where `sym` implies them.
    "sym zero_point true_sequential static_groups act_group_aware damp_percent damp_auto_increment mse "
    "tokenizer model_seqlen pad_token_id cache_block_outputs model_name_or_path model_file_base_name "
    # Which layers have them, which the tensors tell.
    "module_name_preceding_first_block modules_in_block_to_quantize "
    # Other libraries' kernels.
    "use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse fuse_max_seq_len "
    "modules_to_fuse pack_impl backend"
)


def check_no_overrides(settings: dict[str, Any]) -> None:
    if any(not rule.startswith("-:") and own for rule, own in (settings.get("dynamic") or {}).items()):
        raise FormatError("the checkpoint's dynamic gives some layers other settings, which is not supported.")


def _check_common(settings: dict[str, Any], own: str) -> None:
    check_known(settings, own, "bits group_size pack_dtype data_type dynamic", _HARMLESS)
    one_of(settings, "pack_dtype", ("int32",), "int32")
    one_of(settings, "data_type", ("int", "int_sym", "int_asym"), "int")
    check_no_overrides(settings)


def _gptq_layer(
    checkpoint: Checkpoint, layer: str, *, bits: int, group: int, less_one: str | None, act_order: bool = False
) -> Weights:
    """`less_one` says whether 1 was subtracted from each zero point's "field", or from them all in a "word"."""
    words = checked_tensor(checkpoint, f"{layer}.qweight", ("int32",), None, None)
    k, n = len(words) * 32 // bits, words.shape[1]
    has_groups = f"{layer}.g_idx" in checkpoint or act_order
    groups = checked_tensor(checkpoint, f"{layer}.g_idx", ("int32", "int64"), k) if has_groups else None
    scale = checked_tensor(checkpoint, f"{layer}.scales", FLOATS, cdiv(k, group or k), n)
    stored = checked_tensor(checkpoint, f"{layer}.qzeros", ("int32",), len(scale), cdiv(n * bits, 32)).view(np.uint32)
    if less_one == "word":
        zeros = fields_of(stored + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)
    else:
        zeros = (fields_of(stored, bits) + np.uint8(less_one == "field")) & (2**bits - 1)
    yield f"{layer}.weight", from_unsigned(fields_of(words.T, bits).T, bits, scale, zeros[:, :n], group, groups)


def gptq(settings: dict[str, Any]) -> Importer:
    _check_common(settings, "desc_act checkpoint_format format")
    bits, group = one_of(settings, "bits", (4, 8)), checked_group(settings.get("group_size"))
    keys = [key for key in ("checkpoint_format", "format") if key in settings] or ["format"]
    versions = {one_of(settings, key, ("gptq", "gptq_v2"), "gptq") for key in keys}
    if len(versions) > 1:
        raise FormatError("the checkpoint's checkpoint_format and format disagree. Correct one of them.")
    # Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so a 0 borrows from the next.
    borrows = "gptqmodel" in str(settings.get("meta")).lower()
    less_one = None if versions == {"gptq_v2"} else "word" if borrows else "field"
    read = partial(_gptq_layer, bits=bits, group=group, less_one=less_one, act_order=bool(settings.get("desc_act")))
    return by_suffix(".qweight", _GPTQ_PARTS, read)


def _awq_layer(checkpoint: Checkpoint, layer: str, *, group: int) -> Weights:
    def columns(words: np.ndarray) -> np.ndarray:
        return fields_of(words, 4).reshape(len(words), -1, 8).take(_AWQ_ORDER, 2).reshape(len(words), -1)

    codes = columns(checked_tensor(checkpoint, f"{layer}.qweight", ("int32",), None, None))
    k, n = codes.shape
    scale = checked_tensor(checkpoint, f"{layer}.scales", FLOATS, cdiv(k, group or k), n)
    zeros = columns(checked_tensor(checkpoint, f"{layer}.qzeros", ("int32",), len(scale), n // 8))
    yield f"{layer}.weight", from_unsigned(codes, 4, scale, zeros, group)


def awq(settings: dict[str, Any]) -> Importer:
    _check_common(settings, "w_bit q_group_size version format checkpoint_format")
    one_of(settings, "bits" if "bits" in settings else "w_bit", (4,))
    for key in ("version", "format", "checkpoint_format"):
        one_of(settings, key, ("gemm",), "gemm")
    one_of(settings, "backend", (None, "auto", "autoawq"))
    group = checked_group(settings.get("group_size", settings.get("q_group_size")))
    return by_suffix(".qweight", (".qzeros", ".scales"), partial(_awq_layer, group=group))


def auto_round(settings: dict[str, Any]) -> Importer:
    """Its `extra_config` gives some layers other settings, by their names or by regular expressions."""
    _check_common(settings, f"packing_format extra_config {ACTIVATIONS}")
    packings = "auto_round:auto_gptq", "auto_round", "auto_round:gptqmodel", "auto_round:auto_awq"
    packing, extra = one_of(settings, "packing_format", packings), dict(settings.get("extra_config") or {})
    try:
        patterns = [(re.compile(pattern), dict(own)) for pattern, own in extra.items()]
    except (re.error, ValueError) as error:
        raise FormatError(f"the checkpoint's extra_config cannot be read ({error}).") from error

    def read(checkpoint: Checkpoint, layer: str) -> Weights:
        own = dict(extra[layer]) if layer in extra else next((o for p, o in patterns if p.search(layer)), {})
        _check_common(own, ACTIVATIONS)
        own = settings | {key: value for key, value in own.items() if value is not None}
        if settings.get("model_free") and own.get("sym", True) != settings.get("sym", True):
            raise FormatError(
                f"the checkpoint's extra_config gives {layer} another sym, for which auto-round's model_free mode "
                "stores zero points that are off by one. Quantise it again, with one sym or with disable_model_free."
            )
        is_awq, group = packing == packings[-1], checked_group(own.get("group_size"))
        bits = one_of(own, "bits", (4,) if is_awq else (4, 8))
        if is_awq:
            return _awq_layer(checkpoint, layer, group=group)
        less_one = "field" if packing == packings[0] else None
        return _gptq_layer(checkpoint, layer, bits=bits, group=group, less_one=less_one)

    return by_suffix(".qweight", _GPTQ_PARTS[:2] if packing == packings[-1] else _GPTQ_PARTS, read)
