"""The GPU schedules of `prepare` and `multiply`, and of one element in float64."""

from dataclasses import dataclass, field

from tvm import tirx

from ...formats.table import cdiv
from ...ir.decode import Expr
from ...ir.definition import Definition, Padding, PrimFunc, index
from ...ir.matmul import WIDE, Matmul
from ...targets.cuda.intrinsics import decode_intrinsic, multiply_intrinsic
from ..scheduled import Var
from ..stages import Loop, Stages
from .tiling import COPY_BYTES, Plan

_GROUP = 8


@dataclass
class Elementwise:
    """A function whose outermost `items` loops each have a thread for every iteration."""

    func: PrimFunc
    items: list[Var] = field(default_factory=list)
    runs: list[Var] = field(default_factory=list)
    """Loops whose reads of x, and writes to global memory, are contiguous."""


@dataclass
class Nest(Elementwise):
    """The variables of the loops of `multiply`. With several parts of k, `items` has the loop that adds them up."""

    task: Var = None
    warp: Var = None
    chunk: Var = None
    block: Var = None
    zeroed_dot: Var = None
    row_copy: Var = None
    weight_copy: Var = None
    factors: list[Var] = field(default_factory=list)
    """The outermost loops of the stages that convert a chunk's scales and offsets."""
    results: Var = None
    """The outermost loop over the elements of y that one thread writes, or None if it writes one."""
    row_lanes: list[Var] = field(default_factory=list)
    """Loops whose iteration is lane % 4."""
    unrolled: list[Var] = field(default_factory=list)
    """TVM will not unroll a loop around a guard whose bound is a variable."""
    column_lanes: list[Var] = field(default_factory=list)
    """Loops whose iteration is lane // 4."""


