"""Estimates for targets that no machine here runs: llvm-mca's cycles for each inner loop, against the peak."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import fractalmm as fm
from fractalmm.operators import Operator
from fractalmm.schedules.defaults import default_schedule
from fractalmm.targets import CPUS

OPERATORS: dict[str, Operator] = {
    "int4, bfloat16 x": fm.WeightQuantMatmul(4096, 4096, "bfloat16", "int4", 128),
    "int8, bfloat16 x": fm.WeightQuantMatmul(4096, 4096, "bfloat16", "int8"),
    "int4, rounded x": fm.WeightQuantMatmul(4096, 4096, "float16", "int4", 128, activations="int8"),
    "per_token int8": fm.AllGatherMatmul(4096, 4096, "int8", mode="per_token"),
}
MODELS = {"x86-64-v4-amx": "sapphirerapids", "aarch64-i8mm": "neoverse-v2", "aarch64-dotprod": "neoverse-v2"}
_PRODUCTS = {"tdpbssd": 16384, "tdpbf16ps": 8192, "smmla": 32, "bfmmla": 16, "sdot": 16, "fmla": 4}
"""In one instruction."""
_TILE_CYCLES = {"tdpbssd": 16, "tdpbf16ps": 16, "tileloadd": 8, "tilestored": 16, "tilezero": 1}
"""llvm-mca has no model of AMX. These are the throughputs in Intel's optimisation manual, for 16 rows."""
_ITERATIONS = 100
_VERSIONS = range(30, 18, -1)


def tool() -> str | None:
    """Earlier versions have neither model."""
    return next(filter(None, (shutil.which(f"llvm-mca-{version}") for version in _VERSIONS)), None)


def _cycles(target: str, instructions: list[str]) -> float:
    options = f"-mtriple={CPUS[target].machine}", f"-mcpu={MODELS[target]}", f"-iterations={_ITERATIONS}"
    text = "\n".join([*instructions, "nop"])
    report = subprocess.run([str(tool()), *options], input=text, capture_output=True, text=True, check=True).stdout
    return int(report.partition("Total Cycles:")[2].split()[0]) / _ITERATIONS


def _named(block: list[str], names: Any) -> list[str]:
    return [line for line in block if line.split()[0] in names]


def _inner_loop(assembly: str, decodes: bool) -> list[str]:
    """Of the basic blocks with the most products, the one that also `decodes`, or one that does not."""
    pieces = re.split(r"(?m)^\.LBB\w+:.*$|^\s(?:j\w+|b\.\w+|b|cbn?z|tbn?z)\s.*$", assembly)
    blocks = [re.findall(r"(?m)^\t([a-z].*)$", piece) for piece in pieces]
    name = next(name for name in _PRODUCTS if re.search(rf"\t{name}\s", assembly))
    blocks = [block for block in blocks if len(_named(block, [name])) > 1]
    return (min if decodes else max)(blocks, key=lambda block: len(_named(block, [name])) / len(block))


def _row(case: str, target: str, m: int) -> dict[str, Any]:
    op = OPERATORS[case]
    tiling = replace(default_schedule(op.computation(), CPUS[target]).tiling_for(m), up_to=0)
    tilings = (replace(tiling, up_to=1), fm.Tiling(0, 1, 1)) if m == 1 else (tiling,)
    assembly = fm.compile(op, target, schedule=fm.Schedule(tilings)).source("asm")
    loop = _inner_loop(assembly.partition("multiply_any:")[0] if m == 1 else assembly, decodes=m == 1)
    multiplying, in_tiles = _named(loop, _PRODUCTS), _named(loop, _TILE_CYCLES)
    cycles, name = _cycles(target, [line for line in loop if line not in in_tiles]), multiplying[0].split()[0]
    if in_tiles:  # the multiplier, the tiles' loads and stores, and the rest each run beside the others
        peak: float = len(multiplying) * _TILE_CYCLES[name]
        cycles = max(cycles, peak, sum(_TILE_CYCLES[line.split()[0]] for line in in_tiles) - peak)
    else:
        peak = _cycles(target, multiplying)
    products = len(_named(loop, [name])) * _PRODUCTS[name]
    rows = getattr(CPUS[target].dot_for(op.computation()), "shape", (1,))[0] if "mmla" in name or in_tiles else 1
    per_cycle = products / cycles / (rows if m == 1 else 1)
    return {"case": case, "target": target, "m": m, "instruction": name, "per cycle": per_cycle, "share": peak / cycles}


def run() -> Iterator[dict[str, Any]]:
    return (_row(*each) for each in product(OPERATORS, MODELS, (1, 512)))
