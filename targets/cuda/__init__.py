"""What each NVIDIA GPU offers: its tensor core instructions, and the intrinsics built from them."""

from dataclasses import dataclass

from ...errors import ArgumentError
from ...formats.table import E8M0, FP8
from ...ir.decode import QUARTER
from ...ir.matmul import Arithmetic, Matmul


@dataclass(frozen=True)
class Gpu:
    architecture: str
    """nvcc's name."""
    shared_bytes: int
    """The most shared memory that a block may have."""
    multiprocessors: int
    """Of a typical part, which the default schedules try to fill."""

    @property
    def name(self) -> str:
        return f"cuda:{self.architecture}"

    @property
    def capability(self) -> int:
        return int(self.architecture.removeprefix("sm_").removesuffix("a"))

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def warpgroups(self) -> bool:
        """Whether it has wgmma and bulk copies. Code that uses them runs on this capability alone."""
        return self.architecture == "sm_90a"

    def arithmetic(self, matmul: Matmul, warpgroups: bool, longest: int) -> Arithmetic:
        """The narrowest operands that hold both formats exactly. FP8 tensor cores lose bits of a sum."""
        a, b = matmul.a.name, matmul.b.format.name
        if a == "float32":
            raise ArgumentError("x is float32, but must be float16 or bfloat16 on a GPU. Convert it, or use the CPU.")
        if matmul.a.integer:
            return Arithmetic("int8", "int8", "int32", 1, longest)
        if a == "bfloat16" or (matmul.row_scale and matmul.row_scale.rule == E8M0):
            a, b = (
                "bfloat16",
                QUARTER if b == "int4" and matmul.column_scale and not matmul.b.transposed else "bfloat16",
            )
        elif not (a in FP8 and warpgroups and matmul.fast_accumulate):
            a = b = "float16"
        return Arithmetic(a, b, "float32", 1, longest)


# Code for sm_80 also runs on the later parts that have only 99 KiB.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("sm_120", 99 << 10, 170),
        Gpu("sm_100", 227 << 10, 148),
        Gpu("sm_90a", 227 << 10, 132),
        Gpu("sm_90", 227 << 10, 132),
        Gpu("sm_89", 99 << 10, 128),
        Gpu("sm_86", 99 << 10, 84),
        Gpu("sm_80", 99 << 10, 108),
    )
}
"""Best first."""
