"""transformers' lists of tied weights, which must not tie a quantised layer to a dense one."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import transformers

from .grouped import GroupedLinear
from .layers import QuantLinear

Ties = dict[str, str]
"""From each tied parameter's name to its source's."""


def regrouped(ties: Ties, kind_of: Callable[[str], Any]) -> Ties:
    """The same ties, but only between parameters of one kind. A parameter whose kind is None is tied to nothing."""
    groups: dict[Any, list[str]] = defaultdict(list)
    for target, source in ties.items():
        for name in (source, target):
            if (kind := kind_of(name)) is not None and name not in groups[source, kind]:
                groups[source, kind].append(name)
    return {target: first for first, *others in groups.values() for target in others}


def declared_ties(model: Any) -> list[tuple[Any, Ties]]:
    """For each of transformers' models in `model`. They may be patterns of names, so ask before replacing layers."""
    parts = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return [(part, part.get_expanded_tied_weights_keys()) for part in parts]


def forget_replaced(part: Any, declared: Ties) -> None:
    """Or else `tie_weights`, which other libraries call freely, would put a dense weight into a quantised layer."""

    def dense(name: str) -> bool | None:
        owner, _, tensor = name.rpartition(".")
        is_a_weight = tensor == "weight" and isinstance(modules.get(owner), QuantLinear)
        return None if is_a_weight or isinstance(modules.get(name.removesuffix("_bias")), GroupedLinear) else True

    modules = dict(part.named_modules(remove_duplicate=False))
    if (kept := regrouped(declared, dense)) != declared:
        part._tied_weights_keys = kept
    part.all_tied_weights_keys = regrouped(getattr(part, "all_tied_weights_keys", {}), dense)
