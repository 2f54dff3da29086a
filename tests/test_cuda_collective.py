"""The collective on two ranks with emulated GPUs. Gloo stands in for NCCL, and the streams only keep a log."""

import subprocess
import time
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from support import python_command

import fractalmm as fm
from fractalmm.runtime.communicators.exchange import Exchange
from fractalmm.runtime.communicators.store import StoreTransport

RANK = """
    import emulation, numpy as np, pytest, torch, torch.distributed as dist
    emulation.start()
    from emulation.libraries import log
    import fractalmm as fm
    from fractalmm.schedules.cuda.tiling import GpuTiling
    from fractalmm.schedules.settings import Schedule
    from fractalmm.runtime.communicators.gathering import Gathering

    rank = int(sys.argv[1])
    dist.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
    dist.get_backend_config = lambda group: "cuda:nccl"  # so the ranks must agree through the store
    group, x2 = dist.group.WORLD, torch.ones(64, 40).half().cuda()
    rows = lambda m: torch.full((m, 64), rank + 1.0).half().cuda()
    op = fm.AllGatherMatmul.like(rows(1), x2)
    kernel = fm.compile(op, "cuda", schedule=Schedule((GpuTiling(0, 8, 2),), Gathering(8, 4, 3)))

    caller = torch.cuda.current_stream()
    for m, chunks in ((3, 1), (13, 3)):
        log.clear()
        y, gathered = kernel(rows(m), x2, group)
        assert gathered[:, 0].tolist() == [1] * m + [2] * m and torch.equal(y, 64 * gathered[:, :40])
        second, events = log[0][0], [event for _, what, event in log if what == "records"]
        assert second is not caller and len(events) == chunks
        waits = [(caller, "waits for", event) for event in events]
        assert log == [(second, "waits for", caller), *((second, "records", event) for event in events), *waits]

    w = fm.QuantizedWeight(fm.pack(np.ones((64, 40)), "int8"), np.ones(40, "float16")).to(x2)
    for scatter in (False, True):
        op = fm.WeightQuantMatmulReduce(64, 40, "float16", "int8", scatter=scatter)
        summing = fm.compile(op, "cuda", schedule=Schedule((GpuTiling(0, 8, 2),), Gathering(8, 4, 3)))
        for m in (1, 27):
            log.clear()
            y = summing(rows(m) * torch.arange(m).half()[:, None].cuda(), w, group)
            assert y[:, -1].tolist() == np.array_split(192 * np.arange(m), 1 + scatter)[rank * scatter].tolist()
            assert log[-1] == (caller, "waits for", [event for _, what, event in log if what == "records"][-1])

    with pytest.raises(fm.MismatchError, match="m is 4 on rank 0 but 5 on rank 1"):
        kernel(rows(4 + rank), x2, group)
    with pytest.raises(fm.ArgumentError, match="no back end for the CPU"):
        fm.all_gather_matmul(rows(4).cpu(), x2.cpu(), group)
    if rank == 0:
        with pytest.raises(fm.CollectiveError, match="rank 1 did not answer"):
            kernel(rows(4), x2, group, timeout=0.5)
"""


@pytest.mark.usefixtures("gpu")
def test_transfers_run_on_a_second_stream_in_order_and_faults_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = ([*python_command(RANK), str(rank), tmp_path / "rendezvous"] for rank in range(2))
    ranks = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    errors = [rank.communicate(timeout=240)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(errors)


def test_ranks_without_gloo_agree_in_four_store_operations_and_name_a_late_one():
    store, counts = torch.distributed.HashStore(), Counter()

    def rank(comm):
        class Counting:
            def __getattr__(self, name):
                counts[comm.rank] += 1
                return getattr(store, name)

        transport = StoreTransport(SimpleNamespace(get_group_store=Counting, rank=lambda: comm.rank, size=lambda: 8))
        for _ in range(3):
            assert Exchange(transport, None).agree((), comm.rank) == list(range(8))
        used = counts[comm.rank]
        if comm.rank == 0:
            assert store.num_keys() <= 3 * 8 + 7
        if comm.rank != 5:
            with pytest.raises(fm.CollectiveError, match="gave up: rank 5 did not answer"):
                Exchange(transport, 2).agree(())
        return used

    assert fm.run_local(8, rank) == [1 + 3 * 4] * 8


def test_a_group_does_not_read_what_an_earlier_one_left_in_the_store():
    store = torch.distributed.HashStore()

    def rank(comm):
        group = SimpleNamespace(get_group_store=lambda: store, rank=lambda: comm.rank, size=lambda: 2)
        Exchange(StoreTransport(group), None).agree((), 1)
        Exchange(comm, None).agree(())
        time.sleep(0.2 * comm.rank)
        return Exchange(StoreTransport(group), None).agree((), 2)

    assert fm.run_local(2, rank) == [[2, 2]] * 2
