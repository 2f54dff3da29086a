"""Calls of the wrappers in instructions.cuh, and wrappers for the tensor core instructions, whose forms are many.

The weights are the instructions' first matrix, which they take from registers: one instruction covers a panel of 16
columns, and rows in eights. Of each 8 rows, lane l holds the two from 2 * (l % 4), for the columns of group l // 4.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tvm import tirx

from ...ir.decode import QUARTER, Expr, operand_storage, size_of
from ...ir.matmul import Arithmetic
from ..declaration import Buffer, Stmt

WARP = 32
WARPGROUP = 4 * WARP
STEP_BYTES = 32
"""Of one row's operands in one instruction."""
PRELUDE = (Path(__file__).parent / "instructions.cuh").read_text()
C_TYPES = {1: "uint8_t", 2: "uint16_t", 4: "uint32_t", 8: "uint2", 16: "uint4"}
"""By their size."""

_PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    QUARTER: "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "s8",
    "float32": "f32",
    "int32": "s32",
}


def do(name: str, *arguments: Expr) -> Stmt:
    return tirx.Evaluate(tirx.call_extern("void", name, *arguments))


def word(name: str, *arguments: Expr) -> Expr:
    return tirx.call_extern("uint32", name, *(unsigned(a) if isinstance(a, int) else a for a in arguments))


def number(name: str, *arguments: Expr) -> Expr:
    return tirx.call_extern("int32", name, *arguments)


def fused(a: Expr, b: Expr, c: Expr) -> Expr:
    """a * b + c in float32, rounded once."""
    return tirx.call_pure_extern("float32", "fmaf", a, b, c)


def elected() -> Expr:
    """True in one lane. The assembler knows that, and issues that lane's bulk copies without a loop over lanes."""
    return tirx.call_extern("bool", "fmm_elect")


def unsigned(bits: int) -> Expr:
    return tirx.const(bits, "uint32")


def address(buffer: Buffer, position: Expr) -> Expr:
    return tirx.address_of(buffer[position])


@dataclass(frozen=True)
class Multiply:
    """mma.sync, or with `warpgroup_rows` a wgmma over that many rows."""

    arithmetic: Arithmetic
    warpgroup_rows: int = 0
    converts_fp8: bool = False
    """Whether the GPU has instructions that widen FP8 to an operand."""

    @cached_property
    def operand_bytes(self) -> int:
        return size_of(operand_storage(self.arithmetic.a))

    @property
    def step(self) -> int:
        """The k of one instruction."""
        return STEP_BYTES // self.operand_bytes

    @property
    def _types(self) -> str:
        return ".".join(
            _PTX_TYPES[name] for name in (self.arithmetic.accumulator, self.arithmetic.b, self.arithmetic.a)
        )

    @property
    def name(self) -> str:
        return f"fmm_{f'wgmma_{self.warpgroup_rows}' if self.warpgroup_rows else 'mma'}_{self._types.replace('.', '_')}"

    @property
    def wrapper(self) -> str:
        """A function of the sums, the weights, and the rows' operands or their descriptor and whether to add."""
        count, integer = self.warpgroup_rows // 2 or 4, self.arithmetic.accumulator == "int32"
        sums, weights = _registers(0, count), _registers(count, 4)
        inputs = ", ".join(f'"r"(weights[{i}])' for i in range(4))
        outputs = ", ".join(f'"+{"r" if integer else "f"}"(sums[{i}])' for i in range(count))
        if self.warpgroup_rows:
            # Whether to add, two signs, and whether to transpose. Narrower types lack the later choices.
            choices = "p" if integer else "p, 1, 1" if self.operand_bytes == 1 else "p, 1, 1, 0"
            form = f"wgmma.mma_async.sync.aligned.m64n{self.warpgroup_rows}k{self.step}.{self._types}"
            operands = f"{sums}, {weights}, %{count + 4}, {choices}"
            text = f"{{ .reg .pred p; setp.eq.u32 p, %{count + 5}, 1; {form} {operands}; }}"
            rows, inputs = "uint64_t rows, int adds", f'{inputs}, "l"(rows), "r"(adds)'
        else:
            form = f"mma.sync.aligned.m16n8k{self.step}.row.col.{self._types}.{self._types[:3]}"
            text = f"{form} {sums}, {weights}, {_registers(8, 2)}, {sums};"
            rows, inputs = "const uint32_t* rows", f'{inputs}, "r"(rows[0]), "r"(rows[1])'
        sum_type = "int32_t" if integer else "float"
        return (
            f"FMM_INLINE void {self.name}({sum_type}* sums, const uint32_t* weights, {rows}) {{\n"
            f'  asm{" volatile" * bool(self.warpgroup_rows)}("{text}"\n      : {outputs}\n      : {inputs});\n}}\n'
        )


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"
