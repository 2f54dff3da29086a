"""One rank's call of a compiled AllGather + matmul."""

import threading
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..formats.packing import Packed, unpack
from ..formats.table import FORMATS
from ..operators.all_gather import AllGatherMatmul, Gathering
from ..operators.all_gather_arguments import Bound, bind
from .arrays import CACHE_LINE, data_address, dense, empty_beside, like
from .bridge import Alone, Bridge, alone
from .communicators import transport_for
from .communicators.exchange import Exchange, Facts
from .library import UNSIGNED, Entry, aligned_address, own_workspace
from .outputs import can_write_directly
from .replay import Plans, Replay, look_at


class _Shape(NamedTuple):
    """What follows from the form of the arguments."""

    op: AllGatherMatmul
    m: int
    facts: Facts
    chunk_rows: int
    row_shape: tuple[int, ...]
    """The axes of the gathered x1 before k."""
    packed: bool
    """Whether x1 is, or stands for, a `Packed`."""

    def shards(self, inputs: list[Any]) -> list[Any]:
        """Those that are gathered, of x1, x2, the scales and the bias."""
        return inputs[: 2 + self.op.gathers_scale : 2]

    def in_the_form_of(self, x1: Any, gathered: Any) -> Any:
        op, format = self.op, FORMATS[self.op.x1]
        if not self.packed and format.bits > 4:
            return like(gathered.view(format.dtype).reshape(*self.row_shape, op.k), x1)
        packed = Packed(gathered, op.x1, (prod(self.row_shape), op.k), "nd")
        return packed if self.packed else unpack(packed).astype(format.dtype).reshape(*self.row_shape, op.k)


class AllGatherCaller:
    """Checks arguments and runs a kernel on them. `find` gives an operator's kernel, and is asked once for each.

    Arrays in another order than the `compiled` operator's are copied into it. `wrap` is applied to x1 and x2 first.
    `numerics` are as for `bind`.
    """

    def __init__(
        self,
        find: Callable[[AllGatherMatmul, str], tuple[Entry, Gathering]],
        compiled: AllGatherMatmul | None = None,
        wrap: Callable[[Any, Any], tuple[Any, Any]] = lambda x1, x2: (x1, x2),
        **numerics: bool,
    ) -> None:
        self._numerics = numerics
        self._find, self._compiled, self._wrap, self._finding = find, compiled, wrap, threading.Lock()
        self._known = Plans[tuple[Entry, Gathering]]()
        self._plans = Plans[tuple[_Shape, Replay | None]]()

    def _kernel(self, op: AllGatherMatmul, device: str) -> tuple[Entry, Gathering]:
        if (known := self._known.get((op, device))) is None:
            with self._finding:  # local ranks all ask at once
                known = self._known[op, device] = self._known.get((op, device)) or self._find(op, device)
        return known

    def __call__(
        self,
        x1: Any,
        x2: Any,
        comm: Any,
        bias: Any,
        x1_scale: Any,
        x2_scale: Any,
        out_dtype: Any,
        gather_out: Any,
        timeout: Any,
        out: Any = None,
        workspace: int = 0,
    ) -> tuple[Any, Any]:
        """`out` is an array that has been checked to fit y, and `workspace` an address."""
        transport = transport_for(comm, timeout)
        form, addresses = look_at((x1, x2, x1_scale, x2_scale, bias, out, out_dtype, gather_out, transport.size))
        shape, plan = self._plans.get(form, (None, None))
        if shape and plan and transport.size == 1 and timeout is None and not gather_out and not transport.failure:
            if (y := plan.result(addresses, out)) is not None:  # its own rows are all the rows
                arrays = _in_order(addresses, shape.shards(addresses))
                plan.function(1, shape.m, 0, 0, alone(), *arrays, workspace or own_workspace(plan.workspace_size))
                return y, None
            plan = None
        with Exchange(transport, timeout) as exchange:
            if shape and plan and (found := _replayed(shape, plan, exchange, addresses, out, workspace)):
                return found[0], shape.in_the_form_of(x1, found[1]) if gather_out else None
            # All that can fail on one rank alone comes before the ranks agree, so that all hear of it.
            try:
                wrapped = self._wrap(x1, x2)
                bound = bind(*wrapped, bias, x1_scale, x2_scale, out_dtype, self._compiled, **self._numerics)
                checks.flag("gather_out", gather_out)
                entry, gathering = self._kernel(bound.op, bound.x1.device)
                shape = _shape_of(bound, exchange.size, gathering, isinstance(wrapped[0], Packed))
                given = bound.x1, bound.x2, bound.x1_scale, bound.x2_scale, bound.bias
                inputs, dtype = [dense(array) for array in given if array is not None], FORMATS[bound.op.out].dtype
                in_place = out is not None and can_write_directly(out, given)
                y = out if in_place else empty_beside(bound.x1, (*shape.row_shape, bound.op.n), dtype)
                mover, shards = _mover(exchange, comm, y), shape.shards(inputs)
                gathered = [empty_beside(y, (exchange.size * s.size,), UNSIGNED[s.itemsize]) for s in shards]
            except Exception as error:
                exchange.refuse(error)
            shard_bytes = shards[0].nbytes if mover is exchange else None
            scalars = (
                exchange.size,
                shape.m,
                exchange.rank,
                exchange.agree_on_chunks(shape.facts, shape.chunk_rows, shard_bytes),
            )
            if shape.m:
                arrays = _in_order([*inputs, y], gathered)
                Bridge(mover, gathered).run(partial(entry, workspace=workspace), scalars, arrays)
        if out is None:
            out = y = like(y, next((a for a in (x1, x2, x1_scale, x2_scale) if hasattr(a, "__dlpack__")), y))
        elif not in_place:
            out[...] = y
        # One rank gathers in place, and an older package's kernel then copies its rows onto themselves.
        if y is out and shape.m * bound.op.n and (exchange.size > 1 or all(s.flags.writeable for s in shards)):
            plan = Replay.of(entry, exchange.size * shape.m, inputs, y, addresses, len(shards))
            self._plans.keep(form, (shape, plan))
        return out, shape.in_the_form_of(x1, gathered[0]) if gather_out else None


