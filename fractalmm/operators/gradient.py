"""The gradient of the weight-quantised matmul's x. It reads the same bytes as a transposed matrix."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import reference
from ..formats.packing import Packed
from ..formats.table import FORMATS
from ..formats.weights import QuantizedWeight
from ..runtime.arrays import as_array
from ..runtime.call import Bound
from .base import Arguments, Operator
from .table import Parameter, Tensor
from .weight_quant import WeightQuantMatmul, weight_of_arrays

if TYPE_CHECKING:
    from ..ir.matmul import Matmul

_SHARED = "x", "weight", "group_size", "scale", "offset", "per_tensor", "per_block"


@dataclass(frozen=True)
class WeightQuantGradient(Operator):
    """y = x @ ((weight + offset) * scale).T, for the weight of a `WeightQuantMatmul(n, k, ...)` with these fields."""

    kind = "weight_quant_gradient"
    PARAMETERS = (
        Parameter("x", lambda op: Tensor(op.x, (op.k,), rows=1)),
        Parameter("weight", lambda op: Tensor(op.weight, (op.k, op.n), layout="nz", transposed=not op.transposed)),
        Parameter("scale", lambda op: op.forward.tensors["scale"]),
        Parameter("offset", lambda op: op.forward.tensors.get("offset")),
        Parameter("y", lambda op: Tensor(op.x, (op.n,), rows=1)),
    )

    k: int
    n: int
    x: Any = "bfloat16"
    weight: Any = "int4"
    group_size: int = 0
    scale: Any = None
    offset: Any = None
    transposed: bool = False
    per_tensor: bool = False
    per_block: bool = False

    def __post_init__(self) -> None:
        forward = self.forward
        vars(self).update({name: getattr(forward, name) for name in (*_SHARED, "transposed")}, k=forward.n, n=forward.k)

    @cached_property
    def forward(self) -> WeightQuantMatmul:
        return WeightQuantMatmul(self.n, self.k, **{name: getattr(self, name) for name in (*_SHARED, "transposed")})

    @property
    def out(self) -> str:
        return str(self.x)

    def summary(self) -> str:
        return "y = x @ the transpose of a quantised weight, which is given as that transpose."

    def computation(self) -> "Matmul":
        from ..ir.layout import WeightLayout
        from ..ir.matmul import Matmul

        def turned(factor: Any) -> Any:
            return factor and replace(factor, index=lambda depth, j: factor.index(j, depth))

        forward, layout = (
            self.forward.computation(),
            WeightLayout(FORMATS[self.weight], self.k, self.n, True, not self.transposed),
        )
        return Matmul(
            forward.a, layout, forward.a, depth_scale=turned(forward.column_scale), depth_offset=turned(forward.offset)
        )

    @classmethod
    def bind_arrays(cls, fields: Mapping[str, Any], *inputs: Any) -> Bound:
        x, codes, scale, offset = inputs
        w, rows = (
            weight_of_arrays({**fields, "k": fields["n"], "n": fields["k"]}, codes, scale, offset, None),
            as_array("x", x),
        )
        traits = dict(w.traits)
        op = cls(**traits | {"k": traits["n"], "n": traits["k"], "x": rows.dtype})
        return Bound(op, rows.shape[:-1], (rows, w.packed.data, w.scale, w.offset))

    def expected(
        self, arguments: list[Arguments], rank: int = 0, columns: reference.Columns = slice(None)
    ) -> reference.Expected:
        x, turned, scale, offset = map(arguments[rank].get, self.inputs())
        packed = Packed(turned.data, self.weight, (self.n, self.k), "nz", self.transposed)  # type: ignore[union-attr]
        return reference.weight_quant_gradient(
            np.asarray(x), QuantizedWeight(packed, scale, offset, self.group_size), columns
        )
