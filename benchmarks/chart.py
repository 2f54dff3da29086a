"""The manual's charts."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .suites import SUITES, Row


def draw_speed(rows: list[Row], picture: Path) -> None:
    """The first shape of the weight-quantised matmul's results."""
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
    _save(figure, picture)


def draw_goals(results: Mapping[str, list[Row]], picture: Path) -> None:
    """A line for each suite, with a mark for each case."""
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    distances = [[suite.distance(row) for row in results[name]] for name, suite in SUITES.items()]
    axes.eventplot(distances, linelengths=0.7, linewidths=0.8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="time over the goal's: left of the line meets it")
    axes.set_xticks(ticks := (0.1, 0.3, 1, 3, 10, 100), map(str, ticks))
    axes.set_yticks(range(len(SUITES)), [suite.title for suite in SUITES.values()])
    axes.invert_yaxis()
    axes.minorticks_off()
    _save(figure, picture)


def _save(figure: Figure, picture: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fractalmm"}):  # a repeatable file
        figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)
