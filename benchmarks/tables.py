"""Rewrites the tables of docs/benchmarks.md from the benchmarks' results."""

import json
import re
import statistics
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, Any]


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


def _against_rounding(rows: list[Row]) -> str:
    times = [row["ms"] for row in rows if row["m"] <= 16]
    beaten = {
        peer: [ms["fractalmm"] < ms[name] for ms in times if (name := f"{peer}, int8 x") in ms]
        for peer in ("ONNX Runtime", "llama.cpp")
    }
    counts = " and ".join(f"{peer} in {sum(won)} of {len(won)} cases" for peer, won in beaten.items())
    return f"Up to m = 16, of the peers that round x to int8, we beat {counts}."


def _against_goal(rows: list[Row], label: Callable[[Row], str]) -> str:
    cells: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        text = f"{row['speedup']:.1f}x {row['of floor']:.0%}"
        cells.setdefault((label(row), f"{row['k']} x {row['n']}"), []).append(
            text if row["of goal"] <= 1 else f"*{text}*"
        )
    heading = ["", "k x n", *(f"m = {m}" for m in dict.fromkeys(row["m"] for row in rows))]
    return _summary(rows) + "\n\n" + _table(heading, [[*key, *found] for key, found in cells.items()], labels=2)


def weight_quant(rows: list[Row]) -> str:
    first = [row for row in rows if all(row[key] == rows[0][key] for key in ("weight", "x", "k", "n"))]
    times = [[name, *(_number(row["ms"][name]) for row in first)] for name in first[0]["ms"]]
    bandwidths = [row["GB/s"] for row in rows]
    return "\n\n".join(
        [
            _against_goal(rows, lambda row: f"{row['weight']}, {row['x']}"),
            f"{_against_rounding(rows)} Memory read at {min(bandwidths):.0f} to {max(bandwidths):.0f} GB/s.",
            "The first line in milliseconds:",
            _table(["", *(f"m = {row['m']}" for row in first)], times),
        ]
    )


def weight_quant_int8(rows: list[Row]) -> str:
    gains = [row["ms"]["exact"] / row["ms"]["fractalmm"] for row in rows]
    over_exact = (
        f"Rounding makes our kernel {statistics.geometric_mean(gains):.1f}x as fast on the geometric mean, "
        f"and {min(gains):.2f}x to {max(gains):.1f}x in single cases."
    )
    return _against_goal(rows, lambda row: row["weight"]) + "\n\n" + over_exact


def all_gather(rows: list[Row]) -> str:
    extra = [row["ms"]["fractalmm, Gloo"] - row["ms"]["fractalmm, MPI"] for row in rows if row["m"] == 1]
    gloo = f"At m = 1, a call over Gloo took {statistics.median(extra):.2f} ms longer than over MPI, at the median."
    return _against_goal(rows, lambda row: f"{row['mode']}, {row['dtype']}") + "\n\n" + gloo


def _described(row: Row) -> str:
    op = row["signature"]
    if "mode" in op:
        words = [f"{op['mode']} AllGather", op["x1"], "ND" * (op["layout"] == "nd")]
    else:
        words = [
            op["weight"],
            op["x"],
            op["group_size"] and f"groups of {op['group_size']}",
            op["offset"] and "offsets",
        ]
    return ", ".join(word for word in (*words, "transposed" * op["transposed"]) if word)


def sweep(rows: list[Row]) -> str:
    edges = (0.5, 0.8, 1, 1.1, 1.25, 1.5)
    ways: list[Callable[[Row], str]] = [
        lambda row: "all",
        lambda row: f"AllGather, ranks: {row['ranks']}" if "mode" in row["signature"] else "weight-quantised",
        lambda row: f"m {next(f'{low} to {high}' for low, high in ((1, 8), (9, 64), (65, 4096)) if row['m'] <= high)}",
        lambda row: f"threads: {row['threads']}",
        lambda row: f"`{row['target']}`",
        lambda row: f"through {row['interface']}",
    ]
    lines = []
    for way in ways:
        for name in sorted(set(map(way, rows)), key=lambda name: (len(name), name)):
            own = [row for row in rows if way(row) == name]
            bins = Counter(bisect_left(edges, row["of goal"]) for row in own)
            met, behind = statistics.fmean(row["of goal"] <= 1 for row in own), sum(row["speedup"] < 1 for row in own)
            lines.append([name, *(str(bins[number]) for number in range(len(edges) + 1)), f"{met:.0%}", str(behind)])
    ranked = sorted(rows, key=lambda row: -row["of goal"])
    worst = [
        [
            *(str(row["case"]), _described(row), row["interface"], "{m} x {k} x {n}".format(**row, **row["signature"])),
            *(f"{row['ranks']} x {row['threads']}", _number(row["ms"]["fractalmm"]), f"{row['speedup']:.2f}x"),
            *(f"{row['of floor']:.0%}", f"{row['of goal']:.2f}"),
        ]
        for place, row in enumerate(ranked)
        if place < 12 or row["speedup"] < 0.95
    ]
    heading = ["case", "", "through", "m x k x n", "ranks x threads", "ms", "speed-up", "floor", "over the goal"]
    return "\n\n".join(
        [
            f"Seed {rows[0]['seed']}. {_summary(rows)} {_against_rounding(rows)}",
            "Cases by their time over the goal's:",
            _table(["", *(f"to {edge}" for edge in edges), "more", "meet it", "behind the peer"], lines),
            "The worst twelve, and any other that is over 5% behind its peer:",
            _table(heading, worst, labels=3),
        ]
    )


