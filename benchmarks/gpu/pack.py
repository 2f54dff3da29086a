"""Builds the folder, on any machine with nvcc."""

import json
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import fractalmm as fm
from fractalmm.codegen.export import package_files
from fractalmm.formats.table import FP4
from fractalmm.ir.operators import describe
from fractalmm.runtime.package import record_of
from fractalmm.schedules.cuda.defaults import default_gpu_schedule
from fractalmm.schedules.cuda.space import GpuSpace
from fractalmm.schedules.settings import Schedule
from fractalmm.signatures import Operator
from fractalmm.signatures.all_gather import MODES, Gathering
from fractalmm.targets import GPUS

HERE = Path(__file__).parent
MOST_BYTES = 60 << 20
_GATHERED = [(mode, dtype) for mode, dtypes in MODES.items() for dtype in dtypes]
CHECKED: dict[str, Operator] = {
    "int4": fm.WeightQuantMatmul(1040, 200, "float16", "int4", 128),
    "per_token": fm.AllGatherMatmul(520, 145, "int8", mode="per_token"),
    "offsets": fm.WeightQuantMatmul(1024, 256, "bfloat16", "int4", 32, offset=True, bias=True, transposed=True),
    "int8": fm.WeightQuantMatmul(577, 33, "bfloat16", "int8", quant_scale=True),
    "per_tensor": fm.WeightQuantMatmul(640, 130, "float16", "int8", transposed=True, per_tensor=True),
    "fp4": fm.WeightQuantMatmul(520, 64, "float16", FP4, 64),
    "mxfp4": fm.WeightQuantMatmul(1000, 130, "bfloat16", "mxfp4"),
    **{
        f"{mode}_{dtype}": fm.AllGatherMatmul(
            2080, 145, dtype, mode=mode, bias=True, layout=("nz", "nd")[i // 2 % 2], transposed=i % 2 == 1
        )
        for i, (mode, dtype) in enumerate(_GATHERED)
    },
}
TIMED: dict[str, tuple[Operator, tuple[int, ...]]] = {
    "int4": (fm.WeightQuantMatmul(8192, 8192, "bfloat16", "int4", 128), (1, 16, 64, 256, 4096)),
    "int8": (fm.WeightQuantMatmul(4096, 14336, "bfloat16", "int8"), (16, 4096)),
    "mxfp4": (fm.WeightQuantMatmul(4096, 4096, "bfloat16", "mxfp4"), (16, 4096)),
    "plain": (fm.AllGatherMatmul(8192, 8192, "bfloat16"), (16, 4096)),
    "per_token": (fm.AllGatherMatmul(8192, 8192, "int8", mode="per_token"), (64, 4096)),
    "per_block": (fm.AllGatherMatmul(16384, 7168, "float8_e4m3fn", mode="per_block"), (64, 4096)),
}
_SMALL_TIMED = {"int4": (fm.WeightQuantMatmul(256, 128, "bfloat16", "int4", 128), (2,))}
_SHORT_CHUNKS = Gathering(overlap_from=16, chunk_rows=8, most_chunks=3)
"""So that the small checks overlap too."""
_HELPERS = ("verification.py", "gpu_timing.py")
_MAIN = """import sys

from on_device.run import main

sys.exit(main(sys.argv[1:]))
"""


def candidates(op: Operator, m: int, most: int) -> list[Any]:
    """The default tiling for `m` rows on an H100, and some that differ from it."""
    matmul, gpu = describe(op), GPUS["cuda:sm_90a"]
    space, default = GpuSpace(matmul, gpu, m), replace(default_gpu_schedule(matmul, gpu).tiling_for(m), up_to=0)
    if default.warpgroups:
        changes: list[dict[str, Any]] = [{"rows": 64, "panels": 2}, {"column_warps": 4, "stages": 2}, {"depth": 256}]
        changes.append({"warpgroups": False, "rows": 64, "panels": 2, "row_warps": 2, "column_warps": 4, "depth": 64})
    else:
        changes = [{"parts": max(default.parts // 2, 1), "column_warps": 2}, {"depth": 256, "stages": 3}]
        changes += [{"panels": 4, "parts": min(2 * default.parts, 64)}, {"warpgroups": True, "panels": 1}, {"rows": 8}]
    return list(dict.fromkeys([default, *(space.setting(asdict(default) | change) for change in changes)]))[:most]


def pack(folder: Path, small: bool = False) -> int:
    """Gives its size in bytes. A `small` one has a few tiny cases, and leaves out NumPy and ml_dtypes."""
    folder.mkdir(parents=True)
    checked, jobs, timed = dict(list(CHECKED.items())[: 2 if small else None]), [], []
    for target in ("cuda:sm_90a", "cuda:sm_80"):
        for name, op in checked.items():
            schedule = replace(default_gpu_schedule(describe(op), GPUS[target]), gathering=_SHORT_CHUNKS)
            jobs.append((f"checked/{target.removeprefix('cuda:')}/{name}", op, target, schedule))
    for name, (op, rows) in (_SMALL_TIMED if small else TIMED).items():
        for m in rows:
            tilings = {f"timed/{name}/{m}/{i}": t for i, t in enumerate(candidates(op, m, 2 if small else 6))}
            jobs += [(path, op, "cuda:sm_90a", Schedule((tiling,))) for path, tiling in tilings.items()]
            timed.append({"name": name, **record_of(op), "m": m, "candidates": {p: str(t) for p, t in tilings.items()}})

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
        shutil.copy(Path(fm.__file__).with_name(name), folder / "fractalmm")
    shutil.copytree(HERE / "on_device", folder / "on_device", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "__main__.py").write_text(_MAIN)
    (folder / "timed.json").write_text(json.dumps(timed, indent=1))
    if not small:
        platforms = [f"--platform=manylinux_2_{minor}_{platform.machine()}" for minor in (17, 28)]
        wanted = "--python-version=3.12", "--only-binary=:all:", *platforms, "numpy>=2.1", "ml_dtypes>=0.5"
        subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", folder / "wheels", *wanted], check=True)
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    if size > MOST_BYTES:
        raise AssertionError(f"{folder} has {size >> 20} MiB, which is over {MOST_BYTES >> 20}")
    return size
