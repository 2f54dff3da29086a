"""The operators as plain functions, which compile a kernel the first time that they see a signature."""

from typing import Any, NoReturn

from .errors import ArgumentError
from .formats.files import PathLike
from .formats.stacked import StackedWeight
from .formats.weights import QuantizedWeight
from .operators import (
    AllGatherMatmul,
    AllGatherWeightQuantMatmul,
    GroupedMatmul,
    MatmulReduce,
    WeightQuantMatmul,
    WeightQuantMatmulReduce,
)
from .packaging.sources import IN_USE, source_with
from .runtime.communicators.exchange import Exchange


def weight_quant_matmul(
    x: Any,
    w: QuantizedWeight,
    bias: Any = None,
    quant_scale: Any = None,
    quant_offset: Any = None,
    out: Any = None,
    *,
    database: PathLike | None = None,
    activations: Any = None,
    epilogue: Any = None,
    out_dtype: Any = None,
) -> Any:
    """`x @ w.dequantize() + bias`, summed in float32 and rounded once, to `out_dtype` or x's.

    `x` is (..., k), in float16, bfloat16 or float32. With `quant_scale` the result is int8:
    `round(result * quant_scale + quant_offset)`, clamped. It is written to `out` if that is given.
    `database` is a folder that `tune` has written. `activations="int8"` allows x to be rounded, which is faster.
    An `epilogue`, such as `fm.epilogues.silu()`, is applied before the rounding.
    """
    source = IN_USE if database is None else source_with(database)
    return WeightQuantMatmul.call(source, x, w, bias, quant_scale, quant_offset, out, activations, epilogue, out_dtype)


def grouped_matmul(
    x: Any,
    w: StackedWeight,
    counts: Any,
    bias: Any = None,
    out: Any = None,
    *,
    database: PathLike | None = None,
    activations: Any = None,
    epilogue: Any = None,
    out_dtype: Any = None,
) -> Any:
    """`weight_quant_matmul` for each expert of `w`, in one call. x's rows are in order of expert.

    `counts[e]` of them are expert e's, and `bias` has a row for each expert.
    """
    source = IN_USE if database is None else source_with(database)
    return GroupedMatmul.call(source, x, w, counts, bias, out, activations, epilogue, out_dtype)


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
    activations: Any = None,
    epilogue: Any = None,
) -> tuple[Any, Any]:
    """Stacks every rank's (m, k) `x1` in rank order, and multiplies that by this rank's (k, n) `x2`.

    Every rank of `comm` calls it together, and gets `(y, gathered)`; `gathered` is None unless `gather_out`.
    The mode follows from x1's dtype and the scales. `timeout` bounds each wait for another rank, 300 s by default.
    `database` is a folder that `tune` has written. `fast_accumulate` allows FP8 tensor cores, which lose bits.
    If x2 is a `QuantizedWeight` there are no scales to pass, and it takes `activations` and an `epilogue`.
    """
    source = IN_USE if database is None else source_with(database)
    if isinstance(x2, QuantizedWeight) and x1_scale is None and x2_scale is None:
        return AllGatherWeightQuantMatmul.call(
            source, x1, x2, comm, bias, out_dtype, gather_out, timeout, activations=activations, epilogue=epilogue
        )
    if isinstance(x2, QuantizedWeight) or activations is not None or epilogue is not None:
        _refuse(comm, timeout, "activations and epilogue need")
    return AllGatherMatmul.call(
        source, x1, x2, comm, bias, x1_scale, x2_scale, out_dtype, gather_out, timeout, fast_accumulate=fast_accumulate
    )


def _sum_across_ranks(scatter: bool) -> Any:
    def function(
        x1: Any,
        x2: Any,
        comm: Any,
        bias: Any = None,
        x1_scale: Any = None,
        x2_scale: Any = None,
        out_dtype: Any = None,
        timeout: float | None = None,
        *,
        database: PathLike | None = None,
        fast_accumulate: bool = False,
        activations: Any = None,
        epilogue: Any = None,
    ) -> Any:
        source = IN_USE if database is None else source_with(database)
        if isinstance(x2, QuantizedWeight) and x1_scale is None and x2_scale is None:
            return WeightQuantMatmulReduce.call(
                source,
                x1,
                x2,
                comm,
                bias,
                out_dtype,
                timeout,
                activations=activations,
                epilogue=epilogue,
                scatter=scatter,
            )
        if isinstance(x2, QuantizedWeight) or activations is not None:
            _refuse(comm, timeout, "activations needs")
        return MatmulReduce.call(
            source,
            x1,
            x2,
            comm,
            bias,
            x1_scale,
            x2_scale,
            out_dtype,
            timeout,
            fast_accumulate=fast_accumulate,
            epilogue=epilogue,
            scatter=scatter,
        )

    function.__name__ = function.__qualname__ = "matmul_reduce_scatter" if scatter else "matmul_all_reduce"
    return function


matmul_all_reduce, matmul_reduce_scatter = map(_sum_across_ranks, (False, True))
matmul_all_reduce.__doc__ = """The sum of every rank's `x1 @ x2`, plus `bias`, on every rank.

Each passes its own part of k. The parts are added in float32, in order of rank, and rounded once. All ranks pass the
same `bias` and `epilogue`, which follow the sum. The other arguments are `all_gather_matmul`'s.
"""
matmul_reduce_scatter.__doc__ = """`matmul_all_reduce`, but each rank gets only `np.array_split(y, ranks)[rank]`."""


def _refuse(comm: Any, timeout: Any, subject: str) -> NoReturn:
    with Exchange(comm, timeout) as exchange:
        exchange.refuse(
            ArgumentError(f"{subject} x2 to be a QuantizedWeight, which takes neither x1_scale nor x2_scale.")
        )
