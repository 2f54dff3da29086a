"""One call of a compiled weight-quantised matmul."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import checks
from ..arrays import as_array, common_device, empty_beside, like
from ..errors import ArgumentError
from ..formats.table import FORMATS
from ..formats.weights import QuantizedWeight
from ..signatures.weight_quant import WeightQuantMatmul, check_weight, check_x, epilogue_arrays, epilogue_types
from .library import Entry, as_input, as_tensor, flat_bits

_NAMES = ("x", "w", "bias", "quant_scale", "quant_offset")


class WeightQuantCaller:
    """Checks arguments and runs a kernel on them. `find` gives an operator's kernel for a device, and is asked once."""

    def __init__(self, find: Callable[[WeightQuantMatmul, str], Entry]) -> None:
        self._find = find
        self._known: dict[tuple[Any, ...], tuple[Entry, WeightQuantMatmul, np.dtype[Any]]] = {}

    def __call__(self, x: Any, w: QuantizedWeight, bias: Any, quant_scale: Any, quant_offset: Any, out: Any) -> Any:
        tensors = check_weight(w).__dict__.get("tensors") or _keep_tensors(w)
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
        destination = None if out is None else _check_out(out, shape, dtype, rows)
        in_place = destination is not None and _can_write_directly(destination, (rows, *arrays, *epilogue))
        y = destination if destination is not None and in_place else empty_beside(rows, shape, dtype)
        if y.size:
            extras = () if plain else _epilogue_inputs(epilogue, op)
            entry(y.size // op.n, as_input(rows), *tensors, *extras, flat_bits(y))
        if destination is None:
            return y if type(x) is np.ndarray else like(y, x)
        if not in_place:
            destination[...] = y
        return out


def _keep_tensors(w: QuantizedWeight) -> tuple[Any, ...]:
    tensors = tuple(as_tensor(flat_bits(array)) if array.device == "cpu" else array for array in w.arrays)
    w.__dict__["tensors"] = tensors
    return tensors


def _epilogue_inputs(epilogue: Any, op: WeightQuantMatmul) -> list[Any]:
    arrays = (array for array in epilogue[: 2 + op.quant_offset] if array is not None)
    return [as_input(array if array.size == op.n else array.repeat(op.n)) for array in arrays]


def _check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], x: Any) -> np.ndarray:
    array = as_array("out", out)
    common_device({"x": x, "out": array})
    if array.dtype != dtype:
        checks.dtype_name("out", array.dtype, (dtype.name,))
    checks.shape("out", array, (shape,), "the result", "Pass an array of that shape, or none.")
    if not array.flags.writeable:
        raise ArgumentError("out is read-only, but must be writable. Pass another array, or none.")
    if array.size and any(stride == 0 and extent > 1 for stride, extent in zip(array.strides, shape, strict=True)):
        raise ArgumentError(f"out has strides {array.strides}, so its elements share memory. Pass a dense array.")
    return array


def _can_write_directly(out: Any, inputs: tuple[np.ndarray | None, ...]) -> bool:
    flags = out.flags
    if not (flags.c_contiguous and flags.aligned):
        return False
    overlaps = np.may_share_memory if isinstance(out, np.ndarray) else type(out).may_share_memory
    return not any(array is not None and overlaps(out, array) for array in inputs)
