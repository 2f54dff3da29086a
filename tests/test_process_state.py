"""Compiling leaves the process as it found it, and fails by raising."""

import os

import pytest
from support import run_python

import fractalmm as fm
from fractalmm.schedules.settings import Schedule, Tiling

SETUP = """
    import numpy as np, pytest, fractalmm as fm
    w = fm.QuantizedWeight(fm.pack(np.ones((100, 50)), "int4"), np.ones(50, "float16"))
    def call():
        return np.unique(fm.weight_quant_matmul(np.ones((4, 100), "float16"), w)).item()
"""


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_compiling_and_exporting_change_nothing_and_ctrl_c_still_interrupts(tmp_path):
    run_python(f"""{SETUP}
    import ctypes, faulthandler, logging, os, random, signal, threading, time

    def state():
        actions = [(ctypes.c_uint64 * 19)() for _ in range(31)]
        for number, action in enumerate(actions, 1):
            ctypes.CDLL(None).sigaction(number, None, action)
        return (
            [(action[0], action[17] & 0x10000004) for action in actions],  # each handler, SA_RESTART and SA_SIGINFO
            signal.pthread_sigmask(signal.SIG_BLOCK, []), sys.excepthook, sys.getrecursionlimit(), sys.getdlopenflags(),
            dict(os.environ), os.getcwd(), os.sched_getaffinity(0), os.listdir("/proc/self/fd"), threading.enumerate(),
            random.getstate(), np.geterr(), logging.root.level, logging.root.handlers[:], sys.path[:],
        )

    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    before = state()
    assert call() == 100
    operators = {{"a": fm.WeightQuantMatmul(70, 9), "b": fm.AllGatherMatmul(70, 9)}}
    fm.export(operators, {str(tmp_path / "out")!r}, "portable")
    assert state() == before

    def rank(comm):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(3600)

    pytest.raises(KeyboardInterrupt, fm.run_local, 1, lambda comm: (time.sleep(0.2), rank(comm)))
    """)


@pytest.mark.thorough
def test_a_write_that_fails_is_an_exception():
    run_python(f"""{SETUP}
    import resource
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for loaded in (False, True):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        pytest.raises(fm.CompileError, call)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
        fm.get_num_threads()  # the support library, so that the next failure is the kernel's own
    assert call() == 100
    """)


@pytest.mark.thorough
def test_a_user_without_a_home_runs_without_a_cache():
    environment = {name: value for name, value in os.environ.items() if name not in ("HOME", "XDG_CACHE_HOME")}
    code = f"""{SETUP}
    import pwd
    pwd.getpwuid = {{}}.__getitem__
    print(call())
    """
    assert run_python(code, env=environment) == "100.0"


def test_a_schedule_of_the_wrong_kind():
    op, tiling = fm.WeightQuantMatmul(64, 64), Tiling(0, 4, 1)
    for make in (lambda: fm.compile(op, schedule=tiling), lambda: Schedule(tiling), lambda: Schedule((tiling,), 3)):
        with pytest.raises(fm.ArgumentError, match="but must be a"):
            make()


@pytest.mark.thorough
def test_a_thread_that_outlives_the_main_one_can_compile():
    code = """
        import threading, fractalmm as fm, fractalmm.codegen.build

        def late():
            threading.main_thread().join()
            print(fm.compile(fm.WeightQuantMatmul(41, 3), "portable").target)

        threading.Thread(target=late).start()
    """
    assert run_python(code) == "portable"
