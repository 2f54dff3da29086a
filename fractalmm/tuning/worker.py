"""A process that runs a `Bench` for its parent: python -m fractalmm.tuning.worker SOCKET."""

import os
import shutil
import sys
import threading
from multiprocessing.connection import Connection

from ..packaging.sources import set_num_threads
from .bench import Bench
from .database import Key


def _follow_parent() -> None:
    """Ends this process when its parent ends, even by a kill, and even if a kernel is stuck."""
    os.read(0, 1)
    shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)
    os._exit(0)


def _opened(key: Key, threads: int, gpu: int | None) -> Bench:
    set_num_threads(threads)
    if gpu:
        import torch

        torch.cuda.set_device(gpu)
    return Bench(key)


def main() -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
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
