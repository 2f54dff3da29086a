"""The arguments of a function in TE."""

from . import decode
from .decode import Expr, cast
from .matmul import Factor
from .tensors import Tensor, placeholder


class Inputs:
    """The tensors that a function reads, declared at their first use."""

    def __init__(self, real: str) -> None:
        self.real = real
        self.tensors: dict[str, Tensor] = {}

    def declare(self, name: str, shape: tuple[Expr, ...], dtype: str) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = placeholder(name, shape, dtype)
        return self.tensors[name]

    def code(self, factor: Factor, depth: Expr, position: Expr) -> Expr:
        return self.declare(factor.argument, (factor.size,), factor.storage)[factor.index(depth, position)]

    def value(self, factor: Factor, code: Expr) -> Expr:
        return cast(decode.RULES[factor.rule](code), self.real)

    def read(self, factor: Factor, depth: Expr, position: Expr) -> Expr:
        return self.value(factor, self.code(factor, depth, position))
