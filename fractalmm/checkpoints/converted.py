"""What a weight file from `convert` holds: layers named NAME.weight, other tensors, and the model's settings."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..errors import FormatError
from ..files import PathLike
from ..formats.packing import Packed
from ..formats.table import FLOATS
from ..formats.weights import QuantizedWeight
from ..signatures import AllGatherMatmul, Operator, WeightQuantMatmul
from ..weight_files import load_weights

_K_FIRST = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
"""The models of transformers whose layers are Conv1D, which stores (k, n)."""


def stores_k_first(config: Mapping[str, Any], layer: str) -> bool:
    return config.get("model_type") in _K_FIRST and layer.rpartition(".")[2] in ("c_attn", "q_attn", "c_proj", "c_fc")


def settings_in(weights: Mapping[str, Any], file: str = "config.json") -> dict[str, Any]:
    return dict(json.loads(weights[file].tobytes())) if file in weights else {}


def activation_type(weights: Mapping[str, Any]) -> str:
    """The model's own, or else bfloat16."""
    config = settings_in(weights)
    return next((config[key] for key in ("dtype", "torch_dtype") if config.get(key) in FLOATS), "bfloat16")


def operators_in(path: PathLike) -> dict[str, Operator]:
    """One for each distinct layer, named after the first and its shape."""
    weights = load_weights(path, verify=False)
    x, names = activation_type(weights), dict[Operator, str]()
    for key, weight in weights.items():
        layer = key.removesuffix(".weight")
        bias = f"{layer}.bias" in weights
        op: Operator
        if isinstance(weight, QuantizedWeight):
            op = WeightQuantMatmul.of(x, weight, bias)
        elif isinstance(weight, Packed) and f"{key}_scale" in weights:
            op = AllGatherMatmul(
                *weight.shape, weight.dtype, None, "per_block", x, bias, weight.layout, weight.transposed
            )
        else:
            continue
        word = next(iter(re.findall(r"[A-Za-z]\w{0,31}", layer, re.ASCII)[::-1]), "layer")
        name = f"{word}_{op.k}x{op.n}"
        names.setdefault(op, name if name not in names.values() else f"{name}_{len(names)}")
    if not names:
        raise FormatError(f"{path} holds no quantised layer. Write it with `fractalmm convert`.")
    return {name: op for op, name in names.items()}
