"""A matmul in one of AllGather's modes, followed by a reduce-scatter or an all-reduce."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from .. import reference
from ..runtime.arrays import common_device
from ..runtime.call import Bound, Key
from ..runtime.collective import call_collective, call_key
from ..runtime.entry import Source
from . import epilogue as epilogue_rules
from .base import Arguments
from .reducing import Reducing, check_one_part
from .scaled import ScaledMatmul, dtype_form, template_of
from .table import Parameter, Tensor

if TYPE_CHECKING:
    from ..ir.matmul import Matmul


@dataclass(frozen=True)
class MatmulReduce(Reducing, ScaledMatmul):
    """The sum of every rank's x1 @ x2. It has the fields of `AllGatherMatmul`, and these.

    Each rank has its own scales, so in every mode the bias comes after them.

    Args:
        scatter: As in `WeightQuantMatmulReduce`.
        before_sum: The same.
        epilogue: As in `WeightQuantMatmul`.
        operands: The same.
    """

    kind = "matmul_reduce"
    PARAMETERS = (
        *ScaledMatmul.INPUTS,
        *epilogue_rules.OPERAND_PARAMETERS,
        Parameter("y", lambda op: Tensor(op.out, (op.n,), rows=1)),
    )
    UNSEEN = "fast_accumulate", "scatter"
    parts: ClassVar[int] = 1  # type: ignore[misc]
    y: ClassVar[None] = None

    epilogue: Any = None
    operands: Any = ()

    def __post_init__(self) -> None:
        vars(self).update(local_scale=True)
        super().__post_init__()
        fused = epilogue_rules.checked_fields(self, self.out)
        vars(self).update(epilogue=fused["epilogue"], operands=fused["operands"])
        self._check_reduction()

    @classmethod
    def like(cls, x1: Any, x2: Any, *arguments: Any, **options: Any) -> Any:
        """The operator that takes these arguments. With `scatter`, operands with rows need `ranks` and `rank` too."""
        return cls.bind(None, x1, x2, *arguments, **options).op

    def summary(self) -> str:
        return f"In {self.mode} mode, {self._summary('x1 @ x2')}"

    def computation(self) -> "Matmul":
        return self._reduced(ScaledMatmul.computation(self))

    @classmethod
    def bind(
        cls,
        compiled: Any,
        x1: Any,
        x2: Any,
        bias: Any = None,
        x1_scale: Any = None,
        x2_scale: Any = None,
        out_dtype: Any = None,
        epilogue: Any = None,
        ranks: int = 1,
        rank: int = 0,
        before_sum: bool = False,
        **unseen: Any,
    ) -> Bound:
        op, rows, inputs = super(Reducing, cls).bind(compiled, x1, x2, bias, x1_scale, x2_scale, out_dtype, **unseen)
        fused, operands = epilogue_rules.bind_epilogue(
            epilogue, None, compiled, op.row_shape_of_y(rows, ranks, rank), op.n
        )
        check_one_part(fused.get("parts", 1))
        common_device({"x1": inputs[0]} | operands)
        own = {name: fused[name] for name in ("epilogue", "operands") if fused}
        op = replace(op, before_sum=compiled.before_sum if compiled else before_sum, **own)
        return Bound(op, rows, (*inputs, *epilogue_rules.in_table_order(operands)))

    @classmethod
    def call(
        cls,
        source: Source,
        x1: Any,
        x2: Any,
        comm: Any,
        bias: Any = None,
        x1_scale: Any = None,
        x2_scale: Any = None,
        out_dtype: Any = None,
        timeout: float | None = None,
        *,
        fast_accumulate: bool = False,
        epilogue: Any = None,
        scatter: bool = False,
    ) -> Any:
        def bind(ranks: int, rank: int) -> Bound:
            unseen = {"fast_accumulate": fast_accumulate, "scatter": scatter}
            return cls.bind(source.op, x1, x2, bias, x1_scale, x2_scale, out_dtype, epilogue, ranks, rank, **unseen)

        form = dtype_form(out_dtype)
        key = _key(form and f"reduced {form} {fast_accumulate!r} {scatter}", epilogue, x1, x2, bias, x1_scale, x2_scale)
        return call_collective(source, key, bind, template_of(x1, x2, x1_scale, x2_scale), comm, timeout)[0]

    def exported(self, source: Source) -> Callable[..., Any]:
        def function(
            x1: Any,
            x2: Any,
            comm: Any,
            bias: Any = None,
            x1_scale: Any = None,
            x2_scale: Any = None,
            timeout: float | None = None,
            epilogue: Any = None,
        ) -> Any:
            def bind(ranks: int, rank: int) -> Bound:
                factors = bias, x1_scale, x2_scale
                return self.bind(self, *self.exported_operands(x1, x2), *factors, None, epilogue, ranks, rank)

            key = _key("exported", epilogue, x1, x2, bias, x1_scale, x2_scale)
            return call_collective(source, key, bind, template_of(x1, x2, x1_scale, x2_scale), comm, timeout)[0]

        return function

    def on_rank(self, function: Callable[..., Any], arguments: Arguments, comm: Any) -> Any:
        return function(**self._own_sample(arguments, comm), comm=comm)

    def random_rows(self, m: int, rng: np.random.Generator) -> Arguments:
        return super().random_rows(m, rng) | epilogue_rules.random_epilogue(self, m, rng)

    def _expected_part(self, own: Arguments, bias: Any, columns: reference.Columns) -> reference.Expected:
        scales = None if own["x1_scale"] is None else [own["x1_scale"]], own["x2_scale"]
        return reference.all_gather_matmul([own["x1"]], own["x2"], bias, *scales, "float32", columns)


def _key(form: str | None, epilogue: Any, x1: Any, *others: Any) -> Key:
    whole, *operands = epilogue_rules.key_parts(form or "", epilogue, None, x1)
    return call_key(form and whole, x1, *others, *operands, None)
