"""What `save_pretrained` writes for a quantised model. It goes by the modules, whatever put them there."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.integrations.accelerate import load_offloaded_parameter

from ..checkpoints import saved
from ..checkpoints.experts import pairing
from ..errors import ArgumentError
from .embedding import TiedEmbedding
from .grouped import GroupedLinear
from .layers import QuantLinear
from .parallel_layers import AllGatherLinear, ShardLinear


def quantized_parts(model: Any) -> dict[str, Any]:
    kinds = QuantLinear | GroupedLinear | AllGatherLinear | TiedEmbedding
    return {name: each for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, kinds)}


def config_of(model: Any, earlier: Any) -> Any:
    """`earlier` records how the model was first quantised. What loading depends on may have changed since."""
    parts, config = quantized_parts(model), copy.copy(earlier)
    for setting in ("quantize_tied", "activations", "layer_activations"):
        vars(config).pop(setting, None)
    if any(isinstance(each, TiedEmbedding) and each.head in parts.values() for each in parts.values()):
        config.untie, config.quantize_tied = False, True
    layers = {name: each for name, each in parts.items() if isinstance(each, QuantLinear | GroupedLinear)}
    rounding = {name: layer.activations for name, layer in layers.items() if layer.activations}
    if len(rounding) < len(layers) and rounding:
        config.layer_activations = rounding
    elif rounding:
        (config.activations,) = set(rounding.values())
    return config


def state_of(model: Any) -> dict[str, Any]:
    state, seen, parts = model.state_dict(), set(), quantized_parts(model)

    def take(key: str) -> Any:
        """transformers would look for an offloaded tensor by its name in the folder."""
        tensor = state.pop(key)
        return load_offloaded_parameter(model, key) if tensor.is_meta else tensor

    for name, layer in parts.items():
        if isinstance(layer, AllGatherLinear | ShardLinear):
            raise ArgumentError(f"{name} is one rank's share of a layer, which cannot be loaded. Save a state_dict.")
        if isinstance(layer, TiedEmbedding):
            if layer.head not in parts.values():
                state[f"{name}.weight"] = layer.weight.clone().contiguous()
            continue
        is_a_stack = isinstance(layer, GroupedLinear)
        for part, buffer in layer._buffers.items():
            tensor = take(f"{name}.{part}")
            # transformers refuses to save tensors that share memory, unless it has tied them itself.
            copied = id(buffer) in seen or not tensor.is_contiguous()
            key = name + saved.STACK_NAMES[part] if is_a_stack else f"{name}.{saved.NAMES[part]}"
            state[key] = tensor.contiguous().clone() if copied else tensor
            seen.add(id(buffer))
        if is_a_stack and layer.bias is not None:  # it loads as the dense model's does
            bias, order = take(f"{name}.bias"), pairing(layer.out_features, undo=True) if layer.paired else None
            state[f"{name}_bias"] = bias.clone() if order is None else bias[:, torch.from_numpy(order)].contiguous()
    return state


@contextmanager
def set_meanwhile(owner: Any, **values: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in values.keys() & own.keys()}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)
