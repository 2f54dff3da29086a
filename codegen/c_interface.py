"""The C header of an export, and the functions behind it: argument checks, and the choice of a variant."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from string import Template

import numpy as np

from ..formats.table import FORMATS
from ..operators import AllGatherMatmul, Operator
from ..operators.all_gather import SCALE_BLOCK, scale_shapes
from ..targets.cpu import Cpu
from .cuda.c_tables import GpuVariant, gpu_operator
from .interface import arrays_of, docstring

_HERE = Path(__file__).parent
_SUPPORT = "const char *fmm_features(void);\nvoid fmm_set_num_threads(int threads);"
_NO_SUPPORT = '#define fmm_features() ""\n#define fmm_set_num_threads(threads)'
"""A package for GPUs alone has no threads."""


@dataclass(frozen=True)
class Variant:
    cpu: Cpu
    symbol: str
    parameters: tuple[str, ...]
    """Of its `_run` function."""


def _scalars(op: Operator) -> dict[str, str]:
    """Each C parameter that is not an array, with its declaration."""
    names = ("m", "ranks", "rank", "chunk_rows") if isinstance(op, AllGatherMatmul) else ("m",)
    scalars = {name: f"int64_t {name}" for name in names}
    return scalars | ({"transport": "fractalmm_transport *transport"} if isinstance(op, AllGatherMatmul) else {})


def _prototypes(function: str, op: Operator) -> tuple[str, str]:
    arrays = [f"{'' if array.written else 'const '}void *{array.name}" for array in arrays_of(op)]
    parameters = ", ".join(
        [*arrays, *_scalars(op).values(), "uint64_t *workspace_size", "fractalmm_executor *executor"]
    )
    return (
        f"int32_t {function}_get_workspace_size(\n    {parameters})",
        f"int32_t {function}(void *workspace, uint64_t workspace_size, fractalmm_executor *executor, void *stream)",
    )


def header(package: str, operators: Mapping[str, Operator]) -> str:
    declarations = []
    for name, op in operators.items():
        comment = docstring(op).replace("\n", "\n   ").replace("\n   \n", "\n\n")
        declarations.append("/* {} */\n{};\n{};\n".format(comment, *_prototypes(f"{package}_{name}", op)))
    return Template((_HERE / "package.h.in").read_text()).substitute(
        package=package, transport=(_HERE / "transport.h").read_text(), declarations="\n".join(declarations)
    )


def source(
    package: str,
    operators: Mapping[str, Operator],
    variants: Mapping[str, list[Variant]],
    gpu_variants: Mapping[Operator, list[GpuVariant]],
) -> str:
    """The variants are those of one architecture, best first."""
    functions = (
        _functions(f"{package}_{name}", op, variants[name], gpu_variants.get(op, [])) for name, op in operators.items()
    )
    return Template((_HERE / "package.c.in").read_text()).substitute(
        header=header(package, operators),
        package=package,
        support=_SUPPORT if any(variants.values()) else _NO_SUPPORT,
        functions="\n".join(functions),
    )


def _gathered_scale_bytes(op: Operator) -> str | None:
    """The scales that travel with x1 land in the workspace. This is their size, in C."""
    if not isinstance(op, AllGatherMatmul) or not op.gathers_scale:
        return None
    per_row = prod(scale_shapes(op.mode, 1, op.k, op.n)[0] or ()) * (1 if op.mode == "mx" else 4)
    rows = {"per_block": f"((m + {SCALE_BLOCK - 1}) / {SCALE_BLOCK})", "per_tensor": "1"}.get(op.mode, "m")
    return f"ranks * {rows} * {per_row}"


def _functions(function: str, op: Operator, variants: list[Variant], gpu_variants: list[GpuVariant]) -> str:
    arrays, collective, scale_bytes = arrays_of(op), isinstance(op, AllGatherMatmul), _gathered_scale_bytes(op)
    values = {array.parameter: f"(void *)executor->arguments[{i}]" for i, array in enumerate(arrays)}
    values |= {name: f"executor->arguments[{i}]" for i, name in enumerate(_scalars(op), len(arrays))}
    values |= {"shard_rows": values["m"], "workspace": "aligned(workspace) + executor->reserved"}
    if collective:
        values["transport"] = f"(void *){values['transport']}"
    if scale_bytes:
        values["x1_scale"] = "aligned(workspace)"
    parameters = variants[0].parameters if variants else ()
    gpu_arguments = [f"(int64_t)({values[name]})" for variant in gpu_variants[:1] for name in variant.parameters[:-1]]
    types = ", ".join("int64_t" if values[name].startswith("executor") else "void *" for name in parameters)

    def may_be_null(name: str) -> str:
        return "m == 0" if op.n or name in ("x1", "gathered") else "1"

    def misaligned(name: str, dtype: str) -> str:
        return f"(uintptr_t){name} % {(FORMATS[dtype].dtype if dtype in FORMATS else np.dtype(dtype)).itemsize}"

    ranges = (
        "ranks < 1 || ranks > MOST || rank < 0 || rank >= ranks || chunk_rows < 0 || chunk_rows > MOST || " * collective
    )
    first, second = _prototypes(function, op)
    return Template((_HERE / "operator.c.in").read_text()).substitute(
        function=function,
        first=first,
        second=second,
        types=types,
        declarations="\n".join(
            f"int32_t {v.symbol}_workspace(int64_t, int64_t *), {v.symbol}_run({types});" for v in variants
        ),
        variants="".join(
            f'{{"{" ".join(v.cpu.features)}", {v.symbol}_workspace, (Any){v.symbol}_run}}, ' for v in variants
        ),
        gpu_operator=gpu_operator(op, gpu_variants),
        gpu_arguments=", ".join(gpu_arguments) or "0",
        gpu_count=len(gpu_arguments),
        arrays=", ".join(array.name for array in arrays),
        missing=" || ".join(f"(!{array.name} && !({may_be_null(array.name)}))" for array in arrays)
        + " || !transport || !transport->start || !transport->wait" * collective,
        invalid=ranges + " || ".join(misaligned(array.name, array.dtype) for array in arrays),
        rows="ranks * m" if collective else "m",
        reserved=scale_bytes or "0",
        kept=", ".join(f"(int64_t){name}" for name in (*(array.name for array in arrays), *_scalars(op))),
        m=values["m"],
        arguments=", ".join(values[name] for name in parameters),
        transport=values.get("transport", "NULL"),
    )
