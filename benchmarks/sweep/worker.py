"""Runs the cases that share their threads and instructions. `python -m` starts it, under mpiexec for collectives."""

import json
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.formats.random import bytes_of, some_columns
from fractalmm.runtime.arrays import as_numpy
from fractalmm.tuning.measure import cold_copies

from ..all_gather import as_a_rank
from ..instructions import held_to_avx2, hold_the_rest
from .cases import Case, draw
from .interfaces import all_gather_call, weight_quant_call

_CHECKED_COLUMNS = 4


def _check(case: Case, y: Any, arguments: list[dict[str, Any]], rank: int = 0) -> None:
    columns = some_columns(case.op.n, _CHECKED_COLUMNS, np.random.default_rng(0))
    case.op.expected(arguments, rank, columns).check(as_numpy("y", y)[:, columns])


def _weight_quant(op: fm.WeightQuantMatmul, case: Case) -> dict[str, Any]:
    from ..weight_quant import Field

    arguments = op.random_arguments(case.m, np.random.default_rng(0))
    call = weight_quant_call(op, case.interface, arguments, cold_copies(arguments["w"].nbytes))
    _check(case, call(), [arguments])
    return Field(arguments["w"], op.x).race(op, arguments["x"], call)


def _all_gather(op: fm.AllGatherMatmul, case: Case, world: Any) -> dict[str, Any]:
    from ..all_gather import race

    weights = op.random_weights(np.random.default_rng(0))
    each = [op.random_rows(case.m, np.random.default_rng(rank)) | weights for rank in range(world.size)]
    own = each[world.rank]
    call = all_gather_call(op, case.interface, own, world, cold_copies(bytes_of(weights)))
    _check(case, call(), each, world.rank)
    return race(world, op, own, {"fractalmm": call})


def _main(folder: str, seed: str, count: str, numbers: str) -> None:
    from ..all_gather import join

    cases, world = draw(int(seed), int(count)), join(folder)
    if held_to_avx2():
        hold_the_rest()
    from ..weight_quant_peers import use_threads

    use_threads(fm.get_num_threads())
    for number in json.loads(numbers):
        case, op = cases[number], cases[number].op
        found = _weight_quant(op, case) if isinstance(op, fm.WeightQuantMatmul) else _all_gather(op, case, world)
        where = {"threads": fm.get_num_threads(), "ranks": world.size, "target": fm.compile(op).target}
        if world.rank == 0:
            row = {"seed": int(seed), "case": number, **op.record(), "m": case.m, "interface": case.interface}
            print(json.dumps(row | where | found), flush=True)


if __name__ == "__main__":
    as_a_rank(_main)
