"""`compile`, and the kernels that it gives. TVM is imported only when something has to be built."""

import platform
from collections.abc import Iterator
from ctypes import CDLL
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from . import checks
from .codegen import cache as library_cache
from .codegen import toolchain
from .errors import ArgumentError, CompileError
from .files import PathLike
from .formats.weights import QuantizedWeight
from .runtime.all_gather import AllGatherCaller
from .runtime.cuda import driver
from .runtime.cuda.kernel import GpuLibrary, first_sound
from .runtime.library import ByAddress, Entry, entry_point, open_kernels
from .runtime.machine import Machine, unfit
from .runtime.weight_quant import WeightQuantCaller
from .signatures import AllGatherMatmul, Operator, WeightQuantMatmul, if_same
from .signatures.all_gather import Gathering

if TYPE_CHECKING:
    from .codegen.build import Build
    from .schedules.settings import Schedule
    from .targets import Cpu, Gpu

STAGES = ("te", "tir", "llvm", "asm", "cuda", "sass")


@cache
def this_machine() -> Machine:
    def opener(path: Path) -> Machine:
        return Machine(path, toolchain.support_soname())

    host = platform.machine()
    return library_cache.load(("support", host, platform.libc_ver()), partial(toolchain.support_library, host), opener)


def resolve_target(target: str) -> "Cpu | Gpu":
    """ "cpu" and "cuda" are the best that this machine runs."""
    from .targets import GPUS, resolve

    if target != "cuda":
        return GPUS[target] if _is_gpu(target) and target in GPUS else resolve(target, this_machine().features)
    return best_gpu(driver.current_device())


def best_gpu(device: driver.Device) -> "Gpu":
    from .targets import GPUS

    for gpu in GPUS.values():
        if device.runs(gpu.name) and gpu.shared_bytes <= device.shared_bytes:
            return gpu
    raise CompileError(f"{device.name} is sm_{device.capability}, but CUDA kernels need sm_80 or later. Use the CPU.")


def _is_gpu(target: object) -> bool:
    return isinstance(target, str) and target.startswith("cuda")


class _ForeignTarget(Exception):
    """The kernel is for another machine than this one."""


class _CpuCode:
    stages = STAGES[:4]

    def __init__(self, op: Operator, target: str, schedule: "Schedule | None") -> None:
        self._op, self._target, self._schedule, machine = op, target, schedule, this_machine()
        self.gathering = schedule.gathering if schedule else Gathering()
        tilings = schedule and schedule.tilings
        key = op, target, tilings, machine.architecture, sorted(machine.features), platform.libc_ver()
        self._entry: Entry | None = None
        try:
            library = library_cache.load(key, self._library, open_kernels)
            self._entry = entry_point(library, "kernel")
            self.by_address = ByAddress(library, isinstance(op, AllGatherMatmul))
        except _ForeignTarget:
            self.build.llvm()  # it cannot run here, but it is compiled all the same

    @cached_property
    def build(self) -> "Build":
        from .codegen.build import Build
        from .targets import resolve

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

    def entry_within(self, workspace: int, device: str) -> Entry:
        return lambda *arguments: self.by_address.run(arguments, workspace)


class _GpuCode:
    stages = (*STAGES[:2], *STAGES[4:])

    def __init__(self, op: Operator, target: str, schedule: "Schedule | None") -> None:
        from .codegen.cuda.build import GpuBuild

        self._op, self.build = op, GpuBuild(op, cast("Gpu", resolve_target(target)), schedule)
        self.gathering, self._chosen = self.build.schedule.gathering, dict[str, tuple[GpuLibrary, Entry]]()
        key = op, self.build.target, self.build.schedule.tilings, platform.machine(), platform.libc_ver()
        self.library = GpuLibrary(library_cache.load(key, self.build.library, lambda path: CDLL(str(path))), op)

    def _sound(self, device: str) -> tuple[GpuLibrary, Entry]:
        def libraries() -> Iterator[GpuLibrary]:
            yield self.library
            if self.build.target.warpgroups and self.library.fits(driver.device_named(device)):
                yield _GpuCode(self._op, self.library.target.removesuffix("a"), None).library

        if device not in self._chosen:
            self._chosen[device] = first_sound(libraries(), device)
        return self._chosen[device]

    def entry(self, device: str) -> Entry:
        return self._sound(device)[1]

    def workspace_size(self, rows: int, device: str) -> int:
        return self._sound(device)[0].by_address.workspace_size(rows)

    def entry_within(self, workspace: int, device: str) -> Entry:
        return partial(self.entry(device), workspace=workspace)


