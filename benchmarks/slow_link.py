"""Overlap on a slow link: two ranks in their own network namespaces, joined by a veth pair that `tc` slows down.

It needs root and iproute2. The rate is set so that the transfer alone takes as long as the arithmetic alone.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import fractalmm as fm
from fractalmm.tuning.measure import Call

from .all_gather import MPIEXEC, join, results_of, together

_DEVICE = "veth0"
_MTU = 32000
"""tbf sets a timer for each packet, on the cores that compute. At 1500 bytes those timers take half of their time."""
_K, _N = 4096, 4096


def missing() -> str | None:
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        return "it needs root, and iproute2's ip and tc"
    return None


def _do(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def _two_hosts() -> Iterator[list[str]]:
    names = [f"fractalmm-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as stack:
        for name in names:
            _do(f"ip netns add {name}")
            stack.callback(_do, f"ip netns delete {name}")
        _do(f"ip link add {_DEVICE} netns {names[0]} type veth peer name {_DEVICE} netns {names[1]}")
        for rank, name in enumerate(names):
            _do(f"ip -n {name} address add 10.203.0.{rank + 1}/30 dev {_DEVICE}")
            _do(f"ip -n {name} link set {_DEVICE} mtu {_MTU} up")
            _do(f"ip -n {name} link set lo up")
        yield names


def run() -> Iterator[dict[str, Any]]:
    # MPI must not see that the ranks share memory.
    environment = {
        "GLOO_SOCKET_IFNAME": _DEVICE,
        "MPIR_CVAR_NOLOCAL": "1",
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": _DEVICE,
    }
    with _two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        first, second = (
            ["-n", "1", "ip", "netns", "exec", host, sys.executable, "-m", __name__, folder] for host in hosts
        )
        yield from results_of([*MPIEXEC, *first, ":", *second], environment)


def _gathering(world: Any, comm: Any, m: int) -> tuple[Call, Call, list[Call], int]:
    """The fused call, its arithmetic alone, the ways to make its transfer alone, and the bytes of that."""
    rng, dtype, mode = np.random.default_rng(world.rank), "float8_e4m3fn", "per_block"
    x1, x1_scale = fm.quantize_x1(rng.standard_normal((m, _K), np.float32), dtype, mode)
    x2, x2_scale = fm.quantize_x2(rng.standard_normal((_K, _N), np.float32), dtype, mode)
    both, both_scales, alone = np.concatenate([x1, x1]), np.concatenate([x1_scale, x1_scale]), world.Split(world.rank)
    shard, whole = x1.view(np.uint8), both.view(np.uint8).copy()
    nothing, no_scale = x2.with_layout("nd").data[:, :0].view(dtype), x2_scale[:, :0]

    def library_gather() -> None:
        if comm is world:
            world.Allgather(shard, whole)
        else:
            dist.all_gather_single(torch.from_numpy(whole), torch.from_numpy(shard))

    return (
        lambda: fm.all_gather_matmul(x1, x2, comm, None, x1_scale, x2_scale, gather_out=False),
        lambda: fm.all_gather_matmul(both, x2, alone, None, both_scales, x2_scale, gather_out=False),
        [library_gather, lambda: fm.all_gather_matmul(x1, nothing, comm, None, x1_scale, no_scale)],
        shard.nbytes,
    )


def _summing(function: Any, world: Any, comm: Any, m: int) -> tuple[Call, Call, list[Call], int]:
    """The same for 2m rows. A weight of depth 1 leaves only the transfer."""
    rng = np.random.default_rng(world.rank)
    deep, shallow = (fm.WeightQuantMatmul(k, _N, group_size=128).random_arguments(2 * m, rng) for k in (_K, 1))
    return (
        lambda: function(deep["x"], deep["w"], comm),
        lambda: fm.weight_quant_matmul(deep["x"], deep["w"]),
        [lambda: function(shallow["x"], shallow["w"], comm)],
        m * _N * 4,
    )


_COLLECTIVES: dict[str, Any] = {
    "AllGather": _gathering,
    "reduce-scatter": partial(_summing, fm.matmul_reduce_scatter),
    "all-reduce": partial(_summing, fm.matmul_all_reduce),
}


def _case(world: Any, collective: str, transport: str, m: int) -> dict[str, Any]:
    fused, alone, transfers, size = _COLLECTIVES[collective](
        world, world if transport == "MPI" else dist.group.WORLD, m
    )
    calls: dict[str, Any] = {"arithmetic": alone, "fused": fused}
    calls["arithmetic"]()
    arithmetic = together(world, calls["arithmetic"], 0.5)
    rate = size / arithmetic
    transfers[-1]()
    for _ in range(3):  # headers and acknowledgements take a share of the link
        _do(f"tc qdisc replace dev {_DEVICE} root tbf rate {round(8 * rate)} burst 64kb latency 20ms")
        seconds, calls["transfer"] = min(((together(world, call, 0.4), call) for call in transfers), key=itemgetter(0))
        set_rate, rate = rate, rate * seconds / arithmetic
    turns = [{name: together(world, call, 0.2) for name, call in calls.items()} for _ in range(7)]
    times = {name: statistics.median(turn[name] for turn in turns) for name in calls}
    speedup = (times["transfer"] + times["arithmetic"]) / times["fused"]
    return {
        "collective": collective,
        "transport": transport,
        "m": m,
        "Mbit/s": 8e-6 * set_rate,
        "ms": {name: 1e3 * seconds for name, seconds in times.items()},
        "over the longer": times["fused"] / max(times["transfer"], times["arithmetic"]),
        "speedup": speedup,
        "of goal": 1.7 / speedup,
    }


if __name__ == "__main__":
    everyone = join(sys.argv[1])
    for case in product(_COLLECTIVES, ("MPI", "Gloo"), (256, 1024)):
        row = _case(everyone, *case)
        if everyone.rank == 0:
            print(json.dumps(row), flush=True)
    dist.destroy_process_group()
