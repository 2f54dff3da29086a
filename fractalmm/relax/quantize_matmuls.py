"""The module pass: its options, its choice of matmuls, and its report."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import tvm
import tvm_ffi
from tvm import relax

from ..checkpoints.layers import SKIPPED, LayerReport, patterns_of, skipped
from ..errors import ArgumentError, CompileError, FormatError
from ..formats.files import PathLike
from ..formats.quantize import checked_options
from ..operators import Operator, WeightQuantMatmul
from ..operators.weight_quant import check_activations
from ..packaging.contents import architecture_of
from ..targets import for_export
from ..tuning.database import Database
from ..tuning.lookup import schedule_anywhere
from .fusion import fusions, gather_before, obstacle, obstacle_to_gathering
from .graph import Graph, Var, operation
from .library import external_modules
from .rewriting import kernel_call, rewritten

_CLAIMED = "Primitive", "Composite", "Codegen"
"""A function with one of these attributes is to become one kernel, of TVM's or of another library's."""

for _error in (ArgumentError, CompileError, FormatError):  # or TVM's pass manager would make each a RuntimeError
    tvm_ffi.register_error(_error)


@tvm.transform.module_pass(opt_level=0, name="QuantizeMatmuls")
class QuantizeMatmuls:
    """Quantises each matmul by a constant, and fuses the bias and the elementwise operations after it.

    The first options are `quantize`'s, `activations` is `weight_quant_matmul`'s, and `targets` and `database` are
    `export`'s. `skip` has patterns of names, which are a function's and a variable's: "main.lv3". Afterwards `report`
    says what was left alone and why, and `operators` has the operator of each name that was quantised.
    """

    def __init__(
        self,
        dtype: Any,
        group_size: int | None = None,
        offset: bool = False,
        scale_dtype: Any = None,
        transposed: bool = False,
        *,
        activations: Any = None,
        skip: str | Iterable[str] = (),
        targets: Sequence[str] = ("cpu",),
        database: PathLike | None = None,
    ) -> None:
        self._options = checked_options(dtype, group_size, offset, scale_dtype, transposed)
        self._activations = check_activations(activations, self._options["dtype"])
        self._skip = patterns_of("skip", skip)
        self._scheduler = partial(schedule_anywhere, [] if database is None else Database(database).choices())
        self._targets = for_export([targets] if isinstance(targets, str) else targets)
        if len(architectures := sorted({*map(architecture_of, self._targets)})) > 1:
            raise ArgumentError(
                f"targets are for {' and '.join(architectures)}, but a library has one architecture. Name those of one."
            )
        self.report = LayerReport()
        self.operators: dict[str, WeightQuantMatmul] = {}

    if TYPE_CHECKING:

        def __call__(self, mod: Any) -> Any:
            """`module_pass` adds it."""

    def transform_module(self, mod: Any, context: Any) -> Any:
        functions = {name: each for name, each in mod.functions_items() if isinstance(each, relax.Function)}
        graphs = {name: Graph(function) for name, function in functions.items()}
        labels = {name: _labels(name.name_hint, graph) for name, graph in graphs.items()}
        skip = skipped((label for each in labels.values() for label in each.values()), self._skip)
        earlier = list(mod.attrs.get("external_mods", ())) if mod.attrs else []
        prefix, kernels = f"fractalmm{len(earlier) or ''}", dict[Operator, str]()
        report, operators, result = LayerReport(), dict[str, WeightQuantMatmul](), mod.clone()
        for name, graph in graphs.items():
            calls, gathers = {}, dict[Var, str | None]()
            for fusion in fusions(graph, _chosen(functions[name], graph, labels[name], skip, report)):
                own = [labels[name][matmul] for matmul in fusion.matmuls]
                if (gather := gather_before(graph, fusion)) is not None and gathers.get(gather, "") is not None:
                    gathers[gather] = reason = obstacle_to_gathering(graph, fusion, gather)
                    fusion.gather = None if reason else gather
                    report.left_alone |= {f"the allgather before {own[0]}": reason} if reason else {}
                try:
                    op, inputs = kernel_call(graph, fusion, self._options, self._activations)
                except ArgumentError as error:
                    raise ArgumentError(f"{' and '.join(own)}: {error}") from error
                calls[fusion] = kernels.setdefault(op, f"{prefix}_matmul_{len(kernels)}"), inputs
                operators |= dict.fromkeys(own, op)
            if calls:
                result[name] = rewritten(functions[name], graph, calls)
        if kernels:
            modules = external_modules(prefix, kernels, self._targets, self._scheduler)
            result = result.with_attr("external_mods", [*earlier, *modules])
        self.report, self.operators = report, operators
        return result


def _labels(function: str, graph: Graph) -> dict[Var, str]:
    """A name for each matmul. Variables may share theirs, so a later one gets a number."""
    labels: dict[Var, str] = {}
    for var, value in graph.values.items():
        if operation(value) == "matmul":
            label = f"{function}.{var.name}"
            labels[var] = f"{label}#{len(labels)}" if label in labels.values() else label
    return labels


def _chosen(function: Any, graph: Graph, labels: dict[Var, str], skip: set[str], report: LayerReport) -> set[Var]:
    """The matmuls to quantise. The report gets all of them."""
    claimed = next((f"its function is marked {mark}" for mark in _CLAIMED if mark in (function.attrs or ())), None)
    chosen = set()
    for matmul, label in labels.items():
        if reason := SKIPPED if label in skip else claimed or obstacle(graph, matmul):
            report.left_alone[label] = reason
            continue
        chosen.add(matmul)
        report.quantized.append(label)
    return chosen
