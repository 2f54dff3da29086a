"""What each CPU or GPU offers: its features, its tensor intrinsics and its compiler flags."""

import platform
from collections.abc import Sequence, Set

from .. import checks, ir  # noqa: F401  (ir must be the first to import TVM)
from ..errors import ArgumentError
from . import amx, arm, i8mm, x86
from .cpu import Cpu
from .cuda import GPUS, Gpu

PORTABLE = Cpu("portable", machine=platform.machine(), model="generic")
"""Vectors of LLVM's own, which it lowers to whatever the baseline of this machine's architecture has."""

CPUS = {cpu.name: cpu for cpu in (amx.AMX, *x86.TARGETS, i8mm.I8MM, *arm.TARGETS, PORTABLE)}
"""Best first."""
NAMES = ("cpu", *CPUS, "cuda", *GPUS)


def runnable(features: Set[str]) -> list[Cpu]:
    """The targets that a CPU of this machine's architecture with these features can run, best first."""
    return [cpu for cpu in CPUS.values() if cpu.machine == PORTABLE.machine and features >= set(cpu.features)]


def resolve(target: str, features: Set[str]) -> Cpu:
    checks.choice("target", target, NAMES)
    return runnable(features)[0] if target == "cpu" else CPUS[target]


def for_export(targets: Sequence[str]) -> list[Cpu | Gpu]:
    """The named targets, best first. "cpu" is all those of this machine's architecture, or else the portable one."""
    if not targets:
        raise ArgumentError("targets is empty, but must name at least one. Use ['cpu'].")
    names = {checks.choice("target", target, NAMES) for target in targets}
    if "cpu" in names:
        native = [cpu.name for cpu in CPUS.values() if cpu.machine == PORTABLE.machine]
        names.update(native[:-1] or native)
    if "cuda" in names:
        names.add("cuda:sm_90a")
    if "cuda:sm_90a" in names and ("cuda" in names or "cuda:sm_90" not in names):
        names.add("cuda:sm_80")  # it runs on every later GPU, and stands in if the other fails its check
    every: dict[str, Cpu | Gpu] = {**CPUS, **GPUS}
    return [target for name, target in every.items() if name in names]
