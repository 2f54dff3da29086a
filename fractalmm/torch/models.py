"""Whole models: quantising their linear layers, and loading converted checkpoints."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..checkpoints.converted import activation_type, settings_in, stores_k_first
from ..checkpoints.layers import LayerReport, skipped
from ..checkpoints.source import CONFIGS
from ..errors import ArgumentError, FormatError
from ..files import PathLike
from ..formats.packing import Packed
from ..formats.weights import QuantizedWeight
from ..weight_files import load_weights
from .layers import AllGatherLinear, QuantLinear
from .tensors import tensor_of


def _is_linear(module: Any) -> bool:
    return isinstance(module, nn.Linear) or (type(module).__name__ == "Conv1D" and hasattr(module, "nf"))


def _obstacle(module: Any, shared: bool) -> str | None:
    if isinstance(module, nn.Linear) and type(module) is not nn.Linear:
        return f"it is a {type(module).__name__}, which may do more than nn.Linear"
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return "it has hooks"
    if module.weight.is_meta or not module.weight.numel():
        return "it has no values"
    return "it shares its weight with a layer that stays dense" if shared else None


def quantize_model(
    model: Any,
    dtype: Any = "int4",
    group_size: int | None = None,
    *,
    skip: str | Iterable[str] = (),
    untie: bool = False,
    **options: Any,
) -> LayerReport:
    """Replaces the model's linear layers with `QuantLinear`, in place. It takes `quantize`'s options.

    Layers that share a weight go on sharing it. One that shares it with a layer that stays dense, as a language model's
    head does with its embedding, is left alone unless `untie`. If any layer cannot be quantised, none is replaced.
    """
    if not isinstance(model, nn.Module) or _is_linear(model):
        raise ArgumentError(f"model is a {type(model).__name__}, but must contain layers. Use QuantLinear.from_linear.")
    modules = dict(model.named_modules(remove_duplicate=False))
    linears, report = {name: module for name, module in modules.items() if _is_linear(module)}, LayerReport()
    by_request = {id(linears[name]) for name in skipped(linears, skip)}
    reasons = {id(m): "skip names it" if id(m) in by_request else _obstacle(m, False) for m in linears.values()}
    dense = {id(p) for m in modules.values() if reasons.get(id(m), "not linear") for p in m.parameters(recurse=False)}
    by_weight: dict[tuple[int, type], QuantLinear] = {}
    layers: dict[int, QuantLinear] = {}
    for name, linear in linears.items():
        if reason := reasons[id(linear)] or _obstacle(linear, id(linear.weight) in dense and not untie):
            report.left_alone[name] = reason
            continue
        report.quantized.append(name)
        if id(linear) not in layers:
            if (key := (id(linear.weight), type(linear))) not in by_weight:
                try:
                    by_weight[key] = QuantLinear.from_linear(linear, dtype, group_size, **options)
                except ArgumentError as error:
                    raise ArgumentError(f"{name}: {error}") from error
            layers[id(linear)] = by_weight[key].with_bias(linear.bias).train(linear.training)
    for name in report.quantized:
        model.set_submodule(name, layers[id(linears[name])])
    return report


def _without_weights(config: dict[str, Any], dtype: Any) -> Any:
    """The model of transformers that `config` describes. Its parameters have no memory, and its buffers are real."""
    try:
        import transformers
    except ImportError as error:
        raise ArgumentError("building a model needs transformers. Install it, or pass a model of your own.") from error
    kind: Any = getattr(transformers, str((config.get("architectures") or ["?"])[0]), None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise FormatError(
            f"transformers lacks config.json's architectures, {config.get('architectures')}. Pass a model."
        )

    def on_meta(module: Any, name: str, parameter: Any) -> Any:
        return None if parameter is None or parameter.is_meta else nn.Parameter(parameter.to("meta"))

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):
        return kind._from_config(kind.config_class.from_dict(config), dtype=dtype)


def _layer(key: str, weights: dict[str, Any], linear: Any) -> Any:
    weight, layer = weights[key], key.removesuffix(".weight")
    if not _is_linear(linear):
        found = "has no such layer" if linear is None else f"has a {type(linear).__name__} there"
        raise FormatError(f"{layer} is quantised, but the model {found}. Convert it again, and skip that.")
    k_first = not isinstance(linear, nn.Linear)
    if weight.shape != tuple(linear.weight.shape)[:: 1 if k_first else -1] or k_first > stores_k_first(
        settings_in(weights), layer
    ):
        raise FormatError(f"{layer} is {weight.shape}, which does not fit the model's {linear}.")
    bias = linear.bias
    if bias is None and f"{layer}.bias" in weights and weights[f"{layer}.bias"].any():
        raise FormatError(f"{layer} has a bias, which the model's layer lacks.")
    if isinstance(weight, QuantizedWeight):
        return QuantLinear(weight, bias, linear.weight.dtype)
    return AllGatherLinear(weight, weights.pop(f"{key}_scale"), bias, mode="per_block")


def load_model(path: PathLike, model: Any = None, dtype: Any = None) -> Any:
    """The model in a weight file from `convert`, on the CPU, ready for inference. No dense layer is ever made.

    It is built by transformers from the stored config.json, in `dtype` or its own, unless a `model` is given. That
    one's parameters may be on the meta device.
    """
    weights = load_weights(path)
    if model is None:
        model = _without_weights(settings_in(weights), dtype or getattr(torch, activation_type(weights)))
        if generation := settings_in(weights, CONFIGS[1]):
            model.generation_config = type(model.generation_config).from_dict(generation)
    modules, prefix = dict(model.named_modules(remove_duplicate=False)), getattr(model, "base_model_prefix", "")

    def in_model(key: str) -> str:
        """Some checkpoints are of the base model alone."""
        return key if key.partition(".")[0] in modules or not prefix else f"{prefix}.{key}"

    packed = [key for key, weight in weights.items() if isinstance(weight, QuantizedWeight | Packed)]
    names = {key: in_model(key).removesuffix(".weight") for key in packed}
    for name, layer in {name: _layer(key, weights, modules.get(name)) for key, name in names.items()}.items():
        model.set_submodule(name, layer)

    stored = {in_model(key): weight for key, weight in weights.items() if key not in packed}
    places = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        places[tensor].append(name)
    state: dict[str, Any] = {}
    for tensor, tied in places.items():
        if found := [stored[name] for name in tied if name in stored]:
            value = tensor_of(found[0]).to(tensor.dtype)
            value = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
            state |= dict.fromkeys(tied, value)
        elif isinstance(tensor, nn.Parameter):
            raise FormatError(f"{path} lacks {tied[0]}, which the model needs.")
    try:
        model.load_state_dict(state, strict=False, assign=True)
    except RuntimeError as error:
        raise FormatError(f"{path} does not fit the model: {error}") from error
    return model.eval()
