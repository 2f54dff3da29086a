"""Writing a file so that a failure leaves the earlier one whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path with the same name, to write to. It takes the place of `path` if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        staged = Path(scratch, path.name)
        staged.touch()
        if path.exists():
            shutil.copymode(path, staged)
        mode = staged.stat().st_mode
        yield staged
        staged.chmod(mode)
        with staged.open("rb") as file:
            os.fsync(file.fileno())
        os.replace(staged, path)
