"""The one rule for which of a model's layers are quantised, however the model came by its weights."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .. import checks
from ..checkpoints.layers import DENSE, NOT_LINEAR, SKIPPED, LayerReport, is_large, skipped
from ..errors import ArgumentError, FormatError
from ..formats.quantize import quantize
from ..formats.weights import QuantizedWeight
from .adapters import trained_by_peft
from .embedding import TiedEmbedding, can_follow_a_head
from .experts import full_name, grouped_layer, install, obstacle_in, stacks_of
from .grouped import GroupedLinear
from .layers import QuantLinear, dense_weight
from .probing import has_hooks
from .stored import Marked, StoredExperts, StoredWeight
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
    return (isinstance(module, nn.Linear) and not isinstance(module, QuantLinear)) or is_conv1d(module)


def _is_router(name: str, modules: dict[str, Any]) -> bool:
    parts = name.split(".")
    parents = (modules[".".join(parts[:depth])] for depth, part in enumerate(parts) if part in _ROUTERS)
    return any("expert" in sibling for parent in parents for sibling in parent._modules)


def _is_adapter(name: str, modules: dict[str, Any]) -> bool:
    """PEFT's wrappers list the modules that hold theirs, and keep trained copies of layers in `modules_to_save`."""
    parts = name.split(".")
    owners = ((modules[".".join(parts[:depth])], part) for depth, part in enumerate(parts))
    return any(part in getattr(owner, "adapter_layer_names", ()) for owner, part in owners)


def _obstacle(module: Any) -> str | None:
    kind = type(module)
    if full_name(kind) not in _PLAIN_LAYERS:
        return f"it is a {kind.__name__}, which may do more than nn.Linear"
    if has_hooks(module):
        return "it has hooks"
    if module._modules or {*module._parameters, *module._buffers} - {"weight", "bias"}:
        return "it holds more than a weight and a bias"
    return _obstacle_in_weight(module.weight)


def _obstacle_in_weight(weight: Any) -> str | None:
    if type(weight) not in (Tensor, nn.Parameter) and not isinstance(weight, StandIn):
        return f"its weight is a {type(weight).__name__}"
    if not weight.is_floating_point() or weight.itemsize < 2:
        return f"its weight is {weight.dtype}"
    return None if weight.numel() else "it has no values"


def check_ties(untie: Any, quantize_tied: Any) -> bool:
    if checks.flag("untie", untie) & checks.flag("quantize_tied", quantize_tied):
        raise ArgumentError("untie keeps a dense embedding, and quantize_tied does not. Pass only one of them.")
    return bool(quantize_tied)


def weight_name(model: Any, layer: str) -> str:
    """That of a dense layer's parameter. A stack of experts counts as a layer, and is a parameter itself."""
    owner, _, name = layer.rpartition(".")
    return layer if name in stacks_of(model.get_submodule(owner)) else f"{layer}.weight"


