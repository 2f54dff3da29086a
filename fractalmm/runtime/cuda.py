"""NVIDIA GPUs, and the libraries of kernels that are loaded on them. Running needs only the driver."""

import ctypes
import json
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ..errors import CompileError, DeviceError
from . import native
from .communicators.gathering import Gathering
from .entry import Convention, Entry, address_of
from .known_answers import checked_rows, known_answers, warn_of_stand_in

if TYPE_CHECKING:
    from ..operators import Operator


class Device(NamedTuple):
    ordinal: int
    name: str
    capability: int
    multiprocessors: int
    shared_bytes: int

    def runs(self, target: str) -> bool:
        """Whether it can run code for a target such as "cuda:sm_80"."""
        wanted = int(target.removeprefix("cuda:sm_").removesuffix("a"))
        return self.capability == wanted if target.endswith("a") else self.capability >= wanted


def device(name: str = "cuda") -> Device:
    """Such as "cuda:0". "cuda" is that of the calling thread's context, or else the first."""
    try:
        return Device(*native.describe_gpu(int(name.partition(":")[2] or -1)))
    except DeviceError as error:
        way_out = "To build without a GPU, name an architecture, such as target='cuda:sm_90a'."
        raise CompileError(f"{error} {way_out}") from error


def kernel_list(shared_bytes: dict[str, int]) -> str:
    """As `fmm_load_on_gpu` takes it."""
    return " ".join(f"{name} {size}" for name, size in shared_bytes.items())


class GpuLibrary:
    def __init__(self, library: ctypes.CDLL, op: "Operator", convention: Convention, gathering: Gathering) -> None:
        self._library, self._op, self._calling = library, op, (convention, gathering)
        self._about = json.loads(ctypes.string_at(address_of(library, "kernel_description")))
        self.target: str = self._about["target"]
        self.entry = cache(self._load)

    def fits(self, gpu: Device) -> bool:
        return gpu.runs(self.target) and max(self._about["kernels"].values(), default=0) <= gpu.shared_bytes

    def _load(self, gpu: Device) -> Entry:
        """Raises DeviceError unless the kernel gives the known answers there."""
        entry = Entry(self._op, self._library, "kernel", *self._calling, f"cuda:{gpu.ordinal}")
        known = known_answers(self._op, checked_rows(self._about))
        fatbin, kernels = address_of(self._library, "kernel_image"), kernel_list(self._about["kernels"])
        native.load_on_gpu(entry.handle, gpu.ordinal, fatbin, kernels, known.ctypes.data)
        return entry


def first_sound(libraries: Iterable[GpuLibrary], gpu: Device) -> Entry:
    """That of the first of `libraries` that fits the GPU, and gives the known answers there."""
    failure, unfit = None, []
    for library in libraries:
        if not library.fits(gpu):
            unfit.append(library.target)
            continue
        try:
            entry = library.entry(gpu)
        except native.OutOfMemory:  # no fault of the kernel's, and a later call may find room
            raise
        except DeviceError as error:
            failure = DeviceError(f"the {library.target} kernel is wrong on {gpu.name}: {error}")
            continue
        if failure:
            warn_of_stand_in(failure, library.target)
        return entry
    raise failure or CompileError(
        f"the kernel is for {' or '.join(unfit)}, which {gpu.name} (sm_{gpu.capability}) cannot run. "
        "Compile it with target='cuda' on this machine."
    )
