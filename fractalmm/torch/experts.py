"""The experts of a mixture, through transformers' interface for them.

The experts' module keeps its class, and so its activation and any norm. Each of its stacks becomes a `GroupedLinear`.
"""

import copy
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from .. import epilogues
from ..checkpoints.experts import DOWN, GATE_UP, UP, can_fuse_gate, pairing
from ..checkpoints.saved import METHOD
from ..errors import ArgumentError
from .grouped import GroupedLinear
from .probing import can_be_skipped
from .stored import StoredExperts

_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"
_SILUS = "torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation"


def full_name(kind: Any) -> str:
    """Of a class or a function."""
    return f"{getattr(kind, '__module__', '')}.{getattr(kind, '__qualname__', '')}"


def stacks_of(module: Any) -> tuple[str, ...]:
    """The names of its dense stacks, if `use_experts_implementation` has made it a module of experts."""
    if not {"has_gate", "is_transposed", "_is_expert_parallel"} <= vars(module).keys():
        return ()
    names = GATE_UP if module.has_gate else UP, DOWN
    return names if all(module._parameters.get(name) is not None for name in names) else ()


def obstacle_in(experts: Any) -> str | None:
    """Why the module would not run `experts_forward`, or not rightly."""
    forward = type(experts).forward
    interface = (
        inspect.getclosurevars(forward).nonlocals.get("experts_interface") if inspect.isfunction(forward) else ()
    )
    if "forward" in vars(experts) or METHOD not in (interface or ()):
        return f"its {type(experts).__name__} has a forward that is not transformers' interface for experts"
    return "its experts are spread over ranks" if experts._is_expert_parallel else None


def _is_silu(activation: Any) -> bool:
    return full_name(type(activation)) in _SILUS


def _is_plain_silu(activation: Any) -> bool:
    """A user may replace it, or give it a hook, at any time."""
    return _is_silu(activation) and can_be_skipped(activation)


def _gate_of(experts: Any) -> tuple[Any, bool]:
    """The epilogue that computes the module's `_apply_gate`, if one is known to, and whether gate and up alternate."""
    gate = full_name(experts._apply_gate)
    if gate == _DEFAULT_GATE and _is_silu(experts.act_fn):
        return epilogues.swiglu(), False
    if gate == _GPT_OSS_GATE and math.isfinite(experts.limit):
        return epilogues.clamped_swiglu(experts.alpha, experts.limit), True
    return None, False


def grouped_layer(experts: Any, name: str, stored: StoredExperts, activations: str | None) -> GroupedLinear:
    """For one of the module's stacks, whose quantised values are `stored`."""
    fuses = name == GATE_UP and can_fuse_gate(stored.columns)
    epilogue, paired = _gate_of(experts) if fuses else (None, False)
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    if paired and bias is not None:
        bias = nn.Parameter(bias.detach()[:, torch.from_numpy(pairing(stored.columns))], bias.requires_grad)
    weight = stored.stacked(paired)
    layer = GroupedLinear(weight, epilogue=epilogue, activations=activations, k_first=stored.k_first, paired=paired)
    return layer.to(stored.device).with_bias(bias)


def install(experts: Any, layers: dict[str, GroupedLinear]) -> None:
    for name, layer in layers.items():
        del experts._parameters[name]
        experts._parameters.pop(f"{name}_bias", None)
        experts.add_module(name, layer.train(experts.training))
    # The model's config chooses for all of its experts, and some of those may stay dense.
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = METHOD
    experts.register_state_dict_post_hook(_version_to_dense_name)
    experts.register_load_state_dict_pre_hook(_version_to_layer)


def _layer_names(experts: Any, prefix: str) -> list[str]:
    return [prefix + name for name, child in experts.named_children() if isinstance(child, GroupedLinear)]


def _version_to_dense_name(experts: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """As a `QuantLinear`'s does, it takes the dense weight's name, so that dense experts refuse this state."""
    for name in _layer_names(experts, prefix):
        state[name] = state.pop(f"{name}.weight")


def _version_to_layer(experts: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in _layer_names(experts, prefix):
        if name in state:
            state[f"{name}.weight"] = state.pop(name)


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For `ALL_EXPERTS_FUNCTIONS`. No shape depends on the routing, and the host never reads it."""
    first, down = getattr(experts, GATE_UP if experts.has_gate else UP), experts.down_proj
    if not isinstance(down, GroupedLinear):
        raise ArgumentError(f"experts_implementation is {METHOD!r}, but the experts are dense. Use quantize_model.")
    chosen, order = top_k_index.reshape(-1).long().sort(stable=True)
    counts = chosen.new_zeros(down.num_experts).scatter_add(0, chosen, torch.ones_like(chosen))
    is_fused = first.epilogue is not None and (first.paired or _is_plain_silu(experts.act_fn))
    rows = first(hidden_states[order // top_k_index.shape[-1]], counts, with_epilogue=is_fused)
    if not is_fused:
        rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = down(rows, counts)
    if experts.has_post_expert_norm:
        rows = experts._apply_post_expert_norm(rows, chosen)
    by_token = (
        torch.empty_like(rows).index_copy(0, order, rows).view(len(hidden_states), top_k_index.shape[-1], rows.shape[1])
    )
    weights = top_k_weights.reshape(*by_token.shape[:2], 1)
    return (by_token * weights).sum(1).to(hidden_states.dtype)
