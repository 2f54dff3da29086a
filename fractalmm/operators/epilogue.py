"""The rules for an operator's epilogue: its formula, and the operands that the formula reads."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..formats.formula import MOST_OPERANDS, parse
from ..formats.random import random_factors
from ..formats.table import FLOATS
from ..runtime.arrays import as_array, empty_beside, moved, to_host
from .table import Parameter, Tensor

if TYPE_CHECKING:
    from ..ir.matmul import Epilogue

KINDS = ("element", "row", "column", "scalar")
"""An operand has a value for each of these."""
OUTPUT_TYPES = (*FLOATS, "int8")
NO_OPERANDS = (None,) * MOST_OPERANDS
HALF_MULTIPLE = 32
"""With two parts, the second must start where a tile of any weight does."""


@dataclass(frozen=True, eq=False)
class BoundEpilogue:
    """A formula with its operands, as calling an epilogue gives it."""

    formula: str
    parts: int = 1
    operands: tuple[Any, ...] = ()
    names: tuple[str, ...] = ()
    """Of the operands, for errors."""

    def to(self, where: Any) -> "BoundEpilogue":
        return replace(self, operands=tuple(moved(as_array("operand", each), where) for each in self.operands))


def _tensor(number: int, op: Any) -> Tensor | None:
    if number >= len(op.operands):
        return None
    kind, dtype = op.operands[number].split()
    return Tensor(dtype, (op.n if kind in ("element", "column") else 1,), rows=int(kind in ("element", "row")))


OPERAND_PARAMETERS = tuple(
    Parameter(f"operand_{number}", partial(_tensor, number), has_rows_of_y=True) for number in range(MOST_OPERANDS)
)


def checked_fields(op: Any, default_y: str) -> dict[str, Any]:
    """An operator's `epilogue`, `parts`, `operands` and `y`, each in its one spelling."""
    if not isinstance(op.epilogue, str | None):
        raise ArgumentError(
            f"epilogue is a {type(op.epilogue).__name__}, but must be a formula's text. "
            f"Use {type(op).__name__}.like(x, w, epilogue=...), which reads it off the arguments."
        )
    formula, parts = parse(op.epilogue or "t0"), checks.integer("parts", op.parts, 1, 2)
    if isinstance(op.operands, str) or not isinstance(op.operands, Sequence) or len(op.operands) > MOST_OPERANDS:
        raise ArgumentError(f"operands is {op.operands!r}, but must list up to {MOST_OPERANDS}, like 'row float32'.")
    operands = tuple(map(_checked_operand, op.operands))
    if lacking := formula.inputs - {*("t0", "t1")[:parts], *(f"a{number}" for number in range(len(operands)))}:
        way_out = "Set parts to 2" if "t1" in lacking else "List it in operands"
        raise ArgumentError(f"epilogue reads {max(lacking)}, which the operator does not have. {way_out}.")
    if not formula.inputs >= {*("t0", "t1")[:parts]}:
        raise ArgumentError(f"epilogue is {formula.text!r}, which ignores a total. It must use each of its {parts}.")
    if operands and formula.text == "t0":
        raise ArgumentError(f"operands is {list(operands)}, but no epilogue reads them. Write one, such as 't0 + a0'.")
    if parts == 2 and op.n % HALF_MULTIPLE:
        raise ArgumentError(
            f"parts is 2, so y's {op.n} columns must be a multiple of {HALF_MULTIPLE}. Pad each half of the weight."
        )
    y = None if op.y is None else checks.dtype_name("out_dtype", op.y, OUTPUT_TYPES)
    text = None if formula.text == "t0" else formula.text
    return {"epilogue": text, "parts": parts, "operands": operands, "y": None if y == default_y else y}


def _checked_operand(text: Any) -> str:
    kind, _, dtype = " ".join(str(text).split()).partition(" ")
    return f"{checks.choice('an operand', kind, KINDS)} {checks.dtype_name('an operand', dtype, FLOATS)}"


def check_epilogue(epilogue: Any, compiled: Any) -> BoundEpilogue:
    """A `compiled` operator knows its formula, so its operands alone will do."""
    if hasattr(epilogue, "operands"):
        return epilogue
    if epilogue is not None and not (compiled and isinstance(epilogue, tuple | list)):
        way_out = "Call it, as in silu()" if hasattr(epilogue, "parts") else "Decorate a function with fm.epilogue"
        raise ArgumentError(f"epilogue is a {type(epilogue).__name__}, but must be bound to its operands. {way_out}.")
    formula, parts = (compiled.epilogue, compiled.parts) if compiled else (None, 1)
    return BoundEpilogue(formula or "t0", parts, tuple(epilogue or ()))


