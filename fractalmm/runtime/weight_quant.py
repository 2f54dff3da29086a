"""One call of a compiled weight-quantised matmul."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import common_device, empty_beside, like
from ..formats.table import FORMATS
from ..formats.weights import QuantizedWeight
from ..signatures.weight_quant import WeightQuantMatmul, check_weight, check_x, epilogue_arrays, epilogue_types
from .library import Entry, as_input, as_tensor, flat_bits
from .outputs import can_write_directly, check_out

_NAMES = ("x", "w", "bias", "quant_scale", "quant_offset")


class WeightQuantCaller:
    """Checks arguments and runs a kernel on them. `find` gives an operator's kernel for a device, and is asked once."""

    def __init__(self, find: Callable[[WeightQuantMatmul, str], Entry]) -> None:
        self._find = find
        self._known: dict[tuple[Any, ...], tuple[Entry, WeightQuantMatmul, np.dtype[Any]]] = {}

    def __call__(self, x: Any, w: QuantizedWeight, bias: Any, quant_scale: Any, quant_offset: Any, out: Any) -> Any:
        tensors = check_weight(w).__dict__.get("tensors") or _keep_tensors(w)
        if w.order is not None:
            x = in_stored_order(x, w)
        return self.run(x, w.packed.shape, w.traits, w.arrays, tensors, bias, quant_scale, quant_offset, out)

    def run(
        self,
        x: Any,
        weight_shape: tuple[int, int],
        traits: Any,
        arrays: Any,
        tensors: Any,
        bias: Any,
        quant_scale: Any,
        quant_offset: Any,
        out: Any,
    ) -> Any:
        """For a weight that has been checked. `tensors` are its `arrays` as kernels take them."""
        rows = check_x(x, weight_shape)
        plain = bias is None and quant_scale is None and quant_offset is None
        epilogue = (None, None, None) if plain else epilogue_arrays(weight_shape[1], bias, quant_scale, quant_offset)
        key: tuple[Any, ...] = (rows.dtype, traits, rows.device, arrays[0].device)
        if not plain:
            key += tuple([None if array is None else (array.dtype, array.device) for array in epilogue])
        known = self._known.get(key)
        if known is None:
            device = common_device(dict(zip(_NAMES, (rows, arrays[0], *epilogue), strict=True)))
            op = WeightQuantMatmul.of(rows.dtype, traits, *epilogue_types(epilogue))
            known = self._known[key] = self._find(op, device), op, FORMATS[op.out].dtype
        entry, op, dtype = known

        shape = (*rows.shape[:-1], op.n)
        destination = None if out is None else check_out("out", out, shape, dtype, rows)
        in_place = destination is not None and can_write_directly(destination, (rows, *arrays, *epilogue))
        y = destination if destination is not None and in_place else empty_beside(rows, shape, dtype)
        if y.size:
            extras = () if plain else _epilogue_inputs(epilogue, op)
            entry(y.size // op.n, as_input(rows), *tensors, *extras, flat_bits(y))
        if destination is None:
            return y if type(x) is np.ndarray else like(y, x)
        if not in_place:
            destination[...] = y
        return out


def in_stored_order(x: Any, w: Any) -> Any:
    """x, for a weight that has an `order`."""
    rows = check_x(x, w.shape)
    common_device({"x": rows, "w": w.order})
    return like(rows.take(w.order, -1), x)


def _keep_tensors(w: QuantizedWeight) -> tuple[Any, ...]:
    tensors = tuple(as_tensor(flat_bits(array)) if array.device == "cpu" else array for array in w.arrays)
    w.__dict__["tensors"] = tensors
    return tensors


def _epilogue_inputs(epilogue: Any, op: WeightQuantMatmul) -> list[Any]:
    arrays = (array for array in epilogue[: 2 + op.quant_offset] if array is not None)
    return [as_input(array if array.size == op.n else array.repeat(op.n)) for array in arrays]
