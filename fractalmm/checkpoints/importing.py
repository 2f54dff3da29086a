"""What the importers share. They turn other libraries' quantised layers into our weights, with the same values.

An importer is made from the checkpoint's settings, and refuses what it does not know. It then gives, for each tensor
that marks a layer, the names of all the layer's tensors and a function for its weights.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..errors import FormatError
from ..formats.packing import pack_codes
from ..formats.table import FORMATS
from ..formats.weights import QuantizedWeight
from .source import Checkpoint

Weights = Iterator[tuple[str, Any]]
Layer = tuple[list[str], Callable[[], Weights]]
Importer = Callable[[Checkpoint, str], Layer | None]


_EVERYWHERE = (
    "quant_method method meta lm_head modules_to_not_convert "
    # auto-round writes every format, and records how it found the codes and for which blocks.
    "provider autoround_version autoround_config model_free dataset batch_size amp iters lr minmax_lr nsamples "
    "n_samples seqlen train_bs gradient_accumulate_steps low_gpu_mem_usage scale_dtype enable_minmax_tuning "
    "enable_norm_bias_tuning enable_quanted_input use_quant_input block_name_to_quantize quant_block_list "
    "to_quant_block_names"
)


def check_known(settings: dict[str, Any], *known: str) -> None:
    """`known` are the settings that an importer reads, or that change no value. Any other must be switched off."""
    names = " ".join([_EVERYWHERE, *known]).split()
    for key, value in settings.items():
        if key not in names and value is not False and value not in (None, {}, []):
            raise FormatError(
                f"the checkpoint's {key} is {value!r}, which is not supported. If that changes no weight's values, "
                "remove it from the checkpoint's quantisation settings."
            )


def one_of(settings: dict[str, Any], key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
    value = settings.get(key, default)
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        supported = " or ".join(repr(each) for each in allowed if each not in (None, {})) or "none"
        raise FormatError(f"the checkpoint's {key} is {value!r}, which is not supported. It must be {supported}.")
    return value


def checked_group(value: Any, key: str = "group_size") -> int:
    """0 for one group."""
    if value in (-1, None):
        return 0
    if not isinstance(value, int) or value < 32 or value % 32:
        raise FormatError(f"the checkpoint's {key} is {value!r}, but must be an integer and a multiple of 32.")
    return value


def checked_tensor(checkpoint: Checkpoint, name: str, dtypes: tuple[str, ...], *shape: int | None) -> np.ndarray:
    found = checkpoint[name]
    fits = found.ndim == len(shape) and all(size in (None, own) for size, own in zip(shape, found.shape, strict=True))
    if not fits or found.dtype.name not in dtypes:
        raise FormatError(
            f"{name} is {found.dtype} {found.shape}, but the checkpoint's settings need {' or '.join(dtypes)} "
            f"{str(shape).replace('None', 'any')}."
        )
    return found


def fields_of(words: np.ndarray, bits: int) -> np.ndarray:
    """The unsigned fields of each row of little-endian words, lowest first."""
    units = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return units
    pairs = units.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def from_unsigned(
    codes: np.ndarray, bits: int, scale: np.ndarray, zeros: Any, group: int, groups: np.ndarray | None = None
) -> QuantizedWeight:
    """`(codes - zeros) * scale`, for (k, n) codes. `groups` gives each row's group, if they are not in turn."""
    k, middle, order = len(codes), 1 << bits - 1, None
    if groups is not None and not np.array_equal(groups, in_turn := np.arange(k) // (group or k)):
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_turn):
            raise FormatError(f"g_idx does not put {group or k} rows in each group, which is not supported.")
        codes = codes[order]
    packed = pack_codes(codes, FORMATS[f"int{bits}"], "nz", False, lambda block: block ^ middle)
    offset = np.broadcast_to(middle - np.asarray(zeros, np.int16), scale.shape)
    return QuantizedWeight(packed, scale, offset.astype(scale.dtype) if offset.any() else None, group, order)


def by_suffix(suffix: str, parts: tuple[str, ...], read: Callable[[Checkpoint, str], Weights]) -> Importer:
    def importer(checkpoint: Checkpoint, name: str) -> Layer | None:
        layer = name.removesuffix(suffix)
        return None if layer == name else ([name, *(layer + part for part in parts)], partial(read, checkpoint, layer))

    return importer
