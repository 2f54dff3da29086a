"""One of two ranks. They use NCCL if each can have a GPU, and otherwise share one through Gloo, which NCCL refuses."""

import sys

import numpy as np
import torch
import torch.distributed

from fractalmm import verification
from fractalmm.runtime.arrays import as_array, to_host

from .checks import packages
from .run import record


def main(rank: int, rendezvous: str) -> None:
    backend = "nccl" if torch.cuda.device_count() > 1 else "gloo"
    if backend == "nccl":
        torch.cuda.set_device(rank)
    torch.distributed.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=2)
    group, calls = torch.distributed.group.WORLD, 0
    for package in packages():
        op, rng = package.operators["run"], np.random.default_rng(0)
        for m in (3, 37) if op.gathered else ():  # Gloo cannot send a sum's parts from a GPU
            each = [op.random_arguments(m, rng) for _ in range(2)]
            with torch.cuda.stream(torch.cuda.Stream()):
                y, gathered = package.run(**verification.placed(each[rank], "cuda"), comm=group)
                op.expected(each, rank).check(to_host(as_array("y", y)))
                assert np.array_equal(to_host(gathered.data), np.concatenate([own["x1"].data for own in each]))
            calls += 1
    torch.distributed.destroy_process_group()
    record({"rank": rank, "backend": backend, "collectives": calls})


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
