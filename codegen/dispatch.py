"""What the CPU's and the GPU's drivers share: their parameters, the workspace, and the choice of a nest."""

from math import prod

from tvm import tirx

from ..formats.table import round_up
from ..ir.decode import Expr, size_of
from ..ir.definition import Definition
from ..ir.matmul import Matmul
from ..ir.tensors import index
from ..targets.declaration import Buffer
from .routines import Stmt, pointer, typed


def parameters_of(matmul: Matmul) -> dict[str, Expr]:
    sizes = {name: tirx.Var(name, "int64") for name in ("ranks", "shard_rows") if matmul.ranks}
    return {name: pointer(name) for name in ("workspace", *matmul.arguments)} | sizes


def on_range(matmul: Matmul, given: dict[str, Expr], first: Expr, rows: Expr) -> dict[str, Expr]:
    """The `given` arguments, for a function of `rows` rows from row `first`."""
    moved = {name: tirx.handle_add_byte_offset(given[name], first * size) for name, size in matmul.row_bytes.items()}
    return given | moved | {"first": first, "rows": rows}


def for_expert(matmul: Matmul, given: dict[str, Expr], expert: Expr) -> dict[str, Expr]:
    sizes = matmul.expert_bytes
    return given | {name: tirx.handle_add_byte_offset(given[name], expert * size) for name, size in sizes.items()}


def counts_of(matmul: Matmul, address: Expr) -> tuple[Stmt, Buffer]:
    """The experts' numbers of rows, and the statement that declares them."""
    assert matmul.experts
    counts = tirx.decl_buffer((index(matmul.experts.count),), matmul.experts.dtype, "each_count", layout=None)
    return tirx.DeclBuffer(counts, data=typed(address, matmul.experts.dtype)), counts


def row_bytes_of(definition: Definition) -> dict[str, int]:
    return {name: prod(shape) * size_of(dtype) for name, (shape, dtype) in definition.prepared.items()}


def carve(row_bytes: dict[str, int], workspace: Expr, start: Expr, rows: Expr) -> tuple[dict[str, Expr], Expr]:
    """The address of an array of `rows` rows of each size, and the offset past the last."""
    addresses = {}
    for name, size in row_bytes.items():
        addresses[name] = tirx.handle_add_byte_offset(workspace, start)
        start = start + round_up(rows * size, 64)
    return addresses, start


def by_rows(rows: Expr, calls: list[tuple[int, Stmt]]) -> Stmt:
    """The first of `calls` whose limit `rows` is within, or else the last."""
    chosen = calls[-1][1]
    for most, call in reversed(calls[:-1]):
        chosen = tirx.IfThenElse(rows <= most, call, chosen)
    return chosen
