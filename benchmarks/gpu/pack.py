"""Builds the folder, on any machine with nvcc."""

import json
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import fractalmm as fm
from fractalmm.formats.table import FP4, FP8
from fractalmm.operators import Operator
from fractalmm.operators.scaled import MODES
from fractalmm.packaging.contents import package_files
from fractalmm.runtime.communicators.gathering import Gathering
from fractalmm.schedules.cuda.space import GpuSpace
from fractalmm.schedules.defaults import default_schedule
from fractalmm.schedules.settings import Schedule
from fractalmm.targets import GPUS

HERE = Path(__file__).parent
MOST_BYTES = 60 << 20
_GATHERED = [(mode, dtype) for mode, dtypes in MODES.items() for dtype in dtypes]
_SWIGLU: dict[str, Any] = {"epilogue": fm.epilogues.swiglu().formula, "parts": 2}
_OPERANDS = "element float16", "row float32"
CHECKED: dict[str, Operator] = {
    "int4": fm.WeightQuantMatmul(1040, 200, "float16", "int4", 128),
    "per_token": fm.AllGatherMatmul(520, 145, "int8", mode="per_token"),
    "offsets": fm.WeightQuantMatmul(1024, 256, "bfloat16", "int4", 32, offset=True, bias=True, transposed=True),
    "zero_points": fm.WeightQuantMatmul(1024, 200, "bfloat16", "int4", 128, offset=True),
    "int8": fm.WeightQuantMatmul(577, 33, "bfloat16", "int8", quant_scale=True),
    "per_tensor": fm.WeightQuantMatmul(640, 130, "float16", "int8", transposed=True, per_tensor=True),
    "fp4": fm.WeightQuantMatmul(520, 64, "float16", FP4, 64),
    "half_offsets": fm.WeightQuantMatmul(512, 136, "float16", "int8", 64, offset=True),
    "mxfp4": fm.WeightQuantMatmul(1000, 130, "bfloat16", "mxfp4"),
    "fp8": fm.WeightQuantMatmul(1100, 300, "bfloat16", FP8[0], 128, "float32", per_block=True, order=True),
    "fast": fm.AllGatherMatmul(2080, 300, FP8[0], mode="per_block", fast_accumulate=True),
    "swiglu": fm.WeightQuantMatmul(1040, 96, "bfloat16", "int4", 128, bias=True, **_SWIGLU),
    "operands": fm.WeightQuantMatmul(520, 70, "float16", "int8", epilogue="a0 + a1 * erf(t0)", operands=_OPERANDS),
    "experts": fm.GroupedMatmul(520, 96, "bfloat16", "int4", 64, offset=True, bias=True, experts=5, **_SWIGLU),
    "sum": fm.WeightQuantMatmulReduce(
        520, 70, "float16", "int8", bias=True, epilogue="a0 + a1 * t0", operands=_OPERANDS
    ),
    "quantize_tensor": fm.QuantizeX1(1040, "float16", "hifloat8"),
    "quantize_token": fm.QuantizeX1(4100, "bfloat16", "int4"),
    "quantize_block": fm.QuantizeX1(528, "bfloat16", FP8[0], "per_block"),
    "quantize_mx": fm.QuantizeX1(528, "float32", FP4),
    **{
        f"{mode}_{dtype}": fm.AllGatherMatmul(
            2080, 145, dtype, mode=mode, bias=True, layout=("nz", "nd")[i // 2 % 2], transposed=i % 2 == 1
        )
        for i, (mode, dtype) in enumerate(_GATHERED)
    },
}
TIMED: dict[str, tuple[Operator, tuple[int, ...]]] = {
    "int4": (fm.WeightQuantMatmul(8192, 8192, "bfloat16", "int4", 128), (1, 16, 64, 256, 600, 4096)),
    "int4_down": (fm.WeightQuantMatmul(11008, 4096, "float16", "int4", 128), (4, 100, 2000)),
    "int4_small": (fm.WeightQuantMatmul(2048, 2048, "bfloat16", "int4", 32), (1, 48, 1000)),
    "int4_offsets": (fm.WeightQuantMatmul(5120, 13824, "float16", "int4", 128, offset=True), (8, 3000)),
    "int4_wide": (fm.WeightQuantMatmul(3584, 18944, "bfloat16", "int4", 128), (2, 40, 300)),
    "int4_long": (fm.WeightQuantMatmul(14336, 4096, "float16", "int4", 64), (1, 24, 150)),
    "int8": (fm.WeightQuantMatmul(4096, 14336, "bfloat16", "int8"), (16, 4096)),
    "fp8": (fm.WeightQuantMatmul(4096, 14336, "bfloat16", FP8[0], scale="float32"), (16, 4096)),
    "mxfp4": (fm.WeightQuantMatmul(4096, 4096, "bfloat16", "mxfp4"), (16, 4096)),
    "plain": (fm.AllGatherMatmul(8192, 8192, "bfloat16"), (16, 4096)),
    "per_token": (fm.AllGatherMatmul(8192, 8192, "int8", mode="per_token"), (64, 4096)),
    "per_block": (fm.AllGatherMatmul(7168, 7168, FP8[0], mode="per_block", fast_accumulate=True), (64, 4096)),
    "int4_swiglu": (fm.WeightQuantMatmul(8192, 4096, "bfloat16", "int4", 128, **_SWIGLU), (16, 4096)),
    "experts": (fm.GroupedMatmul(2048, 768, "bfloat16", "int4", 128, experts=128), (512, 4096)),
    **{
        f"quantize_{mode}": (fm.QuantizeX1(7168, "bfloat16", dtype, mode), (16, 8192))
        for mode, dtype in (("per_token", "int8"), ("per_tensor", FP8[0]), ("per_block", FP8[0]), ("mx", FP8[0]))
    },
}
VARIED = ("int4/16", "int4/256", "int4/4096", "int8/4096")
"""The timed cases that other tilings are tried on."""
_SMALL_TIMED = {"int4": (fm.WeightQuantMatmul(256, 128, "bfloat16", "int4", 128), (16,))}
_SANITIZED = {"memcheck": ["*/int4", "*/offsets", "*/per_token", "*/mx_float4*"], "racecheck": ["*/int4"]}
"""The sanitizers are slow, so they take a sample: both orientations, and 8-bit and 16-bit operands."""
_SHORT_CHUNKS = Gathering(overlap_from=16, chunk_rows=8, most_chunks=3)
"""So that the small checks overlap too."""
_HELPERS = ("verification.py", "tuning/gpu_timing.py")
_MAIN = """import sys

from on_device.run import main

sys.exit(main(sys.argv[1:]))
"""


def _default(op: Operator, target: str) -> Schedule:
    return default_schedule(op.computation(), GPUS[target])


def candidates(op: Operator, m: int, most: int) -> list[Any]:
    """The default tiling for `m` rows on an H100, and some that differ from it."""
    matmul, gpu = op.computation(), GPUS["cuda:sm_90a"]
    space, default = GpuSpace(matmul, gpu, m), replace(_default(op, gpu.name).tiling_for(m), up_to=0)
    changes: list[dict[str, Any]] = [{"panels": 3 - default.panels}, {"column_warps": 12 - default.column_warps}]
    changes += [{"teams": default.teams // 2}] * (default.teams > 1)
    point = space.point(default)
    changes += [{"parts": point["parts"] // 2} if point["parts"] > 1 else {"multicast": 3 - default.multicast}]
    return list(dict.fromkeys([default, *(space.setting({**point, **change}) for change in changes)]))[:most]


def pack(folder: Path, small: bool = False) -> int:
    """Gives its size in bytes. A `small` one has a few tiny cases, and leaves out NumPy and ml_dtypes."""
    folder.mkdir(parents=True)
    checked, timed = dict(list(CHECKED.items())[: 2 if small else None]), _SMALL_TIMED if small else TIMED
    jobs, modes, tilings = [], [], {}
    for target in ("cuda:sm_90a", "cuda:sm_80"):
        for name, op in checked.items():
            modes.append(f"{target.removeprefix('cuda:')}/{name}")
            jobs.append((f"checked/{modes[-1]}", op, target, replace(_default(op, target), gathering=_SHORT_CHUNKS)))
    for name, (op, rows) in timed.items():
        jobs.append((f"timed/{name}", op, "cuda:sm_90a", _default(op, "cuda:sm_90a")))
        for case, m in ((f"{name}/{m}", m) for m in rows if f"{name}/{m}" in VARIED):
            tried = candidates(op, m, 2 if small else 4)
            jobs += [(f"tilings/{case}/{i}", op, "cuda:sm_90a", Schedule((each,))) for i, each in enumerate(tried)]
            tilings[case] = list(map(str, tried))
    cases = {
        **dict.fromkeys(("modes", "c"), modes),
        "extremes": [case for case in modes if "quantize" not in case],
        "streams": [case for case in modes if case.endswith("/int4")],
        "ranks": ["two"],
        **_SANITIZED,
        "timings": [f"{name}/{m}" for name, (_, rows) in timed.items() for m in rows],
        "tilings": list(tilings),
    }
    operators = {name: op.record() for name, (op, _) in timed.items()}
    contents = {"cases": cases, "timed": operators, "tilings": tilings, "probe_side": 64 if small else 8192}

    def export(path: str, op: Operator, target: str, schedule: Schedule) -> None:
        files = package_files("kernels", {"run": op}, [GPUS[target]], lambda *_: schedule, lambda *_: None)
        for name, data in files.items():
            # The packages share one copy of the runtime.
            place = folder / (name[1:] if name.startswith("_fractalmm/") else f"{path}/{name}")
            place.parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(data)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(export, *zip(*jobs, strict=True)))
    for name in _HELPERS:
        (folder / "fractalmm" / name).parent.mkdir(exist_ok=True)
        shutil.copy(Path(fm.__file__).parent / name, folder / "fractalmm" / name)
    shutil.copytree(HERE / "on_device", folder / "on_device", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "__main__.py").write_text(_MAIN)
    (folder / "contents.json").write_text(json.dumps(contents, indent=1))
    if not small:
        platforms = [f"--platform=manylinux_2_{minor}_{platform.machine()}" for minor in (17, 28)]
        wanted = "--python-version=3.12", "--only-binary=:all:", *platforms, "numpy>=2.1", "ml_dtypes>=0.5"
        subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", folder / "wheels", *wanted], check=True)
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    if size > MOST_BYTES:
        raise AssertionError(f"{folder} has {size >> 20} MiB, which is over {MOST_BYTES >> 20}")
    return size
