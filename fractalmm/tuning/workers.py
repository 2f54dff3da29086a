"""The processes that candidates are built and run in, so that a crash or a hang costs one trial."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..packaging.host import gpu_named
from ..packaging.sources import get_num_threads

if TYPE_CHECKING:
    from .database import Key

COMMAND = [sys.executable, "-P", "-m", "fractalmm.tuning.worker"]
_LONGEST_WAIT = 14 * 86400
_MOST_WORKERS = 4
"""Each holds its own cold weights, and they are timed one at a time."""


class Failure(Exception):
    """A candidate did not build, was wrong, crashed or hung."""


class OutOfTime(Exception):
    """The budget ended first, which says nothing about the candidate."""


def _import_path() -> str:
    """Ours, less the script's folder, whose files may hide a library's. That stays if fractalmm came from it."""
    first, *others = (os.path.abspath(each) for each in sys.path if isinstance(each, str))
    return os.pathsep.join([first] * Path(first, "fractalmm", "tuning").is_dir() + others)


class Worker:
    """A request starts it if it is not running."""

    def __init__(self, cache: str, on_gpu: bool) -> None:
        self._cache, self._threads, self._on_gpu = cache, get_num_threads(), on_gpu
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._opened: Key | None = None
        self.gpu: int | None = None
        self.closed = False

    def start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        if self._running:
            return self._running
        ours, theirs = Pipe()
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # NumPy's threads would spin during the timings
        environment["PYTHONPATH"] = _import_path()
        with theirs:
            process = subprocess.Popen(
                [*COMMAND, str(theirs.fileno()), self._cache, "cuda" if self._on_gpu else "cpu"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=environment,
                process_group=0,  # Ctrl-C is for the parent
            )
        self._running = process, ours
        return self._running

    def open(self, key: Key, deadline: float) -> None:
        if self._opened != key:
            self._exchange(("open", (key, self._threads, self.gpu)), deadline, float("inf"))
            self._opened = key

    def request(self, key: Key, method: str, arguments: tuple[Any, ...], deadline: float, limit: float) -> Any:
        """The result of a method of the `Bench` for `key`. It has hung if it takes `limit` seconds."""
        self.open(key, deadline)
        return self._exchange((method, arguments), deadline, limit)

    def _exchange(self, message: Any, deadline: float, limit: float) -> Any:
        left = deadline - time.monotonic()
        if left <= 0 or self.closed:
            raise OutOfTime
        process, connection = self.start()
        try:
            connection.send(message)
            if not connection.poll(min(left, limit, _LONGEST_WAIT)):
                self.stop()
                raise Failure(f"it was still running after {limit:.0f} s") if limit < left else OutOfTime
            result, error = connection.recv()
        except EOFError, OSError:
            status = process.wait()
            self.stop()
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            raise Failure(f"its process ended with {cause}") from None
        if error:
            if self._on_gpu:  # after a fault, a GPU refuses all else that the process asks
                self.stop()
            raise Failure(error)
        return result

    def stop(self) -> None:
        running, self._running, self._opened = self._running, None, None
        if running:
            with running[0] as process:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


class Workers:
    """Each of several ranks has one. A process that is `alone` has several, to compile side by side."""

    def __init__(self, alone: bool, on_gpu: bool) -> None:
        self._cache = tempfile.TemporaryDirectory(prefix="fractalmm-tuning-", ignore_cleanup_errors=True)
        self._on_gpu = on_gpu
        count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if alone else 1
        self.all, self._threads = [Worker(self._cache.name, on_gpu) for _ in range(count)], ThreadPoolExecutor(count)

    def start(self) -> None:
        for worker in self.all:
            worker.start()

    def each(self, job: Callable[[Worker, Any], Any], items: Iterable[Any]) -> list[Any]:
        """Gives each worker one of `items`, all at once."""
        return list(self._threads.map(job, self.all, items))

    def open(self, key: Key, deadline: float) -> None:
        """Has each make the weights for `key`. A failure shows again at the next request."""

        def open_one(worker: Worker, key: Key) -> None:
            with suppress(Failure, OutOfTime):
                worker.open(key, deadline)

        for worker in self.all if self._on_gpu else ():  # which GPU is current depends on the thread that asks
            worker.gpu = gpu_named().ordinal
        self.each(open_one, [key] * len(self.all))

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self.all:
            worker.closed = True
            worker.stop()
        self._threads.shutdown()
        self._cache.cleanup()
