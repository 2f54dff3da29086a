"""Compiles operators into the files of a package that needs no compiler."""

import dataclasses
import inspect
import json
import os
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import errors
from ..codegen import c_interface, toolchain
from ..codegen.build import Build
from ..codegen.c_interface import Variant
from ..codegen.cuda.build import GpuBuild
from ..codegen.cuda.c_tables import GpuVariant
from ..codegen.interface import docstring
from ..ir.operators import describe
from ..operators import AllGatherMatmul, Operator
from ..operators.all_gather import Gathering
from ..runtime import exported
from ..schedules.cuda.defaults import GATHERING
from ..schedules.settings import Schedule
from ..targets import PORTABLE, Cpu, Gpu
from . import package

_RUNTIME = (
    "errors.py",
    "checks.py",
    "reference.py",
    "formats",
    "operators",
    "runtime",
    "packaging/__init__.py",
    "packaging/package.py",
)
"""The part of fractalmm that is copied into each package."""
_LOADER = "cuda/loader.c", "cuda/loader.h", "cuda/launcher.h"

_INIT = '''"""Kernels compiled by fractalmm {release}: {listed}."""

import os as _os

from ._fractalmm.errors import ArgumentError, CollectiveError
from ._fractalmm.formats.packing import Packed
from ._fractalmm.packaging.package import Package as _Package

__all__ = {public}

_package = _Package(_os.path.dirname(__file__))
operators, targets = _package.operators, _package.targets
get_num_threads, set_num_threads = _package.get_num_threads, _package.set_num_threads

{functions}
'''
_STUB = """import typing as _typing

from ._fractalmm.errors import ArgumentError as ArgumentError
from ._fractalmm.errors import CollectiveError as CollectiveError
from ._fractalmm.formats.packing import Packed as Packed

operators: dict[str, _typing.Any]
targets: dict[str, str]

def get_num_threads() -> int: ...
def set_num_threads(threads: int | None) -> None: ...
{functions}
"""


Scheduler = Callable[[Operator, Any], Schedule]
Schedules = Mapping[tuple[Operator, Any], Schedule]
"""By operator and target."""
Progress = Callable[[int, int], object]


def package_files(
    name: str, operators: Mapping[str, Operator], targets: list[Cpu | Gpu], scheduler: Scheduler, progress: Progress
) -> dict[str, bytes]:
    """Every file of the package, by its path within it."""
    architectures = list(dict.fromkeys(cpu.machine for cpu in targets if isinstance(cpu, Cpu)))
    for architecture in architectures:
        toolchain.compiler(architecture)  # fail before the long part
    schedules = {(op, cpu): scheduler(op, cpu) for op in dict.fromkeys(operators.values()) for cpu in targets}
    variants, objects, gpu_variants, gpu_libraries = _compile(name, operators, schedules, progress)
    files, libraries = _python_files(operators), {}
    files[f"include/{name}.h"] = c_interface.header(name, operators).encode()
    for architecture in dict.fromkeys([*architectures, *[PORTABLE.machine] * bool(gpu_libraries)]):
        own = {op_name: [v for v in each if v.cpu.machine == architecture] for op_name, each in variants.items()}
        found = _cpu_libraries(name, architecture, own, objects) if architecture in architectures else {}
        if found:
            roles = zip(("support", "kernels"), found, strict=True)
            libraries[architecture] = {role: f"lib/{architecture}/{file}" for role, file in roles}
        has_gpus = architecture == PORTABLE.machine
        wrappers = c_interface.source(name, operators, own, gpu_variants if has_gpus else {}).encode()
        inputs = {**found, **toolchain.sources(*_LOADER), "wrappers.c": wrappers}
        found[f"lib{name}.so"] = toolchain.link_files(architecture, inputs, f"-Wl,-soname,lib{name}.so", "-ldl", "-s")
        found |= toolchain.openmp_library(architecture) if architecture in architectures else {}
        found |= gpu_libraries if has_gpus else {}
        files |= {f"lib/{architecture}/{file}": data for file, data in found.items()}
    manifest = {
        "format": package.FORMAT,
        "version": package.VERSION,
        "release": metadata.version("fractalmm"),
        "operators": {
            op_name: _record(op, variants[op_name], gpu_variants[op], schedules) for op_name, op in operators.items()
        },
        "libraries": libraries,
        "files": {path: package.digest_of(data) for path, data in files.items()},
    }
    return files | {
        package.MANIFEST: json.dumps({**manifest, "digest": package.digest_of(manifest)}, indent=1).encode()
    }


