"""Random operators of each kind, on any target and ranks, against the reference, with every array at a guard page."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FP4, HOST_TARGETS, examples, fenced_arguments, require, thorough

import fractalmm as fm
from fractalmm.formats.table import FLOATS, FP8
from fractalmm.operators import WeightQuantGradient
from fractalmm.schedules.space import CpuSpace
from fractalmm.targets import CPUS

SIZES = st.integers(1, 150)
EPILOGUES = [
    {},
    {"epilogue": fm.epilogues.gelu_tanh().formula, "y": "float32"},
    {"epilogue": "a0 + a1 * t0", "operands": ("element float16", "row bfloat16")},
    {"epilogue": "max(t0, a0)", "operands": ("column float32",), "y": "int8"},
]


@st.composite
def weights(draw):
    weight = draw(st.sampled_from(["int4", "int8", FP4, "mxfp4", *FP8]))
    fields = {"k": draw(SIZES), "n": draw(SIZES), "x": draw(st.sampled_from(FLOATS)), "weight": weight}
    if weight != "mxfp4":
        fields |= draw(st.sampled_from([{}, {"group_size": 32}, {"group_size": 96}, {"per_tensor": True}]))
    return fields | {"offset": weight.startswith("int") and draw(st.booleans()), "transposed": draw(st.booleans())}


@st.composite
def layers(draw):
    fields = draw(weights()) | draw(st.sampled_from(EPILOGUES)) | {"bias": draw(st.booleans())}
    return fields | {"activations": "int8" if fields["weight"] not in FP8 and draw(st.booleans()) else None}


def gated(fields):
    return fields | {"n": 32 * (fields["n"] % 3 + 1), "epilogue": fm.epilogues.swiglu().formula, "parts": 2}


OPERATORS = {
    "plain": layers().map(lambda fields: fm.WeightQuantMatmul(**fields)),
    "gated": weights().map(lambda fields: fm.WeightQuantMatmul(**gated(fields))),
    "gradient": weights().map(lambda fields: WeightQuantGradient(**fields)),
    "experts": st.builds(lambda fields, count: fm.GroupedMatmul(**fields, experts=count), layers(), st.integers(1, 9)),
    "gathered": layers().map(lambda fields: fm.AllGatherWeightQuantMatmul(**fields)),
    "sum": st.builds(
        lambda fields, scatter: fm.WeightQuantMatmulReduce(**fields, scatter=scatter), layers(), st.booleans()
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", OPERATORS)
@examples(3)
@given(data=st.data())
def test_it_is_right_and_stays_within_its_arrays(kind, data):
    op, rng = data.draw(OPERATORS[kind]), np.random.default_rng(0)
    kernel = fm.compile(op, require(data.draw(st.sampled_from(HOST_TARGETS))))
    for m in (1, 3, data.draw(st.integers(4, 33)), data.draw(st.integers(34, 300))):
        each = op.random_for_ranks(m, data.draw(st.integers(1, 3)) if op.is_collective() else 1, rng)
        for at_end in (False, True):
            placed = [fenced_arguments(own, at_end) for own in each]
            results = fm.run_local(len(each), lambda comm, placed=placed: op.alone(kernel, placed[comm.rank], comm))
            for rank, y in enumerate(results):
                op.expected(each, rank).check(y)


@pytest.mark.parametrize("seed", [0, *map(thorough, range(1, 60))])
def test_no_tiling_reads_past_the_last_step_of_k(seed):
    """Only the loops' limits keep them within the weight, so each tiling has to get those right."""
    pick, rng = random.Random(seed).choice, np.random.default_rng(seed)
    weight, target = pick(["int4", "int8", FP4, *FP8]), pick([*HOST_TARGETS, *["x86-64-v3"] * len(HOST_TARGETS)])
    fields = {"transposed": pick([False, True]), "activations": None if weight in FP8 else pick([None, "int8"])}
    k = pick(range(1, 170)) * 4 - pick([0, 0, 1])
    op = fm.WeightQuantMatmul(k, pick(range(1, 100)), pick(FLOATS), weight, pick([0, 32, 96]), **fields)
    space = CpuSpace(op.computation(), CPUS[target], m := pick([1, 3, 9, 40]))
    tiling = space.setting({name: pick(values) for name, values in space.axes.items()})
    kernel = fm.compile(op, require(target), schedule=fm.Schedule((tiling,)))
    arguments = op.random_arguments(m, rng)
    op.expected([arguments]).check(op.alone(kernel, fenced_arguments(arguments, at_end=True)))
