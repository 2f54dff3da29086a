"""Where the front ends get their kernels: from the packages that `use` names, or else from the compiler."""

import os
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import util
from pathlib import Path
from typing import Any

from .. import checks
from ..errors import ArgumentError, CompileError
from ..formats.files import PathLike
from ..operators import Operator, named
from ..runtime.entry import Entry, Source
from ..runtime.machine import MAX_THREADS
from .compiler import compile
from .host import best_gpu, gpu_named, load_runtime, this_machine
from .package import MANIFEST, Package, read_manifest, verified


@dataclass
class _Settings:
    packages: tuple[Package, ...] = ()
    database: str | None = None
    threads: int | None = None


_settings = _Settings()
_used: dict[Operator, None] = {}


class _NeedsCompiler(CompileError):
    """The package is of another release, so it does not carry this one's native entry."""


def _opened(folder: Path) -> Package:
    def load_or_explain(carried: Path | None) -> None:
        try:
            load_runtime(carried)
        except CompileError as error:
            raise _NeedsCompiler(f"{folder} is from another release, so export it again, or: {error}") from error

    return Package(folder, load_or_explain)


def load(path: PathLike) -> Any:
    """Opens the exported package in the folder `path`, and runs its compiled code.

    It runs none of its Python, unless the package is from another release and this machine has no C compiler.
    """
    folder = Path(path).expanduser().resolve()
    with suppress(_NeedsCompiler):
        return _opened(folder)
    manifest = read_manifest(folder)
    files = {name: verified(folder, manifest, name) for name in manifest["files"] if name.endswith(".py")}
    spec = util.spec_from_file_location(f"{folder.name}_{uuid.uuid4().hex}", files["__init__.py"])
    assert spec and spec.loader
    sys.modules[spec.name] = module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def use(*sources: PathLike) -> None:
    """Chooses where every function, layer and compiled graph in this process takes its kernels from.

    Each call replaces the last, so `use()` undoes it.

    Args:
        sources: The folders of exported packages, and of at most one tuning database. The first package that has an
            operator serves it. Any other operator is compiled, with what the database has for it.
    """
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            raise ArgumentError(f"a source is a {type(source).__name__}, but must be a folder's path.")
    folders = [Path(source).expanduser().resolve() for source in sources]
    packages = tuple(_opened(folder) for folder in folders if (folder / MANIFEST).exists())
    databases = [_database(folder) for folder in folders if not (folder / MANIFEST).exists()]
    if len(databases) > 1:
        raise ArgumentError(f"{databases[0]} and {databases[1]} are both tuning databases. Pass only one.")
    for package in packages if _settings.threads else ():
        package.set_num_threads(_settings.threads)
    _settings.packages, _settings.database = packages, next(iter(databases), None)
    forget_kernels()


def used_operators() -> dict[str, Operator]:
    """The operators that this process has run through functions, layers and graphs, in a form for `tune` and `export`.

    Run a model once, and these are the kernels that it needs. Each is named by its kind and its weight's shape.
    """
    return named((op.kind, op) for op in list(_used))


def _database(folder: Path) -> str:
    if not any(folder.glob("*.jsonl")):
        raise ArgumentError(f"{folder} is neither an exported package nor a tuning database. Pass one's folder.")
    return str(folder)


def kernel_for(op: Operator, device: str, database: str | None) -> Any:
    """The best kernel for arrays on `device`. A call that names its own database takes nothing from `use`."""
    packages = () if database else _settings.packages
    for package in packages:
        for kernel in package._kernels.values():
            if kernel.op == op and kernel.serves(device):
                return kernel
    try:
        target = device if device == "cpu" else best_gpu(gpu_named(device)).name
        return compile(op, target, database or _settings.database)
    except (CompileError, ImportError) as error:
        if not packages:
            raise
        raise CompileError(
            f"no package in use has {op} for {device}, and it cannot be compiled here: {error} "
            f"Add it to OPS, and run `fractalmm compile OPS -o {packages[0]._folder} -t {device.partition(':')[0]}`."
        ) from error


class _FrontEnds(Source):
    def __init__(self, database: str | None) -> None:
        super().__init__(scope=None if database else "")
        self._database = database

    def _find(self, op: Operator, device: str) -> Entry:
        entry = kernel_for(op, device, self._database).entry(op, device)
        _used[op] = None
        return entry


IN_USE = _FrontEnds(None)
"""Every front end's source. PyTorch's native op knows it by its empty scope."""
_by_database: dict[str, Source] = {}


def source_with(database: PathLike) -> Source:
    path = os.path.abspath(os.path.expanduser(database))
    return _by_database.get(path) or _by_database.setdefault(path, _FrontEnds(path))


@cache
def has_cpu_kernel(op: Operator) -> bool:
    """For an operator that NumPy can stand in for, where there is no compiler."""
    with suppress(CompileError, ImportError):
        return bool(IN_USE.entry(op, "cpu"))
    return False


def forget_kernels() -> None:
    """Has each front end's next call look for its kernel again."""
    _by_database.clear()
    has_cpu_kernel.cache_clear()
    IN_USE.forget()


def set_num_threads(threads: int | None) -> None:
    """Sets how many `threads` a call may use. None, the default, is the cores that the calling thread may run on."""
    _settings.threads = None if threads is None else checks.integer("threads", threads, 1, MAX_THREADS)
    for package in _settings.packages:
        package.set_num_threads(threads)
    # Without a compiler, the packages' kernels are the only ones that can run.
    with suppress(*[CompileError] * bool(_settings.packages)):
        this_machine().set_num_threads(threads)


def get_num_threads() -> int:
    """How many threads a call may use."""
    on_cpu = (package for package in _settings.packages if package._machine)
    return (next(on_cpu, None) or this_machine()).get_num_threads()
