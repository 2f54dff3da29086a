import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import run_python

ROOT = Path(__file__).parents[1]
GUIDES = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs" / "extending.md").read_text(), re.S | re.M))


@pytest.mark.parametrize("title", ["Adding a number format", "Adding an instruction set", "Adding an operator"])
def test_the_patch_applies_and_its_example_runs(title, tmp_path):
    if "instruction set" in title and platform.machine() != "x86_64":
        pytest.skip("the example is for x86-64")
    patch, example = re.findall(r"```\w+\n(.*?)```", GUIDES[title], re.DOTALL)
    compiler = "ir", "schedules", "targets", "codegen"
    for folder in ("fractalmm", *compiler):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    # The guide leaves out line numbers, which would go stale. git finds each hunk by its context.
    for part in re.split(r"^(?=--- )", patch, flags=re.MULTILINE)[1:]:
        numbered = part.replace("@@ @@", "@@ -0,0 +1 @@" if "/dev/null" in part else "@@ -9 +9 @@")
        subprocess.run(["git", "apply", "--recount"], input=numbered, text=True, cwd=tmp_path, check=True)
    for folder in compiler:
        (tmp_path / folder).rename(tmp_path / "fractalmm" / folder)
    run_python(example, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path)})
