"""The one rule for which of a model's layers become `QuantLinear`, however the model came by its weights."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..checkpoints.layers import DENSE, NOT_LINEAR, SKIPPED, LayerReport, is_large, skipped
from ..errors import ArgumentError, FormatError
from .layers import QuantLinear
from .stored import Marked, StoredWeight
from .tensors import ReadOnly, StandIn

_PLAIN_LAYERS = {
    "torch.nn.modules.linear.Linear",
    "transformers.pytorch_utils.Conv1D",
    "transformers.models.falcon.modeling_falcon.FalconLinear",
}
"""Those that are known to compute `x @ weight + bias` and nothing else."""
_ROUTERS = ("gate", "router")


def is_conv1d(module: Any) -> bool:
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and hasattr(module, "nf")


def is_linear(module: Any) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def _is_router(name: str, modules: dict[str, Any]) -> bool:
    parts = name.split(".")
    parents = (modules[".".join(parts[:depth])] for depth, part in enumerate(parts) if part in _ROUTERS)
    return any("expert" in sibling for parent in parents for sibling in parent._modules)


def _obstacle(module: Any) -> str | None:
    kind, weight = type(module), module.weight
    if f"{kind.__module__}.{kind.__qualname__}" not in _PLAIN_LAYERS:
        return f"it is a {kind.__name__}, which may do more than nn.Linear"
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return "it has hooks"
    if module._modules or {*module._parameters, *module._buffers} - {"weight", "bias"}:
        return "it holds more than a weight and a bias"
    if type(weight) not in (Tensor, nn.Parameter) and not isinstance(weight, StandIn):
        return f"its weight is a {type(weight).__name__}"
    if not weight.is_floating_point() or weight.itemsize < 2:
        return f"its weight is {weight.dtype}"
    return None if weight.numel() else "it has no values"


def obstacles(model: Any, skip: str | Iterable[str] = (), untie: bool = False) -> dict[str, str | None]:
    """For each linear layer, why it must stay dense, or None. It needs no values, so it serves before loading too."""
    modules = dict(model.named_modules(remove_duplicate=False))
    linears = {name: module for name, module in modules.items() if is_linear(module)}
    reasons = {id(module): _obstacle(module) for module in linears.values()}
    for name, module in linears.items():
        if _is_router(name, modules) and not isinstance(module.weight, StoredWeight):
            reasons[id(module)] = "it chooses among experts"
    reasons |= {id(linears[name]): SKIPPED for name in skipped(linears, skip)}
    dense = {id(p) for m in modules.values() if reasons.get(id(m), NOT_LINEAR) for p in m.parameters(recurse=False)}
    tied = None if untie else "it shares its weight with a layer that stays dense"
    return {name: reasons[id(m)] or (tied if id(m.weight) in dense else None) for name, m in linears.items()}


def _why_dense(linear: Any, options: dict[str, Any] | None, only_marked: bool) -> str | None:
    weight = linear.weight
    if isinstance(weight, StoredWeight):
        return None
    if isinstance(weight, Marked):
        return weight.reason
    if options is None or only_marked:
        return DENSE
    return "it has no values" if weight.is_meta else None


def _quantized(name: str, linear: Any, options: Any) -> QuantLinear:
    weight = linear.weight
    if not isinstance(weight, StoredWeight):
        try:
            return QuantLinear.from_linear(linear, **options)
        except ArgumentError as error:
            raise ArgumentError(f"{name}: {error}") from error
    if weight.k_first != is_conv1d(linear):
        raise FormatError(
            f"{name} is a {type(linear).__name__}, whose weight lies the other way than convert took it to. "
            "Convert it again, and skip that."
        )
    return QuantLinear(weight.quantized, None, weight.dtype).to(weight.device)


def _make_dense(model: Any) -> None:
    """Gives their values to the stand-ins that no layer took. Those that were shared stay so."""
    made: dict[int, tuple[Any, Any]] = {}
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            for name, tensor in held.items():
                if isinstance(tensor, StoredWeight | Marked | ReadOnly):
                    if id(tensor) not in made:
                        values = tensor.dense().detach().contiguous()
                        is_parameter = isinstance(tensor, nn.Parameter)
                        made[id(tensor)] = (
                            tensor,
                            nn.Parameter(values, tensor.requires_grad) if is_parameter else values,
                        )
                    held[name] = made[id(tensor)][1]


def replace_layers(
    model: Any,
    options: dict[str, Any] | None,
    skip: str | Iterable[str] = (),
    untie: bool = False,
    only_marked: bool = False,
    *,
    activations: str | None = None,
) -> LayerReport:
    """A layer takes its `StoredWeight`, or is quantised with `options`. If any cannot be, none is replaced."""
    report, linears = LayerReport(), dict(model.named_modules(remove_duplicate=False))
    by_weight: dict[tuple[int, bool], QuantLinear] = {}
    layers: dict[int, QuantLinear] = {}
    for name, obstacle in obstacles(model, skip, untie).items():
        linear = linears[name]
        if reason := obstacle or _why_dense(linear, options, only_marked):
            report.left_alone[name] = reason
            continue
        report.quantized.append(name)
        if id(linear) not in layers:
            if (key := (id(linear.weight), is_conv1d(linear))) not in by_weight:
                by_weight[key] = _quantized(name, linear, options)
                by_weight[key].activations = activations
            layer = layers[id(linear)] = by_weight[key].with_bias(linear.bias).train(linear.training)
            vars(layer).update(vars(linear) | vars(layer))  # a model may read attributes that it gave the layer
    for name in report.quantized:
        model.set_submodule(name, layers[id(linears[name])])
    _make_dense(model)
    for name, parameter in model.named_parameters():
        if is_large(parameter.shape):
            report.left_alone.setdefault(name.removesuffix(".weight"), NOT_LINEAR)
    return report
