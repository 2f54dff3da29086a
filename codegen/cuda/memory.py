"""Gives each of a scheduled function's buffers its place: registers, or an array behind a pointer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import ir, sym, tirx

from ...ir.decode import Expr, size_of
from ...ir.tensors import index
from ...schedules.scheduled import Var
from ...targets.cuda.instructions import C_TYPES, address, do, number, word
from ...targets.declaration import Buffer, Stmt
from ..rewriting import (
    ACCESSES,
    buffer_of,
    collect,
    distinct,
    map_accesses,
    map_loops,
    missing,
    moved,
    rebuilt,
    substitute,
    with_value,
)
from .statements import sequence

PARTIAL_SUMS = "partial_sums"
"""The parameter that holds the array between the two kernels of a split k."""

Position = Callable[..., Expr]
"""From an element's indices to its place in a flat array."""


def registers(name: str, count: int, dtype: Any) -> Buffer:
    return tirx.decl_buffer((count,), str(dtype), name, scope="local", data_alignment=16, layout=None)


def accesses(node: Any, buffer: Buffer) -> list[Any]:
    """The loads and stores of `buffer` in `node`. There must be one."""
    if found := [access for access in collect(node, ACCESSES) if buffer_of(access).same_as(buffer)]:
        return found
    raise missing(f"a load or store of {buffer.name}")


@dataclass(frozen=True)
class _Place:
    buffer: Buffer
    position: Position


