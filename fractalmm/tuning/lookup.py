"""Which of a database's choices apply to a kernel."""

import re
import warnings
from pathlib import Path
from typing import Any

from ..compiler import get_num_threads, this_machine
from ..errors import TuningWarning
from ..ir.operators import describe
from ..runtime.machine import unfit
from ..schedules.defaults import default_schedule
from ..schedules.settings import Schedule
from ..signatures import Operator
from ..targets import resolve
from .database import Choice, Key

_IDENTITY = re.compile(r"^(model name|cpu family|model|CPU implementer|CPU part)\s*: *(.*)$", re.MULTILINE)


def hardware() -> str:
    """The CPU, and the number of threads that kernels now use."""
    fields = dict(_IDENTITY.findall(Path("/proc/cpuinfo").read_text(errors="replace")))
    name = fields.pop("model name", this_machine().architecture)
    return f"{name} ({', '.join(f'{field} {value}' for field, value in fields.items())}), threads {get_num_threads()}"


def _lacking(target: Any) -> list[str]:
    return this_machine().lacks(target.machine, target.features)


def key_here(op: Operator, target: str) -> Key:
    resolved = resolve(target, this_machine().features)
    if lacking := _lacking(resolved):
        raise unfit("this tuning run", resolved.name, lacking, "Tune on a machine that runs it.")
    return Key(op, resolved.name, hardware())


def schedule_of(choices: list[Choice], key: Key) -> Schedule:
    default = default_schedule(describe(key.op), resolve(key.target, this_machine().features))
    return default.with_changes(choice.change for choice in choices if choice.key == key)


def schedule_here(choices: list[Choice], op: Operator, target: str) -> Schedule:
    """For a kernel that will run in this process, if it can. What was tuned elsewhere might be slower here."""
    resolved = resolve(target, this_machine().features)
    if _lacking(resolved):
        return schedule_anywhere(choices, op, resolved)
    key, tuned = key_here(op, target), [choice.key for choice in choices if choice.key.op == op]
    if tuned and key not in tuned:
        other = f"{tuned[-1].target} on {tuned[-1].hardware}"
        message = f"skipped the tuning of {op}: it is for {other}, and this is {key.target} on {key.hardware}."
        warnings.warn(f"{message} Tune it here too.", TuningWarning, stacklevel=3)
    return schedule_of(choices, key)


def schedule_anywhere(choices: list[Choice], op: Operator, target: Any) -> Schedule:
    """For a kernel that will run elsewhere: what was found on the hardware that tuned it last."""
    tuned = [choice.key for choice in choices if (choice.key.op, choice.key.target) == (op, target.name)]
    if len(set(tuned)) > 1:
        message = f"{op} was tuned for {target.name} on several machines. Skipped all but {tuned[-1].hardware}."
        warnings.warn(f"{message} Keep a database for each.", TuningWarning, stacklevel=3)
    return schedule_of(choices, tuned[-1] if tuned else Key(op, target.name, ""))
