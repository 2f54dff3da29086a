"""The generated CUDA source, run under emulation against the reference."""

import ctypes
from dataclasses import replace

import emulation
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, FP4, bits, constant_weight, examples, random_weight, thorough

import fractalmm as fm
from fractalmm import reference, verification
from fractalmm.formats.table import E8M0, FORMATS, FP8
from fractalmm.operators.scaled import MODES
from fractalmm.runtime.arrays import as_array, to_host
from fractalmm.schedules.cuda.estimate import Launch, Room, best_parts
from fractalmm.schedules.cuda.space import GpuSpace
from fractalmm.schedules.cuda.tiling import GpuTiling, Plan
from fractalmm.schedules.settings import Schedule
from fractalmm.targets import GPUS

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("error:.*takes its place")]

SPLIT = GpuTiling(8, 8, 2, column_warps=2, depth=64, stages=3, parts=2)
WHOLE = GpuTiling(24, 16, 1, row_warps=2, column_warps=2, depth=64, stages=2)
CLUSTER = GpuTiling(32, 16, 1, row_warps=2, depth=64, stages=2, parts=3, warpgroups=True)
HOPPER = GpuTiling(0, 16, 1, depth=128, stages=2, warpgroups=True, multicast=2)
EACH_KIND = Schedule((SPLIT, WHOLE, CLUSTER, HOPPER))
"""Small tiles, so that small matrices have several, and chunks enough to go round the pipeline."""


def on_gpu(arguments, schedule=EACH_KIND, **signature):
    kind = fm.WeightQuantMatmul if "x" in arguments else fm.AllGatherMatmul
    kernel = fm.compile(kind.like(**arguments, **signature), "cuda", schedule=schedule)
    return lambda **changed: to_host(
        as_array("y", kernel.op.alone(kernel, verification.placed(arguments | changed, "cuda")))
    )


def check(op, schedule, rows):
    kernel, rng = fm.compile(op, "cuda", schedule=schedule), np.random.default_rng(1)
    for m in rows:
        arguments = op.random_arguments(m, rng)
        y = kernel.op.alone(kernel, verification.placed(arguments, "cuda"))
        op.expected([arguments]).check(to_host(as_array("y", y)))


@pytest.mark.parametrize(
    "op",
    [
        fm.WeightQuantMatmul(392, 72, "bfloat16", "int4", 128, offset=True, bias=True),
        fm.WeightQuantMatmul(333, 69, "float16", "int4", 96, scale="float32", transposed=True),
        fm.WeightQuantMatmul(320, 128, "float16", "int8", quant_scale=True, quant_offset=True),
        fm.WeightQuantMatmul(301, 33, "bfloat16", "int8", per_tensor=True, transposed=True, quant_scale="uint64"),
        fm.WeightQuantMatmul(296, 70, "bfloat16", "mxfp4", bias="float32"),
        fm.WeightQuantMatmul(3, 1, "float16", FP4, 32),
        fm.WeightQuantMatmul(300, 150, "bfloat16", FP8[0], 128, "float32", per_block=True),
        fm.WeightQuantMatmul(288, 40, "float16", FP8[1], transposed=True),
        fm.WeightQuantMatmul(264, 40, "float16", "int4", 64, offset=True, order=True),
    ],
    ids=lambda op: f"{op.weight}-{op.x}-{op.k}",
)
def test_weight_quant(op):
    check(op, EACH_KIND, (1, 8, 21, 27, 37))


GATHERED = [(mode, dtype) for mode, dtypes in MODES.items() for dtype in dtypes]
ORDERS = [("nz", False), ("nz", True), ("nd", False), ("nd", True)]


