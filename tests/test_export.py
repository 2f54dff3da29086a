import errno
import inspect
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import BF16, constant_weight, launch, run_python, thorough

import fractalmm as fm
from fractalmm import verification
from fractalmm.packaging.package import digest_of

ROOT = Path(__file__).parents[1]
SMALL = fm.WeightQuantMatmul(64, 16, "float16", "int4", 32)
OPERATORS = {
    "up": fm.WeightQuantMatmul(256, 48, "bfloat16", "int4", 64, offset=True, bias="float32"),
    "same_as_up": fm.WeightQuantMatmul(256, 48, "bfloat16", "int4", 64, offset=True, bias="float32"),
    "small": SMALL,
    "tokens": fm.AllGatherMatmul(64, 16, "int4", mode="per_token", out="float32"),
    "mx": fm.AllGatherMatmul(70, 20, "float8_e5m2", mode="mx", layout="nd", transposed=True, scale_transposed=True),
}
X, W = np.ones((2, 64), "float16"), constant_weight("int4", 64, 16, 32)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return fm.export(OPERATORS, tmp_path_factory.mktemp("out") / "my_kernels", ["portable", fm.compile(SMALL).target])


@pytest.fixture
def copied(exported, tmp_path):
    return Path(shutil.copytree(exported, tmp_path / "my_kernels"))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", OPERATORS)
def test_loaded_operators_match_the_reference(exported, name):
    package = fm.load(exported)
    assert package.operators == OPERATORS
    verification.verify(OPERATORS[name], getattr(package, name))


def test_it_picks_the_best_variant_and_gives_the_same_bits(exported):
    kernel, package = fm.compile(OPERATORS["up"]), fm.load(exported)
    given = kernel.op.random_arguments(40, np.random.default_rng(0))
    x, w, bias = given["x"], given["w"], given["bias"]
    assert kernel.target.startswith(package.targets["up"])
    for weight in (w.packed.data, w.packed.data, w.packed.data.view(np.int32), w.packed, w.packed.data.tobytes()):
        assert np.array_equal(package.up(x, weight, w.scale, w.offset, bias), kernel(x, w, bias))


def test_functions_describe_themselves_and_check_their_arguments(exported):
    small = fm.load(exported).small
    assert (small.__name__, [*inspect.signature(small).parameters][:3]) == ("small", ["x", "weight", "scale"])
    assert "scale: float16 (2, 16)" in small.__doc__
    assert (small(X, W.packed.data, W.scale) == 64).all()
    for arguments, message in [
        ((X[:, 1:], W.packed.data, W.scale), "x has shape"),
        ((X.astype(BF16), W.packed.data, W.scale), "compiled for x='float16'"),
        ((X, W.packed.data.reshape(-1)[1:], W.scale), "data has shape"),
        ((X, W.packed.with_layout("nd").data, W.scale), "as a plain matrix does"),
        ((X, W.packed.data, W.scale[:1]), "scale has shape"),
        ((X, W.packed.data, W.scale.view(BF16)), "compiled for scale='float16'"),
        ((X, W.packed.with_layout("nz", True), W.scale), "compiled for transposed=False"),
        ((X, W.packed.data), "scale is missing"),
        ((X, constant_weight("int4", 64, 32, 32)), "compiled for n=16"),
    ]:
        with pytest.raises(fm.ArgumentError, match=message):
            small(*arguments)


def test_an_imported_package_takes_fractalmms_own_objects(exported):
    code = """
        import my_kernels, fractalmm as fm
        from fractalmm import verification
        for name in ("up", "tokens"):
            verification.verify(fm.load("my_kernels").operators[name], getattr(my_kernels, name))
        print("tvm" in sys.modules)
    """
    assert run_python(code, cwd=exported.parent) == "False"


@pytest.mark.parametrize("launcher", ["mpiexec", thorough("torchrun")])
def test_an_exported_collective_under_a_launcher(exported, launcher, tmp_path):
    join = {
        "mpiexec": "from mpi4py import MPI; comm = MPI.COMM_WORLD; rank = comm.rank",
        "torchrun": "import torch.distributed as d; d.init_process_group(); comm, rank = d.group.WORLD, d.get_rank()",
    }
    (tmp_path / "job.py").write_text(f"""
import sys; sys.path.append({str(exported.parent)!r}); sys.modules.update(fractalmm=None, tvm=None)
import numpy as np, my_kernels
{join[launcher]}
x1, x2, ones = np.full((1, 32), 0x11 * (rank + 1), np.uint8), np.full(512, 0x11, np.uint8), np.ones(16, "float32")
y, gathered = my_kernels.tokens(x1, x2, comm, x1_scale=ones[:1], x2_scale=ones)
print(f"{{y[:, 0]}} {{gathered.data[:, 0]}};", flush=True)
{"d.destroy_process_group()" * (launcher == "torchrun")}
""")
    job = launch(launcher, 2, tmp_path / "job.py")
    assert (job.returncode, job.stdout.count("[ 64. 128.] [17 34];")) == (0, 2), job.stderr


