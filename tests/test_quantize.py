import copy
import os
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, E8M0, FP4

import fractalmm as fm

MODES = [("int8", 0), ("int8", 64), ("int4", 0), ("int4", 32), ("int4", 128), (FP4, 96), ("mxfp4", 32)]


@settings(max_examples=120)
@given(
    st.sampled_from(MODES),
    st.sampled_from([1, 31, 128, 200, 1100]),
    st.sampled_from([1, 17, 600]),
    st.sampled_from([1e-36, 1e-6, 1.0, 1e30]),
    st.booleans(),
    st.sampled_from("CF"),
)
def test_each_value_is_within_half_a_step(mode, k, n, size, offset, order):
    dtype, group = mode
    rng = np.random.default_rng(k * n)
    dense = (size * (rng.standard_normal((k, n)) + rng.standard_normal(n))).astype(np.float32, order=order)
    w = fm.quantize(dense, dtype, group, offset=offset and "int" in dtype, transposed=offset)
    scale = np.atleast_2d(w.scale).astype(float)
    rows = np.arange(k) // (group or k)
    half_step = 0.5 if "int" in dtype else 1.0
    assert (np.abs(w.dequantize("float64") - dense) <= half_step * scale[rows] * (1 + 1e-4)).all()
    # And the steps are no coarser than the group needs.
    largest = np.maximum.reduceat(np.abs(dense), np.arange(0, k, group or k))
    levels = {"int8": 127, "int4": 7, FP4: 6, "mxfp4": 3.5}[dtype]
    assert (scale <= largest / levels * 1.01 + 2.0**-126).all()


@pytest.mark.parametrize(("dtype", "group"), MODES)
def test_zero_groups_stay_zero(dtype, group):
    dense = np.ones((200, 3), np.float32)
    dense[:128], dense[:, 1] = 0, 0
    w = fm.quantize(dense, dtype, group, offset="int" in dtype)
    assert np.array_equal(w.dequantize() == 0, dense == 0)
    assert np.isfinite(w.dequantize()).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("dtype", ["int8", "int4", "mxfp4"])
def test_refuses_what_is_not_finite(bad, dtype):
    dense = np.ones((130, 5))
    dense[129, 4] = bad
    with pytest.raises(fm.ArgumentError, match="only finite"):
        fm.quantize(dense, dtype)


def test_defaults():
    dense = np.ones((256, 4), np.float16)
    found = {name: fm.quantize(dense, name) for name in ("int8", "int4", FP4, "mxfp4")}
    assert [w.scale.shape for w in found.values()] == [(4,), (2, 4), (2, 4), (8, 4)]
    assert [w.scale.dtype.name for w in found.values()] == ["bfloat16"] * 3 + [E8M0]
    assert [fm.QuantizedWeight(w.packed, w.scale).group_size for w in found.values()] == [0, 128, 128, 32]
    assert (dense == 1).all()


def test_a_scale_too_large_for_its_type():
    with pytest.raises(fm.ArgumentError, match="scale_dtype is float16"):
        fm.quantize(np.full((32, 1), 1e6), "int4", scale_dtype="float16")


def test_an_offset_halves_the_error_of_one_sided_weights():
    dense = np.random.default_rng(0).uniform(0, 1, (128, 64))
    centred, shifted = (np.abs(fm.quantize(dense, "int4", offset=o).dequantize() - dense).mean() for o in (False, True))
    assert shifted < 0.55 * centred


def test_a_used_weight_can_be_copied_and_pickled():
    w, x = fm.quantize(np.ones((64, 64)) * 7, "int4"), np.ones((1, 64), BF16)
    assert (fm.weight_quant_matmul(x, w) == 448).all()
    for other in (copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        other.scale[:] = 2
        assert (fm.weight_quant_matmul(x, other) == 896).all()


def test_threads_change_neither_the_result_nor_the_error(monkeypatch):
    dense = np.random.default_rng(0).standard_normal((2100, 4200), np.float32).astype("bfloat16").T

    def results():
        w, (x2, scale) = fm.quantize(dense, "int4", offset=True), fm.quantize_x2(dense, "float8_e4m3fn", "per_block")
        return [array.tobytes() for array in (*w.arrays, x2.data, scale)]

    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(4))
    together = results()
    broken = dense.copy()
    broken[300, 0], broken[-1, -1] = np.inf, np.nan
    with pytest.raises(fm.ArgumentError, match="dense holds inf"):
        fm.quantize(broken, "int4")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(1))
    assert results() == together
