"""How a PyTorch layer's weight is saved: in a `state_dict`, and in a folder from `save_pretrained`.

In such a folder the codes take the dense weight's name, in a shape that no dense layer accepts. So loading it without
fractalmm fails, where other names would only leave the layers random.
"""

from collections.abc import Mapping
from typing import Any

from ..errors import FormatError
from ..formats.packing import Packed
from ..formats.weights import QuantizedWeight
from .importing import Importer, Weights, by_suffix, check_known
from .source import Checkpoint

METHOD = "fractalmm"
"""The folder's `quant_method`."""
VERSION = 1
NAMES = {"packed": "weight"} | {part: f"weight.{part}" for part in ("scale", "offset", "order", "form")}
"""From each of a layer's buffers to its name in the folder."""
FORM_TYPES = ("int8", "int4", "float4_e2m1fn", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "hifloat8")
"""A `form` names its type by a position here, so this only ever grows."""


def form_of(packed: Packed, scaling: int) -> list[int]:
    """All that it takes to read a layer's bytes. `scaling` is a group size, or the position of an AllGather's mode."""
    return [FORM_TYPES.index(packed.dtype), *packed.shape, int(packed.layout == "nz"), int(packed.transposed), scaling]


def check_settings(settings: dict[str, Any]) -> None:
    """Each layer's `form` says all about it, so the rest only record how the model was quantised."""
    if (version := settings.get("version")) != VERSION:
        raise FormatError(
            f"the model has format version {version!r}, and this release reads {VERSION}. Upgrade fractalmm."
        )
    check_known(settings, "version options skip untie activations")


def saved_weight(parts: Mapping[str, Any]) -> QuantizedWeight:
    """From a layer's buffers, by their names."""
    if missing := [NAMES[part] for part in ("packed", "scale", "form") if part not in parts]:
        raise FormatError(f"its {missing[0]} is missing. Is a shard missing?")
    form = parts["form"].reshape(-1).tolist()
    if len(form) != 6 or form[0] not in range(len(FORM_TYPES)):
        raise FormatError(f"its form is {form}, which this release does not know. Upgrade fractalmm.")
    code, k, n, _, transposed, group_size = form
    packed = Packed(parts["packed"], FORM_TYPES[code], (k, n), "nz", bool(transposed))
    return QuantizedWeight(packed, parts["scale"], parts.get("offset"), group_size, parts.get("order"))


def saved_folder(settings: dict[str, Any]) -> Importer:
    check_settings(settings)

    def read(checkpoint: Checkpoint, layer: str) -> Weights:
        names = {part: f"{layer}.{name}" for part, name in NAMES.items()}
        yield (
            names["packed"],
            saved_weight({part: checkpoint[name] for part, name in names.items() if name in checkpoint}),
        )

    return by_suffix(f".{NAMES['form']}", tuple(f".{name}" for name in NAMES.values()), read)
