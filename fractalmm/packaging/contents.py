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
from ..codegen import toolchain
from ..codegen.build import Build
from ..codegen.cuda.build import GpuBuild
from ..ir.matmul import Matmul
from ..operators import Operator
from ..runtime.communicators.gathering import Gathering
from ..runtime.entry import Convention, Source
from ..schedules.cuda.defaults import GATHERING
from ..schedules.settings import Schedule
from ..targets import PORTABLE, Cpu, Gpu
from . import c_interface, package
from .c_interface import CpuVariant, GpuVariant

_RUNTIME = (
    *("errors.py", "checks.py", "reference.py", "intervals.py", "formats", "operators", "runtime"),
    *("packaging/__init__.py", "packaging/package.py", "packaging/migrations.py"),
)
"""The part of fractalmm that is copied into each package."""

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
Variants = dict[Operator, list[CpuVariant | GpuVariant]]
"""Best first."""
Progress = Callable[[int, int], object]


def package_files(
    name: str, operators: Mapping[str, Operator], targets: list[Cpu | Gpu], scheduler: Scheduler, progress: Progress
) -> dict[str, bytes]:
    """Every file of the package, by its path within it."""
    architectures = list(dict.fromkeys(cpu.machine for cpu in targets if isinstance(cpu, Cpu)))
    for architecture in architectures:
        toolchain.compiler(architecture)  # fail before the long part
    schedules = {(op, cpu): scheduler(op, cpu) for op in dict.fromkeys(operators.values()) for cpu in targets}
    variants, code = compile_variants(name, schedules, progress)
    files, libraries, runtimes = _python_files(operators), {}, {}
    files[f"include/{name}.h"] = c_interface.header(name, operators).encode()
    for architecture in dict.fromkeys(map(architecture_of, targets)):
        own = {op: [v for v in each if architecture_of(v.target) == architecture] for op, each in variants.items()}
        found = _cpu_libraries(name, architecture, own, code) if architecture in architectures else {}
        if found:
            roles = zip(("support", "kernels"), found, strict=True)
            libraries[architecture] = {role: f"lib/{architecture}/{file}" for role, file in roles}
        wrappers = c_interface.source(name, operators, own).encode()
        found[f"lib{name}.so"] = toolchain.link_interface(architecture, f"lib{name}.so", wrappers, found)
        found[toolchain.runtime_soname()] = toolchain.runtime_library(architecture)
        runtimes[architecture] = f"lib/{architecture}/{toolchain.runtime_soname()}"
        found |= toolchain.openmp_library(architecture) if architecture in architectures else {}
        found |= {v.library: code[v.library] for each in own.values() for v in each if isinstance(v, GpuVariant)}
        files |= {f"lib/{architecture}/{file}": data for file, data in found.items()}
    manifest = {
        "format": package.FORMAT,
        "version": package.VERSION,
        "release": metadata.version("fractalmm"),
        "operators": {op_name: _record(op, variants[op], schedules) for op_name, op in operators.items()},
        "libraries": libraries,
        "runtimes": runtimes,
        "files": {path: package.digest_of(data) for path, data in files.items()},
    }
    return files | {
        package.MANIFEST: json.dumps({**manifest, "digest": package.digest_of(manifest)}, indent=1).encode()
    }


def architecture_of(target: Cpu | Gpu) -> str:
    """A GPU's host code is for this machine's."""
    return (target if isinstance(target, Cpu) else PORTABLE).machine


def cpu_objects(variants: Variants, objects: Mapping[str, bytes]) -> list[bytes]:
    """In the order to link them in."""
    # Each object has a weak copy of TVM's float16 helpers. The linker keeps the first, which must run anywhere.
    for_cpus = [variant for each in variants.values() for variant in each if isinstance(variant, CpuVariant)]
    return [objects[variant.symbol] for variant in sorted(for_cpus, key=lambda variant: len(variant.target.features))]


