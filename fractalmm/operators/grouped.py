"""The weight-quantised matmul for all of a layer's experts at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import checks, reference
from ..errors import ArgumentError
from ..formats.stacked import MOST_EXPERTS, StackedWeight, stack
from ..runtime.arrays import as_array, common_device, moved
from ..runtime.call import Bound, call
from ..runtime.entry import Source
from . import epilogue as epilogue_rules
from .base import Arguments
from .epilogue import OPERAND_PARAMETERS, bind_epilogue, in_table_order, key_parts
from .table import Parameter, Tensor
from .weight_quant import WeightQuantMatmul

if TYPE_CHECKING:
    from ..ir.matmul import Matmul


def _of_one_expert(name: str) -> Parameter:
    return Parameter(name, lambda op: op.each.tensors.get(name))


def _for_each_expert(name: str) -> Parameter:
    return Parameter(name, lambda op: name in op.each.tensors and replace(op.each.tensors[name], copies=op.experts))


@dataclass(frozen=True)
class GroupedMatmul(WeightQuantMatmul):
    """`WeightQuantMatmul` for `experts` weights. x's rows are in order of expert, and `counts`, a dtype, has theirs.

    It takes neither an order nor a quant_scale.
    """

    kind = "grouped_matmul"
    PARAMETERS = (
        _of_one_expert("x"),
        *map(_for_each_expert, ("weight", "scale", "offset", "bias")),
        Parameter("counts", lambda op: Tensor(op.counts, (op.experts,))),
        *OPERAND_PARAMETERS,
        _of_one_expert("y"),
    )

    experts: int = 0
    counts: Any = "int64"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.order or self.quant_scale:
            raise ArgumentError("order or quant_scale is set, which experts do not take. For int8 y, use an epilogue.")
        experts = checks.integer("experts", self.experts, 1, MOST_EXPERTS)
        vars(self).update(experts=experts, counts=checks.dtype_name("counts", self.counts, ("int32", "int64")))

    @cached_property
    def each(self) -> WeightQuantMatmul:
        """The operator of one expert."""
        return WeightQuantMatmul(**{field.name: getattr(self, field.name) for field in fields(WeightQuantMatmul)})

    @classmethod
    def like(  # type: ignore[override]
        cls, x: Any, w: StackedWeight, counts: Any, bias: Any = None, **options: Any
    ) -> "GroupedMatmul":
        """The operator that takes these arguments, and `grouped_matmul`'s options."""
        return cls.bind(None, x, check_stacked(w), counts, bias, **options).op

    def summary(self) -> str:
        return f"For each of {self.experts} experts, on the next counts[e] rows: {self.each.summary()}"

    def tuned_like(self, on_gpu: bool = False) -> WeightQuantMatmul:
        """A CPU picks a loop nest by each expert's own rows, so it is tuned as one expert."""
        return self if on_gpu else self.each.tuned_like()

    def tuned_as(self, on_gpu: bool) -> WeightQuantMatmul:
        return self.tuned_like(on_gpu)

    def computation(self) -> "Matmul":
        from ..ir.matmul import Experts

        return replace(self.each.computation(), experts=Experts(self.experts, self.counts))

    @classmethod
    def bind(  # type: ignore[override]
        cls,
        compiled: "GroupedMatmul | None",
        x: Any,
        w: Any,
        counts: Any,
        bias: Any = None,
        activations: Any = None,
        epilogue: Any = None,
        out_dtype: Any = None,
    ) -> Bound:
        """The kernel itself holds the counts' values to the rows."""
        rows, (k, n), experts = as_array("x", x), w.shape, len(w)
        checks.shape("x", rows, ((*rows.shape[:1], k),), f"weights of shape {k, n}", "Pass (m, k), in order of expert.")
        counts = as_array("counts", moved(np.array(counts), rows) if isinstance(counts, list | tuple) else counts)
        checks.shape("counts", counts, ((experts,),), "the stack", "Pass each expert's number of rows.")
        if bias is not None:
            checks.shape(
                "bias", bias := as_array("bias", bias), ((experts, n),), "the stack", "Pass a row for each expert."
            )
        fused, operands = bind_epilogue(epilogue, out_dtype, compiled, rows.shape[:1], n)
        common_device({"x": rows, "w": w.scale, "counts": counts, "bias": bias} | operands)
        activations = compiled.activations if compiled and activations is None else activations
        own = {"x": rows.dtype, "bias": None if bias is None else bias.dtype, "activations": activations}
        op = cls(**dict(w.traits) | own | fused, experts=experts, counts=counts.dtype)
        return Bound(op, rows.shape[:1], (rows, w.data, w.scale, w.offset, bias, counts, *in_table_order(operands)))

    @classmethod
    def bind_arrays(cls, fields: Mapping[str, Any], *inputs: Any) -> Bound:
        x, data, scale, offset, bias, counts, *operands = inputs
        epilogue = epilogue_rules.from_fields(fields, operands)
        form = fields["weight"], (fields["k"], fields["n"] * epilogue.parts), fields["group_size"], fields["transposed"]
        w = StackedWeight(data, scale, offset, *form)
        return cls.bind(None, x, w, counts, bias, fields["activations"], epilogue, fields.get("out"))

    @classmethod
    def call(  # type: ignore[override]
        cls,
        source: Source,
        x: Any,
        w: Any,
        counts: Any,
        bias: Any = None,
        out: Any = None,
        activations: Any = None,
        epilogue: Any = None,
        out_dtype: Any = None,
    ) -> Any:
        form, *arrays = check_stacked(w).call_key
        form, *operands = key_parts(f"{form} {activations!r}", epilogue, out_dtype, x)
        key = form, x, *arrays, bias, counts, *operands, out
        return call(source, key, cls.bind, source.op, x, w, counts, bias, activations, epilogue, out_dtype)

    def exported(self, source: Source) -> Callable[..., Any]:
        def function(
            x: Any,
            weight: Any,
            counts: Any,
            scale: Any = None,
            offset: Any = None,
            bias: Any = None,
            out: Any = None,
            epilogue: Any = None,
        ) -> Any:
            if scale is None:
                return self.call(source, x, weight, counts, bias, out, None, epilogue)

            def bind() -> Bound:
                w = StackedWeight(
                    weight, scale, offset, self.weight, (self.k, self.columns), self.group_size, self.transposed
                )
                return self.bind(self, x, w, counts, bias, None, epilogue)

            form, *operands = key_parts("bytes", epilogue, None, x)
            return call(source, (form, x, weight, scale, offset, bias, counts, *operands, out), bind)

        return function

    def random_weights(self, rng: np.random.Generator) -> Arguments:
        each = [self.each.random_weights(rng) for _ in range(self.experts)]
        return {"w": stack([own["w"] for own in each]), "bias": self.bias and np.stack([own["bias"] for own in each])}

    def random_rows(self, m: int, rng: np.random.Generator) -> Arguments:
        """Some experts are far busier than others, as in a real layer."""
        counts = rng.multinomial(m, rng.dirichlet([0.5] * self.experts))
        return self.each.random_rows(m, rng) | {"counts": counts.astype(self.counts)}

    def expected(
        self, arguments: list[Arguments], rank: int = 0, columns: reference.Columns = slice(None)
    ) -> reference.Expected:
        return reference.grouped_matmul(**arguments[rank], columns=columns, out_dtype=self.y)


def check_stacked(w: Any) -> Any:
    """An exported package has its own copy of the class, so it knows another's by its attributes."""
    if not (hasattr(w, "traits") and hasattr(w, "data")):
        raise ArgumentError(f"w is a {type(w).__name__}, but must be a StackedWeight. Make one with stack().")
    return w
