"""What a tensor's name and dtype tell: that it holds codes, or that a model can do without it."""

import re

_PART_OF_A_LAYER = re.compile(
    r".*(\.qweight|\.weight_packed|\.weight_scale(_inv)?|\.weight\.form|_blocks|\.absmax|\.SCB)"
)
_WEIGHT = re.compile(r"(.*\.)?(\w*weight\w*|\w+_proj|packed)")
_NEVER_READ = re.compile(
    r"(.*\.)?("
    r"(\w*att\w*\.)(bias|masked_bias|causal_mask)"  # masks, which models now make for themselves
    r"|inv_freq|position_ids|token_type_ids|num_batches_tracked"
    r"|(k|v|q|kv|input|output|activation)_(scale|zero_point)"  # activations and caches are not rounded
    r")"
)
_OTHER_HEAD = re.compile(r"(.*\.)?(pooler|cls|classifier|score|qa_outputs|mtp|\w+_head)\..*")


def holds_codes(name: str, dtype: str) -> bool:
    """Whether it is part of a quantised layer, so that its numbers are not the weight's."""
    narrow = dtype.lower().startswith(("float8", "float4", "f8", "f6", "f4")) and not is_never_read(name)
    integers = dtype in ("int8", "uint8", "int16", "int32") and _WEIGHT.fullmatch(name)
    return bool(narrow or integers or _PART_OF_A_LAYER.fullmatch(name))


def is_never_read(name: str) -> bool:
    return bool(_NEVER_READ.fullmatch(name))


def is_of_a_head(name: str) -> bool:
    """A checkpoint may have heads for other tasks than the model's."""
    return bool(_OTHER_HEAD.fullmatch(name))
