"""Seeded random cases."""

import math
import random
from dataclasses import dataclass
from typing import Any

import fractalmm as fm
from fractalmm.formats.table import FLOATS, FORMATS, FP4, FP8, round_up
from fractalmm.operators import Operator
from fractalmm.operators.epilogue import HALF_MULTIPLE
from fractalmm.operators.scaled import MODES

_MOST_WEIGHTS = 1 << 26
_MOST_PRODUCTS = 1 << 33
"""These two keep a case to seconds."""
NATIVE_INTERFACES = ("function", "kernel", "export")
_SHARED_INTERFACES = (*NATIVE_INTERFACES, "two-phase", "npu")
INTERFACES = (*_SHARED_INTERFACES, "C", "QuantLinear")
GRAPHS = ("torch.compile", "Relax")
_EPILOGUES: list[dict[str, Any]] = [
    {"epilogue": fm.epilogues.gelu().formula},
    {"epilogue": fm.epilogues.swiglu().formula, "parts": 2},
    {"epilogue": fm.epilogues.residual(None).formula, "operands": ("element float32",)},
]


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


def _sizes(rng: random.Random, carried: bool, experts: int = 1) -> tuple[int, int, int]:
    """Evenly spread in their logarithms. Half of k and n are multiples of 64, and a carrier needs multiples of 8."""
    while True:
        k, n = (round_up(_spread(rng, 64, 32768), rng.choice((64, 8 if carried else 1))) for _ in range(2))
        m = _spread(rng, 1, 4096)
        if experts * k * n <= _MOST_WEIGHTS and m * k * n <= _MOST_PRODUCTS:
            return m, k, n


def _weight_fields(rng: random.Random, is_native: bool = True, can_fuse: bool = True) -> dict[str, Any]:
    """What every operator on a quantised weight has. The vendor's interfaces lack what is only `is_native`."""
    weight = rng.choice(("int4", "int4", "int8", FP4, "mxfp4", *[rng.choice(FP8)] * is_native))
    fields: dict[str, Any] = {"weight": weight, "bias": rng.random() < 0.5, "transposed": rng.random() < 0.5}
    if weight != "mxfp4":
        group = {"group_size": rng.choice((32, 64, 128, 256))}
        fields |= rng.choice((group, group, {}, {"per_tensor": True}))
        fields["offset"] = FORMATS[weight].integer and rng.random() < 0.5
    if is_native and weight not in FP8 and rng.random() < 0.3:
        fields["activations"] = "int8"
    if is_native and can_fuse and rng.random() < 0.3:
        fields |= rng.choice(_EPILOGUES)
    return fields | {"x": rng.choice(FLOATS[:2] + FLOATS)}


def _of_width(n: int, fields: dict[str, Any]) -> int:
    """y's columns, for a weight of about n."""
    return round_up(n // 2, HALF_MULTIPLE) if fields.get("parts") == 2 else n


def _weight_quant(rng: random.Random) -> tuple[Operator, int, str]:
    interface = rng.choice(INTERFACES + GRAPHS)
    fields = _weight_fields(rng, interface not in ("two-phase", "npu"), interface not in ("C", "Relax"))
    if interface not in ("QuantLinear", *GRAPHS) and "epilogue" not in fields and rng.random() < 0.2:
        fields["quant_scale"] = rng.choice(("float32", "uint64"))
    if interface == "two-phase":
        fields["x"] = rng.choice(FLOATS[:2])
    if interface == "Relax":  # the pass quantises for itself, and never by tensor
        fields["per_tensor"] = False
    m, k, n = _sizes(rng, interface == "npu" and fields["weight"] != "int8")
    return fm.WeightQuantMatmul(k, _of_width(n, fields), **fields), m, interface


def _experts(rng: random.Random) -> tuple[Operator, int, str]:
    fields, experts = _weight_fields(rng), rng.choice((4, 8, 32, 128))
    m, k, n = _sizes(rng, False, experts)
    return fm.GroupedMatmul(k, _of_width(n, fields), experts=experts, **fields), m, rng.choice(NATIVE_INTERFACES)


def _sharded(rng: random.Random) -> tuple[Operator, int, str]:
    (m, k, n), fields = _sizes(rng, False), _weight_fields(rng, can_fuse=False)
    if rng.random() < 1 / 3:
        op: Operator = fm.AllGatherWeightQuantMatmul(k, n, **fields)
    else:
        op = fm.WeightQuantMatmulReduce(k, n, scatter=rng.random() < 0.5, **fields)
    return op, m, rng.choice(NATIVE_INTERFACES)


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
    """A third are collectives, a ninth have experts, and a quarter are held to AVX2."""
    rng = random.Random(seed)
    kinds = (*[_weight_quant] * 5, _experts, _all_gather, _all_gather, _sharded)
    return [Case(*rng.choice(kinds)(rng), rng.random() < 0.5, rng.random() < 0.25) for _ in range(count)]
