"""AllGather + matmul on local ranks, against the reference."""

import re
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from gather_cases import MODE_TYPES, Case, stored
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, FP4, HOST_TARGETS, bits, every_target, examples, fenced, kernel_for, require, thorough

import fractalmm as fm
from fractalmm.formats.packing import pack_codes
from fractalmm.formats.table import FORMATS, FP8
from fractalmm.runtime.communicators.gathering import Gathering
from fractalmm.runtime.communicators.local import LocalRank
from fractalmm.schedules.settings import Schedule

E4M3 = ml_dtypes.float8_e4m3fn
KINDS = ("plain", "bfloat16"), ("per_token", "int8"), ("per_channel", "int4"), ("per_block", "hifloat8"), ("mx", FP8[0])
ONE = np.ones(1, "float32")


def on_ranks(ranks, x1, x2, target="cpu", **optional):
    """Rank 0's result, with the same arguments on every rank."""
    kernel = kernel_for(ranks * x1.shape[0], fm.AllGatherMatmul.like(x1, x2, **optional), target)
    return fm.run_local(ranks, lambda comm: kernel(x1, x2, comm, **optional)[0])[0]


def varied(rng, mode, dtype):
    def pick(*options):
        return options[rng.integers(len(options))]

    case = Case.random(
        rng, mode, dtype, ranks=pick(1, 2, 3), m=pick(1, 3, 7, 16, 67, 131), k=pick(1, 31, 96, 128, 257, 1100),
        n=pick(1, 16, 33, 144, 1031), layout=pick("nz", "nd"), transposed=pick(False, True),
        x2=pick(*FP8) if dtype in FP8 else None, bias=pick(None, "float32", dtype if mode == "plain" else "float32"),
        out=None if mode == "plain" else pick(None, "float16", "float32"),
    )  # fmt: skip
    other_scale, at_end = pick(False, True), pick(False, True)
    for arguments in case.arguments:
        scale = arguments["x2_scale"]
        if other_scale and "int" in dtype:
            arguments["x2_scale"] = fm.trans_quant_param(scale)
        for name, value in arguments.items():
            if isinstance(value, fm.Packed):
                arguments[name] = fm.Packed(
                    fenced(value.data, at_end), value.dtype, value.shape, value.layout, value.transposed
                )
            elif isinstance(value, np.ndarray):
                arguments[name] = fenced(value, at_end) if value.flags.c_contiguous else fenced(value.T, at_end).T
        if other_scale and mode in ("mx", "per_block"):
            arguments["x2_scale"] = fenced(scale.swapaxes(0, 1), at_end).swapaxes(0, 1)
    return case


@pytest.mark.parametrize(("mode", "dtype"), MODE_TYPES)
@examples(1)
@given(st.integers(0, 1000))
def test_every_mode(mode, dtype, seed):
    varied(np.random.default_rng([seed, MODE_TYPES.index((mode, dtype))]), mode, dtype).run()


@pytest.mark.parametrize(
    ("target", "mode", "dtype"),
    [
        # Each target has its own way with int8. The other kinds take turns.
        (pytest.param if dtype == "int8" or kind == number % len(KINDS) else thorough)(target, mode, dtype)
        for number, target in enumerate(HOST_TARGETS)
        for kind, (mode, dtype) in enumerate(KINDS)
    ],
)
def test_every_target(target, mode, dtype):
    case = varied(np.random.default_rng(list(f"{target}{dtype}".encode())), mode, dtype)
    case.run(fm.compile(fm.AllGatherMatmul.like(**case.arguments[0]), require(target)))


@pytest.mark.parametrize("target", ["cpu", thorough("portable")])
@pytest.mark.parametrize("dtype", [*FP8, "hifloat8"])
def test_every_code_on_either_side(target, dtype):
    format, codes = FORMATS[dtype], np.arange(256, dtype=np.uint8)
    row, one = (pack_codes(values, format, "nd", False) for values in (codes[None], format.encode(np.ones((1, 1)))))
    scales = {"x1_scale": ONE, "x2_scale": ONE, "out_dtype": "float32"}
    assert np.array_equal(on_ranks(1, one, row.with_layout("nz"), target, **scales)[0], format.values, equal_nan=True)
    column = fm.Packed(row.data.T, dtype, (256, 1), "nd")
    assert np.array_equal(on_ranks(1, column, one, target, **scales)[:, 0], format.values, equal_nan=True)


@pytest.mark.thorough
def test_64_ranks():
    for m in (3, 64):
        Case.random(0, "per_block", FP8[0], 64, m, 130, 5).run()


