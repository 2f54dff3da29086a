"""Most of these run in a process of their own, since they fork or change its affinity."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import constant_weight, random_weight, run_python

import fractalmm as fm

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
def test_threads_stay_within_the_callers_cores():
    code = """
        import time
        cores = sorted(os.sched_getaffinity(0))
        fm.compile(fm.WeightQuantMatmul.like(x, w))
        others = thread_ids()
        for mask in ({*cores[:2]}, {cores[1]}, {*cores[-2:]}):
            os.sched_setaffinity(0, mask)
            time.sleep(0.6)  # a team that met a busy core rests for less than this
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
