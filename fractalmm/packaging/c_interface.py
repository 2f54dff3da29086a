"""The C header of an export, and the functions behind it, which hand their arguments to runtime/native/two_phases.c."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from ..codegen.toolchain import sources
from ..operators import Operator
from ..runtime.cuda import kernel_list
from ..runtime.entry import Convention, signature_words
from ..runtime.known_answers import checked_rows, known_answers
from ..targets import Cpu, Gpu

_CHECKED_ROWS = 5
"""Of each call that checks a kernel. The package holds their bounds."""
_COLLECTIVE = "int64_t ranks", "int64_t rank", "int64_t chunk_rows", "fractalmm_transport *transport"
_SOURCE = """#pragma GCC visibility push(default)
{header}
{support}
#pragma GCC visibility pop
#include "two_phases.h"

const char *{package}_get_recent_err_msg(void) {{ return fmm_message(); }}

int32_t {package}_set_num_threads(int32_t threads) {{
  if (threads < 0 || threads > 1024) return fmm_fail(FRACTALMM_ERR_PARAM_INVALID, "threads must be from 0 to 1024");
  fmm_set_num_threads(threads);
  return FRACTALMM_SUCCESS;
}}
"""
_SUPPORT = "const char *fmm_features(void);\nvoid fmm_set_num_threads(int threads);"
_NO_SUPPORT = "#define fmm_features 0\n#define fmm_set_num_threads(threads)"
"""A package for GPUs alone has no threads."""


@dataclass(frozen=True)
class CpuVariant:
    target: Cpu
    symbol: str
    checked_rows: Sequence[int]


@dataclass(frozen=True)
class GpuVariant:
    target: Gpu
    library: str
    """The file's name, or what its symbols start with if it is linked in."""
    description: Mapping[str, Any]
    is_linked_in: bool = False


def _prototypes(function: str, op: Operator) -> tuple[str, str]:
    arrays = [f"{'const ' * (each.role == 'input')}void *{each.name}" for each in op.public_parameters]
    scalars = "int64_t m", *_COLLECTIVE * op.is_collective()
    parameters = ", ".join([*arrays, *scalars, "uint64_t *workspace_size", "fractalmm_executor *executor"])
    return (
        f"int32_t {function}_get_workspace_size(\n    {parameters})",
        f"int32_t {function}(void *workspace, uint64_t workspace_size, fractalmm_executor *executor, void *stream)",
    )


def header(package: str, operators: Mapping[str, Operator]) -> str:
    declarations = []
    for name, op in operators.items():
        comment = op.docstring().replace("\n", "\n   ").replace("\n   \n", "\n\n")
        declarations.append("/* {} */\n{};\n{};\n".format(comment, *_prototypes(f"{package}_{name}", op)))
    types = b"\n".join(sources("transport.h", "interface.h").values()).decode()
    template = Template(Path(__file__).with_name("package.h.in").read_text())
    return template.substitute(package=package, types=types, declarations="\n".join(declarations))


def source(package: str, operators: Mapping[str, Operator], variants: Mapping[Operator, Sequence[Any]]) -> str:
    """The variants are those of one architecture, best first."""
    has_cpus = any(isinstance(variant, CpuVariant) for each in variants.values() for variant in each)
    support = _SUPPORT if has_cpus else _NO_SUPPORT
    functions = (_functions(f"{package}_{name}", op, variants[op]) for name, op in operators.items())
    return "\n".join([_SOURCE.format(header=header(package, operators), package=package, support=support), *functions])


def _array(kind: str, items: Iterable[object]) -> str:
    return f"(const {kind}[]){{{', '.join(map(str, items))}}}"


def _gpu_row(variant: GpuVariant) -> str:
    least, kernels = variant.target.capability, kernel_list(variant.description["kernels"])
    most = least if variant.target.warpgroups else "INT32_MAX"
    parts = "".join(f", {variant.library}_{part}" for part in ("workspace", "run", "image") if variant.is_linked_in)
    return f'{{"{variant.library}", "{kernels}", {least}, {most}{parts}}}'


def definition(name: str, op: Operator, variants: Sequence[Any]) -> str:
    """two_phases.h's `Operator`, as a variable."""
    cpus = [each for each in variants if isinstance(each, CpuVariant)]
    gpus = [each for each in variants if isinstance(each, GpuVariant)]
    heights = sorted(
        {*(h for v in gpus for h in checked_rows(v.description)), *(h for v in cpus for h in v.checked_rows)}
    )
    known = known_answers(op, heights, _CHECKED_ROWS).view("uint64").tolist() if heights else [0]
    cpu_rows = (
        f'{{"{" ".join(v.target.features)}", {v.symbol}_workspace, {v.symbol}_run, {int(bool(v.checked_rows))}}}'
        for v in cpus
    )
    fields = (
        _array("int64_t", signature_words(op, Convention.of(op))),
        _array("int64_t", map(hex, known)),
        "GATHERS" if op.gathered else "SUMS" if op.is_collective() else "ALONE",
        _array("CpuVariant", [*cpu_rows, "{0}"]),
        _array("GpuVariant", [*map(_gpu_row, gpus), "{0}"]),
        "fmm_features",
    )
    linked_in = [v.library for v in gpus if v.is_linked_in]
    symbols = [*(v.symbol for v in cpus), *linked_in]
    declarations = [
        f"int32_t {each}_workspace(int64_t, int64_t *, int64_t);\nvoid {each}_run(void);" for each in symbols
    ]
    declarations += [f"extern const char {each}_image[];" for each in linked_in]
    return "\n".join([*declarations, f"static Operator {name} = {{{', '.join(fields)}}};"])


def _functions(function: str, op: Operator, variants: Sequence[Any]) -> str:
    arrays = ", ".join(f"{{(char *){each.name if each in op.public_parameters else 0}}}" for each in op.PARAMETERS)
    call = (
        f"&(Call){{m, {'ranks, rank, chunk_rows, transport' if op.is_collective() else '1'}, .arrays = {{{arrays}}}}}"
    )
    first, second = _prototypes(function, op)
    lines = (
        definition(f"fmm_{function}", op, variants),
        f"{first} {{ return fmm_first_phase(&fmm_{function}, {call}, workspace_size, executor); }}",
        f"{second} {{ return fmm_second_phase(&fmm_{function}, workspace, workspace_size, executor, stream); }}",
    )
    return "\n".join(lines)
