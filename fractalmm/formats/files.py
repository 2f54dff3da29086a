"""Writing a file so that a failure leaves the earlier one whole."""

import fcntl
import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A hidden folder in `parent`, locked while it is in use. Those that killed processes left there are removed."""
    parent.mkdir(parents=True, exist_ok=True)
    # Another machine may not see this one's locks.
    prefix = f".fractalmm-partial-{zlib.crc32(os.fsencode(platform.node())):08x}-"
    for earlier in parent.glob(f"{prefix}*"):
        with suppress(OSError), _locked(earlier):
            if any(earlier.iterdir()):  # an empty one may be about to be locked
                shutil.rmtree(earlier)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as scratch, ExitStack() as stack:
        with suppress(OSError):  # where a folder cannot be locked, none is removed either
            stack.enter_context(_locked(Path(scratch), wait=True))
        yield Path(scratch)


@contextmanager
def _locked(folder: Path, wait: bool = False) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(handle)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path with the same name, to write to. It takes the place of `path` if the block succeeds."""
    path = path.resolve()
    with staging(path.parent) as scratch:
        staged = scratch / path.name
        staged.touch()
        if path.exists():
            shutil.copymode(path, staged)
        mode = staged.stat().st_mode
        yield staged
        staged.chmod(mode)
        with staged.open("rb") as file:
            os.fsync(file.fileno())
        os.replace(staged, path)
