"""What the pass asks of a Relax function: who makes and uses each value, shapes, and constants."""

from collections import defaultdict
from math import prod
from typing import Any

import numpy as np
import tvm
from tvm import relax

type Expr = Any
type Var = Any


def operation(value: Expr) -> str | None:
    """The name of the operator that `value` calls, such as "nn.relu"."""
    is_operator = isinstance(value, tvm.ir.Call) and isinstance(value.op, tvm.ir.Op)
    return value.op.name.removeprefix("relax.") if is_operator else None


def shape_of(value: Expr) -> list[Any] | None:
    """Each extent is an int, or else symbolic."""
    if not isinstance(value.ty, relax.TensorType) or not isinstance(value.ty.shape, relax.ShapeExpr):
        return None
    return [int(side) if isinstance(side, tvm.tirx.IntImm) else side for side in value.ty.shape.values]


def dtype_of(value: Expr) -> str | None:
    return str(value.ty.dtype.dtype) if isinstance(value.ty, relax.TensorType) and value.ty.dtype is not None else None


def width_of(value: Expr) -> int | None:
    """The last extent, if it is known."""
    shape = shape_of(value)
    return shape[-1] if shape and isinstance(shape[-1], int) else None


def same_rows(a: Expr, b: Expr) -> bool:
    """Whether they are sure to have as many rows, with all axes but the last taken as one."""
    first, second = shape_of(a), shape_of(b)
    if first is None or second is None:
        return False
    rows = (prod(shape[:-1], start=tvm.tirx.IntImm("int64", 1)) for shape in (first, second))
    return bool(tvm.sym.Analyzer().can_prove_equal(*rows))


def _may_write(value: Expr) -> bool:
    return operation(value) in ("call_tir_inplace", "call_inplace_packed") or relax.analysis.contains_impure_call(value)


class Graph:
    def __init__(self, function: Any) -> None:
        self.blocks: list[list[Var]] = []
        """The variables of each block of bindings, in order. A call that may write to a tensor ends a block."""
        self.values: dict[Var, Expr] = {}
        self.users: defaultdict[Var, set[Var | None]] = defaultdict(set)
        """None stands for a result, or a `match_cast`."""
        relax.analysis.post_order_visit(function, self._read)

    def _read(self, node: Expr) -> None:
        if not isinstance(node, relax.SeqExpr):
            return
        for block in node.blocks:
            self.blocks.append([])
            for binding in block.bindings:
                user = binding.var if isinstance(binding, relax.VarBinding) else None
                self._note(binding.value, user)
                if user is not None:
                    self.values[user] = binding.value
                    self.blocks[-1].append(user)
                if _may_write(binding.value):
                    self.blocks.append([])
        self._note(node.body, None)

    def _note(self, value: Expr, user: Var | None) -> None:
        for var in relax.analysis.free_vars(value):
            self.users[var].add(user)

    def viewed(self, var: Var) -> Expr | None:
        """The tensor that `var` is another name for, or a reshape of with the same rows."""
        value: Expr = self.values.get(var)
        if isinstance(value, relax.Var):
            return value
        if operation(value) in ("reshape", "expand_dims", "squeeze") and width_of(var) is not None:
            return value.args[0] if width_of(value.args[0]) == width_of(var) else None
        return None

    def origin(self, value: Expr) -> Expr:
        """`value`, from before any such views."""
        return value if (viewed := self.viewed(value)) is None else self.origin(viewed)

    def constant(self, value: Expr) -> np.ndarray | None:
        """Its elements, if it is a constant that has at most been transposed, reshaped or converted."""
        value = self.values.get(value, value)
        if isinstance(value, relax.Var):
            return self.constant(value) if value in self.values else None
        if isinstance(value, tvm.ir.GenericConst):
            return value.value.numpy() if isinstance(value.value, tvm.runtime.Tensor) else None
        name = operation(value)
        if name not in ("permute_dims", "astype", "reshape", "expand_dims", "squeeze"):
            return None
        if (array := self.constant(value.args[0])) is None:
            return None
        if name == "permute_dims":
            return array.transpose(value.attrs.axes and [int(axis) for axis in value.attrs.axes])
        shape = shape_of(value)
        if shape is None or not all(isinstance(side, int) for side in shape):
            return None
        return array.astype(dtype_of(value), copy=False).reshape(shape)
