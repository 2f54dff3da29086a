"""Every mode against the reference, on ordinary and extreme data, and calls on streams and in graphs."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatch
from typing import Any

import ml_dtypes
import numpy as np
import torch

from fractalmm import verification
from fractalmm.formats.table import E8M0, FLOATS
from fractalmm.packaging.package import Package
from fractalmm.runtime.arrays import as_array, to_host
from fractalmm.runtime.cuda import Device, device

from .from_c import CFunction
from .run import FOLDER, contents

Outcome = dict[str, str] | None


def this_gpu() -> Device:
    Package(FOLDER / "checked" / contents()["cases"]["modes"][0])  # it has the library that asks the driver
    return device()


def _runs(case: str) -> bool:
    return this_gpu().runs(f"cuda:{case.partition('/')[0]}")


def packages(pattern: str = "*") -> Iterator[Package]:
    """Those that this GPU can run. Each has one target, so no kernel can stand in for another."""
    cases = contents()["cases"]["modes"]
    return (Package(FOLDER / "checked" / case) for case in cases if fnmatch(case, pattern) and _runs(case))


def _on(case: str, check: Callable[[Package], None]) -> Outcome:
    if not _runs(case):
        return {"outcome": f"skipped: {this_gpu().name} cannot run it"}
    return check(Package(FOLDER / "checked" / case))  # type: ignore[func-returns-value]


def _verify(package: Package) -> None:
    verification.verify(package.operators["run"], package.run, "cuda")


def _extreme_rows(x: np.ndarray) -> np.ndarray:
    """Subnormal, huge, with NaN, with infinity, all of one sign, and one term far above the rest; then ordinary."""
    values, limits = x.astype(np.float64), ml_dtypes.finfo(x.dtype)
    values[0::8] *= 8 * float(limits.smallest_subnormal)
    values[1::8] *= float(limits.max) / 8
    values[2::8, -1], values[3::8, 0], values[5::8, 0] = np.nan, np.inf, 2.0**15
    values[4::8] = np.abs(values[4::8])
    return values.astype(x.dtype)


def _extreme_scales(scales: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if scales.dtype.name == E8M0:
        return rng.choice(np.array([0, 1, 60, 120, 127, 190], np.uint8), scales.shape).view(E8M0)
    return scales * rng.choice(np.exp2([-100, -40, 0, 70], dtype=np.float32), scales.shape)


def _verify_extremes(package: Package) -> None:
    op, rng = package.operators["run"], np.random.default_rng(0)
    for m in verification.GPU_ROWS:
        given = op.random_arguments(m, rng)
        if "x" in given:
            given["x"] = _extreme_rows(given["x"])
        elif (x1 := given["x1"]).dtype in FLOATS:
            given["x1"] = replace(x1, data=_extreme_rows(x1.data.view(x1.dtype)))
        for name in ("x1_scale", "x2_scale"):
            if given.get(name) is not None:
                given[name] = _extreme_scales(given[name], rng)
        y = op.alone(package.run, verification.placed(given, "cuda"))
        op.expected([given]).check(to_host(as_array("y", y)))


def _on_a_stream_and_in_a_graph(package: Package) -> None:
    op, rng = package.operators["run"], np.random.default_rng(0)
    weights = op.random_weights(rng)
    first, second = (op.random_rows(4, rng) | weights for _ in range(2))
    there, graph = verification.placed(first, "cuda"), torch.cuda.CUDAGraph()

    def check(arguments: dict[str, Any], y: Any) -> np.ndarray:
        torch.cuda.synchronize()
        op.expected([arguments]).check(found := to_host(as_array("y", y)))
        return found

    torch.cuda.synchronize()
    with torch.cuda.graph(graph):  # the first call loads and checks the kernel, even here
        captured = op.alone(package.run, there)
    graph.replay()
    check(first, captured)
    with torch.cuda.stream(torch.cuda.Stream()):
        there["x"][...] = verification.placed(second, "cuda")["x"]
        y = op.alone(package.run, there)
    expected = check(second, y)
    for _ in range(12):
        graph.replay()
        assert check(second, captured).tobytes() == expected.tobytes()


def _in_a_chain(package: Package) -> None:
    """Each call reads what the one before wrote, and in a graph starts before that one ends."""
    op, rng, graph = package.operators["run"], np.random.default_rng(0), torch.cuda.CUDAGraph()
    given = verification.placed(op.random_arguments(4, rng), "cuda")
    both = [given["x"].copy().native for _ in range(2)]

    def chain(between: Callable[[], object]) -> None:
        for turn in range(6):
            package.run(both[turn % 2], given["w"], out=both[1 - turn % 2].view(-1)[: 4 * op.n].view(4, op.n))
            between()

    with torch.cuda.graph(graph):
        chain(lambda: None)
    graph.replay()
    overlapped = both[0].cpu()
    for x in both:
        x.copy_(given["x"].native)
    chain(torch.cuda.synchronize)
    assert overlapped.isfinite().all() and torch.equal(overlapped, both[0].cpu())


def modes(case: str) -> Outcome:
    return _on(case, _verify)


def extremes(case: str) -> Outcome:
    return _on(case, _verify_extremes)


def c(case: str) -> Outcome:
    return _on(case, lambda package: CFunction(FOLDER / "checked" / case, package.operators["run"]).verify(37))


def streams(case: str) -> Outcome:
    return _on(case, _on_a_stream_and_in_a_graph) or _on(case, _in_a_chain)


if __name__ == "__main__":
    for each in packages(sys.argv[1]):
        _verify(each)