class Memory:
    """Of one kernel. A local buffer is one register unless it is given a place, and a global one is row-major.

    A global buffer is the kernel's parameter of the same name, unless it is the array of `partial_sums`.
    """

    def __init__(self, body: Stmt, partial_sums: Buffer = None) -> None:
        self._analyzer, self._places, self._own = sym.Analyzer(), dict[Buffer, _Place](), set[Buffer]()
        self._arrays, self._partial_sums = dict[str, Buffer](), partial_sums
        self.pointers: dict[str, Expr] = {}
        self.starts: dict[str, Expr] = {}
        """The byte at which an array starts, where that is not its parameter's address."""
        self.declarations: list[Stmt] = []
        self.learn_ranges(body)

    def learn_ranges(self, body: Stmt) -> None:
        for loop in collect(body, tirx.For):
            self._analyzer.bind(loop.loop_var, ir.Range(loop.min, loop.min + loop.extent))

    def simplify(self, value: Expr) -> Expr:
        return self._analyzer.simplify(index(0) + value)

    def allocate(self, name: str, count: int, dtype: Any) -> Buffer:
        buffer = registers(name, count, dtype)
        self.declarations.append(tirx.AllocBuffer(buffer))
        self._own.add(buffer)
        return buffer

    def shared(self, in_a_register: bool = False) -> Expr:
        """The address at which the block's shared memory starts. The assembler would sooner work it out at each use."""
        if not in_a_register:
            return number("fmm_shared_start")
        self.declarations.append(tirx.Bind(start := tirx.Var("shared", "int32"), number("fmm_uniform", self.shared())))
        return start

    def in_registers(self, buffer: Buffer, count: int, position: Position) -> Buffer:
        """Keeps a lane's elements of `buffer`. Their positions must not depend on the lane."""
        self._places[buffer] = _Place(self.allocate(str(buffer.name), count, buffer.dtype), position)
        return self._places[buffer].buffer

    def for_each_half(self, buffer: Buffer, halves: int) -> None:
        """Keeps one element of a stage of totals, for each half of the weight's columns."""
        self.in_registers(buffer, halves, lambda *at: at[0] if halves > 1 else 0)

    def adopt(self, buffer: Buffer) -> None:
        """It has its place already."""
        self._own.add(buffer)

    def pointer(self, name: str, dtype: Any) -> Expr:
        """To an array's first element."""
        parameter = self._parameter(name, dtype)
        return tirx.handle_add_byte_offset(parameter, self.starts[name]) if name in self.starts else parameter

    def _parameter(self, name: str, dtype: Any) -> Expr:
        if name not in self.pointers:
            self.pointers[name] = tirx.Var(name, ir.PointerType(ir.PrimType(str(dtype)), "global"))
        return self.pointers[name]

    def _place(self, buffer: Buffer) -> _Place:
        if buffer not in self._places and buffer.scope() == "local":
            self.in_registers(buffer, 1, lambda *indices: 0)
        elif buffer not in self._places:
            first = self.starts.get(str(buffer.name), 0) // size_of(str(buffer.dtype))
            self._places[buffer] = _Place(self._array(buffer), _row_major(buffer.shape, first))
        return self._places[buffer]

    def _array(self, buffer: Buffer) -> Buffer:
        if buffer.scope() != "global":
            raise missing(f"a place in shared memory for {buffer.name}")
        name = PARTIAL_SUMS if buffer.same_as(self._partial_sums) else str(buffer.name)
        if name not in self._arrays:
            flat = tirx.decl_buffer((index(1 << 62),), str(buffer.dtype), f"{name}_array", layout=None)
            self.declarations.append(tirx.DeclBuffer(flat, data=self._parameter(name, buffer.dtype)))
            self._own.add(flat)
            self._arrays[name] = flat
        return self._arrays[name]

    def placed(self, body: Stmt) -> Stmt:
        """`body` with every access at its place."""

        def place(access: Any) -> Any:
            if buffer_of(access) in self._own:
                return access
            found = self._place(buffer_of(access))
            return moved(access, found.buffer, self.simplify(found.position(*access.indices)))

        return map_accesses(body, place)

    def with_any_index(self, body: Stmt, buffer: Buffer) -> Stmt:
        """`body`, whose loads of `buffer` search its registers. An index that varies would move those to memory."""
        place, searches = self._place(buffer), []
        for load in distinct(accesses(body, buffer)):
            found, wanted = self.allocate("found", 1, buffer.dtype), tirx.Var("wanted", "int32")
            searches.append(tirx.Bind(wanted, self.simplify(place.position(*load.indices)).astype("int32")))
            for at in range(int(place.buffer.shape[0])):
                value = tirx.Select(wanted == at, place.buffer[at], found[0]) if at else place.buffer[0]
                searches.append(tirx.BufferStore(found, value, [0]))
            body = with_value(body, load, found[0])
        return tirx.SeqStmt([*searches, body])

    def in_shared(self, body: Stmt, buffer: Buffer, position: Position, in_pairs: bool = False) -> Stmt:
        """`body` with `buffer` at these addresses in shared memory. 16-bit elements may be loaded `in_pairs`."""

        def place(access: Any) -> Any:
            if not buffer_of(access).same_as(buffer):
                return access
            dtype, at = str(buffer.dtype), position(*access.indices)
            bits = f"uint{8 * size_of(dtype)}"
            if isinstance(access, tirx.BufferStore):
                return do(f"fmm_store<{bits}_t>", at, tirx.reinterpret(bits, access.value))
            if in_pairs and bits == "uint16":
                odd = self.within(access.indices[-1], 2)
                pair = word("fmm_load<uint32_t>", position(*access.indices[:-1], access.indices[-1] // 2 * 2))
                return tirx.reinterpret(dtype, (pair >> (16 * odd).astype("uint32")).astype(bits))
            return tirx.reinterpret(dtype, word(f"fmm_load<{bits}_t>", at).astype(bits))

        return map_accesses(body, place)

    def within(self, position: Expr, extent: int) -> Expr:
        """A position in a tile of that extent, in int32."""
        return self.simplify(position % extent).astype("int32")

    def with_wide_runs(self, body: Stmt, runs: Iterable[tuple[Var, Buffer]], rows: Expr) -> Stmt:
        """`body` with each loop's contiguous reads or writes of its array done whole, where they are aligned."""
        for variable, array in runs:
            body = map_loops(body, [variable], partial(self._widened, array, rows))
        return body

    def _widened(self, array: Buffer, rows: Expr, loop: Stmt) -> Stmt:
        found = accesses(loop, array)
        writes = isinstance(found[0], tirx.BufferStore)
        *outer, row, first = (self.simplify(substitute(at, loop.loop_var, index(0))) for at in found[0].indices)
        count = int(self.simplify(substitute(found[0].indices[-1], loop.loop_var, loop.extent - 1) - first)) + 1
        size = size_of(str(array.dtype))
        piece = min(count, 16 // size)
        if int(array.shape[-1]) % count:
            return loop
        staged = self.allocate(f"{array.name}_run", count, array.dtype)

        def redirect(access: Any) -> Any:
            same = buffer_of(access).same_as(array)
            return moved(access, staged, self.simplify(access.indices[-1] - first)) if same else access

        ends = [
            (address(staged, at), tirx.address_of(array[(*outer, row, first + at)])) for at in range(0, count, piece)
        ]
        moves = [do(f"fmm_move<{C_TYPES[piece * size]}>", *pair[:: -1 if writes else 1]) for pair in ends]
        move = tirx.IfThenElse(tirx.all(row < rows, first < array.shape[-1]), sequence(moves), None)
        return tirx.SeqStmt([move, rebuilt(loop, body=map_accesses(loop.body, redirect))][:: -1 if writes else 1])


def _row_major(shape: Sequence[Expr], first: Expr) -> Position:
    def position(*indices: Expr) -> Expr:
        flat = indices[0]
        for extent, at in zip(shape[1:], indices[1:], strict=True):
            flat = flat * extent + at
        return first + flat

    return position
