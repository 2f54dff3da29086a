"""Rewrites the tables of docs/benchmarks.md from the benchmarks' results."""

import json
import re
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

from .goal import SHARE_OF_FLOOR, distance
from .suites import SUITES, Row, described, kind_of


def _table(heading: list[str], lines: list[list[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["--:"] * (len(heading) - labels)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heading, rule, *lines))


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _summary(rows: list[Row]) -> str:
    met, ahead = sum(row["of goal"] <= 1 for row in rows), sum(row["speedup"] >= 1 for row in rows)
    near = sum(1 < row["of goal"] < 1.1 for row in rows)
    mean = statistics.geometric_mean(row["speedup"] for row in rows)
    return (
        f"{met} of {len(rows)} cases meet the goal, and {near} more miss it by under 10%. "
        f"{ahead} are ahead of the best peer. The geometric mean of the speed-ups is {mean:.1f}x."
    )


def overview(results: Mapping[str, list[Row]]) -> str:
    lines = []
    for name, suite in SUITES.items():
        rows, worst = results[name], max(results[name], key=suite.distance)
        met = f"{sum(suite.distance(row) <= 1 for row in rows)} of {len(rows)}"
        lines.append([suite.title, suite.goal, suite.label(worst), f"{suite.distance(worst):.2f}", met])
    return _table(["suite", "goal", "worst case", "its time over the goal's", "cases that meet it"], lines, labels=3)


def weight_quant(rows: list[Row]) -> str:
    first = [row for row in rows if all(row[key] == rows[0][key] for key in ("weight", "x", "k", "n"))]
    times = [[name, *(_number(row["ms"][name]) for row in first)] for name in first[0]["ms"]]
    title = "ms: {weight}, {k} x {n}".format(**rows[0])
    return _summary(rows) + "\n\n" + _table([title, *(f"m = {row['m']}" for row in first)], times)


def weight_quant_int8(rows: list[Row]) -> str:
    gains = [row["ms"]["exact"] / row["ms"]["fractalmm"] for row in rows]
    return (
        f"{_summary(rows)} Rounding makes our kernel {statistics.geometric_mean(gains):.1f}x as fast on the "
        f"geometric mean, and {min(gains):.2f}x to {max(gains):.1f}x in single cases."
    )


def sweep(rows: list[Row]) -> str:
    ways: list[Callable[[Row], str]] = [
        kind_of,
        lambda row: f"m {next(f'{low} to {high}' for low, high in ((1, 8), (9, 64), (65, 4096)) if row['m'] <= high)}",
    ]
    lines = []
    for way in ways:
        for name in sorted(set(map(way, rows)), key=lambda name: (len(name), name)):
            own = [row for row in rows if way(row) == name]
            counts = len(own), sum(row["of goal"] <= 1 for row in own), sum(row["speedup"] < 1 for row in own)
            lines.append([name, *map(str, counts), f"{statistics.geometric_mean(row['speedup'] for row in own):.1f}x"])
    worst = [
        [
            *(f"{row['case']}: {described(row)}", row["interface"], f"{row['ranks']} x {row['threads']}"),
            *(_number(row["ms"]["fractalmm"]), f"{row['speedup']:.2f}x", f"{row['of goal']:.2f}"),
        ]
        for place, row in enumerate(sorted(rows, key=lambda row: -row["of goal"]))
        if place < 6 or row["speedup"] < 0.95
    ]
    return "\n\n".join(
        [
            f"Seed {rows[0]['seed']}. {_summary(rows)}",
            _table(["", "cases", "meet the goal", "behind the peer", "mean speed-up"], lines),
            "The worst six, and any other that is over 5% behind its peer:",
            _table(
                ["case, m x k x n", "through", "ranks x threads", "ms", "speed-up", "over the goal"], worst, labels=2
            ),
        ]
    )


def gpu(rows: list[Row]) -> str:
    """From the `results.jsonl` of a bundle's run."""
    lines = []
    for row in (row for row in rows if row.get("part") == "timings"):
        op, ours = row["signature"], row["us"]["fractalmm"]
        peers = {name: time for name, time in row["us"].items() if name != "fractalmm"}
        best = min(peers, key=peers.__getitem__, default=None)
        case = f"quantize_x1, {op['mode']}, {row['m']} x {op['k']}" if row["kind"] == "quantize_x1" else described(row)
        theirs = [f"`{best}`", _number(peers[best]), f"{peers[best] / ours:.2f}x"] if best else [""] * 3
        over = distance(ours, peers[best], row["floor"]) if best else ours * SHARE_OF_FLOOR / row["floor"]
        lines.append([case, theirs[0], _number(ours), _number(row["floor"]), *theirs[1:], f"{over:.2f}"])
    heading = ["case, m x k x n", "best peer", "us", "floor", "peer's us", "speed-up", "over the goal"]
    return _table(heading, lines, labels=2)


def estimates(rows: list[Row]) -> str:
    cells: dict[str, list[str]] = {}
    for row in rows:
        share = f", {row['share']:.0%}" * (row["m"] > 1)
        cells.setdefault(f"{row['case']}, m = {row['m']}", []).append(f"{_number(row['per cycle'])}{share}")
    heading = ["", *dict.fromkeys(f"`{row['target']}`" for row in rows)]
    return _table(heading, [[case, *found] for case, found in cells.items()])


def balance(rows: list[Row]) -> str:
    enough = [row["over the mean"] for row in rows if row["enough"]]
    return (
        f"{len(enough)} of {len(rows)} cases have work enough, and there the busiest thread has at most "
        f"{max(enough):.2f} times the mean."
    )


def costs(rows: list[Row]) -> str:
    lines = [
        [
            row["what"],
            f"{_number(row['value'])} {row['unit']}",
            f"{row['limit']:.3g} {row['unit']}" if "limit" in row else "",
        ]
        for row in rows
    ]
    return _table(["", "measured", "goal"], lines)


def tuning(rows: list[Row]) -> str:
    closed, ratios = ([row[name] for row in rows] for name in ("closed", "ratio"))
    return (
        f"Of {len(rows)} cases, {sum(ratio < 1 for ratio in ratios)} get faster, by up to {1 / min(ratios):.2f}x. "
        f"Half of the gap is closed in {sum(share >= 0.5 for share in closed)}, and {statistics.fmean(closed):.0%} "
        f"of it on average. A search has {min(row['trials'] for row in rows)} to "
        f"{max(row['trials'] for row in rows)} trials."
    )


def model(rows: list[Row]) -> str:
    names = [name for name in max(rows, key=len) if name != "model"]
    lines = [[row["model"], *(_number(row[name]) if name in row else "" for name in names)] for row in rows]
    return _table(["", *names], lines)


_TABLES: dict[str, Callable[[list[Row]], str]] = {
    table.__name__: table
    for table in (sweep, weight_quant, weight_quant_int8, balance, estimates, costs, model, tuning, gpu)
} | {"all_gather": _summary, "whole_model": model, "cold_start": costs}


def read_results(folder: Path) -> dict[str, list[Row]]:
    return {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in folder.glob("*.jsonl")}


def rewrite(page: Path, results: Mapping[str, list[Row]]) -> None:
    """Each table stands between `<!-- name -->` and `<!-- end -->`. One whose results are missing is left as it is."""
    tables = {name: table(results[name]) for name, table in _TABLES.items() if name in results}
    tables |= {"overview": overview(results)} if results.keys() >= SUITES.keys() else {}

    def replacement(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{tables[match[1]]}\n<!-- end -->" if match[1] in tables else match[0]

    page.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", replacement, page.read_text(), flags=re.DOTALL))
