"""The weight-quantised matmul, followed by a reduce-scatter or an all-reduce."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import reference
from ..runtime.call import Bound
from ..runtime.collective import call_collective
from ..runtime.entry import Source
from .base import Arguments
from .reducing import Reducing
from .table import rows_for
from .weight_collective import WeightQuantCollective
from .weight_quant import WeightQuantMatmul, check_weight

if TYPE_CHECKING:
    from ..ir.matmul import Matmul


@dataclass(frozen=True)
class WeightQuantMatmulReduce(Reducing, WeightQuantCollective):
    """The sum of every rank's `WeightQuantMatmul`. It has that one's fields, and these.

    Args:
        scatter: Whether each rank gets only its share of the rows.
        before_sum: Whether each rank applies its own bias and epilogue to its own part, as CANN does.
    """

    kind = "weight_quant_matmul_reduce"
    PARAMETERS = (*WeightQuantCollective.INPUTS, WeightQuantMatmul.PARAMETERS[-1])

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_reduction()

    @classmethod
    def like(cls, x: Any, w: Any, bias: Any = None, **options: Any) -> Any:  # type: ignore[override]
        """The operator that takes these arguments. With `scatter`, operands with rows need `ranks` and `rank` too."""
        return cls.bind(None, x, check_weight(w), bias, **options).op

    def summary(self) -> str:
        return self._summary(self.product) + " x may be rounded to int8." * bool(self.activations)

    def computation(self) -> "Matmul":
        return self._reduced(WeightQuantMatmul.computation(self))

    @classmethod
    def bind(  # type: ignore[override]
        cls,
        compiled: Any,
        x: Any,
        w: Any,
        bias: Any = None,
        activations: Any = None,
        epilogue: Any = None,
        out_dtype: Any = None,
        ranks: int = 1,
        rank: int = 0,
        scatter: bool = False,
        before_sum: bool = False,
    ) -> Bound:
        scatter, before_sum = (compiled.scatter, compiled.before_sum) if compiled else (scatter, before_sum)
        rows_of_y = partial(rows_for, "share" if scatter else "own", ranks, rank)
        fields, bound = cls.bind_alone(compiled, rows_of_y, x, w, bias, activations, epilogue, out_dtype)
        return bound._replace(op=cls(**fields, scatter=scatter, before_sum=before_sum))

    @classmethod
    def call(  # type: ignore[override]
        cls,
        source: Source,
        x: Any,
        w: Any,
        comm: Any,
        bias: Any = None,
        out_dtype: Any = None,
        timeout: float | None = None,
        *,
        activations: Any = None,
        epilogue: Any = None,
        scatter: bool = False,
    ) -> Any:
        def bind(ranks: int, rank: int) -> Bound:
            return cls.bind(source.op, x, check_weight(w), bias, activations, epilogue, out_dtype, ranks, rank, scatter)

        key = cls.call_key(f"reduced {activations!r} {scatter}", x, w, bias, epilogue, out_dtype)
        return call_collective(source, key, bind, x, comm, timeout)[0]

    def exported(self, source: Source) -> Callable[..., Any]:
        def function(
            x: Any,
            weight: Any,
            comm: Any,
            scale: Any = None,
            offset: Any = None,
            bias: Any = None,
            timeout: float | None = None,
            order: Any = None,
            epilogue: Any = None,
        ) -> Any:
            def bind(ranks: int, rank: int) -> Bound:
                w = self.weight_from(weight, scale, offset, order)
                return self.bind(self, x, w, bias, None, epilogue, None, ranks, rank)

            key = self.exported_key(x, weight, scale, offset, order, bias, epilogue)
            return call_collective(source, key, bind, x, comm, timeout)[0]

        return function

    def on_rank(self, function: Callable[..., Any], arguments: Arguments, comm: Any) -> Any:
        named = self._own_sample(arguments, comm)
        return function(named.pop("x"), named.pop("w"), comm, **named)

    def _expected_part(self, own: Arguments, bias: Any, columns: reference.Columns) -> reference.Expected:
        return reference.weight_quant_matmul(own["x"], own["w"], bias, columns=columns, out_dtype="float32")
