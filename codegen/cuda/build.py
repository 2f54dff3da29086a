"""The compiler from end to end, for a GPU: an operator at each stage from TE to a library that launches its kernels."""

import json
from functools import cached_property
from itertools import islice
from typing import Any

from ...ir.quantizer import Quantization
from ...operators import Operator
from ...runtime.known_answers import checked_rows
from ...schedules.cuda.estimate import typical_launch
from ...schedules.cuda.tiling import Plan
from ...schedules.defaults import default_schedule
from ...schedules.settings import Schedule
from ...targets import PORTABLE
from ...targets.cuda import Gpu
from .. import toolchain as host_toolchain
from ..build import object_code, running_passes, te_module
from ..module import kernel_module, module_of, to_llvm
from . import toolchain
from .driver import GpuDriver
from .quantizer import GpuQuantizerDriver
from .source import cuda_source, device_module

_MOST_CHECKED_ROWS, _MOST_CHECKED_RESULTS = 2048, 1 << 23
_DATA = """
    .section .rodata
    .globl {name}_image, {name}_description
    .balign 16
{name}_image: .incbin "image.bin"
{name}_description: .incbin "description.bin"
    .byte 0
    .section .note.GNU-stack, "", %progbits
"""


def _split_otherwise(plan: Plan, first: int, checked: int) -> list[int]:
    """The fewest rows, if any, at which `plan` splits k while it does not at `checked`, or the other way round."""
    last = min(plan.tiling.up_to or _MOST_CHECKED_ROWS, _MOST_CHECKED_ROWS, _MOST_CHECKED_RESULTS // plan.matmul.n)
    heights = range(first, last + 1, plan.tiling.task_rows)
    splits = typical_launch(plan, checked).parts > 1
    return list(islice((rows for rows in heights if (typical_launch(plan, rows).parts > 1) != splits), 1))


class GpuBuild:
    """`op` for `gpu`. `name` prefixes its symbols."""

    def __init__(self, op: Operator, gpu: Gpu, schedule: Schedule | None = None, name: str = "kernel") -> None:
        self.target, self.name, self._op, computation = gpu, name, op, op.computation()
        self.schedule = schedule or default_schedule(computation, gpu)
        if isinstance(computation, Quantization):
            self._driver: GpuDriver | GpuQuantizerDriver | None = GpuQuantizerDriver(computation, gpu)
        else:
            self._driver = GpuDriver(computation, gpu, self.schedule) if op.n else None

    @cached_property
    def _modules(self) -> tuple[Any, Any]:
        """The host's and the device's."""
        with running_passes():
            host = kernel_module(self._op, self._driver, self.name, on_gpu=True)
        kernels = self._driver.kernels if self._driver else {}
        return host, device_module({name: kernel.func for name, kernel in kernels.items()}, self.target)

    @property
    def te(self) -> Any:
        return te_module(self._op, self._driver)

    @property
    def tir(self) -> Any:
        return module_of(item for module in self._modules for item in module.functions_items())

    @cached_property
    def cuda(self) -> str:
        return cuda_source(self._modules[1], self.target, self._driver.instructions if self._driver else ())

    @cached_property
    def image(self) -> bytes:
        return toolchain.device_code(self.cuda, self.target.architecture)

    def description(self) -> dict[str, Any]:
        """What `runtime.cuda` needs to load and call it."""
        limits = [tiling.up_to for tiling in self.schedule.tilings]
        about: dict[str, Any] = {
            "target": self.target.name,
            "kernels": {name: k.shared_bytes for name, k in self._driver.kernels.items()} if self._driver else {},
            "first_rows": [limit + 1 for limit in (0, *limits[:-1])],
            "tile_rows": [tiling.task_rows for tiling in self.schedule.tilings],
        }
        plans = self._driver.plans if isinstance(self._driver, GpuDriver) else []
        nests = zip(plans, about["first_rows"], checked_rows(about), strict=False)
        return about | {"other_rows": [rows for nest in nests for rows in _split_otherwise(*nest)]}

    def _inputs(self) -> dict[str, bytes]:
        return host_toolchain.sources("transport.c", "transport.h", "launcher.c", "launcher.h") | {
            "host.o": object_code(to_llvm(self._modules[0], PORTABLE)),
            "data.s": _DATA.format(name=self.name).encode(),
            "image.bin": self.image,
            "description.bin": json.dumps(self.description()).encode(),
        }

    def library(self) -> bytes:
        return host_toolchain.link_files(PORTABLE.machine, self._inputs(), "-s")

    def object_code(self) -> bytes:
        """For a library that has other kernels too."""
        public = (f"{self.name}_{part}" for part in ("workspace", "run", "image"))
        return host_toolchain.link_object(PORTABLE.machine, self._inputs(), public)

    def source(self, stage: str) -> str:
        return self.cuda if stage == "cuda" else toolchain.disassembly(self.image)
