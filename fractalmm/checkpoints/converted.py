"""What a weight file from `convert` holds: layers named NAME.weight, other tensors, and the model's settings."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from .. import epilogues
from ..errors import FormatError
from ..formats.columns import joined, why_not_joinable
from ..formats.files import PathLike
from ..formats.packing import Packed
from ..formats.stacked import stack
from ..formats.table import FLOATS
from ..formats.weight_files import load_weights
from ..formats.weights import QuantizedWeight
from ..operators import GroupedMatmul, Operator, WeightQuantMatmul, named
from ..operators.scaled import SCALE_BLOCK
from .configs import nested
from .experts import GATE_UP, can_fuse_gate, stacks_of_layers, without_stacks
from .source import CONFIGS

RECORD = "conversion.json"
"""The matrices that `convert` has `skipped`, and `quantize`'s `options` for any other that is a layer's after all."""


class Converted:
    """`tensors` are arrays, and a `QuantizedWeight` for each layer. `settings` are the stored JSON files."""

    def __init__(self, path: PathLike, verify: Any = True) -> None:
        stored = load_weights(path, verify)
        files = (*CONFIGS, RECORD)
        self.settings: dict[str, Any] = {
            file: json.loads(stored.pop(file).tobytes()) if file in stored else {} for file in files
        }
        self.config: dict[str, Any] = self.settings[CONFIGS[0]]
        for key in [key for key, value in stored.items() if isinstance(value, Packed) and f"{key}_scale" in stored]:
            stored[key] = QuantizedWeight(stored[key], stored.pop(f"{key}_scale"), None, SCALE_BLOCK)
        self.tensors: dict[str, Any] = stored

    @property
    def activation_type(self) -> str:
        """The config's, or else that of the dense tensors, as in transformers; or else bfloat16."""
        stated = (self.config.get(key) for key in ("dtype", "torch_dtype"))
        stored = (value.dtype.name for value in self.tensors.values() if isinstance(value, np.ndarray))
        return next((name for name in (*stated, *stored) if name in FLOATS), "bfloat16")


def as_stored(settings: Mapping[str, Any]) -> np.ndarray:
    return np.frombuffer(json.dumps(settings).encode(), np.uint8)


def operators_in(path: PathLike, activations: str | None = None) -> dict[str, Operator]:
    """One for each distinct layer or stack of experts, named after the first and its shape."""
    converted = Converted(path, verify=False)
    found = named(chain(_layer_operators(converted, activations), _grouped_operators(converted, activations)))
    if not found:
        raise FormatError(f"{path} holds no quantised layer. Write it with `fractalmm convert`.")
    return found


def _layer_operators(converted: Converted, activations: str | None) -> Iterator[tuple[str, WeightQuantMatmul]]:
    """An expert's own layers are among them, since some models keep those apart."""
    x = converted.activation_type
    for key, weight in without_stacks(converted.tensors)[0].items():
        if isinstance(weight, QuantizedWeight):
            layer = key.removesuffix(".weight")
            op = WeightQuantMatmul.of(x, weight, f"{layer}.bias" in converted.tensors, activations=activations)
            yield next(iter(re.findall(r"[A-Za-z]\w{0,31}", layer, re.ASCII)[::-1]), "layer"), op


def _grouped_operators(converted: Converted, activations: str | None) -> Iterator[tuple[str, WeightQuantMatmul]]:
    stacks = {name: [[w] for w in weights] for name, (weights, _) in without_stacks(converted.tensors)[1].items()}
    for name, experts in (stacks | stacks_of_layers(converted.tensors)).items():
        if why_not_joinable([part for parts in experts for part in parts]):
            continue
        # One expert of each kind decides the traits, and joining them all would read the whole file.
        weight = joined(list({tuple(part.traits for part in parts): parts for parts in experts}.values()))[0]
        (k, columns), x, word = weight.shape, converted.activation_type, name.rpartition(".")[2]
        bias = np.empty((1, columns), x) if f"{name}_bias" in converted.tensors else None
        epilogue = _gate_in(converted.config) if word == GATE_UP and can_fuse_gate(columns) else None
        one = np.empty((1, k), x), stack([weight]), np.ones(1, np.int64), bias
        op = GroupedMatmul.like(*one, epilogue=epilogue, activations=activations)
        yield f"experts_{word}", replace(op, experts=len(experts))


def _gate_in(config: Mapping[str, Any]) -> Any:
    """The epilogue that a model with this config is likely to have. Only its code can tell for certain."""
    for part in nested(config):
        if part.get("model_type") == "gpt_oss":
            stated = {name: part[key] for name in ("alpha", "limit") if (key := f"swiglu_{name}") in part}
            return epilogues.clamped_swiglu(**stated)
    return epilogues.swiglu() if any(part.get("hidden_act") in ("silu", "swish") for part in nested(config)) else None
