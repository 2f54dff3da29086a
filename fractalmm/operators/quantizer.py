"""The quantiser of x1, for each of AllGather + matmul's modes that has an x1_scale."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import checks, reference
from ..errors import ArgumentError
from ..formats.lines import Blocks, scaled_codes, value_range
from ..formats.packing import Packed, pack_codes
from ..formats.table import E8M0, FLOATS, FORMATS, FP8, Format, cdiv
from ..formats.weights import MX_GROUP
from ..runtime import native
from ..runtime.arrays import as_array, dense, empty_beside, like
from ..runtime.entry import Source
from .base import Arguments, Operator
from .scaled import OPERAND_TYPES, SCALE_BLOCK, check_mode
from .table import Parameter, Tensor

if TYPE_CHECKING:
    from ..ir.quantizer import Quantization

UNSCALED = ("plain", "per_channel")
"""The modes without an x1_scale."""
_FLOAT32 = FORMATS["float32"]


def blocks_of(mode: str, k: int) -> Blocks:
    k = max(k, 1)
    if mode == "mx":
        return Blocks(FORMATS[E8M0], 1, MX_GROUP, 2 * cdiv(k, 2 * MX_GROUP))
    if mode == "per_block":
        return Blocks(_FLOAT32, SCALE_BLOCK, SCALE_BLOCK, cdiv(k, SCALE_BLOCK))
    return Blocks(_FLOAT32, int(mode != "per_tensor"), k, 1)


def in_scale_shape(scales: Any, mode: str) -> Any:
    """From a matrix of scales to the shape of x1_scale."""
    down, across = scales.shape
    return scales.reshape({"per_tensor": (1,), "mx": (down, across // 2, 2)}.get(mode, (down, across)))


def as_x1(units: Any, format: Format, shape: tuple[int, ...], template: Any) -> Any:
    """An array of `template`'s library, or a `Packed` if arrays have no such type."""
    if format.has_dtype:
        return like(units.view(format.dtype), template)
    return Packed(units, format.name, (shape[0], shape[1]), "nd")