def cliffs(rows: list[Row]) -> str:
    worst: dict[str, dict[str, str]] = {}
    for row in sorted(rows, key=lambda row: row["ratio"]):
        text = f"{row['ratio'] - 1:+.0%} at m = {row['m']}"
        worst.setdefault(row["case"], {})[row["change"]] = text if row["of goal"] <= 1 else f"*{text}*"
    cases, changes = (list(dict.fromkeys(row[key] for row in rows)) for key in ("case", "change"))
    summary = (
        f"{sum(row['of goal'] <= 1 for row in rows)} of {len(rows)} comparisons are within 15%. The worst of each:"
    )
    return summary + "\n\n" + _table(["", *changes], [[case, *map(worst[case].__getitem__, changes)] for case in cases])


def values(rows: list[Row]) -> str:
    cells: dict[str, list[str]] = {}
    for row in rows:
        cells.setdefault(row["case"], []).append(f"{row['ratio']:.2f}")
    heading = ["", *dict.fromkeys(f"m = {row['m']}" for row in rows)]
    return _table(heading, [[case, *found] for case, found in cells.items()])


def epilogues(rows: list[Row]) -> str:
    cells: dict[str, list[str]] = {}
    for row in rows:
        cells.setdefault(row["epilogue"], []).append(f"{row['fused']:.2f}, {row['PyTorch']:.2f}")
    heading = ["", *dict.fromkeys(f"k = {row['k']}, m = {row['m']}" for row in rows)]
    return _table(heading, [[name, *found] for name, found in cells.items()])


def experts(rows: list[Row]) -> str:
    cells: dict[str, list[str]] = {}
    for row in rows:
        own = cells.setdefault("x rounded" if row["activations"] else "exact", [])
        own.append(f"{_number(row['ms'])} ms, {row['grouped']:.2f}, {row['loop']:.2f}")
    heading = ["tokens", *dict.fromkeys(str(row["tokens"]) for row in rows)]
    return _table(heading, [[name, *found] for name, found in cells.items()])


def quantizers(rows: list[Row]) -> str:
    cells: dict[str, list[str]] = {}
    for row in rows:
        cells.setdefault(row["case"], []).append(f"{row['us']:.0f} us, {row['speedup']:.0f}x, {row['share']:.0%}")
    heading = ["", *dict.fromkeys(f"{row['m']} x {row['k']}" for row in rows)]
    return _table(heading, [[case, *found] for case, found in cells.items()])


def estimates(rows: list[Row]) -> str:
    cells: dict[str, list[str]] = {}
    for row in rows:
        share = f", {row['share']:.0%}" * (row["m"] > 1)
        cells.setdefault(f"{row['case']}, m = {row['m']}", []).append(f"{_number(row['per cycle'])}{share}")
    heading = ["", *dict.fromkeys(f"`{row['target']}`" for row in rows)]
    return _table(heading, [[case, *found] for case, found in cells.items()])


def loading(rows: list[Row]) -> str:
    cells: dict[str, list[str]] = {}
    for row in rows:
        cells.setdefault(row["step"], []).extend([f"{row['MB/s']:.0f}", f"{row['memory']:.2f}"])
    heading = ["", "MB/s", "memory", "MB/s, ten times", "memory, ten times"]
    return _table(heading, [[step, *found] for step, found in cells.items()])


def slow_link(rows: list[Row]) -> str:
    heading = ["", "m", "Mbit/s", "transfer, ms", "arithmetic, ms", "fused, ms", "over the longer", "speed-up"]
    lines = [
        [f"{row['collective']}, {row['transport']}", str(row["m"]), f"{row['Mbit/s']:.0f}"]
        + [_number(row["ms"][name]) for name in ("transfer", "arithmetic", "fused")]
        + [f"{row[name]:.2f}x" for name in ("over the longer", "speedup")]
        for row in rows
    ]
    return _table(heading, lines)


def tensor_parallel(rows: list[Row]) -> str:
    lines = [
        [
            row["case"],
            *(f"{_number(row[name])} {row['unit']}" for name in ("ours", "peer")),
            f"{row['ours'] / row['peer']:.2f}",
        ]
        for row in rows
    ]
    return _table(["", "ours", "beside", "ratio"], lines)


