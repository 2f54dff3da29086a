"""Seeded random cases."""

import math
import random
from dataclasses import dataclass
from typing import Any

import fractalmm as fm
from fractalmm.formats.table import FLOATS, FORMATS, FP4, FP8, round_up
from fractalmm.operators import Operator
from fractalmm.operators.scaled import MODES

_MOST_WEIGHTS = 1 << 26
_MOST_PRODUCTS = 1 << 33
"""These two keep a case to seconds."""
_SHARED_INTERFACES = ("function", "kernel", "export", "two-phase", "npu")
INTERFACES = (*_SHARED_INTERFACES, "C", "QuantLinear")


@dataclass(frozen=True)
class Case:
    op: Operator
    m: int
    """On each rank."""
    interface: str
    all_threads: bool
    """One rank has them all. Otherwise there is one thread, and a collective has two such ranks."""
    avx2: bool


def _spread(rng: random.Random, least: int, most: int) -> int:
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def _sizes(rng: random.Random, carried: bool) -> tuple[int, int, int]:
    """Evenly spread in their logarithms. Half of k and n are multiples of 64, and a carrier needs multiples of 8."""
    while True:
        k, n = (round_up(_spread(rng, 64, 32768), rng.choice((64, 8 if carried else 1))) for _ in range(2))
        m = _spread(rng, 1, 4096)
        if k * n <= _MOST_WEIGHTS and m * k * n <= _MOST_PRODUCTS:
            return m, k, n


def _weight_quant(rng: random.Random) -> tuple[Operator, int, str]:
    interface = rng.choice(INTERFACES)
    weight, fields = rng.choice(("int4", "int8", FP4, "mxfp4")), dict[str, Any]()
    if weight != "mxfp4":
        group = {"group_size": rng.choice((32, 64, 128, 256))}
        fields = rng.choice((group, group, {}, {"per_tensor": True})) | {"offset": weight != FP4 and rng.random() < 0.5}
    if interface != "QuantLinear" and rng.random() < 0.2:
        fields["quant_scale"] = rng.choice(("float32", "uint64"))
    x = rng.choice(FLOATS[:2] * 2 if interface == "two-phase" else FLOATS[:2] + FLOATS)
    m, k, n = _sizes(rng, interface == "npu" and weight != "int8")
    bias, transposed = rng.random() < 0.5, rng.random() < 0.5
    return fm.WeightQuantMatmul(k, n, x, weight, bias=bias, transposed=transposed, **fields), m, interface


def _all_gather(rng: random.Random) -> tuple[Operator, int, str]:
    interface, mode = rng.choice(_SHARED_INTERFACES), rng.choice(list(MODES))
    x1 = rng.choice(MODES[mode])
    m, k, n = _sizes(rng, interface == "npu" and FORMATS[x1].bits == 4)
    op = fm.AllGatherMatmul(
        k,
        n,
        x1,
        rng.choice(FP8) if x1 in FP8 else x1,
        mode,
        out=x1 if mode == "plain" else rng.choice(FLOATS),
        bias=rng.random() < 0.5,
        layout=rng.choice(("nz", "nd")),
        transposed=rng.random() < 0.5,
        packed_scale=FORMATS[x1].integer and rng.random() < 0.25,
        scale_transposed=mode == "mx" and rng.random() < 0.5,
    )
    return op, m, interface


def draw(seed: int, count: int) -> list[Case]:
    """A third are collectives, and a quarter are held to AVX2."""
    rng = random.Random(seed)
    kinds = (_weight_quant, _weight_quant, _all_gather)
    return [Case(*rng.choice(kinds)(rng), rng.random() < 0.5, rng.random() < 0.25) for _ in range(count)]
