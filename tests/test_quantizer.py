"""The compiled quantisers of x1, which must give NumPy's bits on every device."""

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from support import BF16, FP4, every_float_target, fenced, require, thorough

import fractalmm as fm
from benchmarks.gpu.on_device.from_c import CFunction
from fractalmm import cli, verification
from fractalmm.formats.lines import scaled_codes
from fractalmm.formats.packing import pack_codes
from fractalmm.formats.table import FORMATS, FP8
from fractalmm.operators.quantizer import blocks_of, in_scale_shape
from fractalmm.packaging import sources
from fractalmm.runtime.arrays import as_array, moved, to_host
from fractalmm.runtime.communicators.local import only_rank
from fractalmm.torch import AllGatherLinear

CASES = [
    fm.QuantizeX1(k, x, dtype, mode)
    for k, x, dtype, mode in [
        (2101, "bfloat16", FP8[0], "per_block"),
        (272, "float16", "hifloat8", "per_block"),
        (4112, "float32", "int8", "per_token"),
        (77, "float16", "int4", "per_token"),
        (2112, "bfloat16", FP4, "mx"),
        (3, "float32", FP8[1], "mx"),
        (528, "bfloat16", FP8[1], "per_tensor"),
    ]
]
every_case = pytest.mark.parametrize("op", CASES, ids=lambda op: f"{op.mode}-{op.dtype}")


