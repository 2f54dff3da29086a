"""AllGather + matmul on two ranks of one thread each, beside a plain all-gather followed by PyTorch's best matmul.

`run` starts this module under mpiexec. Each rank joins both MPI and Gloo, so that all are timed side by side.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import fractalmm as fm
from fractalmm.formats.random import bytes_of
from fractalmm.tuning.measure import Call, Floor, cold_copies, rotation, seconds_of

from .all_gather_peers import matmuls, sent_by
from .goal import check_peer, verdict

MODES = (
    "plain:bfloat16",
    "plain:float16",
    "per_tensor:float8_e4m3fn",
    "per_tensor:hifloat8",
    "per_block:float8_e4m3fn",
    "mx:float8_e4m3fn",
    "mx:float4_e2m1fn",
    "per_channel:int8",
    "per_token:int8",
    "per_token:int4",
)
SHAPES = ((4096, 4096), (7168, 2048))
ROWS = (1, 16, 256)
MPIEXEC = [str(Path(sys.executable).with_name("mpiexec")), "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "UCX_TLS": "self,sm"}

_SCREENED_ROWS = 32
_ROUNDS = 5
_TURN_SECONDS = 0.02
_HOPELESS = 2.0


def results_of(command: list[str], environment: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """The JSON lines that a job's rank 0 prints."""
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env={**os.environ, **one_thread, **environment}
    ) as job:
        assert job.stdout
        yield from (json.loads(line) for line in job.stdout if line.startswith("{"))
    if job.returncode:
        raise RuntimeError(f"the ranks ended with status {job.returncode}")


def run(modes: Any, shapes: Any, rows: Any) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        rank = [sys.executable, "-m", __name__, folder, json.dumps([modes, shapes, rows])]
        yield from results_of([*MPIEXEC, "-n", "2", *rank], LOOPBACK)


def join(folder: str) -> Any:
    """Joins Gloo, and gives MPI's world."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    dist.init_process_group("gloo", f"file://{folder}/store", rank=world.rank, world_size=world.size)
    return world


def together(world: Any, call: Call, seconds: float = _TURN_SECONDS) -> float:
    """The slowest rank's median time, over as many calls as fit in about `seconds`."""
    timed = partial(seconds_of, call)
    world.Barrier()
    first = max(world.allgather(timed()))
    return float(max(world.allgather(statistics.median([timed() for _ in range(int(seconds / first))] or [first]))))


def race_together(world: Any, calls: Mapping[str, Call], peers: Mapping[str, Call]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in (*calls, *peers)}
    for turn in range(_ROUNDS):
        for name, call in {**calls, **peers}.items():
            times[name].append(together(world, call))
        best = min(min(times[name]) for name in peers)
        slow = turn > 0 and best > 1
        peers = {name: call for name, call in peers.items() if min(times[name]) < _HOPELESS * best}
        if slow:
            break
    return {name: statistics.median(found) for name, found in times.items()}


def fastest_gather(world: Any, arrays: list[np.ndarray]) -> tuple[str, Callable[[], list[Any]]]:
    shards = [np.ascontiguousarray(array).view(np.uint8) for array in arrays]
    wholes = [np.empty((world.size * len(shard), *shard.shape[1:]), np.uint8) for shard in shards]
    tensors, whole_tensors = (list(map(torch.from_numpy, group)) for group in (shards, wholes))

    def over_mpi() -> list[Any]:
        for shard, whole in zip(shards, wholes, strict=True):
            world.Allgather(shard, whole)
        return whole_tensors

    def over_gloo() -> list[Any]:
        for shard, whole in zip(tensors, whole_tensors, strict=True):
            dist.all_gather_single(whole, shard)
        return whole_tensors

    return min(("MPI", over_mpi), ("Gloo", over_gloo), key=lambda pair: together(world, pair[1]))


