import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner
from support import BF16

import fractalmm as fm
from fractalmm import verification
from fractalmm.cli import main
from fractalmm.cli.operator_files import read_operators

OPS = '# größe\n[up]\nk = 64\nn = 16\nweight = "int8"\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops.toml").write_text(OPS)


def fractalmm(command):
    return CliRunner().invoke(main, command, catch_exceptions=False)


def as_json(command):
    result = fractalmm(f"{command} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def error_of(command):
    result = fractalmm(command)
    assert result.exit_code == 1 and result.stderr.count("\n") == 1, result.output
    return result.stderr


def test_compile_inspect_and_check():
    assert as_json("compile ops.toml -o out/kernels -t portable --wheel --wheel-version 2.1")["path"].endswith(".whl")
    assert len(list(Path("out").glob("kernels-2.1-py3-none-manylinux_2_*.whl"))) == 1
    described = as_json("inspect out/kernels")["operators"]["up"]
    assert (described["k"], described["weight"], described["targets"]) == (64, "int8", ["portable"])
    assert "up: kind=weight_quant_matmul, k=64" in fractalmm("inspect out/kernels").stdout
    assert as_json("check out/kernels") == [{"operator": "up", "target": "portable", "error": None}]


@pytest.mark.thorough
def test_check_runs_every_mode():
    assert [row["error"] for row in as_json("check")] == [None] * len(verification.SAMPLE_OPERATORS)


def test_check_runs_every_target_and_can_fail(monkeypatch):
    assert as_json("check ops.toml -t all")[-1]["target"] == "portable"
    monkeypatch.setattr(fm.Kernel, "__call__", lambda self, x, w, **rest: np.zeros((len(x), 16), BF16))
    result = fractalmm("check ops.toml")
    assert result.exit_code == 1 and "WRONG: 16 of 16 elements" in result.stdout


def test_inspect_a_weight_file():
    fm.save_weights("w.safetensors", {"up": fm.quantize(np.ones((64, 16)), "mxfp4"), "bias": np.ones(16, BF16)})
    weights = as_json("inspect w.safetensors")["weights"]
    assert (weights["up"]["bytes"], weights["bias"]) == (544, {"dtype": "bfloat16", "shape": [16], "bytes": 32})
    assert "not a weight file" in error_of("inspect ops.toml")


def test_show():
    assert 'T.sblock("dot")' in fractalmm("show ops.toml -s te").stdout
    assert "fmla" in as_json("show ops.toml up -s asm -t aarch64")["source"]
    assert "NAME is 'down', but must be 'up'" in error_of("show ops.toml down")


def test_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert as_json("cache")["entries"] == 0
    fractalmm("show ops.toml")
    assert as_json("cache")["bytes"] > 0
    assert as_json("cache --clear")["entries"] == 0


def test_demo_on_a_checkpoint():
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.standard_normal(shape).astype(BF16)
        for name, shape in [("a", (48, 200)), ("b", (48, 200)), ("norm", (9,))]
    }
    safetensors.numpy.save_file(tensors, "model.safetensors")
    assert [(row["layer"], row["k"], row["n"], row["m"]) for row in as_json("demo .")] == [
        ("a", 200, 48, m) for m in (1, 16, 256)
    ]
    assert "does not exist" in error_of("demo missing.safetensors")
    assert "not a whole safetensors file" in error_of("demo ops.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_editors_save_them(encoding):
    Path("ops.toml").write_bytes(OPS.replace("\n", "\r\n").encode(encoding))
    assert read_operators(Path("ops.toml")) == {"up": fm.WeightQuantMatmul(64, 16, weight="int8")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            OPS + "groupsize = 32",
            "[up] has the key 'groupsize', which weight_quant_matmul does not. Did you mean 'group_size'?",
        ),
        (OPS + "m = 4", "It takes k, n, x,"),
        (OPS + 'x = "bf16"', "Did you mean 'bfloat16'?"),
        (OPS + 'kind = "allgather"', "Did you mean 'all_gather_matmul'?"),
        (OPS + 'group_size = "32"', "[up] group_size is '32', but must be an integer"),
        (OPS + "bias = True", "not valid TOML"),
        (OPS + OPS, "line 7"),
        (OPS + "bias =\xa0true", r"in 'bias =\xa0true'"),
        (OPS.replace("n = 16", ""), "[up] lacks n"),
        (OPS.replace("[up]", "[mlp.up]"), "[mlp.up] is a table within a table"),
        (OPS.replace("[up]", "[up-proj]"), "Try 'up_proj'"),
        (OPS.replace("[up]", "[[up]]"), "'up' is not a table"),
        ('[g]\nk = 1\nn = 1\nx1 = "int8"\nmode = "per-token"', "Did you mean 'per_token'?"),
        ('[r]\nkind = "matmul_reduce"\nk = 32\nn = 32\nepilogue = "swiglu"', "cannot pair columns"),
        ('[r]\nkind = "matmul_reduce"\nk = 32\nn = -1\nepilogue = "relu"', "[r] n is -1"),
        ("", "lists no operator"),
        pytest.param("#" * (1 << 21), "over 1 MiB", id="huge"),
    ],
)
def test_a_mistake_gets_its_key_and_a_suggestion(text, message):
    Path("ops.toml").write_text(text)
    assert message in error_of("compile ops.toml -o kernels")
    assert not Path("kernels").exists()
