"""Each pass alone, on a small function: what it does, and that it raises when it lacks what it needs."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tvm_ffi
from small_kernels import buffer, calls, function, loop, run_on_cpu, run_on_gpu
from support import BF16
from tvm import ir, s_tir, tirx

import fractalmm as fm
from fractalmm.codegen import collective
from fractalmm.codegen.alignment import align_buffers
from fractalmm.codegen.cuda.cluster import SplitK
from fractalmm.codegen.cuda.consumer import Consumer
from fractalmm.codegen.cuda.early_loads import with_early_loads
from fractalmm.codegen.cuda.edges import with_guarded_stores, with_narrow_guards
from fractalmm.codegen.cuda.float64_fallback import with_float64_fallback
from fractalmm.codegen.cuda.lower import kernels_of
from fractalmm.codegen.cuda.memory import PARTIAL_SUMS, Memory
from fractalmm.codegen.cuda.pipeline import Pipeline
from fractalmm.codegen.cuda.producer import Producer
from fractalmm.codegen.cuda.ring import Ring
from fractalmm.codegen.cuda.statements import Workers, as_threads, find_loop, plain_loops
from fractalmm.codegen.cuda.task import Task
from fractalmm.codegen.cuda.teams import Teams
from fractalmm.codegen.cuda.warp_specialization import WarpSpecialization
from fractalmm.codegen.flushing import add_flush_check
from fractalmm.codegen.guards import hoist_guards
from fractalmm.codegen.loops import finish_loops
from fractalmm.codegen.lower import lower, run_passes, with_final_buffers
from fractalmm.codegen.overflow import flag_overflow
from fractalmm.codegen.rewriting import (
    ACCESSES,
    KEEP_IN_MEMORY,
    buffer_of,
    collect,
    map_loops,
    rebuilt,
    substitute,
    with_llvm,
)
from fractalmm.codegen.routines import Routines, pointer
from fractalmm.codegen.row_tiles import balanced, finish_row_tiles
from fractalmm.codegen.vector_loads import widen_loads
from fractalmm.ir.collective import ALL_GATHER, MATMUL
from fractalmm.ir.definition import Definition
from fractalmm.ir.matmul import Ranks
from fractalmm.ir.rounding import rounded
from fractalmm.ir.tensors import index
from fractalmm.schedules.cpu import schedule_multiply
from fractalmm.schedules.cuda import nests
from fractalmm.schedules.cuda.tiling import GpuTiling, Plan
from fractalmm.schedules.scheduled import STAGE, SUMS, ByRow, Overlap, Prefetch, RowTile, Scheduled
from fractalmm.schedules.settings import Tiling
from fractalmm.targets import CPUS, GPUS
from fractalmm.targets.cuda.instructions import do
from fractalmm.targets.cuda.intrinsics import DECODE, MULTIPLY

i, j, absent = (tirx.Var(name, "int64") for name in ("i", "j", "absent"))
thread, block = tirx.Var("thread", "int32"), tirx.Var("block", "int32")
NOTHING, ONE = tirx.Evaluate(0), tirx.const(1, "float32")
VECTOR = tirx.ForKind.VECTORIZED


def store(array, value, *indices):
    return tirx.BufferStore(array, value, [index(at) if isinstance(at, int) else at for at in indices])


def allocate(array, stage=None):
    return tirx.AllocBuffer(array, {STAGE: stage} if stage else {})


def run(func, *arrays):
    return run_on_cpu([(run_passes(func, tirx.transform.ConvertSSA()), arrays)])[0]


def address(array):
    return tirx.reinterpret("handle", array.data)


def missing(what):
    return pytest.raises(RuntimeError, match=f"a pass needs .*{what}")


def test_loops_are_found_by_their_variables_and_not_their_names():
    namesake = tirx.Var("i", "int64")
    body = map_loops(loop(i, 4, loop(namesake, 4, NOTHING)), [i], lambda found: rebuilt(found, extent=index(2)))
    assert (int(body.extent), int(body.body.extent)) == (2, 4)
    with missing("a loop over i"):
        map_loops(body.body, [i], lambda found: found)


def counting(**settings):
    """y[i, j] += 1 by way of a buffer of sums, in 3 tasks of 4 steps."""
    y, sums = buffer("y", (3, 4)), buffer("any_name", (1, 4), scope="local")
    steps = loop(j, 4, store(sums, y[i, j] + ONE, 0, j), store(y, sums[index(0), j], i, j))
    func = function([y], loop(i, 3, allocate(sums, SUMS), steps))
    return finish_loops(func, Scheduled(func, **{"task": i, "work": index(100)} | settings))


def test_loops_stop_at_their_limits():
    (y,) = run(counting(limits={j: 5 - 2 * i}), np.zeros((3, 4), "float32"))
    assert y.tolist() == [[1, 1, 1, 1], [1, 1, 1, 0], [1, 0, 0, 0]]


def test_loops_unroll_and_move_a_stage():
    func = counting(unrolled={j: 2}, places={SUMS: lambda row, column: 3 - column})
    assert int(find_loop(func.body, j).extent) == 2
    sums = [access for access in collect(func.body, ACCESSES) if buffer_of(access).scope() == "local"]
    assert sums and all(isinstance(access.indices[1], tirx.Sub) for access in sums)
    assert (run(func, np.zeros((3, 4), "float32"))[0] == 1).all()


def test_loops_plan_tasks_prefetch_and_keep_a_stage_in_memory():
    func = counting(prefetches=[(j, Prefetch("y", 2, lambda line: line * 64))], in_memory={j: SUMS})
    assert calls(func.body) == ["fmm_plan", "fmm_keep_in_memory"]
    assert int(find_loop(func.body, j).body.seq[0].extent) == 2 and "prefetch" not in counting().script()


@pytest.mark.parametrize(
    "settings",
    [
        {"task": absent},
        {"limits": {absent: index(1)}},
        {"unrolled": {absent: 2}},
        {"prefetches": [(absent, Prefetch("y", 1, lambda line: line))]},
        {"in_memory": {absent: SUMS}},
        {"in_memory": {j: "absent"}},
        {"places": {"absent": max}},
    ],
)
def test_loops_raise_without_a_loop_or_an_annotation(settings):
    with missing("absent"):
        counting(**settings)


def tiled_rows(overlap=(False,), **changes):
    """Seven rows in two tiles of up to six. Each is zeroed, sums its place in its tile and b, and is doubled."""
    zeroed, doubled, row, step, decoded = (tirx.Var(name, "int64") for name in ("z", "d", "row", "step", "decoded"))
    y, b = buffer("y", (12,), "int64"), buffer("b", (2,), "int64")
    rows = loop(row, 6, store(y, y[i * 6 + row] + row + b[step], i * 6 + row))
    body = tirx.stmt_seq(
        loop(zeroed, 12, store(y, index(0), zeroed)),
        loop(decoded, 2, store(b, b[decoded] + 10, decoded)),
        loop(i, 2, loop(step, 2, rows)),
        loop(doubled, 12, store(y, y[doubled] * 2, doubled)),
    )
    before, after = (ByRow(variable, {}, tirx.const(True)) for variable in (zeroed, doubled))
    tile = replace(RowTile(i, index(4), index(1), [row], 6, range(1, 7), before, after), **changes)
    return function([y, b], finish_row_tiles(balanced(body, tile), tile, [Overlap(decoded, step, step, *overlap)]))


def test_row_tiles_share_rows_evenly_and_decode_once():
    func = tiled_rows()
    assert [int(tiles.min) for tiles in func.body.seq if isinstance(tiles, tirx.For)] == [0, 1]
    y, b = run(func, np.full(12, -1), np.zeros(2, "int64"))
    assert y.tolist() == [40, 44, 48, 40, 44, 48, 52] + [-1] * 5 and b.tolist() == [10, 10]


@pytest.mark.parametrize(("repeats_last", "decoded"), [(False, [10, 10]), (True, [10, 20])])
def test_row_tiles_decode_a_step_ahead_and_never_past_the_last(repeats_last, decoded):
    func = tiled_rows((True, repeats_last))
    func = func.with_body(with_llvm(KEEP_IN_MEMORY, func.body))
    assert run(func, np.full(12, -1), np.zeros(2, "int64"))[1].tolist() == decoded


@pytest.mark.parametrize("changes", [{"loop": absent}, {"row_loops": [absent]}, {"after": ByRow(absent, {}, True)}])
def test_row_tiles_raise_without_a_loop(changes):
    with missing("a loop over absent"):
        tiled_rows(**changes)


X, Y = buffer("x", (24,)), buffer("y", (24,))
AT, x = i * 8 + j, np.random.default_rng(0).standard_normal(24).astype("float32")
at = np.arange(24)


def guarded(*body):
    return hoist_guards(function([X, Y], loop(i, 3, loop(j, 8, *body, kind=VECTOR))))


def vector_widths(func):
    """Of the vector loops, which must all be free of conditions."""
    vectors = [each for each in collect(func.body, tirx.For) if each.kind == VECTOR]
    assert not any(collect(each, tirx.IfThenElse) or "if_then_else" in each.script() for each in vectors)
    return {int(each.extent) for each in vectors}


def test_guards_leave_a_whole_vector_and_a_narrow_one():
    skipping = guarded(tirx.IfThenElse(AT < 11, store(Y, X[AT], AT), None))
    padding = guarded(store(Y, tirx.if_then_else(AT < 11, X[AT], ONE), AT))
    otherwise = guarded(tirx.IfThenElse(AT < 11, store(Y, X[AT], AT), store(Y, ONE, AT)))
    for func, rest in ((skipping, 7), (padding, 1), (otherwise, 1)):
        assert vector_widths(func) == {8, 3, 5}
        np.testing.assert_array_equal(run(func, x, np.full_like(x, 7))[1], np.where(at < 11, x, rest))


def test_a_choice_that_all_lanes_share_keeps_both_its_sides_in_vectors():
    chosen = tirx.if_then_else(i == 1, ONE, X[AT])
    func = guarded(store(Y, tirx.if_then_else(AT < 19, chosen, ONE), AT))
    whole = next(each for each in collect(func.body, tirx.For) if each.kind == VECTOR and each.extent == 8)
    assert collect(whole, ir.TensorLoad)
    np.testing.assert_array_equal(run(func, x, np.full_like(x, 7))[1], np.where((at // 8 != 1) & (at < 19), x, 1))


CONDITIONS = {
    "relu": (X[AT] > 0, x > 0),
    "data below a constant": (X[AT] < 0, x < 0),
    "a bound and data": (tirx.all(AT < 11, X[AT] > 0), (at < 11) & (x > 0)),
    "a lower bound": (AT >= 11, at >= 11),
    "a lower bound from the left": (tirx.LT(index(11), AT), at > 11),
    "a falling index": (20 - AT < 9, at > 11),
    "a negative stride": (AT * -1 < -11, at > 11),
    "a remainder": (AT % 3 < 2, at % 3 < 2),
    "one lane": (AT != 11, at != 11),
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_guards_leave_other_conditions_correct(name):
    (condition, holds), y = CONDITIONS[name], np.full_like(x, 7)
    choice = store(Y, tirx.if_then_else(condition, X[AT], ONE), AT)
    funcs = (
        guarded(choice),
        guarded(tirx.IfThenElse(condition, store(Y, X[AT], AT), None)),
        guarded(tirx.IfThenElse(AT < 19, choice, None)),
    )
    expected = np.where(holds, x, 1), np.where(holds, x, 7), np.where(at < 19, np.where(holds, x, 1), 7)
    found = run_on_cpu([(run_passes(func, tirx.transform.ConvertSSA()), (x, y)) for func in funcs])
    np.testing.assert_array_equal([y for _, y in found], expected)


@pytest.mark.parametrize("bound", [0, 11, 24])
def test_guards_are_checked_once_for_a_copy_that_is_all_inside(bound):
    func = guarded(store(Y, tirx.if_then_else(bound > AT, X[AT], ONE), AT))
    np.testing.assert_array_equal(run(func, x, 0 * x)[1], np.where(at < bound, x, 1))
    loops = [each for each in collect(func.body, tirx.For) if each.loop_var.same_as(i)]
    assert [bool(collect(each, tirx.IfThenElse)) for each in loops] == [False, True]


def test_guards_leave_a_condition_on_a_value_from_within_the_loop():
    value = tirx.Var("value", "float32")
    func = guarded(tirx.Bind(value, X[AT]), tirx.IfThenElse(value < 0, store(Y, value, AT), None))
    np.testing.assert_array_equal(run(func, x, np.zeros_like(x))[1], np.minimum(x, 0))


@pytest.mark.parametrize(("place", "span"), [(lambda n: n // 2, 4), (lambda n: 2 * n + 1, 15), (lambda n: 3 * n, None)])
def test_vector_loads_read_nearby_elements_at_once(place, span):
    func = function([X, Y], loop(j, 8, store(Y, X[place(j)], j), kind=VECTOR))
    func = widen_loads(run_passes(func, tirx.transform.VectorizeLoop()))
    (where,) = {load.indices[0] for load in collect(func.body, ir.TensorLoad)}
    assert (int(where.stride), int(where.lanes)) == ((1, span) if span else (3, 8))
    np.testing.assert_array_equal(run(func, x, x)[1][:8], x[place(at[:8])])


def epilogue(stage=SUMS, output="y", reads_sums=True):
    """y = x + bias, in rows of 2, by way of the sums."""
    rows, bias, y, sums = (
        tirx.Var("rows", "int64"),
        buffer("bias", (8,)),
        buffer(output, (8,)),
        buffer("s", (1,), scope="local"),
    )
    term = sums[index(0)] if reads_sums else ONE
    body = loop(i, 8, store(sums, X[i], 0), store(y, term + bias[i], i))
    return flag_overflow(function([rows, X, bias, y], allocate(sums, stage), body), columns=2)


def test_overflow_flags_rows_unless_the_bias_is_to_blame():
    func, flags = epilogue(), buffer("flags", (4,), "int32")
    rows, *arrays, overflowed = func.params
    func = function([*arrays, flags], tirx.Bind(rows, index(4)), tirx.Bind(overflowed, address(flags)), func.body)
    sums, bias = np.float32([[1, 2, 3, np.inf, 1, 2, 3e38, 1], [0, 0, 0, 0, -np.inf, 0, 3e38, 0]])
    *_, y, flagged = run(func, sums, bias, np.zeros(8, "float32"), np.zeros(4, "int32"))
    assert flagged.tolist() == [0, 1, 0, 1] and y[:3].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("changes", "what"),
    [({"stage": None}, STAGE), ({"output": "z"}, "a store to y"), ({"reads_sums": False}, "a load")],
)
def test_overflow_raises_without_the_sums_or_the_result(changes, what):
    with missing(what):
        epilogue(**changes)


def test_alignment_starts_the_annotated_buffers_at_cache_lines():
    local, offsets = [buffer("same_name", (5,), scope="local") for _ in range(4)], buffer("offsets", (3,), "uint64")
    stages = ["first", "second", "third"]
    stores = (store(offsets, tirx.reinterpret("uint64", address(local[n])), n) for n in range(3))
    func = function([offsets], *map(allocate, local, [*stages, None], strict=True), *stores)
    aligned = align_buffers(func, stages)
    assert calls(aligned.body) == ["fmm_next_line"] * 3
    assert (run(aligned, np.ones(3, "uint64"))[0] % 64 == 0).all()
    with missing(f"{STAGE} = 'fourth'"):
        align_buffers(func, ["fourth"])


@pytest.mark.parametrize(("least_weight", "flagged"), [(2.0**-130, [0, 1, 0]), (2.0**-126, [0, 0, 0])])
def test_flushing_flags_tiny_results_of_subnormal_weights(least_weight, flagged):
    routines, matmul = Routines(), fm.AllGatherMatmul(40, 2, "bfloat16", layout="nd").computation()
    check = add_flush_check(routines, matmul)
    arrays = {"x": np.ones((3, 40), BF16), "w": np.ones((40, 2), BF16), "y": np.ones((3, 2), BF16)}
    arrays["w"][-1, -1], arrays["w"][0, 0], arrays["y"][1:, 1], arrays["x"][2] = least_weight, 0, 0, 0
    params = {name: buffer(name, (1,), "uint8") for name in (*arrays, "overflowed")}
    func = function(
        [*params.values()], check({name: address(array) for name, array in params.items()} | {"rows": index(3)})
    )
    (found,) = run_on_cpu([(func, [*arrays.values(), np.zeros(3, "int32")])], routines=routines)
    assert found[-1].tolist() == flagged


@cache
def cpu_nest():
    matmul, cpu = (
        fm.WeightQuantMatmul(128, 24, "bfloat16", "int4", 64, transposed=True).computation(),
        CPUS["x86-64-v3"],
    )
    dot = cpu.dot_for(matmul)
    return schedule_multiply(Definition(matmul, dot.arithmetic), cpu, dot, Tiling(0, 1, 1, 2, 2, buffered=True))


def test_annotations_last_through_lowering():
    assert sorted(cpu_nest().aligned) == ["b", "column_scale", "total", "transposed"]
    func = lower(cpu_nest(), flags_overflow=True)
    assert calls(func.body).count("fmm_next_line") == 4 and func.params[-1].name == "overflowed"


def test_lowering_raises_without_annotations():
    def bare(b):
        return s_tir.SBlock(
            b.iter_vars, b.reads, b.writes, b.name_hint, b.body, b.init, b.alloc_buffers, b.match_buffers
        )

    func = with_final_buffers(cpu_nest().func)
    with missing(f"{STAGE} = 'total'"):
        finish_loops(func.with_body(tvm_ffi.structural_map(func.body, (s_tir.SBlock, bare))), cpu_nest())


def gathering(*names):
    shard, gathered, transport = map(pointer, ("shard", "gathered", "transport"))
    ranks, rows, rank, chunk_rows = (tirx.Var(name, "int64") for name in ("ranks", "rows", "rank", "chunk_rows"))
    ops = {ALL_GATHER: do(ALL_GATHER, shard, gathered, rows * 8, index(8)), MATMUL: do(MATMUL, ranks * rows)}
    pipeline = collective.Pipeline(Ranks(ranks, rows), rank, chunk_rows, transport)
    lowering = collective.lower_collective(pipeline, lambda first, count: do("multiply", first, count))
    return run_passes(function([], *map(ops.get, names)), lowering).body


def test_collective_multiplies_its_own_rows_before_it_waits():
    copy, either = gathering(ALL_GATHER, MATMUL).seq
    assert calls(copy) == ["fmm_copy"]
    assert calls(either.then_case)[:4] == ["fmm_gather_start", "fmm_overlap", "multiply", "fmm_wait"]
    assert calls(either.else_case) == ["fmm_gather_start", "fmm_wait", "multiply"]


@pytest.mark.parametrize(("present", "what"), [(ALL_GATHER, MATMUL), (MATMUL, ALL_GATHER)])
def test_collective_raises_without_either_op(present, what):
    with missing(what):
        gathering(present)


def test_statements_give_a_thread_one_iteration():
    y = buffer("y", (3, 4))
    body = as_threads(loop(i, 3, loop(j, 4, store(y, ONE, i, j))), {i: index(1)})
    assert run(function([y], body), np.zeros((3, 4), "float32"))[0].sum(1).tolist() == [0, 4, 0]
    for find in (lambda: find_loop(body, i), lambda: as_threads(body, {i: index(0)})):
        with missing("a loop over i"):
            find()


def test_statements_distribute_items_among_threads():
    body = Workers(tirx.const(2), 4).distribute(10, lambda item: store(Y, ONE, item.astype("int64")))
    assert run(function([Y], body), np.zeros_like(x))[0].nonzero()[0].tolist() == [2, 6]


def test_memory_places_buffers_by_identity():
    tile, namesake = (buffer("tile", (8, 8), scope="local") for _ in range(2))
    array, shared = buffer("generated_name", (5, 7)), buffer("shared", (8,), scope="shared")
    memory = Memory(NOTHING, partial_sums=array)
    registers = memory.in_registers(tile, 2, lambda row, column: column % 2)
    placed = memory.placed(store(array, tile[4, 3] + namesake[4, 3], 2, 3))
    assert placed.value.a.source.same_as(registers) and not placed.value.b.source.same_as(registers)
    assert [int(access.indices[0]) for access in collect(placed, ACCESSES)] == [1, 0, 17]
    assert list(memory.pointers) == [PARTIAL_SUMS]
    copy = store(shared, shared[index(1)], 2)
    assert calls(memory.in_shared(copy, shared, lambda at: 4 * at)) == ["fmm_load<uint32_t>", "fmm_store<uint32_t>"]
    with missing("a place in shared memory"):
        memory.placed(copy)


@pytest.mark.parametrize(("width", "moves"), [(16, ["fmm_move<uint4>"] * 2), (17, [])])
def test_memory_widens_aligned_runs(width, moves):
    y = buffer("y", (3, width))
    body = loop(j, 8, store(y, ONE, i, 8 + j))
    assert calls(Memory(body).with_wide_runs(body, [(j, y)], index(3))) == moves
    for run_of, what in (((absent, y), "a loop"), ((j, buffer("y", (3, width))), "a load or store of y")):
        with missing(what):
            Memory(body).with_wide_runs(body, [run_of], index(3))


MMA = GpuTiling(0, 8, 1, column_warps=2, depth=64, stages=3)
WGMMA = GpuTiling(0, 8, 1, depth=64, stages=2, warpgroups=True)


@cache
def gpu_nest(tiling, x="float16"):
    plan = Plan(fm.WeightQuantMatmul(256, 64, x, "int8", 64).computation(), GPUS["cuda:sm_90a"], tiling)
    nest = nests.schedule_multiply(plan)
    return plan, nest, find_loop(plain_loops(nest.func), nest.task)


def task_of(tiling, **changes):
    plan, nest, tasks = gpu_nest(tiling)
    return Task(plan, replace(nest, **changes), tasks, thread)


def fallback(x, reads_sums=True, output="y"):
    """Two results, of which the second has overflowed."""
    plan, sums, y = gpu_nest(MMA, x)[0], buffer("sums", (2,), scope="local"), buffer(output, (1, 64), "uint16")
    results = loop(j, 2, store(y, rounded(sums[j] if reads_sums else ONE, "bfloat16"), 0, j))
    memory = Memory(results)
    memory.in_registers(sums, 2, lambda at: at)
    start = store(sums, ONE, 0), store(sums, ONE * 3e38 * tirx.Cast("float32", thread + 2), 1)
    return plan, memory, start, results, with_float64_fallback(plan, memory, results, sums)


@pytest.mark.usefixtures("gpu")
def test_float64_fallback_computes_only_what_overflowed_again():
    plan, memory, start, _, body = fallback("bfloat16")
    arguments = {"rows": 1, "first": 0, "x": np.ones(256, BF16), "w": np.full(256 * 64, 3, "int8")}
    arguments |= {"scale": np.full(4 * 64, 2, BF16), "y": np.zeros(64, BF16)}
    program = tirx.IfThenElse(thread == 0, tirx.SeqStmt([*start, body]), None)
    run_on_gpu(memory, thread, 32, program, arguments, plan.definition.sizes)
    assert arguments["y"][:3].tolist() == [1, 256 * 3 * 2, 0]


def test_float64_fallback_is_left_out_where_nothing_can_overflow():
    *_, results, body = fallback("float16")
    assert body.same_as(results)


@pytest.mark.parametrize(("changes", "what"), [({"output": "z"}, "a store to y"), ({"reads_sums": False}, "a load")])
def test_float64_fallback_raises_without_the_sums_or_the_result(changes, what):
    with missing(what):
        fallback("bfloat16", **changes)


def tile_of_results(y, value):
    """Four rows by two runs of two, from column 60. y is `rows` by 63."""
    plan, pair = gpu_nest(MMA)[0], tirx.Var("pair", "int64")
    plan = Plan(replace(plan.matmul, b=replace(plan.matmul.b, n=63)), plan.gpu, MMA)
    tile = store(y, value(i, 60 + 2 * pair + j), i, 60 + 2 * pair + j)
    for variable, extent in ((j, 2), (pair, 2), (i, 4)):
        tile = tirx.For(variable, index(0), index(extent), tirx.ForKind.UNROLLED, tile)
    return plan, Memory(tile), with_guarded_stores(plan, tile)


def test_edges_let_only_what_lies_within_y_be_stored():
    plan, memory, tile = tile_of_results(y := buffer("y", (4, 64)), lambda i, j: ONE)
    guarded, expected = with_narrow_guards(memory, tile), np.zeros((4, 64), "float32")
    expected[:3, 60:63] = 1
    three_rows = function([y], substitute(guarded, plan.definition.rows, index(3)))
    np.testing.assert_array_equal(run(three_rows, np.zeros_like(expected))[0], expected)


@pytest.mark.usefixtures("gpu")
def test_early_loads_come_first_and_stay_within_their_arrays():
    y, bias, residual = buffer("y", (3, 63)), buffer("bias", (63,)), buffer("residual", (3, 63))
    plan, memory, tile = tile_of_results(y, lambda i, j: bias[j] * bias[j] + residual[i, j])
    early = with_early_loads(plan, memory, index(0), tile)
    order = [str(buffer_of(at).name) for at in collect(early, ACCESSES) if buffer_of(at).scope() == "global"]
    assert order == ["bias", "residual", "y"]
    arguments = {"rows": 3, "first": 0, "y": np.zeros((3, 63), "f"), "bias": np.arange(63, dtype="f")}
    arguments["residual"] = np.arange(3 * 63, dtype="f").reshape(3, 63)
    run_on_gpu(memory, thread, 32, early, arguments, plan.definition.sizes)
    np.testing.assert_array_equal(arguments["y"][:, 60:], (arguments["bias"] ** 2 + arguments["residual"])[:, 60:])


def test_task_expands_both_intrinsics():
    task = task_of(MMA)
    scheduled, stage = task.loop(task.nest.batch), task.stage(tirx.const(0))
    assert calls(scheduled) == [DECODE, MULTIPLY]
    expanded = calls(task.expanded(scheduled, stage))
    assert expanded[-2:] == ["fmm_ldmatrix_2", task.plan.multiply.name] and DECODE not in expanded
    with missing(f"a call of {DECODE}"):
        task.expanded(task.loop(task.nest.zeroed_dot), stage)


def test_pipeline_copies_all_but_one_stage_ahead():
    program = Pipeline(task_of(MMA), block, thread).program()
    early, chunks = (each for each in program.seq if isinstance(each, tirx.For) and "fmm_copy" in calls(each))
    assert (int(early.extent), int(chunks.extent)) == (2, 4)
    order = ["fmm_copy_wait<1>", "__syncthreads", "fmm_copy", "fmm_copy_commit", gpu_nest(MMA)[0].multiply.name]
    assert [name for name in dict.fromkeys(calls(chunks)) if name in order] == order


def test_producer_waits_for_a_stage_before_it_copies_and_announces_the_bytes():
    task, by_lane = task_of(WGMMA), ("__syncwarp", "fmm_elect")
    names = [name for name in calls(Producer(task, Ring(task), thread).chunks()) if name not in by_lane]
    assert names == ["fmm_barrier_wait", *["fmm_bulk_copy"] * 3, "fmm_box_copy", "fmm_barrier_expect"]


def test_consumer_releases_a_stage_only_after_its_products():
    task = task_of(WGMMA)
    order = ["fmm_barrier_wait", "fmm_wgmma_fence", task.plan.multiply.name, "fmm_wgmma_commit", "fmm_wgmma_wait<0>"]
    order.append("fmm_barrier_arrive")
    names = calls(Consumer(task, Ring(task), tirx.const(0)).totals())
    assert [name for name in dict.fromkeys(names) if name in order] == order


def test_warp_specialization_separates_copies_from_products():
    task = task_of(WGMMA)
    branch = WarpSpecialization(task, block, thread).program().seq[-1]
    jobs = {"fmm_box_copy", task.plan.multiply.name}
    assert jobs.intersection(calls(branch.then_case)) == {"fmm_box_copy"}
    assert jobs.intersection(calls(branch.else_case)) == {task.plan.multiply.name}


def test_cluster_adds_every_part_before_the_results():
    task = task_of(replace(WGMMA, parts=4))
    body = SplitK(task, 0, block, Teams(task, thread)).followed_by(do("results"))
    expected = ["fmm_cluster_sync", "fmm_address_in", "fmm_send", "fmm_barrier_wait", "fmm_read<uint4>", "results"]
    assert calls(body) == expected
    (senders,) = collect(body, tirx.For)
    assert calls(senders) == ["fmm_read<uint4>"] and senders.extent.same_as(task.parts)


def test_teams_meet_before_their_sums_land_and_before_those_are_read():
    teams = Teams(task_of(replace(WGMMA, teams=4, stages=8)), thread)
    assert calls(teams.summed()) == ["__syncthreads", "fmm_copy_now<uint4>", "__syncthreads", *["fmm_read<uint4>"] * 3]
    assert calls(teams.meetings()) == ["__syncthreads"] * 2


@pytest.mark.parametrize(
    ("program", "tiling", "field"),
    [
        *((Pipeline, MMA, field) for field in ("row_copy", "weight_copy", "block", "zeroed_total", "results")),
        *((WarpSpecialization, WGMMA, field) for field in ("decoding", "scaling", "batch")),
    ],
)
def test_gpu_programs_raise_without_a_loop(program, tiling, field):
    with missing("a loop over absent"):
        program(task_of(tiling, **{field: absent}), block, thread).program()


def test_consumer_raises_without_its_scales():
    task = task_of(WGMMA, in_shared={"column_scale_codes": buffer("another", (4, 64), "uint16", "shared")})
    with missing("a place in shared memory"):
        Consumer(task, Ring(task), tirx.const(0)).totals()


def test_a_split_k_without_clusters_has_a_second_kernel():
    kernels = kernels_of(gpu_nest(replace(MMA, parts=2))[0])
    names = {
        job: {str(param.name) for param in kernel.func.params} - {"rows", "first"} for job, kernel in kernels.items()
    }
    assert names == {"multiply": {"x", "w", "scale", PARTIAL_SUMS}, "finish": {PARTIAL_SUMS, "y"}}
