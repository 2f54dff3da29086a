"""Work that runs beside its caller. It imports no TVM."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future


class Background:
    """A `ThreadPoolExecutor` refuses work once the main thread has ended, though other threads may yet compile."""

    def __init__(self) -> None:
        self._cores, self._threads = threading.Semaphore(os.process_cpu_count() or 1), list[threading.Thread]()

    def start[Result](self, job: Callable[[], Result]) -> Future[Result]:
        future = Future[Result]()

        def run() -> None:
            with self._cores:
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)

        (thread := threading.Thread(target=run)).start()
        self._threads.append(thread)
        return future

    def __enter__(self) -> Background:
        return self

    def __exit__(self, *error: object) -> None:
        for thread in self._threads:
            thread.join()
