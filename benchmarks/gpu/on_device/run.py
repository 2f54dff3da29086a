"""python FOLDER [PART ...] runs the parts, each in a process of its own, and writes FOLDER/results.jsonl."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

FOLDER = Path(__file__).parents[1]
PARTS = {"modes": 80, "streams": 30, "ranks": 60, "memcheck": 70, "racecheck": 50, "timings": 180}
"""The seconds that each may take, which come to under 8 minutes."""


def _commands(part: str, scratch: str) -> list[list[str]]:
    python = [sys.executable, "-m"]
    if part == "ranks":
        return [[*python, "on_device.ranks", str(rank), f"{scratch}/rendezvous"] for rank in range(2)]
    if part.endswith("check"):
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        options = "--tool", part, "--error-exitcode", "1", "--kernel-name", "regex=(prepare|multiply|finish)_"
        return [[sanitizer, *options, *python, "on_device.checks", part]] if sanitizer else []
    return [[*python, "on_device.timings"] if part == "timings" else [*python, "on_device.checks", part]]


def _outcome(part: str, scratch: str, environment: dict[str, str]) -> str:
    processes = [subprocess.Popen(command, cwd=FOLDER, env=environment) for command in _commands(part, scratch)]
    deadline = time.monotonic() + PARTS[part]
    try:
        statuses = [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
    except subprocess.TimeoutExpired:
        return f"FAILED: it took over {PARTS[part]} s"
    finally:
        for process in processes:
            process.kill()
    return "FAILED" if any(statuses) else "passed" if statuses else "skipped: there is no compute-sanitizer"


def main(parts: list[str]) -> int:
    if unknown := set(parts) - set(PARTS):
        sys.exit(f"there is no part {min(unknown)!r}. There are {', '.join(PARTS)}.")
    (FOLDER / "results.jsonl").write_text("")
    outcomes = {}
    with tempfile.TemporaryDirectory() as scratch:
        for wheel in FOLDER.glob(f"wheels/*-cp{sys.version_info.major}{sys.version_info.minor}-*.whl"):
            zipfile.ZipFile(wheel).extractall(scratch)
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([scratch, *sys.path]), "GLOO_SOCKET_IFNAME": "lo"}
        for part in parts or PARTS:
            # PyTorch's pool would hide a read past the end of an array.
            unpooled = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if part == "memcheck" else {}
            outcomes[part] = _outcome(part, scratch, environment | unpooled)
            record({"part": part, "outcome": outcomes[part]})
    return any(outcome.startswith("FAILED") for outcome in outcomes.values())


def record(row: dict[str, object]) -> None:
    print(json.dumps(row), flush=True)
    with (FOLDER / "results.jsonl").open("a") as file:
        print(json.dumps(row), file=file)