def test_the_stubs_type_check_a_caller(exported, tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "use.py").write_text(
        "import my_kernels\nmy_kernels.small(1, 2, scale=3)\nmy_kernels.small(1, 2, scales=3)\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-site-packages", "use.py"]
    found = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, "MYPYPATH": str(exported.parent)}, capture_output=True, text=True
    )
    assert found.stdout.count("error:") == 1 and 'use.py:3: error: Unexpected keyword argument "scales"' in found.stdout


def test_exporting_again_replaces_its_own_files_and_keeps_others(copied):
    assert (fm.load(copied).small(X, W) == 64).all()
    for name in ("notes.txt", "lib/mine.so"):
        (copied / name).write_text("mine")
    with open(copied / "notes.txt", "a") as log:
        fm.export({"small": fm.WeightQuantMatmul(64, 16, "float16", "int8", 32)}, copied, ["portable"])
        log.write(" too")
    assert [(copied / name).read_text() for name in ("notes.txt", "lib/mine.so")] == ["mine too", "mine"]
    assert len(list(copied.glob("lib/*/libmy_kernels_kernels_*"))) == 1
    assert (fm.load(copied).small(X, constant_weight("int8", 64, 16, 32, value=100)) == 6400).all()
    assert list(copied.parent.iterdir()) == [copied]


def test_a_link_gives_the_package_its_name_and_stays_a_link(copied):
    target = copied.rename(copied.with_name("2027-01"))
    copied.symlink_to(target)
    assert fm.export({"small": SMALL}, copied, ["portable"]) == copied
    assert copied.is_symlink() and (target / "include/my_kernels.h").exists()
    assert fm.load(copied).operators == {"small": SMALL}


@pytest.mark.thorough
def test_a_volume_inside_an_export_is_not_emptied(copied, monkeypatch):
    (volume := copied / "weights").mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path) == volume)
    with pytest.raises(fm.ArgumentError, match="weights is a mount point"):
        fm.export({"small": SMALL}, copied, ["portable"])


def test_a_failed_export_leaves_the_earlier_one(copied, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(copied.parent)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        fm.export({"small": SMALL}, copied, ["portable"])
    assert contents(copied.parent) == before


def test_a_folder_that_is_not_an_export_is_left_alone(tmp_path):
    (tmp_path / "work").mkdir()
    for name, text in [
        ("work/__init__.py", "mine"),
        ("work/manifest.json", '{"files": {"__init__.py": ""}}'),
        ("file", ""),
    ]:
        (tmp_path / name).write_text(text)
        before = contents(tmp_path)
        with pytest.raises(fm.ArgumentError, match="exists and will not be replaced"):
            fm.export({"small": SMALL}, tmp_path / Path(name).parts[0])
        assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["a.b", "", "2x", "class", "_x", "é", "x\n", 'x"""; import os', "targets", "a_get_workspace_size", 3]
)
def test_names_must_be_safe_identifiers(name, tmp_path):
    with pytest.raises(fm.ArgumentError, match="an operator's name is"):
        fm.export({name: SMALL}, tmp_path / "kernels")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["my-kernels", "numpy", "json", "a b"])
def test_package_names_too(name, tmp_path):
    with pytest.raises(fm.ArgumentError, match="the package's name is"):
        fm.export({"small": SMALL}, tmp_path / name)


def test_damaged_and_newer_packages(copied):
    manifest, library = copied / "manifest.json", next(copied.glob("lib/*/libmy_kernels_kernels_*"))
    text = manifest.read_text()
    for changed, message in [
        (text[:100], "is damaged"),
        ("[]", "is damaged"),
        (text.replace('"k": 64', '"k": 65'), "is damaged or was edited"),
        (text.replace('"version": 3', '"version": 4'), "format version 4, and this release reads up to 3"),
    ]:
        manifest.write_text(changed)
        with pytest.raises(fm.FormatError, match=message):
            fm.load(copied)
    manifest.write_text(text)
    os.truncate(library, 5000)
    with pytest.raises(fm.FormatError, match=f"{library.name} is damaged"):
        fm.load(copied)
    with pytest.raises(fm.FormatError, match="not an exported package"):
        fm.load(copied / "lib")


def test_a_package_for_another_architecture(copied):
    manifest = json.loads((copied / "manifest.json").read_text())
    del manifest["digest"]
    manifest["libraries"] = {"riscv64": manifest["libraries"][platform.machine()]}
    (copied / "manifest.json").write_text(json.dumps({**manifest, "digest": digest_of(manifest)}))
    with pytest.raises(fm.CompileError, match=f"is for riscv64, and this machine is {platform.machine()}"):
        fm.load(copied)
