import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import bits, examples, launch, python_command

import fractalmm as fm
from fractalmm.packaging.host import resolve_target
from fractalmm.schedules.search import Search
from fractalmm.schedules.settings import Override, Schedule, Tiling
from fractalmm.schedules.space import CpuSpace, GatheringSpace
from fractalmm.tuning import workers
from fractalmm.tuning.bench import Bench, TimingRequest
from fractalmm.tuning.database import Database
from fractalmm.tuning.lookup import key_here
from fractalmm.tuning.ranks import TuningRanks
from fractalmm.tuning.timer import faster

OP = fm.WeightQuantMatmul(520, 200, "float16", "int4", 128)
TOML = '[up]\nk = 520\nn = 200\nx = "float16"\ngroup_size = 128\n'

# Workers whose clock says what `cost(tiling, m)` does, and whose kernels are the default's, so that a run's outcome
# is certain and its trials are quick.
WORKER = """
import os, signal, time
import numpy as np
from fractalmm.tuning import bench, worker

{cost}

default = bench.compile
def compile(op, target, schedule=None):
    kernel = default(op, target)
    return spoil(kernel, schedule.tilings[0]) if schedule else kernel

def timed(self, request):
    m, rounds = request.m, request.rounds
    rows = [cost(s.tiling_for(m), m) if s else 1 for s in request.schedules] + [0.5] * request.with_floor
    return 1e-4 * np.array(rows)[:, None] * np.random.default_rng(0).normal(1, 0.002, (len(rows), rounds))

bench.compile, bench.Bench.time_schedules = compile, timed
worker.main()
"""
UNROLLED_WINS = "cost = lambda tiling, m: 1 if tiling.unroll == 1 else 0.8 if 4 <= m <= 40 else 1.3"


@pytest.fixture
def scripted(monkeypatch):
    """Sets the workers' `cost` and `spoil`, and ends the search after a number of trials instead of at a time."""

    ask = Search.ask

    def script(code, trials):
        asked = []
        monkeypatch.setattr(Search, "ask", lambda self: ask(self) if asked.append(1) or len(asked) <= trials else None)
        source = WORKER.format(cost=f"spoil = lambda kernel, tiling: kernel\n{code}")
        monkeypatch.setattr(workers, "COMMAND", python_command(source))

    monkeypatch.setattr(workers, "_MOST_WORKERS", 1)
    return script


def test_a_winner_takes_over_where_it_wins_and_a_second_run_goes_on(scripted, tmp_path):
    scripted(UNROLLED_WINS, 30)
    report = fm.tune(OP, m=16, seconds=600, database=tmp_path)
    assert [m for m in range(1, 99) if report.schedule.tiling_for(m).unroll > 1] == list(range(4, 33))
    (timing,) = report.timings
    assert timing.tuned / timing.default == pytest.approx(0.8, 0.02) and "1.25x" in str(report)
    assert report.history[16][0] == (0, 1) and report.history[16][-1][1] < 0.81
    assert fm.compile(OP, database=tmp_path).schedule == report.schedule
    report.plot(tmp_path / "report.png")
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")

    # The machine has changed its mind, and the choice is taken back.
    scripted("cost = lambda tiling, m: 1 if tiling.unroll == 1 else 1.2", 25)
    again = fm.tune(OP, m=16, seconds=600, database=tmp_path)
    assert again.resumed == report.trials < again.trials
    assert all(tiling.unroll == 1 for tiling in again.schedule.tilings)


@pytest.mark.thorough
def test_a_shape_first_tries_what_won_on_another(scripted, tmp_path):
    scripted(UNROLLED_WINS, 30)
    fm.tune(OP, m=16, seconds=600, database=tmp_path)
    scripted(UNROLLED_WINS, 1)
    other = replace(OP, k=1030, n=330)
    reports = fm.tune(
        {"other": other, "x1": fm.QuantizeX1(64, "float16", "int8")}, m=20, seconds=600, database=tmp_path
    )
    assert list(reports) == ["other"] and reports["other"].trials == 1
    assert reports["other"].schedule.tiling_for(20).unroll > 1


def test_a_candidate_that_was_only_lucky_is_not_chosen(scripted, tmp_path):
    scripted("seen = []\ncost = lambda tiling, m: 0.7 if seen.append(tiling) or seen.count(tiling) <= 2 else 1", 8)
    report = fm.tune(OP, m=4, seconds=600, database=tmp_path)
    assert report.history[4][-1][1] < 0.75 and Database(tmp_path).choices() == []
    assert report.timings[0].tuned == report.timings[0].default


