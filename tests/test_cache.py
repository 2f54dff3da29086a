import os
import stat
import subprocess

import pytest
from support import python_command, run_python

from fractalmm.packaging import cache

CALL = """
    import numpy as np, fractalmm as fm
    w = fm.QuantizedWeight(fm.pack(np.ones((256, 64)), "int4"), np.ones(64, "float16"))
    print(*np.unique(fm.weight_quant_matmul(np.ones((4, 256), "float16"), w)), "tvm" in sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "fractalmm"


def load(key, library=b"built"):
    return cache.load(key, lambda: library, lambda path: path.read_bytes()[: len(library)])


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.thorough
def test_processes_race_on_a_cold_cache_and_then_a_truncated_one(folder, count):
    def race():
        processes = [subprocess.Popen(python_command(CALL), stdout=subprocess.PIPE, text=True) for _ in range(count)]
        return {process.communicate(timeout=240)[0].split()[0] for process in processes}

    assert race() == {"256.0"}
    assert len(list(folder.iterdir())) == 3  # the kernel, the support library and the native entry
    for entry in folder.iterdir():
        os.truncate(entry, entry.stat().st_size // 2)
    assert race() == {"256.0"}
    assert run_python(CALL) == "256.0 False"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_importing_loads_neither_tvm_nor_pytorch():
    assert run_python("import sys, fractalmm; print({'tvm', 'tvm_ffi', 'torch'} & set(sys.modules))") == "set()"


def test_entries_are_kept_by_key_and_by_compiler(folder, monkeypatch):
    assert [load("a", b"one"), load("a", b"two"), load("b", b"six")] == [b"one", b"one", b"six"]
    monkeypatch.setattr(cache, "compiler_version", lambda: "next")
    assert load("a", b"ten") == b"ten"


def test_a_folder_that_cannot_be_made_costs_only_the_caching(folder):
    folder.write_text("in the way")
    assert run_python(CALL) == "256.0 True"
    assert folder.read_text() == "in the way"


def test_a_full_disk_costs_only_the_caching(folder, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert load("a") == b"built"
    assert list(folder.iterdir()) == []


def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    load("a", b"planted")
    folder.chmod(0o777)
    assert load("a", b"rebuilt") == b"rebuilt"


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    load("a", b"a" * 1000), load("b", b"b" * 1000)
    (folder / "notes.txt").write_text("not ours")
    for path, _ in cache.entries():
        os.utime(path, (0, 0))
    load("a"), load("c", b"c" * 1000)
    assert sorted(path.read_bytes()[:1] for path in folder.iterdir()) == [b"a", b"c", b"n"]
