"""A kill, or a full disk, at each step of each way in which we replace a user's file."""

import errno
import itertools
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import run_python, thorough

import fractalmm as fm
from fractalmm.packaging import publish

SAMPLES, LIBRARY = Path(__file__).with_name("samples"), "lib/x86_64/libthird.so"
STEPS = "open", "os.mkdir", "os.rename", "os.chmod", "os.utime", "os.remove", "os.rmdir", "shutil.copyfile"
"""Python's audit events for what changes a folder."""


def save_weights(folder, version):
    fm.save_weights(folder / "weights", {"w": fm.quantize(np.full((64, 16), version, "f"), "int4")})


def convert(folder, version):
    safetensors.numpy.save_file({"l.weight": np.full((64, 64), version, "f")}, source := folder.parent / "dense")
    fm.convert(source, folder / "weights", "int4")


def export(folder, version):
    """What `fm.export` does after compiling, with two files of a released package."""
    with tarfile.open(SAMPLES / "package_v3.tar.xz") as archive:
        files = {name: archive.extractfile(f"third/{name}").read() for name in ("manifest.json", LIBRARY)}
    files[LIBRARY] += bytes(version)
    publish.write_folder(folder / "my_kernels", files)
    publish.write_wheel(folder / "my_kernels", files, "1")


def stored(folder):
    """By what a user would open. A killed process also leaves a hidden folder, which the next write removes."""

    def read(path):
        return path.read_bytes() if path.is_file() else {part.name: read(part) for part in path.iterdir()}

    return {path.name: read(path) for path in folder.iterdir() if not path.name.startswith(".")}


def interrupt_each_step(write, scratch):
    """An audit hook cannot be removed, so this needs a process of its own."""
    folder, steps_left = Path(scratch, "out"), None

    def check():
        now = stored(folder)
        assert now.keys() == old.keys() and all(now[name] in (old[name], new[name]) for name in now)

    def before_a_step(event, arguments):
        nonlocal steps_left
        if steps_left is not None and event in STEPS and str(folder) in str(arguments):
            left, steps_left = steps_left, None
            if left == 0:
                check()  # this is what a kill would leave
                raise OSError(errno.ENOSPC, "No space left on device")
            steps_left = left - 1

    old, new = (write(folder, version) or stored(folder) for version in (1, 2))
    assert all(old[name] != new[name] for name in old)
    sys.addaudithook(before_a_step)
    for steps in itertools.count():
        write(folder, 1)
        for left_over in folder.glob(".*"):
            left_over.rmdir()  # it is empty by now
        old, steps_left = stored(folder), steps
        try:
            write(folder, 2)
        except OSError as error:
            assert "No space left" in str(error)
            check()
            continue
        is_whole_run, steps_left = steps_left is not None, None  # a failure of some steps does no harm
        assert stored(folder) == new
        if is_whole_run:
            break
    return steps


@pytest.mark.parametrize("write", ["save_weights", "convert", thorough("export")])
def test_each_file_is_the_old_one_or_the_new(write, tmp_path):
    code = f"import {__name__} as t; print(t.interrupt_each_step(t.{write}, {str(tmp_path)!r}))"
    assert int(run_python(f"import os; os.environ['SOURCE_DATE_EPOCH'] = '1000000000'; {code}")) > 5
