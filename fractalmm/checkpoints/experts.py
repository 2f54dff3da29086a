"""How checkpoints name the experts of a mixture.

Some have a layer for each expert. Others have stacks: tensors whose first axis is the expert. A converted file holds
each matrix of a stack as a weight of its own.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import FormatError
from ..formats.table import FLOATS
from ..formats.weights import QuantizedWeight
from ..operators.epilogue import HALF_MULTIPLE
from .configs import nested
from .layers import is_large
from .source import CONFIGS, Checkpoint

GATE_UP, UP, DOWN = STACKS = "gate_up_proj", "up_proj", "down_proj"
"""The names that transformers gives to stacks."""
_IN_A_STACK = re.compile(r"((?:.*\.)?experts\.\w+_proj)\.(\d+)(\.t)?\.weight")
_OF_ONE_EXPERT = re.compile(r"((?:.*\.)?experts)\.(\d+)\.(\w+)\.weight")
_LAYERS_OF_A_STACK = (
    (GATE_UP, ("gate_proj", "up_proj")),
    (GATE_UP, ("w1", "w3")),
    (UP, ("up_proj",)),
    (DOWN, ("down_proj",)),
    (DOWN, ("w2",)),
)
"""The usual names of an expert's layers, and the stack that transformers joins them into."""
_NO_INTERFACE = ("llama4_text",)
"""Their stacks have the usual names, but their experts' module cannot be given another implementation."""

Stack = tuple[list[QuantizedWeight], bool]
"""Each expert's weight, and whether the dense stack is (experts, k, n), and not (experts, n, k)."""


def expert_key(stack: str, expert: int, k_first: bool) -> str:
    return f"{stack}.{expert}{'' if k_first else '.t'}.weight"


def without_stacks(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Stack]]:
    """A converted file's other tensors, and its stacks."""
    others, found = {}, defaultdict[tuple[str, bool], dict[int, QuantizedWeight]](dict)
    for key, value in tensors.items():
        if isinstance(value, QuantizedWeight) and (parts := _IN_A_STACK.fullmatch(key)):
            found[parts[1], not parts[3]][int(parts[2])] = value
        else:
            others[key] = value
    for (name, _), each in found.items():
        if sorted(each) != list(range(len(each))) or len({weight.shape for weight in each.values()}) > 1:
            raise FormatError(f"{name} lacks some experts, or they differ in shape. Convert the model again.")
    return others, {name: ([each[e] for e in sorted(each)], k_first) for (name, k_first), each in found.items()}


def stacks_of_layers(tensors: Mapping[str, Any]) -> dict[str, list[list[QuantizedWeight]]]:
    """For experts that have layers of their own: the stacks that they will be, with each expert's parts."""
    modules = defaultdict[str, dict[str, dict[str, Any]]](lambda: defaultdict(dict))
    for key, value in tensors.items():
        if isinstance(value, QuantizedWeight) and (parts := _OF_ONE_EXPERT.fullmatch(key)):
            modules[parts[1]][parts[2]][parts[3]] = value
    stacks = {}
    for module, experts in modules.items():
        for stack, names in _LAYERS_OF_A_STACK:
            if all(name in layers for layers in experts.values() for name in names):
                stacks[f"{module}.{stack}"] = [[layers.pop(name) for name in names] for layers in experts.values()]
    return stacks


def dense_stacks(checkpoint: Checkpoint) -> dict[str, bool | None]:
    """Each tensor that may be a stack, and whether k is its matrices' first axis. None if only the model can tell."""
    shapes = {name: checkpoint.shape(name) for name in checkpoint.names if checkpoint.dtype(name) in FLOATS}
    stacks = dict[str, bool | None].fromkeys(
        n for n, shape in shapes.items() if len(shape) == 3 and is_large(shape[1:])
    )
    if any(part.get("model_type") in _NO_INTERFACE for part in nested(checkpoint.settings(CONFIGS[0]))):
        return stacks
    for gate_up in [name for name in stacks if f".{name}".endswith(f".experts.{GATE_UP}")]:
        if (down := gate_up.removesuffix(GATE_UP) + DOWN) in stacks:
            experts, rows, columns = shapes[down]
            # The first projection is twice as wide as the second is deep, which fits only one way round.
            ways: dict[Any, bool] = {(experts, columns, 2 * rows): True, (experts, 2 * columns, rows): False}
            stacks[gate_up] = stacks[down] = ways.get(shapes[gate_up])
    return stacks


def pairing(columns: int, undo: bool = False) -> np.ndarray:
    """The order that brings gate and up from alternate columns to the two halves, as an epilogue needs them."""
    return np.arange(columns).reshape((2, -1) if undo else (-1, 2)).T.ravel()


def can_fuse_gate(columns: int) -> bool:
    """Whether an epilogue can pair so many columns of gate and up."""
    return columns % (2 * HALF_MULTIPLE) == 0
