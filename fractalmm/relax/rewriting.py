"""Puts calls of kernels in the place of the bindings that they compute."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tvm import relax

from ..formats.quantize import quantize
from ..operators import AllGatherWeightQuantMatmul, WeightQuantMatmul
from .fusion import Fusion
from .graph import Expr, Graph, Var, dtype_of


def kernel_call(
    graph: Graph, fusion: Fusion, options: Mapping[str, Any], activations: str | None
) -> tuple[WeightQuantMatmul, list[Expr]]:
    """Quantises the weight. It gives the operator, and its inputs in the order of its table."""
    x = graph.values[fusion.matmuls[0] if fusion.gather is None else fusion.gather].args[0]
    dense: list[Any] = [graph.constant(graph.values[matmul].args[1]) for matmul in fusion.matmuls]
    w = quantize(np.hstack(dense, dtype=np.float32) if len(dense) > 1 else dense[0], **options)
    bias = None
    if any(each is not None for each in fusion.biases):
        zeros = np.zeros(dense[0].shape[1], np.float32)
        bias = np.concatenate([zeros if each is None else each for each in fusion.biases])
    fields: dict[str, Any] = dict(w.traits) | {"n": w.shape[1] // fusion.parts}
    op = (WeightQuantMatmul if fusion.gather is None else AllGatherWeightQuantMatmul)(
        **fields,
        x=dtype_of(x),
        bias=None if bias is None else "float32",
        activations=activations,
        epilogue=fusion.epilogue,
        parts=fusion.parts,
        operands=tuple(fusion.operands.values()),
        y=dtype_of(fusion.members[-1]),
    )
    arrays = {"weight": w.packed.data, "scale": w.scale, "offset": w.offset, "bias": bias}
    inputs = {name: relax.const(array) for name, array in arrays.items() if array is not None}
    inputs |= {"x": x} | {f"operand_{number}": operand for number, operand in enumerate(fusion.operands)}
    return op, [inputs[name] for name in op.inputs() if name in op.tensors]


def rewritten(function: Any, graph: Graph, calls: Mapping[Fusion, tuple[str, list[Expr]]]) -> Any:
    """`calls` has the name of each fusion's kernel, and its inputs."""
    results = {}
    for fusion, (name, inputs) in calls.items():
        made = [fusion.members[-1], *([] if fusion.gather is None else [fusion.gather])]
        results[made[0]] = relax.call_dps_packed(name, inputs, [each.ty for each in made]), made
    still_read = {each for _, inputs in calls.values() for each in inputs}
    gone = {var for fusion in calls for var in fusion.members}
    # What only they used goes too, such as a dense weight's transpose. The user's own unused calls stay.
    for var in reversed(graph.values):
        is_orphan = var not in still_read and graph.users[var] and graph.users[var] <= gone
        if is_orphan and (graph.viewed(var) is not None or graph.constant(var) is not None):
            gone.add(var)
    gone |= {fusion.gather for fusion in calls if fusion.gather is not None}
    return _Rewriter(results, gone).visit_expr(function)


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, results: Mapping[Var, tuple[Expr, list[Var]]], gone: set[Var]) -> None:
        super().__init__()
        self._results, self._gone = results, gone

    def visit_var_binding_(self, binding: Any) -> None:
        if binding.var in self._results:
            call, made = self._results[binding.var]
            both = self.builder_.emit(self.visit_expr(call)) if len(made) > 1 else None
            for place, var in enumerate(made):
                super().visit_var_binding_(relax.VarBinding(var, call if both is None else both[place]))
        elif binding.var not in self._gone:
            super().visit_var_binding_(binding)