class Kernel:
    """An operator compiled for a target, for any number of rows."""

    op: Any

    def __init__(self, op: Operator, target: str, schedule: "Schedule | None") -> None:
        self.op, self._target = op, target
        self.code = _GpuCode(op, target, schedule) if _is_gpu(target) else _CpuCode(op, target, schedule)

    def entry(self, op: Operator, device: str) -> Entry:
        """The compiled function, for arguments on `device` that belong to `op`."""
        if _is_gpu(device) != _is_gpu(self._target):
            raise ArgumentError(
                f"the arrays are on {device}, but the kernel is for {self._target}. "
                f"Move them, or compile it with target={device.partition(':')[0]!r}."
            )
        return if_same(self.op, op, self.code).entry(device)

    @property
    def target(self) -> str:
        """The instruction set, by name even if "cpu" or "cuda" was asked for."""
        return self.code.build.target.name

    @property
    def schedule(self) -> "Schedule":
        return self.code.build.schedule

    def source(self, stage: str = "tir") -> str:
        """The kernel as "te" (before scheduling) or "tir"; "llvm" or "asm" for a CPU, "cuda" or "sass" for a GPU."""
        return self.code.build.source(checks.choice("stage", stage, self.code.stages))

    def __repr__(self) -> str:
        return f"Kernel({self.op}, target={self._target!r})"


class WeightQuantKernel(Kernel):
    @cached_property
    def _caller(self) -> WeightQuantCaller:
        return WeightQuantCaller(self.entry)

    def __call__(
        self,
        x: Any,
        w: QuantizedWeight,
        bias: Any = None,
        quant_scale: Any = None,
        quant_offset: Any = None,
        out: Any = None,
    ) -> Any:
        """Takes what `weight_quant_matmul` takes."""
        return self._caller(x, w, bias, quant_scale, quant_offset, out)


class AllGatherKernel(Kernel):
    def prepared(self, op: AllGatherMatmul, device: str) -> tuple[Entry, Gathering]:
        return self.entry(op, device), self.code.gathering

    @cached_property
    def _caller(self) -> AllGatherCaller:
        return AllGatherCaller(self.prepared, self.op)

    def __call__(
        self,
        x1: Any,
        x2: Any,
        comm: Any,
        bias: Any = None,
        x1_scale: Any = None,
        x2_scale: Any = None,
        out_dtype: Any = None,
        gather_out: bool = True,
        timeout: float | None = None,
    ) -> tuple[Any, Any]:
        """Takes what `all_gather_matmul` takes. `out_dtype` defaults to the operator's."""
        out_dtype = self.op.out if out_dtype is None else out_dtype
        return self._caller(x1, x2, comm, bias, x1_scale, x2_scale, out_dtype, gather_out, timeout)


def check_operator(argument: str, op: object) -> None:
    if not isinstance(op, Operator):
        raise ArgumentError(
            f"{argument} is a {type(op).__name__}, but must be a WeightQuantMatmul or an AllGatherMatmul."
        )


def compile(
    op: Operator, target: str = "cpu", database: PathLike | None = None, *, schedule: "Schedule | None" = None
) -> Any:
    """Compiles `op`, or loads it from the cache. "cpu" and "cuda" are the best targets that this machine runs.

    It takes the default schedule, with what `tune` has put in `database`, or else `schedule`.
    """
    check_operator("op", op)
    if database is not None:
        from .tuning.database import Database
        from .tuning.lookup import schedule_here

        if schedule is not None:
            raise ArgumentError("database and schedule are both given. Pass one of them.")
        schedule = schedule_here(Database(database).choices(), op, target)
    return (WeightQuantKernel if isinstance(op, WeightQuantMatmul) else AllGatherKernel)(op, target, schedule)


def set_num_threads(threads: int | None) -> None:
    """How many threads a call may use. None, the default, means the cores that the calling thread may run on."""
    this_machine().set_num_threads(threads)


def get_num_threads() -> int:
    return this_machine().get_num_threads()
