"""The README's chart: the first line of the weight-quantised matmul's results."""

import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def draw(results: Path, picture: Path) -> None:
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    rows = [row for row in rows if all(row[key] == rows[0][key] for key in ("weight", "x", "k", "n"))]
    figure, sizes = Figure(figsize=(7.5, 3.4), layout="constrained"), [row["m"] for row in rows]
    axes = figure.subplots()
    for name in rows[0]["ms"]:
        if name != "floor":
            shares = [100 * row["ms"]["floor"] / row["ms"].get(name, float("nan")) for row in rows]
            style = {"linewidth": 3} if name == "fractalmm" else {"linestyle": "--" if "int8 x" in name else "-"}
            axes.plot(sizes, shares, marker="o", markersize=4, label=name, **style)
    axes.set(xscale="log", ylim=(0, 105), xlabel="rows of x", ylabel="% of the machine's limit")
    axes.set_title("{weight} weights, {x} x, k = {k}, n = {n}".format(**rows[0]))
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    figure.legend(loc="outside right center", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fractalmm"}):  # a repeatable file
        figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)
