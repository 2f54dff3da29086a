"""The operators as plain functions, which compile a kernel the first time that they see a signature."""

import os
from functools import cache
from typing import Any

from . import checks
from .formats.files import PathLike
from .formats.weights import QuantizedWeight
from .operators import Operator
from .packaging.sources import kernel_for
from .runtime.all_gather import AllGatherCaller
from .runtime.replay import Replays
from .runtime.weight_quant import WeightQuantCaller, replayed


@cache
def callers(database: str | None) -> tuple[Replays, dict[bool, AllGatherCaller], WeightQuantCaller]:
    """Both operators, the second by `fast_accumulate`; and the first again, for a front end with its own `Replays`."""

    def prepared(op: Operator, device: str) -> Any:
        return kernel_for(op, device, database).prepared(op, device)

    checked = WeightQuantCaller(lambda op, device: kernel_for(op, device, database).entry(op, device))
    all_gather = {fast: AllGatherCaller(prepared, fast_accumulate=fast) for fast in (False, True)}
    return replayed(checked), all_gather, checked


_weight_quant, _all_gather, checked_weight_quant = callers(None)


def weight_quant_matmul(
    x: Any,
    w: QuantizedWeight,
    bias: Any = None,
    quant_scale: Any = None,
    quant_offset: Any = None,
    out: Any = None,
    *,
    database: PathLike | None = None,
) -> Any:
    """`x @ w.dequantize() + bias`, summed in float32 and rounded once to x's dtype.

    `x` is (..., k), in float16, bfloat16 or float32. With `quant_scale` the result is int8:
    `round(result * quant_scale + quant_offset)`, clamped. It is written to `out` if that is given.
    `database` is a folder that `tune` has written.
    """
    caller = _weight_quant if database is None else callers(os.path.abspath(database))[0]
    return caller(x, w, bias, quant_scale, quant_offset, out)


def all_gather_matmul(
    x1: Any,
    x2: Any,
    comm: Any,
    bias: Any = None,
    x1_scale: Any = None,
    x2_scale: Any = None,
    out_dtype: Any = None,
    gather_out: bool = True,
    timeout: float | None = None,
    *,
    database: PathLike | None = None,
    fast_accumulate: bool = False,
) -> tuple[Any, Any]:
    """Stacks every rank's (m, k) `x1` in rank order, and multiplies that by this rank's (k, n) `x2`.

    Every rank of `comm` calls it together, and gets `(y, gathered)`; `gathered` is None unless `gather_out`.
    The mode follows from x1's dtype and the scales. `timeout` bounds each wait for another rank, 300 s by default.
    `database` is a folder that `tune` has written. `fast_accumulate` allows FP8 tensor cores, which lose bits.
    """
    by_numerics = _all_gather if database is None else callers(os.path.abspath(database))[1]
    caller = by_numerics[fast_accumulate is not False and checks.flag("fast_accumulate", fast_accumulate)]
    return caller(x1, x2, comm, bias, x1_scale, x2_scale, out_dtype, gather_out, timeout)
