"""A kernel as the native entry knows it: its functions, and its operator's table of parameters."""

import ctypes
import threading
import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..formats.table import FORMATS
from . import native
from .communicators.exchange import Facts, digest_of
from .communicators.gathering import Gathering

if TYPE_CHECKING:
    from ..operators import Operator

SCALARS = "m", "ranks", "rank", "chunk_rows", "transport", "launcher", "workspace"
_MOST_ARRAYS = 13
_ROLES = None, "input", "result", "gathered"
_WHOSE = "own", "all", "share"
_ABSENT = (0,) * 6
"""These five are as entry.h has them."""


class Convention(NamedTuple):
    """How a kernel's `run` is called."""

    arguments: Sequence[str]
    gathers_in_place: bool = True
    """Whether one rank's shard may stand for the gathered rows."""

    @staticmethod
    def of(op: "Operator") -> "Convention":
        return Convention((*SCALARS, *op.symbols.values()))


def signature_words(op: "Operator", convention: Convention) -> tuple[int, ...]:
    """entry.h's `Signature`."""
    names = [parameter.name for parameter in op.PARAMETERS]
    words = [*SCALARS, *map(op.symbols.get, names)]
    arguments = [words.index(name) for name in convention.arguments]
    parameters: list[int] = []
    for parameter in op.PARAMETERS:
        tensor = op.tensors.get(parameter.name)
        in_place = convention.gathers_in_place and tensor == op.tensors.get(parameter.gathers or "")
        shard = names.index(parameter.gathers) if parameter.gathers and in_place else -1
        sizes = tensor and (tensor.nbytes, tensor.rows, _WHOSE.index(op.whose_rows(parameter)), tensor.itemsize)
        parameters += (_ROLES.index(parameter.role), *sizes, shard) if sizes else _ABSENT
    arguments += [0] * (len(SCALARS) + _MOST_ARRAYS - len(arguments))
    return len(names), names.index("y"), op.n, *arguments, *parameters, *_ABSENT * (_MOST_ARRAYS - len(names))


def facts_of(op: "Operator", device: str) -> Facts:
    return *op.shared_facts, ("the device", device.partition(":")[0])


def address_of(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))


class Entry:
    """The kernel `symbol` of a library, on one device. It lasts as long as the process, as the library does."""

    def __init__(
        self,
        op: "Operator",
        library: ctypes.CDLL,
        symbol: str,
        convention: Convention,
        gathering: Gathering,
        device: str = "cpu",
    ) -> None:
        self.op, self.gathering, self.device = op, gathering, device
        self.dtype = FORMATS[op.out].dtype
        functions = (address_of(library, f"{symbol}_{name}") for name in ("workspace", "run"))
        shared = digest_of(facts_of(op, device)) if op.is_collective() else 0, gathering.overlap_from
        self.handle = native.new_entry(self, signature_words(op, convention), *functions, self.dtype, op.out, *shared)

    def workspace_size(self, rows: int, ranks: int = 1) -> int:
        return native.workspace_size(self.handle, rows, ranks)


class Source:
    """Where calls get their kernels. It finds each once, and the native cache then holds it under `scope`."""

    def __init__(self, op: Any = None, scope: str | None = None) -> None:
        """`op` is the one operator that it serves, if that has been compiled already."""
        self.op, self.scope = op, uuid.uuid4().hex if scope is None else scope
        self._entries: dict[tuple[Operator, str], Entry] = {}
        self._finding: defaultdict[tuple[Operator, str], threading.RLock] = defaultdict(threading.RLock)

    def entry(self, op: "Operator", device: str) -> Entry:
        if entry := self._entries.get(key := (op, device)):
            return entry
        with self._finding[key]:  # local ranks all ask at once
            entry = self._entries[key] = self._entries.get(key) or self._find(op, device)
        return entry

    def _find(self, op: "Operator", device: str) -> Entry:
        raise NotImplementedError

    def forget(self) -> None:
        self._entries.clear()
        native.forget()
