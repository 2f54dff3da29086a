"""How a PyTorch layer's weight is saved: in a `state_dict`, and in a folder from `save_pretrained`.

In such a folder the codes take the dense weight's name, in a shape that no dense layer accepts. So loading it without
fractalmm fails, where other names would only leave the layers random.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ..errors import FormatError
from ..formats.columns import columns_of
from ..formats.packing import Packed
from ..formats.weights import QuantizedWeight
from .experts import STACKS, expert_key, pairing
from .importing import Importer, Layer, Weights, check_known
from .source import Checkpoint

METHOD = "fractalmm"
"""The folder's `quant_method`."""
VERSION = 1
NAMES = {"packed": "weight"} | {part: f"weight.{part}" for part in ("scale", "offset", "order", "form")}
"""From each of a layer's buffers to its name in the folder."""
STACK_NAMES = {part: name.removeprefix("weight") for part, name in NAMES.items() if part != "order"}
"""The same for a stack of experts, whose dense name they follow."""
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
    check_known(settings, "version options skip untie quantize_tied activations layer_activations")


def _form_in(parts: Mapping[str, Any], names: Mapping[str, str], length: int) -> list[int]:
    if missing := [
        names[part].lstrip(".") or "tensor of codes" for part in ("packed", "scale", "form") if part not in parts
    ]:
        raise FormatError(f"its {missing[0]} is missing. Is a shard missing?")
    form = parts["form"].reshape(-1).tolist()
    if len(form) != length or form[0] not in range(len(FORM_TYPES)):
        raise FormatError(f"its form is {form}, which this release does not know. Upgrade fractalmm.")
    return form


def _weight(parts: Mapping[str, Any], form: list[int]) -> QuantizedWeight:
    code, k, n, _, transposed, group_size = form
    packed = Packed(parts["packed"], FORM_TYPES[code], (k, n), "nz", bool(transposed))
    return QuantizedWeight(packed, parts["scale"], parts.get("offset"), group_size, parts.get("order"))


def saved_weight(parts: Mapping[str, Any]) -> QuantizedWeight:
    """From a layer's buffers, by their names."""
    return _weight(parts, _form_in(parts, NAMES, 6))


def saved_stack(parts: Mapping[str, Any]) -> tuple[list[QuantizedWeight], bool, bool]:
    """From a `GroupedLinear`'s buffers: each expert's weight, and the layer's `k_first` and `paired`."""
    *form, experts, k_first, paired = _form_in(parts, STACK_NAMES, 9)
    arrays = {part: array for part, array in parts.items() if part != "form"}
    if experts < 1 or any(array.shape[:1] != (experts,) for array in arrays.values()):
        raise FormatError(f"its form says {experts} experts, but its tensors have another number.")
    weights = [_weight({part: array[e] for part, array in arrays.items()}, form) for e in range(experts)]
    return weights, bool(k_first), bool(paired)


def names_beside(key: str) -> dict[str, str]:
    """If `key` is a saved form, the name of each of that layer's buffers."""
    if key.endswith(f".{NAMES['form']}"):
        return {part: key.removesuffix(NAMES["form"]) + name for part, name in NAMES.items()}
    stack = key.removesuffix(STACK_NAMES["form"])
    is_a_stack = stack != key and stack.rpartition(".")[2] in STACKS
    return {part: stack + name for part, name in STACK_NAMES.items() if is_a_stack}


def saved_folder(settings: dict[str, Any]) -> Importer:
    check_settings(settings)

    def read(checkpoint: Checkpoint, names: dict[str, str]) -> Weights:
        parts = {part: checkpoint[name] for part, name in names.items() if name in checkpoint}
        if names.keys() == NAMES.keys():
            yield names["packed"], saved_weight(parts)
            return
        weights, k_first, paired = saved_stack(parts)
        for expert, weight in enumerate(weights):
            as_in_the_model = columns_of(weight, pairing(weight.shape[1], undo=True)) if paired else weight
            yield expert_key(names["packed"], expert, k_first), as_in_the_model

    def importer(checkpoint: Checkpoint, name: str) -> Layer | None:
        names = names_beside(name)
        return (list(names.values()), partial(read, checkpoint, names)) if names else None

    return importer
