"""Inputs and helpers that several test files use."""

import ctypes
import mmap
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from emulation import avx512
from hypothesis import settings

import fractalmm as fm
from fractalmm.formats.table import FORMATS, FP8
from fractalmm.operators.epilogue import BoundEpilogue
from fractalmm.packaging.host import resolve_target, this_machine
from fractalmm.schedules.defaults import default_schedule
from fractalmm.targets import CPUS

FP4, E8M0 = "float4_e2m1fn", "float8_e8m0fnu"
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -1, -1.5, -2, -3, -4, -6])
BF16 = ml_dtypes.bfloat16


def lacking(target):
    return this_machine().lacks(CPUS[target].machine, CPUS[target].features)


def require(target):
    """The name under which `target` runs here, if need be under emulation."""
    if lacking(target) and CPUS[target].machine == "x86_64" and not lacking("x86-64-v3"):
        return avx512.PREFIX + target
    if lacking(target):
        pytest.skip(f"this machine lacks {', '.join(lacking(target))}")
    return target


def thorough(*values):
    """A case that only `make thorough` runs. Each kernel takes a second or two to compile."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def examples(count):
    """For a test whose examples each compile a kernel. `make thorough` runs five times as many."""
    return settings(max_examples=count * settings.default.max_examples // 100)


HOST_TARGETS = [name for name, cpu in CPUS.items() if cpu.machine == CPUS["portable"].machine]
every_target = pytest.mark.parametrize("target", HOST_TARGETS)
_BFLOAT16 = fm.WeightQuantMatmul(512, 16).computation()
FLOAT_TARGETS = [name for name in HOST_TARGETS if not CPUS[name].adds_nothing_for(_BFLOAT16)]
_LIKE_OTHERS = "x86-64-v4", "portable", "x86-64-v4-amx"
"""They have the arithmetic of x86-64-v3 in vectors of other widths, or that of x86-64-v4-bf16 in tiles."""
every_float_target = pytest.mark.parametrize(
    "target", [thorough(name) if name in _LIKE_OTHERS else name for name in FLOAT_TARGETS]
)
# For tests of what all targets share. Those that would need emulation are slow to compile and to run.
native_float_target = pytest.mark.parametrize(
    "target", [thorough(name) if lacking(name) or name in _LIKE_OTHERS else name for name in FLOAT_TARGETS]
)


def kernel_for(rows, op, target="cpu"):
    """It has only the default tiling that so many rows would take, which compiles in under half the time."""
    target = target if target == "cpu" else require(target)
    tiling = default_schedule(op.computation(), resolve_target(target)).tiling_for(rows)
    return fm.compile(op, target, schedule=fm.Schedule((replace(tiling, up_to=0),)))


def run_on(target, x, w, **optional):
    return kernel_for(len(x), fm.WeightQuantMatmul.like(x, w, **optional), target)(x, w, **optional)


def random_codes(rng, dtype, shape):
    if dtype in FP8:
        return rng.choice(FORMATS[dtype].values[np.abs(FORMATS[dtype].values) <= 448], shape)
    if dtype == FP4:
        return rng.choice(FP4_VALUES, shape)
    return rng.integers(*{"int8": (-128, 128), "int4": (-8, 8)}[dtype], shape)


def random_weight(rng, dtype, k, n, group=0, scale="bfloat16", offset=None, transposed=False, per_tensor=False):
    """Every code and scale differs, so an element fetched from the wrong place shows."""
    shape = (-(-k // group), n) if group else (1,) if per_tensor else (n,)
    scales = (
        rng.integers(120, 130, shape, np.uint8) if scale == E8M0 else (rng.uniform(-1, 1, shape) / 16).astype(scale)
    )
    offsets = rng.uniform(-8, 8, shape).astype(offset) if offset else None
    return fm.QuantizedWeight(
        fm.pack(random_codes(rng, dtype, (k, n)), dtype, "nz", transposed), scales, offsets, group
    )


def constant_weight(dtype, k, n, group=0, value=1, scale=1.0, offset=None, scale_type="float16"):
    shape = (-(-k // group), n) if group else (n,)
    scale, offset = (None if v is None else np.broadcast_to(v, shape).astype(scale_type) for v in (scale, offset))
    return fm.QuantizedWeight(fm.pack(np.broadcast_to(value, (k, n)), dtype), scale, offset, group)


def bits(array):
    return array.view(f"uint{8 * array.itemsize}")


def fenced(array, at_end=True):
    """A copy that touches an unreadable page, so that one byte out of bounds ends the process."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0)
            == 0
        )
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def fenced_arguments(arguments, at_end):
    """An operator's sample, with each of its arrays `fenced`."""

    def fence(value):
        match value:
            case None:
                return None
            case fm.Packed():
                return replace(value, data=fence(value.data))
            case fm.QuantizedWeight():
                parts = "packed", "scale", "offset", "order"
                return replace(value, **{part: fence(getattr(value, part)) for part in parts})
            case fm.StackedWeight():
                return replace(value, data=fence(value.data), scale=fence(value.scale), offset=fence(value.offset))
            case BoundEpilogue():
                return replace(value, operands=tuple(map(fence, value.operands)))
        return fenced(value, at_end)

    return {name: fence(value) for name, value in arguments.items()}


def python_command(code):
    """Unless `code` names PyTorch, that is hidden from it: tvm-ffi would import it, which takes seconds."""
    start = f"import sys; sys.path.append({str(Path(__file__).parent)!r})"
    hide = "" if re.search("torch|transformers|cuda|emulation", code) else "; sys.modules['torch'] = None"
    return [sys.executable, "-c", f"{start}{hide}\n{textwrap.dedent(code)}"]


def run_python(code, **options):
    """The output of `code` in a process of its own, which must succeed."""
    done = subprocess.run(python_command(code), capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def launcher(name, ranks):
    """The start of a command that runs a script as `ranks` processes on loopback, and its environment."""
    pytest.importorskip("mpi4py" if name == "mpiexec" else "torch")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "UCX_TLS": "self,sm", "OMP_NUM_THREADS": "1"}
    if name == "mpiexec":
        local = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
        return [str(Path(sys.executable).with_name(name)), *local, "-n", str(ranks), sys.executable], environment
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *local, f"--nproc-per-node={ranks}"], environment


def launch(name, ranks, *script):
    command, environment = launcher(name, ranks)
    return subprocess.run([*command, *map(str, script)], env=environment, capture_output=True, text=True, timeout=280)


def readme_examples():
    return re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
