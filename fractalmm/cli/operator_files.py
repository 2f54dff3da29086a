"""Reads a list of operators from TOML, a table for each with the fields of its signature; or from a weight file."""

import dataclasses
import difflib
import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .. import epilogues
from ..checkpoints.converted import operators_in
from ..errors import ArgumentError
from ..operators import KINDS, Operator
from ..packaging.export import check_name

_MOST_BYTES = 1 << 20
_EXAMPLE = 'Each operator is a table: [up_proj], and under it k = 4096, n = 14336, weight = "int4", and so on.'
_TELLING_KEYS = {"x1": "all_gather_matmul", "mode": "all_gather_matmul", "experts": "grouped_matmul"}
_BUILT_IN = {
    name: getattr(epilogues, name) for name in ("relu", "gelu", "gelu_tanh", "silu", "swiglu", "clamped_swiglu")
}
_NICKNAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "fp8": "float8_e4m3fn",
    "fp4": "float4_e2m1fn",
}


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(_NICKNAMES.get(word.lower(), word.lower()), list(known), 1)
    return f" Did you mean {close[0]!r}?" if close else ""


def read_operators(path: Path, activations: str | None = None) -> dict[str, Operator]:
    """`activations` is for the layers of a weight file."""
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if data[4:9] == b"\0\0\0\0{":  # safetensors: a header's length, and the header
        return operators_in(path, activations)
    if activations:
        raise ArgumentError(f'--activations is for a converted checkpoint. In {path}, write activations = "int8".')
    if len(data) > _MOST_BYTES:
        raise ArgumentError(f"{path} is over 1 MiB, which is too much for a list of operators. Is it the right file?")
    # Only a comment can hold anything but ASCII, so what does not decode loses nothing.
    text = data.decode(json.detect_encoding(data), "replace")
    try:
        tables = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Escaped, a no-break space or a curly quote shows itself.
        lines = [text.split("\n")[int(number) - 1][:80] for number in re.findall(r"\(at line (\d+),", str(error))[-1:]]
        quoted = f" in {lines[0].rstrip()!a}" if lines else ""
        raise ArgumentError(f"{path} is not valid TOML: {error}{quoted}. {_EXAMPLE}") from error
    if not tables:
        raise ArgumentError(f"{path} lists no operator. {_EXAMPLE}")
    try:
        return {name: _operator(name, table) for name, table in tables.items()}
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from error


def _operator(name: str, table: Any) -> Operator:
    if not isinstance(table, dict):
        raise ArgumentError(f"{name!r} is not a table. {_EXAMPLE}")
    check_name("an operator's name", name)
    if nested := next((key for key, value in table.items() if isinstance(value, dict)), None):
        raise ArgumentError(f"[{name}.{nested}] is a table within a table. Give it a name without dots.")
    kind = table.pop("kind", next((kind for key, kind in _TELLING_KEYS.items() if key in table), "weight_quant_matmul"))
    if not isinstance(kind, str) or kind not in KINDS:
        raise ArgumentError(
            f"[{name}] kind is {kind!r}, but must be {' or '.join(KINDS)}.{_suggestion(str(kind), KINDS)}"
        )
    fields = [field.name for field in dataclasses.fields(KINDS[kind])]
    if unknown := next((key for key in table if key not in fields), None):
        hint = _suggestion(unknown, ["kind", *fields]) or f" It takes {', '.join(fields)}."
        raise ArgumentError(f"[{name}] has the key {unknown!r}, which {kind} does not.{hint}")
    if missing := [key for key in ("k", "n") if key in fields and key not in table]:
        raise ArgumentError(
            f"[{name}] lacks {' and '.join(missing)}. The weight's shape is (k, n): inputs, then outputs."
        )
    if built_in := _BUILT_IN.get(str(table.get("epilogue")).strip().lower()):
        bound = built_in()
        if bound.parts > 1 and "parts" not in fields:
            raise ArgumentError(f"[{name}] epilogue is {table['epilogue']!r}, but {kind} cannot pair columns.")
        table = ({"parts": bound.parts} if "parts" in fields else {}) | table | {"epilogue": bound.formula}
    try:
        return KINDS[kind](**table)
    except ArgumentError as error:
        # Messages read "<key> is <value>, but must be <this> or <that>."
        key, _, rule = str(error).partition(" is ")
        value = table.get(key.removesuffix("_dtype"))
        hint = _suggestion(value, re.findall(r"\w+", rule.partition("must be")[2])) if isinstance(value, str) else ""
        raise ArgumentError(f"[{name}] {error}{hint}") from error
