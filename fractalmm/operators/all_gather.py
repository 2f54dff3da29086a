"""AllGather + matmul."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import Any

from .. import reference
from ..formats.packing import Packed, unpack
from ..formats.table import FORMATS
from ..runtime.arrays import like
from ..runtime.call import Bound
from ..runtime.collective import Gathered, call_collective, call_key
from ..runtime.entry import Source
from .base import Arguments
from .scaled import ScaledMatmul, dtype_form, template_of
from .table import Parameter, Tensor

_X1, _, _, _X1_SCALE, _ = ScaledMatmul.INPUTS
_name_of = lru_cache(64)(lambda dtype: str(dtype).removeprefix("torch."))


@dataclass(frozen=True)
class AllGatherMatmul(ScaledMatmul):
    """y = all_gather(x1) @ x2, for any number of rows and ranks. `like` reads the fields off some arguments.

    Args:
        k: x2's rows.
        n: x2's columns on this rank.
        x1: Its dtype.
        x2: Its dtype, which defaults to x1's.
        mode: How they are scaled. It defaults to the first mode that takes x1.
        out: y's dtype: x1's in "plain", and otherwise bfloat16 by default.
        bias: None, a dtype, or True.
        layout: x2's. A plain array is "nd".
        transposed: Whether x2 is stored as (n, k).
        packed_scale: Whether `x2_scale` holds the words of `trans_quant_param`.
        scale_transposed: Whether an "mx" `x2_scale` lies in memory as (n, ceil(k / 64), 2).
        local_scale: Whether a "per_tensor" `x1_scale` stays on its rank, as in CANN.
        fast_accumulate: It allows a GPU's FP8 tensor cores, which lose bits.
    """

    kind = "all_gather_matmul"
    PARAMETERS = (
        *ScaledMatmul.INPUTS,
        Parameter("y", lambda op: Tensor(op.out, (op.n,), rows=1)),
        Parameter("gathered", _X1.tensor, gathers="x1"),
        Parameter("gathered_scale", lambda op: op.gathers_scale and _X1_SCALE.tensor(op), "x1_scale", is_public=False),
    )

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
    ) -> "AllGatherMatmul":
        """The operator that takes these arguments."""
        return cls.bind(None, x1, x2, bias, x1_scale, x2_scale, out_dtype, fast_accumulate=fast_accumulate).op

    def summary(self) -> str:
        return f"y = all_gather(x1) @ x2, in {self.mode} mode."

    @cached_property
    def shared_facts(self) -> tuple[tuple[str, Any], ...]:
        mode = self.mode + " with local scales" * self.local_scale
        own = ("k", self.k), ("x1", self.x1), ("x2", self.x2), ("mode", mode), ("out_dtype", self.out)
        return ("the call", "all_gather_matmul"), *own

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
        gather_out: bool = True,
        timeout: float | None = None,
        *,
        fast_accumulate: bool = False,
    ) -> tuple[Any, Any]:
        def bind(ranks: int, rank: int) -> Bound:
            return cls.bind(source.op, x1, x2, bias, x1_scale, x2_scale, out_dtype, fast_accumulate=fast_accumulate)

        form, template = dtype_form(out_dtype), template_of(x1, x2, x1_scale, x2_scale)
        key = call_key(form and f"{form} {fast_accumulate!r}", x1, x2, bias, x1_scale, x2_scale, None)
        return call_collective(source, key, bind, template, comm, timeout, gather_out, lambda rows: _like(x1, rows))

    def exported(self, source: Source) -> Callable[..., Any]:
        def function(
            x1: Any,
            x2: Any,
            comm: Any,
            bias: Any = None,
            x1_scale: Any = None,
            x2_scale: Any = None,
            gather_out: bool = True,
            timeout: float | None = None,
        ) -> tuple[Any, Any]:
            def bind(ranks: int, rank: int) -> Bound:
                return self.bind(self, *self.exported_operands(x1, x2), bias, x1_scale, x2_scale)

            def shaped(rows: Gathered) -> Any:
                return _like(self.exported_operands(x1, x2)[0], rows)

            # The native call would give bytes back as they came, where these become a Packed.
            is_cached = gather_out is False or _name_of(getattr(x1, "dtype", None)) == self.x1
            key = call_key("exported" if is_cached else None, x1, x2, bias, x1_scale, x2_scale, None)
            template = template_of(x1, x2, x1_scale, x2_scale)
            return call_collective(source, key, bind, template, comm, timeout, gather_out, shaped)

        return function

    def expected(
        self, arguments: list[Arguments], rank: int = 0, columns: reference.Columns = slice(None)
    ) -> reference.Expected:
        own, shards = arguments[rank], [each["x1"] for each in arguments]
        scales = [(each if self.gathers_scale else own)["x1_scale"] for each in arguments]
        factors = own["bias"], None if own["x1_scale"] is None else scales, own["x2_scale"]
        return reference.all_gather_matmul(shards, own["x2"], *factors, self.out, columns)


def _like(x1: Any, gathered: Gathered) -> Any:
    format, shape = FORMATS[gathered.op.x1], (*gathered.row_shape, gathered.op.k)
    if not isinstance(x1, Packed) and format.bits > 4:
        return like(gathered.data.view(format.dtype).reshape(shape), x1)
    packed = Packed(gathered.data, format.name, (prod(gathered.row_shape), gathered.op.k), "nd")
    return packed if isinstance(x1, Packed) else unpack(packed).astype(format.dtype).reshape(shape)
