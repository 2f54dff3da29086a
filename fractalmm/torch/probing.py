"""What a module does besides calling its layers: its hooks, and its own code, which is run on stand-ins for them."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks


def has_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def can_be_skipped(module: Any) -> bool:
    """Whether nothing would miss its being called, if a kernel did its arithmetic."""
    return not (has_hooks(module) or _global_forward_hooks or _global_forward_pre_hooks)


class Probe(NamedTuple):
    hidden: Tensor | None
    """What the last layer was given, if it was called once."""
    is_bare: bool
    """Whether the other layers got the block's input as it came, and the last one's result was returned as it is."""


def probe(block: Any, k: int, outputs: Mapping[str, Tensor], last: str) -> Probe:
    """Runs `block` for inference on rows of k values. Its layers give their `outputs`, and one more is named `last`."""
    example, inputs, hidden = next(iter(outputs.values())), list[Tensor](), list[Tensor]()

    def giving(y: Tensor, seen: list[Tensor], given: Tensor) -> Tensor:
        seen.append(given)
        return y

    with torch.inference_mode(False), torch.no_grad():  # only then does a tensor count the writes to it
        x, result, returned = example.new_ones(*example.shape[:-1], k), example.new_ones(*example.shape[:-1], k), None
        twin = _for_inference(block)
        twin._modules |= {name: partial(giving, y.clone(), inputs) for name, y in outputs.items()}
        twin._modules[last] = partial(giving, result, hidden)
        with suppress(Exception):  # it may need more than x, or a result of another shape
            returned = type(block).forward(twin, x)
    is_bare = x._version == result._version == 0 and all(each is x for each in inputs) and returned is result
    return Probe(hidden[0] if len(hidden) == 1 else None, is_bare)


def _for_inference(module: Any) -> Any:
    """A copy that shares its tensors."""
    twin = copy.copy(module)
    twin.training = False
    twin._modules = {name: _for_inference(each) for name, each in module._modules.items() if each is not None}
    return twin
