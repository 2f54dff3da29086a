"""Puts a converted file's tensors into a model, and accounts for each of them."""

import json
import re
import tempfile
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..checkpoints.configs import stores_k_first, without_quantization
from ..checkpoints.converted import RECORD, Converted
from ..checkpoints.experts import without_stacks
from ..checkpoints.layers import SKIPPED, matches, some_of
from ..checkpoints.source import CONFIGS
from ..checkpoints.tensor_kinds import holds_codes, is_never_read, is_of_a_head
from ..errors import ArgumentError, FormatError
from ..formats.packing import Packed
from ..formats.table import cdiv
from ..formats.weights import QuantizedWeight
from .activations import module_named, scale_activation
from .stored import Marked, StoredExperts, StoredWeight
from .tensors import tensor_of

_ONE_LOAD = threading.Lock()
"""transformers patches PyTorch while it loads. Local ranks are threads, and would undo that out of order."""

_PADDED = (
    " If auto-round's model_free mode wrote it, that has padded it to whole groups. Quantise it again, with a group "
    "size that divides the layer's inputs or with disable_model_free."
)


class Outcome(NamedTuple):
    """By the model's names. A mismatch is a name, the stored shape and the model's."""

    missing: Any
    mismatched: Any
    unexpected: Any


def state_of(converted: Converted, dtype: Any) -> dict[str, Any]:
    """As the dense checkpoint had it, with a stand-in for each quantised weight."""
    record, (tensors, stacks) = converted.settings[RECORD], without_stacks(converted.tensors)
    state: dict[str, Any] = {
        name: StoredExperts([[weight] for weight in weights], k_first, dtype)
        for name, (weights, k_first) in stacks.items()
    }
    for key, value in tensors.items():
        layer = key.removesuffix(".weight")
        if not isinstance(value, QuantizedWeight):
            if isinstance(value, Packed) or holds_codes(key, value.dtype.name):
                raise FormatError(f"{key} holds codes, but nothing says what they stand for. Convert the model again.")
            tensor = tensor_of(value).clone()  # aligned and resizable, as PyTorch's own are
            is_a_matrix = record and tensor.dim() == 2 and tensor.is_floating_point()
            marked = is_a_matrix or key in record.get("stacks", ())
            state[key] = Marked(tensor, SKIPPED if layer in record["skipped"] else None) if marked else tensor
        else:
            state[f"{layer}.weight"] = StoredWeight(value, stores_k_first(converted.config, layer), dtype)
    return state


def build(converted: Converted, state: dict[str, Any], dtype: Any) -> tuple[Any, Outcome]:
    """The model of transformers that the stored config describes, loaded by transformers."""
    import transformers

    named = converted.config.get("architectures")
    kind: Any = getattr(transformers, str(named[0]), None) if isinstance(named, list) and named else None
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise FormatError(f"transformers lacks config.json's architectures, {named}. Pass a model.")
    with tempfile.TemporaryDirectory() as folder:  # it reads some settings only from files
        for file in CONFIGS:
            Path(folder, file).write_text(json.dumps(without_quantization(converted.settings[file])))
        config = kind.config_class.from_pretrained(folder)
        generation = transformers.GenerationConfig.from_pretrained(
            folder, CONFIGS[bool(converted.settings[CONFIGS[1]])], _from_model_config=not converted.settings[CONFIGS[1]]
        )
    with _ONE_LOAD:
        model, found = kind.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype,
            generation_config=generation,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused afterwards, by name
        )
    return model, Outcome(found["missing_keys"], found["mismatched_keys"], found["unexpected_keys"])


def check_buffers(model: Any) -> None:
    stored = model.state_dict().keys()
    if empty := [name for name, buffer in model.named_buffers() if buffer.is_meta and name not in stored]:
        raise ArgumentError(
            f"the model's {some_of(empty)} is on the meta device, and no checkpoint holds it. Build the model under "
            "accelerate's init_empty_weights(), which leaves buffers real, or let load_model build it."
        )


def cast(model: Any, dtype: Any) -> None:
    """Only what is about to be filled. Any other buffer, such as inv_freq, would lose its precision for good."""
    kept = model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            own = (wanted for pattern, wanted in kept.items() if re.search(pattern.replace("*", ".*"), name))
            tensor.data = tensor.data.to(next(own, dtype))


