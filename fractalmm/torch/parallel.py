"""Shares a model of transformers among ranks, by its own tensor-parallel plan."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from ..checkpoints.layers import by_reason, is_large, some_of
from ..errors import ArgumentError
from ..formats.sharding import bounds_of, cut, obstacle_to_cut
from ..formats.weights import QuantizedWeight
from ..runtime.arrays import to_host
from .collective_ops import agree_on_tokens
from .embedding import TiedEmbedding
from .fusing import fuse, unfuse
from .groups import Group
from .layers import QuantLinear
from .parallel_layers import ADAPTED, ColumnParallelLinear, RowParallelLinear, ShardLinear, SharedLinear
from .probing import has_hooks, probe

_LOCAL = "colwise", "rowwise"
"""Between layers of these styles, each rank has only its own columns."""
_HARMLESS = re.compile(r"replicate\w*|mla_kv_a_proj|(col|row)wise_\w+|embedding_\w+")
"""Styles that take and give whole tensors, or that work on any number of heads."""
_HEAD_COUNTS = "num_attention_heads", "num_key_value_heads"


@dataclass
class ParallelReport:
    sharded: list[str] = field(default_factory=list)
    gathering: dict[str, str] = field(default_factory=dict)
    """Blocks that cannot keep their columns apart, with the reason. Each of their layers takes a collective."""
    whole: list[str] = field(default_factory=list)
    """The matrices that every rank holds whole."""

    def __str__(self) -> str:
        lines = by_reason("gathered after each layer, as {}", self.gathering)
        lines += [f"  whole on every rank: {some_of(self.whole)}"] * bool(self.whole)
        return "\n".join([f"{len(self.sharded)} sharded layers", *lines])


def parallelize(model: Any, comm: Any) -> ParallelReport:
    """Leaves each rank of `comm` its share of `model`, a quantised model of transformers, and gives a report.

    All ranks then make the same calls, and each gets the whole result.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper
    if any(isinstance(module, ShardLinear) for module in model.modules()):
        raise ArgumentError("model is one rank's share already. Load it again.")
    was_fused, heads = unfuse(model), {each.head for each in model.modules() if isinstance(each, TiedEmbedding)}
    layers = ((name, each) for name, each in model.named_modules(remove_duplicate=False) if each not in heads)
    weights = {
        name: each.quantized_weight() for name, each in layers if type(each) is QuantLinear and not has_hooks(each)
    }
    report = shard_layers(model, comm, weights, lambda layer: {"dtype": layer._dtype, "activations": layer.activations})
    if was_fused:
        fuse(model)
    return share_the_rest(model, comm, report)


def _styles(model: Any) -> dict[str, str]:
    """By the name of each module or parameter that the plan has."""
    if not (plan := getattr(model, "tp_plan", None)):
        raise ArgumentError(
            f"{type(model).__name__} has no tensor-parallel plan. Set model.tp_plan, as in "
            "{'model.layers.*.mlp.up_proj': 'colwise', 'model.layers.*.mlp.down_proj': 'rowwise'}."
        )
    named = *model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)

    def matches(name: str, pattern: str) -> bool:
        return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)

    return {name: style for name, _ in named for pattern, style in plan.items() if matches(name, pattern)}


def _blocks(styles: Mapping[str, str]) -> dict[str, list[str]]:
    """Each name goes to the innermost module that has both a colwise and a rowwise layer, or else to ""."""

    def around(name: str) -> list[str]:
        return [name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1)]

    first, second = ({each for name in styles if styles[name] == style for each in around(name)} for style in _LOCAL)
    blocks = defaultdict(list)
    for name in styles:
        blocks[next((each for each in around(name) if each in first and each in second), "")].append(name)
    return blocks


