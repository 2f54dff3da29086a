"""The collectives on two ranks of one thread: tiny calls beside MPI and PyTorch, and an MLP beside one rank of two."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import linear

import fractalmm as fm
from fractalmm.torch import RowParallelLinear
from fractalmm.tuning.measure import Call, median_seconds, rotation

from .all_gather import LOOPBACK, MPIEXEC, as_a_rank, join, results_of, together

HIDDEN, INNER, ROWS = 4096, 14336, (1, 16, 512)
_TINY, _BATCH, _ROUNDS = 64, 200, 7
_TURN_SECONDS = 0.1


def run() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        yield from results_of([*MPIEXEC, "-n", "2", sys.executable, "-m", __name__, folder], LOOPBACK)


def _tiny_peers(world: Any, dtype: Any) -> dict[str, Call]:
    """Their buffers are made once."""
    from mpi4py import MPI

    x, w = torch.ones(2, _TINY, dtype=dtype), torch.ones(_TINY, _TINY, dtype=dtype)
    whole = x.repeat(2, 1)
    own_bytes, whole_bytes, share = x.view(torch.uint8).numpy(), whole.view(torch.uint8).numpy(), np.empty(_TINY, "f")

    def all_gather() -> Any:
        world.Allgather(own_bytes, whole_bytes)
        return linear(whole, w)

    return {
        "all_gather_matmul": all_gather,
        "matmul_reduce_scatter": lambda: world.Reduce_scatter_block(linear(x, w).float().numpy(), share),
        "matmul_all_reduce": lambda: world.Allreduce(MPI.IN_PLACE, linear(x, w).float().numpy()),
    }


def _tiny(world: Any) -> Iterator[dict[str, Any]]:
    x, w = np.ones((2, _TINY), "bfloat16"), fm.quantize(np.ones((_TINY, _TINY)), "int4", 32)
    peers, tensor = (
        [_tiny_peers(world, dtype) for dtype in (torch.bfloat16, torch.float32)],
        torch.ones(2, _TINY).bfloat16(),
    )
    layer = RowParallelLinear(w, None, world)
    cases: list[Any] = [(name, name, partial(getattr(fm, name), x, w)) for name in peers[0]]
    cases.append(("RowParallelLinear", "matmul_all_reduce", lambda comm: layer(tensor)))

    def batch(call: Call) -> Call:
        return lambda: [call() for _ in range(_BATCH)]

    for name, peer, ours in cases:
        calls = [batch(partial(ours, world)), *(batch(each[peer]) for each in peers)]
        turns = [[together(world, call) for call in calls] for _ in range(_ROUNDS)]
        own, *others = (1e6 * statistics.median(times) / _BATCH for times in zip(*turns, strict=True))
        yield {
            "case": f"{name}, 2 x {_TINY} x {_TINY}",
            "unit": "us",
            "ours": own,
            "peer": min(others),
            "of goal": own / min(others),
        }


def _alone(world: Any, call: Call) -> float:
    """On both cores, while the other rank sleeps."""
    seconds = None
    if world.rank == 0:
        fm.set_num_threads(2)
        call()
        seconds = median_seconds(call, _TURN_SECONDS)
        fm.set_num_threads(1)
        time.sleep(0.1)  # the second thread spins for a while
    request = world.Ibarrier()
    while not request.Test():
        time.sleep(0.02)
    return float(world.bcast(seconds))


def _mlp(world: Any) -> Iterator[dict[str, Any]]:
    rng, swiglu = np.random.default_rng(0), fm.epilogues.swiglu()
    shapes = (HIDDEN, 2 * INNER), (INNER, HIDDEN)
    up, down = (fm.WeightQuantMatmul(*shape, group_size=128).random_weights(rng)["w"] for shape in shapes)
    share = down.share(world.rank, 2, axis=0)
    size = up.nbytes + down.nbytes
    whole, own = rotation((up, down), size), rotation((up.part(share, 1, 2), down.part(share, 0)), size // 2)

    def one_rank(x: Any) -> Any:
        first, second = next(whole)
        return fm.weight_quant_matmul(fm.weight_quant_matmul(x, first, epilogue=swiglu), second)

    def all_reduced(x: Any) -> Any:
        first, second = next(own)
        return fm.matmul_all_reduce(fm.weight_quant_matmul(x, first, epilogue=swiglu), second, world)

    def scattered(x: Any) -> Any:
        first, second = next(own)
        inner, _ = fm.all_gather_matmul(np.split(x, 2)[world.rank], first, world, gather_out=False, epilogue=swiglu)
        return fm.matmul_reduce_scatter(inner, second, world)

    for m in ROWS:
        x = (rng.standard_normal((m, HIDDEN)) / 64).astype("bfloat16")
        ways = {"all-reduce": all_reduced} | ({"AllGather and reduce-scatter": scattered} if m > 1 else {})
        expected = one_rank(x).astype("f")
        for way in ways.values():
            found = way(x).astype("f")
            assert np.allclose(
                found,
                expected[-len(found) :] if world.rank else expected[: len(found)],
                0.01,
                1e-3 * abs(expected).max(),
            )
        turns = [
            [
                _alone(world, partial(one_rank, x)),
                *(together(world, partial(way, x), _TURN_SECONDS) for way in ways.values()),
            ]
            for _ in range(_ROUNDS)
        ]
        alone, *times = (1e3 * statistics.median(each) for each in zip(*turns, strict=True))
        for name, ms in zip(ways, times, strict=True):
            yield {
                "case": f"MLP by {name}, m = {m}",
                "unit": "ms",
                "ours": ms,
                "peer": alone,
                "of goal": ms / alone / 1.15,
            }


def _rank(folder: str) -> None:
    world = join(folder)
    for row in (*_tiny(world), *_mlp(world)):
        if world.rank == 0:
            print(json.dumps(row), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    as_a_rank(_rank)
