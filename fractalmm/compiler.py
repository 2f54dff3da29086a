"""`compile`, and the kernels that it gives. TVM is imported only when something has to be built."""

import platform
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import checks
from .codegen import cache as library_cache
from .codegen import toolchain
from .errors import ArgumentError
from .files import PathLike
from .formats.weights import QuantizedWeight
from .runtime.all_gather import AllGatherCaller
from .runtime.library import entry_point, open_kernels
from .runtime.machine import Machine, unfit
from .runtime.weight_quant import WeightQuantCaller
from .signatures import AllGatherMatmul, Operator, WeightQuantMatmul, if_same
from .signatures.all_gather import Gathering

if TYPE_CHECKING:
    from .codegen.build import Build
    from .schedules.settings import Schedule

STAGES = ("te", "tir", "llvm", "asm")


@cache
def this_machine() -> Machine:
    def opener(path: Path) -> Machine:
        return Machine(path, toolchain.support_soname())

    host = platform.machine()
    return library_cache.load(("support", host, platform.libc_ver()), partial(toolchain.support_library, host), opener)


class _ForeignTarget(Exception):
    """The kernel is for another machine than this one."""


class Kernel:
    """An operator compiled for a target, for any number of rows."""

    op: Any

    def __init__(self, op: Operator, target: str, schedule: "Schedule | None") -> None:
        self.op, self._target, self._schedule = op, target, schedule
        machine = this_machine()
        key = op, target, schedule and schedule.tilings, machine.architecture, sorted(machine.features), platform.libc_ver()
        self._entry: Callable[..., None] | None = None
        try:
            self._entry = entry_point(library_cache.load(key, self._library, open_kernels), "kernel")
        except _ForeignTarget:
            self._build.llvm()  # it cannot run here, but it is compiled all the same

    @cached_property
    def _build(self) -> "Build":
        from .codegen.build import Build
        from .targets import resolve

        return Build(self.op, resolve(self._target, this_machine().features), self._schedule)

    def _lacking(self) -> list[str]:
        return this_machine().lacks(self._build.cpu.machine, self._build.cpu.features)

    def _library(self) -> bytes:
        if self._lacking():
            raise _ForeignTarget
        return self._build.library()

    def entry(self, op: Operator) -> Callable[..., None]:
        """The compiled function, for arguments that belong to `op`."""
        if self._entry is None:
            raise unfit("this kernel", self.target, self._lacking(), "Compile it with target='cpu' to run it here.")
        return if_same(self.op, op, self._entry)

    @property
    def target(self) -> str:
        """The instruction set, by name even if "cpu" was asked for."""
        return self._build.cpu.name

    @property
    def schedule(self) -> "Schedule":
        return self._build.schedule

    def source(self, stage: str = "tir") -> str:
        """The kernel as "te" (before scheduling), "tir", "llvm" or "asm"."""
        return self._build.source(checks.choice("stage", stage, STAGES))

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
    def prepared(self, op: AllGatherMatmul) -> tuple[Callable[..., None], Gathering]:
        return self.entry(op), self._schedule.gathering if self._schedule else Gathering()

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
    """Compiles `op`, or loads it from the cache. "cpu" is the best target that this machine runs.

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
