"""What the two sums across ranks share. Each rank multiplies its own part of k, and the results are added."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import checks, reference
from ..errors import ArgumentError
from ..formats.sharding import bounds_of
from ..formats.table import FORMATS, cdiv
from ..runtime.communicators import transport_for
from ..runtime.communicators.gathering import Gathering
from . import epilogue as epilogue_rules
from .base import Arguments, Operator
from .table import Whose

if TYPE_CHECKING:
    from ..ir.matmul import Matmul

_AFTER_THE_SUM = "bias", "epilogue"


def check_one_part(parts: int) -> None:
    if parts > 1:
        raise ArgumentError("the epilogue has parts=2, but one after a sum across ranks takes a single total.")


@dataclass(frozen=True)
class Reducing(Operator):
    """It comes before a matmul's class. With `scatter` each rank gets its share of y's rows, and otherwise all.

    With `before_sum`, each rank applies its bias and epilogue to its own part, as CANN does.
    """

    scatter: bool = False
    before_sum: bool = False

    if TYPE_CHECKING:
        bias: Any = None
        epilogue: Any = None
        operands: Any = ()
        parts: int = 1

    def _check_reduction(self) -> None:
        has_more = bool(self.bias or self.epilogue)
        vars(self).update(scatter=checks.flag("scatter", self.scatter), n=checks.integer("n", self.n, 1))
        vars(self).update(before_sum=checks.flag("before_sum", self.before_sum) and has_more)
        check_one_part(self.parts)
        if self.scatter and self.before_sum and self.epilogue:
            raise ArgumentError("before_sum and scatter are both set, so there can be no epilogue. Drop one of them.")

    @classmethod
    def is_collective(cls) -> bool:
        return True

    @property
    def rows_of_y(self) -> Whose:
        return "share" if self.scatter else "own"

    def rows_per_chunk(self, gathering: Gathering, m: int, ranks: int) -> int:
        return gathering.rows_per_chunk(cdiv(m, ranks), ranks)

    def rows_at_once(self, gathering: Gathering, m: int, ranks: int) -> int:
        return self.rows_per_chunk(gathering, m, ranks) or m

    def travelling_bytes(self, m: int) -> int:
        return 4 * m * self.n

    @cached_property
    def shared_facts(self) -> tuple[tuple[str, Any], ...]:
        """Each rank finishes a piece of y, so all must finish alike. Their parts may be in any modes."""
        more = {"the bias": "given" if self.bias else "absent", "the epilogue": self.epilogue}
        call = "matmul_reduce_scatter" if self.scatter else "matmul_all_reduce"
        after = {"the bias": "absent", "the epilogue": None} if self.before_sum else more
        return ("the call", call), ("n", self.n), ("out_dtype", self.out), *after.items()

    def _summary(self, part: str) -> str:
        finish = f"{' + bias' * bool(self.bias)}"
        total = f"the sum over ranks of {f'({part}{finish})' if self.before_sum else part + finish}"
        each = " The epilogue applies to each rank's part." * bool(self.before_sum and self.epilogue)
        return f"y = {'a share of the rows of ' * self.scatter}{total}.{epilogue_rules.summary(self)}{each}"

    def _reduced(self, alone: "Matmul") -> "Matmul":
        from ..ir.matmul import Epilogue, Ranks, Reduction

        finish: dict[str, Any] = {"bias": alone.bias, "epilogue": epilogue_rules.computation(self)}
        none: dict[str, Any] = {"bias": None, "epilogue": Epilogue()}
        before, after = (finish, none) if self.before_sum else (none, finish)
        reduction = Reduction(self.scatter, alone.out, **after)
        return replace(
            alone, out=FORMATS["float32"], ranks=alone.ranks or Ranks.variables(), reduction=reduction, **before
        )

    def _own_sample(self, arguments: Arguments, comm: Any) -> Arguments:
        """A sample's operands have all the rows."""
        transport = transport_for(comm, None)
        if not self.scatter or transport.size == 1:
            return dict(arguments)
        return epilogue_rules.with_rows(
            self, arguments, lambda rows: rows[bounds_of(len(rows), 1, transport.rank, transport.size)]
        )

    def in_agreement(self, each: list[Arguments]) -> list[Arguments]:
        shared = {name: value for name, value in each[0].items() if name in _AFTER_THE_SUM and not self.before_sum}
        return [own | shared for own in each]

    @abstractmethod
    def _expected_part(self, own: Arguments, bias: Any, columns: reference.Columns) -> reference.Expected:
        """In float32."""

    def expected(
        self, arguments: list[Arguments], rank: int = 0, columns: reference.Columns = slice(None)
    ) -> reference.Expected:
        def finished(total: reference.Expected, own: Arguments, applies: bool) -> reference.Expected:
            if not (applies and self.epilogue):
                return total
            return reference.after_epilogue(own["epilogue"], [total], self.n, np.arange(self.n)[columns], total.dtype)

        before, own = self.before_sum, arguments[rank]
        parts = [finished(self._expected_part(a, a["bias"] if before else None, columns), a, before) for a in arguments]
        y = finished(reference.sum_of(parts, None if before else own["bias"], columns, self.out), own, not before)
        return y.rows(bounds_of(len(y.value), 1, rank, len(arguments))) if self.scatter else y
