"""The GPU schedules of `prepare` and `multiply`, and of one element in float64."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tvm import tirx

from ...formats.table import cdiv
from ...ir.decode import Expr
from ...ir.definition import Definition, Padding
from ...ir.matmul import WIDE, Matmul
from ...ir.tensors import PrimFunc
from ...targets.cuda.intrinsics import add_rows_intrinsic, decode_intrinsic, multiply_intrinsic
from ...targets.declaration import Buffer
from ..scheduled import Var
from ..stages import Loop, Stages
from .tiling import COPY_BYTES, Plan

_GROUP = 8


@dataclass
class Elementwise:
    """A function whose outermost `items` loops each have a thread for every iteration."""

    func: PrimFunc
    items: list[Var] = field(default_factory=list)
    runs: list[tuple[Var, Buffer]] = field(default_factory=list)
    """Loops, each with an array in global memory that it reads or writes contiguously."""
    total: Buffer = None
    """The sums that a thread keeps in registers, if any."""


@dataclass
class Nest(Elementwise):
    """The loops and buffers of `multiply`. `items` has the loop of any second kernel, which adds up the parts."""

    task: Var = None
    peer: Var = None
    """Among the blocks that share their rows."""
    warp: Var = None
    half: Var = None
    """Of the weight's columns, if the epilogue pairs them."""
    chunk: Var = None
    block: Var = None
    row_pass: Var = None
    batch: Var = None
    """Of steps, which holds the loop `decoding` and then their products."""
    decoding: Var = None
    adding_rows: Var = None
    """Around a block's sums of rows, unless those are prepared."""
    zeroed_total: Var = None
    zeroed_dot: Var = None
    scaling: Var = None
    """The outermost loop that adds a block's scaled sums to the total."""
    row_copy: Var = None
    weight_copy: Var = None
    factor_copies: dict[str, Var] = field(default_factory=dict)
    """The outer of the two loops that bring each of `Plan.factors` into shared memory."""
    factors: dict[str, Var] = field(default_factory=dict)
    """The outermost loops of the stages that convert scales and offsets in registers."""
    results: Var = None
    """The outermost loop over the elements that one thread writes."""
    row_lanes: list[Var] = field(default_factory=list)
    """Loops whose iteration is lane % 4."""
    unrolled: list[Var] = field(default_factory=list)
    """TVM will not unroll a loop around a guard whose bound is a variable."""
    column_lanes: list[Var] = field(default_factory=list)
    """Loops whose iteration is the lane's group of columns."""
    dot: Buffer = None
    row_sum: Buffer = None
    in_registers: dict[str, Buffer] = field(default_factory=dict)
    """What `factors` write, by stage."""
    in_shared: dict[str, Buffer] = field(default_factory=dict)
    """What `factor_copies` write."""
    partial_sums: Buffer = None
    """The array between the two kernels of a split k."""
    sum_of_parts: Buffer = None
    """The register in which the second kernel adds those up."""