@dataclass(frozen=True)
class QuantizeX1(Operator):
    """`quantize_x1` for rows of `k` activations of the dtype `x`. `mode` defaults to the first that scales `dtype`.

    Ranks that agree on a per_tensor scale take it in two steps. With `step="extents"`, y is the greatest magnitude in
    each row. With `step="codes"`, the scale covers the `extent` that is passed, which must be at least as large.
    """

    kind = "quantize_x1"
    is_tunable = False
    PARAMETERS = (
        Parameter("x", lambda op: Tensor(op.x, (op.k,), rows=1)),
        Parameter("extent", lambda op: op.step == "codes" and Tensor("float32", (1,))),
        Parameter("y", lambda op: Tensor(op.out, (1 if op.step == "extents" else op.k,), rows=1)),
        Parameter("scale", lambda op: op.step != "extents" and op._scale, is_result=True),
    )

    k: int
    x: Any = "bfloat16"
    dtype: Any = FP8[0]
    mode: Any = None
    step: Any = None

    def __post_init__(self) -> None:
        dtype = checks.dtype_name("dtype", self.dtype, tuple(name for name in OPERAND_TYPES if name not in FLOATS))
        mode = check_mode(dtype, self.mode or ("per_token" if FORMATS[dtype].integer else None))
        if mode in UNSCALED:
            raise ArgumentError(f"mode is {mode!r}, which has no x1_scale to find. Use per_token.")
        if self.step is not None and checks.choice("step", self.step, ("extents", "codes")) and mode != "per_tensor":
            raise ArgumentError(f"step is {self.step!r}, which is for per_tensor, but mode is {mode!r}. Drop it.")
        vars(self).update(k=checks.integer("k", self.k, 1), x=checks.dtype_name("x", self.x, FLOATS))
        vars(self).update(dtype=dtype, mode=mode)

    @property
    def out(self) -> str:
        return "float32" if self.step == "extents" else self.dtype

    @cached_property
    def n(self) -> int:  # type: ignore[override]
        """Storage units in a row of y."""
        return self.tensors["y"].nbytes // self.tensors["y"].itemsize

    @cached_property
    def symbols(self) -> dict[str, str]:
        return {name: "extents" if name == "extent" else name for name in self.tensors}

    @property
    def _scale(self) -> Tensor:
        scale, height, _, across = blocks_of(self.mode, self.k)
        return Tensor(scale.name, (across // 2, 2) if self.mode == "mx" else (across,), height)

    def summary(self) -> str:
        if self.step == "extents":
            return "y is the greatest magnitude in each row of x."
        return f"y = x / scale, rounded to {self.dtype}, with {self.mode} scales. Non-finite x gives a NaN scale."

    def computation(self) -> "Quantization":
        from ..ir.quantizer import Quantization

        scale, *blocks = blocks_of(self.mode, self.k)
        return Quantization(FORMATS[self.x], FORMATS[self.dtype], scale, self.k, *blocks, self.step)  # type: ignore

    @classmethod
    def call(cls, source: Source, x: Any, extent: Any = None) -> Any:
        return source.op.run(source, *cls.bind(source.op, x, extent).inputs, template=x)

    def exported(self, source: Source) -> Callable[..., Any]:
        def function(x: Any, extent: Any = None) -> Any:
            return self.call(source, x, extent)

        return function

    def run(self, source: Source, x: Any, extent: Any = None, *, template: Any = None) -> tuple[Any, Any]:
        """On arrays that fit the table. The results are in the library of `template`."""
        m, format, own = len(x), FORMATS[self.out], self.tensors.get("scale")
        y = empty_beside(x, (m, self.n), format.storage)
        scale: Any = own and empty_beside(x, own.shape_for(m), FORMATS[own.dtype].dtype)
        if m:
            entry = source.entry(self, x.device)
            native.launch(entry.handle, (dense(x), extent, y, scale), None, m)
        elif own and not own.rows:
            scale[...] = x.holding(np.float32([1])) if x.device != "cpu" else 1
        if scale is not None and x.device == "cpu" and _has_nan(scale):
            value_range(x if extent is None or np.isfinite(extent) else extent.reshape(1, 1))
        return as_x1(y, format, x.shape, template), None if scale is None else like(scale, template)

    def alone(self, function: Callable[..., Any], arguments: Arguments, comm: Any = None) -> Any:
        y = function(**arguments)[0]
        return as_array("y", getattr(y, "data", y) if hasattr(y, "transposed") else y).view(self._compared)

    @property
    def _compared(self) -> str:
        return "float32" if self.step == "extents" else "int8"

    def random_weights(self, rng: np.random.Generator) -> Arguments:
        return {"extent": np.float32([rng.uniform(1, 2)])} if self.step == "codes" else {}

    def random_rows(self, m: int, rng: np.random.Generator) -> Arguments:
        x = rng.uniform(-1, 1, (m, self.k)) * 2.0 ** rng.integers(-6, 1, (m, self.k))
        x[:1, ::64] = 1  # known answers take the first rows for a shorter call, so no later row may raise a scale
        return {"x": x.astype(self.x)}

    def expected(
        self, arguments: list[Arguments], rank: int = 0, columns: reference.Columns = slice(None)
    ) -> reference.Expected:
        x, extent, format = arguments[rank]["x"], arguments[rank].get("extent"), FORMATS[self.dtype]
        if self.step == "extents":
            y = np.abs(x.astype(np.float32)).max(1, keepdims=True)
        else:
            codes = scaled_codes(x, format, blocks_of(self.mode, self.k), None if extent is None else extent.item())[0]
            y = pack_codes(codes, format, "nd", False).data.view(np.int8)
        return reference.Expected(y[:, columns].astype(np.float64), np.zeros(y[:, columns].shape), y.dtype)


def _has_nan(scale: np.ndarray) -> bool:
    return bool(scale.view(np.uint8).max(initial=0) == 0xFF if scale.itemsize == 1 else np.isnan(scale).any())
