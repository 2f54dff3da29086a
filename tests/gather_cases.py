"""Random calls of AllGather + matmul, in any mode. Every rank can build all the ranks' arguments from the seed."""

from dataclasses import dataclass

import numpy as np
from support import FP4, bits

import fractalmm as fm
from fractalmm.formats.random import random_operand
from fractalmm.operators.scaled import MODES, scale_shapes

MODE_TYPES = [(mode, dtype) for mode, dtypes in MODES.items() for dtype in dtypes]


def as_array(packed):
    """The plain array, where NumPy can hold the type."""
    if packed.layout == "nz" or packed.dtype in ("int4", FP4, "hifloat8"):
        return packed
    array = packed.data.view(packed.dtype)
    return array.T if packed.transposed else array


def random_scale(rng, mode, shape):
    if shape is None:
        return None
    return (
        rng.integers(118, 126, shape, np.uint8) if mode == "mx" else (rng.uniform(-1, 1, shape) / 16).astype("float32")
    )


@dataclass
class Case:
    arguments: list[dict]
    """Each rank's."""

    @classmethod
    def random(cls, seed, mode, dtype, ranks, m, k, n, layout="nz", transposed=False, x2=None, bias=None, out=None):
        rng, (first, second) = np.random.default_rng(seed), scale_shapes(mode, m, k, n)
        return cls(
            [
                {
                    "x1": as_array(random_operand(rng, dtype, (m, k), "nd")),
                    "x2": as_array(random_operand(rng, x2 or dtype, (k, n), layout, transposed)),
                    "bias": bias and rng.standard_normal(n).astype(bias),
                    "x1_scale": random_scale(rng, mode, first),
                    "x2_scale": random_scale(rng, mode, second),
                    "out_dtype": out,
                }
                for _ in range(ranks)
            ]
        )

    def check(self, rank, y, gathered):
        own = self.arguments[rank]
        fm.AllGatherMatmul.like(**own).expected(self.arguments, rank).check(y)
        assert type(gathered) is type(own["x1"]) and gathered.dtype == own["x1"].dtype
        assert np.array_equal(stored(gathered), np.concatenate([stored(each["x1"]) for each in self.arguments]))

    def run(self, function=fm.all_gather_matmul):
        results = fm.run_local(len(self.arguments), lambda comm: function(comm=comm, **self.arguments[comm.rank]))
        for rank, result in enumerate(results):
            self.check(rank, *result)
        return results


def stored(operand):
    return operand.data if isinstance(operand, fm.Packed) else bits(operand)
