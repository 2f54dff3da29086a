"""`compile`, and the kernels that it gives: built or found in the cache. A cached CPU kernel needs no TVM."""

import platform
from collections.abc import Iterator
from ctypes import CDLL
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from .. import checks
from ..errors import ArgumentError, DeviceError
from ..formats.files import PathLike
from ..operators import KINDS, Operator
from ..runtime.communicators.gathering import Gathering
from ..runtime.cuda import GpuLibrary, first_sound
from ..runtime.entry import Convention, Entry, Source
from ..runtime.known_answers import check_on_cpu, warn_of_stand_in
from ..runtime.machine import UNPROVEN, open_kernels, unfit
from . import cache as library_cache
from .host import building_runtime, gpu_named, is_gpu, load_runtime, resolve_target, this_machine

if TYPE_CHECKING:
    from ..codegen.build import Build
    from ..schedules.settings import Schedule
    from ..targets import Gpu

STAGES = ("te", "tir", "llvm", "asm", "cuda", "sass")


class Kernel(Source):
    """An operator compiled for a target, for any number of rows. It takes what the operator's function takes."""

    _build: Any
    _stages: tuple[str, ...]

    def __init__(self, op: Operator, target: str) -> None:
        super().__init__(op)
        self._target = target

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.op.call(self, *arguments, **options)

    def _find(self, op: Operator, device: str) -> Entry:
        if is_gpu(device) != is_gpu(self._target):
            raise ArgumentError(
                f"the arrays are on {device}, but the kernel is for {self._target}. "
                f"Move them, or compile it with target={device.partition(':')[0]!r}."
            )
        self.op.check_same(op)
        return self._load(device)

    def _load(self, device: str) -> Entry:
        raise NotImplementedError

    @property
    def target(self) -> str:
        """The instruction set, by name even if "cpu" or "cuda" was asked for."""
        return self._build.target.name

    @property
    def schedule(self) -> Schedule:
        return self._build.schedule

    @property
    def te(self) -> Any:
        """A `tvm.IRModule` with a function for each stage of the TE, before it is scheduled."""
        return self._build.te

    @property
    def tir(self) -> Any:
        """A `tvm.IRModule` of what is compiled. For a GPU it has both the host's functions and the device's."""
        return self._build.tir

    def source(self, stage: str = "tir") -> str:
        """The kernel as "te" (before scheduling) or "tir"; "llvm" or "asm" for a CPU, "cuda" or "sass" for a GPU."""
        stage = checks.choice("stage", stage, self._stages)
        return str(getattr(self, stage).script()) if stage in STAGES[:2] else self._build.source(stage)

    def __repr__(self) -> str:
        return f"Kernel({self.op}, target={self._target!r})"


class _ForeignTarget(Exception):
    """The kernel is for another machine than this one."""


class _CpuKernel(Kernel):
    _stages = STAGES[:4]

    def __init__(self, op: Operator, target: str, schedule: Schedule | None) -> None:
        super().__init__(op, target)
        self._schedule, machine = schedule, this_machine()
        tilings = schedule and schedule.tilings
        key = op, target, tilings, machine.architecture, sorted(machine.features), platform.libc_ver()
        self._key, self._library = key, cast(CDLL | None, None)
        try:
            self._library = library_cache.load(key, self._link, open_kernels)
        except _ForeignTarget:
            _ = self._build.llvm  # it cannot run here, but it is compiled all the same

    @cached_property
    def _build(self) -> Build:
        from ..codegen.build import Build
        from ..targets import resolve

        return Build(self.op, resolve(self._target, this_machine().features), self._schedule)

    def _lacking(self) -> list[str]:
        return this_machine().lacks(self._build.target.machine, self._build.target.features)

    def _link(self) -> bytes:
        with building_runtime():
            if self._lacking():
                raise _ForeignTarget
            return self._build.library()

    def _load(self, device: str) -> Entry:
        if self._library is None:
            raise unfit("this kernel", self._target, self._lacking(), "Compile it with target='cpu' to run it here.")
        load_runtime()
        gathering = self._schedule.gathering if self._schedule else Gathering()
        entry = Entry(self.op, self._library, "kernel", Convention.of(self.op), gathering)
        if UNPROVEN.isdisjoint(this_machine().features):
            return entry
        try:
            library_cache.once(("answers", self._key), lambda: check_on_cpu(entry, self._build.checked_rows))
        except MemoryError:
            raise
        except DeviceError as error:
            return self._from_base(DeviceError(f"the {self.target} kernel is wrong on this CPU: {error}"))
        return entry

    def _from_base(self, failure: DeviceError) -> Entry:
        """The kernel of the next target down, whose target and source become this one's."""
        if not (base := self._build.target.base):
            raise failure
        other = _CpuKernel(self.op, base.name, None)
        entry = other._load("cpu")
        self._build = other._build
        warn_of_stand_in(failure, self.target)
        return entry


class _GpuKernel(Kernel):
    _stages = (*STAGES[:2], *STAGES[4:])

    def __init__(self, op: Operator, target: str, schedule: Schedule | None) -> None:
        from ..codegen.cuda.build import GpuBuild

        super().__init__(op, target)
        self._build = build = GpuBuild(op, cast("Gpu", resolve_target(target)), schedule)
        key = op, build.target, build.schedule.tilings, platform.machine(), platform.libc_ver()
        library = library_cache.load(key, build.library, lambda path: CDLL(str(path)))
        self._library = GpuLibrary(library, op, Convention.of(op), build.schedule.gathering)

    def _load(self, device: str) -> Entry:
        """If another kernel takes this one's place, its target and source become this one's."""
        gpu, tried = gpu_named(device), [self]

        def libraries() -> Iterator[GpuLibrary]:
            yield self._library
            if self._library.target.endswith("a") and self._library.fits(gpu):
                tried.append(_GpuKernel(self.op, self._library.target.removesuffix("a"), None))
                yield tried[-1]._library

        entry = first_sound(libraries(), gpu)
        self._build = tried[-1]._build
        return entry


def check_operator(argument: str, op: object) -> None:
    if not isinstance(op, Operator):
        kinds = " or ".join(kind.__name__ for kind in KINDS.values())
        raise ArgumentError(f"{argument} is a {type(op).__name__}, but must be a {kinds}.")


def compile(
    op: Operator, target: str = "cpu", database: PathLike | None = None, *, schedule: Schedule | None = None
) -> Any:
    """Compiles an operator, or loads it from the cache.

    Args:
        op: An operator, such as a `WeightQuantMatmul`.
        target: An instruction set. "cpu" and "cuda" are the best that this machine runs.
        database: A folder that `tune` has written.
        schedule: A `Schedule` of your own, in place of the default and of a database's.

    Returns:
        A `Kernel`.
    """
    check_operator("op", op)
    if schedule is not None:
        from ..schedules.settings import Schedule

        if not isinstance(schedule, Schedule):
            raise ArgumentError(
                f"schedule is a {type(schedule).__name__}, but must be a Schedule. Wrap a tiling: Schedule((tiling,))."
            )
        if not op.is_tunable:
            raise ArgumentError(f"schedule is given, but a {type(op).__name__} has no settings. Drop it.")
    if database is not None and op.is_tunable:
        from ..tuning.database import Database
        from ..tuning.lookup import schedule_here

        if schedule is not None:
            raise ArgumentError("database and schedule are both given. Pass one of them.")
        schedule = schedule_here(Database(database).choices(), op, target)
    return (_GpuKernel if is_gpu(target) else _CpuKernel)(op, target, schedule)
