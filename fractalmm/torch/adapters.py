"""PEFT trains parameters, and passes over a quantised weight, which is none. Importing this makes that an error."""

from functools import partial
from typing import Any

from torch import nn

from ..checkpoints.layers import some_of
from ..errors import ArgumentError
from .embedding import TiedEmbedding
from .grouped import GroupedLinear
from .layers import QuantLinear


def _is_a(module: Any, name: str) -> bool:
    """By name, since PEFT is optional."""
    return any(kind.__name__ == name for kind in type(module).__mro__)


def trained_by_peft(model: Any) -> set[int]:
    """The ids of the modules whose weights PEFT copies, or adds to as parameters."""
    copied = (each.original_module for each in model.modules() if _is_a(each, "ModulesToSaveWrapper"))
    added_to = (each.base_layer for each in model.modules() if _is_a(each, "ParamWrapper"))
    return {id(part) for module in copied for part in module.modules()} | set(map(id, added_to))


def _quantized_weights(model: Any) -> list[str]:
    """By the names that they had as parameters."""
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, QuantLinear | GroupedLinear))
    return [name.replace(".base_layer", "") + ".weight" * isinstance(each, QuantLinear) for name, each in layers]


def _inject_parameters(tuner: Any, peft_config: Any, model: Any, **options: Any) -> Any:
    """Only here has PEFT turned a config's names for single experts into `target_parameters`."""
    targets = tuple(f".{target}" for target in peft_config.target_parameters)
    if names := [name for name in _quantized_weights(model) if f".{name}".endswith(targets)]:
        raise ArgumentError(
            f"the adapter is for {some_of(names)}, which PEFT cannot adapt once quantised. Quantise the dense model "
            'with a skip that names them, such as skip="experts", or leave them out of a new adapter\'s targets.'
        )
    return type(tuner)._inject_parameters(tuner, peft_config=peft_config, model=model, **options)


def _guard(owner: nn.Module, name: str, module: Any) -> None:
    if name == "model" and _is_a(owner, "BaseTuner") and _quantized_weights(module):
        vars(owner)["_inject_parameters"] = partial(_inject_parameters, owner)
    is_copied = name == "original_module" and _is_a(owner, "ModulesToSaveWrapper")
    if is_copied and any(isinstance(part, QuantLinear | GroupedLinear | TiedEmbedding) for part in module.modules()):
        raise ArgumentError(
            f"modules_to_save names a quantised {type(module).__name__}, whose copy PEFT could not train. "
            'Quantise the dense model with a skip that names it or its tied head, such as skip="lm_head".'
        )


nn.modules.module.register_module_module_registration_hook(_guard)
