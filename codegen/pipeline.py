"""A collective's calls of its transport, which `transport.h` describes. After one fails, the rest do nothing."""

from dataclasses import dataclass

from tvm import tirx

from ..ir.decode import Expr
from ..ir.matmul import Ranks
from .routines import Stmt


@dataclass(frozen=True)
class Pipeline:
    """What the lowered code is told at each call."""

    ranks: Ranks
    rank: Expr
    chunk_rows: Expr
    """The rows of a shard that travel together. With 0, nothing overlaps, and the weights are read once."""
    transport: Expr
    launcher: Expr = None
    """On a GPU, what queues copies and kernels on the caller's stream."""

    def call(self, name: str, *arguments: Expr) -> Stmt:
        return tirx.Evaluate(tirx.call_extern("int32", name, self.transport, *arguments))

    def wait(self, chunk: Expr) -> Expr:
        """How many chunks have arrived, or 0 after a failure."""
        return tirx.call_extern("int64", "fmm_wait", self.transport, chunk)

    def overlapping(self, arithmetic: Stmt) -> Stmt:
        return tirx.IfThenElse(tirx.call_extern("int32", "fmm_overlap", self.transport) == 0, arithmetic, None)
