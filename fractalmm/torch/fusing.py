"""`fuse`: it finds which of a model's layers can run as one, by running the model's own code on stand-ins for them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import epilogues
from ..checkpoints.layers import by_reason
from ..errors import ArgumentError
from ..formats.table import FORMATS
from ..operators.epilogue import HALF_MULTIPLE
from .joints import Fused, Joint, Member, Mlp, Sharing
from .layers import QuantLinear
from .parallel_layers import ColumnParallelLinear
from .probing import has_hooks, probe

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass
class FusionReport:
    fused: dict[str, str] = field(default_factory=dict)
    """Each module that was rewritten, and how."""
    left_alone: dict[str, str] = field(default_factory=dict)
    """Each other one that has several quantised layers, and why."""

    def __str__(self) -> str:
        lines = *by_reason("{}", self.fused), *by_reason("left alone, as {}", self.left_alone)
        return "\n".join([f"{len(self.fused)} fused modules", *lines])


def fuse(model: Any, example: Mapping[str, Any] | None = None) -> FusionReport:
    """Joins the quantised layers that share an input, and folds each MLP's activation into its kernel, in place.

    Args:
        model: A quantised model.
        example: The keyword arguments of a call of the model. A model of transformers brings its own.

    Returns:
        A report: `fused` says how each module was rewritten, and `left_alone` why others were not.
    """
    unfuse(model)
    modules = dict(model.named_modules())
    layers = {name: _layers_in(module) for name, module in modules.items()}
    if not any(layers.values()):
        raise ArgumentError("model has no quantised layer. Call quantize_model first.")
    report, sharing = FusionReport(), _sharing_an_input(model, example)
    for name, module in modules.items():
        if len(layers[name]) < 2:
            continue
        if "forward" in vars(module):
            report.left_alone[name] = "its forward has been replaced"
        elif how := _fuse_mlp(module, layers[name]):
            report.fused[name] = how
        elif isinstance(sharing, str):
            report.left_alone[name] = sharing
        else:
            groups = [[each for each in group if each in layers[name].values()] for group in sharing[module]]
            obstacles = [_obstacle(group) for group in groups if len(group) > 1]
            if joints := [Joint(group) for group in groups if len(group) > 1 and not _obstacle(group)]:
                report.fused[name] = _join(module, joints, layers[name])
            else:
                report.left_alone[name] = next(filter(None, obstacles), "its layers take different inputs")
    return report


def unfuse(model: Any) -> bool:
    """Whether it had been fused."""
    found = [module for module in model.modules() if isinstance(getattr(module.forward, "__self__", None), Fused)]
    for module in found:
        for joint in vars(module).pop("forward").__self__.joints:
            joint.dissolve()
    return bool(found)


def _layers_in(module: Any) -> dict[str, QuantLinear]:
    return {name: each for name, each in module.named_children() if isinstance(each, QuantLinear)}


def _is_plain(layer: Any) -> bool:
    """Whether all that it does is multiply."""
    is_local = type(layer) is ColumnParallelLinear and not (layer.gather_input or layer.widths)
    return (type(layer) is QuantLinear or is_local) and not has_hooks(layer)


def _obstacle(layers: Sequence[QuantLinear]) -> str | None:
    """Joined layers' tiles and scales must lie side by side, so that each can still have its own."""

    def kind(layer: QuantLinear) -> tuple[Any, ...]:
        factors = (None if each is None else (each.dtype, each.shape[:-1]) for each in (layer.scale, layer.offset))
        side = layer.out_features // layer.scale.shape[-1]
        return (
            layer.weight_dtype,
            layer.in_features,
            layer.group_size,
            layer.activations,
            layer.packed.device,
            side,
            *factors,
        )

    if not all(map(_is_plain, layers)):
        return "a layer has hooks, or does more than multiply"
    if any(each.order is not None or each.transposed for each in layers):
        return "a weight is act-order, or transposed"
    if len(kinds := set(map(kind, layers))) > 1 or (side := kinds.pop()[5]) not in (1, layers[0].group_size):
        return "its layers are quantised differently, or by tensor"
    unit = max(side, FORMATS[layers[0].weight_dtype].tile_width)
    return f"a layer's width is no multiple of {unit}" if any(each.out_features % unit for each in layers) else None