def activations(op, m):
    """Rows of every size that x's type has, and of one sign, and of zeros."""
    rng, (least, most) = np.random.default_rng(m), (-26, 14) if op.x == "float16" else (-152, 126)
    sizes = rng.integers(least, most, (m, 1)) if op.mode in ("per_token", "mx") else 0
    x = rng.uniform(-2, 2, (m, op.k)) * 2.0 ** (sizes + rng.integers(-20, 1, (m, op.k)))
    x[1::7], x[2::7], x[3::7, : op.k // 2] = np.abs(x[1::7]), -np.abs(x[2::7]), -0.0
    return x.astype(op.x)


def assert_same_as_numpy(op, x, result):
    codes, scale = scaled_codes(x, FORMATS[op.dtype], blocks_of(op.mode, op.k))
    y, found = (to_host(as_array("y", each.data if isinstance(each, fm.Packed) else each)) for each in result)
    np.testing.assert_array_equal(y.view(np.uint8), pack_codes(codes, FORMATS[op.dtype], "nd", False).data)
    assert (found.shape, found.tobytes()) == (in_scale_shape(scale, op.mode).shape, scale.tobytes())


@every_case
@every_float_target
def test_a_cpu_gives_numpys_bits(op, target):
    kernel = fm.compile(op, require(target))
    for m in (0, 1, 131, 300):
        x = activations(op, m)
        assert_same_as_numpy(op, x, kernel(fenced(x)))


@every_case
def test_a_gpu_gives_numpys_bits_and_keeps_them_there(op, gpu):
    for m in (0, 1, 131):
        x = activations(op, m)
        x1, scale = fm.quantize_x1(moved(x, "cuda").native, op.dtype, op.mode)
        assert scale.is_cuda
        assert_same_as_numpy(op, x, (x1, scale))


@pytest.mark.parametrize("dtype", [*FP8, "hifloat8", FP4, "int8", "int4"])
def test_every_tie_and_its_neighbours_round_as_in_numpy(dtype):
    op, largest = fm.QuantizeX1(32, "float32", dtype), FORMATS[dtype].values[np.isfinite(FORMATS[dtype].values)].max()
    tops = np.arange(1 << 16, dtype=np.uint32) << 16
    values = np.concatenate([tops, tops + 1, tops - 1]).view(np.float32)
    x = np.full((len(values) // 31, 32), largest, np.float32)  # the first column makes the scale 1
    x[:, 1:] = np.resize(values[np.abs(values) <= largest], (len(x), 31))
    assert_same_as_numpy(op, x, fm.quantize_x1(x, dtype, op.mode))


@pytest.mark.parametrize("dtype", [FP8[0], "int8", thorough(FP8[1]), thorough("hifloat8")])
def test_a_gpu_rounds_quotients_beside_ties_as_division_does(dtype, gpu):
    """It multiplies by a reciprocal. Each 128 columns have a scale of their own, from the least to the greatest."""
    rng, values = np.random.default_rng(0), np.unique(FORMATS[dtype].values[np.isfinite(FORMATS[dtype].values)])
    scales = (rng.uniform(1, 2, (64, 1)) * 2.0 ** np.linspace(-148, 110, 64)[:, None]).astype(np.float32)
    ties = rng.choice((values[1:] + values[:-1])[1:-1] / 2, (8, 64, 128)) * scales
    x = np.nextafter(ties, ties * rng.integers(3, size=ties.shape).astype(np.float32))
    x[..., 0] = np.nextafter(values[-1] * scales[:, 0], np.float32(0))
    mode, x = ("per_token", x.reshape(-1, 128)) if dtype == "int8" else ("per_block", x.reshape(8, -1))
    op = fm.QuantizeX1(x.shape[1], "float32", dtype, mode)
    assert_same_as_numpy(op, x, fm.quantize_x1(moved(x, "cuda").native, dtype, mode))


@every_case
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_cpu_refuses_what_is_not_finite(op, value):
    x = np.ones((130, op.k), op.x)
    x[-1, -1] = value
    with pytest.raises(fm.ArgumentError, match=f"dense holds {value}"):
        fm.quantize_x1(x, op.dtype, op.mode)


def test_on_a_gpu_it_spoils_only_its_own_block(gpu):
    op, x = CASES[3], np.ones((3, 77), np.float16)
    x[0, 5], x[2, 76] = -np.inf, np.nan
    scale = fm.quantize_x1(moved(x, "cuda").native, op.dtype, op.mode)[1].cpu()
    assert scale.isnan().flatten().tolist() == [True, False, True]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_scale_that_ranks_agree_on_is_found_in_two_steps(device, request):
    if device == "cuda":
        request.getfixturevalue("gpu")
    op, x = CASES[-1], activations(CASES[-1], 300)
    assert_same_as_numpy(op, x, fm.quantize_x1(moved(x, device), op.dtype, comm=only_rank()))


def test_a_rank_of_zeros_does_not_raise_the_shared_scale():
    results = fm.run_local(2, lambda comm: fm.quantize_x1(np.full((2, 2), comm.rank * 3.5), FP8[0], comm=comm))
    assert [scale.tolist() for _, scale in results] == [[2.0**-7]] * 2


def test_without_a_compiler_numpy_stands_in_until_a_package_has_the_kernel(monkeypatch, tmp_path):
    op, attempts = CASES[3], []
    package, x = fm.export({"rows": op}, tmp_path / "kernels", "portable"), activations(op, 9)

    def no_compiler(*arguments):
        attempts.append(arguments)
        raise fm.CompileError("there is no compiler.")

    monkeypatch.setattr(sources, "compile", no_compiler)
    try:
        for used, has_kernel in (((), False), ((package,), True)):
            fm.use(*used)
            for _ in range(2):
                assert_same_as_numpy(op, x, fm.quantize_x1(x, op.dtype, op.mode))
            assert sources.has_cpu_kernel(op) == has_kernel and len(attempts) == 1
    finally:
        fm.use()


def test_it_is_listed_exported_checked_and_called_from_c(tmp_path, gpu):
    (tmp_path / "ops.toml").write_text('[run]\nkind = "quantize_x1"\nk = 272\nmode = "per_block"\n')
    arguments = "compile", str(tmp_path / "ops.toml"), "-o", str(tmp_path / "kernels"), "-t", "portable"
    assert CliRunner().invoke(cli.main, [*arguments, "-t", "cuda:sm_80"]).exit_code == 0
    package = fm.load(tmp_path / "kernels")
    for where in (None, "cuda"):
        verification.verify(op := package.operators["run"], package.run, where)
    CFunction(tmp_path / "kernels", op).verify(130)


def test_a_layer_quantises_its_rows_on_the_gpu(gpu):
    layer = AllGatherLinear.from_linear(torch.nn.Linear(64, 16, bias=False), None, "int8", "per_token")
    x = torch.randn(3, 64).bfloat16()
    expected = layer(x)
    assert torch.equal(layer._apply(lambda tensor: tensor.cuda())(x.cuda()).cpu(), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fm.QuantizeX1(8, dtype="int8", mode="per_channel"), "no x1_scale to find"),
        (lambda: fm.QuantizeX1(8, mode="mx", step="codes"), "which is for per_tensor"),
        (lambda: fm.tune(CASES[0]), "nothing to tune"),
        (lambda: fm.compile(CASES[3])(np.ones((1, 76), np.float16)), "x has shape"),
        (lambda: fm.compile(CASES[3])(np.ones((1, 77), BF16)), "x is bfloat16"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(fm.ArgumentError, match=message):
        make()
