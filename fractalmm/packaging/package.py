"""Opens an exported package, and gives its operators as functions."""

import ctypes
import dataclasses
import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, CompileError, FormatError
from ..operators import KINDS, Operator, WeightQuantMatmul, if_same
from ..operators.all_gather import Gathering
from ..runtime.cuda.kernel import GpuLibrary, first_sound
from ..runtime.exported import all_gather_function, weight_quant_function
from ..runtime.library import CpuEntry, Entry, open_kernels
from ..runtime.machine import Machine, unfit

FORMAT = "fractalmm package"
VERSION = 2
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
    if version == 1:  # its per_tensor kernels gather no scale
        for record in manifest["operators"].values():
            if record["signature"].get("mode") == "per_tensor":
                record["signature"]["local_scale"] = True
    return dict(manifest)


def operator_from(record: dict[str, Any]) -> Operator:
    return KINDS[record["kind"]](**record["signature"])


def record_of(op: Operator) -> dict[str, Any]:
    return {
        "kind": next(name for name, kind in KINDS.items() if isinstance(op, kind)),
        "signature": dataclasses.asdict(op),
    }


class PackagedKernel:
    """One of a package's operators, with the methods that front ends call on a compiled `Kernel`."""

    def __init__(
        self, name: str, record: dict[str, Any], on_cpu: CpuEntry | None, gpus: list[Callable[[], Path]]
    ) -> None:
        """`gpus` give the libraries, best first."""
        self.op, self._name, self._record, self._on_cpu, self._gpus = operator_from(record), name, record, on_cpu, gpus
        self._on_gpu = cache(self._first_sound)

    def _first_sound(self, device: str) -> tuple[GpuLibrary, Entry]:
        return first_sound((GpuLibrary(ctypes.CDLL(str(path())), self.op) for path in self._gpus), device)

    def serves(self, device: str) -> bool:
        return bool(self._on_cpu if device == "cpu" else self._gpus)

    def entry(self, op: Operator, device: str) -> Entry:
        if not self.serves(device):
            kind = device.partition(":")[0]
            raise ArgumentError(
                f"the arrays are on {device}, but {self._name} has no kernel for that. Export it for {kind!r}."
            )
        return if_same(self.op, op, self._on_cpu if device == "cpu" and self._on_cpu else self._on_gpu(device)[1])

    def prepared(self, op: Operator, device: str) -> tuple[Entry, Gathering]:
        return self.entry(op, device), Gathering(**self._record["gathering" if device == "cpu" else "gpu_gathering"])

    def workspace_size(self, rows: int, device: str) -> int:
        code = self._on_cpu if device == "cpu" else self._on_gpu(device)[0]
        return code.by_address.workspace_size(rows) if code and code.by_address else 0


class Package:
    """Each operator is an attribute. `operators` has their signatures, and `targets` what was chosen for each."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = Path(path).expanduser().resolve()
        self._manifest = manifest = read_manifest(self._folder)
        self.operators = {name: operator_from(record) for name, record in manifest["operators"].items()}
        self.targets: dict[str, str] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        self._kernels: dict[str, PackagedKernel] = {}
        self._machine: Machine | None = None
        library = self._cpu_library()
        for name, op in self.operators.items():
            record = manifest["operators"][name]
            gpus = [v for v in record.get("gpu_variants", []) if v["architecture"] == Machine.architecture]
            if library is None and not gpus:
                others = (variant["architecture"] for variant in record.get("gpu_variants", []))
                built_for = " and ".join(dict.fromkeys([*manifest["libraries"], *others]))
                raise CompileError(
                    f"{self._folder} is for {built_for}, and this machine is {Machine.architecture}. "
                    "Export it for both."
                )
            variant = self._best_variant(name, record["variants"]) if library else gpus[0]
            self.targets[name] = variant["target"]
            on_cpu = CpuEntry(library, variant["symbol"], not isinstance(op, WeightQuantMatmul)) if library else None
            libraries: list[Callable[[], Path]] = [partial(self._verified, each["library"]) for each in gpus]
            self._kernels[name] = PackagedKernel(name, record, on_cpu, libraries)
            self._functions[name] = _function(name, self._kernels[name], record["doc"])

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
        path = self._folder / name
        with suppress(FileNotFoundError):
            if digest_of(path.read_bytes()) == self._manifest["files"][name]:
                return path
        raise FormatError(f"{path} is damaged or missing. Copy or export the package again.")

    def _best_variant(self, name: str, variants: list[dict[str, Any]]) -> dict[str, Any]:
        assert self._machine
        native = [variant for variant in variants if variant["architecture"] == Machine.architecture]
        fitting = [variant for variant in native if not self._machine.lacks(Machine.architecture, variant["features"])]
        if not fitting:
            least = min(native, key=lambda variant: len(variant["features"]))
            way_out = "Export it for an older target too, such as 'portable'."
            raise unfit(name, least["target"], self._machine.lacks(Machine.architecture, least["features"]), way_out)
        return fitting[0]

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


def _function(name: str, kernel: PackagedKernel, doc: str) -> Callable[..., Any]:
    op = kernel.op
    if isinstance(op, WeightQuantMatmul):
        function = weight_quant_function(op, partial(kernel.entry, op))
    else:
        function = all_gather_function(op, partial(kernel.prepared, op))
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def load(path: str | os.PathLike[str]) -> Package:
    """Opens an exported package by its path. It runs the package's compiled code, but none of its Python."""
    return Package(path)
