"""Threads. The tests that fork, or change the affinity, run in a process of their own."""

import ctypes
import os
import platform
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from support import constant_weight, fenced, random_weight, run_python, thorough

import fractalmm as fm
from benchmarks import balance
from fractalmm import reference
from fractalmm.codegen import toolchain
from fractalmm.runtime.machine import open_kernels

SETUP = """
        import os, signal, numpy as np, support, fractalmm as fm
        x, w = np.ones((64, 1024), "float16"), support.constant_weight("int4", 1024, 1024, 128)
        def call():
            return bool((fm.weight_quant_matmul(x, w) == 1024).all())
        def in_child(work):
            if (child := os.fork()) == 0:
                signal.alarm(100)
                os._exit(not work())
            return os.waitpid(child, 0)[1] == 0
        def thread_ids():
            return {int(name) for name in os.listdir("/proc/self/task")}
"""
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")


def test_a_forked_child_and_its_parent_both_go_on():
    code = """
        fm.set_num_threads(2)
        print(call(), in_child(lambda: call() and in_child(call)), call())
    """
    assert run_python(SETUP + code) == "True True True"


@two_cores
def test_a_child_forked_after_pytorch_used_its_threads():
    pytest.importorskip("torch")
    code = """
        import torch
        torch.ones(1 << 24).exp().sum()
        print(in_child(lambda: call() and in_child(call)))
    """
    assert run_python(SETUP + code) == "True"


@two_cores
@pytest.mark.thorough
def test_a_child_forked_before_our_first_use_runs_alone_and_says_so():
    fork = """
        import os, sys, torch
        torch.ones(1 << 24).exp().sum()
        if child := os.fork():
            sys.exit(os.waitpid(child, 0)[1])
    """
    code = """
        signal.alarm(100)
        print(call(), fm.get_num_threads())
    """
    assert run_python(fork + SETUP + code) == "True 1"


