"""Runs a kernel on random arguments, and holds the results against the reference."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .operators import AllGatherMatmul, Operator, WeightQuantMatmul
from .operators.all_gather import MODES
from .operators.samples import expected_for, random_arguments, random_rows, random_weights
from .runtime.arrays import as_array, moved, to_host
from .runtime.communicators.local import only_rank, run_local

ROWS = (1, 2, 3, 7, 19, 67)
"""Enough to reach every default loop nest, with tails."""
GPU_ROWS = (1, 11, 37, 131, 300)

SAMPLE_OPERATORS: dict[str, Operator] = {
    "int4": WeightQuantMatmul(1040, 200, "bfloat16", "int4", 128, offset=True, bias=True),
    "int8": WeightQuantMatmul(577, 33, "float16", "int8", transposed=True, quant_scale=True),
    "mxfp4": WeightQuantMatmul(250, 130, "float32", "mxfp4"),
    "fp8": WeightQuantMatmul(300, 145, "bfloat16", "float8_e4m3fn", 128, "float32", per_block=True, order=True),
    **{mode: AllGatherMatmul(300, 145, types[0], mode=mode, bias=True) for mode, types in MODES.items()},
}
GPU_SAMPLE_OPERATORS = SAMPLE_OPERATORS | {"mxfp4": WeightQuantMatmul(250, 130, "bfloat16", "mxfp4")}


def placed(arguments: dict[str, Any], where: Any) -> dict[str, Any]:
    """`arguments` on the device that `moved` takes `where` to mean."""

    def place(value: Any) -> Any:
        return value if value is None else value.to(where) if hasattr(value, "to") else moved(value, where)

    return {name: place(value) for name, value in arguments.items()}


def call_alone(function: Callable[..., Any], arguments: dict[str, Any], comm: Any = None) -> Any:
    """The y of a kernel or an exported operator, by default on one rank."""
    if "x1" in arguments:
        return function(**arguments, comm=comm or only_rank(), gather_out=False)[0]
    return function(arguments["x"], arguments["w"], **{k: v for k, v in arguments.items() if k not in ("x", "w")})


def verify(op: Operator, function: Callable[..., Any], gpu: Any = None) -> None:
    """Raises AssertionError if `function`, a kernel or an exported operator, gets any element wrong.

    With `gpu`, an array or a device, the arguments are moved there.
    """
    rng = np.random.default_rng(0)
    if gpu is not None:
        weights = random_weights(op, rng)
        for m in GPU_ROWS:
            arguments = random_rows(op, m, rng) | weights
            expected_for(op, [arguments]).check(to_host(as_array("y", call_alone(function, placed(arguments, gpu)))))
    elif isinstance(op, WeightQuantMatmul):
        arguments = random_arguments(op, max(ROWS), rng)
        expected, x, w = expected_for(op, [arguments]), arguments.pop("x"), arguments.pop("w")
        for m in ROWS:
            expected.rows(m).check(function(x[:m], w, **arguments))
    else:
        for m in ROWS[::2] + ROWS[-1:]:
            each = [random_arguments(op, m, rng) for _ in range(2)]
            results = run_local(2, lambda comm: function(comm=comm, **each[comm.rank]))  # noqa: B023
            expected_for(op, each, 1).check(results[1][0])
