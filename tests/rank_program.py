"""What each process does in test_launchers.py: `rank_program.py LAUNCHER SCENARIO`."""

import os
import signal
import sys
import time

import numpy as np
import pytest
from gather_cases import Case

import fractalmm as fm

launcher, scenario = sys.argv[1:]
if launcher == "mpiexec":
    sys.modules["torch"] = None  # tvm-ffi would import it, which is slow
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    rank, size = comm.rank, comm.size
else:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    comm, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()

x1, x2 = np.ones((4, 256), "float16"), np.ones((256, 64), "float16")


def say(text):
    os.write(1, f"{text}\n".encode())


def results():
    for mode, dtype in [("plain", "bfloat16"), ("per_block", "float8_e4m3fn"), ("per_token", "int4")]:
        for m in (0, 3, 150):
            case = Case.random(m, mode, dtype, size, m, 2001, 40, bias="float32")
            case.check(rank, *fm.all_gather_matmul(comm=comm, **case.arguments[rank]))
    assert fm.quantize_x1(np.full((1, 1), 448.0 * (rank + 1)), "float8_e4m3fn", comm=comm)[1] == size


def disagreements():
    with pytest.raises(fm.MismatchError, match=r"m is 4 on rank 0 but 3 on rank"):
        fm.all_gather_matmul(x1[: 3 if rank else 4], x2, comm)
    with pytest.raises(fm.ArgumentError, match="x2 is float64"):
        fm.all_gather_matmul(x1, x2.astype(float) if rank == 1 else x2, comm)


def sums():
    for scatter in (False, True):
        op = fm.WeightQuantMatmulReduce(64, 4100, "float16", "int8", bias=True, scatter=scatter)
        kernel = fm.compile(op)
        for m in (0, 1, 1, 7, 7, 300):
            each = op.random_for_ranks(m, size, np.random.default_rng(m))
            op.expected(each, rank).check(op.on_rank(kernel, each[rank], comm))


def interrupted():
    """Ctrl-C ends a wait for a rank that never comes."""
    own = comm.Dup()
    fm.all_gather_matmul(x1, x2, own)
    if rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            fm.all_gather_matmul(x1, x2, own)
        with pytest.raises(fm.CollectiveError, match="rank 0 was interrupted"):
            fm.all_gather_matmul(x1, x2, own)


if scenario == "works":
    results(), sums(), disagreements()
assert (fm.all_gather_matmul(x1, x2, comm)[0] == 256).all()
if scenario == "is interrupted":
    interrupted()
    say(f"rank {rank} goes on")
    comm.Barrier()
elif scenario != "works":
    if rank == 2:
        print(f"rank 2 {scenario}", flush=True)
        time.sleep(0 if scenario == "dies" else 250)
        os._exit(3)
    try:
        fm.all_gather_matmul(x1, x2, comm, timeout=2)
    except fm.CollectiveError as error:
        say(error)
        time.sleep(3)  # the launcher ends every rank with the first
        raise
say(f"rank {rank} of {size} is done")
if launcher == "torchrun":
    dist.destroy_process_group()