@two_cores
def test_threads_stay_within_the_callers_cores():
    code = """
        import time
        cores = sorted(os.sched_getaffinity(0))
        fm.compile(fm.WeightQuantMatmul.like(x, w))
        others = thread_ids()
        for mask in ({*cores[:2]}, {cores[1]}, {*cores[-2:]}):
            os.sched_setaffinity(0, mask)
            time.sleep(0.6)  # a thread that met a busy core rests for less than this
            assert call() and os.sched_getaffinity(0) == mask and fm.get_num_threads() == len(mask)
            time.sleep(0.2)  # dismissed threads take a moment to end
            print([os.sched_getaffinity(thread) == mask for thread in thread_ids() - others], end=" ")
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    assert run_python(SETUP + code, env=environment) == "[True] [] [True]"


def test_calls_from_several_threads():
    rng = np.random.default_rng(0)
    w, inputs = (
        random_weight(rng, "int4", 1024, 1024, 128, "float16"),
        rng.standard_normal((200, 9, 1024)).astype("float16"),
    )
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: fm.weight_quant_matmul(x, w), inputs))
    assert np.array_equal(results, fm.weight_quant_matmul(inputs, w))


def test_the_gil_is_released():
    w, x, out = (
        constant_weight("int4", 1024, 1024, 128),
        np.ones((8192, 1024), "float16"),
        np.zeros((8192, 1024), "float16"),
    )
    fm.weight_quant_matmul(x[:1], w)
    worker, half_written = threading.Thread(target=fm.weight_quant_matmul, args=(x, w), kwargs={"out": out}), False
    worker.start()
    while worker.is_alive():
        half_written |= bool(out[0, 0] != 0 and out[-1, -1] == 0)
        time.sleep(sys.getswitchinterval() / 10)
    assert half_written


def test_thread_count(threads):
    threads(3)
    assert fm.get_num_threads() == 3
    with pytest.raises(fm.ArgumentError, match="threads is 0"):
        threads(0)
    assert (
        run_python("import fractalmm as fm; print(fm.get_num_threads())", env={**os.environ, "OMP_NUM_THREADS": "1"})
        == "1"
    )


@pytest.mark.parametrize(("k", "n"), [(2048, 8192), (14336, 4096), (8192, 1024)])
@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4-bf16"])
def test_any_number_of_threads_get_even_shares(target, k, n):
    op = fm.WeightQuantMatmul(k, n, "bfloat16", "int4", 128)
    counts = [row for row in balance.count(op, target, balance.ROWS, balance.THREADS) if row["enough"]]
    assert max(row["threads"] for row in counts) >= n // 64
    assert max(row["over the mean"] for row in counts) <= 1.15


@pytest.mark.parametrize(
    ("n", "tiling"),
    [
        (200, fm.Tiling(0, 5, 1, 2, 26, 6, buffered=True)),
        (40, fm.Tiling(0, 4, 1, 1, 32, 4, buffered=True)),  # one task has all the columns
        thorough(40, fm.Tiling(0, 4, 1, 1, 32, 1)),
        thorough(300, fm.Tiling(0, 3, 2, 1, 1, 4)),
    ],
)
def test_cut_tasks_give_the_same_bits(n, tiling, threads):
    rng = np.random.default_rng(0)
    w, x = random_weight(rng, "int4", 640, n, 64, offset="float16"), rng.standard_normal((301, 640)).astype("float16")
    kernel = fm.compile(fm.WeightQuantMatmul.like(x, w), schedule=fm.Schedule((tiling,)))
    threads(1)
    reference.weight_quant_matmul(x, w).check(whole := kernel(x, w))
    for count, m in product((2, 5, 24), (1, 33, 64, 65, 140, 301)):
        threads(count)
        assert np.array_equal(kernel(fenced(x[:m]), w, out=fenced(np.zeros_like(whole[:m]))), whole[:m])


@pytest.fixture(scope="module")
def native():
    """The threads' C, with a way to tell it what a team did."""
    story = b"""
        #include "threads.inc"
        int resting_after(int calls, int threads, int late, int done_by_each, double work, double delay) {
          Rest rest = {0};
          Member members[threads];
          for (int t = 0; t < threads; t++)
            members[t] = (Member){.done = t < late ? done_by_each : 10, .finished = work + delay * (t < late)};
          for (int call = 0; call < calls && !rest.resting; call++)
            review(&rest, members, threads, (threads - late) * 10 + late * done_by_each, 0, work + delay * !!late);
          return rest.resting;
        }
        long workers_for(long cycles, int allowed) { return workers(cycles, allowed); }
    """
    files = toolchain.sources("quota.c") | {"threads.inc": toolchain.sources("threads.c")["threads.c"], "a.c": story}
    with toolchain.scratch_folder() as folder:
        for name, text in files.items():
            (folder / name).write_bytes(text)
        command = [*toolchain.compiler(platform.machine()), "-shared", "-fPIC", "-fopenmp", "a.c", "quota.c"]
        toolchain.run_tool([*command, "-o", "a.so"], folder)
        return open_kernels(folder / "a.so")


@pytest.mark.parametrize(
    ("threads", "late", "done_by_each", "work", "resting"),
    [
        (64, 0, 0, 1e-4, 0),
        (64, 1, 0, 1e-4, 1),
        (64, 5, 3, 1e-4, 5),
        (2, 1, 0, 1e-4, 1),
        (2, 1, 5, 1e-2, 0),  # it did more than the wait for it cost
    ],
)
def test_as_many_threads_rest_as_were_late(native, threads, late, done_by_each, work, resting):
    times = ctypes.c_double(work), ctypes.c_double(3e-3)
    assert native.resting_after(100, threads, late, done_by_each, *times) == resting


def test_a_small_call_does_not_wake_a_large_team(native):
    assert [native.workers_for(ctypes.c_long(40_000), allowed) for allowed in (2, 8, 192)] == [2, 5, 1]


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/own", {"pod/own/cpu.max": "max 100000", "pod/cpu.max": "400000 100000"}, 4),
        ("0::/pod/own", {"pod/own/cpu.max": "5000 100000", "pod/cpu.max": "400000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 50000}, 2),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None),
        ("1:cpuset:/own", {"cpu/own/cpu.cfs_quota_us": 100000, "cpu/own/cpu.cfs_period_us": 100000}, None),
    ],
)
def test_a_containers_quota(native, tmp_path, groups, files, cores):
    for name, text in {"groups": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert native.fmm_cpu_quota(bytes(tmp_path / "groups"), bytes(tmp_path)) == (cores or 2**31 - 1)
