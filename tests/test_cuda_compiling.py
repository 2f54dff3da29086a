"""What the real nvcc makes of the kernels."""

import re

import pytest
from support import FP4, run_python

import fractalmm as fm
from fractalmm.codegen.cuda import toolchain
from fractalmm.schedules.cuda.tiling import GpuTiling
from fractalmm.schedules.settings import Schedule, Tiling

K = N = 4096
FAMILIES = {
    "int4": (fm.WeightQuantMatmul(K, N, "bfloat16", "int4", 128), "HMMA.16816.F32.BF16", "HGMMA.64x128x16.F32.BF16"),
    "offsets": (fm.WeightQuantMatmul(K, N, "float16", "int4", 32, offset=True, bias=True), "HMMA.16816.F32 ", "HGMMA"),
    "int8": (
        fm.WeightQuantMatmul(K + 3, N + 1, "bfloat16", "int8", transposed=True, quant_scale=True),
        "HMMA",
        "HGMMA",
    ),
    "mxfp4": (fm.WeightQuantMatmul(K, N, "bfloat16", "mxfp4"), "HMMA", "HGMMA"),
    "plain": (fm.AllGatherMatmul(K, N, "bfloat16", layout="nd", transposed=True), "HMMA", "HGMMA"),
    "per_token": (fm.AllGatherMatmul(K, N, "int8", mode="per_token"), "IMMA.16832.S8.S8", "IGMMA.64x128x32.S8.S8"),
    "per_block": (fm.AllGatherMatmul(K, N, "float8_e4m3fn", mode="per_block"), "HMMA", "QGMMA.64x128x32.F32.E4M3.E4M3"),
    "hifloat8": (fm.AllGatherMatmul(K, N, "hifloat8"), "HMMA", "HGMMA"),
    "mx": (fm.AllGatherMatmul(K, N, FP4), "HMMA", "HGMMA"),
}


@pytest.fixture
def nvcc():
    try:
        return [toolchain.tool(name) for name in ("nvcc", "cuobjdump", "nvdisasm")]
    except fm.CompileError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_sass_has_the_intended_instructions_and_no_spills(nvcc, family, architecture):
    op, by_warp, by_warpgroup = FAMILIES[family]
    sass = fm.compile(op, f"cuda:{architecture}").source("sass")
    code = dict(re.findall(r"Function : (\w+)\n(.*?)\.\.\.\.\.\.\.\.\.\.", sass, re.DOTALL))
    assert set(re.findall(r"STACK:(\d+)", sass)) == {"0"} and not re.search(r"\b(STL|LDL|ATOM\w*|RED)\b", sass)
    assert all(instruction in code["multiply_16"] for instruction in (by_warp, "LDGSTS.E.BYPASS.128", "LDSM"))
    if architecture == "sm_80":
        assert by_warp in code["multiply_any"] and "LDGSTS.E.BYPASS.128" in code["multiply_any"]
    else:
        assert by_warpgroup in code["multiply_any"] and "UBLKCP" in code["multiply_any"]
        assert re.search(r"multiply_any:\s+REG:168 ", sass)  # with fewer, setmaxnreg would wait for ever
        # Had the assembler found a hazard, it would wait after every one.
        assert code["multiply_any"].count("GMMA.") >= 2 * code["multiply_any"].count("WARPGROUP.DEPBAR")


def test_sources(nvcc):
    kernel = fm.compile(fm.WeightQuantMatmul(256, 64), "cuda:sm_120")
    assert 'sblock("dot")' in kernel.source("te") and "fmm_launch" in kernel.source("tir")
    assert "mma.sync" in kernel.source("cuda") and "sm_120" in kernel.source("sass")
    with pytest.raises(fm.ArgumentError, match="stage is 'asm'"):
        kernel.source("asm")


def test_what_cannot_be_built_is_named():
    op = fm.WeightQuantMatmul(1024, 1024)
    with pytest.raises(fm.ArgumentError, match="x is float32"):
        fm.compile(fm.WeightQuantMatmul(64, 64, "float32"), "cuda:sm_80")
    with pytest.raises(fm.ArgumentError, match=r"target is 'cuda:sm_75', but must be .*'cuda:sm_80'"):
        fm.compile(op, "cuda:sm_75")
    for target, tiling, cause in [
        ("cuda:sm_80", GpuTiling(0, 64, 1, warpgroups=True), "has no wgmma"),
        ("cuda:sm_80", GpuTiling(0, 128, 1, depth=512), "bytes of shared memory"),
        ("cuda:sm_80", Tiling(0, 1, 1), "needs GpuTiling"),
        ("cpu", GpuTiling(0, 8, 2), "needs Tiling"),
    ]:
        with pytest.raises(fm.ArgumentError, match=cause):
            fm.compile(op, target, schedule=Schedule((tiling,)))


def test_a_missing_nvcc(monkeypatch):
    monkeypatch.setattr(toolchain.shutil, "which", lambda name, path=None: None)
    with pytest.raises(fm.CompileError, match="need nvcc, which was not found"):
        fm.compile(fm.WeightQuantMatmul(96, 17), "cuda:sm_80")


def test_a_missing_driver():
    code = """
        import ctypes, pytest, fractalmm as fm
        real = ctypes.CDLL
        ctypes.CDLL = lambda name, *rest, **more: real("absent.so" if name == "libcuda.so.1" else name, *rest, **more)
        with pytest.raises(fm.CompileError) as caught:
            fm.compile(fm.WeightQuantMatmul(64, 64), "cuda")
        print(caught.value)
    """
    assert re.match(r"NVIDIA's driver is not installed.*target='cuda:sm_90a'", run_python(code))
