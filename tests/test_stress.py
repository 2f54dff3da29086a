"""Long runs, interruptions, and files that are not as they should be."""

import json
import os
import resource
import signal
import subprocess
import tomllib
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from support import (
    every_float_target,
    fenced_arguments,
    kernel_for,
    python_command,
    random_weight,
    run_on,
    run_python,
    thorough,
)

import fractalmm as fm
from fractalmm import reference
from fractalmm.cli.operator_files import read_operators
from fractalmm.formats.table import FORMATS
from fractalmm.operators.scaled import MODES
from fractalmm.schedules.settings import Override, Tiling
from fractalmm.tuning.database import Choice, Database
from fractalmm.tuning.lookup import key_here

OP = fm.WeightQuantMatmul(64, 16, "float16", "int4")
TOML = (Path(__file__).parents[1] / "tutorials" / "ops.toml").read_bytes()


@pytest.mark.thorough
def test_memory_stays_flat_over_many_calls():
    code = """
        import numpy as np, torch, fractalmm as fm
        from fractalmm.torch import QuantLinear
        from support import constant_weight

        def growth(call, count):
            resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
            for _ in range(count // 10):
                call()
            before = resident()
            for _ in range(count):
                call()
            return resident() - before

        x, x2, w = np.ones((2, 64), np.float16), np.ones((64, 16), np.float16), constant_weight("int4", 64, 16)
        layer, tensor = QuantLinear(w), torch.from_numpy(x)
        print(growth(lambda: fm.weight_quant_matmul(x, w), 100_000), growth(lambda: layer(tensor), 100_000))
        for rows in (x, x.repeat(40, 0)):
            print(*fm.run_local(2, lambda comm: growth(lambda: fm.all_gather_matmul(rows, x2, comm), 1000)))
    """
    assert max(map(int, run_python(code).split())) < 1 << 20


@pytest.mark.parametrize("mode", MODES)
def test_the_collective_stays_within_its_arrays(mode):
    op = fm.AllGatherMatmul(131, 33, MODES[mode][-1], mode=mode, bias=True, layout="nd", transposed=len(mode) % 2 == 1)
    kernel, arguments = kernel_for(3, op), op.random_arguments(3, np.random.default_rng(0))
    for at_end in (False, True):
        y = kernel.op.alone(kernel, fenced_arguments(arguments, at_end))
        op.expected([arguments]).check(y)


def _ends(values, rng):
    """A sample in which a few are zero, subnormal, or near the ends of their type's range."""
    info, values = ml_dtypes.finfo(values.dtype), values.copy()
    ends = np.array([info.smallest_subnormal, info.smallest_normal, 1 / float(info.max), 0], values.dtype)
    values.flat[rng.integers(0, values.size, 4)] = ends
    return values


@every_float_target
@pytest.mark.parametrize(
    ("x_type", "weight", "transposed"),
    [
        ("float16", "int4", True),
        ("bfloat16", "int4", False),
        thorough("bfloat16", "int8", True),
        ("float32", "float4_e2m1fn", False),
    ],
)
def test_activations_at_every_exponent_and_tiny_scales(target, x_type, weight, transposed):
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(x_type)
    offset = None if weight.startswith("float") else "float32"
    w = random_weight(rng, weight, 70, 19, 32, "float32", offset, transposed)
    w = fm.QuantizedWeight(w.packed, _ends(w.scale * np.float32(2**-12), rng), w.offset, 32)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    x = (rng.uniform(-1, 1, (len(exponents), 70)) * 2.0 ** exponents[:, None]).astype(x_type)
    reference.weight_quant_matmul(x, w).check(run_on(target, x, w))


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "per_channel"])
def test_a_collectives_nan_stays_in_its_row(mode):
    op = fm.AllGatherMatmul(131, 33, MODES[mode][0], mode=mode)
    kernel, arguments = kernel_for(9, op), op.random_arguments(9, np.random.default_rng(0))
    clean = kernel.op.alone(kernel, arguments)
    if FORMATS[op.x1].integer:
        arguments["x1_scale"][4] = np.nan
    else:
        arguments["x1"].data[4, -1] = FORMATS[op.x1].encode(np.float32([np.nan]))[0]
    y = kernel.op.alone(kernel, arguments)
    assert np.isnan(y[4]).all() and np.array_equal(np.delete(y, 4, 0), np.delete(clean, 4, 0))


@contextmanager
def disk_full_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def stored(tmp_path):
    """A folder with a checkpoint, and a weight file from an earlier conversion."""
    safetensors.numpy.save_file(
        {f"l{i}.weight": np.ones((256, 256), "f") for i in range(4)}, tmp_path / "in.safetensors"
    )
    fm.convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors", "int4")
    return tmp_path


def contents(folder):
    """Without the hidden folder in which a killed process was writing."""
    files = (path for path in folder.rglob("*") if path.is_file() and str(path.relative_to(folder))[0] != ".")
    return {path: path.read_bytes() for path in files}


