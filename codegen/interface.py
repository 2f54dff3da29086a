"""An operator's arrays as its users see them, for the docstrings, stubs and C header of an export."""

from dataclasses import dataclass

from ..formats.packing import storage_shape
from ..formats.table import FORMATS
from ..operators import AllGatherMatmul, Operator, WeightQuantMatmul
from ..operators.all_gather import scale_shapes


@dataclass(frozen=True)
class Array:
    name: str
    parameter: str
    """The kernel's name for it."""
    dtype: str
    description: str
    written: bool = False


def _stored(dtype: str, k: int, n: int, layout: str, transposed: bool) -> str:
    format = FORMATS[dtype]
    order = ("FRACTAL_NZ" if layout == "nz" else "ND") + ", transposed" * transposed
    return f"({k}, {n}), {order}: {storage_shape(format, (k, n), layout, transposed)} of {format.storage}"


def arrays_of(op: Operator) -> list[Array]:
    return _weight_quant(op) if isinstance(op, WeightQuantMatmul) else _all_gather(op)


def _weight_quant(op: WeightQuantMatmul) -> list[Array]:
    scales, columns = str(op.scale_shape), f"({op.n},)"
    optional = [
        ("offset", op.offset, scales),
        ("order", "int32" if op.order else None, f"({op.k},)"),
        ("bias", op.bias, columns),
        ("quant_scale", op.quant_scale, columns),
        ("quant_offset", "float32" if op.quant_offset else None, columns),
    ]
    return [
        Array("x", "x", op.x, f"(m, {op.k})"),
        Array("weight", "w", op.weight, _stored(op.weight, op.k, op.n, "nz", op.transposed)),
        Array("scale", "scale", op.scale, scales),
        *(Array(name, name, dtype, shape) for name, dtype, shape in optional if dtype),
        Array("y", "y", op.out, f"(m, {op.n})", written=True),
    ]


def _all_gather(op: AllGatherMatmul) -> list[Array]:
    first, second = scale_shapes(op.mode, 1, op.k, op.n)
    scale_type, pairs = op.scale_type, ", two to a byte" * (FORMATS[op.x1].bits == 4)
    arrays = [
        Array("x1", "x_shard", op.x1, f"(m, {op.k}){pairs}"),
        Array("x2", "w", op.x2, _stored(op.x2, op.k, op.n, op.layout, op.transposed)),
    ]
    if op.bias:
        arrays.append(Array("bias", "bias", op.bias, f"({op.n},)"))
    if first:
        rows = {"per_block": "ceil(m / 128)", "per_tensor": "1,"}.get(op.mode, "m")
        parameter, shape = "x1_scale" + "_shard" * op.gathers_scale, ", ".join([rows, *map(str, first[1:])])
        arrays.append(Array("x1_scale", parameter, scale_type, f"({shape})"))
    if second:
        order = ", with the first two axes swapped in memory" * op.scale_transposed
        arrays.append(Array("x2_scale", "x2_scale", "uint64" if op.packed_scale else scale_type, f"{second}{order}"))
    return [
        *arrays,
        Array("y", "y", op.out, f"(ranks * m, {op.n})", written=True),
        Array("gathered", "x", op.x1, f"(ranks * m, {op.k}){pairs}", written=True),
    ]


def docstring(op: Operator) -> str:
    if isinstance(op, WeightQuantMatmul):
        x, weight = "x[:, order]" if op.order else "x", "(weight + offset)" if op.offset else "weight"
        summary = f"y = {x} @ ({weight} * scale){' + bias' * bool(op.bias)}"
        summary += ", times quant_scale and rounded to int8." if op.quant_scale else "."
    else:
        summary = f"y = all_gather(x1) @ x2, in {op.mode} mode."
    lines = (f"{array.name}{' (result)' * array.written}: {array.dtype} {array.description}" for array in arrays_of(op))
    return "\n".join([summary, "", *lines])
