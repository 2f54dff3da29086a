"""An int4 MLP that is shared among ranks. It runs unchanged in three ways:

    python tutorials/tensor_parallel.py
    mpiexec -n 4 python tutorials/tensor_parallel.py
    torchrun --nproc-per-node 4 tutorials/tensor_parallel.py

Each rank starts and ends with its own tokens. In between it has every token, but only its share of the inner columns.
"""

import os

import numpy as np

import fractalmm as fm

TOKENS, HIDDEN, INNER = 256, 512, 1280


def mlp(comm, rank, size):
    # Every rank draws the same numbers, so that each can check its part of the answer.
    rng = np.random.default_rng(0)
    x = rng.standard_normal((TOKENS, HIDDEN)).astype("bfloat16")
    gate_up = fm.quantize(rng.standard_normal((HIDDEN, 2 * INNER)) / 16, "int4", group_size=64)
    down = fm.quantize(rng.standard_normal((INNER, HIDDEN)) / 16, "int4", group_size=64)

    # Once, when the model is loaded: some rows of the second weight, and those columns of each half of the first.
    own_down = down.shard(rank, size, axis=0)
    own_up = gate_up.part(down.share(rank, size, axis=0), axis=1, parts=2)
    own_x = np.array_split(x, size)[rank]

    # The other ranks' tokens arrive while this rank multiplies its own.
    inner, _ = fm.all_gather_matmul(own_x, own_up, comm, gather_out=False, epilogue=fm.epilogues.swiglu())
    # Each rank's part of the sum goes back to the tokens' owner, which adds the residual.
    y = fm.matmul_reduce_scatter(inner, own_down, comm, epilogue=fm.epilogues.residual(own_x))
    # Where every rank needs all the tokens, as while generating, all-reduce instead.
    every = fm.matmul_all_reduce(inner, own_down, comm, epilogue=fm.epilogues.residual(x))

    alone = fm.weight_quant_matmul(x, gate_up, epilogue=fm.epilogues.swiglu())
    alone = fm.weight_quant_matmul(alone, down, epilogue=fm.epilogues.residual(x)).astype("float32")
    error = np.linalg.norm(every - alone) / np.linalg.norm(alone)
    assert error < 1e-3 and np.array_equal(y, np.array_split(every, size)[rank])
    print(f"rank {rank} of {size}: y is {y.dtype} {y.shape}, {error:.0e} from one rank alone\n", end="")


# Only the source of the communicator differs. Each launcher leaves its mark in the environment.
if "TORCHELASTIC_RUN_ID" in os.environ:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    mlp(dist.group.WORLD, dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
elif {"PMI_RANK", "PMIX_RANK"} & os.environ.keys():
    from mpi4py import MPI

    mlp(MPI.COMM_WORLD, MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)
else:
    fm.run_local(4, lambda comm: mlp(comm, comm.rank, comm.size))
