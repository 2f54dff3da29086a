"""Operators as external modules, which `export_library` links into the library that it writes."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm_ffi import libinfo

from ..codegen import toolchain
from ..operators import Operator
from ..packaging import c_interface
from ..packaging.contents import Scheduler, architecture_of, compile_variants, cpu_objects
from ..targets import Cpu, Gpu

_FUNCTION = """{definition}
int __tvm_ffi_{name}(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {{
  return fmm_packed(&{name}, arguments, count);
}}
"""
_SLOTS = "__TVMBackendAllocWorkspace", "__TVMBackendFreeWorkspace"
_LINKER_SCRIPT = b"INPUT(-lgomp -ldl -lpthread)\n"
"""A module cannot add to `export_library`'s flags. But a linker reads any input that is no object file as a script."""


def external_modules(
    prefix: str, names: Mapping[Operator, str], targets: Sequence[Cpu | Gpu], scheduler: Scheduler
) -> list[Any]:
    """They have a function for each operator, which runs its best variant on the machine that it finds itself on."""
    architecture = architecture_of(targets[0])
    toolchain.compiler(architecture)  # fail before the long part
    schedules = {(op, target): scheduler(op, target) for op in names for target in targets}
    variants, code = compile_variants(prefix, schedules, lambda done, total: None, link_in=True)
    functions = (
        _FUNCTION.format(definition=c_interface.definition(name, op, variants[op]), name=name)
        for op, name in names.items()
    )
    wrappers = "\n".join(['#include "packed.h"', *functions]).encode()
    public = [*_SLOTS, *(f"__tvm_ffi_{name}" for name in names.values())]
    objects = cpu_objects(variants, code)
    objects += [code[v.library] for each in variants.values() for v in each if isinstance(v, c_interface.GpuVariant)]
    headers = (f"-I{path}" for path in libinfo.include_paths())
    linked = toolchain.link_packed(architecture, wrappers, objects, public, *headers)
    # They are linked last first, and a linker may drop a library that nothing before it has needed.
    return [_static_library(_LINKER_SCRIPT, []), _static_library(linked, list(names.values()))]


def _static_library(data: bytes, functions: list[str]) -> Any:
    with toolchain.scratch_folder() as folder:
        (folder / "input.o").write_bytes(data)
        return tvm.runtime.load_static_library(str(folder / "input.o"), functions)
