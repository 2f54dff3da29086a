"""Runs a kernel on random arguments, and holds the results against the reference."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .operators import AllGatherMatmul, GroupedMatmul, Operator, QuantizeX1, WeightQuantMatmul
from .operators.scaled import MODES
from .runtime.arrays import as_array, moved, to_host
from .runtime.communicators.local import run_local

ROWS = (1, 2, 3, 7, 19, 67)
"""Enough to reach every default loop nest, with tails."""
GPU_ROWS = (1, 11, 23, 37, 131, 300)

SAMPLE_OPERATORS: dict[str, Operator] = {
    "int4": WeightQuantMatmul(1040, 200, "bfloat16", "int4", 128, offset=True, bias=True),
    "int8": WeightQuantMatmul(577, 33, "float16", "int8", transposed=True, quant_scale=True),
    "mxfp4": WeightQuantMatmul(250, 130, "float32", "mxfp4"),
    "fp8": WeightQuantMatmul(300, 145, "bfloat16", "float8_e4m3fn", 128, "float32", per_block=True, order=True),
    "rounded": WeightQuantMatmul(330, 70, "bfloat16", "int4", 128, offset=True, activations="int8"),
    "experts": GroupedMatmul(
        300, 32, "float16", "int4", 64, bias=True, epilogue="t0 * sigmoid(t0) * t1", parts=2, experts=5
    ),
    "quantize_x1": QuantizeX1(300, mode="per_block"),
    **{mode: AllGatherMatmul(300, 145, types[0], mode=mode, bias=True) for mode, types in MODES.items()},
}
GPU_SAMPLE_OPERATORS = SAMPLE_OPERATORS | {"mxfp4": WeightQuantMatmul(250, 130, "bfloat16", "mxfp4")}


def placed(arguments: dict[str, Any], where: Any) -> dict[str, Any]:
    """`arguments` on the device that `moved` takes `where` to mean."""

    def place(value: Any) -> Any:
        return value if value is None else value.to(where) if hasattr(value, "to") else moved(value, where)

    return {name: place(value) for name, value in arguments.items()}


def verify(op: Operator, function: Callable[..., Any], gpu: Any = None) -> None:
    """Raises AssertionError if `function`, a kernel or an exported operator, gets any element wrong.

    With `gpu`, an array or a device, the arguments are moved there.
    """
    rng = np.random.default_rng(0)
    if op.is_collective() and gpu is None:
        for m in ROWS[::2] + ROWS[-1:]:
            each = op.random_for_ranks(m, 2, rng)
            results = run_local(2, lambda comm: op.on_rank(function, each[comm.rank], comm))  # noqa: B023
            for rank, y in enumerate(results):
                op.expected(each, rank).check(y)
        return
    weights = op.random_weights(rng)
    for m in ROWS if gpu is None else GPU_ROWS:
        arguments = op.random_rows(m, rng) | weights
        y = op.alone(function, arguments if gpu is None else placed(arguments, gpu))
        op.expected([arguments]).check(to_host(as_array("y", y)))