@pytest.mark.thorough
def test_a_crash_a_hang_or_a_wrong_answer_costs_one_trial(scripted, tmp_path):
    spoil = f"""
def spoil(kernel, tiling):
    number = len(open({str(tmp_path / "trials.jsonl")!r}).readlines())
    if number == 1: os.kill(os.getpid(), signal.SIGKILL)
    if number == 2: time.sleep(3600)
    def wrong(*arguments, **more):
        y = kernel(*arguments, **more)
        y[-1, -1] += len(y) % 2  # only in a tail
        return y
    return wrong if number == 3 else kernel
cost = lambda tiling, m: 1
"""
    scripted(spoil, 5)
    report = fm.tune(OP, m=4, seconds=600, database=tmp_path)
    crashed, hung, wrong = report.errors
    assert "SIGKILL" in crashed and "still running" in hung and "1 of 1400 elements are out of bounds" in wrong
    assert report.trials == 5 and report.timings


def command(folder, seconds):
    (folder / "ops.toml").write_text(TOML)
    tune = "tune", folder / "ops.toml", "-m", "1, 5", "--seconds", str(seconds), "-d", folder / "tuning"
    return [sys.executable, "-m", "fractalmm", *tune]


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def start_job():
    """Starts a process that Ctrl-C interrupts, though a shell's background job would have it ignore that."""
    jobs, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *arguments, **options: jobs.append(subprocess.Popen(*arguments, **options)) or jobs[-1]
    signal.signal(signal.SIGINT, before)
    for job in jobs:
        with job:
            job.kill()


@pytest.mark.thorough
def test_two_runs_share_a_database_and_a_kill_or_ctrl_c_loses_nothing(tmp_path, start_job):
    trials = tmp_path / "tuning" / "trials.jsonl"
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    runs = [start_job(command(tmp_path, 900), stderr=subprocess.PIPE, text=True, env=environment) for _ in range(2)]
    while len(lines_of(trials)) < 6 and all(process.poll() is None for process in runs):
        time.sleep(0.1)
    before = lines_of(trials)
    for process, ending in zip(runs, (signal.SIGINT, signal.SIGKILL), strict=True):
        process.send_signal(ending)
    # A worker that outlived its parent would hold the pipe open.
    assert [process.communicate(timeout=60)[1].strip() for process in runs] == ["Aborted!", ""]
    assert lines_of(trials)[: len(before)] == before and len(Database(tmp_path / "tuning").trials()) >= 6
    assert not list(tmp_path.glob("fractalmm-tuning-*"))


def test_a_run_that_has_no_time_says_so(tmp_path):
    report = fm.tune(OP, seconds=0.01, database=tmp_path)
    assert (report.trials, report.timings) == (0, []) and "time ran out" in str(report)
    assert report.schedule == fm.compile(OP).schedule


RANK = """
import fractalmm as fm, pytest, sys
from mpi4py import MPI
from fractalmm.schedules.search import Search
from fractalmm.tuning import run, studies

comm, asked, ask = MPI.COMM_WORLD, [], Search.ask
op = fm.AllGatherMatmul(128, 40 + 8 * comm.rank, "int8")
with pytest.raises(fm.MismatchError, match=r"m is .8. on rank 0 but .9. on rank 1"):
    fm.tune(op, m=8 + comm.rank, database=sys.argv[1], comm=comm)
with pytest.raises(fm.ArgumentError, match="seconds is -1"):
    fm.tune(op, seconds=1 - 2 * comm.rank, database=sys.argv[1], comm=comm)

Search.ask = lambda self: ask(self) if asked.append(1) or len(asked) <= 8 else None
# Whatever the clock says, the first way of gathering that was tried is the winner.
studies.GatheringStudy.finalists = lambda self: [trial.setting for trial in self.trials[:1]]
studies.GatheringStudy.speedup = lambda self, setting, incumbent: 1.5
run.faster, run._MOST_FINAL_ROUNDS = lambda *times: False, 8
studies.TilingStudy.widest = studies.Study.widest
report = fm.tune(op, m=8, seconds=600, database=sys.argv[1], comm=comm)
assert not report.errors and report.timings and len(set(comm.allgather(report.schedule))) == 1
assert fm.compile(op, database=sys.argv[1]).schedule == report.schedule
assert report.schedule.gathering != fm.compile(op).schedule.gathering

asked.clear()
op = fm.WeightQuantMatmulReduce(64 + 32 * comm.rank, 40, scatter=True, epilogue="t0 + a0", operands=["element float32"])
report = fm.tune(op, m=9, seconds=600, database=sys.argv[1], comm=comm)
assert not report.errors and report.schedule.gathering != fm.compile(op).schedule.gathering
"""