def key_parts(form: str, epilogue: Any, out_dtype: Any, x: Any) -> tuple[Any, ...]:
    """For a call's key: the `form` with these added, and then an array or None for each of the table's operands."""
    if epilogue is None:
        return form if out_dtype is None else f"{form} {out_dtype}", *NO_OPERANDS
    text, operands = (
        (f"{epilogue.formula} {epilogue.parts}", epilogue.operands) if hasattr(epilogue, "operands") else ("", epilogue)
    )
    if not isinstance(operands, tuple | list) or len(operands) > MOST_OPERANDS:
        return f"{form} {operands!r} {out_dtype}", *NO_OPERANDS
    # The key leaves out x's rows, but operands must fit their very axes.
    return (
        f"{form} {text} {out_dtype} {getattr(x, 'shape', '') if operands else ''}",
        *operands,
        *NO_OPERANDS[len(operands) :],
    )


def bind_epilogue(
    epilogue: Any, out_dtype: Any, compiled: Any, row_shape: tuple[int, ...], columns: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """For a weight of that many `columns`: the operator's fields, and its operands by their names."""
    epilogue, y = check_epilogue(epilogue, compiled), compiled.y if compiled and out_dtype is None else out_dtype
    if epilogue.formula == "t0" and y is None and not epilogue.operands and epilogue.parts == 1:
        return {}, {}
    shape, kinds, arrays = (*row_shape, checks.width_of_a_part(columns, epilogue.parts)), [], {}
    for number, operand in enumerate(epilogue.operands):
        name = epilogue.names[number] if epilogue.names else f"operand_{number}"
        array, own = as_array(name, operand), compiled and compiled.operands[number:]
        dtype = checks.dtype_name(name, array.dtype, FLOATS)
        kind, arrays[f"the epilogue's {name}"] = _broadcast(name, array, shape, own[0].split()[0] if own else None)
        kinds.append(f"{kind} {dtype}")
    fields = {"epilogue": epilogue.formula, "parts": epilogue.parts, "operands": tuple(kinds), "y": y}
    return fields | {"n": shape[-1]}, arrays


def _broadcast(name: str, array: Any, shape: tuple[int, ...], preferred: str | None) -> tuple[str, Any]:
    """Its kind, and it in that kind's size. It is copied only if it repeats along some of the axes of rows."""
    *rows, n = shape
    wanted = dict(zip(KINDS, (shape, (*rows, 1), (*[1] * len(rows), n), (1,) * len(shape)), strict=True))
    fitting = []
    for kind, whole in wanted.items():
        with suppress(ValueError):
            fitting += [kind] * (np.broadcast_shapes(array.shape, whole) == whole)
    if not fitting:
        raise ArgumentError(
            f"{name} has shape {array.shape}, which does not broadcast to y's {shape}. Pass one value for each "
            f"element, {wanted['row']} for each row, or ({n},) for each column."
        )
    exact = [kind for kind in fitting if array.size == prod(wanted[kind])]
    by_rank = [kind for kind in exact if (kind in KINDS[:2]) == (array.ndim == len(shape))]
    kind = preferred if preferred in fitting else (by_rank or exact or fitting[::-1])[0]
    if kind not in exact:
        whole = empty_beside(array, wanted[kind], array.dtype)
        whole[...], array = array, whole
    return kind, array


def from_fields(fields: Mapping[str, Any], operands: Sequence[Any]) -> BoundEpilogue:
    """For PyTorch's native op."""
    given = tuple(each for each in operands if each is not None)
    return BoundEpilogue(fields.get("epilogue", "t0"), fields.get("parts", 1), given)


def in_table_order(operands: dict[str, Any]) -> tuple[Any, ...]:
    return *operands.values(), *NO_OPERANDS[len(operands) :]


def computation(op: Any) -> "Epilogue":
    from ..ir.matmul import Epilogue, Operand

    tensors = {each.name: op.tensors[each.name] for each in OPERAND_PARAMETERS[: len(op.operands)]}
    operands = (Operand(name, each.dtype, each.shape[0], bool(each.rows)) for name, each in tensors.items())
    return Epilogue(parse(op.epilogue or "t0"), op.parts, tuple(operands))


def summary(op: Any) -> str:
    totals = "t0 and t1 are columns j and n + j of that" if op.parts == 2 else "t0 is that"
    return (
        f" Then y = `{op.epilogue}`, where {totals}{', and aN is operand_N' * bool(op.operands)}."
        if op.epilogue
        else ""
    )


def random_epilogue(op: Any, m: int, rng: np.random.Generator) -> dict[str, BoundEpilogue]:
    tensors = (op.tensors[each.name] for each in OPERAND_PARAMETERS[: len(op.operands)])
    operands = tuple(random_factors(rng, each.dtype, each.shape_for(m), 2) for each in tensors)
    return {"epilogue": BoundEpilogue(op.epilogue, op.parts, operands)} if op.epilogue else {}


def with_rows(op: Any, arguments: dict[str, Any], change: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
    """A sample of `arguments`, in which each operand that has rows is changed."""
    if "epilogue" not in arguments:
        return dict(arguments)
    pairs = zip(arguments["epilogue"].operands, OPERAND_PARAMETERS, strict=False)
    changed = (moved(change(to_host(a)), a) if op.tensors[each.name].rows else a for a, each in pairs)
    return arguments | {"epilogue": replace(arguments["epilogue"], operands=tuple(changed))}
