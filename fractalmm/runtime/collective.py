"""One rank's call of a collective. A small one whose key is cached is native from end to end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..errors import ArgumentError
from . import native
from .call import Bound, Key, Launch, form_and_memory
from .communicators import DEFAULT_TIMEOUT, seconds_of
from .communicators.channel import channel_for
from .communicators.exchange import Exchange, Facts
from .device_arrays import on_one_stream
from .entry import Source, facts_of

Binder = Callable[[int, int], Bound]
"""An operator's rules, given the number of ranks and this one's."""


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
    key: Key,
    bind: Binder,
    template: Any,
    comm: Any,
    timeout: Any = None,
    gather_out: Any = False,
    shaped: Callable[[Gathered], Any] = lambda gathered: gathered,
    workspace: Any = None,
) -> tuple[Any, Any]:
    """y, in the library of `template` if there is one; and the gathered rows, like x or as `shaped` makes them."""
    channel, seconds = channel_for(comm, timeout), DEFAULT_TIMEOUT if timeout is None else seconds_of(timeout)
    if key[1] is template:
        is_native = gather_out is False or gather_out is True
    else:
        is_native = gather_out is False and template is None and type(key[1]) is np.ndarray
    if is_native and seconds and key[-1] is None and channel.carries_arrays and not channel.transport.failure:
        found = native.call_together(source.scope, key, channel.handle, seconds, gather_out)
        if found and found[2] is None:
            return found[0], found[1]
        if found:
            with Exchange(comm, timeout) as exchange:
                exchange.arrays += found
                launch = Launch(source, key, bind(exchange.size, exchange.rank), exchange.size, exchange.rank)
                exchange.conclude(found[2], _facts(launch))
    with Exchange(comm, timeout) as exchange, on_one_stream(key[1:]):
        # All that can fail on one rank alone comes before the ranks agree, so that all hear of it.
        try:
            launch, gathered = _prepare(source, key, bind, exchange, gather_out)
            run = _runner(exchange, comm, launch, gathered, workspace)
        except Exception as error:
            exchange.refuse(error)
        run()
    rows = shaped(Gathered(gathered[0], launch.entry.op, launch.row_shape)) if gather_out else None
    return launch.result(launch.y if template is None else template), rows


def _facts(launch: Launch) -> Facts:
    return ("m", launch.m), *facts_of(launch.entry.op, launch.entry.device)


def _prepare(source: Source, key: Key, bind: Binder, exchange: Exchange, gather_out: Any) -> tuple[Launch, list[Any]]:
    ranks, rank = exchange.size, exchange.rank
    launch = Launch(source, key, native.find(source.scope, key, ranks, rank)[0] or bind(ranks, rank), ranks, rank)
    wanted, op = gather_out is not False and checks.flag("gather_out", gather_out), launch.entry.op
    if ranks == 1 and not wanted:
        return launch, [None] * len(op.gathered)
    return launch, [each and launch.empty((ranks * each.bytes_for(launch.m),), np.uint8) for each in op.gathered]


def _runner(exchange: Exchange, comm: Any, launch: Launch, gathered: list[Any], workspace: Any) -> Callable[[], Any]:
    if exchange.size == 1:
        return lambda: launch.run(workspace, gathered)
    entry, ranks, rank = launch.entry, exchange.size, exchange.rank
    chunk_rows = entry.op.rows_per_chunk(entry.gathering, launch.m, ranks)
    if launch.x is None:
        if not exchange.transport.carries_arrays:
            raise ArgumentError("comm has no back end for the CPU, but x1 is there. Use new_group(backend='gloo').")
        exchange.arrays += launch.y, workspace, *gathered

        def run(proposal: int) -> Any:
            return launch.run(workspace, gathered, ranks, rank, proposal, 0, exchange.channel.handle, exchange.seconds)

        return lambda: exchange.run_kernel(_facts(launch), entry.op.travelling_bytes(launch.m), chunk_rows, run)
    if not hasattr(comm, "get_group_store"):
        raise ArgumentError(
            f"x1 is on {launch.x.device}, so comm must be a torch process group, not a {type(comm).__name__}."
        )
    from .communicators.streams import Streams

    if not gathered:  # a sum's parts travel from the workspace
        workspace = launch.empty((entry.workspace_size(launch.m, ranks),), np.uint8)
    streams = Streams(comm, launch.x, gathered or [workspace, launch.y])

    def run_on_gpu() -> None:
        proposals = exchange.agree(_facts(launch), chunk_rows)
        with streams as transport:
            launch.run(workspace, gathered, ranks, rank, int(proposals[0]) * all(proposals), transport)

    return run_on_gpu
