"""AWQ's scaled activation. AWQ multiplies the next layer's rows by these scales, and stores them as `act.scales`."""

from typing import Any

from torch import Tensor, nn

_ACTIVATIONS = ("act", "act_fn", "gelu_impl")


class ScaledActivation(nn.Module):
    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act, self.scales = act, nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) / self.scales.to(x.dtype)


def module_named(model: Any, name: str) -> str | None:
    """The model's name for a checkpoint's module. Either of them may be the base model alone."""
    prefix = getattr(model, "base_model_prefix", "")
    for candidate in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")):
        try:
            model.get_submodule(candidate)
        except AttributeError:
            continue
        return candidate
    return None


def scale_activation(model: Any, key: str, scales: Tensor) -> bool:
    """Whether the stored tensor `key` is such scales, which then are applied."""
    owner, _, part = key.rpartition(".")
    if part != "scales" or scales.dim() != 1 or owner.rpartition(".")[2] not in _ACTIVATIONS:
        return False
    if (name := module_named(model, owner)) is None or hasattr(act := model.get_submodule(name), "scales"):
        return False
    model.set_submodule(name, ScaledActivation(act, scales))
    return True