@pytest.mark.parametrize(
    ("mode", "dtype"), [thorough(*case) if number % 3 else case for number, case in enumerate(GATHERED)]
)
def test_all_gather(mode, dtype):
    number = GATHERED.index((mode, dtype))
    layout, transposed = ORDERS[(number + number // 4) % 4]
    k, n = (288, 137) if transposed else (277, 160)  # lines of a length that bulk copies can take
    out = None if mode == "plain" else ("float32", "float16", "bfloat16")[number % 3]
    op = fm.AllGatherMatmul(k, n, dtype, None, mode, out, number % 2 == 0, layout, transposed)
    check(replace(op, scale_transposed=mode == "mx" and transposed), EACH_KIND, (3, 21, 27, 37))


@pytest.mark.parametrize(("dtype", "transposed"), [("float16", False), ("float8_e5m2", True), ("int4", True)])
def test_lines_that_are_not_aligned(dtype, transposed):
    check(fm.AllGatherMatmul(131, 45, dtype, layout="nd", transposed=transposed), None, (2, 70))


@pytest.mark.parametrize("capability", [thorough(80), thorough(86), 90])
def test_the_default_schedule(gpu, capability):
    gpu(capability)
    op = fm.WeightQuantMatmul(648, 136, "float16", "int4", 128)
    kernel = fm.compile(op, "cuda")
    assert kernel.target == {80: "cuda:sm_80", 86: "cuda:sm_86", 90: "cuda:sm_90a"}[capability]
    verification.verify(op, kernel, "cuda")


@pytest.mark.parametrize("tiling", [replace(CLUSTER, up_to=0, parts=8), replace(HOPPER, panels=2, stages=5, depth=32)])
def test_the_largest_cluster_and_the_narrowest_swizzle(tiling):
    op = fm.AllGatherMatmul(1000, 300, "int8", mode="per_token", out="float32")
    check(op, Schedule((tiling,)), [40])


@pytest.mark.parametrize("multicast", [thorough(1), 2])
def test_each_call_cuts_the_tiles_of_its_last_wave(multicast):
    """The emulated GPU has four multiprocessors."""
    op, tiling = fm.WeightQuantMatmul(8100, 100, "float16", "int4", 128), replace(HOPPER, parts=0, multicast=multicast)
    plan, rows = Plan(op.computation(), GPUS["cuda:sm_90a"], tiling), (3, 20, 33)
    room = Room(4, lambda size: 4 // size)
    launches = [Launch(plan, tiles, room, best_parts(plan, tiles, room)) for tiles in map(plan.tiles_for, rows)]
    assert [(each.whole, each.parts, each.filled) for each in launches] == [(0, 2, 1), (4, 1, 1), (4, 2, 1)]
    check(op, Schedule((replace(tiling, up_to=33), replace(WHOLE, up_to=0))), rows)


@pytest.mark.parametrize(
    ("op", "teams", "parts"),
    [
        (fm.WeightQuantMatmul(1400, 72, "bfloat16", "int4", 64, offset=True), 2, 3),
        (fm.AllGatherMatmul(2300, 70, "int8", mode="per_token"), 4, 1),
        thorough(fm.AllGatherMatmul(200, 70, "bfloat16"), 4, 2),  # some teams have no chunk
        (fm.WeightQuantMatmul(600, 64, epilogue=fm.epilogues.swiglu().formula, parts=2), 2, 1),  # an odd number
        thorough(fm.WeightQuantMatmul(2900, 64, epilogue=fm.epilogues.swiglu().formula, parts=2), 4, 0),
        thorough(fm.GroupedMatmul(700, 70, "float16", "int4", 32, experts=5), 2, 1),
    ],
)
def test_teams_take_chunks_in_turn(op, teams, parts):
    check(op, Schedule((replace(HOPPER, multicast=1, teams=teams, stages=2 * teams, parts=parts),)), (3, 40))


@pytest.mark.parametrize("largest", [2, 8])
def test_k_is_split_only_into_clusters_that_the_driver_has_room_for(largest, monkeypatch):
    monkeypatch.setenv("EMULATED_LARGEST_CLUSTER", str(largest))
    op = fm.WeightQuantMatmul(8100, 50 + largest, "float16", "int4", 128)
    check(op, Schedule((replace(HOPPER, up_to=8, parts=0, multicast=1), replace(WHOLE, up_to=0))), [3])
    assert emulation.count("last_cluster") == min(largest, 4)


@pytest.mark.parametrize(
    "op",
    [
        fm.WeightQuantMatmul(512, 64, "bfloat16", "int4", 32, offset=True),
        fm.AllGatherMatmul(512, 64, "int8", mode="per_token"),
        fm.AllGatherMatmul(512, 64, FP8[0], mode="per_block", fast_accumulate=True),
    ],
    ids=["offsets", "per_token", "per_block"],
)
def test_offsets_and_the_scales_of_rows_take_no_launch_of_their_own(op):
    kernel, arguments = (
        fm.compile(op, "cuda", schedule=Schedule((HOPPER,))),
        op.random_arguments(19, np.random.default_rng(0)),
    )
    launches = ctypes.c_long.in_dll(emulation.driver(), "emulated_launches")
    for _ in range(2):  # the first call also checks the kernel
        before, y = launches.value, op.alone(kernel, verification.placed(arguments, "cuda"))
    op.expected([arguments]).check(to_host(as_array("y", y)))
    assert launches.value == before + 1


def test_the_sums_of_many_rows_are_prepared():
    op = fm.WeightQuantMatmul(200, 70, "bfloat16", "int4", 64, offset=True)
    check(op, Schedule((replace(WHOLE, rows=64), replace(HOPPER, rows=64))), (20, 70))


@pytest.mark.parametrize(("x", "weight"), [("bfloat16", "int8"), thorough("float16", "int4")])
def test_weights_take_only_the_offsets_that_leave_them_exact(x, weight):
    """Each row picks one weight. The first warp's offsets all join its weights, and the others' only in part."""
    codes, offsets = np.resize(FORMATS[weight].values, (64, 256)).T, np.resize(np.float32([-128, 128, 0, 3]), (2, 64))
    offsets[1, 16::7] = 129, -129, 0.5, 2.0**-20, -1000, 127.5, 2049
    w = fm.QuantizedWeight(fm.pack(codes, weight), np.ones((2, 64), np.float32), offsets, 128)
    y = on_gpu({"x": np.eye(256, dtype=x), "w": w}, Schedule((replace(HOPPER, rows=64),)), out_dtype="float32")()
    np.testing.assert_array_equal(y, codes + offsets.repeat(128, 0))


@pytest.mark.parametrize("rows", [128, 256])
def test_rows_with_different_scales_in_one_tile(rows):
    """A warp takes 256 rows in two passes, each of which has one scale."""
    op = fm.AllGatherMatmul(384, 64, FP8[0], mode="per_block", out="float32", fast_accumulate=rows == 256)
    check(op, Schedule((GpuTiling(0, rows, 1, row_warps=256 // rows, stages=2, warpgroups=True),)), [130, 300])


def test_scales_whose_product_underflows():
    x1, x2 = np.full((8, 128), 256, FP8[0]), fm.pack(np.full((128, 16), 256), FP8[0])
    scales = {"x1_scale": np.float32([[2.0**-59]]), "x2_scale": np.float32([[1.25 * 2.0**-90]])}
    y = on_gpu({"x1": x1, "x2": x2, **scales}, Schedule((HOPPER,)), out_dtype="float32")()
    assert (y == 1.25 * 2.0**-126).all()


def test_row_blocks_are_each_computed_once_in_any_number():
    check(fm.WeightQuantMatmul(32, 70), Schedule((GpuTiling(0, 8, 2, column_warps=1),)), (63, 64, 65, 150))


@examples(4)
@given(st.data())
def test_any_tiling_that_the_tuner_may_try(data):
    dtype, mode = data.draw(st.sampled_from([("bfloat16", None), (FP8[0], "per_block"), ("int4", None), (FP4, None)]))
    op, m = fm.AllGatherMatmul(data.draw(st.integers(200, 700)), 75, dtype, mode=mode), data.draw(st.integers(1, 70))
    op = replace(op, transposed=data.draw(st.booleans()))
    space = GpuSpace(op.computation(), GPUS["cuda:sm_90a"], m)
    tiling = space.setting({name: data.draw(st.sampled_from(values)) for name, values in space.axes.items()})
    check(op, Schedule((tiling,)), [m])


@pytest.mark.thorough
@examples(12)
@given(st.randoms(use_true_random=True))
def test_any_tiling_with_offsets_and_paired_columns(random):
    """k is long enough that a call may split it."""
    choose, m = random.choice, random.randint(1, 70)
    paired = choose([{}, {"epilogue": fm.epilogues.swiglu().formula, "parts": 2}])
    shape = random.randint(2000, 5000), 96 if paired else random.randint(1, 200)
    types = choose(["float16", "bfloat16"]), choose(["int4", "int8"]), choose([0, 32, 96, 128])
    op = fm.WeightQuantMatmul(*shape, *types, offset=True, transposed=choose([False, True]), **paired)
    space = GpuSpace(op.computation(), GPUS["cuda:sm_90a"], m)
    point = {name: choose(values) for name, values in space.axes.items()}
    tiling = space.setting(point | choose([{}, {"parts": 0, "warpgroups": True}]))
    # With no limit, the first call might check a thousand rows, which takes minutes under emulation.
    check(op, Schedule((replace(tiling, up_to=m), replace(WHOLE, up_to=0))), [m])


@pytest.mark.parametrize(
    ("dtype", "mode", "capability"),
    [
        *((FP8[0], mode, capability) for mode in ("per_tensor", "mx") for capability in (80, 89)),
        *((FP8[1], mode, 89) for mode in ("per_tensor", "mx")),
        ("hifloat8", "per_tensor", 89),
    ],
)
def test_every_code_is_decoded_exactly_in_both_operands(gpu, dtype, mode, capability):
    gpu(capability)
    codes, one = np.arange(256, dtype=np.uint8), FORMATS[dtype].encode(np.ones(1, np.float32))[0]
    x1, x2 = np.r_[one, codes][:, None], np.r_[one, codes][None, :]
    scales = (
        [np.full(shape, 127, np.uint8) for shape in ((257, 1, 2), (1, 257, 2))]
        if mode == "mx"
        else [np.ones(1, "f")] * 2
    )
    arguments = {
        "x1": fm.Packed(x1, dtype, x1.shape, "nd"),
        "x2": fm.Packed(x2, dtype, x2.shape, "nd").with_layout("nz"),
    }
    arguments |= {"x1_scale": scales[0], "x2_scale": scales[1]}
    y = on_gpu(arguments, Schedule((replace(WHOLE, up_to=0),)), out_dtype="float32")()
    for found in (y[0, 1:], y[1:, 0]):
        np.testing.assert_array_equal(found, FORMATS[dtype].values)


@pytest.mark.parametrize(
    ("x1", "x2", "transposed", "fast"),
    [(FP8[0], FP8[0], False, False), (FP8[0], FP8[0], False, True), (FP8[0], FP8[1], True, True)],
)
def test_fp8_tensor_cores_are_asked_for_by_name_and_each_bound_holds(x1, x2, transposed, fast):
    op = fm.AllGatherMatmul(2048, 128, x1, x2, "per_block", "float32", transposed=transposed, fast_accumulate=fast)
    kernel = fm.compile(op, "cuda", schedule=Schedule((HOPPER,)) if fast else None)
    assert (f"f32.{x2[7:11]}.{x1[7:11]}" in kernel.source("cuda")) == fast
    given = replace(op, fast_accumulate=False).random_arguments(130, np.random.default_rng(0))
    y = kernel.op.alone(kernel, verification.placed(given, "cuda")).cpu().numpy()
    operands = [given["x1"]], given["x2"], None, [given["x1_scale"]], given["x2_scale"], "float32"
    reference.all_gather_matmul(*operands, fast_accumulate=fast).check(y)
    assert reference.all_gather_matmul(*operands).misses(y).any() == fast


def test_fp8_sums_move_to_float32_in_time():
    line, one = np.r_[256, np.full(4095, 1 / 8)].astype(FP8[0]), np.ones(1, np.float32)
    arguments = {"x1": np.tile(line, (25, 1)), "x2": fm.pack(np.tile(line, (16, 1)).T, FP8[0])}
    arguments |= {"x1_scale": one, "x2_scale": one}
    assert (on_gpu(arguments, out_dtype="float32")() == 65599.984375).all()
    y = on_gpu(arguments, out_dtype="float32", fast_accumulate=True)()
    assert ((y >= 65598) & (y < 65599.984375)).all()


def test_integer_sums_are_exact_and_do_not_wrap():
    x1, x2 = np.full((2, 140_000), -128, np.int8), fm.pack(np.full((140_000, 2), -128), "int8")
    schedule = Schedule((GpuTiling(0, 8, 2, column_warps=1, depth=512, stages=2),))
    run = on_gpu({"x1": x1, "x2": x2, "x2_scale": np.ones(2, np.float32)}, schedule, out_dtype="float32")
    assert (run() == 140_000 * 2**14).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_nan_stays_in_its_row_and_padding_is_ignored(transposed):
    x2 = fm.pack(np.ones((37, 21)), "bfloat16", transposed=transposed)
    x2.data[x2.data == 0] = 0x7FC0
    x1 = np.ones((30, 37), BF16)
    x1[1, 5] = np.nan
    run = on_gpu({"x1": x1, "x2": x2})
    for m in (3, 20, 30):
        y = run(x1=x1[:m]).astype(np.float32)
        assert np.isnan(y[1]).all() and (np.delete(y, 1, 0) == 37).all()


def test_extreme_values_give_the_results_that_fit():
    w = constant_weight("int4", 256, 16, 32, 7, 2.0**-100, offset=-3, scale_type="bfloat16")
    x = np.full((30, 256), 1024, BF16)
    x[1], x[2, 0] = 2.0**127, np.inf
    run = on_gpu({"x": x, "w": w})
    for m in (3, 20, 30):
        assert run(x=x[:m])[:3, -1].tolist() == [2.0**-80, 2.0**37, np.inf]


def test_an_infinite_float16_activation_stays_infinite_beside_an_offset():
    x = np.ones((30, 64), np.float16)
    x[1, 3] = np.inf
    run = on_gpu({"x": x, "w": constant_weight("int4", 64, 16, 32, 7, 1.0, offset=-3)})
    for m in (3, 30):
        assert run(x=x[:m])[:2, 0].tolist() == [256, np.inf]


def test_extreme_mx_scales():
    x1_scale, x2_scale = np.zeros((3, 1, 2), np.uint8), np.full((1, 5, 2), 254, np.uint8)
    x1_scale[1] = 255
    arguments = {"x1": np.full((3, 64), 2.0**-9, FP8[0]), "x2": fm.pack(np.ones((64, 5)), FP8[0])}
    arguments["x1"][2] = 0
    y = on_gpu(arguments | {"x1_scale": x1_scale, "x2_scale": x2_scale}, out_dtype="float32")()
    np.testing.assert_array_equal(y[:, 0], [1 / 8, np.nan, 0])


def test_fp4_weights_take_every_mx_scale_exactly():
    """On Hopper they are scaled as they are decoded. Each row picks one weight, and brings it back into range."""
    values, codes = FORMATS[FP4].values, np.arange(256, dtype=np.uint8)
    w = fm.QuantizedWeight(fm.pack(np.tile(values[:, None], (2, 256)), FP4), codes[None].view(E8M0), group_size=32)
    x = np.vstack([np.eye(16, 32) * 2.0**power for power in (-4, 8)]).astype(BF16)
    y = on_gpu({"x": x, "w": w}, Schedule((HOPPER,)))()
    expected = reference.weight_quant_matmul(x, w)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(y.astype(np.float32), expected.value.astype(BF16).astype(np.float32))


def test_sums_that_are_carried_through_k_keep_the_bound():
    """Every later term is just too small to count beside the first, which is the worst case for sums that truncate."""
    x1, x2 = (np.r_[256, np.full(4095, small)].astype(FP8[0]) for small in (0.9375 * 2.0**-4, 2.0**-5))
    one = np.ones(1, np.float32)
    arguments = {"x1": x1[None], "x2": fm.pack(np.tile(x2[:, None], 16), FP8[0]), "x1_scale": one, "x2_scale": one}
    y = on_gpu(arguments, Schedule((HOPPER,)), out_dtype="float32")()
    assert (y == 2**16).all()
    reference.all_gather_matmul([x1[None]], arguments["x2"], None, [one], one, "float32").check(y)


def test_a_split_k_gives_the_same_bits_each_time():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((16, 3584)).astype(np.float16), random_weight(rng, "int4", 3584, 32, 128, "float16")
    run = on_gpu({"x": x, "w": w}, None)
    reference.weight_quant_matmul(x, w).check(first := run())
    assert np.array_equal(bits(first), bits(run()))
    assert "atomic" not in fm.compile(fm.WeightQuantMatmul.like(x, w), "cuda").source("cuda")


@pytest.mark.parametrize(
    ("tiling", "fault"),
    [
        (WHOLE, "__syncthreads();|"),
        thorough(SPLIT, "fmm_copy_wait<1>|fmm_copy_wait<2>"),
        (WHOLE, "{%4, %5, %6, %7}|{%4, %6, %5, %7}"),
        (HOPPER, "fmm_wgmma_wait<1>();|"),
        thorough(HOPPER, "span == 128 ? 1|span == 128 ? 2"),
        thorough(HOPPER, '"r"(arrivals)|"r"(1)'),
        thorough(HOPPER, "fmm_wait_for_earlier_kernels();|"),
        (CLUSTER, "fmm_cluster_sync();|"),
    ],
)
def test_the_emulation_catches_planted_faults(tiling, fault, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("EMULATED_FAULT", fault)
    with pytest.raises((fm.DeviceError, RuntimeWarning)):
        check(fm.WeightQuantMatmul(768, 128, "float16", "int8"), Schedule((replace(tiling, up_to=0),)), [5])
