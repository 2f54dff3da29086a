"""Runs the cases that share their threads and instructions. `python -m` starts it, under mpiexec for collectives."""

import json
from typing import Any

import numpy as np
import torch

import fractalmm as fm
from fractalmm.formats.random import bytes_of, some_columns
from fractalmm.runtime.arrays import as_numpy
from fractalmm.tuning.measure import cold_copies

from ..all_gather import as_a_rank
from ..instructions import held_to_avx2, hold_the_rest
from .cases import Case, draw
from .interfaces import all_gather_call, native_call, weight_quant_call

_CHECKED_COLUMNS = 4
_MOST_BYTES = 4 << 30


def _check(case: Case, y: Any, arguments: list[dict[str, Any]], rank: int = 0) -> None:
    columns = some_columns(case.op.n, _CHECKED_COLUMNS, np.random.default_rng(0))
    case.op.expected(arguments, rank, columns).check(as_numpy("y", y)[:, columns])


def _weight_quant(op: fm.WeightQuantMatmul, case: Case, world: Any) -> dict[str, Any]:
    from ..weight_quant import Field
    from .graphs import compiled_call, relax_call

    arguments, matmuls = op.random_arguments(case.m, np.random.default_rng(0)), 1
    copies = cold_copies(arguments["w"].nbytes)
    if case.interface == "Relax":
        call, arguments["w"] = relax_call(op, arguments, copies)
    elif case.interface == "torch.compile":
        call, matmuls = compiled_call(op, arguments, copies)
    else:
        call = weight_quant_call(op, case.interface, arguments, copies)
    _check(case, call().numpy() if case.interface == "Relax" else call(), [arguments])  # type: ignore[attr-defined]
    return Field(arguments["w"], op.x).race(op, arguments["x"], call, matmuls)


def _experts(op: fm.GroupedMatmul, case: Case, world: Any) -> dict[str, Any]:
    """The peers loop over the experts. So that one bound call serves them, all that have rows have equally many."""
    from ..weight_quant import Field

    rng, busy = np.random.default_rng(0), min(case.m, op.experts)
    arguments = op.random_arguments(busy * (each := case.m // busy), rng)
    arguments["counts"] = rng.permutation([each] * busy + [0] * (op.experts - busy))
    w = arguments["w"]
    call = native_call(op, case.interface, arguments, min(cold_copies(busy * w[0].nbytes), _MOST_BYTES // w.nbytes))
    _check(case, call(), [arguments])
    return Field(w[0], op.x).race(op.each, arguments["x"][:each], call, busy) | {"m": busy * each, "busy": busy}


def _sharded(op: fm.WeightQuantMatmul, case: Case, world: Any) -> dict[str, Any]:
    from .sharded import race

    each = op.random_for_ranks(case.m, world.size, np.random.default_rng(0))
    own = each[world.rank]
    call = native_call(op, case.interface, own, cold_copies(own["w"].nbytes), world)
    _check(case, call(), each, world.rank)
    return race(world, op, own, call)


def _all_gather(op: fm.AllGatherMatmul, case: Case, world: Any) -> dict[str, Any]:
    from ..all_gather import race

    weights = op.random_weights(np.random.default_rng(0))
    each = [op.random_rows(case.m, np.random.default_rng(rank)) | weights for rank in range(world.size)]
    if op.mode == "per_tensor":  # the vendor's interfaces and the peers take it that the ranks agree on this
        each = [own | {"x1_scale": each[0]["x1_scale"]} for own in each]
    own = each[world.rank]
    call = all_gather_call(op, case.interface, own, world, cold_copies(bytes_of(weights)))
    _check(case, call(), each, world.rank)
    return race(world, op, own, {"fractalmm": call})


_RACES: dict[type, Any] = {
    fm.WeightQuantMatmul: _weight_quant,
    fm.GroupedMatmul: _experts,
    fm.AllGatherMatmul: _all_gather,
}


@torch.no_grad()
def _main(folder: str, seed: str, count: str, numbers: str) -> None:
    from ..all_gather import join

    cases, world = draw(int(seed), int(count)), join(folder)
    if held_to_avx2():
        hold_the_rest()
    from ..weight_quant_peers import use_threads

    use_threads(fm.get_num_threads())
    for number in json.loads(numbers):
        case, op = cases[number], cases[number].op
        found = _RACES.get(type(op), _sharded)(op, case, world)
        where = {"threads": fm.get_num_threads(), "ranks": world.size, "target": fm.compile(op).target}
        if world.rank == 0:
            row = {"seed": int(seed), "case": number, **op.record(), "m": case.m, "interface": case.interface}
            print(json.dumps(row | where | found), flush=True)


if __name__ == "__main__":
    as_a_rank(_main)
