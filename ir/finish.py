"""From totals to y, in TE: the epilogue and the rounding, and before those the sum of the ranks' parts."""

from collections.abc import Callable

from tvm import te, tirx

from ..formats.table import Format, round_up
from . import decode
from .decode import Expr, cast
from .functions import Builder
from .inputs import Inputs
from .layout import PANEL
from .matmul import Epilogue, Reduction
from .rounding import rounded
from .tensors import PrimFunc, compute, reduce_axis, zero_unless

SUM_SIZES = "rows", "width", "ranks", "rank", "slot"
"""The first parameters of `sum_of_parts`."""


def finish_element(
    inputs: Inputs,
    epilogue: Epilogue,
    out: Format,
    shape: tuple[Expr, Expr],
    total: Callable[[int, Expr, Expr], Expr],
    i: Expr,
    j: Expr,
    on_gpu: bool = False,
) -> Expr:
    """Unless there is no more to do than round them, the totals get the first names, where passes find them."""
    if len(epilogue.formula.steps) == 1:
        return rounded(total(0, i, j), out.name, on_gpu)
    builder = Builder(inputs.real)
    values = {f"t{half}": builder.name(total(half, i, j)) for half in range(epilogue.halves)}
    for number, each in enumerate(epilogue.operands):
        by_column = each.width > 1
        array = inputs.declare(
            each.argument, (shape[0] if each.by_row else 1, shape[1] if by_column else 1), each.storage
        )
        code = array[i if each.by_row else 0, j if by_column else 0]
        values[f"a{number}"] = builder.name(cast(decode.RULES[each.rule](code), inputs.real))
    return builder.closed(rounded(builder.evaluate(epilogue.formula, values), out.name, on_gpu))


def sum_of_parts(reduction: Reduction) -> PrimFunc:
    """A piece of y: whole rows, or `width` columns of one. Each other rank's part has a `slot` of the `inbox`."""
    sizes = rows, width, ranks, rank, slot = [te.var(name, "int64") for name in SUM_SIZES]
    inputs, r = Inputs("float32"), reduce_axis("r", ranks)
    own, inbox = inputs.declare("own", (rows, width), "float32"), inputs.declare("inbox", (ranks, slot), "float32")

    def part(i: Expr, j: Expr) -> Expr:
        return zero_unless(j < width, tirx.if_then_else(r.var == rank, own[i, j], inbox[r, i * width + j]))

    total = compute("total", (rows, round_up(width, PANEL)), lambda i, j: te.sum(part(i, j), axis=r))

    def biased(half: int, i: Expr, j: Expr) -> Expr:
        return total[i, j] + inputs.read(reduction.bias, 0, j) if reduction.bias else total[i, j]

    shape = rows, width
    y = compute("y", shape, lambda i, j: finish_element(inputs, reduction.epilogue, reduction.out, shape, biased, i, j))
    return te.create_prim_func([*sizes, *inputs.tensors.values(), y])
