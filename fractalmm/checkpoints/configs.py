"""What a model's config.json says about its tensors. A composite model's has one nested in it for each part."""

from collections.abc import Iterator, Mapping
from typing import Any

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_K_FIRST = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
"""The models of transformers whose layers are Conv1D, which stores (k, n)."""


def nested(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The config, and then those of its parts."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and key not in QUANTIZATION_KEYS:
            yield from nested(value)


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in QUANTIZATION_KEYS}
    return {key: without_quantization(value) if isinstance(value, dict) else value for key, value in kept.items()}


def stores_k_first(config: Mapping[str, Any], layer: str) -> bool:
    name, types = layer.rpartition(".")[2], [part.get("model_type") for part in nested(config)]
    if name in ("c_fc", "c_proj") and "clvp_decoder" in types:
        return True
    return name in ("c_attn", "q_attn", "c_proj", "c_fc") and any(each in _K_FIRST for each in types)


def tied_vocabularies(config: Mapping[str, Any]) -> list[Any] | None:
    """The sizes of the model's vocabularies, if its head may share an embedding's weight.

    transformers leaves out a setting that has its default, which for many models is to tie.
    """
    parts = list(nested(config))
    stated = [part["tie_word_embeddings"] for part in parts if "tie_word_embeddings" in part]
    if not (any(stated) if stated else "model_type" in config):
        return None
    return [value for part in parts for key, value in part.items() if key.endswith("vocab_size")]
