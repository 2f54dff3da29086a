"""`convert`: a checkpoint into a weight file."""

import re
from collections.abc import Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, FormatError
from ..formats.files import PathLike
from ..formats.quantize import checked_options, quantize
from ..formats.weight_files import save_weights
from ..tuning.progress import progress_bar
from .compressed_tensors import compressed_tensors
from .configs import stores_k_first, tied_vocabularies, without_quantization
from .converted import RECORD, as_stored
from .experts import dense_stacks, expert_key
from .fp8 import fp8
from .gptq import auto_round, awq, gptq
from .importing import Importer, Layer, Weights, one_of
from .layers import DENSE, NOT_LINEAR, SKIPPED, LayerReport, is_large, skipped
from .mxfp4 import mxfp4
from .saved import METHOD, saved_folder
from .source import CONFIGS, Checkpoint
from .tensor_kinds import holds_codes, is_never_read

_LOOKUPS = re.compile(r"(.*\.)?(\w*emb\w*|wte|wpe|shared|relative_attention_bias|(gate|router)(\..*)?)")
"""A checkpoint does not say which of its matrices are linear layers. These are tables, or choose among experts."""
_METHODS = {
    "gptq": gptq,
    "awq": awq,
    "auto-round": auto_round,
    "compressed-tensors": compressed_tensors,
    "mxfp4": mxfp4,
    "fp8": fp8,
    METHOD: saved_folder,
}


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
    """Writes a checkpoint as a weight file. A dense one is quantised, and a quantised one keeps its values.

    Args:
        source: A safetensors file, a folder of them, or a model's name on Hugging Face.
        path: The file to write. An earlier one is replaced only on success.
        weight: The type for a dense checkpoint's linear layers, as in `quantize`; int4 by default.
        group_size: As in `quantize`.
        offset: As in `quantize`.
        skip: Patterns of the layers to leave dense.

    Returns:
        A report of which layers were quantised, and why others were not.
    """
    checkpoint, report = Checkpoint(source), LayerReport()
    if Path(path).expanduser().resolve() in {file.resolve() for file in checkpoint.files}:
        raise ArgumentError(f"{path} is the checkpoint's own file, which would be lost. Write to another.")
    files = {file: without_quantization(checkpoint.settings(file)) for file in CONFIGS}
    if settings := checkpoint.quantization():
        if weight or group_size is not None or offset or skip:
            raise ArgumentError(f"{source} is quantised already, so weight, group_size, offset and skip do not apply.")
        layers = _imported_layers(checkpoint, _importer_for(settings), report)
    else:
        options = checked_options(weight or "int4", group_size, offset)
        layers = _dense_layers(checkpoint, options, skip, report)
        by_request = [name for name, reason in report.left_alone.items() if reason == SKIPPED]
        stacks = [name for name in dense_stacks(checkpoint) if name not in layers]
        if stacks or any(name not in layers for name in checkpoint.dense_matrices()):
            files[RECORD] = {"options": options, "skipped": by_request} | ({"stacks": stacks} if stacks else {})
    taken = {name for names, _ in layers.values() for name in names} | set(report.unused)
    kept = [name for name in checkpoint.names if name not in taken]
    if stray := next((name for name in kept if holds_codes(name, checkpoint.dtype(name))), None):
        raise FormatError(f"{stray} is quantised, but {checkpoint.folder / CONFIGS[0]} does not say how.")
    if not layers:
        raise FormatError(f"{source} has no linear layer to convert: a matrix whose name ends in '.weight'.")
    for name in kept:
        if name.endswith(".weight") and len(checkpoint.shape(name)) == 2:
            report.left_alone.setdefault(name.removesuffix(".weight"), DENSE)
        elif is_large(checkpoint.shape(name)):
            report.left_alone.setdefault(name.removesuffix(".weight"), NOT_LINEAR)
    with progress_bar("converting") as progress:
        stored = ((file, as_stored(held)) for file, held in files.items() if held)
        save_weights(path, chain(_contents(checkpoint, layers, taken, report, progress), stored))
    return report


def _imported_layers(checkpoint: Checkpoint, importer: Importer, report: LayerReport) -> dict[str, Layer]:
    layers = {name: layer for name in checkpoint.names if (layer := importer(checkpoint, name))}
    taken = {name for names, _ in layers.values() for name in names}
    owners = {name.rpartition(".")[0] for name in layers}
    for name in checkpoint.names:
        owner, _, part = name.rpartition(".")
        if owner in owners and name not in taken and not part.endswith("bias"):
            if not is_never_read(name):
                raise FormatError(f"{name} is part of a quantised layer, but its quant_method does not explain it.")
            report.unused.append(name)
    return layers


def _dense_layers(checkpoint: Checkpoint, options: dict[str, Any], skip: Any, report: LayerReport) -> dict[str, Layer]:
    config = checkpoint.settings(CONFIGS[0])

    def read(layer: str) -> Weights:
        dense = checkpoint[f"{layer}.weight"]
        yield f"{layer}.weight", quantize(dense if stores_k_first(config, layer) else dense.T, **options)

    def read_stack(name: str) -> Weights:
        k_first = bool(stacks[name])
        for expert, dense in enumerate(checkpoint[name]):
            yield expert_key(name, expert, k_first), quantize(dense if k_first else dense.T, **options)

    stacks = dense_stacks(checkpoint)
    names = [name.removesuffix(".weight") for name in checkpoint.dense_matrices() if name.endswith(".weight")]
    vocabularies = tied_vocabularies(config)
    # A tied head is seldom stored, but may be skipped as it is in the model.
    head = [] if vocabularies is None else ["lm_head"]
    by_request = skipped([*names, *head, *(name.removesuffix(".weight") for name in stacks)], skip)
    for name in names:
        if name in by_request:
            report.left_alone[name] = SKIPPED
        elif _LOOKUPS.fullmatch(name):
            report.left_alone[name] = "its name is an embedding's or a router's"
        elif vocabularies is not None and (name == "lm_head" or checkpoint.shape(f"{name}.weight")[0] in vocabularies):
            report.left_alone[name] = "it may share its weight with an embedding"
    chosen = (name for name in names if name not in report.left_alone)
    layers: dict[str, Layer] = {f"{name}.weight": ([f"{name}.weight"], partial(read, name)) for name in chosen}
    # The stacks of one module of experts are quantised together or not at all.
    skipped_modules = {name.rpartition(".")[0] for name in by_request & stacks.keys()}
    for name, k_first in stacks.items():
        if (layer := name.removesuffix(".weight")) in by_request or name.rpartition(".")[0] in skipped_modules:
            report.left_alone[layer] = SKIPPED
        elif k_first is not None:
            layers[name] = [name], partial(read_stack, name)
    return layers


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
