"""AllGather with a `QuantizedWeight`, and cutting one among ranks."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, E8M0, FP4, bits, random_weight, thorough

import fractalmm as fm
from benchmarks.gpu.on_device.from_c import CFunction
from fractalmm import verification
from fractalmm.runtime.communicators.channel import channel_for
from fractalmm.runtime.communicators.local import only_rank

OP = fm.AllGatherWeightQuantMatmul(
    200, 40, "bfloat16", "int4", 64, offset=True, bias=True, order=True,
    epilogue="a0 + a1 * t0", operands=["element bfloat16", "column float32"],
)  # fmt: skip


@pytest.mark.parametrize("activations", [None, thorough("int8")])
def test_it_has_the_bits_of_the_matmul_on_the_gathered_rows(activations):
    op, rng = replace(OP, activations=activations), np.random.default_rng(0)
    for m in (1, 70, 70):
        whole = op.random_rows(3 * m, rng)
        weights, options = (
            [op.random_weights(rng) for _ in range(3)],
            {"epilogue": whole["epilogue"], "activations": activations},
        )

        def rank(comm, whole=whole, weights=weights, options=options):
            own = weights[comm.rank]
            return fm.all_gather_matmul(np.split(whole["x"], 3)[comm.rank], own["w"], comm, own["bias"], **options)

        for own, (y, gathered) in zip(weights, fm.run_local(3, rank), strict=True):
            assert np.array_equal(bits(y), bits(fm.weight_quant_matmul(whole["x"], own["w"], own["bias"], **options)))
            assert np.array_equal(gathered, whole["x"])


def test_rows_that_are_not_asked_for_travel_as_int8():
    op, rng = fm.WeightQuantMatmul(1000, 40, "bfloat16", "int4", 128, offset=True), np.random.default_rng(0)
    w, x = op.random_weights(rng)["w"], rng.standard_normal((210, 1000)).astype(BF16)
    x[3, 5], x[4], x[5] = np.nan, 0, x[5] * 2.0**100

    def rank(comm):
        y, _ = fm.all_gather_matmul(np.split(x, comm.size)[comm.rank], w, comm, gather_out=False, activations="int8")
        return y, channel_for(comm).sent()[1]

    (alone, _), (y, sent) = fm.run_local(1, rank)[0], fm.run_local(3, rank)[0]
    fm.reference.weight_quant_matmul(x, w, activations="int8").check(y)
    assert np.array_equal(bits(y), bits(alone)) and sent < 0.54 * 2 * x.nbytes / 3
    kernel = fm.compile(fm.AllGatherWeightQuantMatmul.like(x, w, activations="int8", gather_out=False))
    with pytest.raises(fm.ArgumentError, match="Pass gather_out=False"):
        kernel(x, w, only_rank())


@pytest.mark.thorough
def test_an_export_on_two_ranks_on_a_gpu_and_from_c(tmp_path, gpu):
    package = fm.load(fm.export({"run": OP}, tmp_path / "kernels", ["portable", "cuda:sm_80"]))
    for where in (None, "cuda"):
        verification.verify(OP, package.run, where)
    CFunction(tmp_path / "kernels", OP).verify(3)


def test_one_ranks_mistake_is_raised_on_all():
    w, x = random_weight(np.random.default_rng(0), "int8", 64, 16), np.ones((2, 64), BF16)
    for wrong, message in [
        ({"epilogue": fm.epilogues.residual(x[:, :16])}, r"does not broadcast to y's \(4, 16\)"),
        ({"x2_scale": np.ones(1, np.float32)}, "takes neither x1_scale nor x2_scale"),
    ]:

        def rank(comm, wrong=wrong, message=message):
            with pytest.raises(fm.ArgumentError, match=message):
                fm.all_gather_matmul(x, w, comm, **wrong if comm.rank else {})

        fm.run_local(2, rank)
    with pytest.raises(fm.ArgumentError, match="need x2 to be a QuantizedWeight"):
        fm.all_gather_matmul(x, x.T, only_rank(), epilogue=fm.epilogues.relu())


def by_blocks(rng, k, n):
    plain = random_weight(rng, "float8_e4m3fn", k, n)
    return fm.QuantizedWeight(plain.packed, rng.random((-(-k // 32), -(-n // 32)), np.float32), group_size=32)


WEIGHTS = [
    lambda rng, k, n: random_weight(rng, "int4", k, n, 32, offset="float16", transposed=True),
    lambda rng, k, n: random_weight(rng, "int8", k, n),
    lambda rng, k, n: random_weight(rng, "int4", k, n, per_tensor=True),
    lambda rng, k, n: random_weight(rng, "int8", k, n, 512),
    lambda rng, k, n: random_weight(rng, FP4, k, n, 32, E8M0),
    lambda rng, k, n: random_weight(rng, "int4", k, n, 64),
    by_blocks,
]


@given(st.sampled_from(WEIGHTS), st.integers(257, 430), st.integers(257, 430), st.integers(1, 5), st.integers(0, 1))
def test_shards_have_the_weights_own_values(make, k, n, ranks, axis):
    w = make(np.random.default_rng(0), k, n)
    shards = [w.shard(rank, ranks, axis).dequantize() for rank in range(ranks)]
    assert np.array_equal(np.concatenate(shards, axis), w.dequantize())
    sizes = [shard.shape[axis] for shard in shards]
    assert sizes == [len(range(w.shape[axis])[w.share(rank, ranks, axis)]) for rank in range(ranks)]
    assert max(sizes) - min(sizes) < 2 * (64 if w.group_size == 64 else 32)


def test_each_rank_needs_a_group_of_its_own():
    with pytest.raises(fm.ArgumentError, match="ranks is 4, but the weight has only 3 groups of 64 rows"):
        random_weight(np.random.default_rng(0), "int4", 129, 16, 64).shard(0, 4, 0)


@given(st.sampled_from(WEIGHTS), st.integers(0, 1), st.integers(0, 5), st.integers(1, 100))
def test_a_part_may_start_within_a_group_or_a_block(make, axis, start, size):
    w, part = make(np.random.default_rng(0), 300, 300), slice(32 * start + 7 * axis, 32 * start + 7 + size)
    assert np.array_equal(w.part(part, axis).dequantize(), w.dequantize()[(slice(None),) * axis + (part,)])


@pytest.mark.parametrize("make", WEIGHTS)
def test_paired_columns_stay_paired(make):
    w = make(np.random.default_rng(0), 70, 256)
    assert np.array_equal(w.part(slice(32, 96), parts=2).dequantize(), w.dequantize()[:, np.r_[32:96, 160:224]])
    for share in (slice(0, 129), slice(0, 64, 2), slice(5, 5), 3):
        with pytest.raises(fm.ArgumentError, match="must be a slice of some of 128"):
            w.part(share, parts=2)


def test_act_order_is_cut_where_it_can_be():
    rng = np.random.default_rng(0)
    w = random_weight(rng, "int4", 128, 20, 32)
    local, mixed = (
        fm.QuantizedWeight(w.packed, w.scale, None, 32, order)
        for order in (np.r_[rng.permutation(64), 64 + rng.permutation(64)], rng.permutation(128))
    )
    assert np.array_equal(mixed.shard(1, 2).dequantize(), mixed.dequantize()[:, 10:])
    assert np.array_equal(local.shard(1, 2, axis=0).dequantize(), local.dequantize()[64:])
    with pytest.raises(fm.ArgumentError, match="act-order"):
        mixed.shard(1, 2, axis=0)
    with pytest.raises(fm.ArgumentError, match="only 4 groups of 32 rows"):
        w.shard(0, 5, axis=0)
