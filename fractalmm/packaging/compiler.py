"""`compile`, and the kernels that it gives."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from .. import checks
from ..errors import ArgumentError
from ..formats.files import PathLike
from ..formats.weights import QuantizedWeight
from ..operators import AllGatherMatmul, Operator, WeightQuantMatmul, if_same
from ..operators.all_gather import Gathering
from ..runtime.all_gather import AllGatherCaller
from ..runtime.library import Entry
from ..runtime.replay import Replays
from ..runtime.weight_quant import WeightQuantCaller, replayed
from .kernel_code import CpuCode, GpuCode, is_gpu

if TYPE_CHECKING:
    from ..schedules.settings import Schedule


class Kernel:
    """An operator compiled for a target, for any number of rows."""

    op: Any

    def __init__(self, op: Operator, target: str, schedule: Schedule | None) -> None:
        self.op, self._target = op, target
        self.code = GpuCode(op, target, schedule) if is_gpu(target) else CpuCode(op, target, schedule)

    def entry(self, op: Operator, device: str) -> Entry:
        """The compiled function, for arguments on `device` that belong to `op`."""
        if is_gpu(device) != is_gpu(self._target):
            raise ArgumentError(
                f"the arrays are on {device}, but the kernel is for {self._target}. "
                f"Move them, or compile it with target={device.partition(':')[0]!r}."
            )
        return if_same(self.op, op, self.code).entry(device)

    def workspace_size(self, rows: int, device: str) -> int:
        return self.code.workspace_size(rows, device)

    @property
    def target(self) -> str:
        """The instruction set, by name even if "cpu" or "cuda" was asked for."""
        return self.code.build.target.name

    @property
    def schedule(self) -> Schedule:
        return self.code.build.schedule

    def source(self, stage: str = "tir") -> str:
        """The kernel as "te" (before scheduling) or "tir"; "llvm" or "asm" for a CPU, "cuda" or "sass" for a GPU."""
        return self.code.build.source(checks.choice("stage", stage, self.code.stages))

    def __repr__(self) -> str:
        return f"Kernel({self.op}, target={self._target!r})"


class WeightQuantKernel(Kernel):
    @cached_property
    def _caller(self) -> Replays:
        return replayed(WeightQuantCaller(self.entry, self.op.order))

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
    op: Operator, target: str = "cpu", database: PathLike | None = None, *, schedule: Schedule | None = None
) -> Any:
    """Compiles `op`, or loads it from the cache. "cpu" and "cuda" are the best targets that this machine runs.

    It takes the default schedule, with what `tune` has put in `database`, or else `schedule`.
    """
    check_operator("op", op)
    if schedule is not None:
        from ..schedules.settings import Schedule

        if not isinstance(schedule, Schedule):
            raise ArgumentError(
                f"schedule is a {type(schedule).__name__}, but must be a Schedule. Wrap a tiling: Schedule((tiling,))."
            )
    if database is not None:
        from ..tuning.database import Database
        from ..tuning.lookup import schedule_here

        if schedule is not None:
            raise ArgumentError("database and schedule are both given. Pass one of them.")
        schedule = schedule_here(Database(database).choices(), op, target)
    return (WeightQuantKernel if isinstance(op, WeightQuantMatmul) else AllGatherKernel)(op, target, schedule)
