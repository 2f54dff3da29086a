"""`convert`: a checkpoint into a weight file."""

import json
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ArgumentError, FormatError
from ..files import PathLike
from ..formats.quantize import quantize
from ..progress import progress_bar
from ..weight_files import save_weights
from .block_scaled import fp8, mxfp4
from .compressed_tensors import compressed_tensors
from .converted import stores_k_first
from .gptq import awq, gptq
from .importing import Importer, Layer, Weights, one_of
from .layers import LayerReport, skipped
from .source import CONFIGS, Checkpoint

_LOOKUPS = re.compile(r"(.*\.)?(\w*emb\w*|wte|wpe|shared|relative_attention_bias|gate|router)")
"""A checkpoint does not say which of its matrices are linear layers. These are tables, or choose among experts."""
_QUANTIZED = re.compile(r".*(\.qweight|\.weight_packed|\.weight_scale(_inv)?|_blocks|\.absmax|\.SCB)")

_METHODS = {"gptq": gptq, "awq": awq, "compressed-tensors": compressed_tensors, "mxfp4": mxfp4, "fp8": fp8}


def _importer_for(settings: dict[str, Any]) -> Importer:
    try:
        return _METHODS[one_of(settings, "quant_method", tuple(_METHODS))](settings)
    except (AttributeError, KeyError, TypeError) as error:
        raise FormatError(
            f"the checkpoint's quantisation settings are not as {settings['quant_method']} writes them ({error!r})."
        ) from error


def convert(
    source: PathLike,
    path: PathLike,
    weight: str | None = None,
    group_size: int | None = None,
    *,
    offset: bool = False,
    skip: str | Iterable[str] = (),
) -> LayerReport:
    """Writes the safetensors checkpoint `source` as a weight file, holding about two tensors at a time.

    A dense one's linear layers are quantised, as by `quantize`, to `weight` or int4. A quantised one keeps its values.
    """
    checkpoint, report = Checkpoint(source), LayerReport()
    if Path(path).expanduser().resolve() in {file.resolve() for file in checkpoint.files}:
        raise ArgumentError(f"{path} is the checkpoint's own file, which would be lost. Write to another.")
    if settings := checkpoint.quantization():
        if weight or group_size is not None or offset or skip:
            raise ArgumentError(f"{source} is quantised already, so weight, group_size, offset and skip do not apply.")
        importer = _importer_for(settings)
        layers = {name: layer for name in checkpoint.names if (layer := importer(checkpoint, name))}
        reason = "it is dense in the checkpoint"
    else:
        quantizer = partial(quantize, dtype=weight or "int4", group_size=group_size, offset=offset)
        quantizer(np.ones((1, 1)))  # fail before the long part
        layers, reason = _dense_layers(checkpoint, quantizer, skip, report), "its name is an embedding's or a router's"
    taken = {name for names, _ in layers.values() for name in names}
    if stray := next((name for name in checkpoint.names if name not in taken and _QUANTIZED.fullmatch(name)), None):
        raise FormatError(f"{stray} is quantised, but {checkpoint.folder / CONFIGS[0]} does not say how.")
    if not layers:
        raise FormatError(f"{source} has no linear layer to convert: a matrix whose name ends in '.weight'.")
    for name in checkpoint.dense_matrices():
        if name not in taken and name.endswith(".weight"):
            report.left_alone.setdefault(name.removesuffix(".weight"), reason)
    with progress_bar("converting") as progress:
        save_weights(path, _contents(checkpoint, layers, taken, report, progress))
    return report


def _dense_layers(checkpoint: Checkpoint, quantizer: Any, skip: Any, report: LayerReport) -> dict[str, Layer]:
    config = checkpoint.settings(CONFIGS[0])

    def read(layer: str) -> Weights:
        dense = checkpoint[f"{layer}.weight"]
        yield f"{layer}.weight", quantizer(dense if stores_k_first(config, layer) else dense.T)

    names = [name.removesuffix(".weight") for name in checkpoint.dense_matrices() if name.endswith(".weight")]
    report.left_alone |= dict.fromkeys(sorted(skipped(names, skip)), "skip names it")
    if config.get("tie_word_embeddings") and "lm_head" in names:
        report.left_alone.setdefault("lm_head", "it shares its weight with an embedding")
    chosen = (name for name in names if name not in report.left_alone and not _LOOKUPS.fullmatch(name))
    return {f"{name}.weight": ([f"{name}.weight"], partial(read, name)) for name in chosen}


def _contents(
    checkpoint: Checkpoint, layers: dict[str, Layer], taken: set[str], report: LayerReport, progress: Any
) -> Weights:
    for done, name in enumerate(checkpoint.names):
        progress(done, len(checkpoint.names))
        try:
            if name in layers:
                for key, value in layers[name][1]():
                    report.quantized += [key.removesuffix(".weight")] if key.endswith(".weight") else []
                    yield key, value
            elif name not in taken:
                yield name, checkpoint[name]
        except ArgumentError as error:
            raise type(error)(f"{name}: {error}") from error
    for file in CONFIGS:
        if settings := checkpoint.settings(file):
            settings.pop("quantization_config", None)
            yield file, np.frombuffer(json.dumps(settings).encode(), np.uint8)