@pytest.mark.parametrize("room", [100_000, 264_300])
def test_a_full_disk_while_converting(stored, room):
    before = contents(stored)
    with disk_full_at(room), pytest.raises(OSError, match="File too large"):
        fm.convert(stored / "in.safetensors", stored / "out.safetensors", "int8")
    assert contents(stored) == before and len(list(stored.iterdir())) == 2


def test_a_full_disk_while_tuning_costs_one_line(tmp_path):
    database, choice = Database(tmp_path, create=True), Choice(key_here(OP, "cpu"), Override(1, Tiling(1, 1, 1)), 1.5)
    database.add_choices([choice])
    with disk_full_at((tmp_path / "choices.jsonl").stat().st_size + 50), pytest.raises(OSError, match="File too large"):
        database.add_choices([choice])
    database.add_choices([choice])
    with pytest.warns(fm.TuningWarning, match="skipped line 2:"):
        assert database.choices() == [choice] * 2


@pytest.mark.parametrize(
    "call",
    [
        "fm.convert('in.safetensors', 'out.safetensors', 'int8')",
        "fm.export({'other': fm.WeightQuantMatmul(32, 16)}, 'kernels', 'portable')",
    ],
    ids=["convert", "export"],
)
@pytest.mark.thorough
def test_a_kill_just_before_the_end_leaves_what_was_stored(stored, call):
    if "export" in call:
        fm.export({"up": OP}, stored / "kernels", "portable")
    before = contents(stored)
    code = f"""
        import os, fractalmm as fm
        from fractalmm.packaging import publish
        replace, kill = os.replace, lambda *paths: os.kill(os.getpid(), 9)
        # The cache replaces its own files too, unless an earlier test has filled it.
        os.replace = lambda new, old: (kill if old.parent.samefile(".") else replace)(new, old)
        publish._swap = kill
        {call}
    """
    assert subprocess.run(python_command(code), cwd=stored).returncode == -signal.SIGKILL
    assert contents(stored) == before and len(list(stored.glob(".*"))) == 1
    fm.save_weights(stored / "other.safetensors", {})
    assert list(stored.glob(".*")) == []


def test_a_write_leaves_another_that_is_under_way_alone(tmp_path):
    def slowly():
        fm.save_weights(tmp_path / "inner", {})
        yield "one", np.ones(1)

    fm.save_weights(tmp_path / "outer", slowly())
    assert fm.load_weights(tmp_path / "outer") == {"one": 1}


@pytest.mark.thorough
def test_a_kill_while_storing_a_kernel_leaves_the_cache_usable(tmp_path):
    call = "print(fm.weight_quant_matmul(np.ones((1, {0}), 'f'), constant_weight('int4', {0}, 1))[0, 0])"
    start = "import os, numpy as np, fractalmm as fm; from support import constant_weight; "
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    killed = f"{start}{call.format(32)}; os.replace = lambda *paths: os.kill(os.getpid(), 9); {call.format(64)}"
    assert subprocess.run(python_command(killed), env=environment).returncode == -signal.SIGKILL
    before = contents(tmp_path)
    assert run_python(f"{start}{call.format(32)}; {call.format(64)}", env=environment).split() == ["32.0", "64.0"]
    assert before.items() < contents(tmp_path).items()


@pytest.mark.parametrize(
    "call",
    [
        lambda: fm.WeightQuantMatmul(2**31, 16),
        lambda: fm.AllGatherMatmul(16, 2**31),
        lambda: fm.Packed(b"", "int4", (2**31, 2**31)),
        lambda: fm.pack(np.broadcast_to(np.int8(0), (2**31, 2**31)), "int4"),
        lambda: fm.quantize(np.broadcast_to(np.float16(0), (2**31, 2**20)), "int4"),
        lambda: fm.quantize_x2(np.broadcast_to(np.float16(0), (2**20, 2**31)), "int8", "per_channel"),
        lambda: fm.tune(OP, m=2**31),
        lambda: fm.run_local(2**31, print),
        lambda: fm.set_num_threads(2**31),
    ],
)
def test_a_size_past_its_limit_is_refused_before_anything_is_allocated(call):
    with pytest.raises(fm.ArgumentError, match="2147483648"):
        call()


@given(st.lists(st.tuples(st.integers(0, len(TOML)), st.integers(0, 9), st.binary(max_size=4)), max_size=3))
def test_no_edit_can_break_the_reader_of_operator_lists(tmp_path, edits):
    data = TOML
    for position, length, replacement in edits:
        data = data[:position] + replacement + data[position + length :]
    (tmp_path / "ops.toml").write_bytes(data)
    try:
        operators = read_operators(tmp_path / "ops.toml")
    except fm.ArgumentError as error:
        assert data != TOML and "ops.toml" in str(error)
    else:
        tables = tomllib.loads(data.decode("utf-8-sig", "replace"))
        assert {name: (op.k, op.n) for name, op in operators.items()} == {
            n: (t["k"], t["n"]) for n, t in tables.items()
        }


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["format", "version", "digest"]), inner),
)


@given(VALUES)
def test_no_manifest_but_an_exports_own_is_accepted(tmp_path, manifest):
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(fm.FormatError):
        fm.load(tmp_path)
