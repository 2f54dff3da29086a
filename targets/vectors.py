"""Vector expressions that the intrinsics are built from. LLVM splits them to the target's width."""

from collections.abc import Callable, Iterable, Sequence

from tvm import tirx

from ..formats.table import cdiv
from ..ir.decode import Expr, lane_bits, lanes
from ..ir.tensors import index


def bits(vector: Expr) -> int:
    return lane_bits(vector) * lanes(vector)


def bind(statements: list[Expr], value: Expr) -> Expr:
    """A name for `value`, since TVM would otherwise emit it again at each use."""
    name = tirx.Var("lanes", value.ty)
    statements.append(tirx.Bind(name, value))
    return name


def run_of(first: Expr, count: int) -> Expr:
    """The indices of adjacent elements."""
    return tirx.Ramp(index(first), index(1), count)


def vector(values: Iterable[int], dtype: str) -> Expr:
    scalars = [tirx.const(int(value), dtype) for value in values]
    return tirx.Shuffle(scalars, list(range(len(scalars))))


def shuffle(vectors: Sequence[Expr], indices: Iterable[int]) -> Expr:
    """The given lanes of `vectors` laid end to end."""
    wanted = list(indices)
    # Shuffle refuses more indices than it has lanes, so repeat the input.
    return tirx.Shuffle(list(vectors) * cdiv(len(wanted), sum(map(lanes, vectors))), wanted)


def concatenate(vectors: Sequence[Expr]) -> Expr:
    return vectors[0] if len(vectors) == 1 else shuffle(vectors, range(sum(map(lanes, vectors))))


def view(value: Expr, dtype: str) -> Expr:
    """The bits of `value` as lanes of `dtype`."""
    count = bits(value) // bits(tirx.const(0, dtype))
    return tirx.reinterpret(dtype if count == 1 else f"{dtype}x{count}", value)


def by_register(width: int, instruction: Callable[..., Expr], *operands: Expr) -> Expr:
    """`instruction` applied to each `width`-bit slice of the operands."""
    count = bits(operands[0]) // width
    if count == 1:
        return instruction(*operands)

    def part(operand: Expr, number: int) -> Expr:
        size = lanes(operand) // count
        return shuffle([operand], range(number * size, (number + 1) * size))

    return concatenate([instruction(*(part(operand, number) for operand in operands)) for number in range(count)])


def llvm(dtype: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, name, *operands)


def fenced(value: Expr, dtype: str) -> Expr:
    """Its bits as lanes of `dtype`. LLVM will not merge what made them with what uses them, and emits nothing."""
    floats = view(value, "float32")
    return view(llvm(str(floats.ty.dtype), "llvm.arithmetic.fence", floats), dtype)
