"""Communicators by name, since a custom op takes no objects."""

import inspect
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, NoReturn

import torch.distributed

from ..errors import ArgumentError
from ..operators.vendor import size_of_group
from ..runtime.communicators.exchange import raise_together
from ..runtime.communicators.local import only_rank

_others: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def name_of(comm: Any) -> str:
    """Of a communicator or a process group's name. "" is one rank alone."""
    if comm is None or isinstance(comm, str):
        return comm or ""
    if isinstance(comm, torch.distributed.ProcessGroup):
        return str(comm.group_name)
    size_of_group(comm)
    _others[name := f"fractalmm {id(comm)}"] = comm
    return name


def named(name: str) -> Any:
    if not name:
        return only_rank()
    try:
        return _others[name] if name in _others else torch.distributed.distributed_c10d._resolve_process_group(name)
    except (RuntimeError, ValueError) as error:
        raise ArgumentError(f"no process group is named {name!r}. Pass the group itself, or its group_name.") from error


def raise_in_group(group: Any, error: Exception) -> NoReturn:
    """`raise_together`, for a communicator or its name. While a graph is traced, no other rank is waiting."""
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        raise error
    raise_together(named(name_of(group)), None, error)


def raising_in_hcom[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """For a collective that takes its group as `hcom`."""
    place = list(inspect.signature(function).parameters).index("hcom")

    @wraps(function)
    def guarded(*arguments: P.args, **options: P.kwargs) -> R:
        try:
            return function(*arguments, **options)
        except Exception as error:
            raise_in_group(arguments[place] if len(arguments) > place else options.get("hcom"), error)

    return guarded


class Group:
    """Keeps a communicator alive, and is shared by the copies of a layer."""

    def __init__(self, comm: Any) -> None:
        self.name = name_of(comm)
        self.comm = named(self.name)
        self.size = size_of_group(self.comm)
        self.rank = int(self.comm.rank() if callable(self.comm.rank) else self.comm.rank)

    def __deepcopy__(self, memo: Any) -> Group:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.size > 1:
            raise ArgumentError("a layer on several ranks cannot be pickled. Save its state_dict().")
        return Group, (None,)


class Named(NamedTuple):
    """What a call needs of a `Group`. While a graph is traced, `comm` is None."""

    comm: Any
    name: str
    size: int
    rank: int


@torch.compiler.assume_constant_result
def _place_in(hcom: Any) -> tuple[str, int, int]:
    return (group := Group(hcom)).name, group.size, group.rank


def group_for(hcom: Any) -> Any:
    return Named(None, *_place_in(hcom)) if torch.compiler.is_dynamo_compiling() else Group(hcom)
