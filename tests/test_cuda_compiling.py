"""What the real nvcc makes of the kernels."""

import json
import re
from dataclasses import asdict, replace

import numpy as np
import pytest
from support import FP4, run_python, thorough

import fractalmm as fm
from benchmarks.gpu.sass import functions_in
from fractalmm.codegen.cuda import toolchain
from fractalmm.codegen.cuda.build import GpuBuild
from fractalmm.runtime.known_answers import checked_rows
from fractalmm.schedules.cuda.defaults import default_gpu_schedule
from fractalmm.schedules.cuda.estimate import typical_launch
from fractalmm.schedules.cuda.space import GpuSpace
from fractalmm.schedules.cuda.tiling import GpuTiling, Plan
from fractalmm.schedules.settings import Schedule, Tiling
from fractalmm.targets import GPUS
from fractalmm.tuning.database import Database
from fractalmm.tuning.lookup import schedule_anywhere

K = N = 4096
FAMILIES = {
    "int4": (fm.WeightQuantMatmul(K, N, "bfloat16", "int4", 128), "HMMA.16816.F32.BF16", "HGMMA.*x16.F32.BF16"),
    "offsets": (fm.WeightQuantMatmul(K, N, "float16", "int4", 32, offset=True, bias=True), "HMMA.16816.F32 ", "HGMMA"),
    "int8": (
        fm.WeightQuantMatmul(K + 3, N + 1, "bfloat16", "int8", transposed=True, quant_scale=True),
        "HMMA",
        "HGMMA",
    ),
    "mxfp4": (fm.WeightQuantMatmul(K, N, "bfloat16", "mxfp4"), "HMMA", "HGMMA"),
    "plain": (fm.AllGatherMatmul(K, N, "bfloat16", layout="nd", transposed=True), "HMMA", "HGMMA"),
    "per_token": (fm.AllGatherMatmul(K, N, "int8", mode="per_token"), "IMMA.16832.S8.S8", "IGMMA.*x32.S8.S8"),
    "per_block": (
        fm.AllGatherMatmul(K, N, "float8_e4m3fn", mode="per_block", fast_accumulate=True),
        "HMMA",
        "QGMMA.*x32.F32.E4M3.E4M3",
    ),
    "hifloat8": (fm.AllGatherMatmul(K, N, "hifloat8"), "HMMA", "HGMMA"),
    "mx": (fm.AllGatherMatmul(K, N, FP4), "HMMA", "HGMMA"),
}
IN_CI = "int4", "offsets", "per_block"


@pytest.fixture
def nvcc():
    try:
        return [toolchain.tool(name) for name in ("nvcc", "cuobjdump", "nvdisasm")]
    except fm.CompileError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("family", [name if name in IN_CI else thorough(name) for name in FAMILIES])
def test_the_sass_has_the_intended_instructions_and_no_spills(nvcc, family):
    op, by_warp, by_warpgroup = FAMILIES[family]
    for function, plan in first_and_last(op, "cuda:sm_80"):
        assert not function.stack_bytes and not function.having(r"(^| )(STL|LDL|ATOM|RED)"), plan.tiling
        assert all(function.having(re.escape(text)) for text in (by_warp, "LDGSTS.E.BYPASS.128", "LDSM"))
    for function, plan in first_and_last(op, "cuda:sm_90a"):
        assert not function.stack_bytes and not function.having(r"(^| )(STL|LDL|ATOM|RED)"), plan.tiling
        assert all(function.having(text) for text in (by_warpgroup, "UBLKCP", "UTMALDG"))
        # With fewer, setmaxnreg would wait for ever.
        assert function.registers * plan.threads >= 32 * np.dot(plan.registers, (plan.tiling.warps, 4))
        # Had the assembler found a hazard, it would wait for each product alone.
        assert len(function.having(r"GMMA\.")) >= 2 * len(function.having(r"GMMA\..*gsb0"))
        assert function.having("ACQBULK")[0] < min(function.having(r"\bLDG"), default=np.inf)


def first_and_last(op, target):
    """Of the default tilings."""
    first, *_, last = default_gpu_schedule(op.computation(), GPUS[target]).tilings
    functions = functions_in(fm.compile(op, target, schedule=Schedule((first, last))).source("sass"))
    return [(functions[f"multiply_{t.up_to or 'any'}"], Plan(op.computation(), GPUS[target], t)) for t in (first, last)]


def test_the_tuner_is_not_offered_a_tiling_that_spills(nvcc):
    op, spilling = FAMILIES["mxfp4"][0], GpuTiling(0, 32, 4, 2, 4, depth=64, stages=3)
    offered = GpuSpace(op.computation(), GPUS["cuda:sm_80"], 64).setting(asdict(spilling))
    sass = fm.compile(op, "cuda:sm_80", schedule=Schedule((offered,))).source("sass")
    assert offered == replace(spilling, panels=2) and not functions_in(sass)["multiply_any"].stack_bytes


@pytest.mark.parametrize(
    ("tiling", "change"),
    [
        ({"rows": 128, "panels": 1, "column_warps": 8, "stages": 5, "warpgroups": True}, {"stages": 4}),
        ({"rows": 16, "panels": 2, "depth": 64, "stages": 2, "resident": 4, "warpgroups": False}, {"resident": 3}),
    ],
)
def test_a_tiling_that_an_earlier_release_stored_still_builds(tmp_path, tiling, change):
    """Stages once held no scales, and registers no sums of rows."""
    op = fm.WeightQuantMatmul(K, N, "float16", "int4", 32, "float32", offset=True)
    key = {"version": 1, **op.record(), "target": "cuda:sm_90a", "hardware": "NVIDIA H100"}
    line = {**key, "rows": [1, None], "tiling": tiling, "speedup": 1.1}
    (tmp_path / "choices.jsonl").write_text(json.dumps(line) + "\n")
    (found,) = schedule_anywhere(Database(tmp_path).choices(), op, GPUS["cuda:sm_90a"]).tilings
    assert found == GpuTiling(0, **tiling | change)
    assert not Plan(op.computation(), GPUS["cuda:sm_90a"], found).obstacle


@pytest.mark.parametrize("n", [4096, 8192])
def test_the_first_call_checks_a_kernel_with_k_split_and_whole(n):
    op, gpu = fm.WeightQuantMatmul(8192, n, "bfloat16", "int4", 128), GPUS["cuda:sm_90a"]
    schedule = Schedule((last := default_gpu_schedule(op.computation(), gpu).tilings[-1],))
    heights, plan = checked_rows(GpuBuild(op, gpu, schedule).description()), Plan(op.computation(), gpu, last)
    assert sorted(typical_launch(plan, rows).parts > 1 for rows in heights) == [False, True]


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
        ("cuda:sm_90a", GpuTiling(0, 128, 1, 1, 8, 32, warpgroups=True, resident=2), "too few registers"),
        ("cuda:sm_80", GpuTiling(0, 128, 2, depth=32), "may be over 128 only with warpgroups"),
        ("cuda:sm_80", Tiling(0, 1, 1), "needs GpuTiling"),
        ("cpu", GpuTiling(0, 8, 2), "needs Tiling"),
    ]:
        with pytest.raises(fm.ArgumentError, match=cause):
            fm.compile(op, target, schedule=Schedule((tiling,)))


def test_a_missing_nvcc(monkeypatch):
    monkeypatch.setattr(toolchain.shutil, "which", lambda name, path=None: None)
    with pytest.raises(fm.CompileError, match="need nvcc, which was not found"):
        fm.compile(fm.WeightQuantMatmul(96, 17), "cuda:sm_80")


@pytest.mark.thorough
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
