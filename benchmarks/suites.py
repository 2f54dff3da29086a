"""The benchmarks that have a goal: what it is, how far a row of results is from it, and how a row is named."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

Row = dict[str, Any]


class Suite(NamedTuple):
    title: str
    goal: str
    label: Callable[[Row], str]
    distance: Callable[[Row], float] = itemgetter("of goal")
    """At most 1 if the goal is met."""


def kind_of(row: Row) -> str:
    """Of a case of the sweep."""
    op = row["signature"]
    if "mode" in op:
        return "scaled AllGather"
    if row["kind"] != "weight_quant_matmul":
        return "experts" if "experts" in op else "collectives on a quantised weight"
    return "quantised weight, x rounded" if op["activations"] else "quantised weight"


def described(row: Row) -> str:
    """A case of the sweep."""
    op = row["signature"]
    if "mode" in op:
        words = [f"{op['mode']} AllGather", op["x1"], "ND" * (op["layout"] == "nd")]
    else:
        collective = {"weight_quant_matmul_reduce": "sum", "all_gather_weight_quant_matmul": "AllGather"}
        words = [
            collective.get(row["kind"]),
            op.get("experts") and f"{op['experts']} experts",
            op["weight"],
            op["group_size"] and f"groups of {op['group_size']}",
            op["offset"] and "offsets",
            op["activations"] and "x rounded",
            op["epilogue"] and "epilogue",
        ]
    sizes = f"{row['m']} x {op['k']} x {op['n']}"
    return ", ".join(word for word in (*words, "transposed" * op["transposed"], sizes) if word)


_MATMUL = "[the matmul's](#method)"
_BY_SHAPE = "{weight}, {m} x {k} x {n}".format_map
_BY_ROWS = "{case}, m = {m}".format_map
SUITES = {
    "sweep": Suite("random cases", _MATMUL, described),
    "weight_quant": Suite("models' shapes", _MATMUL, _BY_SHAPE),
    "weight_quant_int8": Suite("the same, x rounded", _MATMUL, _BY_SHAPE),
    "all_gather": Suite("AllGather", _MATMUL, "{mode} {dtype}, {m} x {k} x {n}".format_map),
    "cliffs": Suite("awkward sizes", "15% more for each operation", "{case}, {change}, m = {m}".format_map),
    "values": Suite("unusual values, and FP8", "1.2x ordinary values' time; int8's", _BY_ROWS),
    "epilogues": Suite(
        "epilogues",
        "1.05x the plain matmul's time",
        "{epilogue}, k = {k}, m = {m}".format_map,
        lambda r: r["fused"] / 1.05,
    ),
    "experts": Suite(
        "experts", "1.1x a single matmul's time", "{tokens} tokens".format_map, lambda r: r["grouped"] / 1.1
    ),
    "gradient": Suite("the gradient of x", "70% of the forward speed", _BY_ROWS),
    "quantizers": Suite(
        "quantize_x1", "80% of the bandwidth", "{case}, {m} x {k}".format_map, lambda r: 0.8 / r["share"]
    ),
    "relax": Suite("Relax", "twice as fast as TVM's schedules", "m = {m}".format_map),
    "tensor_parallel": Suite("tensor parallel", "MPI with PyTorch; 1.15x one rank's time", itemgetter("case")),
    "slow_link": Suite(
        "a slow link", "1.7x the speed without overlap", "{collective}, {transport}, m = {m}".format_map
    ),
    "loading": Suite("quantising and loading", "500 MB/s", itemgetter("step")),
}
