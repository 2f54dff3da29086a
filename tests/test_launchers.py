"""Real jobs of several processes."""

import re
from pathlib import Path

import pytest
from support import launch, thorough

PROGRAM = Path(__file__).with_name("rank_program.py")


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    # MPI's ranks spin while they wait, so more of them than cores are slow.
    [
        ("mpiexec", 2),
        thorough("torchrun", 3),
        thorough("mpiexec", 3),
        thorough("mpiexec", 4),
        thorough("torchrun", 2),
        thorough("torchrun", 4),
    ],
)
def test_results_and_disagreements(launcher, ranks):
    job = launch(launcher, ranks, PROGRAM, launcher, "works")
    assert job.returncode == 0, job.stderr
    assert sorted(job.stdout.splitlines()) == [f"rank {rank} of {ranks} is done" for rank in range(ranks)]


@pytest.mark.thorough
@pytest.mark.parametrize("launcher", ["mpiexec", "torchrun"])
def test_a_stalled_rank_is_named_and_the_job_ends(launcher):
    job = launch(launcher, 4, PROGRAM, launcher, "stalls")
    assert job.returncode != 0 and "is done" not in job.stdout
    for rank in (0, 1, 3):
        assert f"rank {rank} gave up: rank 2 did not answer within 2 s." in job.stdout, job.stdout + job.stderr


@pytest.mark.thorough
def test_ctrl_c_ends_a_native_wait():
    job = launch("mpiexec", 2, PROGRAM, "mpiexec", "is interrupted")
    assert "rank 0 goes on" in job.stdout, job.stderr


@pytest.mark.parametrize("launcher", ["mpiexec", thorough("torchrun")])
def test_a_dead_rank_ends_the_job(launcher):
    job = launch(launcher, 3, PROGRAM, launcher, "dies")
    assert job.returncode != 0 and "is done" not in job.stdout
    # The launcher may end the others before they can say why, but none may blame another.
    assert "rank 2 dies" in job.stdout and set(re.findall(r"gave up: rank (\d)", job.stdout)) <= {"2"}
