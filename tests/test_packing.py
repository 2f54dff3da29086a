import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FP4, random_codes

import fractalmm as fm
from fractalmm import reference
from fractalmm.formats.table import FORMATS


def nonzero_bytes(packed):
    data = packed.data.reshape(-1).view(np.uint8)
    return {int(i): int(data[i]) for i in np.flatnonzero(data)}


def test_int8_tiles():
    values = [[1, 2, 3], [-1, -2, -3]]
    assert fm.pack(values, "int8").data.shape == (1, 1, 16, 32)
    assert nonzero_bytes(fm.pack(values, "int8")) == {0: 1, 1: 2, 2: 3, 32: 0xFF, 33: 0xFE, 34: 0xFD}
    assert nonzero_bytes(fm.pack(values, "int8", transposed=True)) == {0: 1, 1: 0xFF, 32: 2, 33: 0xFE, 64: 3, 65: 0xFD}


def test_the_even_element_is_the_low_nibble():
    packed = fm.pack([[1, 2, 3, 4, 5, 6, 7, -8], [-1, 0, 0, 0, 0, 0, 0, 1]], "int4")
    assert packed.data.nbytes == 128
    assert nonzero_bytes(packed) == {0: 0x21, 1: 0x43, 2: 0x65, 3: 0x87, 8: 0x0F, 11: 0x10}
    assert nonzero_bytes(fm.pack([[0.5, -6, 1.5, 2]], FP4)) == {0: 0xF1, 1: 0x43}
    assert fm.pack([[1, 2, 3]], "int4", "nd").data.tolist() == [[0x21, 0x03]]


def test_an_element_beyond_the_first_tile():
    values = np.zeros((20, 40))
    values[17, 33] = 5
    assert nonzero_bytes(fm.pack(values, "int8")) == {1569: 5}
    assert nonzero_bytes(fm.pack(values, "int4")) == {648: 0x50}


@settings(max_examples=150)
@given(
    st.sampled_from(["int8", "int4", FP4, "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]),
    st.sampled_from([0, 1, 15, 16, 33, 257, 530]),
    st.sampled_from([0, 1, 16, 31, 255, 514]),
    st.sampled_from(["nz", "nd"]),
    st.booleans(),
)
def test_round_trip(dtype, k, n, layout, transposed):
    values = random_codes(np.random.default_rng(k + n), dtype if "int" in dtype else FP4, (k, n))
    packed = fm.pack(values, dtype, layout, transposed)
    assert np.array_equal(fm.unpack(packed).astype(float), values)
    assert np.array_equal(reference.elements(packed), values)
    assert np.array_equal(reference.elements(packed.with_layout("nz", not transposed)), values)
    assert np.array_equal(fm.Packed(packed.data.tobytes(), dtype, (k, n), layout, transposed).data, packed.data)


@pytest.mark.parametrize(("dtype", "carrier"), [("int4", np.int32), (FP4, np.float32)])
@pytest.mark.parametrize("shape", [(32, 48), (64, 8), (8, 8)])
def test_carriers_are_wrapped_without_a_copy(dtype, carrier, shape):
    values = random_codes(np.random.default_rng(0), dtype, shape)
    values[0] = values[:, 0] = -1 if dtype == "int4" else -6  # as float32, these words are NaN
    for layout, transposed in [("nz", False), ("nz", True), ("nd", False), ("nd", True)]:
        words = fm.pack(values, dtype, layout, transposed).data.view(carrier)
        for data in [words, words.T] if (layout, transposed) == ("nd", True) else [words]:
            packed = fm.Packed(data, dtype, shape, layout, transposed)
            assert np.shares_memory(packed.data, words)
            assert np.array_equal(fm.unpack(packed), values)


def test_a_square_slice_is_not_taken_for_a_transposed_view():
    lines = np.arange(32, dtype=np.int8).reshape(4, 8)[:, :4]
    for data in (lines, lines.T, lines.copy()):
        assert np.array_equal(fm.unpack(fm.Packed(data, "int8", (4, 4), "nd", transposed=True)), lines.T)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(8, "int4"), (-9, "int4"), (263, "int4"), (0.5, "int4"), (128, "int8"), (np.nan, "int8"), (2.5, FP4), (7, FP4),
     (np.nan, FP4), (np.inf, FP4), (1 + 1e-12, FP4), (np.inf, "float8_e4m3fn"), (3, "float8_e8m0fnu"),
     (2049, "float16")],
)  # fmt: skip
def test_pack_refuses_what_it_would_have_to_round(value, dtype):
    with pytest.raises(fm.ArgumentError, match=f"values holds {value}.*{dtype} cannot represent"):
        fm.pack(np.array([[1, value]]), dtype)


def test_pack_takes_narrow_types_and_nan():
    assert fm.unpack(fm.pack(np.array([[-8, 7, -1]], ml_dtypes.int4), "int4")).tolist() == [[-8, 7, -1]]
    assert fm.pack([[2.0**-127, 1, np.nan]], "float8_e8m0fnu", "nd").data.tolist() == [[0, 127, 255]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros(383, np.uint8), r"stored as \(3, 1, 16, 8\)"),
        (np.zeros((1, 3, 16, 8), np.uint8), "transposed"),
        (np.zeros((16, 24), np.uint8), "as a plain matrix does"),
        (np.zeros((48, 8), np.uint8), "as a plain matrix does"),
        (np.zeros(96, np.float32), "data is float32"),
        (np.zeros(384, ml_dtypes.int4), "one int4 to a byte"),
    ],
)
def test_packed_refuses_other_storage(data, message):
    with pytest.raises(fm.ArgumentError, match=message):
        fm.Packed(data, "int4", (16, 48))


@pytest.mark.parametrize("name", [FP4, "float8_e4m3fn", "float8_e5m2", "hifloat8"])
def test_fast_rounding_agrees_with_encode(name):
    top = np.arange(1 << 16, dtype=np.uint32) << 16
    values = np.concatenate([top, top + 1, top + 0xFFFF]).view(np.float32)
    values = values[~np.isnan(values)]
    with np.errstate(over="ignore", invalid="ignore"):
        assert np.array_equal(FORMATS[name].round(values), FORMATS[name].encode(values))


def test_packed_scale_words():
    scale, offset = np.float32([0.3]), np.float32([-3])
    assert fm.trans_quant_param(scale, offset).tolist() == [0x00007FA03E998000]
    assert fm.trans_quant_param(scale, offset, round_mode=1).tolist() == [0x00007FA03E99A000]
    words = fm.trans_quant_param(np.float32([1]), np.float32([0.5, 1.5, 300, -300]))
    assert (words >> 37 & 0x1FF).tolist() == [0, 2, 255, 256]
    ties_and_subnormal = np.uint32([0x3F801000, 0x3F803000, 0x007FFFFF]).view(np.float32)
    assert (fm.trans_quant_param(ties_and_subnormal, round_mode=1) & 0xFFFFFFFF).tolist() == [0x3F800000, 0x3F804000, 0]
    with pytest.raises(fm.ArgumentError, match=r"offset has shape \(3,\)"):
        fm.trans_quant_param(np.ones(2, np.float32), np.ones(3, np.float32))
