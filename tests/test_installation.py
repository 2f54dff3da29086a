"""From a checkout to a machine with no compiler, through real environments. It needs the package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import readme_examples, thorough

ROOT = Path(__file__).parents[1]
SOURCES = ("pyproject.toml", "README.md", "fractalmm", "ir", "schedules", "targets", "codegen")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def pip(*arguments, python=sys.executable):
    return run(sys.executable, "-m", "pip", "--python", python, *arguments)


def environment(folder, requirement):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip("install", "--no-compile", requirement, python=folder / "bin" / "python")
    return folder / "bin"


@pytest.fixture
def checkout(tmp_path):
    """A copy, so that building leaves nothing in the real one."""
    copy = tmp_path / "checkout"
    copy.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, copy)
    return copy


@pytest.mark.parametrize("own_dependencies", [False, thorough(True)])
def test_a_wheel_exports_a_wheel_that_needs_no_compiler(own_dependencies, checkout, tmp_path):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", checkout)
    shutil.rmtree(checkout)
    (wheel,), builder, variables = (tmp_path / "dist").iterdir(), tmp_path / "builder", dict(os.environ)
    if own_dependencies:
        environment(builder, wheel)
    else:
        pip("install", "--no-deps", "--no-compile", "--target", builder, wheel)
        variables["PYTHONPATH"] = str(builder)
    arguments = "compile", ROOT / "tutorials" / "ops.toml", "-o", "out/my_kernels", "--wheel", "--target=portable"
    run(builder / "bin" / "fractalmm", *arguments, cwd=tmp_path, env=variables)
    shutil.rmtree(builder)
    server = environment(tmp_path / "server", *(tmp_path / "out").glob("*manylinux*.whl"))
    shutil.rmtree(tmp_path / "out")
    code = """if True:
        import importlib.util, numpy as np, my_kernels
        assert not any(map(importlib.util.find_spec, ("tvm", "fractalmm", "ir")))
        x, scale = np.ones((3, 576), "bfloat16"), np.ones((9, 1536), "bfloat16")
        print(*np.unique(my_kernels.up_proj(x, np.full(576 * 768, 0x77, np.uint8), scale, bias=64 * scale[0])))
    """
    assert run(server / "python", "-c", code, cwd=tmp_path, env={**os.environ, "PATH": str(server)}) == "4096"


@pytest.mark.thorough
@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_readmes_examples(source, checkout, tmp_path):
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", checkout)
        (requirement,) = (tmp_path / "dist").iterdir()
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm copy"):
            run("git", *command.split(), cwd=checkout)
        requirement = f"git+file://{checkout}"
    pip("install", "--no-deps", "--target", site := tmp_path / "site", requirement)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "fractalmm"}
    code = "".join(readme_examples()).replace("seconds=30", "seconds=8") + "print(fm.codegen.build.__file__)"
    printed = run(sys.executable, "-c", code, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert printed == str(site / "fractalmm" / "codegen" / "build.py")