def test_bits_do_not_depend_on_ranks_or_chunks():
    case = Case.random(0, "mx", FP8[0], 1, 420, 700, 100, out="float32")
    (whole, _), own = case.run()[0], case.arguments[0]
    default = fm.compile(fm.AllGatherMatmul.like(**own))
    small_chunks = fm.compile(default.op, schedule=Schedule(default.schedule.tilings, Gathering(1, 1, 13)))
    for ranks, first_kernel in [(2, default), (3, small_chunks), (7, small_chunks), (60, default)]:
        x1, x1_scale = np.split(own["x1"], ranks), np.split(own["x1_scale"], ranks)

        def rank(comm, x1=x1, x1_scale=x1_scale, first_kernel=first_kernel):
            kernel = default if comm.rank else first_kernel
            return kernel(comm=comm, **own | {"x1": x1[comm.rank], "x1_scale": x1_scale[comm.rank]})[0]

        assert all(np.array_equal(bits(y), bits(whole)) for y in fm.run_local(ranks, rank))


def test_bias_comes_before_whole_scales_and_after_block_scales():
    x1, x2, bias = np.ones((1, 32), E4M3), np.ones((32, 1), E4M3), 8 * ONE
    assert on_ranks(2, x1, x2, bias=bias, x1_scale=2 * ONE, x2_scale=3 * ONE).tolist() == [[240]] * 2
    assert on_ranks(2, x1, x2, bias=bias, x1_scale=2 * ONE[None], x2_scale=3 * ONE[None]).tolist() == [[200]] * 2


def test_empty_operands():
    Case.random(0, "per_token", "int8", 3, 70, 40, 0).run()
    Case.random(0, "mx", FP4, 2, 0, 41, 9).run()

    def empty_then_not(comm):
        return [
            fm.all_gather_matmul(np.ones((m, 256), "float16"), np.ones((256, 64), "float16"), comm)[0] for m in (0, 4)
        ]

    for empty, full in fm.run_local(2, empty_then_not):
        assert empty.shape == (0, 64) and (full == 256).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_gathered_rows_are_in_rank_order(transposed):
    x2 = np.ones((256, 1024), "float16", order="F" if transposed else "C")

    def rank(comm):
        wide = np.full((3, 512), np.nan, "float16")
        wide[:, ::2] = comm.rank + 1
        return fm.all_gather_matmul(wide[:, ::2], x2, comm), fm.all_gather_matmul(
            wide[:, ::2], x2, comm, gather_out=False
        )

    owner = np.arange(1, 5).repeat(3)[:, None]
    for (y, gathered), (again, nothing) in fm.run_local(4, rank):
        assert (y.shape, gathered.shape, nothing) == ((12, 1024), (12, 256), None)
        assert (gathered == owner).all() and (y == 256 * owner).all() and (again == y).all()


@every_target
def test_int8_sums_neither_saturate_nor_wrap(target):
    for value, expected in [(127, 1008), (-128, 1024)]:
        x1, x2 = np.full((4, 256), value, np.int8), np.full((256, 64), value, np.int8)
        scales = {"x1_scale": np.full(4, 2.0**-6, "float32"), "x2_scale": np.full(64, 2.0**-6, "float32")}
        assert (on_ranks(2, x1, x2, target, **scales, out_dtype="float16") == expected).all()
    long = np.full((1, 1 << 18), -128, np.int8)
    assert on_ranks(1, long, long.T, target, x2_scale=ONE, out_dtype="float32") == 2.0**32


def test_small_fp8_terms_are_not_lost_beside_a_large_one():
    x1 = np.full((4, 4096), 1 / 8, E4M3)
    x1[:, 0] = 256
    y = on_ranks(2, x1, x1[:1].repeat(64, 0).T, x1_scale=ONE, x2_scale=ONE, out_dtype="float32")
    assert (y == 65599.984375).all()


def test_an_all_zero_block():
    dense = np.ones((128, 256), "float32")
    dense[:, :128] = 0
    x1, x1_scale = fm.quantize_x1(dense, E4M3, "per_block")
    for first_scale in (x1_scale[0, 0], 0):
        x1_scale[0, 0] = first_scale
        y = on_ranks(
            2,
            x1,
            np.ones((256, 128), E4M3),
            x1_scale=x1_scale,
            x2_scale=np.ones((2, 1), "float32"),
            out_dtype="float16",
        )
        assert (y == 128).all()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("k", [67, 68])  # the first is copied without its padding, and the second read in place
def test_nan_in_padding_changes_nothing(transposed, k):
    x2 = fm.pack(np.ones((k, 5)), E4M3, "nz", transposed)
    x2.data[x2.data == 0] = 0x7F
    first, second = np.full((9, 2, 2), 127, np.uint8), np.full((2, 5, 2), 127, np.uint8)
    first[:, 1, 1] = second[1, :, 1] = 255
    for m in (1, 9):
        assert (on_ranks(2, np.ones((m, k), E4M3), x2, x1_scale=first[:m], x2_scale=second) == k).all()


