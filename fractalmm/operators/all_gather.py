"""The signature of AllGather + matmul."""

from dataclasses import dataclass
from typing import Any

from .. import checks
from ..errors import ArgumentError
from ..formats.packing import LAYOUTS
from ..formats.table import E8M0, FLOATS, FP4, FP8, cdiv
from .weight_quant import optional_dtype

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


@dataclass(frozen=True)
class AllGatherMatmul:
    """y = all_gather(x1) @ x2, with the scales of `mode`, for x1 of shape (m, k) on each rank and x2 of shape (k, n).

    `x2` defaults to x1's dtype, `mode` to the first of `MODES` that takes it, and `out` to x1's dtype in plain mode
    and otherwise bfloat16. `bias` is None, a dtype, or True for the usual one. `layout` and `transposed` describe x2.
    `packed_scale` says that x2_scale holds 64-bit words, and `scale_transposed` that an mx one lies column by column.
    With `local_scale`, a per_tensor x1_scale is not gathered, and each rank applies its own to all rows, as CANN does.
    `fast_accumulate` allows FP8 tensor cores, whose sums are less exact. Both are dropped where they mean nothing.
    """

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

    @classmethod
    def like(
        cls,
        x1: Any,
        x2: Any,
        bias: Any = None,
        x1_scale: Any = None,
        x2_scale: Any = None,
        out_dtype: Any = None,
        *,
        fast_accumulate: bool = False,
    ) -> AllGatherMatmul:
        """The operator that takes these arguments."""
        from .all_gather_arguments import bind

        return bind(x1, x2, bias, x1_scale, x2_scale, out_dtype, fast_accumulate=fast_accumulate).op


@dataclass(frozen=True)
class Gathering:
    """The part of a schedule that says how x1 travels. Ranks follow rank 0's."""

    overlap_from: int = 64
    """With fewer rows on a rank, there is one plain gather and one matmul, which reads x2 only once."""
    chunk_rows: int = 32
    """The fewest rows in a chunk: x2 is read and decoded again for each."""
    most_chunks: int = 16
    """On a slow link, the last chunk's arithmetic is all that is not hidden."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checks.integer(name, value, 1)

    def rows_per_chunk(self, m: int, ranks: int) -> int:
        """0 for no overlap."""
        if ranks == 1 or m < self.overlap_from:
            return 0
        return int(cdiv(m, max(1, min(m // self.chunk_rows, self.most_chunks))))
