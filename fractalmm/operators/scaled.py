"""What the collectives on two quantised operands share: their modes, scales and rules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from .. import checks
from ..errors import ArgumentError
from ..formats.packing import LAYOUTS, Packed, pack, runs_down_columns
from ..formats.random import random_factors, random_operand
from ..formats.table import E8M0, FLOATS, FORMATS, FP4, FP8, Format, cdiv
from ..formats.weights import MX_GROUP
from ..runtime.arrays import as_array, common_device
from ..runtime.call import Bound
from .base import Arguments, Operator, own_packed
from .rules import QUANT_SCALE_TYPES, check_bias, optional_dtype
from .table import Parameter, Tensor

if TYPE_CHECKING:
    from ..ir.matmul import Matmul

MODES = {
    "plain": ("float16", "bfloat16"),
    "per_tensor": (*FP8, "hifloat8"),
    "per_channel": ("int8", "int4"),
    "per_token": ("int8", "int4"),
    "per_block": (*FP8, "hifloat8"),
    "mx": (*FP8, FP4),
}
"""The types of x1 and x2 in each mode."""
OPERAND_TYPES = tuple(dict.fromkeys(name for names in MODES.values() for name in names))
SCALE_BLOCK = 128
"""The side of a block in per_block mode."""
_FORMATS_BY_DTYPE = {FORMATS[name].dtype: FORMATS[name] for name in OPERAND_TYPES if name != "hifloat8"}
_MX_SCALE_DTYPES = (FORMATS[E8M0].dtype, np.dtype(np.uint8))


def check_mode(dtype: str, mode: Any) -> str:
    """`mode`, or the first that takes `dtype` if it is None."""
    fitting = tuple(name for name, types in MODES.items() if dtype in types)
    if mode is not None and checks.choice("mode", mode, tuple(MODES)) not in fitting:
        raise ArgumentError(f"mode is {mode!r}, which does not take {dtype}. Use {' or '.join(fitting)}.")
    return mode or fitting[0]


def scale_shapes(mode: str, m: int, k: int, n: int) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
    """The shapes of x1_scale and x2_scale; None where the mode has no such scale."""
    along = cdiv(k, SCALE_BLOCK)
    shapes: dict[str, Any] = {
        "plain": (None, None),
        "per_tensor": ((1,), (1,)),
        "per_channel": (None, (1, n)),
        "per_token": ((m, 1), (1, n)),
        "per_block": ((cdiv(m, SCALE_BLOCK), along), (along, cdiv(n, SCALE_BLOCK))),
        "mx": ((m, cdiv(k, 64), 2), (cdiv(k, 64), n, 2)),
    }
    return shapes[mode]


def _x1_scale(op: "ScaledMatmul") -> Tensor | None:
    shape, rows = scale_shapes(op.mode, 1, op.k, op.n)[0], {"per_block": SCALE_BLOCK, "per_tensor": 0}.get(op.mode, 1)
    return Tensor(op.scale_type, shape[bool(rows) :], rows) if shape else None


def _x2_scale(op: "ScaledMatmul") -> Tensor | None:
    shape, dtype = scale_shapes(op.mode, 1, op.k, op.n)[1], "uint64" if op.packed_scale else op.scale_type
    return Tensor(dtype, shape, transposed=op.scale_transposed) if shape else None


@dataclass(frozen=True)
class ScaledMatmul(Operator):
    """x1 @ x2, with the scales of `mode`, for x1 of shape (m, k) on each rank and x2 of shape (k, n).

    `x2` defaults to x1's dtype, `mode` to the first of `MODES` that takes it, and `out` to x1's dtype in plain mode
    and otherwise bfloat16. `bias` is None, a dtype, or True for the usual one. `layout` and `transposed` describe x2.
    `packed_scale` says that x2_scale holds 64-bit words, and `scale_transposed` that an mx one lies column by column.
    With `local_scale`, a per_tensor x1_scale is not gathered, and each rank applies its own to all rows, as CANN does.
    `fast_accumulate` allows FP8 tensor cores, whose sums are less exact. Both are dropped where they mean nothing.
    """

    INPUTS = (
        Parameter("x1", lambda op: Tensor(op.x1, (op.k,), rows=1)),
        Parameter("x2", lambda op: Tensor(op.x2, (op.k, op.n), layout=op.layout, transposed=op.transposed)),
        Parameter("bias", lambda op: op.bias and Tensor(op.bias, (op.n,))),
        Parameter("x1_scale", _x1_scale),
        Parameter("x2_scale", _x2_scale),
    )
    UNSEEN: ClassVar[tuple[str, ...]] = "local_scale", "fast_accumulate"
    """The fields that no argument shows."""

    k: int
    n: int
    x1: Any = "bfloat16"
    x2: Any = None
    mode: Any = None
    out: Any = None
    bias: Any = None
    layout: str = "nz"
    transposed: bool = False
    packed_scale: bool = False
    scale_transposed: bool = False
    local_scale: bool = False
    fast_accumulate: bool = False

    def __post_init__(self) -> None:
        x1 = checks.dtype_name("x1", self.x1, OPERAND_TYPES)
        mode = check_mode(x1, self.mode)
        out_types, bias_types = ((x1,), (x1, "float32")) if mode == "plain" else (("bfloat16", *FLOATS), ("float32",))
        for name, modes in (("packed_scale", ("per_channel", "per_token")), ("scale_transposed", ("mx",))):
            if checks.flag(name, getattr(self, name)) and mode not in modes:
                raise ArgumentError(f"{name} is set, but applies only in {' and '.join(modes)}, not {mode}. Drop it.")
        vars(self).update(
            k=checks.integer("k", self.k, 1),
            n=checks.integer("n", self.n, 0),
            x1=x1,
            x2=checks.dtype_name("x2", x1 if self.x2 is None else self.x2, FP8 if x1 in FP8 else (x1,)),
            mode=mode,
            out=checks.dtype_name("out_dtype", out_types[0] if self.out is None else self.out, out_types),
            bias=optional_dtype("bias", self.bias, bias_types[0], bias_types),
            layout=checks.choice("layout", self.layout, LAYOUTS),
            transposed=checks.flag("transposed", self.transposed),
            local_scale=checks.flag("local_scale", self.local_scale) and mode == "per_tensor",
            fast_accumulate=checks.flag("fast_accumulate", self.fast_accumulate) and x1 in FP8 and mode != "mx",
        )

    @property
    def scale_type(self) -> str:
        """The dtype of x1_scale, and of an x2_scale that is not packed."""
        return E8M0 if self.mode == "mx" else "float32"

    @property
    def gathers_scale(self) -> bool:
        """Whether x1_scale travels with x1."""
        return self.mode not in ("plain", "per_channel") and not self.local_scale

    def computation(self) -> "Matmul":
        from ..ir.definition import index
        from ..ir.layout import WeightLayout
        from ..ir.matmul import Factor, Matmul, Ranks

        ranks, n = Ranks.variables(), self.n
        m = ranks.rows

        def gathered(rule: str, shard_size: Any, place: Callable[[Any, Any], Any]) -> Factor:
            return Factor("x1_scale", rule, ranks.count * shard_size, place, shard_size)

        def rank_of(i: Any) -> Any:
            """Rows are fewer than 2^31, and a GPU divides wider numbers in a long subroutine."""
            return (i.astype("uint32") // m.astype("uint32")).astype("int64")

        def of_block(depth: Any, i: Any) -> Any:
            return (rank_of(i) * down + (i - rank_of(i) * m) // size) * along + depth // size

        scaling: dict[str, Any] = {}
        if self.mode == "per_tensor":
            own, scaling["column_factor"] = (
                Factor(argument, "float32", 1, lambda depth, position: 0) for argument in ("x1_scale", "x2_scale")
            )
            scaling["row_factor"] = (
                own if self.local_scale else gathered("float32", index(1), lambda depth, i: rank_of(i))
            )
        elif self.mode in ("per_channel", "per_token"):
            scaling["column_factor"] = Factor.per_column(
                "x2_scale", "packed_scale" if self.packed_scale else "float32", n
            )
            if self.mode == "per_token":
                scaling["row_factor"] = gathered("float32", m, lambda depth, i: i)
        elif self.mode == "per_block":
            size = scaling["group"] = SCALE_BLOCK
            down, along = cdiv(m, size), cdiv(self.k, size)
            scaling["row_scale"] = gathered("float32", down * along, of_block)
            scaling["column_scale"] = Factor.per_block("x2_scale", "float32", self.k, n, size)
        elif self.mode == "mx":
            size = scaling["group"] = MX_GROUP
            along = 2 * cdiv(self.k, 2 * size)

            def of_line(depth: Any, line: Any) -> Any:
                return line * along + depth // size

            def of_column(depth: Any, j: Any) -> Any:
                return (depth // (2 * size) * n + j) * 2 + depth // size % 2

            scaling["row_scale"] = gathered(E8M0, m * along, of_line)
            scaling["column_scale"] = Factor(
                "x2_scale", E8M0, along * n, of_line if self.scale_transposed else of_column
            )
        return Matmul(
            a=FORMATS[self.x1],
            b=WeightLayout(FORMATS[self.x2], self.k, n, self.layout == "nz", self.transposed),
            out=FORMATS[self.out],
            bias=Factor.per_column("bias", self.bias, n),
            ranks=ranks,
            fast_accumulate=self.fast_accumulate,
            **scaling,
        )

    @classmethod
    def bind(
        cls,
        compiled: "ScaledMatmul | None",
        x1: Any,
        x2: Any,
        bias: Any,
        x1_scale: Any,
        x2_scale: Any,
        out_dtype: Any = None,
        **unseen: Any,
    ) -> Bound:
        """A `compiled` operator brings its own `UNSEEN`, and arrays in another order than its are copied into that."""
        if compiled:
            unseen = {name: getattr(compiled, name) for name in cls.UNSEEN}
            out_dtype = compiled.out if out_dtype is None else out_dtype
        format, shape, rows = _rows(x1)
        checks.dtype_name("x1", format.name, OPERAND_TYPES)
        x2_type, (k, n), layout, transposed, weight = _weight(x2, compiled)
        if shape[-1] != k:
            raise ArgumentError(
                f"x1 has shape {shape}, but x2 of shape (k, n) = {k, n} needs (m, {k}). "
                "If x2 is stored as (n, k), pass its transposed view."
            )
        first = None if x1_scale is None else as_array("x1_scale", x1_scale)
        second = None if x2_scale is None else as_array("x2_scale", x2_scale)
        mode, m = mode_of(format.name, first, second), len(rows)
        first_shape, second_shape = scale_shapes(mode, m, k, n)
        first = _scale("x1_scale", first, first_shape, mode, False, f"m={m}, k={k}")
        second = _scale("x2_scale", second, second_shape, mode, format.integer, f"k={k}, n={n}")
        by_column = False
        if second is not None and mode == "mx":
            swapped = second.swapaxes(0, 1)
            by_column = (
                compiled.scale_transposed if compiled else swapped.flags.c_contiguous and not second.flags.c_contiguous
            )
            second = swapped if by_column else second
        bias = check_bias(bias, n)
        common_device({"x1": rows, "x2": weight, "bias": bias, "x1_scale": first, "x2_scale": second})
        packed = second is not None and second.itemsize == 8
        out = (
            out_dtype
            if out_dtype is None or isinstance(out_dtype, str)
            else checks.dtype_name("out_dtype", out_dtype, FLOATS)
        )
        bias_type = None if bias is None else bias.dtype
        op = _operator(
            cls, k, n, format.name, x2_type, mode, out, bias_type, layout, transposed, packed, by_column, **unseen
        )
        return Bound(op, shape[:-1], (rows, weight, bias, first, second))

    def exported_operands(self, x1: Any, x2: Any) -> tuple[Any, Any]:
        """An exported function takes a packed operand as its bytes too."""

        def operand(argument: str, value: Any, dtype: str, layout: str) -> Any:
            if packed := own_packed(value):
                return packed
            array = as_array(argument, value)
            if layout == "nd" and array.dtype.name == dtype:
                return value
            if argument == "x2":
                return Packed(array, dtype, (self.k, self.n), layout, self.transposed)
            if array.dtype.name not in ("uint8", FORMATS[dtype].carrier) or array.ndim != 2:
                return value  # the usual checks will name its fault
            return Packed(array, dtype, (len(array), self.k), "nd")

        return operand("x1", x1, self.x1, "nd"), operand("x2", x2, self.x2, self.layout)

    def random_weights(self, rng: np.random.Generator) -> Arguments:
        bias, tensor = random_factors(rng, self.bias, self.n, 1), self.tensors.get("x2_scale")
        scale: Any = tensor and random_factors(rng, tensor.dtype, tensor.shape)
        return {
            "x2": random_operand(rng, self.x2, (self.k, self.n), self.layout, self.transposed, self.fast_accumulate),
            "bias": bias,
            "x2_scale": scale.swapaxes(0, 1).copy().swapaxes(0, 1) if self.scale_transposed else scale,
        }

    def random_rows(self, m: int, rng: np.random.Generator) -> Arguments:
        return {
            "x1": random_operand(rng, self.x1, (m, self.k), "nd", coarse=self.fast_accumulate),
            "x1_scale": random_factors(rng, self.scale_type, scale_shapes(self.mode, m, self.k, self.n)[0]),
        }


_operator = lru_cache(maxsize=1024)(lambda kind, *fields, **named: kind(*fields, **named))
_remembered_repr = lru_cache(maxsize=64, typed=True)(repr)


def dtype_form(dtype: Any) -> str | None:
    """NumPy takes microseconds to name a dtype."""
    return _remembered_repr(dtype) if getattr(dtype, "__hash__", None) else None


def template_of(*arguments: Any) -> Any:
    """y is of the library of the first that is an array."""
    for argument in arguments:
        if argument is not None and type(argument) is not Packed and hasattr(argument, "__dlpack__"):
            return argument
    return None


def _format_of(argument: str, array: np.ndarray) -> Format:
    if array.dtype not in _FORMATS_BY_DTYPE:
        raise ArgumentError(
            f"{argument} is {array.dtype}, but must be one of {', '.join(OPERAND_TYPES)}. "
            "Convert it, or wrap its bytes with Packed()."
        )
    return _FORMATS_BY_DTYPE[array.dtype]


def _rows(x1: Any) -> tuple[Format, tuple[int, ...], np.ndarray]:
    if isinstance(x1, Packed):
        if x1.layout != "nd":
            raise ArgumentError("x1 is FRACTAL_NZ, but must be ND. Pack it with layout='nd'.")
        return x1.format, x1.shape, (x1.with_layout("nd", False) if x1.transposed else x1).data
    array = as_array("x1", x1)
    if array.ndim < 2:
        raise ArgumentError(f"x1 has shape {array.shape}, but must be (m, k). Give it an axis of rows.")
    format, matrix = _format_of("x1", array), array.reshape(prod(array.shape[:-1]), array.shape[-1])
    return format, array.shape, pack(matrix, format.name, "nd").data if format.bits == 4 else matrix


def _weight(x2: Any, compiled: ScaledMatmul | None) -> tuple[str, tuple[int, ...], str, bool, np.ndarray]:
    if not isinstance(x2, Packed):
        array = as_array("x2", x2)
        if array.ndim != 2:
            raise ArgumentError(f"x2 has shape {array.shape}, but must be (k, n). Reshape it to two axes.")
        format = _format_of("x2", array)
        if format.bits > 4:
            transposed = compiled.transposed if compiled else runs_down_columns(array)
            return format.name, array.shape, "nd", transposed, array.T if transposed else array
        x2 = pack(array, format.name)
    return x2.dtype, x2.shape, x2.layout, x2.transposed, x2.data


def mode_of(dtype: str, x1_scale: Any, x2_scale: Any) -> str:
    if dtype in MODES["per_token"] and x1_scale is not None:
        return "per_token"
    scale = x2_scale if x1_scale is None else x1_scale
    if dtype in MODES["per_block"] and scale is not None:
        if scale.itemsize == 1 and dtype in MODES["mx"]:
            return "mx"
        return "per_block" if scale.ndim == 2 else "per_tensor"
    return "mx" if dtype == FP4 else check_mode(dtype, None)


def _scale(argument: str, scale: np.ndarray | None, shape: Any, mode: str, words: bool, why: str) -> np.ndarray | None:
    if (scale is None) != (shape is None):
        needs = "takes none. Drop it." if shape is None else f"needs one of shape {shape}. Pass it."
        raise ArgumentError(f"{argument} is {'missing' if scale is None else 'given'}, but {mode} mode {needs}")
    if scale is None:
        return None
    if mode == "mx":
        if scale.dtype not in _MX_SCALE_DTYPES:
            checks.dtype_name(argument, scale.dtype, (E8M0, "uint8"))
    elif scale.dtype != np.float32:
        name = checks.dtype_name(argument, scale.dtype, (*FLOATS, *(QUANT_SCALE_TYPES if words else ())))
        scale = scale.astype(np.float32) if name in FLOATS else scale
    if scale.shape != shape:
        flat = {"per_tensor": (), "per_channel": (prod(shape),), "per_token": (prod(shape),)}.get(mode, shape)
        checks.shape(argument, scale, (shape, flat), f"{mode} mode with {why}", "Pass the scales for that mode.")
    return scale
