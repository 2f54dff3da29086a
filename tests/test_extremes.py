"""Values at the ends of float32's range: the result is right wherever it fits, and ordinary rows stay in float32."""

import numpy as np
import pytest
from support import (
    BF16,
    E8M0,
    FP4,
    bits,
    constant_weight,
    every_float_target,
    kernel_for,
    lacking,
    random_weight,
    run_on,
    thorough,
)

import fractalmm as fm
from fractalmm import reference, verification
from fractalmm.formats.table import FP8
from fractalmm.runtime.arrays import as_array, to_host
from fractalmm.schedules.cuda.tiling import GpuTiling
from fractalmm.schedules.settings import Schedule

SMALL_TILES = Schedule((GpuTiling(8, 8, 2, column_warps=2, depth=32, parts=2), GpuTiling(0, 16, 1, column_warps=2)))


@pytest.fixture(params=["cpu", (thorough if lacking("x86-64-v4") else pytest.param)("x86-64-v3"), "cuda"])
def run(request):
    """From arguments to y, on each kind of arithmetic."""

    def run(arguments, **signature):
        op = (fm.WeightQuantMatmul if "x" in arguments else fm.AllGatherMatmul).like(**arguments, **signature)
        if request.param == "cuda":
            kernel, arguments = fm.compile(op, "cuda", schedule=SMALL_TILES), verification.placed(arguments, "cuda")
        else:
            kernel = kernel_for(arguments["x" if "x" in arguments else "x1"].shape[0], op, request.param)
        return to_host(as_array("y", kernel.op.alone(kernel, arguments)))

    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return run


def powers(rng, shape, least, most, dtype):
    """Each line has magnitudes of its own, and some zeros."""
    exponents = rng.integers(least, most, shape[0])[:, None] + rng.integers(-3, 1, shape)
    return (rng.uniform(-1, 1, shape) * 2.0**exponents * (rng.random(shape) < 0.8)).astype(dtype)


@pytest.mark.parametrize("x_type", ["float16", BF16])
def test_huge_scales_whose_blocks_cancel(run, x_type):
    w = fm.QuantizedWeight(fm.pack(np.full((64, 20), 6), FP4), np.full((2, 20), 250, np.uint8))
    for m in (1, 9):
        assert (run({"x": np.tile(np.repeat([1, -1], 32), (m, 1)).astype(x_type), "w": w}) == 0).all()


def test_huge_and_tiny_offsets(run):
    for offset, x, scale, expected in (
        (2.0**70, 2.0**59, 2.0**-40, 2.0**95),
        (2.0**-100, 2.0**-133, 2.0**120, 2.0**-107),
    ):
        w = constant_weight("int4", 64, 20, 32, 0, scale, offset, "float32")
        for m in (1, 9):
            assert (run({"x": np.full((m, 64), x, BF16), "w": w}).astype(float) == expected).all()


def test_any_magnitudes_of_x_scales_offsets_and_bias(run):
    rng, k, n = np.random.default_rng(0), 96, 40
    for _ in range(30):
        codes = rng.integers(-8, 8, (k, n)) * (rng.random(n) < 0.7)
        scale, offset = (powers(rng, (n, 3), -140, 127, "float32").T for _ in range(2))
        w = fm.QuantizedWeight(fm.pack(codes, "int4"), scale, offset, 32)
        x, bias = powers(rng, (rng.choice([3, 12]), k), -133, 127, BF16), powers(rng, (n, 1), -149, 0, "float32")[:, 0]
        reference.weight_quant_matmul(x, w, bias).check(run({"x": x, "w": w, "bias": bias}))


@pytest.mark.parametrize("mode", ["per_tensor", "per_block"])
def test_any_magnitudes_of_the_collectives_scales(run, mode):
    rng, shape = np.random.default_rng(0), (1,) if mode == "per_tensor" else (1, 1)
    x1, x2 = powers(rng, (9, 64), -14, 15, FP8[1]), fm.pack(powers(rng, (20, 64), -14, 15, FP8[1]).T, FP8[1])
    for first in range(-149, 127, 25):
        for second in range(-149, 127, 25):
            scales = [np.full(shape, 1.3 * 2.0**exponent, "float32") for exponent in (first, second)]
            y = run({"x1": x1, "x2": x2, "x1_scale": scales[0], "x2_scale": scales[1]}, out_dtype="bfloat16")
            reference.all_gather_matmul([x1], x2, None, scales[:1], scales[1]).check(y)


def test_a_masking_bias_and_nan_rows_beside_a_row_that_overflows(run):
    w = fm.QuantizedWeight(fm.pack(np.full((64, 20), 6), FP4), np.full((2, 20), 250, np.uint8).view(E8M0))
    x, bias = np.tile(np.repeat([1, -1], 32), (12, 1)).astype(BF16), np.r_[-np.inf, np.ones(19)].astype("float32")
    x[1], x[2, 63] = np.nan, np.nan
    y = run({"x": x, "w": w, "bias": bias}).astype("float32")
    assert np.isnan(y[1:3]).all() and (np.delete(y, (1, 2), 0) == bias).all()


@every_float_target
def test_tiny_activations_and_a_masking_bias_leave_a_row_in_float32(target):
    """float64 would round otherwise, so equal bits show that no row was computed again."""
    rng = np.random.default_rng(0)
    w, x = random_weight(rng, "int4", 256, 48, 32), rng.standard_normal((9, 256), np.float32)
    x[:, 7], bias = 0, np.zeros(48, "float32")
    usual = run_on(target, x, w, bias=bias)
    assert (usual != reference.weight_quant_matmul(x, w).value.astype("float32")).any(1).all()
    x[:, 7], bias[0] = [-2e-31, -2e-32, 1e-45] * 3, -np.inf  # silu(-75), gelu(-12), and a softmax's tail
    assert np.array_equal(bits(run_on(target, x, w, bias=bias)[:, 1:]), bits(usual[:, 1:]))


@every_float_target
def test_a_tiny_activation_counts_where_its_neighbours_weights_are_zero(target):
    x = np.ones((3, 64), BF16)
    x[:, 5] = 2.0**-133
    w = constant_weight("int4", 64, 20, 32, 7 * (np.arange(64) == 5)[:, None], 2.0**100, scale_type="bfloat16")
    assert (run_on(target, x, w).astype(float) == 7 * 2.0**-33).all()
