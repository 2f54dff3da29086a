"""A tuning database: a folder of two JSON-lines files, which only ever grow."""

import dataclasses
import fcntl
import json
import math
import os
import platform
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import checks
from ..errors import ArgumentError, FormatError, TuningWarning
from ..formats.files import PathLike
from ..operators import Operator
from ..packaging.package import operator_from
from ..runtime.communicators.gathering import Gathering
from ..schedules.cuda.tiling import GpuTiling
from ..schedules.settings import Override, Tiling
from ..targets import CPUS, GPUS

VERSION = 1
CHOICES = "choices.jsonl"
TRIALS = "trials.jsonl"
_LONGEST_LINE = 1 << 16


@dataclass(frozen=True)
class Key:
    op: Operator
    target: str
    hardware: str


@dataclass(frozen=True)
class Choice:
    """A change to the default schedule, which was measured to be faster."""

    key: Key
    change: Override | Gathering
    speedup: float


@dataclass(frozen=True)
class Trial:
    key: Key
    m: tuple[int, ...]
    ranks: int
    setting: Any
    """A tiling, or a `Gathering`."""
    default: Any
    """The setting that it was timed against."""
    ratio: float
    """Its time over the default's, or infinity if it failed."""
    error: str | None
    spent: float
    """The seconds of the budget that it took."""


class Database:
    def __init__(self, path: PathLike, create: bool = False) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"database is a {type(path).__name__}, but must be the path of a folder.")
        self.path = Path(path).expanduser().absolute()
        if self.path.exists() and not self.path.is_dir():
            raise FormatError(f"database is {path}, which is a file, but must be the folder that holds {CHOICES}.")
        if create:
            self.path.mkdir(parents=True, exist_ok=True)
            for name in (CHOICES, TRIALS):
                (self.path / name).touch()
        elif not (self.path / CHOICES).exists():
            raise FormatError(f"database is {path}, which has no {CHOICES}. Run tune with it first, or check the path.")

    def identity(self) -> tuple[str, Path]:
        return platform.node(), self.path.resolve()

    def choices(self) -> list[Choice]:
        """Oldest first."""
        return self._read(CHOICES, _choice)

    def trials(self) -> list[Trial]:
        return self._read(TRIALS, _trial)

    def add_choices(self, choices: Iterable[Choice]) -> None:
        def fields(change: Override | Gathering) -> dict[str, Any]:
            if isinstance(change, Gathering):
                return _setting_fields(change)
            return {"rows": [change.first, change.tiling.up_to or None], **_setting_fields(change.tiling)}

        self._append(CHOICES, [_line(c.key, **fields(c.change), speedup=round(c.speedup, 3)) for c in choices])

    def add_trial(self, trial: Trial) -> None:
        outcome = {"error": trial.error} if trial.error else {"ratio": round(trial.ratio, 4)}
        fields = {"m": trial.m, "ranks": trial.ranks, **_setting_fields(trial.setting), **outcome}
        line = _line(trial.key, **fields, default=_setting_fields(trial.default), spent=round(trial.spent, 3))
        self._append(TRIALS, [line])

    def _append(self, name: str, lines: list[str]) -> None:
        with (self.path / name).open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            encoding = json.detect_encoding(file.read(4))
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 2, 0))
            # A line that a kill or a full disk cut short must not swallow the next.
            unfinished = size > 0 and not file.read().rstrip(b"\0").endswith(b"\n")
            with open(file.fileno(), "a", encoding=encoding, closefd=False) as text:
                text.write("\n" * unfinished + "".join(lines))
            os.fsync(file.fileno())

    def _read[Record](self, name: str, parse: Callable[[Key, dict[str, Any]], Record]) -> list[Record]:
        path = self.path / name
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            data = file.read()
        records, skipped = [], defaultdict(list)
        for number, line in enumerate(data.decode(json.detect_encoding(data), "replace").splitlines(), 1):
            try:
                if line.strip():
                    records.append(parse(*_parse(line)))
            except ArgumentError as error:
                skipped[str(error)].append(number)
            except KeyError as error:
                skipped[f"it lacks {error}, or this release does not know that."].append(number)
            except ValueError, TypeError, AttributeError, OverflowError, RecursionError:
                skipped["it is damaged, or not a tuning record."].append(number)
        for reason, numbers in skipped.items():
            more = f" and {len(numbers) - 1} more" * (len(numbers) > 1)
            warnings.warn(f"{path}: skipped line {numbers[0]}{more}: {reason}", TuningWarning, stacklevel=4)
        return records


def _line(key: Key, **fields: Any) -> str:
    head = {"version": VERSION, **key.op.record(), "target": key.target, "hardware": key.hardware}
    return json.dumps(head | fields) + "\n"


def _parse(line: str) -> tuple[Key, dict[str, Any]]:
    fields = json.loads(line[:_LONGEST_LINE])
    if checks.integer("version", fields["version"], 1) > VERSION:
        raise FormatError(f"it has format version {fields['version']}, and this release reads up to {VERSION}.")
    return Key(operator_from(fields), fields["target"], str(fields["hardware"])), fields


def _setting_fields(setting: Any) -> dict[str, Any]:
    fields = {name: value for name, value in dataclasses.asdict(setting).items() if name != "up_to"}
    return {"gathering" if isinstance(setting, Gathering) else "tiling": fields}


def _setting(key: Key, fields: dict[str, Any], up_to: int = 0) -> Any:
    kind: Any = GpuTiling if checks.choice("target", key.target, (*CPUS, *GPUS)) in GPUS else Tiling
    kind, values = (Gathering, fields["gathering"]) if "gathering" in fields else (kind, fields["tiling"])
    if unknown := values.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise FormatError(f"this release has no setting {min(unknown)!r}.")
    return kind(**values) if kind is Gathering else kind(up_to=up_to, **values)


def _choice(key: Key, fields: dict[str, Any]) -> Choice:
    if "gathering" in fields:
        return Choice(key, _setting(key, fields), float(fields["speedup"]))
    first, last = fields["rows"]
    tiling = _setting(key, fields, 0 if last is None else checks.integer("the last number of rows", last, 1))
    return Choice(key, Override(first, tiling), float(fields["speedup"]))


def _trial(key: Key, fields: dict[str, Any]) -> Trial:
    error, spent = fields.get("error"), float(fields["spent"])
    ratio = math.inf if error else float(fields["ratio"])
    if not (ratio > 0 and 0 <= spent < math.inf):
        raise ValueError
    m, ranks = tuple(checks.integer("m", m, 1) for m in fields["m"]), checks.integer("ranks", fields["ranks"], 1)
    return Trial(key, m, ranks, _setting(key, fields), _setting(key, fields["default"]), ratio, error, spent)
