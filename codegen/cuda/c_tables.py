"""What loader.c is told about an operator: its libraries, and the answers that they must give before they are used."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...formats.packing import Packed
from ...operators import AllGatherMatmul, Operator, samples
from ...targets.cuda import Gpu

_PERIOD = 1021
"""A prime, so that no tile's elements are those of another."""
_COLUMNS, _ROWS = 16, 4


@dataclass(frozen=True)
class GpuVariant:
    gpu: Gpu
    library: str
    """The file's name."""
    shared_bytes: dict[str, int]
    """Of each kernel."""
    checked_rows: list[int]
    parameters: tuple[str, ...]
    """Of its `kernel_at`."""


def _list(kind: str, items: Iterable[str]) -> str:
    return f"(const {kind}[]){{{''.join(f'{item}, ' for item in items)}{'0' if kind == 'int64_t' else '{0}'}}}"


def _variant(variant: GpuVariant) -> str:
    kernels = _list("GpuKernel", (f'{{"{name}", {size}}}' for name, size in variant.shared_bytes.items()))
    least = variant.gpu.capability
    return f'{{"{variant.library}", {least}, {least if variant.gpu.warpgroups else "INT32_MAX"}, {kernels}}}'


def _arrays(arguments: dict[str, Any]) -> dict[str, np.ndarray]:
    """By the kernel's names for them, as flat views in the order of their memory."""
    if weight := arguments.get("w"):
        found = arguments | {"w": weight.packed, "scale": weight.scale, "offset": weight.offset, "order": weight.order}
    else:
        found = arguments | {"x": arguments["x1"], "w": arguments["x2"]}
    given = ((name, value) for name, value in found.items() if value is not None)
    return {name: (value.data if isinstance(value, Packed) else value).ravel("K") for name, value in given}


def _ordered(values: np.ndarray) -> np.ndarray:
    bits = values.view(f"int{8 * values.itemsize}")
    return bits if values.dtype == np.int8 else np.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits)


def _known_answers(op: Operator, heights: list[int], parameters: Sequence[str]) -> str:
    """The inputs repeat short patterns, so the package need not hold a whole weight."""
    rng = np.random.default_rng(0)
    arguments, columns = samples.random_arguments(op, heights[-1], rng), samples.some_columns(op.n, _COLUMNS, rng)
    arrays, inputs = _arrays(arguments), []
    for name in (name.removesuffix("_shard") for name in parameters):
        if name in arrays:
            pattern = arrays[name][: None if name == "order" else _PERIOD].copy()
            arrays[name][:] = np.resize(pattern, arrays[name].size)
            text = "".join(f"\\{byte:o}" for byte in pattern.tobytes())
            inputs.append(f'\n{{{arrays[name].nbytes}, {pattern.nbytes}, "{text}"}}')
    low, high = map(_ordered, samples.expected_for(op, [arguments], 0, columns).bounds())
    rows = sorted({int(row) for height in heights for row in (height - 1, *rng.integers(0, height, _ROWS))})
    points = [f"{{{i}, {column}, {low[i, j]}, {high[i, j]}}}" for i in rows for j, column in enumerate(columns)]
    numbers = int(isinstance(op, AllGatherMatmul)), low.itemsize, int(op.out != "int8"), len(points), op.n
    lists = _list("int64_t", map(str, heights)), _list("Input", inputs), _list("Point", points)
    return ", ".join([*map(str, numbers), *lists])


def gpu_operator(op: Operator, variants: Sequence[GpuVariant]) -> str:
    """The initialiser of a `GpuOperator`."""
    if not variants:
        return "{0}"
    heights = sorted({height for variant in variants for height in variant.checked_rows})
    known = _known_answers(op, heights, variants[0].parameters) if op.n else "0"
    return f"{{{_list('GpuVariant', map(_variant, variants))},\n{{{known}}}}}"
