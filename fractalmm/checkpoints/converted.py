"""What a weight file from `convert` holds: layers named NAME.weight, other tensors, and the model's settings."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import FormatError
from ..formats.files import PathLike
from ..formats.packing import Packed
from ..formats.table import FLOATS
from ..formats.weight_files import load_weights
from ..formats.weights import QuantizedWeight
from ..operators import Operator, WeightQuantMatmul
from ..operators.all_gather import SCALE_BLOCK
from .source import CONFIGS

RECORD = "conversion.json"
"""The matrices that `convert` has `skipped`, and `quantize`'s `options` for any other that is a layer's after all."""


class Converted:
    """`tensors` are arrays, and a `QuantizedWeight` for each layer. `settings` are the stored JSON files."""

    def __init__(self, path: PathLike, verify: bool = True) -> None:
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
    """One for each distinct layer, named after the first and its shape."""
    converted = Converted(path, verify=False)
    x, names = converted.activation_type, dict[Operator, str]()
    for key, weight in converted.tensors.items():
        if isinstance(weight, QuantizedWeight):
            layer = key.removesuffix(".weight")
            op = WeightQuantMatmul.of(x, weight, f"{layer}.bias" in converted.tensors, activations=activations)
            word = next(iter(re.findall(r"[A-Za-z]\w{0,31}", layer, re.ASCII)[::-1]), "layer")
            name = f"{word}_{op.k}x{op.n}"
            names.setdefault(op, name if name not in names.values() else f"{name}_{len(names)}")
    if not names:
        raise FormatError(f"{path} holds no quantised layer. Write it with `fractalmm convert`.")
    return {name: op for op, name in names.items()}
