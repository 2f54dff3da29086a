"""Faults that users of similar libraries have reported, each with its right answer."""

import numpy as np
import pytest
from support import BF16, constant_weight, native_float_target, random_weight, require, run_on, run_python

import fractalmm as fm


def ones(m, k, dtype="float16"):
    return np.ones((m, k), dtype)


@native_float_target
def test_short_last_group(target):
    w = constant_weight("int4", 1040, 64, 128, scale=np.arange(1, 10)[:, None])
    for m in (1, 50):
        assert (run_on(target, ones(m, 1040), w) == 4752).all()
    assert (run_on(target, ones(3, 10944), constant_weight("int4", 10944, 64, 128)) == 10944).all()


@pytest.mark.parametrize("n", [33, 360])
def test_last_columns_are_written_and_no_more(n):
    w = constant_weight("int8", 1024, n, scale=np.arange(1, n + 1) / 1024)
    for m in (1, 17):
        memory = np.full(m * n + 128, np.nan, "float16")
        out = memory[64:-64].reshape(m, n)
        assert fm.weight_quant_matmul(ones(m, 1024), w, out=out) is out
        assert (out == np.arange(1, n + 1)).all()
        assert np.isnan(memory[:64]).all() and np.isnan(memory[-64:]).all()


@native_float_target
@pytest.mark.parametrize("optional", [{}, {"quant_scale": np.ones(1, "float32")}])
def test_one_column_past_a_panel_is_stored_at_its_own_width(target, optional):
    w = constant_weight("int8", 65, 33)
    kernel = fm.compile(fm.WeightQuantMatmul.like(ones(1, 65, BF16), w, **optional), require(target))
    for m in (1, 12, 40):
        memory = np.full((m + 1, 33), -1, kernel.op.out)
        kernel(ones(m, 65, BF16), w, **optional, out=memory[:m])
        assert (memory[:m] == 65).all() and (memory[m] == -1).all()
    assert "masked.store" not in kernel.source("llvm")


@native_float_target
def test_offset_with_one_row(target):
    w = constant_weight("int4", 256, 96, 32, value=3, scale=0.5, offset=-5)
    for m in (1, 2):
        assert (run_on(target, ones(m, 256), w) == -256).all()


def test_empty_batch():
    w = constant_weight("int4", 256, 64, 32)
    assert fm.weight_quant_matmul(ones(0, 256), w).shape == (0, 64)
    assert (fm.weight_quant_matmul(ones(4, 256), w) == 256).all()


@pytest.mark.huge
def test_more_than_2_to_the_31_outputs():
    x = ones(65537, 16)
    x[-1] = 2
    y = fm.weight_quant_matmul(x, constant_weight("int8", 16, 32768)).view(np.uint16)
    assert y[:-1].min() == y[:-1].max() == np.float16(16).view(np.uint16)
    assert (y[-1].view(np.float16) == 32).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_more_than_2_to_the_32_weight_bytes(transposed):
    # Pages that are only read all map to one page of zeros, so this takes little memory.
    k, n = 65536 + 32, 65536 + 32
    data = np.zeros(k * n, np.uint8)
    data[-1] = 3
    w = fm.QuantizedWeight(fm.Packed(data, "int8", (k, n), transposed=transposed), np.ones(n, "float16"))
    y = fm.weight_quant_matmul(ones(1, k), w)[0]
    assert y[-1] == 3 and not y[:-1].any()


@native_float_target
@pytest.mark.parametrize(("dtype", "scale", "expected"), [("float16", 2.0**-24, 2.0**-6), (BF16, 2.0**-100, 2.0**-82)])
def test_tiny_scales(target, dtype, scale, expected):
    w = constant_weight("int4", 256, 64, 32, scale=scale, scale_type=dtype)
    assert (run_on(target, np.full((4, 256), 1024, dtype), w).astype(float) == expected).all()


@native_float_target
def test_an_outlier_does_not_wipe_out_its_neighbours(target):
    x, codes = ones(4, 32), np.ones((32, 64))
    x[:, 0], codes[0] = 1024, 0
    assert (run_on(target, x, constant_weight("int8", 32, 64, value=codes)) == 31).all()


@pytest.mark.thorough
def test_repeated_runs_and_processes_give_the_same_bits():
    rng = np.random.default_rng(0)
    w, x = random_weight(rng, "int4", 3584, 512, 128), rng.standard_normal((16, 3584)).astype("float16")
    elsewhere = run_python("""
        import numpy as np, fractalmm as fm, support
        rng = np.random.default_rng(0)
        w, x = support.random_weight(rng, "int4", 3584, 512, 128), rng.standard_normal((16, 3584)).astype("float16")
        print(*(fm.weight_quant_matmul(x, w).tobytes().hex() for _ in range(6)))
    """).split()
    assert len({*elsewhere, *(fm.weight_quant_matmul(x, w).tobytes().hex() for _ in range(6))}) == 1


@pytest.mark.parametrize("skipped_bytes", [1, 2])
def test_strided_and_misaligned_inputs(skipped_bytes):
    def shifted(array):
        return np.frombuffer(bytes(skipped_bytes) + array.tobytes(), array.dtype, offset=skipped_bytes).reshape(
            array.shape
        )

    w, wide = constant_weight("int4", 256, 64, 32), np.full((4, 512), np.nan, "float16")
    wide[:, ::2] = 1
    w = fm.QuantizedWeight(fm.Packed(shifted(w.packed.data), "int4", w.shape), shifted(w.scale), None, 32)
    for x in (
        wide[:, ::2],
        wide[::-1, -2::-2],
        shifted(ones(4, 256)),
        ones(256, 4).T,
        np.broadcast_to(wide[0, 0], (4, 256)),
    ):
        assert (fm.weight_quant_matmul(x, w) == 256).all()


@pytest.mark.parametrize("rows", [0, 7])
def test_a_scale_of_the_wrong_shape(rows):
    with pytest.raises(fm.ArgumentError, match=rf"scale has shape \({rows}, 48\).* needs \(8, 48\)"):
        fm.QuantizedWeight(fm.pack(np.ones((256, 48)), "int4"), ones(rows, 48), group_size=32)


def test_a_buffered_tiling_that_serves_under_half_a_tile_of_rows():
    """Tuning can leave one, when a later choice takes over most of its range."""
    schedule = fm.Schedule((fm.Tiling(2, 6, 1, row_tiles=2, buffered=True), fm.Tiling(0, 1, 1)))
    w = constant_weight("int8", 64, 32)
    kernel = fm.compile(fm.WeightQuantMatmul.like(ones(1, 64), w), schedule=schedule)
    assert all((kernel(ones(m, 64), w) == 64).all() for m in (1, 2, 3))
