"""A tensor-parallel FP8 layer with 128 x 128 block scales. It runs unchanged in three ways:

    python tutorials/tensor_parallel.py
    mpiexec -n 4 python tutorials/tensor_parallel.py
    torchrun --nproc-per-node 4 tutorials/tensor_parallel.py

Each rank starts with its share of the tokens and its share of the weight's columns. It ends with its columns of the
output for every token.
"""

import os

import numpy as np

import fractalmm as fm

TOKENS, K, N = 768, 1024, 1536


def layer(comm, rank, size):
    # Every rank draws the same numbers, so that each can check its part of the answer.
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((TOKENS, K), np.float32), rng.standard_normal((K, N), np.float32)
    own_tokens, own_columns = np.split(x, size)[rank], np.split(weight, size, axis=1)[rank]

    x2, x2_scale = fm.quantize_x2(own_columns, "float8_e4m3fn", "per_block")  # once, when the model is loaded
    x1, x1_scale = fm.quantize_x1(own_tokens, "float8_e4m3fn", "per_block")  # at every step

    # The tokens travel as FP8, with their scales, while this rank multiplies its own.
    y, gathered = fm.all_gather_matmul(x1, x2, comm, x1_scale=x1_scale, x2_scale=x2_scale)

    exact = x @ own_columns
    error = np.linalg.norm(y - exact) / np.linalg.norm(exact)
    assert error < 0.05 and gathered.shape == (TOKENS, K)
    print(f"rank {rank} of {size}: y is {y.dtype} {y.shape}, {error:.1%} from float32\n", end="")


# Only the source of the communicator differs. Each launcher leaves its mark in the environment.
if "TORCHELASTIC_RUN_ID" in os.environ:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    layer(dist.group.WORLD, dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
elif {"PMI_RANK", "PMIX_RANK"} & os.environ.keys():
    from mpi4py import MPI

    layer(MPI.COMM_WORLD, MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)
else:
    fm.run_local(4, lambda comm: layer(comm, comm.rank, comm.size))