def fill_pretrained(model: Any, state: dict[str, Any]) -> Outcome:
    """For a model of transformers that the caller built."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    settings = LoadStateDictConfig(weight_mapping=get_model_conversion_mapping(model))
    found, _ = convert_and_load_state_dict_in_model(model, state, settings)
    if found.conversion_errors:
        raise FormatError(f"transformers cannot make {some_of(list(found.conversion_errors))} from the stored tensors.")
    model.tie_weights(missing_keys=found.missing_keys, recompute_mapping=False)
    before = set(found.missing_keys)
    model._adjust_missing_and_unexpected_keys(found)
    # Nothing initialises this model's tensors, so even one that it may go without must not be left empty.
    empty = {name for name in before if model.get_parameter_or_buffer(name).is_meta}
    return Outcome(found.missing_keys | empty, found.mismatched_keys, found.unexpected_keys)


def fill_module(model: Any, state: dict[str, Any]) -> Outcome:
    """For any other model. Its tied tensors stay tied, unless the file has different values for them."""
    own, prefix = model.state_dict(keep_vars=True), getattr(model, "base_model_prefix", "")
    stored = {f"{prefix}.{key}" if key not in own and f"{prefix}.{key}" in own else key: v for key, v in state.items()}
    places, outcome = defaultdict(list), Outcome([], [], stored.keys() - own.keys())
    values: dict[str, Any] = {}
    for name, tensor in own.items():
        places[id(tensor)].append(name)
    for names in places.values():
        if not (given := [name for name in names if name in stored]):
            outcome.missing.append(names[0])
            continue
        for name in (*given, *names):
            if name not in stored or (name != given[0] and torch.equal(stored[name], stored[given[0]])):
                values[name] = values[given[0]]
            elif name not in values:
                values[name] = _fitted(name, stored[name], own[name], model.get_submodule(name.rpartition(".")[0]))
                if values[name].shape != own[name].shape:
                    outcome.mismatched.append((name, values[name].shape, own[name].shape))
    if not outcome.mismatched:
        model.load_state_dict(values, strict=False, assign=True)
    return outcome


def _fitted(name: str, value: Any, own: Any, module: Any) -> Any:
    if isinstance(value, StoredWeight):
        value = StoredWeight(value.quantized, value.k_first and not isinstance(module, nn.Linear), own.dtype)
    elif own.is_floating_point() and not value.is_floating_point() and value.dim() > 1 and not is_never_read(name):
        raise FormatError(f"{name} is {value.dtype}, but the model's is {own.dtype}. Is it quantised?")
    value = value.to(own.dtype)
    return nn.Parameter(value, own.requires_grad) if isinstance(own, nn.Parameter) else value


def account(model: Any, state: dict[str, Any], outcome: Outcome, ignore: list[str], path: Any) -> list[str]:
    """Raises unless the model has all that it needs, and each other tensor is harmless. Gives those others."""

    def is_ignored(name: str) -> bool:
        return any(matches(name, pattern) for pattern in ignore)

    if outcome.mismatched:
        name, stored, wanted = min(outcome.mismatched)
        hint = _PADDED * _is_padded(state, stored, wanted)
        raise FormatError(
            f"{path} has {name} as {tuple(stored)}, which does not fit the model's {tuple(wanted)}.{hint}"
        )
    buffers = dict(model.named_buffers(remove_duplicate=False))
    if missing := sorted(name for name in outcome.missing if name not in buffers or buffers[name].is_meta):
        raise FormatError(f"{path} lacks {some_of(missing)}, which the model needs.")
    if missing := sorted(name for name in outcome.missing if not is_never_read(name) and not is_ignored(name)):
        raise FormatError(
            f"{path} lacks the buffer {some_of(missing)}, which may hold trained values. Convert a checkpoint that "
            "has it, or name it in `ignore` if the model's own values are right."
        )
    unused, refused = [], []
    for key in sorted(outcome.unexpected):
        tensor = state.get(key)
        if is_ignored(key) or _is_harmless(model, key, tensor):
            unused.append(key)
        elif tensor is None or not scale_activation(model, key, tensor):
            refused.append(key)
    if refused:
        raise FormatError(
            f"{path} holds {some_of(refused)}, which the model has no place for. Pass a model that has, or name in "
            "`ignore` what you know that it does not need."
        )
    return unused


def _is_padded(state: dict[str, Any], stored: Any, wanted: Any) -> bool:
    groups = {each.quantized.group_size for each in state.values() if isinstance(each, StoredWeight)}
    return any((*wanted[:-1], cdiv(k, group) * group) == tuple(stored) for group in groups - {0} for k in wanted[-1:])


def _is_harmless(model: Any, key: str, tensor: Any) -> bool:
    owner, _, part = key.rpartition(".")
    if is_of_a_head(key) and module_named(model, owner) is None:
        return True
    if part == "bias" and tensor is not None and tensor.dim() == 1:  # GPTQ writes zeros for a layer that has none
        return not tensor.any()
    return is_never_read(key)
