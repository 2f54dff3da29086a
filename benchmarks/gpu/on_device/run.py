"""python FOLDER [PART[=PATTERN] ...] runs the parts' cases, and adds each to FOLDER/results.jsonl as it ends."""

import importlib
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[1]
PARTS = ("modes", "extremes", "c", "streams", "ranks", "memcheck", "racecheck", "timings", "tilings")
_TIMED = ("timings", "tilings")
_MOST_SECONDS = 120
"""For one case."""


def contents() -> dict[str, Any]:
    """What pack.py put in the folder, and each part's cases."""
    return dict(json.loads((FOLDER / "contents.json").read_text()))


def _commands(part: str, case: str, scratch: str) -> list[list[str]]:
    python = [sys.executable, "-m"]
    if part == "ranks":
        return [[*python, "on_device.ranks", str(rank), f"{scratch}/rendezvous"] for rank in range(2)]
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    options = "--tool", part, "--error-exitcode", "1", "--kernel-name", "regex=(prepare|multiply|finish)_"
    # PyTorch's pool would hide a read past the end of an array.
    unpooled = "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"
    return [[*unpooled, sanitizer, *options, *python, "on_device.checks", case]] if sanitizer else []


def _by_commands(part: str, case: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        processes = [subprocess.Popen(command, cwd=FOLDER) for command in _commands(part, case, scratch)]
        try:
            if any(statuses := [process.wait(_MOST_SECONDS) for process in processes]):
                raise AssertionError(f"it ended with status {statuses}")
        finally:
            for process in processes:
                process.kill()
    return {} if processes else {"outcome": "skipped: there is no compute-sanitizer"}


def _in_worker(part: str, case: str) -> dict[str, Any]:
    module = importlib.import_module("on_device.timings" if part in _TIMED else "on_device.checks")
    return dict(getattr(module, part)(case) or {})


def _serve(cases: Iterator[tuple[str, str]]) -> bool:
    """Whether all passed. A fault spoils a CUDA context for good, so the next case then gets a new process."""
    worker, passed = None, True
    for part, case in cases:
        try:
            if part == "ranks" or part.endswith("check"):
                found = _by_commands(part, case)
            else:
                worker = worker or multiprocessing.get_context("spawn").Pool(1)
                found = worker.apply_async(_in_worker, (part, case)).get(_MOST_SECONDS)
        except Exception as error:
            found, passed = {"outcome": f"FAILED: {error!r}"}, False
            if worker:
                worker.terminate()
            worker = None
        record({"part": part, "case": case, "outcome": "passed"} | found)
    if worker:
        worker.terminate()
    return passed


def main(wanted: list[str]) -> int:
    patterns = [(*word.split("=", 1), "*")[:2] for word in wanted or PARTS]
    if unknown := {part for part, _ in patterns} - set(PARTS):
        sys.exit(f"there is no part {min(unknown)!r}. There are {', '.join(PARTS)}.")
    listed = contents()["cases"]
    cases = [(part, case) for part, pattern in patterns for case in listed[part] if fnmatch(case, pattern)]
    (FOLDER / "results.jsonl").write_text("")
    with tempfile.TemporaryDirectory() as scratch:
        for wheel in FOLDER.glob(f"wheels/*-cp{sys.version_info.major}{sys.version_info.minor}-*.whl"):
            zipfile.ZipFile(wheel).extractall(scratch)
        sys.path.append(scratch)
        os.environ.update(PYTHONPATH=os.pathsep.join(sys.path), GLOO_SOCKET_IFNAME="lo")
        # The checks spend their time on the reference, so several share the GPU. Timings have it alone.
        checks, sharing = iter([each for each in cases if each[0] not in _TIMED]), (os.cpu_count() or 1) // 2 or 1
        with ThreadPoolExecutor(sharing) as threads:
            passed = list(threads.map(_serve, [checks] * sharing))
        passed.append(_serve(each for each in cases if each[0] in _TIMED))
    return not all(passed)


def record(row: dict[str, object]) -> None:
    line = json.dumps(row) + "\n"
    print(line, end="", flush=True)
    with (FOLDER / "results.jsonl").open("a") as file:
        file.write(line)
