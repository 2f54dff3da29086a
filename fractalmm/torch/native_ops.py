"""A native op for each operator whose one result is y, from its table: torch.ops.fractalmm.launch_<kind>.

Compiled graphs call these. Their kernel is C, which comes to Python only with a key that is not in the cache yet. Their
`form` is a dict as text: the `kind`, the fields that `bind_arrays` needs, `n`, and `out` unless y has x's dtype.
"""

import ast
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..formats.formula import parse
from ..operators import KINDS
from ..packaging.cache import source_digest
from ..packaging.sources import IN_USE
from ..runtime import native
from ..runtime.call import Bound, call
from .nz import tiles_of

_library = torch.library.Library("fractalmm", "FRAGMENT")
# PyTorch keeps compiled graphs on disk by their custom ops' names alone, though each release lowers those its own way.
torch.compiler.config.cache_key_tag += f" fractalmm {source_digest('operators', 'torch')}"


def form_of(fields: dict[str, Any]) -> str:
    """Inductor writes it into C++ without escaping, so it has no double quote and no backslash."""
    formula = {"epilogue": parse(fields["epilogue"]).text} if "epilogue" in fields else {}
    return repr(fields | formula)


def fields_of(form: str) -> dict[str, Any]:
    return dict(ast.literal_eval(form))


def launch(form: str, inputs: tuple[Any, ...]) -> Tensor:
    """What such an op does, without PyTorch's dispatcher."""
    return call(IN_USE, (form, *inputs, None), _bind, form, inputs)


def _bind(form: str, inputs: tuple[Any, ...]) -> Bound:
    fields, (x, weight, *others) = fields_of(form), inputs
    if fields.get("layout") == "nd" and (tiles := tiles_of(weight, fields["weight"])) is not None:
        weight, fields["layout"] = tiles, "nz"
    with torch.no_grad():
        return KINDS[fields["kind"]].bind_arrays(fields, x, weight, *others)


def _outcome(form: str, inputs: tuple[Any, ...]) -> tuple[Tensor | None, str]:
    """For the C kernel, which can raise only a RuntimeError."""
    try:
        with torch.no_grad():
            return launch(form, inputs), ""
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"


def check_devices(x: Tensor, *others: Any) -> None:
    """One argument on the meta device sends a call to the fake op, whose result would be memory that nothing wrote."""
    for other in others:
        if isinstance(other, Tensor) and other.device != x.device and not x.is_meta:
            raise ArgumentError(f"an argument is on {other.device}, but x is on {x.device}. Load or move it first.")


def fake(x: Tensor, *rest: Any) -> Tensor:
    check_devices(x, *rest)
    fields = fields_of(rest[-1])
    return x.new_empty(
        (*x.shape[:-1], fields["n"]), dtype=getattr(torch, fields["out"]) if "out" in fields else x.dtype
    )


def _register_kernel(name: str) -> None:
    if native.open_torch(Tensor, torch.nn.Parameter):
        native.register_torch_op(name, _outcome)


for _kind in KINDS.values():
    if _kind.PARAMETERS[-1].name == "y" and not _kind.is_collective():
        _name, _inputs = f"launch_{_kind.kind}", "".join(f"Tensor? {name}, " for name in _kind.inputs())
        _library.define(f"{_name}({_inputs}str form) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.register_fake(f"fractalmm::{_name}", fake, lib=_library)
        # Importing compiles nothing, so this serves until the first kernel has been loaded.
        _library.impl(_name, lambda *given: launch(given[-1], given[:-1]), "CompositeExplicitAutograd")
        native.when_loaded(partial(_register_kernel, _name))