def test_extreme_scales_that_cancel():
    x1, x2 = np.full((2, 32), 448, E4M3), np.full((32, 2), 2.0**-9, E4M3)
    first, second = np.uint8([[[254, 0]], [[0, 0]]]), np.uint8([[[0, 0], [254, 0]]])
    y = on_ranks(1, x1, x2, x1_scale=first, x2_scale=second, out_dtype="float32")
    assert y.tolist() == [[28, np.inf], [0, 28]]
    for shape in [(1,), (1, 1)]:
        scales = {"x1_scale": np.full(shape, 2.0**126, "float32"), "x2_scale": np.full(shape, 2.0**-126, "float32")}
        assert (on_ranks(1, x1, x2, **scales) == 28).all()


@pytest.mark.parametrize(
    ("x", "w"), [(1, 2.0**-130), (2.0**40, 2.0**-133), (2.0**-64, 2.0**-66), (2.0**-130, 1), (0, 2.0**-130)]
)
def test_bfloat16_subnormals_are_not_flushed(x, w):
    x2 = np.ones((256, 40), BF16)
    x2[:, 37] = w
    y = on_ranks(1, np.full((3, 256), x, BF16), x2).astype(float)
    assert (y[:, 37] == 256 * x * w).all() and (y[:, 0] == 256 * x).all()


def test_batch_axes_narrow_arrays_and_torch_tensors():
    x1 = np.arange(-8, 8).reshape(2, 2, 4).astype(ml_dtypes.int4)
    y, gathered = fm.run_local(
        2, lambda comm: fm.all_gather_matmul(x1, np.eye(4).astype(x1.dtype), comm, x2_scale=ONE.repeat(4))
    )[1]
    assert gathered.dtype == x1.dtype
    assert np.array_equal(y.astype(int), np.concatenate([x1, x1]).astype(int)) and np.array_equal(
        gathered.astype(int), y.astype(int)
    )

    torch = pytest.importorskip("torch")
    x1, x1_scale = fm.quantize_x1(torch.full((2, 64), 3.0), torch.float8_e4m3fn)
    x2 = torch.ones(8, 64).to(x1.dtype).T
    y, gathered = fm.run_local(
        2, lambda comm: fm.all_gather_matmul(x1, x2, comm, None, x1_scale, torch.ones(1), torch.float16)
    )[0]
    assert torch.equal(y, torch.full((4, 8), 192, dtype=torch.float16)) and gathered.dtype == torch.float8_e4m3fn


def test_the_pass_starts_transfers_then_multiplies_its_own_rows_then_waits():
    kernel = fm.compile(fm.AllGatherMatmul(256, 64, E4M3, mode="per_block"))
    assert kernel.source("te").count('"fractalmm.all_gather"') == 2
    tir = kernel.source("tir")
    assert "fractalmm.all_gather" not in tir and "fractalmm.matmul" not in tir
    run = tir[tir.index("def kernel_run") :].split("@T.prim_func")[0]
    steps = re.findall(r'"fmm_(?:gather_)?(\w+)"|\.(matmul)\(|(while|if chunk_rows)', run)
    assert " ".join("".join(step) for step in steps) == (
        "copy copy if chunk_rows start start overlap matmul while wait matmul matmul matmul start start wait matmul"
    )
    assert "matmul(rank * shard_rows, shard_rows," in run


@pytest.mark.parametrize(("m", "sizes"), [(4, []), (63, [252, 63 * 2048]), (128, [512] + [32 * 2048] * 4)])
def test_data_travels_narrow_and_straight_into_the_gathered_output(m, sizes, monkeypatch):
    case, received, receive = Case.random(0, "per_token", "int4", 2, m, 4096, 16), [], LocalRank.receive

    def spy(self, peer, tag, into):
        received.extend([into] * (self.rank == 0))
        return receive(self, peer, tag, into)

    monkeypatch.setattr(LocalRank, "receive", spy)
    _, gathered = case.run()[0]
    assert [array.size for array in received[1:]] == sizes  # what the envelope does not hold: scales, then rows
    assert all(np.shares_memory(array, stored(gathered)) for array in received[2:])


def test_memory_beyond_the_output_is_one_gathered_x1():
    own = Case.random(0, "per_block", FP8[0], 1, 512, 4096, 16).arguments[0]
    on_ranks(1, **own)
    tracemalloc.start()
    results = fm.run_local(2, lambda comm: fm.all_gather_matmul(comm=comm, **own, gather_out=False))
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 2 * results[0][0].nbytes + (1 << 20)
    assert peak < 2 * (2 * own["x1"].nbytes) + (1 << 20)
