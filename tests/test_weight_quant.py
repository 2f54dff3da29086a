"""The weight-quantised matmul against the reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    E8M0,
    FP4,
    HOST_TARGETS,
    bits,
    constant_weight,
    every_float_target,
    examples,
    fenced,
    fenced_arguments,
    lacking,
    native_float_target,
    random_codes,
    random_weight,
    require,
    run_on,
    thorough,
)

import fractalmm as fm
from fractalmm import reference
from fractalmm.formats.table import FP8
from fractalmm.schedules.settings import Schedule, Tiling

FLOATS = ["float16", "bfloat16", "float32"]
ROWS = [0, 1, 2, 3, 4, 5, 7, 10, 11, 20, 21, 47]


@st.composite
def calls(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))

    def pick(*options):
        return options[rng.integers(len(options))]

    k, n = pick(1, 3, 31, 32, 65, 128, 250, 577, 1040), pick(1, 2, 15, 16, 33, 64, 130, 360, 1031)
    x, dtype = pick(*FLOATS), pick("int8", "int4", FP4, pick(*FP8))
    mode = pick(
        "per_tensor", "per_channel", "per_group", {FP4: "mx", **dict.fromkeys(FP8, "per_block")}.get(dtype, "per_group")
    )
    group = {"per_group": pick(32, 64, 96, 128, 160, 512, 4096), "mx": 32, "per_block": pick(32, 128)}.get(mode, 0)
    scale, offset = E8M0 if mode == "mx" else pick(*FLOATS), pick(None, None, *FLOATS) if "int" in dtype else None
    w = random_weight(rng, dtype, k, n, group, scale, offset, pick(False, True), mode == "per_tensor")
    scales = w.scale[:, ::group] if mode == "per_block" else w.scale
    w = fm.QuantizedWeight(w.packed, scales, w.offset, group, pick(None, None, rng.permutation(k)))
    optional = {"bias": pick(None, rng.standard_normal(n).astype(pick(x, "float32")).reshape(pick((n,), (1, n))))}
    if rng.random() < 0.4:
        shape = pick((1,), (n,), (1, n))
        factor, shift = rng.uniform(-4, 4, shape).astype("float32"), rng.uniform(-9, 9, shape).astype("float32")
        optional["quant_scale"] = pick(factor, fm.trans_quant_param(factor, shift).view(pick("int64", "uint64")))
        optional["quant_offset"] = pick(None, shift)
    return rng.standard_normal((max(ROWS), k)).astype(x), w, optional


@every_float_target
@examples(3)
@given(calls(), st.booleans())
def test_any_shape_and_mode_within_bounds_and_buffers(target, call, at_end):
    x, w, optional = call
    kernel = fm.compile(fm.WeightQuantMatmul.like(x, w, **optional), require(target))
    expected, whole = reference.weight_quant_matmul(x, w, **optional), kernel(x, w, **optional)
    expected.check(whole)

    guarded = fenced_arguments({"w": w, **optional}, at_end)
    for m in ROWS:
        out = fenced((~bits(whole[:m])).view(whole.dtype), at_end)
        kernel(fenced(x[:m], at_end), **guarded, out=out)
        assert np.array_equal(bits(out), bits(whole[:m]))


@native_float_target  # test_intrinsics.py has the emulated targets' decoding
@pytest.mark.parametrize("dtype", ["int8", "int4", FP4])
@pytest.mark.parametrize(
    ("x_type", "transposed"),
    [("bfloat16", False), ("bfloat16", True), thorough("float32", False), thorough("float32", True)],
)
def test_every_code_is_decoded_exactly(target, dtype, x_type, transposed):
    codes = random_codes(np.random.default_rng(0), dtype, (70, 90))
    w = fm.QuantizedWeight(fm.pack(codes, dtype, transposed=transposed), np.ones(1, "float32"))
    kernel = fm.compile(
        fm.WeightQuantMatmul(70, 90, x_type, dtype, scale="float32", transposed=transposed, per_tensor=True),
        require(target),
    )
    for m in (1, 2, 7, 70):
        rows = [kernel(np.eye(70, dtype=x_type)[first : first + m], w) for first in range(0, 70, m)]
        assert np.array_equal(np.concatenate(rows).astype(float), codes)


@every_float_target
@pytest.mark.parametrize(("dtype", "x_type"), [(FP8[0], "bfloat16"), (FP8[0], "float32"), (FP8[1], "bfloat16")])
def test_every_fp8_code_is_decoded_exactly(target, dtype, x_type):
    values = np.arange(256, dtype=np.uint8).view(dtype)[None]
    w = fm.QuantizedWeight(fm.pack(values, dtype), np.ones(1, "float32"))
    np.testing.assert_array_equal(run_on(target, np.ones((1, 1), x_type), w).astype("f"), values.astype("f"))


def test_fp8_scales_by_block():
    scale = np.float32([[1, 2], [4, 8]])
    w = fm.QuantizedWeight(fm.pack(np.ones((130, 129)), FP8[0]), scale, group_size=128)
    assert w.dequantize()[[0, -1]][:, [0, -1]].tolist() == scale.tolist()
    assert fm.weight_quant_matmul(np.ones(130, "float32"), w)[[0, 127, 128]].tolist() == [136, 136, 272]
    with pytest.raises(fm.ArgumentError, match=r"scale has shape \(2, 2\).* needs \(2, 129\)\."):
        fm.QuantizedWeight(fm.pack(np.ones((130, 129)), "int8"), scale, group_size=128)


@native_float_target
def test_small_integers_give_the_exact_answer(target):
    rng = np.random.default_rng(0)
    x, codes = rng.integers(-4, 5, (33, 300)), rng.integers(-8, 8, (300, 50))
    scale, offset, bias = rng.integers(1, 4, (5, 50)), rng.integers(-3, 4, (5, 50)), rng.integers(-9, 9, 50)
    exact = x @ ((codes + offset.repeat(64, 0)[:300]) * scale.repeat(64, 0)[:300]) + bias
    w = fm.QuantizedWeight(fm.pack(codes, "int4"), scale.astype("float16"), offset.astype(BF16), 64)
    for x_type in FLOATS:
        assert np.array_equal(run_on(target, x.astype(x_type), w, bias=bias.astype("float32")), exact.astype(x_type))


@native_float_target
@pytest.mark.parametrize("x_type", ["bfloat16", thorough("float32")])
def test_a_row_has_the_same_bits_at_any_m_thread_count_and_schedule(target, x_type, threads):
    rng = np.random.default_rng(0)
    w, x = (
        random_weight(rng, "int4", 3584, 512, 128, offset="bfloat16"),
        rng.standard_normal((523, 3584)).astype(x_type),
    )
    op = fm.WeightQuantMatmul.like(x, w)
    kernel, other = (
        fm.compile(op, require(target)),
        fm.compile(op, require(target), schedule=Schedule((Tiling(0, 3, 3, 5, 2, 2),))),
    )
    whole = kernel(x, w)
    reference.weight_quant_matmul(x, w).check(whole)
    for count in (1, 2, 3, 13):  # the more threads, the finer the tasks are cut
        threads(count)
        for m in (1, 4, 16, 64, 257, 261):
            assert np.array_equal(bits(kernel(x[-m:], w)), bits(whole[-m:]))
    assert np.array_equal(bits(other(x, w)), bits(whole))


@native_float_target
@pytest.mark.parametrize("x_type", FLOATS)
def test_nan_and_infinity_propagate_and_stay_in_their_rows(target, x_type):
    rng = np.random.default_rng(0)
    w = constant_weight("int4", 100, 20, 32, value=rng.integers(-8, 8, (100, 20)), offset=-5)
    x = rng.standard_normal((12, 100)).astype(x_type)
    x[1, 99], x[4, 0], x[7, 50], x[11, :2] = np.nan, np.inf, -np.inf, (np.inf, -np.inf)
    y = run_on(target, x, w)
    reference.weight_quant_matmul(x, w).check(y)
    assert np.flatnonzero(~np.isfinite(y.astype(float)).all(1)).tolist() == [1, 4, 7, 11]
    assert np.isinf(y[4].astype(float)).any()


@every_float_target
@pytest.mark.parametrize("x_type", ["bfloat16", "float32"])
def test_extreme_activations_that_the_scale_brings_back(target, x_type):
    w = constant_weight("int8", 64, 3, value=127, scale=[2.0**100, 1, 2.0**-20], scale_type="float32")
    x = np.array([2.0**-133, 2.0**-127, 1, 2.0**127, 0]).repeat(64).reshape(5, 64)
    with np.errstate(over="ignore"):
        exact = (x @ w.dequantize("float64")).astype(x_type)
    assert np.array_equal(run_on(target, x.astype(x_type), w), exact)


@every_float_target
def test_every_e8m0_scale(target):
    w = fm.QuantizedWeight(fm.pack(np.ones((1, 256)), FP4), np.arange(256, dtype=np.uint8)[None])
    y = run_on(target, np.ones((1, 1), "float32"), w)[0]
    assert np.array_equal(y[:255], 2.0 ** np.arange(-127, 128))
    assert np.isnan(y[255])


@every_float_target
def test_outputs_round_to_even_and_overflow(target):
    def through(x_type, scales, **optional):
        w = constant_weight("int8", 1, len(scales), scale=np.array(scales), scale_type="float32")
        return run_on(target, np.ones((1, 1), x_type), w, **optional)[0].astype(float).tolist()

    assert (
        through("float16", [2049, 2051, 65519, 65520, 2.0**-25, 3 * 2.0**-25] * 3)
        == [2048, 2052, 65504, np.inf, 0, 2.0**-23] * 3
    )
    assert (
        through("bfloat16", [257, 259, 3.4e38, -3.4e38, 2.0**-133, 1] * 3)
        == [256, 260, np.inf, -np.inf, 2.0**-133, 1] * 3
    )
    scales = [0.5, 1.5, -2.5, 127.6, -1e30, np.nan, np.inf]
    assert through("float16", scales * 3, quant_scale=np.ones(1, "float32")) == [0, 2, -2, 127, -128, 0, 127] * 3


def test_a_packed_scale_brings_its_own_offset():
    x, w, word = (
        np.ones((1, 20), "float16"),
        constant_weight("int8", 20, 3),
        fm.trans_quant_param(np.float32([0.5]), np.float32([-3])),
    )
    assert (fm.weight_quant_matmul(x, w, quant_scale=word, quant_offset=np.float32([50])) == 7).all()


def test_the_reference_rejects_one_wrong_element():
    rng = np.random.default_rng(0)
    w, x = random_weight(rng, "int4", 64, 64, 32), rng.standard_normal((9, 64)).astype(BF16)
    y = fm.weight_quant_matmul(x, w)
    bits(y)[8, 63] += 1
    with pytest.raises(AssertionError, match=r"1 of 576 elements .* \(8, 63\)"):
        reference.weight_quant_matmul(x, w).check(y)


def test_agrees_with_onnx_runtime():
    onnxruntime = pytest.importorskip("onnxruntime")
    from benchmarks.onnx_model import matmul_nbits_model

    rng = np.random.default_rng(0)
    w, x = random_weight(rng, "int4", 512, 200, 128, "float32"), rng.standard_normal((9, 512), np.float32)
    codes = np.ascontiguousarray(fm.unpack(w.packed).T).view(np.uint8) & 15
    session = onnxruntime.InferenceSession(matmul_nbits_model(codes, w.scale.T, bits=4, group=128, accuracy_level=1))
    difference = np.abs(session.run(None, {"x": x})[0] - fm.weight_quant_matmul(x, w))
    assert (difference <= 2 * reference.weight_quant_matmul(x, w).slack).all()


def test_cpu_is_the_best_target_that_runs_here():
    assert fm.compile(fm.WeightQuantMatmul(64, 64)).target == next(name for name in HOST_TARGETS if not lacking(name))
