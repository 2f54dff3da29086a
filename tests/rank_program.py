"""What each process does in test_launchers.py: `rank_program.py LAUNCHER SCENARIO`."""

import os
import sys
import time

import numpy as np
import pytest
from gather_cases import Case

import fractalmm as fm
from fractalmm.runtime.communicators.exchange import Exchange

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


def progress():
    """A large message arrives while this thread makes no call to the transport."""
    piece = 8 << 20
    gathered = np.zeros(size * piece, np.uint8)
    gathered[rank * piece :][:piece] = 1
    with Exchange(comm, None) as exchange:
        exchange.agree(())
        exchange.start(0, gathered, 0, piece, piece)
        exchange.watch()
        deadline = time.monotonic() + 60
        while not gathered.all():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        exchange.wait(0)


if scenario == "works":
    results(), disagreements(), progress()
assert (fm.all_gather_matmul(x1, x2, comm)[0] == 256).all()
if scenario != "works":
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