def schedule_prepare(plan: Plan) -> Elementwise:
    """A thread takes 16 bytes of operands, or one block of one row."""
    stages = Stages(plan.definition.prepare())
    sch, found = stages.sch, Elementwise(None)
    # With an order, x is gathered element by element.
    x = [] if plan.matmul.order else [{str(param.name): param for param in sch.mod["main"].params}["x"]]
    for name in plan.definition.prepared:
        i, along = sch.get_loops(stages.blocks[name])[:2]
        if name == "a":
            if plan.reads_x:
                continue
            piece, element = sch.split(along, [None, COPY_BYTES // plan.multiply.operand_bytes])
            item = sch.fuse(i, piece)
            sch.unroll(element)
            found.runs += [(stages.var(element), array) for array in (*x, stages.buffer(stages.blocks[name]))]
        elif name == "row_sum":
            lane, part = stages.place("lane_sum", along, 2)
            sch.reorder(part, lane)
            sch.unroll(lane)
            sch.unroll(sch.get_loops(stages.blocks[name])[-1])
            sch.decompose_reduction(stages.blocks["lane_sum"], part)
            item = sch.fuse(i, along)
            found.runs += [(stages.var(lane), array) for array in x]
            found.total = stages.buffer(stages.blocks["lane_sum"])
        else:
            item = sch.fuse(i, along, preserve_unit_iters=True)
        found.items.append(stages.var(item))
    found.func = sch.mod["main"]
    return found


def schedule_multiply(plan: Plan) -> Nest:
    tiling, tile, step = plan.tiling, plan.tile, plan.multiply.step
    padding = Padding(tiling.task_rows, tiling.task_columns * tiling.multicast, plan.blocks * plan.scheduled_parts)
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
    if "row_factor" in blocks:
        sch.compute_inline(blocks["row_factor"])
    total, output = blocks["total"], blocks["y"]
    sch.split(sch.get_loops(total)[-1], [*[plan.parts] * plan.second_kernel, None, plan.blocks])
    if plan.second_kernel:
        total = sch.rfactor(sch.get_loops(total)[-3], 0)
        output = sch.cache_write(total, 0, "local")
        item = sch.fuse(*sch.get_loops(blocks["y"]))
        unrolled += stages.place("total", item, 1)
        nest.items.append(var(item))
        nest.partial_sums, nest.sum_of_parts = stages.buffer(output), stages.buffer(blocks["total"])
    else:
        sch.set_scope(total, 0, "local")

    # 2. Give each block of threads a tile and a part, and each warp a tile within it.
    def by_warps(i: Loop, j: Loop, apart: Sequence[Loop] = (), inside: Sequence[Loop] = ()) -> Loop:
        row_block, row_warp, i = sch.split(i, [None, tiling.row_warps, tiling.rows])
        column_block, peer, column_warp, j = sch.split(j, [None, tiling.multicast, tiling.column_warps, tile.columns])
        sch.reorder(row_block, *apart, column_block, peer, row_warp, column_warp, *inside, i, j)
        sch.fuse(row_block, *apart, column_block)
        return sch.fuse(row_warp, column_warp)

    *loops, chunk, block = sch.get_loops(total)
    *half, i, j = loops[: len(loops) - plan.second_kernel]
    warp = by_warps(i, j, loops[-1:] * plan.second_kernel, [*half, chunk, block])
    stages.after(output, total, warp, by_warps)
    task, peer, warp, *half, chunk, block, i, j = sch.get_loops(total)
    sch.bind(task, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    row_pass, i = sch.split(i, [plan.passes, tile.rows])
    *outer, _, _ = sch.get_loops(output)
    output_loops = sch.get_loops(output)[-2:]

    # 3. Sum a block's products in registers, decoding the weights there as they are needed.
    dot_row, dot_column, q = stages.place("dot", row_pass, 3)
    steps, q = sch.split(q, [None, plan.steps * step])
    sch.reorder(steps, dot_row, dot_column, q)
    decode_depth, _ = stages.place("b", steps, 2)
    decode_steps, decode_depth = sch.split(decode_depth, [None, step])
    unrolled += [block, row_pass, steps, decode_steps]
    if "row_sum" in blocks:
        sum_row, sum_block, _ = stages.place("row_sum", block, 3)
        sch.reorder(sum_block, sum_row)

    # 4. Bring each chunk's rows and weights into shared memory, and its scales into registers, perhaps by way of it.
    def staged_read(reader: str, name: str) -> str:
        reads = [str(region.source.name) for region in sch.get(blocks[reader]).reads]
        blocks[f"{name}_shared"] = sch.cache_read(blocks[reader], reads.index(name), "shared")
        return f"{name}_shared"

    for name in ("column_scale", "column_offset"):
        if name in blocks:
            if f"{name}_codes" not in plan.factors:
                sch.compute_inline(blocks[f"{name}_codes"])
            factor_block, factor_column = stages.place(name, block if tiling.warpgroups else chunk, 2)
            unrolled += [factor_block, *share_columns(factor_column)]
            nest.factors[name] = var(factor_block)
            nest.in_registers[name] = stages.buffer(blocks[name])
    for name in plan.factors:
        copy = name if name in blocks else staged_read("total", name)
        nest.factor_copies[name] = var(stages.place(copy, chunk, 2, "shared")[0])
        nest.in_shared[name] = stages.buffer(blocks[copy])
    staged_read("dot", "a")
    nest.row_copy, nest.weight_copy = (
        var(stages.place(name, chunk, 2, "shared")[0]) for name in ("a_shared", "staged")
    )

    # 5. Split off the zeroing, share the plain loops among the lanes, and tensorize the rest.
    zeroings = sch.decompose_reduction(total, chunk), sch.decompose_reduction(blocks["dot"], steps)
    unrolled.append(passes := sch.get_loops(zeroings[0])[-3])
    _, zeroed_dot = (share(*sch.get_loops(zeroing)[-2:])[0] for zeroing in zeroings)
    nest.zeroed_total, nest.zeroed_dot = var(passes), var(zeroed_dot)
    nest.total, nest.dot = map(stages.buffer, zeroings)
    nest.scaling = var(share(i, j)[0])
    results = share(*output_loops)
    nest.runs.append((var(results[-1]), stages.buffer(output)))
    both_halves = outer[-1:] if half and plan.second_kernel else []
    unrolled += both_halves
    nest.results, nest.half = var((*both_halves, *results)[0]), var(half[0]) if half else None
    if "row_sum" in blocks:
        nest.adding_rows, nest.row_sum = var(sum_block), stages.buffer(blocks["row_sum"])
        unrolled += sch.get_loops(sch.decompose_reduction(blocks["row_sum"], sum_block))[-1:]
        sch.tensorize(sum_row, add_rows_intrinsic(tile, plan.definition.block))
    sch.tensorize(dot_row, multiply_intrinsic(tile, plan.steps * step))
    sch.tensorize(decode_depth, decode_intrinsic(tile))
    nest.unrolled = list(map(var, unrolled))
    nest.func = sch.mod["main"]
    nest.task, nest.peer, nest.warp, nest.chunk = map(var, (task, peer, warp, chunk))
    nest.block, nest.row_pass, nest.batch, nest.decoding = map(var, (block, row_pass, steps, decode_steps))
    return nest


def task_order(plan: Plan, number: Expr) -> Expr:
    """The task that starts as `number`, in int32. Those of a few row blocks go together, to share their weights."""
    tiling = plan.tiling
    if 0 < tiling.up_to <= tiling.task_rows:
        return number
    across = cdiv(plan.matmul.n, tiling.task_columns * tiling.multicast) * plan.scheduled_parts
    first, within = number // (_GROUP * across) * _GROUP, number % (_GROUP * across)
    height = tirx.min(cdiv(plan.definition.rows, tiling.task_rows).astype("int32") - first, _GROUP)
    return (first + tirx.truncmod(within, height)) * across + tirx.truncdiv(within, height)


def schedule_float64(matmul: Matmul) -> Elementwise:
    """Each element straight from the arguments. `items` are the loops over y's rows and columns."""
    stages = Stages(Definition(matmul, WIDE, on_gpu=True).whole())
    sch, blocks = stages.sch, stages.blocks
    for name, block in reversed(blocks.items()):
        if name not in ("dot", "total", "y"):
            sch.compute_inline(block)
    loops = sch.get_loops(blocks["y"])
    stages.place("dot", stages.place("total", loops[1], 1)[0], 1)
    return Elementwise(sch.mod["main"], [stages.var(loop) for loop in loops], total=stages.buffer(blocks["total"]))


def schedule_find_nan(matmul: Matmul) -> Elementwise:
    """`items` are the loops of the stage that tests each element of A."""
    stages = Stages(Definition(matmul, WIDE, on_gpu=True).find_nan())
    return Elementwise(stages.sch.mod["main"], list(map(stages.var, stages.sch.get_loops(stages.blocks["nan"]))))
