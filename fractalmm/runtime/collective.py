"""One rank's call of a collective: the ranks agree on what they are doing, and the kernel then moves their rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..errors import ArgumentError
from . import native
from .call import Bound, Key, Launch, form_and_memory
from .communicators import transport_for
from .communicators.bridge import Bridge
from .communicators.exchange import Exchange
from .entry import Source


class Gathered(NamedTuple):
    data: Any
    """Flat bytes."""
    op: Any
    row_shape: tuple[int, ...]


def call_key(form: str | None, x1: Any, x2: Any, *others: Any) -> Key:
    (first, x1), (second, x2) = form_and_memory(x1), form_and_memory(x2)
    return form and f"{form}, {first}, {second}", x1, x2, *others


def call_collective(
    source: Source,
    given: Key,
    bind: Callable[[], Bound],
    template: Any,
    comm: Any,
    gather_out: Any,
    timeout: Any = None,
    workspace: Any = None,
) -> tuple[Any, Gathered | None]:
    """y, in the library of `template` if there is one, and the gathered rows. `given` is for `call_key`."""
    transport = transport_for(comm, timeout)
    if transport.size > 1 or timeout is not None or transport.failure:
        launch, gathered = _with_others(source, given, bind, comm, Exchange(transport, timeout), gather_out, workspace)
    else:  # there is nobody to agree with, so it is a call like any other
        key = call_key(*given)
        takes_after_x = key[1] is template or (template is None and type(key[1]) is np.ndarray)
        if (
            takes_after_x
            and gather_out is False
            and key[-1] is None
            and (y := native.call(source.scope, key)) is not None
        ):
            return y, None
        launch, gathered = _prepare(source, key, bind, 1, gather_out)
        launch.run(workspace, gathered)
    rows = Gathered(gathered[0], launch.entry.op, launch.row_shape) if gather_out else None
    return launch.result(launch.y if template is None else template), rows


def _with_others(
    source: Source,
    given: Key,
    bind: Callable[[], Bound],
    comm: Any,
    exchange: Exchange,
    gather_out: Any,
    workspace: Any,
) -> tuple[Launch, list[Any]]:
    with exchange:
        # All that can fail on one rank alone comes before the ranks agree, so that all hear of it.
        try:
            launch, gathered = _prepare(source, call_key(*given), bind, exchange.size, gather_out)
            mover = _mover(exchange, comm, launch.x)
        except Exception as error:
            exchange.refuse(error)
        entry, m = launch.entry, launch.m
        facts = ("m", m), *entry.op.shared_facts, ("the device", entry.device.partition(":")[0])
        shard_bytes = launch.inputs[0].nbytes if mover is exchange else None
        chunk_rows = exchange.agree_on_chunks(facts, entry.gathering.rows_per_chunk(m, exchange.size), shard_bytes)
        if mover is None:
            launch.run(workspace, gathered)
        else:
            with Bridge(mover, gathered) as address:
                launch.run(workspace, gathered, exchange.size, exchange.rank, chunk_rows, address)
    return launch, gathered


def _prepare(
    source: Source, key: Key, bind: Callable[[], Bound], ranks: int, gather_out: Any
) -> tuple[Launch, list[Any]]:
    launch = Launch(source, key, native.find(source.scope, key, ranks)[0] or bind(), ranks)
    wanted, op = gather_out is not False and checks.flag("gather_out", gather_out), launch.entry.op
    if ranks == 1 and not wanted:
        return launch, [None] * len(op.gathered)
    return launch, [each and launch.empty((ranks * each.bytes_for(launch.m),), np.uint8) for each in op.gathered]


def _mover(exchange: Exchange, comm: Any, x_on_gpu: Any) -> Any:
    """What carries the rows between the ranks, if there are several."""
    if exchange.size == 1:
        return None
    if x_on_gpu is None:
        if not exchange.transport.carries_arrays:
            raise ArgumentError("comm has no back end for the CPU, but x1 is there. Use new_group(backend='gloo').")
        return exchange
    if not hasattr(comm, "get_group_store"):
        raise ArgumentError(
            f"x1 is on {x_on_gpu.device}, so comm must be a torch process group, not a {type(comm).__name__}."
        )
    from .communicators.streams import StreamGather

    return StreamGather(comm, x_on_gpu)