def test_a_sum_is_checked_against_each_ranks_own_operator():
    def check(comm):
        op = fm.WeightQuantMatmulReduce(64 + 32 * comm.rank, 40, bias="float32")
        return Bench(key_here(op, "cpu"), TuningRanks(comm)).time_schedules(TimingRequest([None], 5, 1, 1)).shape

    assert fm.run_local(2, check) == [(1, 1)] * 2  # a result out of bounds would have raised


@pytest.mark.thorough
def test_ranks_tune_together_and_agree(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    job = launch("mpiexec", 2, "-m", "mpi4py", tmp_path / "rank.py", tmp_path / "tuning")
    assert job.returncode == 0, job.stderr
    assert {(trial.ranks, type(trial.setting).__name__) for trial in Database(tmp_path / "tuning").trials()} == {
        (2, "Tiling"),
        (2, "Gathering"),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"m": []}, "m is empty"),
        ({"m": [0]}, "m is 0"),
        ({"m": 10**6}, "m is 1000000"),
        ({"seconds": math.nan}, "seconds is nan"),
        ({"target": "tpu"}, "target is 'tpu'"),
        ({"database": __file__}, "which is a file"),
        ({"database": None}, "database is a NoneType"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path):
    with pytest.raises(fm.ArgumentError, match=message):
        fm.tune(OP, **{"database": tmp_path} | arguments)


def test_a_target_that_does_not_run_here(tmp_path):
    with pytest.raises(fm.CompileError, match="Tune on a machine that runs it"):
        fm.tune(OP, "aarch64" if os.uname().machine == "x86_64" else "x86-64-v3", database=tmp_path)


@examples(4)
@given(st.data())
def test_no_tiling_that_the_tuner_may_try_changes_a_bit(data):
    op = replace(OP, transposed=data.draw(st.booleans()), x=data.draw(st.sampled_from(["float16", "bfloat16"])))
    space = CpuSpace(op.computation(), resolve_target("cpu"), m := data.draw(st.sampled_from([1, 5, 16, 300])))
    tiling = space.setting({name: data.draw(st.sampled_from(values)) for name, values in space.axes.items()})
    arguments = op.random_arguments(m + 1, np.random.default_rng(0))
    found = fm.compile(op, schedule=Schedule((tiling,)))(**arguments)
    assert np.array_equal(bits(found), bits(fm.compile(op)(**arguments)))


def test_the_search_repeats_nothing_and_ends():
    search, seen = Search(GatheringSpace([64]), {}), []
    while (setting := search.ask()) is not None:
        seen.append(setting)
        search.tell(setting, setting.chunk_rows / 100)
    assert len(set(seen)) == len(seen) > 50


def test_the_search_takes_single_steps_from_the_best_setting():
    space = GatheringSpace([64])
    start = fm.Gathering(64, 32, 4)
    search = Search(space, {start: 1.0})
    steps = [search.ask(), search.ask()]
    assert all(sum(value != vars(start)[name] for name, value in vars(step).items()) == 1 for step in steps)
    search.ask()  # the estimator's turn
    search.tell(best := fm.Gathering(65, 256, 32), 0.5)
    assert sum(value != vars(best)[name] for name, value in vars(search.ask()).items()) == 1


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 12), st.integers(1, 3)), max_size=5))
def test_overrides_change_just_their_own_rows(ranges):
    schedule = Schedule((Tiling(4, 4, 1), Tiling(20, 5, 1), Tiling(0, 6, 1)))
    expected = {m: schedule.tiling_for(m).rows for m in range(1, 50)}
    for first, length, rows in ranges:
        schedule = schedule.with_changes([Override(first, Tiling(length and first + length - 1, rows, 1))])
        expected |= dict.fromkeys(range(first, first + length if length else 50), rows)
    assert {m: schedule.tiling_for(m).rows for m in expected} == expected


def test_a_gain_must_stand_out_from_the_noise():
    rng = np.random.default_rng(0)

    def wins(gain, noise):
        return sum(faster(*rng.lognormal([[-gain], [0]], noise, (2, 12))) for _ in range(500))

    assert wins(0, 0.1) <= 10 and wins(0.005, 0.001) == 0 and wins(0.1, 0.02) == 500
