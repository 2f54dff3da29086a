"""Opens an exported package, and gives its operators as functions."""

import ctypes
import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, CompileError, DeviceError, FormatError
from ..operators import KINDS, Operator
from ..runtime import cuda, native
from ..runtime.communicators.gathering import Gathering
from ..runtime.entry import Convention, Entry, Source
from ..runtime.known_answers import check_on_cpu, warn_of_stand_in
from ..runtime.machine import Machine, open_kernels, unfit
from .migrations import migrate

FORMAT = "fractalmm package"
VERSION = 3
MANIFEST = "manifest.json"
PUBLIC = ("ArgumentError", "CollectiveError", "Packed", "operators", "targets", "get_num_threads", "set_num_threads")
"""What an imported package has besides its operators."""


def digest_of(value: Any) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        kind, version = manifest["format"], manifest["version"]
    except (FileNotFoundError, NotADirectoryError) as error:
        raise FormatError(f"{folder} has no {MANIFEST}, so it is not an exported package.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(f"{path} is damaged, or not an exported package's. Export the package again.") from error
    if kind == FORMAT and isinstance(version, int) and version > VERSION:
        raise FormatError(
            f"{folder} has format version {version}, and this release reads up to {VERSION}. Upgrade fractalmm."
        )
    if manifest.pop("digest", None) != digest_of(manifest):
        raise FormatError(f"{path} is damaged or was edited. Export the package again.")
    migrate(manifest)
    return dict(manifest)


def operator_from(record: dict[str, Any]) -> Operator:
    return KINDS[record["kind"]](**record["signature"])


def verified(folder: Path, manifest: dict[str, Any], name: str) -> Path:
    path = folder / name
    with suppress(FileNotFoundError):
        if digest_of(path.read_bytes()) == manifest["files"][name]:
            return path
    raise FormatError(f"{path} is damaged or missing. Copy or export the package again.")


def _calling(variant: dict[str, Any]) -> tuple[Convention, Gathering]:
    return Convention(variant["arguments"], variant["gathers_in_place"]), Gathering(**variant["gathering"])


class PackagedKernel(Source):
    """One of a package's operators: its variants for this CPU, and those for GPUs, each best first."""

    def __init__(self, package: "Package", name: str, op: Operator, on_cpu: Any, gpus: list[dict[str, Any]]) -> None:
        super().__init__(op)
        self._package, self._name, self._on_cpu, self._gpus = package, name, on_cpu, gpus

    def serves(self, device: str) -> bool:
        return bool(self._on_cpu if device == "cpu" else self._gpus)

    def _find(self, op: Operator, device: str) -> Entry:
        if not self.serves(device):
            kind = device.partition(":")[0]
            raise ArgumentError(
                f"the arrays are on {device}, but {self._name} has no kernel for that. Export it for {kind!r}."
            )
        self.op.check_same(op)
        if device == "cpu":
            return self._first_sound_on_cpu()
        libraries = (
            cuda.GpuLibrary(ctypes.CDLL(str(self._package._verified(variant["library"]))), self.op, *_calling(variant))
            for variant in self._gpus
        )
        return cuda.first_sound(libraries, cuda.device(device))

    def _first_sound_on_cpu(self) -> Entry:
        assert self._package._library
        for variant in self._on_cpu:
            entry = Entry(self.op, self._package._library, variant["symbol"], *_calling(variant))
            try:
                check_on_cpu(entry, variant.get("checked_rows", ()))
            except MemoryError:
                raise
            except DeviceError as error:
                failure = DeviceError(f"the {variant['target']} kernel is wrong on this CPU: {error}")
                continue
            if variant is not self._on_cpu[0]:
                warn_of_stand_in(failure, variant["target"])
                self._package.targets[self._name] = variant["target"]
            return entry
        raise failure


def _load_carried(runtime: Path | None) -> None:
    assert runtime
    native.load(runtime, runtime.name)


class Package:
    """Each operator is an attribute. `operators` has their signatures, and `targets` what was chosen for each."""

    def __init__(
        self, path: str | os.PathLike[str], load_runtime: Callable[[Path | None], None] = _load_carried
    ) -> None:
        """`load_runtime` is given the package's copy of the native entry, if it has one."""
        self._folder = Path(path).expanduser().resolve()
        self._manifest = manifest = read_manifest(self._folder)
        self.operators = {name: operator_from(record) for name, record in manifest["operators"].items()}
        self.targets: dict[str, str] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        self._kernels: dict[str, PackagedKernel] = {}
        self._machine: Machine | None = None
        self._library = self._cpu_library()
        for name, op in self.operators.items():
            record = manifest["operators"][name]
            gpus = [variant for variant in record["gpu_variants"] if variant["architecture"] == Machine.architecture]
            if self._library is None and not gpus:
                others = (variant["architecture"] for variant in record["gpu_variants"])
                built_for = " and ".join(dict.fromkeys([*manifest["libraries"], *others]))
                raise CompileError(
                    f"{self._folder} is for {built_for}, and this machine is {Machine.architecture}. "
                    "Export it for both."
                )
            on_cpu = self._fitting(name, record["variants"]) if self._library else []
            self.targets[name] = (on_cpu or gpus)[0]["target"]
            self._kernels[name] = kernel = PackagedKernel(self, name, op, on_cpu, gpus)
            self._functions[name] = function = op.exported(kernel)
            function.__name__, function.__qualname__, function.__doc__ = name, name, record["doc"]
        runtime = manifest["runtimes"].get(Machine.architecture)
        load_runtime(runtime and self._verified(runtime))

    def _cpu_library(self) -> ctypes.CDLL | None:
        libraries = self._manifest["libraries"].get(Machine.architecture)
        if libraries is None:
            return None
        support, kernels = (self._verified(libraries[role]) for role in ("support", "kernels"))
        try:
            self._machine = Machine(support, support.name)
            return open_kernels(kernels)
        except OSError as error:
            raise CompileError(f"{self._folder} cannot be loaded here: {error}") from error

    def _verified(self, name: str) -> Path:
        return verified(self._folder, self._manifest, name)

    def _fitting(self, name: str, variants: list[dict[str, Any]]) -> list[dict[str, Any]]:
        assert self._machine
        own = [variant for variant in variants if variant["architecture"] == Machine.architecture]
        fitting = [variant for variant in own if not self._machine.lacks(Machine.architecture, variant["features"])]
        if not fitting:
            least = min(own, key=lambda variant: len(variant["features"]))
            way_out = "Export it for an older target too, such as 'portable'."
            raise unfit(name, least["target"], self._machine.lacks(Machine.architecture, least["features"]), way_out)
        return fitting

    def set_num_threads(self, threads: int | None) -> None:
        """How many threads a call may use. None means the cores that the calling thread may run on."""
        if self._machine:
            self._machine.set_num_threads(threads)

    def get_num_threads(self) -> int:
        return self._machine.get_num_threads() if self._machine else 1

    def __getattr__(self, name: str) -> Callable[..., Any]:
        functions = vars(self).get("_functions", {})
        if name not in functions:
            raise AttributeError(f"the package has no operator {name!r}. It has {', '.join(functions)}.")
        return functions[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._functions]
