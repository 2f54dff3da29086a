"""This machine: its CPU and GPUs, and the two libraries of our own C that every kernel needs."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..codegen import toolchain
from ..codegen.background import Background
from ..errors import CompileError
from ..runtime import cuda, native
from ..runtime.machine import Machine
from . import cache as library_cache

if TYPE_CHECKING:
    from ..targets import Cpu, Gpu


@cache
def this_machine() -> Machine:
    def opener(path: Path) -> Machine:
        return Machine(path, toolchain.support_soname())

    host = platform.machine()
    return library_cache.load(("support", host, platform.libc_ver()), partial(toolchain.support_library, host), opener)


def load_runtime(carried: Path | None = None) -> None:
    """The native entry. A package's copy serves if it is of the same sources, and then no compiler is needed."""
    if native.is_loaded:
        return
    opener = partial(native.load, soname=toolchain.runtime_soname())
    if carried and carried.name == toolchain.runtime_soname():
        opener(carried)
    else:
        _with_runtime(opener)


def _with_runtime(opener: Callable[[Path], None]) -> None:
    host = platform.machine()
    library_cache.load(("runtime", host, platform.libc_ver()), partial(toolchain.runtime_library, host), opener)


@contextmanager
def building_runtime() -> Iterator[None]:
    """Has gcc build the native entry meanwhile, if the cache lacks it. `load_runtime` reports any failure."""
    with Background() as background:
        if not native.is_loaded:
            background.start(lambda: _with_runtime(lambda path: None))
        yield


native.ensure_loaded = load_runtime


def gpu_named(name: str = "cuda") -> cuda.Device:
    load_runtime()
    return cuda.device(name)


def resolve_target(target: str) -> Cpu | Gpu:
    """ "cpu" and "cuda" are the best that this machine runs."""
    from ..targets import GPUS, resolve

    if target != "cuda":
        return GPUS[target] if is_gpu(target) and target in GPUS else resolve(target, this_machine().features)
    return best_gpu(gpu_named())


def best_gpu(device: cuda.Device) -> Gpu:
    from ..targets import GPUS

    check_supported(device)
    return next(gpu for gpu in GPUS.values() if device.runs(gpu.name) and gpu.shared_bytes <= device.shared_bytes)


def check_supported(device: cuda.Device) -> None:
    if not device.runs("cuda:sm_80"):
        raise CompileError(
            f"{device.name} is sm_{device.capability}, but CUDA kernels need sm_80 or later. Use the CPU."
        )


def is_gpu(target: object) -> bool:
    return isinstance(target, str) and target.startswith("cuda")
