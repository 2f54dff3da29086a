"""Tuning reports as a picture."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from .. import checks
from ..formats.files import PathLike, replacing

if TYPE_CHECKING:
    from .report import Report

_BAR = 0.4


def check_path(path: PathLike) -> Path:
    suffixes = tuple(f".{name}" for name in FigureCanvasBase.get_supported_filetypes())
    checks.choice("the picture's suffix", Path(path).suffix.lower(), suffixes)
    return Path(path).expanduser()


def draw(reports: Mapping[str, Report], path: Path) -> None:
    figure = Figure(figsize=(11, 3.6 * len(reports)), layout="constrained")
    for (name, report), (left, right) in zip(
        reports.items(), figure.subplots(len(reports), 2, squeeze=False), strict=True
    ):
        _times(left, report)
        left.set_title(f"{name} on {report.target}")
        for m, history in report.history.items():
            right.step(*zip(*history, strict=True), where="post", label=f"m = {m}")
        right.set(title=f"{report.trials} trials", xlabel="seconds of search", ylabel="best time over the default's")
        right.legend()
    with replacing(path) as staged:
        figure.savefig(staged)


def _times(axes: Any, report: Report) -> None:
    places, floors = np.arange(len(report.timings)), np.array([timing.floor for timing in report.timings])
    for name, shift, colour in (("default", -_BAR / 2, "0.7"), ("tuned", _BAR / 2, "C0")):
        seconds = np.array([getattr(timing, name) for timing in report.timings])
        bars = axes.bar(places + shift, 100 * floors / seconds, _BAR, label=name, color=colour)
        axes.bar_label(bars, [f"{1e3 * each:.3g} ms" for each in seconds], fontsize=8)
    axes.set_xticks(places, [f"m = {timing.m}" for timing in report.timings])
    axes.set(ylabel="share of the floor reached, %", ylim=(0, max(axes.get_ylim()[1], 100) * 1.15))
    axes.legend(loc="upper left", ncols=2)
