"""The collectives as ops in TE, before or after the matmul. `codegen.collective` lowers the two together."""

from tvm import te, tirx

from .decode import Expr, size_of
from .matmul import Matmul
from .tensors import PrimFunc, Tensor, index

ALL_GATHER = "fractalmm.all_gather"
"""Its arguments: the shard, where the shards go, a shard's bytes, and a row's bytes (0 if rows have no fixed share)."""
MATMUL = "fractalmm.matmul"
"""The rest of the operator, as `definition` states it, on all its rows. Its arguments: their number."""
REDUCE = "fractalmm.reduce"
"""`finish.sum_of_parts` of every rank's result. Its arguments: this rank's result."""


def all_gather(shard: Tensor, ranks: Expr, row_units: int = 0) -> Tensor:
    """Every rank's `shard`, which is flat, in rank order."""
    size, unit = shard.shape[0], size_of(str(shard.dtype))

    def call(inputs: list[Expr], outputs: list[Expr]) -> Expr:
        return tirx.call_extern(
            "int32", ALL_GATHER, inputs[0].data, outputs[0].data, size * unit, index(row_units * unit)
        )

    name = str(shard.op.name).removesuffix("_shard")
    return te.extern((ranks * size,), [shard], call, name=name, dtype=str(shard.dtype))


def with_collective(matmul: Matmul) -> PrimFunc:
    return _multiply_and_reduce(matmul) if matmul.reduction else _gather_and_multiply(matmul)


def _multiply_and_reduce(matmul: Matmul) -> PrimFunc:
    assert matmul.ranks and matmul.reduction
    shape = matmul.ranks.rows, index(matmul.n)
    part = te.extern(shape, [], lambda *_: tirx.call_extern("int32", MATMUL, shape[0]), name="part", dtype="float32")
    y = te.extern(
        shape,
        [part],
        lambda inputs, outputs: tirx.call_extern("int32", REDUCE, inputs[0].data),
        name="y",
        dtype=matmul.reduction.out.storage,
    )
    return te.create_prim_func([matmul.ranks.count, matmul.ranks.rows, part, y])


def _gather_and_multiply(matmul: Matmul) -> PrimFunc:
    """A travels in its own narrow type, and so do its scales, unless one scale serves every row."""
    assert matmul.ranks
    ranks, rows = matmul.ranks.count, matmul.ranks.rows
    scales = [factor for factor in matmul.factors.values() if factor.shard_size is not None]
    shards = [te.placeholder((scale.shard_size,), scale.storage, f"{scale.argument}_shard") for scale in scales]
    gathered = [all_gather(shard, ranks) for shard in shards]
    shards.append(te.placeholder((rows * matmul.row_units,), matmul.a.storage, "x_shard"))
    gathered.append(all_gather(shards[-1], ranks, matmul.row_units))
    y = te.extern(
        (ranks * rows, index(matmul.n)),
        gathered,
        lambda inputs, outputs: tirx.call_extern("int32", MATMUL, ranks * rows),
        name="y",
        dtype=matmul.out.storage,
    )
    return te.create_prim_func([ranks, rows, *shards, *gathered, y])
