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
from .runtime.communicators.exchange import raise_together
from .runtime.entry import Source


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
    """`x @ w.dequantize() + bias`, summed in float32 and rounded once.

    Args:
        x: The activations, of shape (..., k), in float16, bfloat16 or float32.
        w: A weight of shape (k, n), from `quantize`.
        bias: A value for each column.
        quant_scale: It makes the result int8: `round(y * quant_scale + quant_offset)`, clamped.
        quant_offset: It has `quant_scale`'s shape.
        out: An array to write the result to.
        database: A folder that `tune` has written.
        activations: "int8" allows x to be rounded, which is faster.
        epilogue: A function to apply before the rounding, such as `fm.epilogues.silu()`.
        out_dtype: The result's, if it is not x's.

    Returns:
        An array of shape (..., n), of x's library.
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
    """`weight_quant_matmul` for all the experts of a layer, in one call. The arguments not listed here are its own.

    Args:
        x: The activations, of shape (m, k), with their rows in order of expert.
        w: The experts' weights, from `stack`.
        counts: How many of the rows are each expert's.
        bias: A row for each expert.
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
    """Stacks every rank's rows in order of rank, and multiplies them by this rank's weight.

    Args:
        x1: This rank's activations, of shape (m, k).
        x2: This rank's weight, of shape (k, n): a `QuantizedWeight`, a `Packed` or an array.
        comm: A communicator, all of whose ranks call this together.
        bias: A value for each column.
        x1_scale: From `quantize_x1`. The scales and x1's dtype decide the mode.
        x2_scale: From `quantize_x2`. A `QuantizedWeight` takes neither scale.
        out_dtype: The result's.
        gather_out: Whether to return the stacked rows too.
        timeout: The seconds of each wait for another rank; 300 by default.
        database: A folder that `tune` has written.
        fast_accumulate: It allows a GPU's FP8 tensor cores, which lose bits.
        activations: As in `weight_quant_matmul`. It needs a `QuantizedWeight`.
        epilogue: The same.

    Returns:
        y, of shape (ranks * m, n); and the stacked rows, or None.
    """
    source = IN_USE if database is None else _tuned_source(database, comm, timeout)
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
        source = IN_USE if database is None else _tuned_source(database, comm, timeout)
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


def _tuned_source(database: PathLike, comm: Any, timeout: Any) -> Source:
    try:
        return source_with(database)
    except Exception as error:
        raise_together(comm, timeout, error)


def _refuse(comm: Any, timeout: Any, subject: str) -> NoReturn:
    reason = f"{subject} x2 to be a QuantizedWeight, which takes neither x1_scale nor x2_scale."
    raise_together(comm, timeout, ArgumentError(reason))
