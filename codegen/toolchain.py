"""The C compiler's jobs: building our own libraries, and linking TVM's object files. It imports no TVM."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from .. import errors
from ..errors import CompileError

_NATIVE = Path(errors.__file__).with_name("runtime") / "native"
_SUPPORT_SOURCES = ("threads.c", "quota.c", "machine.c", "transport.c", "transport.h")
_ENTRY_SOURCES = ("entry.c", "known_answers.c", "cuda.c", "entry.h", "interface.h", "launcher.h", "transport.h")
_CHOOSING_SOURCES = ("two_phases.c", "two_phases.h")
_EXCHANGE_SOURCES = ("exchange.c", "mpi.c", "python_wire.c", "exchange.h")
_RUNTIME_SOURCES = (*_ENTRY_SOURCES, *_EXCHANGE_SOURCES, "cache.c", "python.c", "torch.c", "cache.h", "limited_api.h")
_OPENMP = "libgomp.so.1"
_SHARED_MEMORY = "/dev/shm"


@cache
def support_soname() -> str:
    """It changes with the source, so that kernels of different releases can share a process."""
    return _soname("support", _SUPPORT_SOURCES)


@cache
def runtime_soname() -> str:
    return _soname("runtime", _RUNTIME_SOURCES)


def _soname(role: str, names: tuple[str, ...]) -> str:
    return f"libfractalmm_{role}_{hashlib.sha256(b''.join(sources(*names).values())).hexdigest()[:12]}.so"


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


def run_tool(command: list[str], folder: Path) -> str:
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=folder, env={**os.environ, "TMPDIR": str(folder)}
    )
    if done.returncode:
        raise CompileError(f"{shlex.join(command)} failed:\n{done.stderr}")
    return done.stdout


def _run_compiler(architecture: str, *arguments: str, folder: Path) -> str:
    return run_tool([*compiler(architecture), *arguments], folder)


@contextmanager
def _linked(architecture: str, inputs: Mapping[str, bytes], *flags: str) -> Iterator[Path]:
    with scratch_folder() as folder:
        for name, data in inputs.items():
            (folder / name).write_bytes(data)
        # Libraries go last, or a linker that drops unused ones would see no use for them yet.
        names = sorted(
            (name for name in inputs if not name.endswith((".h", ".bin"))), key=lambda name: name.endswith(".so")
        )
        _run_compiler(architecture, "-O2", "-fPIC", *names, *flags, "-o", "output", folder=folder)
        yield folder / "output"


def link_files(architecture: str, inputs: Mapping[str, bytes], *flags: str) -> bytes:
    """A shared library made of these sources, objects and libraries. It looks for those libraries beside itself."""
    with _linked(architecture, inputs, "-shared", "-Wl,-rpath,$ORIGIN", "-Wl,-Bsymbolic", *flags) as output:
        return output.read_bytes()


def link_object(architecture: str, inputs: Mapping[str, bytes], public: Iterable[str], *flags: str) -> bytes:
    """One object file, for another's linker. Only the `public` symbols can meet those of its other inputs."""
    with _linked(architecture, inputs, "-r", "-nostdlib", "-Wl,--force-group-allocation", *flags) as output:
        objcopy = _run_compiler(architecture, "-print-prog-name=objcopy", folder=output.parent).strip()
        run_tool([objcopy, *(f"--keep-global-symbol={name}" for name in public), output.name], output.parent)
        return output.read_bytes()


def sources(*names: str) -> dict[str, bytes]:
    return {name: (_NATIVE / name).read_bytes() for name in names}


@cache
def support_library(architecture: str) -> bytes:
    return link_files(architecture, sources(*_SUPPORT_SOURCES), "-fopenmp", f"-Wl,-soname,{support_soname()}")


@cache
def runtime_library(architecture: str) -> bytes:
    """The native entry for Python and PyTorch. PyTorch's exceptions pass through it."""
    flags = "-fvisibility=hidden", "-fexceptions", "-ldl", "-lpthread", "-s", f"-Wl,-soname,{runtime_soname()}"
    return link_files(architecture, sources(*_RUNTIME_SOURCES), *flags)


def link_interface(architecture: str, soname: str, wrappers: bytes, libraries: Mapping[str, bytes]) -> bytes:
    """The native entry for an export's C interface."""
    inputs = {**libraries, **sources(*_ENTRY_SOURCES, *_CHOOSING_SOURCES), "wrappers.c": wrappers}
    return link_files(architecture, inputs, "-fvisibility=hidden", "-ldl", "-lpthread", "-s", f"-Wl,-soname,{soname}")


def link_packed(architecture: str, wrappers: bytes, objects: list[bytes], public: Iterable[str], *flags: str) -> bytes:
    """An object file with the kernels, their threads and the native entry, behind functions in tvm-ffi's convention."""
    glue = sources(*_ENTRY_SOURCES, *_SUPPORT_SOURCES, *_CHOOSING_SOURCES, "slots.c", "packed.c", "packed.h")
    inputs = glue | {"wrappers.c": wrappers} | {f"{number}.o": code for number, code in enumerate(objects)}
    # Given to the driver itself, -fopenmp would also link OpenMP's static library, which no shared one can hold.
    return link_object(architecture, inputs, public, "-Wp,-fopenmp", *flags)


def link_kernels(architecture: str, objects: list[bytes], *flags: str) -> bytes:
    """A library of TVM's object files."""
    inputs = sources("slots.c") | {f"{number}.o": code for number, code in enumerate(objects)}
    return link_files(architecture, inputs | {support_soname(): _support_stub(architecture)}, "-lm", "-ldl", *flags)


@cache
def _support_stub(architecture: str) -> bytes:
    """The linker needs only the support library's name, and a symbol that shows it to be used."""
    return link_files(architecture, {"stub.c": b"void fmm_launch(void) {}"}, f"-Wl,-soname,{support_soname()}")


def openmp_library(architecture: str) -> dict[str, bytes]:
    """The compiler's libgomp by its name, for machines that have no compiler and so may have none."""
    path = Path(_run_compiler(architecture, f"-print-file-name={_OPENMP}", folder=_NATIVE).strip())
    return {_OPENMP: path.read_bytes()} if path.is_absolute() else {}
