"""The support library that all kernels in a process share: their threads, and the CPU's features."""

import ctypes
import platform
from functools import cached_property
from pathlib import Path

from .. import checks
from ..errors import CompileError
from .library import already_loaded, open_kernels

MAX_THREADS = 1024


class Machine:
    def __init__(self, path: Path, soname: str) -> None:
        openmp_was_loaded = already_loaded("libgomp.so.1") is not None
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