def _cpu_libraries(
    name: str, architecture: str, variants: Mapping[str, list[Variant]], objects: Mapping[str, bytes]
) -> dict[str, bytes]:
    """The support library and the kernels, by their files' names."""
    # Each object has a weak copy of TVM's float16 helpers. The linker keeps the first, which must run anywhere.
    ordered = sorted((v for each in variants.values() for v in each), key=lambda variant: len(variant.cpu.features))
    code = [objects[symbol] for symbol in dict.fromkeys(variant.symbol for variant in ordered)]
    # The loader knows a library by its name, so a new export in the old place needs a new one.
    kernels = f"lib{name}_kernels_{package.digest_of(b''.join(code))[:12]}.so"
    return {
        toolchain.support_soname(): toolchain.support_library(architecture),
        kernels: toolchain.link_kernels(architecture, code, f"-Wl,-soname,{kernels}", "-s"),
    }


def _compile(
    name: str, operators: Mapping[str, Operator], schedules: Schedules, progress: Progress
) -> tuple[dict[str, list[Variant]], dict[str, bytes], dict[Operator, list[GpuVariant]], dict[str, bytes]]:
    """Each operator's variants for CPUs, best first, with their object code; and those for GPUs, with their libraries.

    Equal operators share theirs.
    """

    def same_as_base(op: Operator, cpu: Cpu) -> bool:
        return cpu.adds_nothing_for(describe(op)) and schedules[op, cpu] == schedules.get((op, cpu.base))

    jobs = [(op, target) for op, target in schedules if isinstance(target, Gpu) or not same_as_base(op, target)]

    def build(number: int) -> tuple[Variant | GpuVariant, bytes]:
        (op, target), symbol = jobs[number], f"fractalmm_{name}_{number}"
        if isinstance(target, Gpu):
            library = (for_gpu := GpuBuild(op, target, schedules[op, target])).library()
            return for_gpu.variant(f"lib{name}_{target.architecture}_{package.digest_of(library)[:12]}.so"), library
        built = Build(op, target, schedules[op, target], symbol)
        return Variant(target, symbol, built.run_parameters), built.object_code()

    by_operator: dict[Operator, list[Variant]] = defaultdict(list)
    gpu_variants: dict[Operator, list[GpuVariant]] = defaultdict(list)
    objects, gpu_libraries = {}, {}
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))  # LLVM and nvcc run without the GIL
    try:
        progress(0, len(jobs))
        for number, (variant, code) in enumerate(pool.map(build, range(len(jobs)))):
            if isinstance(variant, Variant):
                by_operator[jobs[number][0]].append(variant)
                objects[variant.symbol] = code
            else:
                gpu_variants[jobs[number][0]].append(variant)
                gpu_libraries[variant.library] = code
            progress(number + 1, len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)
    return {op_name: by_operator[op] for op_name, op in operators.items()}, objects, gpu_variants, gpu_libraries


def _record(
    op: Operator, variants: list[Variant], gpu_variants: list[GpuVariant], schedules: Schedules
) -> dict[str, Any]:
    described = [
        {"target": v.cpu.name, "architecture": v.cpu.machine, "features": v.cpu.features, "symbol": v.symbol}
        for v in variants
    ]
    host = PORTABLE.machine
    for_gpus = [
        {"target": v.gpu.name, "architecture": host, "library": f"lib/{host}/{v.library}"} for v in gpu_variants
    ]
    record = {**package.record_of(op), "doc": docstring(op), "variants": described, "gpu_variants": for_gpus}
    if isinstance(op, AllGatherMatmul):
        for key, kind, default in (("gathering", Cpu, Gathering()), ("gpu_gathering", Gpu, GATHERING)):
            # It depends on the link between the ranks, so one that was tuned for any target serves all of its kind.
            found = (
                s.gathering for (other, target), s in schedules.items() if other == op and isinstance(target, kind)
            )
            record[key] = dataclasses.asdict(next((tuned for tuned in found if tuned != default), default))
    return record


def _python_files(operators: Mapping[str, Operator]) -> dict[str, bytes]:
    root = Path(errors.__file__).parent
    sources = [
        path for part in _RUNTIME for path in ([root / part] if "." in part else sorted((root / part).rglob("*.py")))
    ]
    init = _INIT.format(
        release=metadata.version("fractalmm"),
        listed=", ".join(operators),
        public=[*package.PUBLIC, *operators],
        functions="\n".join(f"{name} = _package.{name}" for name in operators),
    )
    stub = _STUB.format(functions="\n".join(_stub(name, op) for name, op in operators.items()))
    return {
        "__init__.py": init.encode(),
        "__init__.pyi": stub.encode(),
        "py.typed": b"",
        "_fractalmm/__init__.py": b'"""fractalmm\'s runtime, as it was when this package was exported."""\n',
        **{f"_fractalmm/{path.relative_to(root)}": path.read_bytes() for path in sources},
    }


def _stub(name: str, op: Operator) -> str:
    if isinstance(op, AllGatherMatmul):
        function = exported.all_gather_function(op, lambda device: (print, Gathering()))
    else:
        function = exported.weight_quant_function(op, lambda device: print)
    signature = re.sub(r"\b(typing\.)?Any\b", "_typing.Any", str(inspect.signature(function)))
    return f"def {name}{signature}:\n" + textwrap.indent(f'"""{docstring(op)}\n"""', "    ")
