"""The functions of an exported package. They take a weight as plain arrays, since its users have no fractalmm.

They also take fractalmm's own `Packed` and `QuantizedWeight`. A package has its own copies of those classes, so it
knows them by their attributes.
"""

from collections.abc import Callable
from typing import Any

from ..errors import ArgumentError
from ..formats.packing import Packed
from ..formats.table import FORMATS
from ..formats.weights import QuantizedWeight, check_order
from ..operators import AllGatherMatmul, WeightQuantMatmul, if_same
from ..operators.all_gather import Gathering
from .all_gather import AllGatherCaller
from .arrays import as_array
from .library import Entry
from .replay import Replays
from .weight_quant import WeightQuantCaller


def _packed(value: Any) -> Packed | None:
    if not hasattr(value, "transposed"):
        return None
    return Packed(value.data, value.dtype, value.shape, value.layout, value.transposed)


def weight_quant_function(op: WeightQuantMatmul, entry: Callable[[str], Entry]) -> Callable[..., Any]:
    caller = WeightQuantCaller(lambda needed, device: if_same(op, needed, entry)(device), op.order)

    def checked(x: Any, weight: Any, scale: Any, offset: Any, order: Any, *rest: Any) -> Any:
        if scale is not None:
            if op.order and order is None:
                raise ArgumentError("order is missing, but the weight has one. Pass it, and x as it is.")
            packed = _packed(weight) or Packed(weight, op.weight, (op.k, op.n), "nz", op.transposed)
            weight = QuantizedWeight(packed, scale, offset, op.group_size, order)
        elif not hasattr(weight, "traits") or offset is not None or order is not None:
            raise ArgumentError("scale is missing. Pass the weight's bytes and its scale, or a QuantizedWeight alone.")
        return caller(x, weight, *rest)

    replays = Replays(checked)

    def function(
        x: Any,
        weight: Any,
        scale: Any = None,
        offset: Any = None,
        bias: Any = None,
        quant_scale: Any = None,
        quant_offset: Any = None,
        out: Any = None,
        order: Any = None,
    ) -> Any:
        if order is not None:  # the one rule that depends on values, which a replay does not see
            order = check_order(order, op.k)
        return replays(x, weight, scale, offset, order, bias, quant_scale, quant_offset, out)

    return function


def all_gather_function(op: AllGatherMatmul, prepared: Callable[[str], tuple[Entry, Gathering]]) -> Callable[..., Any]:
    def operand(argument: str, value: Any, dtype: str, layout: str) -> Any:
        if packed := _packed(value):
            return packed
        array = as_array(argument, value)
        if layout == "nd" and array.dtype.name == dtype:
            return value
        if argument == "x2":
            return Packed(array, dtype, (op.k, op.n), layout, op.transposed)
        if array.dtype.name not in ("uint8", FORMATS[dtype].carrier) or array.ndim != 2:
            return value  # the usual checks will name its fault
        return Packed(array, dtype, (len(array), op.k), "nd")

    def wrap(x1: Any, x2: Any) -> tuple[Any, Any]:
        return operand("x1", x1, op.x1, "nd"), operand("x2", x2, op.x2, op.layout)

    caller = AllGatherCaller(lambda needed, device: if_same(op, needed, prepared)(device), op, wrap)

    def function(
        x1: Any,
        x2: Any,
        comm: Any,
        bias: Any = None,
        x1_scale: Any = None,
        x2_scale: Any = None,
        gather_out: bool = True,
        timeout: float | None = None,
    ) -> tuple[Any, Any]:
        return caller(x1, x2, comm, bias, x1_scale, x2_scale, op.out, gather_out, timeout)

    return function