def _works_by_column(module: Any, layers: Mapping[str, QuantizedWeight], last: str) -> bool | None:
    """Whether each column that `last` reads comes from that column of the other layers alone, as in most MLPs.

    It runs the block with stand-ins for its layers. None if that takes more than x, as attention does.
    """
    (inner, outer), random = layers[last].shape, torch.Generator().manual_seed(0)
    outputs = {name: torch.randn(1, 2, inner, generator=random) for name in layers if name != last}
    if any(layers[name].shape != (outer, inner) or name not in module._modules for name in outputs):
        return None

    def input_of_last(columns: int) -> Any:
        return probe(module, outer, {name: y[..., :columns] for name, y in outputs.items()}, last).hidden

    if (whole := input_of_last(inner)) is None:
        return None
    half = input_of_last(inner // 2)
    return half is not None and torch.allclose(whole[..., : inner // 2], half, 1e-4, 1e-6)


def _local_parts(
    model: Any, block: str, styles: Mapping[str, str], weights: Mapping[str, QuantizedWeight], ranks: int
) -> dict[str, list[slice]] | str:
    """Each rank's share of each colwise and rowwise layer or parameter of a block, or why those would not fit."""
    if unknown := {style for style in styles.values() if style not in _LOCAL and not _HARMLESS.fullmatch(style)}:
        return f"its plan has the style {min(unknown)}"
    module, local = model.get_submodule(block), [name for name, style in styles.items() if style in _LOCAL]
    parameters = {name: each for name, each in module.named_parameters(block) if name in local and each.dim() == 1}
    if not block or {styles[name] for name in local if name not in parameters} != {*_LOCAL}:
        return "the plan pairs no colwise with a rowwise layer"
    if any(f"{name}.{ADAPTED}" in weights for name in local):
        return "one of its layers has an adapter"
    if set(local) - {*weights, *parameters}:
        return "one of its layers is not quantised"
    extents = {
        name: len(parameters[name]) if name in parameters else weights[name].shape[styles[name] == "colwise"]
        for name in local
    }
    rowwise, *more = (name for name in local if styles[name] == "rowwise")
    if more or rowwise in parameters:
        return "it has several rowwise layers"
    layers = {name.removeprefix(f"{block}."): weights[name] for name in local if name in weights}
    is_by_column = _works_by_column(module, layers, rowwise.removeprefix(f"{block}."))
    if is_by_column is False:
        return "its columns depend on each other"
    if is_by_column:
        try:
            return {name: [weights[rowwise].share(rank, ranks, 0) for rank in range(ranks)] for name in local}
        except ArgumentError:
            return "it has fewer groups than there are ranks"
    config = getattr(module, "config", None) or model.config.get_text_config()
    heads, size = [getattr(config, name, None) or ranks for name in _HEAD_COUNTS], getattr(module, "head_dim", 1)
    if any(each.shape in [(count, size) for count in heads] for each in module.parameters()):
        return "it has a parameter with a row for each head"
    if any(
        count % ranks for count in (*heads, *extents.values(), *(e // size for e in extents.values() if e % size == 0))
    ):
        return f"{ranks} ranks cannot share its heads evenly"
    return {name: [bounds_of(extents[name], 1, rank, ranks) for rank in range(ranks)] for name in local}


def shard_layers(
    model: Any, comm: Any, weights: Mapping[str, QuantizedWeight], options_of: Callable[[Any], dict[str, Any]]
) -> ParallelReport:
    """Replaces the planned layers that have `weights`, reading only this rank's share of each."""
    group, styles, report, made = Group(comm), _styles(model), ParallelReport(), dict[str, Any]()
    for block, names in _blocks(styles).items():
        own = {name: styles[name] for name in names}
        parts = _local_parts(model, block, own, weights, group.size)
        if not isinstance(parts, str):
            cuts = ((weights[name], part) for name in parts if own[name] == "rowwise" for part in parts[name])
            parts = next(filter(None, (obstacle_to_cut(w, 0, part) for w, part in cuts)), parts)
        if isinstance(parts, str):
            report.gathering |= {block or "the model": parts} if set(own.values()) & {*_LOCAL} else {}
            parts = {}
        for name in names:
            axis = 1 if "colwise" in own[name] else 0 if "rowwise" in own[name] else None
            base = name if name in weights else f"{name}.{ADAPTED}"
            if base in weights and axis is not None and not _reads_its_weight(model.get_submodule(name)):
                layer = model.get_submodule(base)
                made[base] = _shard(layer, weights[base], axis, parts.get(name), group, options_of(layer))
            elif name in parts:
                whole = model.get_parameter(name)
                made[name] = nn.Parameter(whole.detach()[parts[name][group.rank]].clone(), whole.requires_grad)
    if not any(isinstance(each, ShardLinear) for each in made.values()):
        raise ArgumentError("none of the layers in the model's plan is quantised. Call quantize_model first.")
    for name, replacement in made.items():
        if replacement is not None:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, replacement)
            report.sharded += [name] * isinstance(replacement, ShardLinear)
    return report


def _reads_its_weight(layer: Any) -> bool:
    """PEFT's DoRA takes the norms of the whole of it."""
    return any(getattr(layer, "use_dora", {}).values())


def _shard(layer: Any, w: QuantizedWeight, axis: int, parts: Any, group: Group, options: dict[str, Any]) -> Any:
    """Without `parts`, it takes and gives whole tensors. It is None if the weight is too small to share."""
    is_local, bias = parts is not None, layer.bias
    try:
        parts = parts or [w.share(rank, group.size, axis) for rank in range(group.size)]
    except ArgumentError:
        return None
    part = parts[group.rank]
    own = w.part(part, axis) if is_local else QuantizedWeight(*cut(w, axis, part)).to(w.scale)
    if axis == 0:
        columns = None if is_local else part if w.order is None else to_host(w.order)[part]
        shard: Any = RowParallelLinear(own, bias, group.comm, columns=columns, **options)
    else:
        bias = None if bias is None else nn.Parameter(bias.detach()[part].clone(), bias.requires_grad)
        widths = None if is_local else [each.stop - each.start for each in parts]
        shard = ColumnParallelLinear(own, bias, group.comm, widths=widths, **options)
    vars(shard).update(vars(layer) | vars(shard))  # a model may read attributes that it gave the layer
    return shard.train(layer.training)


def share_the_rest(model: Any, comm: Any, report: ParallelReport) -> ParallelReport:
    """A dense head's arithmetic is shared, though its weight is not. The report gets all that stays whole."""
    group = Group(comm)
    for name, layer in list(model.named_modules()):
        is_a_head = layer is model.get_output_embeddings() and type(layer) is nn.Linear and not has_hooks(layer)
        if is_a_head and layer.out_features >= group.size:
            model.set_submodule(name, SharedLinear(layer, comm))
        elif hasattr(layer, "packed") and not isinstance(layer, ShardLinear):
            report.whole.append(name)
    report.whole += [name.removesuffix(".weight") for name, each in model.named_parameters() if is_large(each.shape)]
    model.get_decoder().register_forward_pre_hook(partial(_check_tokens, group), with_kwargs=True)
    model._get_static_cache_init_shape = _unknown
    return report


def _check_tokens(group: Group, decoder: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    """Ranks that have sampled different tokens would add up parts of different texts."""
    if isinstance(tokens := arguments[0] if arguments else named.get("input_ids"), torch.Tensor):
        agree_on_tokens(tokens, group.name)


def _unknown() -> None:
    """transformers then sizes a static cache by its first keys, and not by the whole model's heads."""