def _shape_of(bound: Bound, ranks: int, gathering: Gathering, packed: bool) -> _Shape:
    op, m = bound.op, len(bound.x1)
    mode = op.mode + " with local scales" * op.local_scale
    facts = ("m", m), ("k", op.k), ("x1", op.x1), ("x2", op.x2), ("mode", mode), ("out_dtype", op.out)
    device = "the device", bound.x1.device.partition(":")[0]
    row_shape = ranks * bound.row_shape[0], *bound.row_shape[1:]
    return _Shape(op, m, (*facts, device), gathering.rows_per_chunk(m, ranks), row_shape, packed)


def _in_order(arrays: list[Any], gathered: list[Any]) -> list[Any]:
    """x1, x2, the scales, the bias and y as the kernel takes them, with each gathered array before its shard."""
    return [gathered[0], *arrays[:2], *gathered[1:], *arrays[2:]]


def _replayed(
    shape: _Shape, plan: Replay, exchange: Exchange, addresses: list[int], out: Any, workspace: int
) -> tuple[Any, np.ndarray] | None:
    """y and the gathered bytes; or None, with nothing sent, if the call must go the long way."""
    try:
        if (y := plan.result(addresses, out)) is None:
            return None
        gathered = [np.empty(exchange.size * size, np.uint8) for size in shape.shards(plan.sizes)]
        # Not the thread's own workspace, which a signal handler might use while the kernel waits in Python.
        memory = None if workspace else np.empty(plan.workspace_size + CACHE_LINE, np.uint8)
    except Exception as error:
        exchange.refuse(error)
    scalars = (
        exchange.size,
        shape.m,
        exchange.rank,
        exchange.agree_on_chunks(shape.facts, shape.chunk_rows, plan.sizes[0]),
    )
    arrays = _in_order(addresses, list(map(data_address, gathered)))
    Bridge(exchange, gathered).run(plan.function, scalars, [*arrays, workspace or aligned_address(memory)])
    return y, gathered[0]


def _mover(exchange: Exchange, comm: Any, y: Any) -> Any:
    """What carries the rows between the ranks."""
    if y.device == "cpu":
        if not exchange.transport.carries_arrays:
            raise ArgumentError("comm has no back end for the CPU, but x1 is there. Use new_group(backend='gloo').")
        return exchange
    if exchange.size == 1:
        return Alone()
    if not hasattr(comm, "get_group_store"):
        raise ArgumentError(f"x1 is on {y.device}, so comm must be a torch process group, not a {type(comm).__name__}.")
    from .communicators.streams import StreamGather

    return StreamGather(comm, y)
