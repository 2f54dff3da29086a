"""Whole models: quantising their linear layers, and loading converted checkpoints."""

import os
import platform
import sys
import zlib
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import nn

from .. import checks
from ..checkpoints.converted import RECORD, Converted
from ..checkpoints.layers import LayerReport, patterns_of
from ..errors import ArgumentError
from ..formats.files import PathLike
from ..formats.quantize import checked_options
from ..formats.table import FLOATS
from ..operators.weight_quant import check_activations
from ..runtime.communicators.exchange import Exchange
from . import filling
from .parallel import shard_layers, share_the_rest
from .replacing import check_ties, is_linear, replace_layers, stored_weights


def transformers_support() -> Any:
    """The module that registers fractalmm's quantiser."""
    try:
        return import_module(".quantizer", __package__)
    except ImportError as error:
        raise ImportError(
            f"this needs transformers 5.27 or later ({error}). Install fractalmm[transformers]."
        ) from error


def _is_pretrained(module: Any) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module) or is_linear(model):
        raise ArgumentError(f"model is a {type(model).__name__}, but must contain layers. Use QuantLinear.from_linear.")


def _replace(
    model: Any, options: Any, skip: Any = (), untie: bool = False, only_marked: bool = False, **settings: Any
) -> LayerReport:
    if not any(map(_is_pretrained, model.modules())):
        return replace_layers(model, options, skip, untie, only_marked, **settings)
    support = transformers_support()
    config = support.FractalConfig(skip=skip, untie=untie, **settings)
    config.options = options
    return support.replace_in_transformers(model, config, options, skip, untie, only_marked)


def quantize_model(
    model: Any,
    dtype: Any = "int4",
    group_size: int | None = None,
    *,
    skip: str | Iterable[str] = (),
    untie: bool = False,
    quantize_tied: bool = False,
    activations: Any = None,
    **options: Any,
) -> LayerReport:
    """Replaces a model's linear layers with `QuantLinear`, and its experts with `GroupedLinear`, in place.

    Layers that share a weight go on sharing it. If any layer cannot be quantised, none is replaced.

    Args:
        model: A PyTorch module.
        dtype: As in `fm.quantize`.
        group_size: As in `fm.quantize`.
        skip: Patterns of the layers to leave dense, such as "lm_head" or "*_proj".
        untie: Whether to quantise a head that shares its weight with the embedding, which then stays dense.
        quantize_tied: Whether to quantise such a head, and have the embedding read its rows from there.
        activations: "int8" allows x to be rounded, which is faster.
        options: The other arguments of `fm.quantize`.

    Returns:
        A report: `quantized` names the layers, and `left_alone` gives a reason for each of the others.
    """
    _check_model(model)
    checked = checked_options(dtype, group_size, **options)
    activations = check_activations(activations, checked["dtype"])
    settings = {"activations": activations, "quantize_tied": check_ties(untie, quantize_tied)}
    return _replace(model, checked, patterns_of("skip", skip), bool(untie), **settings)


def load_model(
    path: PathLike,
    model: Any = None,
    dtype: Any = None,
    *,
    ignore: str | Iterable[str] = (),
    activations: Any = None,
    quantize_tied: bool = False,
    comm: Any = None,
) -> Any:
    """The model in a weight file, on the CPU, ready for inference, with a `quantization_report`.

    Args:
        path: A file from `fm.convert`.
        model: One to fill, whose parameters may be on the meta device. By default transformers builds the file's own.
        dtype: That of the activations and the dense tensors, if not the file's own.
        ignore: Patterns of stored tensors that the model may have no place for, and of buffers that the file may lack.
        activations: "int8" allows x to be rounded, which is faster.
        quantize_tied: As in `quantize_model`.
        comm: A communicator. All its ranks call this together, and each reads the share that `parallelize` leaves it.
    """
    activations = check_activations(activations)
    converted, ignored = (
        Converted(path) if comm is None else _opened_together(path, comm),
        patterns_of("ignore", ignore),
    )
    is_asked = dtype is not None
    dtype = getattr(torch, checks.dtype_name("dtype", dtype or converted.activation_type, FLOATS))
    state = filling.state_of(converted, dtype)
    if model is None:
        try:
            transformers_support()
        except ImportError as error:
            raise ArgumentError(f"building a model: {error} Or pass a model of your own.") from error
        model, outcome = filling.build(converted, state, dtype)
    else:
        _check_model(model)
        filling.check_buffers(model)
        if is_asked:
            filling.cast(model, dtype)
        outcome = (filling.fill_pretrained if _is_pretrained(model) else filling.fill_module)(model, state)
    unused = filling.account(model, state, outcome, ignored, path)
    options = converted.settings[RECORD].get("options")
    if comm is not None:
        shards = shard_layers(
            model, comm, stored_weights(model, options), lambda layer: {"dtype": dtype, "activations": activations}
        )
    model.quantization_report = _replace(
        model, options, only_marked=True, activations=activations, quantize_tied=check_ties(False, quantize_tied)
    )
    model.quantization_report.unused = unused
    if comm is not None:
        model.quantization_report.quantized += shards.sharded
        model.parallel_report = share_the_rest(model, comm, shards)
    return model.eval()


def _opened_together(path: PathLike, comm: Any) -> Converted:
    """The ranks that read one copy of the file share its checksums between them, and all hear of any damage."""
    with Exchange(comm, None) as exchange:
        copies = exchange.share((("the call", "load_model"),), repr((platform.node(), _file_identity(path))).encode())
        readers = [rank for rank, copy in enumerate(copies) if copy == copies[exchange.rank]]
        try:
            converted = Converted(path, lambda key: readers[zlib.crc32(key.encode()) % len(readers)] == exchange.rank)
        except Exception as error:
            exchange.refuse(error)
        exchange.agree((("the call", "load_model"), ("the number of tensors", len(converted.tensors))))
    return converted


def _file_identity(path: Any) -> tuple[int, int] | None:
    with suppress(OSError, TypeError, ValueError):  # opening it will say what is wrong
        status = os.stat(os.path.expanduser(path))
        return status.st_dev, status.st_ino
    return None
