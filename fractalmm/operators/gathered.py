"""AllGather + the weight-quantised matmul."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import checks, reference
from ..errors import ArgumentError
from ..formats.table import FORMATS, cdiv
from ..runtime.arrays import like
from ..runtime.call import Bound
from ..runtime.collective import Gathered, call_collective
from ..runtime.communicators import transport_for
from ..runtime.entry import Source
from .base import Arguments
from .epilogue import with_rows
from .table import Parameter, Tensor, rows_for
from .weight_collective import WeightQuantCollective
from .weight_quant import WeightQuantMatmul, check_weight

if TYPE_CHECKING:
    from ..ir.matmul import Matmul


def _scales(op: "AllGatherWeightQuantMatmul") -> Tensor | None:
    return Tensor("float32", (cdiv(op.k, op.rounding_block),), rows=1) if op.rounds_first else None


@dataclass(frozen=True)
class AllGatherWeightQuantMatmul(WeightQuantCollective):
    """`WeightQuantMatmul` on every rank's rows of x. An operand with rows has them all. It takes no quant_scale.

    With `rounds_first`, which needs `activations`, rows travel as int8, and there are no gathered rows to give.
    """

    kind = "all_gather_weight_quant_matmul"
    PARAMETERS = (
        *WeightQuantCollective.INPUTS,
        WeightQuantMatmul.PARAMETERS[-1],
        Parameter("gathered", lambda op: Tensor("int8" if op.rounds_first else op.x, (op.k,), rows=1), gathers="x"),
        Parameter("gathered_scale", _scales, gathers="x", is_public=False),
    )

    rounds_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if checks.flag("rounds_first", self.rounds_first) and (self.order or not self.activations):
            raise ArgumentError("rounds_first is set, which needs activations='int8', and a weight with no order.")

    @classmethod
    def like(cls, x: Any, w: Any, bias: Any = None, ranks: int = 1, **options: Any) -> Any:  # type: ignore[override]
        """The operator that takes these arguments. `ranks` matters only to an epilogue's operands with rows."""
        return cls.bind(None, x, w, bias, ranks=ranks, **options).op

    def summary(self) -> str:
        return f"With x {'rounded and then ' * self.rounds_first}gathered from every rank, {super().summary()}"

    @cached_property
    def shared_facts(self) -> tuple[tuple[str, Any], ...]:
        x = f"{self.x}, rounded to int8 in blocks of {self.rounding_block}" if self.rounds_first else self.x
        return ("the call", "all_gather_matmul"), ("k", self.k), ("x1", x), ("mode", "weight-only")

    def computation(self) -> "Matmul":
        from ..ir.matmul import Factor, Ranks

        matmul = replace(super().computation(), ranks=(ranks := Ranks.variables()))
        if not self.rounds_first:
            return matmul
        size, along = self.rounding_block, cdiv(self.k, self.rounding_block)
        own = ranks.rows * along
        scale = Factor("gathered_scale", "float32", ranks.count * own, lambda depth, i: i * along + depth // size, own)
        return replace(matmul, a=FORMATS["int8"], row_scale=scale, rounded_from=matmul.a)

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
        gather_out: Any = None,
    ) -> Bound:
        """x is rounded first if that is allowed, and `gather_out` is False."""
        rows_of_y = partial(rows_for, "all", ranks, 0)
        fields, bound = cls.bind_alone(compiled, rows_of_y, x, w, bias, activations, epilogue, out_dtype)
        if compiled and compiled.rounds_first and gather_out:
            raise ArgumentError("gather_out is set, but the kernel rounds x before it travels. Pass gather_out=False.")
        may_round = bool(fields["activations"]) and not fields["order"] and bound.inputs[0].device == "cpu"
        rounds_first = compiled.rounds_first if compiled else may_round and gather_out is False
        return bound._replace(op=cls(**fields, rounds_first=rounds_first))

    @classmethod
    def call(  # type: ignore[override]
        cls,
        source: Source,
        x: Any,
        w: Any,
        comm: Any,
        bias: Any = None,
        out_dtype: Any = None,
        gather_out: bool = True,
        timeout: float | None = None,
        *,
        activations: Any = None,
        epilogue: Any = None,
    ) -> tuple[Any, Any]:
        def bind(ranks: int, rank: int) -> Bound:
            return cls.bind(source.op, x, check_weight(w), bias, activations, epilogue, out_dtype, ranks, gather_out)

        key = cls.call_key(f"gathered {activations!r} {gather_out is False}", x, w, bias, epilogue, out_dtype)
        return call_collective(source, key, bind, x, comm, timeout, gather_out, partial(_like, x))

    def exported(self, source: Source) -> Callable[..., Any]:
        def function(
            x: Any,
            weight: Any,
            comm: Any,
            scale: Any = None,
            offset: Any = None,
            bias: Any = None,
            gather_out: bool = not self.rounds_first,
            timeout: float | None = None,
            order: Any = None,
            epilogue: Any = None,
        ) -> tuple[Any, Any]:
            def bind(ranks: int, rank: int) -> Bound:
                w = self.weight_from(weight, scale, offset, order)
                return self.bind(self, x, w, bias, None, epilogue, None, ranks, gather_out)

            form, *arrays = self.exported_key(x, weight, scale, offset, order, bias, epilogue)
            key = form and f"{form} {gather_out is False}", *arrays
            return call_collective(source, key, bind, x, comm, timeout, gather_out, partial(_like, x))

        return function

    def on_rank(self, function: Callable[..., Any], arguments: Arguments, comm: Any) -> Any:
        named = self._for_all_ranks(arguments, transport_for(comm, None).size)
        return function(named.pop("x"), named.pop("w"), comm, **named, gather_out=False)[0]

    def _for_all_ranks(self, arguments: Arguments, ranks: int) -> Arguments:
        """A sample's operands have one rank's rows, and repeat them for the others'."""
        return with_rows(self, arguments, lambda rows: np.tile(rows, (ranks, 1))) if ranks > 1 else dict(arguments)

    def expected(
        self, arguments: list[Arguments], rank: int = 0, columns: reference.Columns = slice(None)
    ) -> reference.Expected:
        own = self._for_all_ranks(arguments[rank], len(arguments))
        return super().expected([own | {"x": np.concatenate([each["x"] for each in arguments])}], 0, columns)


def _like(x: Any, rows: Gathered) -> Any:
    return like(rows.data.view(FORMATS[rows.op.x].dtype).reshape(*rows.row_shape, rows.op.k), x)
