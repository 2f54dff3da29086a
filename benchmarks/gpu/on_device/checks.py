"""Every mode against the reference, and calls on streams and in graphs."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fractalmm import samples, verification
from fractalmm.arrays import as_array, to_host
from fractalmm.runtime.cuda.driver import device
from fractalmm.runtime.package import Package, load

from .run import FOLDER, record


def packages(pattern: str = "*") -> Iterator[tuple[str, Package]]:
    """Those that this GPU can run. Each has one target, so no kernel can stand in for another."""
    for path in sorted(FOLDER.glob(f"checked/*/{pattern}")):
        if device(0).runs(f"cuda:{path.parent.name}"):
            yield f"{path.name} for {path.parent.name}", load(path)


def modes(pattern: str = "*") -> bool:
    wrong = {}
    for name, package in packages(pattern):
        try:
            verification.verify(package.operators["run"], package.run, "cuda")
        except (AssertionError, RuntimeError) as error:
            wrong[name] = str(error)
    record({"gpu": device(0).name, "checked": len(list(packages(pattern))), "wrong": wrong})
    return not wrong


def _on_a_stream_and_in_a_graph(package: Package) -> None:
    op, rng = package.operators["run"], np.random.default_rng(0)
    weights = samples.random_weights(op, rng)
    first, second = (samples.random_rows(op, 4, rng) | weights for _ in range(2))
    there, graph = verification.placed(first, "cuda"), torch.cuda.CUDAGraph()

    def check(arguments: dict[str, Any], y: Any) -> np.ndarray:
        torch.cuda.synchronize()
        samples.expected_for(op, [arguments]).check(found := to_host(as_array("y", y)))
        return found

    torch.cuda.synchronize()
    with torch.cuda.graph(graph):  # the first call loads and checks the kernel, even here
        captured = verification.call_alone(package.run, there)
    graph.replay()
    check(first, captured)
    with torch.cuda.stream(torch.cuda.Stream()):
        there["x"][...] = verification.placed(second, "cuda")["x"]
        y = verification.call_alone(package.run, there)
    expected = check(second, y)
    for _ in range(12):
        graph.replay()
        assert check(second, captured).tobytes() == expected.tobytes()


def streams() -> bool:
    for _, package in packages("int4"):
        _on_a_stream_and_in_a_graph(package)
    return True


if __name__ == "__main__":
    # The sanitizers are slow, so they take a sample: both pipelines, both orientations, and 8-bit and 16-bit operands.
    parts = {
        "modes": modes,
        "streams": streams,
        "memcheck": lambda: modes("[imo]*"),
        "racecheck": lambda: modes("int4"),
    }
    sys.exit(not parts[sys.argv[1]]())
