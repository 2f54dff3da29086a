import numpy as np
import pytest
from gather_cases import MODE_TYPES

import fractalmm as fm
from fractalmm import reference
from fractalmm.formats import hifloat8


def test_hifloat8_examples():
    codes = np.uint8([0x08, 0x18, 0x41, 0x6E, 0x7E, 0x01, 0x6F, 0xEF])
    assert hifloat8.decode(codes).tolist() == [1, 0.5, 20, 32768, 2.0**-15, 2.0**-22, np.inf, -np.inf]
    values = np.array([1.0625, -1.0625, 40959, 40960, 2.0**-23, -(2.0**-24), -0.0, np.nan])
    assert hifloat8.encode(values).tolist() == [0x09, 0x89, 0x6E, 0x6F, 0x01, 0, 0, 0x80]


def test_hifloat8_against_the_vendors_table(shared_cases):
    cases = shared_cases("hifloat8.json")
    values, every_code = np.array([float(value) for value in cases["values"]]), np.arange(256, dtype=np.uint8)
    assert np.array_equal(hifloat8.decode(every_code), values, equal_nan=True)
    assert np.array_equal(
        reference.elements(fm.Packed(every_code, "hifloat8", (1, 256), "nd"))[0], values, equal_nan=True
    )
    assert np.array_equal(fm.pack(values[None], "hifloat8", "nd").data[0], every_code)
    inputs = np.uint32([int(row[0], 16) for row in cases["rounding"]]).view(np.float32)
    assert hifloat8.encode(inputs).tolist() == [row[2] for row in cases["rounding"]]


RELATIVE_ERROR = {
    "float16": 0.001, "bfloat16": 0.005, "float8_e4m3fn": 0.05, "float8_e5m2": 0.09, "hifloat8": 0.2,
    "float4_e2m1fn": 0.2, "int8": 0.02, "int4": 0.25,
}  # fmt: skip


@pytest.mark.parametrize(("mode", "dtype"), MODE_TYPES)
@pytest.mark.parametrize(("m", "k", "n"), [(131, 2100, 150), (1, 33, 300)])
def test_quantised_operands_give_about_the_dense_product(mode, dtype, m, k, n):
    rng = np.random.default_rng(0)
    # Rows and columns of very different sizes show a scale that is applied to the wrong one.
    x = rng.standard_normal((m, k)) * (1 if mode == "per_channel" else 4.0 ** rng.integers(0, 3, (m, 1)))
    x = np.rint(x.clip(-2, 2) * 3) if mode == "per_channel" else x
    w = rng.standard_normal((k, n)) * 4.0 ** rng.integers(-2, 1, n)
    (x1, x1_scale), (x2, x2_scale) = fm.quantize_x1(x, dtype, mode), fm.quantize_x2(w, dtype, mode)
    assert fm.AllGatherMatmul.like(x1, x2, None, x1_scale, x2_scale).mode == mode
    y = reference.all_gather_matmul([x1], x2, None, None if x1_scale is None else [x1_scale], x2_scale).value
    assert np.linalg.norm(y - x @ w) < RELATIVE_ERROR[dtype] * np.linalg.norm(x @ w)


def test_ranks_agree_on_one_per_tensor_scale():
    results = fm.run_local(
        3, lambda comm: fm.quantize_x1(np.full((2, 2), -448.0 * 2**comm.rank), "float8_e4m3fn", comm=comm)
    )
    assert [(float(x1[0, 0]), scale.tolist()) for x1, scale in results] == [(-112, [4]), (-224, [4]), (-448, [4])]


def test_nan_on_one_rank_is_refused_on_all():
    def rank(comm):
        with pytest.raises(fm.ArgumentError, match="dense holds nan"):
            fm.quantize_x1(np.full((2, 2), np.nan if comm.rank else 1), "hifloat8", comm=comm)

    fm.run_local(2, rank)


def test_values_that_need_a_scale_and_modes_that_do_not_fit():
    with pytest.raises(fm.ArgumentError, match="int4 cannot hold without a scale"):
        fm.quantize_x1(np.full((1, 1), 7.6), "int4", "per_channel")
    with pytest.raises(fm.ArgumentError, match="float16 cannot hold"):
        fm.quantize_x2(np.full((1, 1), 1e5), "float16")
    with pytest.raises(fm.ArgumentError, match="mode is 'mx', which does not take hifloat8"):
        fm.quantize_x2(np.ones((1, 1)), "hifloat8", "mx")
