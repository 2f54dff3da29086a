"""The support library that all kernels in a process share: their threads, and the CPU's features."""

import ctypes
import os
import platform
from contextlib import suppress
from functools import cached_property
from importlib import util
from pathlib import Path

from .. import checks
from ..errors import CompileError

MAX_THREADS = 1024
UNPROVEN = {"amx-tile", "neon"}
"""Kernels that use these features have run only under emulation, so each must first give known answers."""
_OPENMP = "libgomp.so.1"


def already_loaded(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return None


def open_kernels(path: Path) -> ctypes.CDLL:
    """A process has one OpenMP. It is PyTorch's, which may need its own later on; or the system's; or an export's."""
    if not already_loaded(_OPENMP):
        torch = util.find_spec("torch")
        carried = [Path(torch.origin).with_name("lib") / _OPENMP] if torch and torch.origin else []
        with suppress(OSError):
            ctypes.CDLL(next((str(each) for each in carried if each.exists()), _OPENMP))
    return ctypes.CDLL(str(path))


class Machine:
    def __init__(self, path: Path, soname: str) -> None:
        openmp_was_loaded = already_loaded(_OPENMP) is not None
        shared = already_loaded(soname)
        self._library = shared or open_kernels(path)
        self._library.fmm_features.restype = ctypes.c_char_p
        if not shared and openmp_was_loaded and _forked_without_exec():
            self._library.fmm_main_team_is_lost()

    architecture = platform.machine()

    @cached_property
    def features(self) -> frozenset[str]:
        """Those that any target asks for, in LLVM's names."""
        return frozenset(self._library.fmm_features().decode().split())

    def lacks(self, architecture: str, features: tuple[str, ...]) -> list[str]:
        """What code built for these needs, and this machine does not have."""
        if architecture != self.architecture:
            return [f"the {architecture} architecture"]
        return [feature for feature in features if feature not in self.features]

    def set_num_threads(self, threads: int | None) -> None:
        self._library.fmm_set_num_threads(0 if threads is None else checks.integer("threads", threads, 1, MAX_THREADS))

    def get_num_threads(self) -> int:
        return int(self._library.fmm_get_num_threads())


def unfit(what: str, target: str, lacking: list[str], way_out: str) -> CompileError:
    return CompileError(f"{what} is for {target}, and this machine lacks {', '.join(lacking)}. {way_out}")


def _forked_without_exec() -> bool:
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & 0x40)  # PF_FORKNOEXEC