def _cpu_libraries(name: str, architecture: str, variants: Variants, objects: Mapping[str, bytes]) -> dict[str, bytes]:
    """The support library and the kernels, by their files' names."""
    code = cpu_objects(variants, objects)
    # The loader knows a library by its name, so a new export in the old place needs a new one.
    kernels = f"lib{name}_kernels_{package.digest_of(b''.join(code))[:12]}.so"
    return {
        toolchain.support_soname(): toolchain.support_library(architecture),
        kernels: toolchain.link_kernels(architecture, code, f"-Wl,-soname,{kernels}", "-s"),
    }


def compile_variants(
    name: str, schedules: Schedules, progress: Progress, link_in: bool = False
) -> tuple[Variants, dict[str, bytes]]:
    """Each operator's variants; and each CPU's object code by its symbol, and each GPU's library by its name.

    With `link_in`, a GPU's is object code too.
    """

    def same_as_base(op: Operator, cpu: Cpu) -> bool:
        computation = op.computation()
        no_gain = cpu.adds_nothing_for(computation) if isinstance(computation, Matmul) else cpu.base is not None
        return no_gain and schedules[op, cpu] == schedules.get((op, cpu.base))

    jobs = [(op, target) for op, target in schedules if isinstance(target, Gpu) or not same_as_base(op, target)]

    def build(number: int) -> tuple[CpuVariant | GpuVariant, str, bytes]:
        (op, target), symbol = jobs[number], f"fractalmm_{name}_{number}"
        if isinstance(target, Cpu):
            code = (on_cpu := Build(op, target, schedules[op, target], symbol)).object_code()
            return CpuVariant(target, symbol, on_cpu.checked_rows), symbol, code
        if link_in:
            code = (built := GpuBuild(op, target, schedules[op, target], symbol)).object_code()
            return GpuVariant(target, symbol, built.description(), is_linked_in=True), symbol, code
        library = (built := GpuBuild(op, target, schedules[op, target])).library()
        file = f"lib{name}_{target.architecture}_{package.digest_of(library)[:12]}.so"
        return GpuVariant(target, file, built.description()), file, library

    variants: Variants = defaultdict(list)
    code, pool = {}, ThreadPoolExecutor(len(os.sched_getaffinity(0)))  # LLVM and nvcc run without the GIL
    try:
        progress(0, len(jobs))
        for number, (variant, label, data) in enumerate(pool.map(build, range(len(jobs)))):
            variants[jobs[number][0]].append(variant)
            code[label] = data
            progress(number + 1, len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)
    return variants, code


def _record(op: Operator, variants: list[CpuVariant | GpuVariant], schedules: Schedules) -> dict[str, Any]:
    def described(target: Cpu | Gpu, **own: Any) -> dict[str, Any]:
        # How rows travel depends on the link between the ranks, so what was tuned for a target serves all of its kind.
        default = Gathering() if isinstance(target, Cpu) else GATHERING
        found = (s.gathering for (other, each), s in schedules.items() if other == op and type(each) is type(target))
        gathering = dataclasses.asdict(next((tuned for tuned in found if tuned != default), default))
        calling = Convention.of(op)._asdict() | {"gathering": gathering}
        return {"target": target.name, "architecture": architecture_of(target), **own, **calling}

    cpus = [
        described(v.target, features=v.target.features, symbol=v.symbol, checked_rows=v.checked_rows)
        for v in variants
        if type(v) is CpuVariant
    ]
    folder = f"lib/{PORTABLE.machine}"
    gpus = [described(v.target, library=f"{folder}/{v.library}") for v in variants if type(v) is GpuVariant]
    return {**op.record(), "doc": op.docstring(), "variants": cpus, "gpu_variants": gpus}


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
    function = op.exported(Source(op))
    signature = re.sub(r"\b(typing\.)?Any\b", "_typing.Any", str(inspect.signature(function)))
    return f"def {name}{signature}:\n" + textwrap.indent(f'"""{op.docstring()}\n"""', "    ")