def traffic(rows: list[Row]) -> str:
    cells: dict[str, dict[int, str]] = {}
    for row in rows:
        own = cells.setdefault(f"{row['case']}, m = {row['m']}", {})
        own[row["ranks"]] = f"{row['messages']}, {row['bytes over the least']:.2f}"
    counts = sorted({row["ranks"] for row in rows})
    return _table(
        ["ranks", *map(str, counts)], [[case, *(own.get(each, "") for each in counts)] for case, own in cells.items()]
    )


def balance(rows: list[Row]) -> str:
    teams = [threads for threads in dict.fromkeys(row["threads"] for row in rows) if threads in (2, 8, 32, 96, 192)]

    def cell(m: int, threads: int) -> str:
        own = [row for row in rows if (row["m"], row["threads"]) == (m, threads)]
        return f"{statistics.fmean(row['over the mean'] <= 1.15 for row in own):.0%}"

    enough = [row["over the mean"] for row in rows if row["enough"]]
    summary = (
        f"{len(enough)} of {len(rows)} cases have work enough, and there the busiest thread has at most "
        f"{max(enough):.2f} times the mean. The share of all cases that are within 1.15:"
    )
    lines = [[f"m = {m}", *(cell(m, threads) for threads in teams)] for m in dict.fromkeys(row["m"] for row in rows)]
    return summary + "\n\n" + _table(["threads", *map(str, teams)], lines)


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
    cases: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        cases.setdefault((row["case"], f"{row['k']} x {row['n']}"), []).append(row)
    behind = {case: statistics.geometric_mean(row["short"] / row["long"] for row in own) for case, own in cases.items()}
    lines = [
        [*case, *(f"{row['short']:.2f} / {row['long']:.2f}" for row in own), f"{behind[case] - 1:+.1%}"]
        for case, own in cases.items()
    ]
    summary = (
        f"The short search is within 3% of the long one on {sum(gap <= 1.03 for gap in behind.values())} of "
        f"{len(cases)} shapes, and at {sum(row['short'] <= 1.03 * row['long'] for row in rows)} of the {len(rows)} "
        f"values of m. Tuning gains over 10% at {sum(min(row['short'], row['long']) < 1 / 1.1 for row in rows)}."
    )
    heading = ["", "k x n", *(f"m = {m}" for m in dict.fromkeys(row["m"] for row in rows)), "short over long"]
    return summary + "\n\n" + _table(heading, lines, labels=2)


def optimisers(rows: list[Row]) -> str:
    limits = [name for name in rows[0] if name.isdigit()]
    lines = [
        [f"{row['case']}, m = {row['m']}", row["optimiser"], f"{row['start']:.0f}", str(row["trials"])]
        + [f"{row[limit]:.2f}" for limit in limits]
        for row in rows
    ]
    return _table(
        ["", "optimiser", "start-up, s", "trials", *(f"best after {limit} s" for limit in limits)], lines, labels=2
    )


def model(rows: list[Row]) -> str:
    names = [name for name in max(rows, key=len) if name != "model"]
    lines = [[row["model"], *(_number(row[name]) if name in row else "" for name in names)] for row in rows]
    return _table(["", *names], lines)


def relax(rows: list[Row]) -> str:
    names = dict.fromkeys(name for row in rows for name in row["ms"])
    lines = [
        [f"{name}, ms", *(_number(row["ms"][name]) if name in row["ms"] else "" for row in rows)] for name in names
    ]
    lines.append(["MetaSchedule's trials", *(str(row["trials"]) for row in rows)])
    lines.append(["speed over the best of dlight and MetaSchedule", *(f"{row['over automatic']:.1f}x" for row in rows)])
    lines.append(["speed over the best of all", *(f"{row['speedup']:.1f}x" for row in rows)])
    return _table([f"{rows[0]['k']} x {rows[0]['n']}", *(f"m = {row['m']}" for row in rows)], lines)


_TABLES = {
    table.__name__: table
    for table in (
        *(sweep, cliffs, values, loading, weight_quant, weight_quant_int8),
        *(epilogues, experts, relax, tensor_parallel, traffic),
        *(balance, estimates, all_gather, quantizers, slow_link, costs, model, tuning, optimisers),
    )
} | {"gradient": values, "whole_model": model}


def rewrite(page: Path, results: Path) -> None:
    """Each table stands between `<!-- name -->` and `<!-- end -->`."""

    def replacement(match: re.Match[str]) -> str:
        path = results / f"{match[1]}.jsonl"
        if not path.exists():
            return match[0]
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        return f"<!-- {match[1]} -->\n{_TABLES[match[1]](rows)}\n<!-- end -->"

    page.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", replacement, page.read_text(), flags=re.DOTALL))
