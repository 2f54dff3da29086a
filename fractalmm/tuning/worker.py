"""A process that runs a `Bench` for its parent: python -m fractalmm.tuning.worker SOCKET CACHE cpu|cuda."""

import fcntl
import os
import shutil
import sys
import threading
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..packaging.host import load_runtime, this_machine
from ..packaging.sources import set_num_threads

_USERS_CACHE = os.environ.get("XDG_CACHE_HOME", "")


def _follow_parent() -> None:
    """Ends this process when its parent ends, even by a kill, and even if a kernel is stuck."""
    os.read(0, 1)
    shutil.rmtree(sys.argv[2], ignore_errors=True)
    os._exit(0)


def _opened(key: Any, threads: int, gpu: int | None) -> Any:
    from .bench import Bench

    # Our own C and the default kernel come from the user's cache, and the candidates stay out of it.
    os.environ["XDG_CACHE_HOME"] = _USERS_CACHE
    this_machine()
    load_runtime()
    set_num_threads(threads)
    if gpu:
        import torch

        torch.cuda.set_device(gpu)
    bench = Bench(key)
    with Path(sys.argv[2], "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one worker builds it, on all cores, and the rest find it there
        bench.kernel(None)
    os.environ["XDG_CACHE_HOME"] = sys.argv[2]
    return bench


def main() -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    if sys.argv[3] == "cpu":  # tvm-ffi would import PyTorch, which takes seconds
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    import_module(".bench", "fractalmm.tuning")  # before the first request
    reply: tuple[object, str | None]
    parent, bench = Connection(int(sys.argv[1])), None
    try:
        while True:
            method, arguments = parent.recv()
            try:
                if method == "open":
                    bench = None  # its weights go before the next are made
                    bench = _opened(*arguments)
                reply = None if method == "open" else getattr(bench, method)(*arguments), None
            except Exception as error:
                reply = None, f"{type(error).__name__}: {error}"
            parent.send(reply)
    except EOFError, OSError:
        _follow_parent()


if __name__ == "__main__":
    main()