def _join(module: Any, joints: list[Joint], layers: Mapping[str, QuantLinear]) -> str:
    for joint in joints:
        for place, member in enumerate(joint.members):
            member.forward = Member(joint, place).forward  # type: ignore[method-assign]
    module.forward, names = Sharing(module, joints).forward, {layer: name for name, layer in layers.items()}
    return "; ".join(f"{', '.join(names[each] for each in joint.members)} in one matmul" for joint in joints)


def _sharing_an_input(model: Any, example: Mapping[str, Any] | None) -> Mapping[Any, list[list[QuantLinear]]] | str:
    """For each module, its layers that are called once, on one unchanged tensor; or why that is unknown."""
    if (example := example or getattr(model, "dummy_inputs", None)) is None:
        return "there is no example of the model's input"
    parents = {layer: module for module in model.modules() for layer in _layers_in(module).values()}
    calls: list[tuple[QuantLinear, Tensor, int]] = []

    def stand_in(layer: Any, x: Tensor, *more: Any, **named: Any) -> Tensor:
        calls.append((layer, x, x._version))
        return x.new_zeros((*x.shape[:-1], sum(getattr(layer, "widths", None) or [layer.out_features])))

    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        for layer in (layer for layer in parents if "forward" not in vars(layer)):
            layer.forward = partial(stand_in, layer)  # type: ignore[method-assign]
            stack.callback(delattr, layer, "forward")
        device = next(iter(parents)).packed.device
        try:
            model(**{key: value.to(device) if isinstance(value, Tensor) else value for key, value in example.items()})
        except Exception as error:
            return f"the example does not run ({type(error).__name__}: {error})"
    groups: defaultdict[tuple[Any, int, int], list[QuantLinear]] = defaultdict(list)
    counts = Counter(layer for layer, _, _ in calls)
    for layer, x, version in calls:
        groups[parents[layer], id(x), version] += [layer] * (counts[layer] == 1)
    found: defaultdict[Any, list[list[QuantLinear]]] = defaultdict(list)
    for (parent, _, _), group in groups.items():
        found[parent].append(group)
    return found


def _fuse_mlp(module: Any, layers: Mapping[str, QuantLinear]) -> str | None:
    # Any other tensor could change what the module computes, as could another module's hooks.
    others = [each for name, child in module.named_children() if name not in layers for each in child.modules()]
    has_state = any(each._parameters or each._buffers for each in (module, *others))
    if len(layers) > 3 or has_state or any(map(has_hooks, others)):
        return None
    for *first, last in permutations(layers):
        taken = [layers[name] for name in first]
        for name, epilogue in _epilogues_between(module, dict(zip(first, taken, strict=True)), last):
            fits = epilogue.parts == 1 or layers[last].in_features % HALF_MULTIPLE == 0
            if fits and (_is_plain(taken[0]) if len(taken) == 1 else not _obstacle(taken)):
                module.forward = Mlp(module, first, last, epilogue).forward
                return f"{', '.join(first)} and {name} in one matmul"
    return None


def _epilogues_between(module: Any, first: Mapping[str, QuantLinear], last: str) -> Iterator[tuple[str, Any]]:
    """Those under which `module(x)` is `last` of the `first` layers' results, on values of every size and type."""
    k, inner = next(iter(first.values())).in_features, module._modules[last].in_features
    widths, random = [each.out_features for each in first.values()], torch.Generator().manual_seed(0)
    if widths not in ([inner], [2 * inner], [inner, inner]):
        return
    totals = torch.randn(1, 8, sum(widths), generator=random) * torch.logspace(-2, 5, 8)[:, None]
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        hidden, is_bare = probe(module, k, dict(zip(first, totals.to(dtype).split(widths, -1), strict=True)), last)
        if hidden is None or not is_bare or (hidden.dtype, hidden.shape) != (dtype, (1, 8, inner)):
            return
    gate, *up = totals.chunk(sum(widths) // inner, -1)
    factor = up[0] if up else torch.ones(())
    for name, function in _ACTIVATIONS.items():
        if ((hidden - function(gate) * factor).abs() <= 4e-6 * (gate * factor).abs()).all():
            epilogue = getattr(epilogues, name)()
            yield name, replace(epilogue, formula=f"{epilogue.formula} * t1", parts=2) if up else epilogue
