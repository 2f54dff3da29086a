"""The compiler from end to end: an operator at each stage from TE to a shared library."""

import ctypes
import os
import resource
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from ..errors import CompileError
from ..ir.collective import with_collective
from ..ir.finish import sum_of_parts
from ..ir.quantizer import Quantization
from ..operators import Operator
from ..runtime.known_answers import checked_rows
from ..runtime.machine import UNPROVEN
from ..runtime.process_state import keeping_interrupts
from ..schedules.defaults import default_schedule
from ..schedules.settings import TALLEST_TILE, Schedule
from ..targets.cpu import Cpu
from . import toolchain
from .background import Background
from .driver import CpuDriver
from .module import Driver, kernel_module, module_of, to_llvm
from .quantizer import QuantizerDriver
from .routines import SeparateRoutines

_ONE_AT_A_TIME = threading.RLock()
_HEADER_BYTES = 16 << 10
_MFD_CLOEXEC = 1
_TWO_TILES = 2 * TALLEST_TILE


@contextmanager
def running_passes() -> Iterator[None]:
    """TVM releases the GIL, and its registry of intrinsics has no lock."""
    with _ONE_AT_A_TIME, keeping_interrupts():
        yield


def object_code(llvm: Any) -> bytes:
    """LLVM ends the process if a write fails. So it writes to memory, and only if the file is sure to be allowed."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY and limit < (most := len(llvm.inspect_source("asm")) + _HEADER_BYTES):
        raise CompileError(f"compiling writes up to {most} bytes, but files are limited to {limit}. Raise `ulimit -f`.")
    # Some builds of Python, such as those that uv installs, lack os.memfd_create.
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"kernel.o", _MFD_CLOEXEC)) < 0:
        raise CompileError(f"compiling needs a file in memory: {os.strerror(ctypes.get_errno())}.")
    with open(descriptor, "rb") as file:
        llvm.write_to_file(f"/proc/self/fd/{file.fileno()}", "o")
        return file.read()


@running_passes()
def te_module(op: Operator, driver: Driver | None) -> Any:
    stages, matmul = {}, op.computation()
    if op.is_collective():
        stages["matmul_reduce" if matmul.reduction else "all_gather_matmul"] = with_collective(matmul)
        stages |= {"sum_of_parts": sum_of_parts(matmul.reduction)} if matmul.reduction else {}
    stages |= driver.stages() if driver else {}
    return module_of((name, func.with_attr("global_symbol", name)) for name, func in stages.items())


class Build:
    """`op` for `cpu`. `name` prefixes its symbols."""

    def __init__(self, op: Operator, cpu: Cpu, schedule: Schedule | None = None, name: str = "kernel") -> None:
        self.target, self.name, self._op, computation = cpu, name, op, op.computation()
        self.schedule = schedule or default_schedule(computation, cpu)
        if isinstance(computation, Quantization):
            self._driver: Driver | None = QuantizerDriver(computation)
        else:
            self._driver = CpuDriver(computation, cpu, self.schedule) if op.n else None

    @property
    def te(self) -> Any:
        return te_module(self._op, self._driver)

    @cached_property
    def tir(self) -> Any:
        with running_passes():
            return kernel_module(self._op, self._driver, self.name)

    @cached_property
    def llvm(self) -> Any:
        return to_llvm(self.tir, self.target)

    @property
    def checked_rows(self) -> list[int]:
        """The calls in which it must give known answers before it is used, if any."""
        if UNPROVEN.isdisjoint(self.target.features) or not self._driver:
            return []
        tilings = self.schedule.tilings
        first_rows = [1, *(tiling.up_to + 1 for tiling in tilings[:-1])]
        return checked_rows({"first_rows": first_rows, "tile_rows": [min(t.task_rows, _TWO_TILES) for t in tilings]})

    def object_code(self) -> bytes:
        return object_code(self.llvm)

    def library(self) -> bytes:
        """LLVM takes most of the time, so other threads compile each loop nest while this one lowers the next."""
        jobs: list[Future[bytes]] = []
        with keeping_interrupts(), Background() as background:

            def compile_apart(module: Any) -> None:
                jobs.append(background.start(lambda: object_code(to_llvm(module, self.target))))

            with running_passes():
                compile_apart(
                    kernel_module(self._op, self._driver, self.name, routines=SeparateRoutines(compile_apart))
                )
        return toolchain.link_kernels(self.target.machine, [job.result() for job in jobs])

    def source(self, stage: str) -> str:
        return str(self.llvm.inspect_source("ll" if stage == "llvm" else "asm"))
