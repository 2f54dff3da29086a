"""Which of a database's choices apply to a kernel."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import CompileError, TuningWarning
from ..operators import Operator
from ..packaging.host import gpu_named, resolve_target, this_machine
from ..runtime.machine import unfit
from ..schedules.cuda.defaults import buildable
from ..schedules.defaults import default_schedule
from ..schedules.settings import Schedule
from ..targets import Cpu, Gpu
from .database import Choice, Key

_IDENTITY = re.compile(r"^(model name|cpu family|model|CPU implementer|CPU part)\s*: *(.*)$", re.MULTILINE)


def _hardware(target: Cpu | Gpu) -> str:
    """The GPU; or the CPU, and the number of threads that kernels now use."""
    if isinstance(target, Gpu):
        return gpu_named().name
    fields = dict(_IDENTITY.findall(Path("/proc/cpuinfo").read_text(errors="replace")))
    name = fields.pop("model name", this_machine().architecture)
    model = ", ".join(f"{field} {value}" for field, value in fields.items())
    return f"{name} ({model}), threads {this_machine().get_num_threads()}"


def _lacking(target: Cpu | Gpu) -> list[str]:
    if isinstance(target, Cpu):
        return this_machine().lacks(target.machine, target.features)
    with suppress(CompileError):
        if gpu_named().runs(target.name):
            return []
    return ["a GPU that runs it"]


def key_here(op: Operator, target: str) -> Key:
    resolved = resolve_target(target)
    if lacking := _lacking(resolved):
        raise unfit("this tuning run", resolved.name, lacking, "Tune on a machine that runs it.")
    return Key(op, resolved.name, _hardware(resolved))


def _tuned_keys(choices: list[Choice], op: Operator, target: Cpu | Gpu) -> list[Key]:
    """Those of the operator that it is tuned like, and then its own. Of each, the oldest comes first."""
    kin = dict.fromkeys((op.tuned_like(isinstance(target, Gpu)), op))
    return [choice.key for each in kin for choice in choices if choice.key.op == each]


def schedule_of(choices: list[Choice], key: Key) -> Schedule:
    matmul, target = key.op.computation(), resolve_target(key.target)
    schedule = default_schedule(matmul, target).with_changes(choice.change for choice in choices if choice.key == key)
    if isinstance(target, Gpu) and key.op.is_tunable:  # a block may need more than it did in the release that tuned it
        return replace(schedule, tilings=tuple(buildable(matmul, target, tiling) for tiling in schedule.tilings))
    return schedule


def schedule_here(choices: list[Choice], op: Operator, target: str) -> Schedule:
    """For a kernel that will run in this process, if it can. What was tuned elsewhere might be slower here."""
    resolved = resolve_target(target)
    if _lacking(resolved):
        return schedule_anywhere(choices, op, resolved)
    tuned = _tuned_keys(choices, op, resolved)
    here = key_here(op, target)
    key = next((each for each in reversed(tuned) if (each.target, each.hardware) == (here.target, here.hardware)), here)
    if tuned and key not in tuned:
        other = f"{tuned[-1].target} on {tuned[-1].hardware}"
        message = f"skipped the tuning of {op}: it is for {other}, and this is {key.target} on {key.hardware}."
        warnings.warn(f"{message} Tune it here too.", TuningWarning, stacklevel=3)
    return schedule_of(choices, key)


def schedule_anywhere(choices: list[Choice], op: Operator, target: Cpu | Gpu) -> Schedule:
    """For a kernel that will run elsewhere: what was found on the hardware that tuned it last."""
    tuned = [key for key in _tuned_keys(choices, op, target) if key.target == target.name]
    if len({key.hardware for key in tuned}) > 1:
        message = f"{op} was tuned for {target.name} on several machines. Skipped all but {tuned[-1].hardware}."
        warnings.warn(f"{message} Keep a database for each.", TuningWarning, stacklevel=3)
    return schedule_of(choices, tuned[-1] if tuned else Key(op, target.name, ""))
