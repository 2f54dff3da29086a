"""The C compiler's jobs: building the support library, and linking TVM's object files. It imports no TVM."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ..errors import CompileError

_HERE = Path(__file__).parent
_SUPPORT_SOURCES = (_HERE / "threads.c", _HERE / "machine.c", _HERE / "transport.c")
_SHARED_MEMORY = "/dev/shm"


@cache
def support_soname() -> str:
    """It changes with the source, so that kernels of different releases can share a process."""
    digest = hashlib.sha256(
        b"".join(path.read_bytes() for path in (*_SUPPORT_SOURCES, _HERE / "transport.h"))
    ).hexdigest()
    return f"libfractalmm_support_{digest[:12]}.so"


def compiler(architecture: str) -> list[str]:
    if platform.system() != "Linux":
        raise CompileError(f"kernels are built on and for Linux, and this is {platform.system()}.")
    native = architecture == platform.machine()
    command = shlex.split(os.environ.get("CC") or "gcc") if native else [f"{architecture}-linux-gnu-gcc"]
    if shutil.which(command[0]) is None:
        package = "gcc" if native else f"gcc-{architecture.replace('_', '-')}-linux-gnu"
        raise CompileError(
            f"linking for {architecture} needs {command[0]}, which is not on the PATH. Install {package}."
        )
    return command


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for intermediate files: in memory if there is room, so that a full disk does not stop a build."""
    roomy = os.access(_SHARED_MEMORY, os.W_OK) and shutil.disk_usage(_SHARED_MEMORY).free > 32 << 20
    with tempfile.TemporaryDirectory(prefix="fractalmm-", dir=_SHARED_MEMORY if roomy else None) as folder:
        yield Path(folder)


def link(architecture: str, *arguments: str | Path) -> bytes:
    """A shared library made from these sources, objects and flags."""
    with scratch_folder() as folder:
        output = folder / "library.so"
        command = [*compiler(architecture), "-O2", "-fPIC", "-shared", *map(str, arguments), "-o", str(output)]
        done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "TMPDIR": str(folder)})
        if done.returncode:
            raise CompileError(f"{shlex.join(command)} failed:\n{done.stderr}")
        return output.read_bytes()


@cache
def support_library(architecture: str) -> bytes:
    return link(architecture, "-fopenmp", f"-Wl,-soname,{support_soname()}", *_SUPPORT_SOURCES)


def link_kernels(architecture: str, objects: list[bytes], *arguments: str | Path) -> bytes:
    """A library of these object files, which finds the support library loaded or beside it."""
    with scratch_folder() as folder:
        inputs = {f"{number}.o": code for number, code in enumerate(objects)}
        inputs[support_soname()] = support_library(architecture)
        for name, code in inputs.items():
            (folder / name).write_bytes(code)
        paths = (folder / name for name in inputs)
        return link(architecture, _HERE / "slots.c", *arguments, *paths, "-lm", "-Wl,-rpath,$ORIGIN")
