"""An operator's code for one target: built or found in the cache, and loaded. A cached CPU kernel needs no TVM."""

import platform
from collections.abc import Iterator
from ctypes import CDLL
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..codegen import toolchain
from ..errors import CompileError
from ..operators import AllGatherMatmul, Operator
from ..operators.all_gather import Gathering
from ..runtime.cuda import driver
from ..runtime.cuda.kernel import GpuLibrary, first_sound
from ..runtime.library import ByAddress, CpuEntry, Entry, open_kernels
from ..runtime.machine import Machine, unfit
from . import cache as library_cache

if TYPE_CHECKING:
    from ..codegen.build import Build
    from ..schedules.settings import Schedule
    from ..targets import Cpu, Gpu

STAGES = ("te", "tir", "llvm", "asm", "cuda", "sass")


@cache
def this_machine() -> Machine:
    def opener(path: Path) -> Machine:
        return Machine(path, toolchain.support_soname())

    host = platform.machine()
    return library_cache.load(("support", host, platform.libc_ver()), partial(toolchain.support_library, host), opener)


def resolve_target(target: str) -> Cpu | Gpu:
    """ "cpu" and "cuda" are the best that this machine runs."""
    from ..targets import GPUS, resolve

    if target != "cuda":
        return GPUS[target] if is_gpu(target) and target in GPUS else resolve(target, this_machine().features)
    return best_gpu(driver.current_device())


def best_gpu(device: driver.Device) -> Gpu:
    from ..targets import GPUS

    check_supported(device)
    return next(gpu for gpu in GPUS.values() if device.runs(gpu.name) and gpu.shared_bytes <= device.shared_bytes)


def check_supported(device: driver.Device) -> None:
    if not device.runs("cuda:sm_80"):
        raise CompileError(
            f"{device.name} is sm_{device.capability}, but CUDA kernels need sm_80 or later. Use the CPU."
        )


def is_gpu(target: object) -> bool:
    return isinstance(target, str) and target.startswith("cuda")


class _ForeignTarget(Exception):
    """The kernel is for another machine than this one."""


class CpuCode:
    stages = STAGES[:4]

    def __init__(self, op: Operator, target: str, schedule: Schedule | None) -> None:
        self._op, self._target, self._schedule, machine = op, target, schedule, this_machine()
        self.gathering = schedule.gathering if schedule else Gathering()
        tilings = schedule and schedule.tilings
        key = op, target, tilings, machine.architecture, sorted(machine.features), platform.libc_ver()
        self._entry: CpuEntry | None = None
        try:
            library = library_cache.load(key, self._library, open_kernels)
            self._entry = CpuEntry(library, "kernel", isinstance(op, AllGatherMatmul))
            self.by_address = cast(ByAddress, self._entry.by_address)
        except _ForeignTarget:
            _ = self.build.llvm  # it cannot run here, but it is compiled all the same

    @cached_property
    def build(self) -> Build:
        from ..codegen.build import Build
        from ..targets import resolve

        return Build(self._op, resolve(self._target, this_machine().features), self._schedule)

    def _lacking(self) -> list[str]:
        return this_machine().lacks(self.build.target.machine, self.build.target.features)

    def _library(self) -> bytes:
        if self._lacking():
            raise _ForeignTarget
        return self.build.library()

    def entry(self, device: str) -> Entry:
        if self._entry is None:
            raise unfit("this kernel", self._target, self._lacking(), "Compile it with target='cpu' to run it here.")
        return self._entry

    def workspace_size(self, rows: int, device: str) -> int:
        return self.by_address.workspace_size(rows)


class GpuCode:
    stages = (*STAGES[:2], *STAGES[4:])

    def __init__(self, op: Operator, target: str, schedule: Schedule | None) -> None:
        from ..codegen.cuda.build import GpuBuild

        self._op, self.build = op, GpuBuild(op, cast("Gpu", resolve_target(target)), schedule)
        self.gathering, self._chosen = self.build.schedule.gathering, dict[str, tuple[GpuLibrary, Entry]]()
        key = op, self.build.target, self.build.schedule.tilings, platform.machine(), platform.libc_ver()
        self.library = GpuLibrary(library_cache.load(key, self.build.library, lambda path: CDLL(str(path))), op)

    def _sound(self, device: str) -> tuple[GpuLibrary, Entry]:
        """If another kernel takes this one's place, `build` becomes that one's."""

        def libraries() -> Iterator[GpuLibrary]:
            yield self.library
            if self.library.target.endswith("a") and self.library.fits(driver.device_named(device)):
                tried.append(GpuCode(self._op, self.library.target.removesuffix("a"), None))
                yield tried[-1].library

        if device not in self._chosen:
            tried = [self]
            self._chosen[device] = first_sound(libraries(), device)
            self.build = tried[-1].build
        return self._chosen[device]

    def entry(self, device: str) -> Entry:
        return self._sound(device)[1]

    def workspace_size(self, rows: int, device: str) -> int:
        return self._sound(device)[0].by_address.workspace_size(rows)
