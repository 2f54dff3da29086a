"""What can be told of the GPU kernels with nvcc alone: their registers, their main loops, and how they fill a GPU."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import fractalmm as fm
from fractalmm.schedules.cuda.estimate import typical_launch
from fractalmm.schedules.cuda.tiling import Plan
from fractalmm.targets import GPUS

from .pack import TIMED


@dataclass(frozen=True)
class Function:
    registers: int
    stack_bytes: int
    instructions: dict[int, str]
    """By address."""

    def having(self, pattern: str) -> list[int]:
        return [address for address, text in self.instructions.items() if re.search(pattern, text)]

    @property
    def main_loop(self) -> list[str]:
        """The shortest loop around its first product. Where it takes one of two arms, only the shorter counts."""
        first = self.having(r"MMA\.")[0]
        jumps = {at: int(self.instructions[at].split()[-1], 16) for at in self.having(r"\bBRA\b.*0x")}
        loop = min((range(to, at + 1) for at, to in jumps.items() if to <= first < at), key=len)
        skipped = list[range]()
        for at in self.having(r"^BRA\b"):  # one arm ends by jumping over the other
            if loop.start < at < jumps[at] < loop.stop:
                start = max(to for to in jumps.values() if to <= at)
                skipped.append(max(range(start, at + 1), range(at + 1, jumps[at]), key=len))
        return [text for at, text in self.instructions.items() if at in loop and not any(at in arm for arm in skipped)]


def functions_in(sass: str) -> dict[str, Function]:
    code = dict(re.findall(r"Function : (\w+)\n(.*?)\.{10}", sass, re.DOTALL))
    return {
        name: Function(
            int(registers),
            int(stack),
            {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *;", code[name])},
        )
        for name, registers, stack in re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", sass)
    }


def rows(target: str = "cuda:sm_90a") -> Iterator[dict[str, Any]]:
    """One for each matmul that the bundle times."""
    gpu = GPUS[target]
    for name, (op, heights) in TIMED.items():
        if isinstance(op, fm.QuantizeX1):
            continue
        kernel = fm.compile(op, target)
        functions = functions_in(kernel.source("sass"))
        for m in heights:
            plan = Plan(op.computation(), gpu, tiling := kernel.schedule.tiling_for(m))
            own = {job: functions.get(f"{job}_{tiling.up_to or 'any'}") for job in ("prepare", "multiply", "finish")}
            assert own["multiply"]
            loop = len(own["multiply"].main_loop) // plan.chunks_in_a_turn
            yield {
                "case": name,
                "m": m,
                "launches": sum(function is not None for function in own.values()),
                "slots filled": round(typical_launch(plan, m).filled, 2),
                "stack bytes": own["multiply"].stack_bytes,
                "instructions in the loop": loop,
                "for each weight": round(loop / (plan.depth * plan.tile.columns / 32), 2),
            }
