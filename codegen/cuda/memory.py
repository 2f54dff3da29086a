"""Gives each of a scheduled function's buffers its place: registers, or an array behind a pointer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from ...ir.decode import Expr, size_of
from ...ir.definition import index
from ...targets.cuda.instructions import C_TYPES, address, do, word
from ...targets.declaration import Buffer, Stmt
from ..rewriting import rebuilt, substitute
from .statements import sequence

Position = Callable[..., Expr]
"""From an element's indices to its place in a flat array."""


def registers(name: str, count: int, dtype: Any) -> Buffer:
    return tirx.decl_buffer((count,), str(dtype), name, scope="local", data_alignment=16, layout=None)


def accesses(node: Any, name: str) -> list[Any]:
    """The loads and stores in `node` of the buffer called `name`."""
    found: list[Any] = []
    tvm_ffi.structural_walk(node, ((ir.TensorLoad, tirx.BufferStore), found.append))
    return [access for access in found if _name(buffer_of(access)) == name]


def buffer_of(access: Any) -> Buffer:
    return access.buffer if isinstance(access, tirx.BufferStore) else access.source


def _name(buffer: Buffer) -> str:
    return str(buffer.name).replace(".", "_")


def _at(access: Any, buffer: Buffer, position: Expr) -> Any:
    is_store = isinstance(access, tirx.BufferStore)
    return tirx.BufferStore(buffer, access.value, [position]) if is_store else buffer[position]


def _map_accesses(node: Any, change: Callable[[Any], Any]) -> Any:
    return tvm_ffi.structural_map(node, ((ir.TensorLoad, tirx.BufferStore), change))


@dataclass(frozen=True)
class _Place:
    buffer: Buffer
    position: Position


class Memory:
    """Of one kernel. A local buffer is one register unless it is given a place, and a global one is row-major."""

    def __init__(self, body: Stmt) -> None:
        self._analyzer, self._places, self._own = sym.Analyzer(), dict[str, _Place](), set[Buffer]()
        self.pointers: dict[str, Expr] = {}
        self.declarations: list[Stmt] = []
        self.learn_ranges(body)

    def learn_ranges(self, body: Stmt) -> None:
        def bind(loop: Stmt) -> None:
            self._analyzer.bind(loop.loop_var, ir.Range(loop.min, loop.min + loop.extent))

        tvm_ffi.structural_walk(body, (tirx.For, bind))

    def simplify(self, value: Expr) -> Expr:
        return self._analyzer.simplify(index(0) + value)

    def allocate(self, name: str, count: int, dtype: Any) -> Buffer:
        buffer = registers(name, count, dtype)
        self.declarations.append(tirx.AllocBuffer(buffer))
        self._own.add(buffer)
        return buffer

    def in_registers(self, name: str, count: int, dtype: Any, position: Position) -> Buffer:
        """Keeps a lane's elements of the buffer `name`. Their positions must not depend on the lane."""
        self._places[name] = _Place(self.allocate(name.removesuffix("_local"), count, dtype), position)
        return self._places[name].buffer

    def pointer(self, name: str, dtype: Any) -> Expr:
        """The kernel's parameter for an array."""
        if name not in self.pointers:
            self.pointers[name] = tirx.Var(name, ir.PointerType(ir.PrimType(str(dtype)), "global"))
        return self.pointers[name]

    def _place(self, buffer: Buffer) -> _Place:
        name = _name(buffer)
        if name not in self._places and buffer.scope() == "local":
            self.in_registers(name, 1, buffer.dtype, lambda *indices: 0)
        elif name not in self._places:
            flat = tirx.decl_buffer((index(1 << 62),), str(buffer.dtype), f"{name}_array", layout=None)
            self.declarations.append(tirx.DeclBuffer(flat, data=self.pointer(name, buffer.dtype)))
            self._own.add(flat)
            self._places[name] = _Place(flat, _row_major(buffer.shape))
        return self._places[name]

    def placed(self, body: Stmt) -> Stmt:
        """`body` with every access at its place."""

        def place(access: Any) -> Any:
            if buffer_of(access) in self._own:
                return access
            found = self._place(buffer_of(access))
            return _at(access, found.buffer, self.simplify(found.position(*access.indices)))

        return _map_accesses(body, place)

    def in_shared(self, body: Stmt, name: str, position: Position) -> Stmt:
        """`body` with the buffer `name` at these bytes of shared memory."""

        def place(access: Any) -> Any:
            if _name(buffer_of(access)) != name:
                return access
            dtype, at = str(buffer_of(access).dtype), position(*access.indices)
            bits = f"uint{8 * size_of(dtype)}"
            if isinstance(access, tirx.BufferStore):
                return do(f"fmm_store<{bits}_t>", at, tirx.reinterpret(bits, access.value))
            return tirx.reinterpret(dtype, word(f"fmm_load<{bits}_t>", at).astype(bits))

        return _map_accesses(body, place)

    def within(self, position: Expr, extent: int) -> Expr:
        """A position in a tile of that extent, in int32."""
        return self.simplify(position % extent).astype("int32")

    def apart(self, body: Stmt) -> Stmt:
        """`body` with a register of its own for each local buffer, whatever else has that name."""
        own: dict[str, Buffer] = {}

        def place(access: Any) -> Any:
            buffer = buffer_of(access)
            if buffer.scope() != "local":
                return access
            if buffer.name not in own:
                own[buffer.name] = self.allocate(f"{buffer.name}_wide", 1, buffer.dtype)
            return _at(access, own[buffer.name], 0)

        return _map_accesses(body, place)

    def widened(self, loop: Stmt, name: str, rows: Expr) -> Stmt:
        """`loop` with its contiguous reads or writes of an array of `rows` rows done whole, where they are aligned."""
        found = accesses(loop, name)
        if not found:
            return loop
        array, writes = buffer_of(found[0]), isinstance(found[0], tirx.BufferStore)
        *outer, row, first = (self.simplify(substitute(at, loop.loop_var, index(0))) for at in found[0].indices)
        count = int(self.simplify(substitute(found[0].indices[-1], loop.loop_var, loop.extent - 1) - first)) + 1
        size = size_of(str(array.dtype))
        piece = min(count, 16 // size)
        if int(array.shape[-1]) % count:
            return loop
        staged = self.allocate(f"{name}_run", count, array.dtype)

        def redirect(access: Any) -> Any:
            same = buffer_of(access).same_as(array)
            return _at(access, staged, self.simplify(access.indices[-1] - first)) if same else access

        ends = [
            (address(staged, at), tirx.address_of(array[(*outer, row, first + at)])) for at in range(0, count, piece)
        ]
        moves = [do(f"fmm_move<{C_TYPES[piece * size]}>", *pair[:: -1 if writes else 1]) for pair in ends]
        move = tirx.IfThenElse(tirx.all(row < rows, first < array.shape[-1]), sequence(moves), None)
        return tirx.SeqStmt([move, rebuilt(loop, body=_map_accesses(loop.body, redirect))][:: -1 if writes else 1])


def _row_major(shape: Sequence[Expr]) -> Position:
    def position(*indices: Expr) -> Expr:
        flat = indices[0]
        for extent, at in zip(shape[1:], indices[1:], strict=True):
            flat = flat * extent + at
        return flat

    return position
