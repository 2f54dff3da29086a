"""The signature of the weight-quantised matmul, and the rules for its arguments."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..formats.table import E8M0, FLOATS, FP4, FP8, cdiv
from ..formats.weights import MX_GROUP, SCALE_TYPES, WEIGHT_TYPES, QuantizedWeight, check_scaling
from ..runtime.arrays import as_array

QUANT_SCALE_TYPES = ("float32", "int64", "uint64")


def optional_dtype(argument: str, value: Any, default: str, allowed: tuple[str, ...]) -> str | None:
    """The dtype of an optional tensor, given as None or False (absent), True (`default`), or a dtype."""
    if value is None or value is False:
        return None
    return checks.dtype_name(argument, default if value is True else value, allowed)


@dataclass(frozen=True)
class WeightQuantMatmul:
    """y = x @ ((weight + offset) * scale) + bias, for x of shape (m, k) and a FRACTAL_NZ weight of shape (k, n).

    `x`, `weight` and `scale` are dtypes; `scale` defaults to x's, and `weight="mxfp4"` is short for fp4 with E8M0
    scales in groups of 32. `offset`, `bias` and `quant_scale` are None, a dtype, or True for the usual one.
    With `group_size=0` there is a scale per column, or one in all if `per_tensor`. With `per_block`, an FP8 weight has
    one for each square of side `group_size`. A `quant_scale` makes y int8. With `order`, the weight has one, and the
    kernel applies it to x.
    """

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
        vars(self).update(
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
            quant_scale="uint64" if quant_scale == "int64" else quant_scale,
            # A packed scale holds its own offset.
            quant_offset=bool(self.quant_offset) and quant_scale == "float32",
        )

    @property
    def out(self) -> str:
        """The dtype of y."""
        return "int8" if self.quant_scale else self.x

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """Of the offset too."""
        if not self.group_size:
            return (1 if self.per_tensor else self.n,)
        return cdiv(self.k, self.group_size), cdiv(self.n, self.group_size) if self.per_block else self.n

    @classmethod
    def like(
        cls, x: Any, w: QuantizedWeight, bias: Any = None, quant_scale: Any = None, quant_offset: Any = None
    ) -> WeightQuantMatmul:
        """The operator that takes these arguments."""
        rows = check_x(x, check_weight(w).shape)
        return cls.of(rows.dtype, w, *epilogue_types(epilogue_arrays(w.shape[1], bias, quant_scale, quant_offset)))

    @classmethod
    def of(
        cls, x: Any, w: QuantizedWeight, bias: Any = None, quant_scale: Any = None, quant_offset: Any = None
    ) -> WeightQuantMatmul:
        """The operator for a weight and the dtypes of the other arguments."""
        epilogue = {"bias": bias, "quant_scale": quant_scale, "quant_offset": quant_offset is not None}
        return cls(x=x, **dict(w.traits), **epilogue, order=w.order is not None)


def check_weight(w: Any) -> QuantizedWeight:
    if not isinstance(w, QuantizedWeight):
        raise ArgumentError(f"w is a {type(w).__name__}, but must be a QuantizedWeight. Make one with quantize().")
    return w


def check_x(x: Any, weight_shape: tuple[int, int]) -> np.ndarray:
    rows = x if type(x) is np.ndarray else as_array("x", x)
    if rows.shape[-1:] != weight_shape[:1]:
        raise ArgumentError(
            f"x has shape {rows.shape}, but a weight of shape (k, n) = {weight_shape} needs (..., {weight_shape[0]}). "
            "A PyTorch layer stores (n, k): quantise its weight.T."
        )
    return rows


def check_bias(bias: Any, n: int) -> np.ndarray | None:
    array = None if bias is None else as_array("bias", bias)
    if array is None or array.shape == (0,):
        return None
    checks.shape("bias", array, ((n,), (1, n)), f"n={n}", "Pass one element per column.")
    return array


Epilogue = tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None]


def epilogue_arrays(n: int, bias: Any, quant_scale: Any, quant_offset: Any) -> Epilogue:
    """The three optional arguments, with their shapes checked."""
    scale, offset = None, None
    if quant_scale is not None:
        scale = as_array("quant_scale", quant_scale)
        checks.shape("quant_scale", scale, ((1,), (n,), (1, n)), f"n={n}", "Pass one per column, or one in all.")
    if quant_offset is not None:
        offset = as_array("quant_offset", quant_offset)
        checks.dtype_name("quant_offset", offset.dtype, ("float32",))
        if scale is not None:
            checks.shape("quant_offset", offset, (scale.shape,), "quant_scale", "Pass one offset for each scale.")
    return check_bias(bias, n), scale, offset


def epilogue_types(arrays: Epilogue) -> list[Any]:
    return [None if array is None else array.dtype for array in arrays]
