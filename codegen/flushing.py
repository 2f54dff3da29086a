"""Finds the rows where the bfloat16 dot product may have flushed something that matters.

The instruction treats subnormal weights, products and sums as zero. `PRESCALE` keeps every value that affects a result
normal, except a subnormal bfloat16 weight. An error needs a tiny result, a row that is not all zeros, and such a
weight, so testing for them in that order costs next to nothing.
"""

from math import prod

from tvm import tirx

from ..ir.decode import Expr, cast, constant
from ..ir.matmul import Arithmetic, Matmul
from ..ir.tensors import index
from .routines import Routine, Routines, Stmt, pointer, serial, typed

_LANES = 32
_MANTISSA_BITS, _BIAS = 7, 127
_TINY_RESULT = (_BIAS - 38) << _MANTISSA_BITS
"""From 2^-38 up, a result's error bound covers losing 2^-126 times any prescalable activation, at every step."""
_NONE = 0xFFFF


def can_flush(matmul: Matmul, arithmetic: Arithmetic) -> bool:
    return arithmetic.b == matmul.b.format.name == "bfloat16"


def _least_magnitude(routines: Routines) -> Routine:
    """Stores in `least` the smallest of `count` magnitudes less `drop`. A `drop` of 1 makes zero the largest."""
    values, least = pointer("values"), pointer("least")
    count, drop, step, lane = (tirx.Var(name, "int64") for name in ("count", "drop", "step", "lane"))
    data, result = tirx.decl_buffer((count,), "uint16", layout=None), tirx.decl_buffer((1,), "int32", layout=None)
    lanes, every = tirx.decl_buffer((_LANES,), "uint16", scope="local", layout=None), tirx.Ramp(0, 1, _LANES)

    def magnitude(bits: Expr) -> Expr:
        amount = cast(drop, "uint16")
        return (bits & constant(0x7FFF, bits)) - (amount if bits.ty == amount.ty else tirx.Broadcast(amount, _LANES))

    def lower_to(value: Expr) -> Stmt:
        return tirx.BufferStore(result, tirx.min(result[0], cast(value, "int32")), [0])

    rest, whole = tirx.Var("rest", "int64"), tirx.truncdiv(count, _LANES)
    vector = magnitude(data[tirx.Ramp(step * _LANES, index(1), _LANES)])
    body = [
        tirx.DeclBuffer(data, data=typed(values, "uint16")),
        tirx.DeclBuffer(result, data=typed(least, "int32")),
        tirx.AllocBuffer(lanes),
        tirx.BufferStore(lanes, constant(_NONE, vector), [every]),
        serial(step, whole, tirx.BufferStore(lanes, tirx.min(lanes[every], vector), [every])),
        tirx.BufferStore(result, tirx.const(_NONE, "int32"), [0]),
        serial(lane, index(_LANES), lower_to(lanes[lane])),
        serial(rest, count - whole * _LANES, lower_to(magnitude(data[whole * _LANES + rest]))),
    ]
    return routines.add("least_magnitude", [values, count, drop, least], tirx.SeqStmt(body))


def add_flush_check(routines: Routines, matmul: Matmul) -> Routine:
    """Adds `flag_flushed(rows, x, w, y, overflowed)`, which marks further rows in `overflowed`."""
    least_magnitude = _least_magnitude(routines)
    rows, row = tirx.Var("rows", "int64"), tirx.Var("row", "int64")
    x, w, y, flags = map(pointer, ("x", "w", "y", "overflowed"))
    overflowed = tirx.decl_buffer((rows,), "int32", layout=None)
    of_y, of_x, of_w = (tirx.decl_buffer((1,), "int32", f"least_{name}", scope="local", layout=None) for name in "yxw")

    def find(least: Expr, values: Expr, first: Expr, count: int, drop: int) -> Stmt:
        start, result = tirx.handle_add_byte_offset(values, first * (2 * count)), tirx.reinterpret("handle", least.data)
        return least_magnitude({"values": start, "count": index(count), "drop": index(drop), "least": result})

    def only_if(condition: Expr, *steps: Stmt) -> Stmt:
        return tirx.IfThenElse(condition, tirx.stmt_seq(*steps), None)

    flushes = of_w[0] + 1 < 1 << _MANTISSA_BITS
    check_weights = only_if(
        of_x[0] != _NONE,
        only_if(of_w[0] < 0, find(of_w, w, index(0), prod(matmul.b.shape), drop=1)),
        only_if(flushes, tirx.BufferStore(overflowed, tirx.const(1, "int32"), [row])),
    )
    check_row = only_if(of_y[0] < _TINY_RESULT, find(of_x, x, row, matmul.k, drop=1), check_weights)
    body = [
        tirx.DeclBuffer(overflowed, data=typed(flags, "int32")),
        *map(tirx.AllocBuffer, (of_y, of_x, of_w)),
        tirx.BufferStore(of_w, tirx.const(-1, "int32"), [0]),
        serial(row, rows, tirx.SeqStmt([find(of_y, y, row, matmul.n, drop=0), check_row])),
    ]
    return routines.add("flag_flushed", [rows, x, w, y, flags], tirx.SeqStmt(body))
