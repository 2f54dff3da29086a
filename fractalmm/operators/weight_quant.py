"""The weight-quantised matmul."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import checks, reference
from ..errors import ArgumentError
from ..formats.formula import parse
from ..formats.packing import Packed
from ..formats.random import random_factors, random_operand
from ..formats.table import E8M0, FLOATS, FORMATS, FP4, FP8, cdiv
from ..formats.weights import MX_GROUP, SCALE_TYPES, WEIGHT_TYPES, QuantizedWeight, check_order, check_scaling
from ..runtime.arrays import as_array, common_device
from ..runtime.call import Bound, call
from ..runtime.entry import Source
from . import epilogue as epilogue_rules
from .base import Arguments, Operator, own_packed
from .epilogue import OPERAND_PARAMETERS, bind_epilogue, in_table_order, key_parts
from .rules import QUANT_SCALE_TYPES, check_bias, optional_dtype
from .table import Parameter, Tensor

if TYPE_CHECKING:
    from ..ir.matmul import Matmul


@dataclass(frozen=True)
class WeightQuantMatmul(Operator):
    """y = x @ ((weight + offset) * scale) + bias, for any number of rows. `like` reads the fields off some arguments.

    Args:
        k: The weight's rows, and x's columns.
        n: y's columns.
        x: The activations' dtype.
        weight: The codes' dtype. "mxfp4" is short for fp4 with E8M0 scales in groups of 32.
        group_size: How many weights down a column share a scale; 0 for all.
        scale: Its dtype, which defaults to x's. `quantize` gives bfloat16 unless told otherwise.
        offset: None, a dtype, or True for the scale's.
        bias: None, a dtype, or True for x's.
        transposed: Whether the weight is stored as (n, k).
        per_tensor: Whether there is one scale in all.
        quant_scale: None, a dtype, or True for float32. It makes y int8.
        quant_offset: Whether there is one.
        per_block: Whether an FP8 weight has a scale for each square whose side is `group_size`.
        order: Whether the weight has one, which the kernel applies to x.
        activations: "int8" allows x to be rounded.
        epilogue: A formula of the totals and the operands.
        parts: How many totals the epilogue takes.
        operands: A kind and a dtype for each of the epilogue's, such as "column float32".
        y: Its dtype, which defaults to x's.
    """

    kind = "weight_quant_matmul"
    PARAMETERS = (
        Parameter("x", lambda op: Tensor(op.x, (op.k,), rows=1)),
        Parameter("weight", lambda op: Tensor(op.weight, (op.k, op.columns), layout="nz", transposed=op.transposed)),
        Parameter("scale", lambda op: Tensor(op.scale, op.scale_shape)),
        Parameter("offset", lambda op: op.offset and Tensor(op.offset, op.scale_shape)),
        Parameter("order", lambda op: op.order and Tensor("int32", (op.k,))),
        Parameter("bias", lambda op: op.bias and Tensor(op.bias, (op.columns,))),
        Parameter("quant_scale", lambda op: op.quant_scale and Tensor(op.quant_scale, (op.n,))),
        Parameter("quant_offset", lambda op: op.quant_offset and Tensor("float32", (op.n,))),
        *OPERAND_PARAMETERS,
        Parameter("y", lambda op: Tensor(op.out, (op.n,), rows=1)),
    )

    k: int
    n: int
    x: Any = "bfloat16"
    weight: Any = "int4"
    group_size: int = 0
    scale: Any = None
    offset: Any = None
    bias: Any = None
    transposed: bool = False
    per_tensor: bool = False
    quant_scale: Any = None
    quant_offset: bool = False
    per_block: bool = False
    order: bool = False
    activations: Any = None
    epilogue: Any = None
    parts: int = 1
    operands: Any = ()
    y: Any = None

    def __post_init__(self) -> None:
        x = checks.dtype_name("x", self.x, FLOATS)
        weight = checks.dtype_name("weight", self.weight, (*WEIGHT_TYPES, "mxfp4"))
        mx = weight == "mxfp4"
        weight, scale_types = (FP4, (E8M0,)) if mx else (weight, SCALE_TYPES)
        scale = checks.dtype_name("scale", (E8M0 if mx else x) if self.scale is None else self.scale, scale_types)
        offset = optional_dtype("offset", self.offset, x if scale == E8M0 else scale, FLOATS)
        group_size = check_scaling(weight, scale, offset, self.group_size or MX_GROUP * (scale == E8M0))
        quant_scale = optional_dtype("quant_scale", self.quant_scale, "float32", QUANT_SCALE_TYPES)
        n = checks.integer("n", self.n, 1)
        if checks.flag("per_tensor", self.per_tensor) and group_size:
            raise ArgumentError(f"per_tensor is set, but group_size is {group_size}. Choose one of the two.")
        if checks.flag("per_block", self.per_block) and not (weight in FP8 and group_size):
            raise ArgumentError("per_block is set, which needs an FP8 weight, and a group_size for the blocks' side.")
        if checks.flag("quant_offset", self.quant_offset) and not quant_scale:
            raise ArgumentError("quant_offset is given without quant_scale. Pass both, or neither.")
        fused = epilogue_rules.checked_fields(self, "int8" if quant_scale else x)
        if quant_scale and (fused["epilogue"] or fused["y"]):
            raise ArgumentError("quant_scale is an epilogue too. Scale within the other, and pass out_dtype='int8'.")
        vars(self).update(
            **fused,
            k=checks.integer("k", self.k, 1),
            n=n,
            x=x,
            weight=weight,
            group_size=group_size,
            scale=scale,
            offset=offset,
            bias=optional_dtype("bias", self.bias, x, (x, "float32")),
            transposed=checks.flag("transposed", self.transposed),
            per_tensor=bool(self.per_tensor) and n > 1,
            per_block=bool(self.per_block) and n > 1,
            order=checks.flag("order", self.order),
            activations=check_activations(self.activations, weight),
            quant_scale="uint64" if quant_scale == "int64" else quant_scale,
            # A packed scale holds its own offset.
            quant_offset=bool(self.quant_offset) and quant_scale == "float32",
        )

    @property
    def out(self) -> str:
        """The dtype of y."""
        return self.y or ("int8" if self.quant_scale else self.x)

    @property
    def columns(self) -> int:
        """Of the weight."""
        return self.parts * self.n

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """Of the offset too."""
        if not self.group_size:
            return (1 if self.per_tensor else self.columns,)
        return cdiv(self.k, self.group_size), cdiv(self.columns, self.group_size) if self.per_block else self.columns

    @property
    def _group(self) -> int:
        """`group_size`, or 0 if one group has all of k."""
        return self.group_size if self.group_size < self.k else 0

    @property
    def rounding_block(self) -> int:
        """How many of a row's activations share a scale, if they are rounded. With 128, perplexity rises by over 1%."""
        if not self.activations:
            return 0
        return 32 if self._group % 64 else 64

    @classmethod
    def like(
        cls,
        x: Any,
        w: QuantizedWeight,
        bias: Any = None,
        quant_scale: Any = None,
        quant_offset: Any = None,
        *,
        activations: Any = None,
        epilogue: Any = None,
        out_dtype: Any = None,
    ) -> "WeightQuantMatmul":
        """The operator that takes these arguments."""
        return cls.bind(None, x, check_weight(w), bias, quant_scale, quant_offset, activations, epilogue, out_dtype).op

    @classmethod
    def of(
        cls,
        x: Any,
        w: QuantizedWeight,
        bias: Any = None,
        quant_scale: Any = None,
        quant_offset: Any = None,
        *,
        activations: Any = None,
    ) -> "WeightQuantMatmul":
        """The operator for a weight and the dtypes of the other arguments."""
        others = quant_offset is not None, w.order is not None, check_activations(activations, w.dtype)
        return _operator(w.traits, x, bias, quant_scale, *others)

    @property
    def product(self) -> str:
        return f"{'x[:, order]' if self.order else 'x'} @ ({'(weight + offset)' if self.offset else 'weight'} * scale)"

    def summary(self) -> str:
        rounding = ", times quant_scale and rounded to int8" * bool(self.quant_scale)
        fused = epilogue_rules.summary(self)
        inexact = " x may be rounded to int8." * bool(self.activations)
        return f"y = {self.product}{' + bias' * bool(self.bias)}{rounding}.{fused}{inexact}"

    def tuned_like(self, on_gpu: bool = False) -> "WeightQuantMatmul":
        """An order changes nothing that is tuned, and an epilogue of one part little."""
        plain = replace(self, order=False)
        return plain if self.parts > 1 else replace(plain, epilogue=None, operands=(), y=None)

    def computation(self) -> "Matmul":
        from ..ir.layout import WeightLayout
        from ..ir.matmul import Epilogue, Factor, Matmul, Operand

        group, n = self._group, self.columns

        def like_scale(argument: str, rule: str | None) -> Factor | None:
            if rule and self.per_tensor:
                return Factor(argument, rule, 1, lambda depth, j: 0)
            if rule and self.per_block:
                return Factor.per_block(argument, rule, self.k, n, self.group_size)
            if rule and group:
                return Factor(argument, rule, cdiv(self.k, group) * n, lambda depth, j: depth // group * n + j)
            return Factor.per_column(argument, rule, n)

        epilogue = epilogue_rules.computation(self)
        if self.quant_scale:
            packed = [("quant_scale", "packed_scale"), ("quant_scale", "packed_offset")]
            plain = [("quant_scale", "float32"), *[("quant_offset", "float32")] * self.quant_offset]
            operands = tuple(Operand(*each, n) for each in (packed if self.quant_scale == "uint64" else plain))
            epilogue = Epilogue(parse("t0 * a0" + " + a1" * (len(operands) > 1)), 1, operands)
        return Matmul(
            a=FORMATS[self.x],
            b=WeightLayout(FORMATS[self.weight], self.k, n, transposed=self.transposed),
            out=FORMATS[self.out],
            group=group,
            column_scale=like_scale("scale", self.scale),
            offset=like_scale("offset", self.offset),
            bias=Factor.per_column("bias", self.bias, n),
            epilogue=epilogue,
            order=Factor("order", "index", self.k, lambda depth, i: depth) if self.order else None,
            rounding_block=self.rounding_block,
        )

    @classmethod
    def bind(
        cls,
        compiled: "WeightQuantMatmul | None",
        x: Any,
        w: Any,
        bias: Any,
        quant_scale: Any,
        quant_offset: Any,
        activations: Any = None,
        epilogue: Any = None,
        out_dtype: Any = None,
        rows_of_y: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple,
    ) -> Bound:
        """`w` may be of another copy of its class. If `compiled` has no order, w's is applied to a copy of x."""
        rows, (k, n), order = as_array("x", x), w.shape, w.order
        if rows.shape[-1:] != (k,):
            raise ArgumentError(
                f"x has shape {rows.shape}, but a weight of shape (k, n) = {k, n} needs (..., {k}). "
                "A PyTorch layer stores (n, k): quantise its weight.T."
            )
        by_column = {"bias": check_bias(bias, n)} | _requantising(n, quant_scale, quant_offset)
        fields, operands = bind_epilogue(epilogue, out_dtype, compiled, rows_of_y(rows.shape[:-1]), n)
        common_device({"x": rows, "w": w.scale} | by_column | operands)
        dtypes = (None if array is None else array.dtype for array in by_column.values())
        op = cls.of(
            rows.dtype,
            w,
            *dtypes,
            activations=compiled.activations if compiled and activations is None else activations,
        )
        op = replace(op, **fields) if fields else op
        if compiled and op.order and not compiled.order:
            op, rows, order = replace(op, order=False), rows.take(order, -1), None
        whole = [
            None if array is None or name not in op.tensors else array if array.size == n else array.repeat(n)
            for name, array in by_column.items()
        ]
        return Bound(
            op, rows.shape[:-1], (rows, w.packed.data, w.scale, w.offset, order, *whole, *in_table_order(operands))
        )

    @classmethod
    def bind_arrays(cls, fields: Mapping[str, Any], *inputs: Any) -> Bound:
        x, weight, scale, offset, order, bias, quant_scale, quant_offset, *operands = inputs
        epilogue = epilogue_rules.from_fields(fields, operands)
        w = weight_of_arrays(fields, weight, scale, offset, order)
        return cls.bind(None, x, w, bias, quant_scale, quant_offset, fields["activations"], epilogue, fields.get("out"))

    @classmethod
    def call(
        cls,
        source: Source,
        x: Any,
        w: QuantizedWeight,
        bias: Any = None,
        quant_scale: Any = None,
        quant_offset: Any = None,
        out: Any = None,
        activations: Any = None,
        epilogue: Any = None,
        out_dtype: Any = None,
    ) -> Any:
        form, codes, scale, offset, order = (w if type(w) is QuantizedWeight else check_weight(w)).call_key
        form = form if activations is None else f"{form} {activations!r}"
        a0 = a1 = a2 = a3 = None
        if epilogue is not None or out_dtype is not None:
            form, a0, a1, a2, a3 = key_parts(form, epilogue, out_dtype, x)
        key = form, x, codes, scale, offset, order, bias, quant_scale, quant_offset, a0, a1, a2, a3, out
        return call(
            source, key, cls.bind, source.op, x, w, bias, quant_scale, quant_offset, activations, epilogue, out_dtype
        )

    def weight_from(self, weight: Any, scale: Any, offset: Any, order: Any) -> Any:
        """An exported function takes a `QuantizedWeight`, or its bytes and its other arrays."""
        if scale is None:
            if not hasattr(weight, "traits") or offset is not None or order is not None:
                raise ArgumentError(
                    "scale is missing. Pass the weight's bytes and its scale, or a QuantizedWeight alone."
                )
            return weight
        if self.order and order is None:
            raise ArgumentError("order is missing, but the weight has one. Pass it, and x as it is.")
        packed = own_packed(weight) or Packed(weight, self.weight, (self.k, self.columns), "nz", self.transposed)
        return QuantizedWeight(packed, scale, offset, self.group_size, order)

    @staticmethod
    def weight_key(weight: Any, scale: Any, offset: Any, order: Any) -> tuple[Any, ...]:
        """Their part of a call's key: a text, and four arrays."""
        parts = getattr(weight, "call_key", ("bytes", weight))
        if len(parts) != 5 or scale is not None or offset is not None or order is not None:
            return f"parts of {parts[0]}", parts[1], scale, offset, order
        return parts

    def exported(self, source: Source) -> Callable[..., Any]:
        def bind(x: Any, weight: Any, scale: Any, offset: Any, order: Any, *others: Any) -> Bound:
            return self.bind(self, x, self.weight_from(weight, scale, offset, order), *others)

        def function(
            x: Any,
            weight: Any,
            scale: Any = None,
            offset: Any = None,
            bias: Any = None,
            quant_scale: Any = None,
            quant_offset: Any = None,
            out: Any = None,
            order: Any = None,
            epilogue: Any = None,
        ) -> Any:
            if order is not None:  # the one rule that depends on values
                order = check_order(order, self.k)
            form, codes, scales, offsets, indices = self.weight_key(weight, scale, offset, order)
            a0 = a1 = a2 = a3 = None  # by name, since unpacking into the key would add a fifth to a tiny call
            if epilogue is not None:
                form, a0, a1, a2, a3 = key_parts(form, epilogue, None, x)
            key = form, x, codes, scales, offsets, indices, bias, quant_scale, quant_offset, a0, a1, a2, a3, out
            return call(
                source, key, bind, x, weight, scale, offset, order, bias, quant_scale, quant_offset, None, epilogue
            )

        return function

    def random_weights(self, rng: np.random.Generator) -> Arguments:
        bias = random_factors(rng, self.bias, self.columns, 1)
        packed = random_operand(rng, self.weight, (self.k, self.columns), "nz", self.transposed)
        scale = random_factors(rng, self.scale, self.scale_shape)
        offset = random_factors(rng, self.offset, self.scale_shape, 8)
        if offset is not None:  # zero points are whole numbers, for which a GPU has other code
            offset[: len(offset) // 2] = np.round(offset[: len(offset) // 2])
        order = rng.permutation(self.k) if self.order else None
        return {
            "w": QuantizedWeight(packed, scale, offset, self.group_size, order),
            "bias": bias,
            "quant_scale": random_factors(rng, self.quant_scale, self.n, 2),
            "quant_offset": random_factors(rng, "float32" if self.quant_offset else None, self.n, 9),
        }

    def random_rows(self, m: int, rng: np.random.Generator) -> Arguments:
        return {"x": self._random_x(m, rng)} | epilogue_rules.random_epilogue(self, m, rng)

    def _random_x(self, m: int, rng: np.random.Generator) -> np.ndarray:
        if not self.activations:
            return rng.standard_normal((m, self.k), np.float32).astype(self.x)
        # Rounding loses nothing of these, so the usual bound holds. The wider one could hide a misplaced element.
        if self.order:  # any elements may share a block
            return (127 * rng.integers(-1, 2, (m, self.k)) * 2.0 ** rng.integers(-8, -4, (m, 1))).astype(self.x)
        size = self.rounding_block
        codes = rng.integers(-127, 128, (m, cdiv(self.k, size), size))
        codes[..., 0] = rng.choice([-127, 127], codes.shape[:2])
        scaled = codes * 2.0 ** rng.integers(-8, -4, (*codes.shape[:2], 1))
        return scaled.reshape(m, codes.shape[1] * size)[:, : self.k].astype(self.x)

    def expected(
        self, arguments: list[Arguments], rank: int = 0, columns: reference.Columns = slice(None)
    ) -> reference.Expected:
        return reference.weight_quant_matmul(**arguments[rank], columns=columns, out_dtype=self.y)


@lru_cache(maxsize=1024)
def _operator(
    traits: Any, x: Any, bias: Any, quant_scale: Any, quant_offset: bool, order: bool, activations: str | None
) -> WeightQuantMatmul:
    return WeightQuantMatmul(
        x=x,
        **dict(traits),
        bias=bias,
        quant_scale=quant_scale,
        quant_offset=quant_offset,
        order=order,
        activations=activations,
    )


def weight_of_arrays(fields: Mapping[str, Any], codes: Any, scale: Any, offset: Any, order: Any) -> QuantizedWeight:
    """For PyTorch's ops, whose `fields` say what the arrays do not."""
    shape = fields["k"], fields["n"] * fields.get("parts", 1)
    packed = Packed(codes, fields["weight"], shape, fields["layout"], fields["transposed"])
    tiled = packed if packed.layout == "nz" else packed.with_layout("nz")
    return QuantizedWeight(tiled, scale, offset, fields["group_size"], order)


def check_activations(activations: Any, weight: str | None = None) -> str | None:
    if activations is None:
        return None
    name = checks.dtype_name("activations", activations, ("int8",))
    if weight in FP8:
        raise ArgumentError(
            f"activations is int8, which a {weight} weight does not take. Drop it, or use int8 weights."
        )
    return name


def check_weight(w: Any) -> QuantizedWeight:
    if not isinstance(w, QuantizedWeight):
        raise ArgumentError(f"w is a {type(w).__name__}, but must be a QuantizedWeight. Make one with quantize().")
    return w


def _requantising(n: int, quant_scale: Any, quant_offset: Any) -> dict[str, Any]:
    scale, offset = None, None
    if quant_scale is not None:
        scale = as_array("quant_scale", quant_scale)
        checks.shape("quant_scale", scale, ((1,), (n,), (1, n)), f"n={n}", "Pass one per column, or one in all.")
    if quant_offset is not None:
        offset = as_array("quant_offset", quant_offset)
        checks.dtype_name("quant_offset", offset.dtype, ("float32",))
        if scale is not None:
            checks.shape("quant_offset", offset, (scale.shape,), "quant_scale", "Pass one offset for each scale.")
    return {"quant_scale": scale, "quant_offset": offset}
