"""Undoes what TVM and its libraries do to the process that hosts them."""

import ctypes
import importlib
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_sigaction = ctypes.CDLL(None).sigaction
_Action = ctypes.c_void_p * 32
"""Room for a `struct sigaction`, which starts with its handler."""


def _action_of(number: int) -> Any:
    action = _Action()
    _sigaction(number, None, action)
    return action


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """TVM's prover puts the SIGINT handler back with `SA_RESTART`, and Ctrl-C would no longer end a wait."""
    before = _action_of(signal.SIGINT)
    try:
        yield
    finally:
        if _action_of(signal.SIGINT)[0] == before[0]:  # or another thread has set its own meanwhile
            _sigaction(signal.SIGINT, before, None)


def import_without_hooks(name: str) -> Any:
    """tvm_ffi would replace the SIGSEGV handler, and tvm would end all child processes at an uncaught exception."""
    if name in sys.modules:
        return importlib.import_module(name)
    on_exception, on_fault = sys.excepthook, _action_of(signal.SIGSEGV)
    # tvm asks where its own cache would be, though it writes nothing there for us, and raises if there is no home.
    homeless = "XDG_CACHE_HOME" not in os.environ and os.path.expanduser("~") == "~"
    if homeless:
        os.environ["XDG_CACHE_HOME"] = os.devnull
    try:
        return importlib.import_module(name)
    finally:
        if homeless:
            del os.environ["XDG_CACHE_HOME"]
        sys.excepthook = on_exception
        _sigaction(signal.SIGSEGV, on_fault, None)
