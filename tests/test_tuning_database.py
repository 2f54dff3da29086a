import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import fractalmm as fm
from fractalmm import cli, verification
from fractalmm.packaging import contents as export
from fractalmm.packaging import sources
from fractalmm.packaging.host import resolve_target
from fractalmm.runtime.communicators.gathering import Gathering
from fractalmm.schedules.cuda.tiling import GpuTiling
from fractalmm.schedules.settings import Override, Tiling
from fractalmm.tuning.database import CHOICES, Choice, Database, Key
from fractalmm.tuning.lookup import key_here, schedule_anywhere, schedule_here

OP = fm.WeightQuantMatmul(200, 70, "float16", "int4", 32)
TILING = Tiling(9, 3, 1, row_tiles=3, unroll=2)


@pytest.fixture
def database(tmp_path):
    found = Database(tmp_path / "tuning", create=True)
    found.add_choices([Choice(key_here(OP, "cpu"), Override(3, TILING), 1.2)])
    return found.path


def test_compile_and_the_one_call_functions_use_it(database, monkeypatch):
    kernel, default = fm.compile(OP, database=database), fm.compile(OP).schedule
    assert [kernel.schedule.tiling_for(m) == TILING for m in (2, 3, 9, 10)] == [False, True, True, False]
    assert kernel.schedule.tilings[-1] == default.tilings[-1]
    verification.verify(OP, kernel)
    compiled, arguments = [], OP.random_arguments(5, np.random.default_rng(0))
    monkeypatch.setattr(sources, "compile", lambda *given: compiled.append(fm.compile(*given)) or compiled[-1])
    for _ in range(2):
        OP.expected([arguments]).check(fm.weight_quant_matmul(**arguments, database=database))
    monkeypatch.setenv("HOME", str(database.parent))
    OP.expected([arguments]).check(fm.weight_quant_matmul(**arguments, database=f"~/{database.name}"))
    assert [each.schedule for each in compiled] == [kernel.schedule]


def test_export_uses_it_whatever_machine_it_came_from(database, tmp_path, monkeypatch):
    gathered, key = fm.AllGatherMatmul(64, 16), replace(key_here(OP, "portable"), hardware="elsewhere")
    changes = [(key, Override(3, TILING)), (replace(key, op=gathered), Gathering(5, 6, 7))]
    Database(database).add_choices(Choice(*change, 1.1) for change in changes)
    schedules, build = {}, export.Build
    monkeypatch.setattr(export, "Build", lambda op, *rest: schedules.update({op: rest[1]}) or build(op, *rest))
    path = fm.export({"up": OP, "qkv": gathered}, tmp_path / "kernels", ["portable"], database)
    assert TILING in schedules[OP].tilings
    (variant,) = json.loads((path / "manifest.json").read_text())["operators"]["qkv"]["variants"]
    assert variant["gathering"]["overlap_from"] == 5
    verification.verify(OP, fm.load(path).up)


def test_a_choice_for_another_target_does_not_hide_that_of_a_similar_operator(database):
    fused = replace(OP, epilogue="t0 * t0")
    Database(database).add_choices([Choice(Key(fused, "aarch64-i8mm", "elsewhere"), Override(1, TILING), 1.1)])
    choices, target = Database(database).choices(), key_here(OP, "cpu").target
    assert schedule_here(choices, fused, "cpu").tiling_for(3) == TILING
    assert schedule_anywhere(choices, fused, resolve_target(target)).tiling_for(3) == TILING


def test_what_was_tuned_on_other_hardware_is_reported_and_skipped(database, threads):
    threads(fm.get_num_threads() + 1)
    with pytest.warns(fm.TuningWarning, match=r"it is for .* threads \d+, and this is .* threads \d+"):
        assert fm.compile(OP, database=database).schedule == fm.compile(OP).schedule


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"version": 1', '"version": 2', "format version 2"),
        ('"unroll"', '"unravel"', "no setting 'unravel'"),
        ('"panels": 1', '"panels": 900', "panels is 900"),
        ('"panels": 1', '"panels": "__import__(\'os\')"', "panels is"),
        ('"target": "', '"target": "old-', "target is 'old-"),
        ('"weight": "int4"', '"weight": "int3"', "weight is int3"),
        ("[3, 9]", "[9, 3]", "the first number of rows is 9"),
        ('"rows": [', '"sizes": [', "it lacks 'rows'"),
        ("{", "<<<<<<< HEAD", "it is damaged"),
    ],
)
def test_a_record_that_no_longer_applies_is_reported_and_skipped(database, old, new, reason):
    good = (database / CHOICES).read_text()
    (database / CHOICES).write_text(good.replace(old, new, 1) + good)
    with pytest.warns(fm.TuningWarning, match=f"skipped line 1: .*{reason}"):
        assert [choice.change.tiling for choice in Database(database).choices()] == [TILING]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_can_be_read_and_added_to(database, encoding):
    path, (choice,) = database / CHOICES, Database(database).choices()
    path.write_bytes(("\r\n" + path.read_text().strip()).encode(encoding))
    Database(database).add_choices([choice])
    with warnings.catch_warnings(action="error"):
        assert Database(database).choices() == [choice] * 2


def test_a_line_that_was_cut_short_costs_only_itself(database):
    path, (choice,) = database / CHOICES, Database(database).choices()
    path.write_bytes(path.read_bytes() + path.read_bytes()[:99])
    Database(database).add_choices([choice])
    with pytest.warns(fm.TuningWarning, match="skipped line 2:"):
        assert Database(database).choices() == [choice] * 2


SAMPLE = Path(__file__).parent / "samples" / "tuning_v1"
VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists)


@given(st.data())
def test_no_field_can_break_the_reader(tmp_path, data):
    for source in SAMPLE.iterdir():
        record = inner = json.loads(data.draw(st.sampled_from(source.read_text().splitlines())))
        while isinstance(inner[name := data.draw(st.sampled_from(sorted(inner)))], dict) and data.draw(st.booleans()):
            inner = inner[name]
        inner[name] = data.draw(VALUES)
        (tmp_path / source.name).write_text(json.dumps(record))
    for read in (Database(tmp_path).choices, Database(tmp_path).trials):
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert len({record.key for record in read()}) + len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_version_1_still_opens():
    changes = [choice.change for choice in Database(SAMPLE).choices()]
    assert changes == [Override(3, TILING), Gathering(5, 6, 7), Override(65, GpuTiling(0, 64, 2, parts=3))]
    assert [(trial.ratio, trial.error) for trial in Database(SAMPLE).trials()] == [(0.8, None), (np.inf, "it hung")]


def test_a_database_that_is_not_there(tmp_path):
    with pytest.raises(fm.FormatError, match=r"has no choices\.jsonl\. Run tune"):
        fm.compile(OP, database=tmp_path / "tunign")


def test_the_command_line(database, tmp_path):
    (tmp_path / "ops.toml").write_text('[up]\nk = 200\nn = 70\nx = "float16"\ngroup_size = 32\n')
    (database / CHOICES).write_text((database / CHOICES).read_text() + "junk\n")

    def run(*words):
        return CliRunner().invoke(cli.main, [words[0], str(tmp_path / "ops.toml"), "-d", str(database), *words[1:]])

    shown = run("show")
    assert "multiply_9" in shown.stdout and shown.stderr.startswith("Warning: ")
    assert "suffix is '.doc'" in run("tune", "--plot", "report.doc").stderr
    assert "'x' is not a valid integer" in run("tune", "-m", "1,x").stderr
    assert json.loads(run("tune", "--seconds", "0.01", "--json").stdout)["up"]["trials"] == 0
    assert (database / "report.png").exists()
