"""One call of a compiled weight-quantised matmul."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..formats.table import FORMATS
from ..operators.weight_quant import WeightQuantMatmul, check_weight, check_x, epilogue_arrays, epilogue_types
from .arrays import common_device, dense, empty_beside, like
from .library import Entry
from .outputs import can_write_directly, check_out
from .replay import Launch, Plans, Replays
from .tensor_memory import mark_written

_NAMES = ("x", "w", "bias", "quant_scale", "quant_offset")


def _launch(entry: Entry, rows: int, inputs: list[Any], y: Any) -> None:
    entry(rows, *inputs, y)


class WeightQuantCaller:
    """Checks arguments and runs a kernel on them. `find` gives an operator's kernel for a device.

    `w` is a `QuantizedWeight`, perhaps of another copy of the class. If the kernels were compiled without
    `order`, a weight's order is applied to a copy of x.
    """

    def __init__(self, find: Callable[[WeightQuantMatmul, str], Entry], kernels_take_order: bool = True) -> None:
        self._find, self._kernels_take_order = find, kernels_take_order
        self._known = Plans[tuple[Entry, WeightQuantMatmul, np.dtype[Any]]]()

    def __call__(
        self, x: Any, w: Any, bias: Any, quant_scale: Any, quant_offset: Any, out: Any, launch: Launch = _launch
    ) -> Any:
        rows, arrays, order = check_x(x, w.shape), w.arrays, w.order
        epilogue = epilogue_arrays(w.shape[1], bias, quant_scale, quant_offset)
        key = (
            w.traits,
            order is None,
            *[None if array is None else (array.dtype, array.device) for array in (rows, arrays[0], *epilogue)],
        )
        known = self._known.get(key)
        if known is None:
            device = common_device(dict(zip(_NAMES, (rows, arrays[0], *epilogue), strict=True)))
            op = WeightQuantMatmul.of(rows.dtype, w, *epilogue_types(epilogue))
            op = replace(op, order=op.order and self._kernels_take_order)
            known = self._known[key] = self._find(op, device), op, FORMATS[op.out].dtype
        entry, op, dtype = known
        if op.order:
            arrays = *arrays, order
        elif order is not None:
            rows = rows.take(order, -1)

        shape = (*rows.shape[:-1], op.n)
        destination = None if out is None else check_out("out", out, shape, dtype, rows)
        in_place = destination is not None and can_write_directly(destination, (rows, *arrays, *epilogue))
        y = destination if destination is not None and in_place else empty_beside(rows, shape, dtype)
        if y.size:
            extras = (array for array in epilogue[: 2 + op.quant_offset] if array is not None)
            whole = [dense(array if array.size == op.n else array.repeat(op.n)) for array in extras]
            launch(entry, y.size // op.n, [dense(rows), *arrays, *whole], y)
        if destination is None:
            return like(y, x)
        if not in_place:
            destination[...] = y
        mark_written(destination)
        return out


def replayed(caller: WeightQuantCaller) -> Replays:
    """For `weight_quant_matmul`'s arguments."""
    return Replays(lambda x, w, *rest: caller(x, check_weight(w), *rest))
