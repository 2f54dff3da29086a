"""Runs a kernel on random arguments, and holds the results against the reference."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import reference
from .communicators.local import run_local
from .formats.packing import Packed, pack_codes
from .formats.scale_words import trans_quant_param
from .formats.table import E8M0, FORMATS, cdiv
from .formats.weights import QuantizedWeight
from .signatures import AllGatherMatmul, Operator, WeightQuantMatmul
from .signatures.all_gather import MODES, scale_shapes

ROWS = (1, 2, 3, 7, 19, 67)
"""Enough to reach every default loop nest, with tails."""

SAMPLE_OPERATORS: dict[str, Operator] = {
    "int4": WeightQuantMatmul(1040, 200, "bfloat16", "int4", 128, offset=True, bias=True),
    "int8": WeightQuantMatmul(577, 33, "float16", "int8", transposed=True, quant_scale=True),
    "mxfp4": WeightQuantMatmul(250, 130, "float32", "mxfp4"),
    **{mode: AllGatherMatmul(300, 145, types[0], mode=mode, bias=True) for mode, types in MODES.items()},
}


def random_operand(
    rng: np.random.Generator, dtype: str, shape: tuple[int, int], layout: str, transposed: bool = False
) -> Packed:
    format = FORMATS[dtype]
    if format.bits == 16:
        codes = format.encode(rng.standard_normal(shape, np.float32))
    else:
        usable = np.flatnonzero(np.abs(format.values) <= 128).astype(np.uint8)
        codes = np.resize(usable, 256)[np.frombuffer(rng.bytes(shape[0] * shape[1]), np.uint8)].reshape(shape)
    return pack_codes(codes, format, layout, transposed)


def _factors(rng: np.random.Generator, dtype: str | None, shape: Any, size: float = 1 / 16) -> Any:
    if dtype is None or shape is None:
        return None
    if dtype == E8M0:
        return rng.integers(118, 126, shape, np.uint8).view(dtype)
    values = rng.uniform(-size, size, shape).astype(np.float32)
    return trans_quant_param(values) if dtype == "uint64" else values.astype(dtype)


def random_weights(op: Operator, rng: np.random.Generator) -> dict[str, Any]:
    """The arguments of `op` that do not depend on m, by name."""
    bias = _factors(rng, op.bias, op.n, 1)
    if isinstance(op, AllGatherMatmul):
        scale = _factors(rng, "uint64" if op.packed_scale else op.scale_type, scale_shapes(op.mode, 1, op.k, op.n)[1])
        return {
            "x2": random_operand(rng, op.x2, (op.k, op.n), op.layout, op.transposed),
            "bias": bias,
            "x2_scale": scale.swapaxes(0, 1).copy().swapaxes(0, 1) if op.scale_transposed else scale,
        }
    shape = (cdiv(op.k, op.group_size), op.n) if op.group_size else (1 if op.per_tensor else op.n,)
    packed = random_operand(rng, op.weight, (op.k, op.n), "nz", op.transposed)
    return {
        "w": QuantizedWeight(packed, _factors(rng, op.scale, shape), _factors(rng, op.offset, shape, 8), op.group_size),
        "bias": bias,
        "quant_scale": _factors(rng, op.quant_scale, op.n, 2),
        "quant_offset": _factors(rng, "float32" if op.quant_offset else None, op.n, 9),
    }


def random_rows(op: Operator, m: int, rng: np.random.Generator) -> dict[str, Any]:
    """The arguments of `op` that depend on m, by name."""
    if isinstance(op, WeightQuantMatmul):
        return {"x": rng.standard_normal((m, op.k), np.float32).astype(op.x)}
    return {
        "x1": random_operand(rng, op.x1, (m, op.k), "nd"),
        "x1_scale": _factors(rng, op.scale_type, scale_shapes(op.mode, m, op.k, op.n)[0]),
    }


def random_arguments(op: Operator, m: int, rng: np.random.Generator) -> dict[str, Any]:
    return random_rows(op, m, rng) | random_weights(op, rng)


def expected_on_rank(
    arguments: list[dict[str, Any]], rank: int, out_dtype: Any, columns: reference.Columns = slice(None)
) -> reference.Expected:
    own, scales = arguments[rank], [each["x1_scale"] for each in arguments]
    if own["x1_scale"] is not None and own["x1_scale"].shape == (1,):
        scales = [own["x1_scale"]] * len(arguments)
    shards = [each["x1"] for each in arguments]
    return reference.all_gather_matmul(
        shards, own["x2"], own["bias"], None if scales[0] is None else scales, own["x2_scale"], out_dtype, columns
    )


def verify(op: Operator, function: Callable[..., Any]) -> None:
    """Raises AssertionError if `function`, a kernel or an exported operator, gets any element wrong."""
    rng = np.random.default_rng(0)
    if isinstance(op, WeightQuantMatmul):
        arguments = random_arguments(op, max(ROWS), rng)
        expected, x, w = reference.weight_quant_matmul(**arguments), arguments.pop("x"), arguments.pop("w")
        for m in ROWS:
            expected.rows(m).check(function(x[:m], w, **arguments))
        return
    for m in ROWS[::2] + ROWS[-1:]:
        each = [random_arguments(op, m, rng) for _ in range(2)]
        results = run_local(2, lambda comm: function(comm=comm, **each[comm.rank]))  # noqa: B023
        expected_on_rank(each, 1, op.out).check(results[1][0])