def obstacles(
    model: Any, skip: str | Iterable[str] = (), untie: bool = False, quantize_tied: bool = False
) -> dict[str, str | None]:
    """For each layer and stack, why it must stay dense, or None. It needs no values, so it serves before loading."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: (module, module.weight) for name, module in modules.items() if is_linear(module)}
    reasons = {id(module): _obstacle(module) for module, _ in layers.values()}
    for name, (module, weight) in layers.items():
        if _is_router(name, modules) and not isinstance(weight, StoredWeight):
            reasons[id(module)] = "it chooses among experts"
        if _is_adapter(name, modules):
            reasons[id(module)] = "it is an adapter"
    for name, module in modules.items():
        if stacks := {f"{name}.{stack}".lstrip("."): getattr(module, stack) for stack in stacks_of(module)}:
            layers |= {stack: (module, weight) for stack, weight in stacks.items()}
            reasons[id(module)] = obstacle_in(module) or _first(map(_obstacle_in_weight, stacks.values()))
    reasons |= dict.fromkeys(trained_by_peft(model), "PEFT trains its weight")
    reasons |= {id(layers[name][0]): SKIPPED for name in skipped(layers, skip)}
    staying = (m for m in modules.values() if reasons.get(id(m), not (quantize_tied and _can_follow(m))))
    dense = {id(p) for m in staying for p in m.parameters(recurse=False)}
    tied = None if untie else "it shares its weight with a layer that stays dense"
    sharing = {id(module) for module, weight in layers.values() if id(weight) in dense}
    return {name: reasons[id(m)] or (tied if id(m) in sharing else None) for name, (m, _) in layers.items()}


def _can_follow(module: Any) -> bool:
    return can_follow_a_head(module) and not has_hooks(module)


def _first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _why_dense(weight: Any, options: dict[str, Any] | None, only_marked: bool) -> str | None:
    if isinstance(weight, StoredWeight):
        return None
    if isinstance(weight, StoredExperts):
        return weight.obstacle()
    if isinstance(weight, Marked):
        return weight.reason
    if options is None or only_marked:
        return DENSE
    return "it has no values" if weight.is_meta else None


def _weight_of(name: str, linear: Any, options: Any) -> QuantizedWeight:
    if not isinstance(weight := linear.weight, StoredWeight):
        try:
            return quantize(dense_weight(linear), **options)
        except ArgumentError as error:
            raise ArgumentError(f"{name}: {error}") from error
    if weight.k_first != is_conv1d(linear):
        raise FormatError(
            f"{name} is a {type(linear).__name__}, whose weight lies the other way than convert took it to. "
            "Convert it again, and skip that."
        )
    return weight.quantized


def stored_weights(model: Any, options: dict[str, Any] | None) -> dict[str, QuantizedWeight]:
    """Those that `replace_layers` would give the layers of a model from a converted file. They are still on disk."""
    modules = dict(model.named_modules(remove_duplicate=False))
    free = (name for name, obstacle in obstacles(model).items() if not obstacle and name in modules)
    taken = (name for name in free if not _why_dense(modules[name].weight, options, only_marked=True))
    return {name: _weight_of(name, modules[name], options) for name in taken}


def _grouped(name: str, experts: Any, stack: str, options: Any, activations: str | None) -> GroupedLinear:
    weight = getattr(experts, stack)
    try:
        if not isinstance(weight, StoredExperts):
            weight = StoredExperts.quantizing(weight, experts.is_transposed, options)
        if weight.k_first != experts.is_transposed:
            raise ArgumentError(
                "its matrices lie the other way than convert took them to. Convert it again, and skip it."
            )
        return grouped_layer(experts, stack, weight, activations)
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from error


def _make_dense(model: Any) -> None:
    """Gives their values to the stand-ins that no layer took. Those that were shared stay so."""
    made: dict[int, tuple[Any, Any]] = {}
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            for name, tensor in held.items():
                if isinstance(tensor, StoredWeight | StoredExperts | Marked | ReadOnly):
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
    quantize_tied: bool = False,
) -> LayerReport:
    """A layer takes its stored weight, or is quantised with `options`. If any cannot be, none is replaced."""
    report, modules = LayerReport(), dict(model.named_modules(remove_duplicate=False))
    by_weight: dict[tuple[int, bool], QuantLinear] = {}
    layers: dict[int, QuantLinear] = {}
    by_stack: dict[tuple[Any, ...], GroupedLinear] = {}
    grouped: dict[Any, dict[str, GroupedLinear]] = defaultdict(dict)
    for name, obstacle in obstacles(model, skip, untie, quantize_tied).items():
        owner, _, stack = name.rpartition(".")
        linear, experts = modules.get(name), modules[owner]
        # A module of experts runs one implementation, so its stacks are quantised together or not at all.
        weights = [getattr(experts, each) for each in stacks_of(experts)] if linear is None else [linear.weight]
        if reason := obstacle or _first(_why_dense(weight, options, only_marked) for weight in weights):
            report.left_alone[name] = reason
            continue
        report.quantized.append(name)
        if linear is None:
            same = type(experts), stack, id(getattr(experts, stack)), id(getattr(experts, f"{stack}_bias", None))
            if same not in by_stack:
                by_stack[same] = _grouped(name, experts, stack, options, activations)
            grouped[experts][stack] = by_stack[same].with_bias(by_stack[same].bias)
        elif id(linear) not in layers:
            if (key := (id(linear.weight), is_conv1d(linear))) not in by_weight:
                layer = QuantLinear(
                    _weight_of(name, linear, options), None, linear.weight.dtype, activations=activations
                )
                by_weight[key] = layer.to(linear.weight.device)
            layer = layers[id(linear)] = by_weight[key].with_bias(linear.bias).train(linear.training)
            vars(layer).update(vars(linear) | vars(layer))  # a model may read attributes that it gave the layer
    heads = {id(modules[name].weight): layers[id(modules[name])] for name in report.quantized if name in modules}
    for name, module in modules.items():
        if quantize_tied and _can_follow(module) and id(module.weight) in heads:
            model.set_submodule(name, TiedEmbedding(module, heads[id(module.weight)]).train(module.training))
    for name in report.quantized:
        if name in modules:
            model.set_submodule(name, layers[id(modules[name])])
    for experts, stacks in grouped.items():
        install(experts, stacks)
    _make_dense(model)
    biases = {id(layer.bias) for layer in by_stack.values()}
    for name, parameter in model.named_parameters():
        if is_large(parameter.shape) and id(parameter) not in biases:
            report.left_alone.setdefault(name.removesuffix(".weight"), NOT_LINEAR)
    return report
