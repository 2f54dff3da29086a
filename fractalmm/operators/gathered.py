"""AllGather + the weight-quantised matmul."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import reference
from ..errors import ArgumentError
from ..formats.table import FORMATS
from ..formats.weights import QuantizedWeight
from ..runtime.arrays import as_array, like, moved, to_host
from ..runtime.call import Bound
from ..runtime.collective import call_collective
from ..runtime.communicators import transport_for
from ..runtime.entry import Source
from .base import Arguments
from .epilogue import NO_OPERANDS, OPERAND_PARAMETERS, key_parts
from .table import Parameter
from .weight_quant import WeightQuantMatmul, check_weight

if TYPE_CHECKING:
    from ..ir.matmul import Matmul

_ALONE = {parameter.name: parameter for parameter in WeightQuantMatmul.PARAMETERS}


@dataclass(frozen=True)
class AllGatherWeightQuantMatmul(WeightQuantMatmul):
    """`WeightQuantMatmul` on every rank's rows of x. An operand with rows has them all. It takes no quant_scale."""

    kind = "all_gather_weight_quant_matmul"
    PARAMETERS = (
        *(_ALONE[name] for name in ("x", "weight", "scale", "offset", "order", "bias")),
        *(replace(parameter, of_all_ranks=True) for parameter in OPERAND_PARAMETERS),
        _ALONE["y"],
        Parameter("gathered", _ALONE["x"].tensor, gathers="x"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quant_scale:
            raise ArgumentError("quant_scale is set, which AllGather does not take. For int8 y, use an epilogue.")

    @classmethod
    def like(cls, x: Any, w: Any, bias: Any = None, ranks: int = 1, **options: Any) -> Any:  # type: ignore[override]
        """The operator that takes these arguments. `ranks` matters only to an epilogue's operands with rows."""
        return cls.bind(None, x, w, bias, ranks=ranks, **options).op

    def summary(self) -> str:
        return f"With x gathered from every rank, {super().summary()}"

    @cached_property
    def shared_facts(self) -> tuple[tuple[str, Any], ...]:
        return ("k", self.k), ("x1", self.x), ("mode", "weight-only")

    def computation(self) -> "Matmul":
        from ..ir.matmul import Ranks

        return replace(super().computation(), ranks=Ranks.variables())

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
    ) -> Bound:
        if (shape := as_array("x1", x).shape) and len(shape) < 2:
            raise ArgumentError(f"x1 has shape {shape}, but must be (m, k). Give it an axis of rows.")
        # Each rank has its own weight's order, so the kernel must apply it: x cannot be reordered before it travels.
        ordered = compiled and replace(compiled, order=w.order is not None)
        op, rows, inputs = WeightQuantMatmul.bind(
            ordered, x, w, bias, None, None, activations, epilogue, out_dtype, ranks
        )
        own = cls(**{field.name: getattr(op, field.name) for field in fields(op)})
        return Bound(own, rows, (*inputs[:6], *inputs[-len(NO_OPERANDS) :]))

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
        def bind(ranks: int) -> Bound:
            return cls.bind(source.op, x, check_weight(w), bias, activations, epilogue, out_dtype, ranks)

        form, *arrays = w.call_key if isinstance(w, QuantizedWeight) else ("", *[None] * 4)
        form, *operands = key_parts(f"{form} {activations!r}", epilogue or (), out_dtype, x)
        return _call(source, (form, x, *arrays, bias, *operands), bind, comm, gather_out, timeout)

    def exported(self, source: Source) -> Callable[..., Any]:
        def function(
            x: Any,
            weight: Any,
            comm: Any,
            scale: Any = None,
            offset: Any = None,
            bias: Any = None,
            gather_out: bool = True,
            timeout: float | None = None,
            order: Any = None,
            epilogue: Any = None,
        ) -> tuple[Any, Any]:
            def bind(ranks: int) -> Bound:
                return self.bind(
                    self, x, self.weight_from(weight, scale, offset, order), bias, None, epilogue, None, ranks
                )

            form, *arrays = self.weight_key(weight, scale, offset, order)
            form, *operands = key_parts(form, epilogue or (), None, x)
            # An order is checked by its values, so such a call is not cached.
            given = form if order is None else None, x, *arrays, bias, *operands
            return _call(source, given, bind, comm, gather_out, timeout)

        return function

    def on_rank(self, function: Callable[..., Any], arguments: Arguments, comm: Any, **options: Any) -> Any:
        named, ranks = dict(arguments), transport_for(comm, None).size
        if "epilogue" in named:
            named["epilogue"] = self._for_all_ranks(named["epilogue"], ranks)
        return function(named.pop("x"), named.pop("w"), comm, **named, **options)

    def _for_all_ranks(self, epilogue: Any, ranks: int) -> Any:
        """A sample's operands have one rank's rows, and repeat them for the others'."""
        tensors = (self.tensors[each.name] for each in OPERAND_PARAMETERS)
        pairs = zip(epilogue.operands, tensors, strict=False)
        repeated = (moved(np.tile(to_host(a), (ranks, 1)), a) if t.rows and ranks > 1 else a for a, t in pairs)
        return replace(epilogue, operands=tuple(repeated))

    def random_weights(self, rng: np.random.Generator) -> Arguments:
        return {name: value for name, value in super().random_weights(rng).items() if name in ("w", "bias")}

    def expected(
        self, arguments: list[Arguments], rank: int = 0, columns: reference.Columns = slice(None)
    ) -> reference.Expected:
        own = arguments[rank] | {"x": np.concatenate([each["x"] for each in arguments])}
        if "epilogue" in own:
            own["epilogue"] = self._for_all_ranks(own["epilogue"], len(arguments))
        return super().expected([own], 0, columns)


def _call(
    source: Source, given: tuple[Any, ...], bind: Callable[[int], Bound], comm: Any, gather_out: Any, timeout: Any
) -> tuple[Any, Any]:
    """`given` is a form and the inputs."""
    ranks, (form, x, *others) = transport_for(comm, timeout).size, given
    key = form and f"gathered from {ranks}: {form}", x, *others, None
    y, gathered = call_collective(source, key, partial(bind, ranks), x, comm, gather_out, timeout)
    if gathered is None:
        return y, None
    return y, like(gathered.data.view(FORMATS[gathered.op.x].dtype).reshape(*gathered.row_shape, gathered.op.k), x)
