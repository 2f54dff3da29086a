"""What surrounds the kernels: compiling, tiny calls, exporting, importing, memory, and a busy neighbour."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fractalmm as fm
from fractalmm.runtime.communicators.local import only_rank
from fractalmm.tuning.measure import race, rotation, seconds_of

from .sweep.cases import INTERFACES
from .sweep.interfaces import all_gather_call, weight_quant_call

Row = dict[str, Any]
_X86 = ("x86-64-v3", "x86-64-v4", "x86-64-v4-bf16")


def row_of(what: str, value: float, unit: str, limit: float | None = None) -> Row:
    return {"what": what, "value": value, "unit": unit} | ({"limit": limit, "of goal": value / limit} if limit else {})


def _printed_by(code: str, folder: str) -> float:
    """The number that `code` prints, in a new process with a cache of its own."""
    environment = {**os.environ, "XDG_CACHE_HOME": f"{folder}/cache"}
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=environment))


def compiling(folder: str) -> Iterator[Row]:
    timed = (
        "import time, tvm, fractalmm as fm; t = time.perf_counter(); fm.compile(fm.{}); print(time.perf_counter() - t)"
    )
    for what, op in [
        ("compile int4, bfloat16 x", "WeightQuantMatmul(4096, 4096, 'bfloat16', 'int4', 128)"),
        (
            "compile int4 transposed, odd sizes, offset",
            "WeightQuantMatmul(4001, 4001, 'float16', 'int4', 128, None, True, True, True)",
        ),
        ("compile AllGather, FP8 per_block", "AllGatherMatmul(4096, 4096, 'float8_e4m3fn', mode='per_block')"),
    ]:
        yield row_of(what, _printed_by(timed.format(op), folder), "s", 3)


def memory(folder: str) -> Iterator[Row]:
    code = """if True:
        import resource, numpy as np, fractalmm as fm
        packed = fm.Packed(np.ones(14336 * 512, "uint8"), "int4", (14336, 1024))
        w = fm.QuantizedWeight(packed, np.ones((112, 1024), "float16"))
        x, y = np.ones((256, 14336), "float16"), np.ones((256, 1024), "float16")
        fm.weight_quant_matmul(x[:1], w)
        def status(name):
            return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name)) << 10
        open("/proc/self/clear_refs", "w").write("5")
        before = status("VmRSS")
        fm.weight_quant_matmul(x, w, out=y)
        print((status("VmHWM") - before - x.nbytes) / fm.get_num_threads() / 1e6)
    """
    _printed_by(code, folder)  # this run compiles, which leaves freed memory behind
    yield row_of(
        "memory beyond one copy of x, per thread (m = 256, k = 14336, float16)", _printed_by(code, folder), "MB", 2
    )


def busy_neighbour() -> Iterator[Row]:
    if len(os.sched_getaffinity(0)) != 2:
        return
    w = fm.quantize(np.random.default_rng(0).standard_normal((4096, 4096), np.float32), "int4")
    cold = rotation(w, w.nbytes)

    def mean_seconds(x: np.ndarray) -> float:
        """The mean, since a few long stalls would not move the median."""
        fm.weight_quant_matmul(x, w)
        calls, start = 0, time.perf_counter()
        while time.perf_counter() < start + 1.5:
            fm.weight_quant_matmul(x, next(cold))
            calls += 1
        return (time.perf_counter() - start) / calls

    for m in (1, 16, 512):
        x = np.ones((m, 4096), "bfloat16")
        time.sleep(0.6)
        quiet = mean_seconds(x)
        with subprocess.Popen([sys.executable, "-c", "import time\nwhile time.process_time() < 30: pass"]) as neighbour:
            busy = mean_seconds(x)
            neighbour.kill()
        yield row_of(f"slowdown beside a busy process, m = {m}", busy / quiet, "x", 2.5)


def exporting(folder: str) -> Iterator[Row]:
    shapes = (4096, 4096), (4096, 14336), (14336, 4096), (576, 1536)
    operators: dict[str, Any] = {}
    for number, (k, n) in enumerate(shapes):
        for weight, group in (("int4", 128), ("int8", 0), ("mxfp4", 32)):
            operators[f"{weight}_{number}"] = fm.WeightQuantMatmul(k, n, "bfloat16", weight, group)
        for mode, dtype in (("per_block", "float8_e4m3fn"), ("per_token", "int8")):
            operators[f"{mode}_{number}"] = fm.AllGatherMatmul(k, n, dtype, mode=mode)
    targets = _X86 if os.uname().machine == "x86_64" else ("cpu",)
    path = Path(folder, "kernels")
    yield row_of(
        "export 20 operators for three targets", seconds_of(lambda: fm.export(operators, path, targets)), "s", 60
    )

    first_call = """if True:
        import time, numpy as np, ml_dtypes
        x, weight, scale = np.ones((1, 576), "bfloat16"), np.ones(576 * 768, "uint8"), np.ones((5, 1536), "bfloat16")
        start = time.perf_counter()
        import kernels
        kernels.int4_3(x, weight, scale)
        print(time.perf_counter() - start)
    """
    seconds = statistics.median(_printed_by(first_call, folder) for _ in range(5))
    yield row_of("import that package and call it, after its dependencies", seconds, "s", 0.1)

    package = fm.load(path)
    for number, m in product((0, 3), (1, 64)):
        yield _exported_over_compiled(getattr(package, f"int4_{number}"), operators[f"int4_{number}"], m)


def _exported_over_compiled(function: Any, op: fm.WeightQuantMatmul, m: int) -> Row:
    w = fm.quantize(np.random.default_rng(0).standard_normal((op.k, op.n), np.float32), "int4")
    kernel, x, cold = fm.compile(op), np.ones((m, op.k), "bfloat16"), rotation(w, w.nbytes)
    calls = {"compiled": lambda: kernel(x, next(cold)), "exported": lambda: function(x, *next(cold).arrays)}
    race(calls, 0.1)
    times = race(calls, 0.5, rounds=25)
    return row_of(
        f"exported over in-process time, {op.k} x {op.n}, m = {m}", times["exported"] / times["compiled"], "x"
    )


def tiny_calls() -> Iterator[Row]:
    op, collective, rng = (
        fm.WeightQuantMatmul(64, 64, "bfloat16", "int4"),
        fm.AllGatherMatmul(64, 64, "bfloat16"),
        np.random.default_rng(0),
    )
    arguments = op.random_arguments(1, rng)
    calls = {name: weight_quant_call(op, name, arguments, 1) for name in INTERFACES}
    calls["AllGather on one rank"] = all_gather_call(
        collective, "function", collective.random_arguments(1, rng), only_rank(), 1
    )
    x, w, linear = np.ones((1, 64), np.float32), np.ones((64, 64), np.float32), torch.nn.Linear(64, 64, False)
    tensor = torch.from_numpy(x)
    peers = {"NumPy's matmul, float32": lambda: x @ w, "nn.Linear, float32": lambda: linear(tensor)}
    with torch.no_grad():
        race(calls | peers, 0.1)
        times = race(calls | peers, 0.3, rounds=15)
    numpy, pytorch = (1e6 * times[name] for name in peers)
    for name, seconds in times.items():
        limit = None if name in peers else pytorch if name in ("npu", "QuantLinear") else 2 * numpy
        yield row_of(f"a 1 x 64 x 64 call: {name}", 1e6 * seconds, "us", limit)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for part in (compiling(folder), tiny_calls(), memory(folder), busy_neighbour(), exporting(folder)):
            yield from part
