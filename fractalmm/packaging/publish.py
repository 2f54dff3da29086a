"""Puts a package's files in place, as a folder or a wheel. A failure at any point leaves what was there."""

import ctypes
import errno
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from wheel.wheelfile import WheelFile

from ..errors import ArgumentError, FormatError
from ..formats.files import replacing, staging
from .package import MANIFEST, read_manifest

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def earlier_files(folder: Path) -> set[str]:
    """The files that an earlier export wrote in `folder`. It refuses any other folder that has something in it."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return set()
    try:
        return {MANIFEST, *read_manifest(folder)["files"]}
    except FormatError as error:
        reason = str(error).partition(". ")[0].rstrip(".")
        raise ArgumentError(
            f"{folder} exists and will not be replaced: {reason}. Remove it, or choose another path."
        ) from error


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replaces an earlier export, and keeps whatever else was put in it."""
    earlier = earlier_files(folder)

    def ours(directory: str, names: list[str]) -> list[str]:
        if os.path.ismount(directory):  # removing the earlier export would empty it
            raise ArgumentError(f"{directory} is a mount point, so {folder} cannot be replaced. Choose another path.")
        paths = {name: Path(directory, name).relative_to(folder).as_posix() for name in names}
        return [name for name, path in paths.items() if path in earlier or name == "__pycache__"]

    with staging(folder.parent) as scratch:
        staged = scratch / folder.name
        if earlier:
            shutil.copytree(folder, staged, symlinks=True, ignore=ours, copy_function=_keep)
        for path, data in files.items():
            (staged / path).parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(staged / path):
                raise ArgumentError(
                    f"{folder / path} is not from the earlier export, and this one needs its name. Move it."
                )
            with open(staged / path, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        if earlier:
            _swap(staged, folder)
        else:
            os.replace(staged, folder)


def _keep(source: str, destination: str) -> None:
    """A link leaves it the same file, so a program that has it open loses nothing that it writes later."""
    try:
        os.link(source, destination)
    except OSError:  # some file systems have no links
        shutil.copy2(source, destination)


def _swap(staged: Path, folder: Path) -> None:
    if (
        ctypes.CDLL(None, use_errno=True).renameat2(
            _AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE
        )
        == 0
    ):
        return
    if (code := ctypes.get_errno()) != errno.EINVAL:
        raise OSError(code, os.strerror(code), str(folder))
    # NFS cannot exchange. The earlier export waits outside the scratch folder, so that no failure here deletes it.
    aside = folder.with_name(f".{folder.name}-earlier-{uuid.uuid4().hex}")
    folder.rename(aside)
    try:
        staged.rename(folder)
    except BaseException:
        aside.rename(folder)
        raise
    shutil.rmtree(aside, ignore_errors=True)


def _platform_tag(architecture: str, files: Mapping[str, bytes]) -> str:
    """The libraries need nothing of the system but glibc, so the newest of its symbols that they name decides."""
    libraries = b"".join(data for path, data in files.items() if path.startswith(f"lib/{architecture}/"))
    return f"manylinux_2_{max(17, *map(int, re.findall(rb'GLIBC_2.([0-9]+)', libraries)))}_{architecture}"


def write_wheel(folder: Path, files: Mapping[str, bytes], version: str) -> Path:
    """A wheel of the package at `folder`, beside it."""
    name, architectures = folder.name, sorted({path.split("/")[1] for path in files if path.startswith("lib/")})
    tags = [_platform_tag(architecture, files) for architecture in architectures]
    stem = f"{re.sub('_+', '_', name).strip('_').lower()}-{version}"
    needs = [need for need in metadata.requires("fractalmm") or () if re.match(r"numpy|ml.dtypes", need)]
    about = ["Metadata-Version: 2.1", f"Name: {name.strip('_')}", f"Version: {version}", "Requires-Python: >=3.12"]
    build = ["Wheel-Version: 1.0", "Generator: fractalmm", "Root-Is-Purelib: false"]
    path = folder.with_name(f"{stem}-py3-none-{'.'.join(tags)}.whl")
    with replacing(path) as staged, WheelFile(staged, "w") as wheel:
        for file, data in files.items():
            wheel.writestr(f"{name}/{file}", data)
        wheel.writestr(
            f"{stem}.dist-info/METADATA", "\n".join([*about, *(f"Requires-Dist: {need}" for need in needs), ""])
        )
        wheel.writestr(f"{stem}.dist-info/WHEEL", "\n".join([*build, *(f"Tag: py3-none-{tag}" for tag in tags), ""]))
    return path