def schedule_prepare(plan: Plan) -> Elementwise:
    """A thread takes 16 bytes of operands, or one block of one row."""
    stages = Stages(plan.definition.prepare())
    sch, found = stages.sch, Elementwise(None)
    for name in plan.definition.prepared:
        i, along = sch.get_loops(stages.blocks[name])[:2]
        if name == "a":
            if plan.reads_x:
                continue
            # A warp takes 64 bytes of each of 8 rows, which is whole sectors both as rows and as core matrices.
            eights, row = sch.split(i, [None, 8])
            fours, piece, element = sch.split(along, [None, 4, COPY_BYTES // plan.multiply.operand_bytes])
            sch.reorder(eights, fours, piece, row)
            item = sch.fuse(eights, fours, piece, row)
            sch.unroll(element)
            found.runs.append(stages.var(element))
        elif name == "row_sum":
            lane, part = stages.place("lane_sum", along, 2)
            sch.reorder(part, lane)
            sch.unroll(lane)
            sch.unroll(sch.get_loops(stages.blocks[name])[-1])
            sch.decompose_reduction(stages.blocks["lane_sum"], part)
            item = sch.fuse(i, along)
            found.runs.append(stages.var(lane))
        else:
            item = sch.fuse(i, along, preserve_unit_iters=True)
        found.items.append(stages.var(item))
    found.func = sch.mod["main"]
    return found


def schedule_multiply(plan: Plan) -> Nest:
    tiling, tile, step = plan.tiling, plan.tile, plan.multiply.step
    padding = Padding(tiling.task_rows, tiling.task_columns, plan.blocks * plan.parts)
    stages = Stages(plan.definition.multiply(padding))
    sch, var, blocks, nest = stages.sch, stages.var, stages.blocks, Nest(None)

    def share_columns(j: Loop) -> list[Loop]:
        spans, group, column = sch.split(j, [None, 8, tile.span])
        nest.column_lanes.append(var(group))
        return [spans, column]

    def share(i: Loop, j: Loop) -> list[Loop]:
        """Gives each lane its elements of a warp's tile, and gives the loops over those."""
        eights, pair, row = sch.split(i, [None, 4, 2])
        nest.row_lanes.append(var(pair))
        unrolled.extend((eights, row, *share_columns(j)))
        return unrolled[-4:]

    # 1. Split k into parts, whose sums go through global memory to a second kernel.
    unrolled: list[Loop] = []
    total, output = blocks["total"], blocks["y"]
    sch.split(sch.get_loops(total)[2], [plan.parts, None, plan.blocks])
    if plan.parts > 1:
        total = sch.rfactor(sch.get_loops(total)[2], 0)
        output = sch.cache_write(total, 0, "local")
        item = sch.fuse(*sch.get_loops(blocks["y"]))
        unrolled += stages.place("total", item, 1)
        nest.items.append(var(item))
    else:
        sch.set_scope(total, 0, "local")

    # 2. Give each block of threads a tile and a part, and each warp a tile within it.
    i, j, part, chunk, block = sch.get_loops(total)
    row_block, row_warp, i = sch.split(i, [None, tiling.row_warps, tile.rows])
    column_block, column_warp, j = sch.split(j, [None, tiling.column_warps, tile.columns])
    sch.reorder(row_block, part, column_block, row_warp, column_warp, chunk, block, i, j)
    task, warp = sch.fuse(row_block, part, column_block), sch.fuse(row_warp, column_warp)
    sch.bind(task, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    sch.reverse_compute_at(output, warp, preserve_unit_loops=True)
    output_loops = sch.get_loops(output)[-2:]

    # 3. Sum a block's products in registers, decoding the weights there as they are needed.
    dot_row, dot_column, q = stages.place("dot", block, 3)
    steps, q = sch.split(q, [None, plan.steps * step])
    sch.reorder(steps, dot_row, dot_column, q)
    decode_depth, _ = stages.place("b", steps, 2)
    decode_steps, decode_depth = sch.split(decode_depth, [None, step])
    unrolled += [block, steps, decode_steps]

    # 4. Bring each chunk's scales into registers, and its rows and weights into shared memory.
    for name in ("column_scale", "column_offset"):
        if name in blocks:
            factor_block, factor_column = stages.place(name, chunk, 2)
            unrolled += [factor_block, *share_columns(factor_column)]
            nest.factors.append(var(factor_block))
    reads = [str(region.source.name) for region in sch.get(blocks["dot"]).reads]
    blocks["a_shared"] = sch.cache_read(blocks["dot"], reads.index("a"), "shared")
    nest.row_copy, nest.weight_copy = (
        var(stages.place(name, chunk, 2, "shared")[0]) for name in ("a_shared", "staged")
    )

    # 5. Split off the zeroing, share the plain loops among the lanes, and tensorize the rest.
    for zeroing in (sch.decompose_reduction(total, chunk), sch.decompose_reduction(blocks["dot"], steps)):
        zeroed = share(*sch.get_loops(zeroing)[-2:])
    nest.zeroed_dot = var(zeroed[0])
    share(i, j)
    results = share(*output_loops)
    nest.runs.append(var(results[-1]))
    nest.results = var(results[0]) if plan.parts == 1 else None
    sch.tensorize(dot_row, multiply_intrinsic(tile, plan.steps * step))
    sch.tensorize(decode_depth, decode_intrinsic(tile))
    nest.unrolled = list(map(var, unrolled))
    nest.func, (nest.task, nest.warp, nest.chunk, nest.block) = sch.mod["main"], map(var, (task, warp, chunk, block))
    return nest


def task_order(plan: Plan, number: Expr) -> Expr:
    """The task of the block that starts as `number`. Those of a few row blocks go together, to share their weights."""
    if 0 < plan.tiling.up_to <= plan.tiling.task_rows:
        return number
    across = plan.parts * cdiv(plan.matmul.n, plan.tiling.task_columns)
    first, within = number // (_GROUP * across) * _GROUP, number % (_GROUP * across)
    height = tirx.min(cdiv(plan.definition.rows, plan.tiling.task_rows) - first, index(_GROUP))
    return (first + tirx.truncmod(within, height)) * across + tirx.truncdiv(within, height)


def schedule_wide(matmul: Matmul) -> Elementwise:
    """Each element straight from the arguments. `items` are the loops over y's rows and columns."""
    stages = Stages(Definition(matmul, WIDE, on_gpu=True).whole())
    sch, blocks = stages.sch, stages.blocks
    for name, block in reversed(blocks.items()):
        if name not in ("dot", "total", "y"):
            sch.compute_inline(block)
    loops = sch.get_loops(blocks["y"])
    stages.place("dot", stages.place("total", loops[1], 1)[0], 1)
    return Elementwise(sch.mod["main"], [stages.var(loop) for loop in loops])


def schedule_find_nan(matmul: Matmul) -> Elementwise:
    """`items` are the loops of the stage that tests each element of A."""
    stages = Stages(Definition(matmul, WIDE, on_gpu=True).find_nan())
    return Elementwise(stages.sch.mod["main"], list(map(stages.var, stages.sch.get_loops(stages.blocks["nan"]))))