def race(world: Any, op: fm.AllGatherMatmul, arguments: dict[str, Any], ours: Mapping[str, Call]) -> dict[str, Any]:
    """The fastest of `ours` beside the peers, on this rank's `arguments`."""
    x1, x2, x1_scale, x2_scale = (arguments[name] for name in ("x1", "x2", "x1_scale", "x2_scale"))
    size, sent = bytes_of({"x2": x2, "x2_scale": x2_scale}), sent_by(op.mode, x1, x1_scale)
    multiplies, m = matmuls(op.mode, op.x1, x2, x2_scale, cold_copies(size)), len(sent[0])
    if m > 4 * _SCREENED_ROWS and len(multiplies) > 1:  # a peer far behind on the first rows would take minutes
        first = [torch.from_numpy(array[:_SCREENED_ROWS].view(np.uint8)) for array in sent]
        times = {name: together(world, partial(multiply, first, x1_scale)) for name, multiply in multiplies.items()}
        multiplies = {name: multiplies[name] for name in times if times[name] < 5 * min(times.values())}
    transport, gather = fastest_gather(world, sent)
    peers = {name: lambda multiply=multiply: multiply(gather(), x1_scale) for name, multiply in multiplies.items()}
    expected = fm.all_gather_matmul(x1, x2, world, None, x1_scale, x2_scale, gather_out=False)[0]
    for name, call in peers.items():
        check_peer(name, call(), expected.astype(np.float32))
    floor = Floor(op)
    for contender in (*ours.values(), *peers.values()):
        together(world, contender, 0.1)
    times = race_together(world, {**ours, **floor.probes}, peers)
    peer = min(peers, key=times.__getitem__)
    least, best = floor.seconds(world.size * m, size, times), min(times[name] for name in ours)
    return {
        "peer": f"{transport} + {peer}",
        "ms": {name: 1e3 * times[name] for name in ours} | {"peer": 1e3 * times[peer], "floor": 1e3 * least},
        **verdict(best, times[peer], least),
    }


def _case(world: Any, mode: str, dtype: str, weight: Any, cold: Iterator[Any], m: int) -> dict[str, Any]:
    (k, n), rng = weight[0].shape, np.random.default_rng([m, world.rank])
    x1, x1_scale = fm.quantize_x1(rng.standard_normal((m, k), np.float32) * 8, dtype, mode, world)

    def ours(comm: Any) -> Any:
        x2, x2_scale = next(cold)
        return fm.all_gather_matmul(x1, x2, comm, None, x1_scale, x2_scale, gather_out=False)

    calls = {"fractalmm, MPI": partial(ours, world), "fractalmm, Gloo": partial(ours, dist.group.WORLD)}
    arguments = {"x1": x1, "x2": weight[0], "x1_scale": x1_scale, "x2_scale": weight[1]}
    found = race(world, fm.AllGatherMatmul.like(**arguments), arguments, calls)
    return {"mode": mode, "dtype": dtype, "k": k, "n": n, "m": m} | found


def _rank(folder: str, cases: str) -> None:
    world, (modes, shapes, rows) = join(folder), json.loads(cases)
    for name, (k, n) in product(modes, shapes):
        mode, dtype = name.split(":")
        weight = fm.quantize_x2(np.random.default_rng(world.rank).standard_normal((k, n), np.float32) / 64, dtype, mode)
        cold = rotation(weight, bytes_of({"x2": weight[0], "x2_scale": weight[1]}))
        for m in rows:
            row = _case(world, mode, dtype, weight, cold, m)
            if world.rank == 0:
                print(json.dumps(row), flush=True)
    dist.destroy_process_group()


def as_a_rank(main: Callable[..., None]) -> None:
    """Calls `main` with the command line. If it fails, the other ranks do not wait for it."""
    from mpi4py import MPI

    try:
        main(*sys.argv[1:])
    except BaseException:
        sys.excepthook(*sys.exc_info())
        MPI.COMM_WORLD.Abort(1)


if __name__ == "__main__":
    as_a_rank(_rank)
