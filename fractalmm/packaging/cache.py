"""Compiled libraries, kept in the user's cache folder. It imports no TVM.

An entry is a shared library followed by its SHA-256, which the dynamic loader ignores.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata, util
from pathlib import Path

import platformdirs

from ..codegen.toolchain import scratch_folder
from ..errors import CompileError

MAX_BYTES = 256 << 20
_DIGEST_BYTES = 32
_COMPILER_PACKAGES = ("formats", "operators", "ir", "targets", "schedules", "codegen", "runtime")


def folder() -> Path:
    try:
        return platformdirs.user_cache_path("fractalmm")
    except RuntimeError as error:
        raise FileNotFoundError("there is no cache, as this user has no home. Set XDG_CACHE_HOME.") from error


@cache
def compiler_version() -> str:
    """A digest of all that decides what the compiler emits."""
    parts = source_digest(*_COMPILER_PACKAGES), *map(metadata.version, ("apache-tvm", "apache-tvm-ffi"))
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def source_digest(*packages: str) -> str:
    digest = hashlib.sha256()
    for package in packages:
        spec = util.find_spec(f"fractalmm.{package}")
        assert spec and spec.origin
        for path in sorted(Path(spec.origin).parent.rglob("*.*")):
            if path.suffix in (".py", ".c", ".h", ".cuh"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def load[Loaded](key: object, build: Callable[[], bytes], opener: Callable[[Path], Loaded]) -> Loaded:
    """Opens the library that `key` names, building it first unless the cache has it whole."""
    name = _name(key)
    with suppress(OSError):
        path = _private_folder() / name
        if _is_whole(path.read_bytes()):
            with suppress(OSError):
                os.utime(path)
            return opener(path)
    try:
        library = build()
    except OSError as error:
        raise CompileError(f"the compiler's files could not be written or read: {error}") from error
    with suppress(OSError):
        return opener(_store(name, library))
    # Without the cache. Some machines forbid running code from memory-backed folders, and some have no other room.
    for make_folder in (scratch_folder, tempfile.TemporaryDirectory):
        try:
            with make_folder() as spare:
                Path(spare, name).write_bytes(library)
                return opener(Path(spare, name))
        except OSError as error:
            failure = error
    raise CompileError(f"the compiled library could not be loaded: {failure}") from failure


def once(key: object, action: Callable[[], None]) -> None:
    """Does `action`, unless an empty entry shows that it has succeeded before."""
    with suppress(OSError):
        if (_private_folder() / _name(key)).exists():
            return
    action()
    with suppress(OSError):
        _store(_name(key), b"")


def _name(key: object) -> str:
    return hashlib.sha256(f"{compiler_version()} {key!r}".encode()).hexdigest()[:40] + ".so"


def _is_whole(entry: bytes) -> bool:
    return hashlib.sha256(entry[:-_DIGEST_BYTES]).digest() == entry[-_DIGEST_BYTES:]


def _private_folder() -> Path:
    """We run what is in it, so nobody else may be able to write there."""
    path = folder()
    path.mkdir(0o700, parents=True, exist_ok=True)
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"{path} is not private to this user")
    if status.st_mode & 0o077:
        path.chmod(0o700)
    return path


def _store(name: str, library: bytes) -> Path:
    path = _private_folder() / name
    handle, partial = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(library + hashlib.sha256(library).digest())
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    trim(MAX_BYTES)
    return path


def entries() -> list[tuple[Path, os.stat_result]]:
    """The cache's own files, most recently used first. Those that a killed process left count too."""
    found = []
    for path in (*folder().glob("[0-9a-f]" * 40 + ".so"), *folder().glob("tmp*.partial")):
        with suppress(FileNotFoundError):
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime_ns)


def trim(most_bytes: int) -> None:
    """Removes the least recently used entries until the rest fit."""
    for path, status in entries():
        most_bytes -= max(status.st_size, 1)
        if most_bytes < 0:
            path.unlink(missing_ok=True)
