"""The sums across ranks: `matmul_reduce_scatter` and `matmul_all_reduce`."""

import threading
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from gather_cases import MODE_TYPES
from support import BF16, bits, fenced, random_weight, thorough

import fractalmm as fm
from benchmarks.gpu.on_device.from_c import CFunction
from fractalmm import verification
from fractalmm.runtime.communicators.channel import channel_for
from fractalmm.runtime.communicators.transport import Link
from fractalmm.schedules.settings import Schedule

OP = fm.WeightQuantMatmulReduce(
    200, 1100, "bfloat16", "int4", 64, offset=True, bias=True,
    epilogue="a0 + a1 * t0 + a2", operands=["element bfloat16", "column float32", "row float32"],
)  # fmt: skip
PLAIN = fm.WeightQuantMatmulReduce(64, 2048, "bfloat16", "int8")
FUNCTIONS = {False: fm.matmul_all_reduce, True: fm.matmul_reduce_scatter}


def on_ranks(op, kernel, each):
    return fm.run_local(len(each), lambda comm: op.on_rank(kernel, each[comm.rank], comm))


@pytest.mark.parametrize("declining", [0, 1])
def test_a_rank_that_declines_overlap_says_so_before_it_multiplies(declining, monkeypatch):
    """Its part would fit in its first message, but the other rank could not start until that came."""
    op, own = replace(OP, n=16, scatter=True), threading.local()
    kernel, each = fm.compile(op), op.random_for_ranks(128, 2, np.random.default_rng(0))
    monkeypatch.setattr(Link, "overlaps", lambda link: own.rank != declining)

    def rank(comm):
        own.rank = comm.rank
        op.expected(each, comm.rank).check(op.on_rank(kernel, each[comm.rank], comm))
        return channel_for(comm).last_call()[0], channel_for(comm).sent()[0]

    assert fm.run_local(2, rank) == [(0, 2)] * 2


@pytest.mark.parametrize("scatter", [False, True])
def test_any_rows_on_any_ranks_have_the_same_bits_in_any_chunks(scatter):
    op = replace(OP, scatter=scatter)
    whole = fm.compile(op)
    chunked = fm.compile(op, schedule=Schedule(whole.schedule.tilings, fm.Gathering(1, 1, 3)))
    # One step, shared rows, whole rows, and shares of unequal size.
    for ranks, m in ((1, 3), (2, 0), (2, 1), (3, 7), (2, 17), (7, 3), (16, 1), (5, 23), (4, 70)):
        each = op.random_for_ranks(m, ranks, np.random.default_rng(m))
        results = [on_ranks(op, kernel, each) for kernel in (whole, whole, chunked)]
        for rank, (y, *others) in enumerate(zip(*results, strict=True)):
            op.expected(each, rank).check(y)
            assert all(np.array_equal(bits(y), bits(other)) for other in others)
            assert scatter or np.array_equal(bits(y), bits(results[0][0]))


@pytest.mark.parametrize("scatter", [False, True])
def test_parts_are_added_in_float32_in_order_of_rank_with_one_bias(scatter):
    rng, ranks = np.random.default_rng(0), 3
    w, bias = random_weight(rng, "int8", 192, 2048), rng.standard_normal(2048).astype(BF16)
    x = (rng.standard_normal((2, 6, 192)) * 10.0 ** rng.integers(-3, 3, 192)).astype(BF16).reshape(6, 2, 192)
    own = [(x[..., w.share(rank, ranks, 0)].copy(), w.shard(rank, ranks, 0)) for rank in range(ranks)]
    parts = [fm.weight_quant_matmul(*pair, out_dtype="float32") for pair in own]
    expected = (reduce(np.add, parts) + bias.astype("f")).astype(BF16)
    for _ in range(2):  # the second call is cached
        found = fm.run_local(ranks, lambda comm: FUNCTIONS[scatter](*own[comm.rank], comm, bias))
        assert np.array_equal(bits(np.concatenate(found) if scatter else found[1]), bits(expected))


@pytest.mark.parametrize(
    ("mode", "dtype"), [pair if pair[1] in ("int4", "float8_e5m2") else thorough(*pair) for pair in MODE_TYPES][::-1]
)
def test_scaled_modes_add_the_bias_after_their_scales(mode, dtype):
    op = fm.MatmulReduce(300, 145, dtype, mode=mode, bias=True, scatter=mode != "per_block")
    each = op.random_for_ranks(131, 3, np.random.default_rng(0))
    for rank, y in enumerate(fm.run_local(3, lambda comm: FUNCTIONS[op.scatter](**each[comm.rank], comm=comm))):
        op.expected(each, rank).check(y)


def test_ranks_may_have_different_depths_and_modes():
    rng = np.random.default_rng(0)
    x, weights = np.ones((2, 64), BF16), [random_weight(rng, "int8", 64, 2048), np.ones((3, 2048), BF16)]
    y = fm.run_local(2, lambda comm: fm.matmul_all_reduce(x[:, : (64, 3)[comm.rank]], weights[comm.rank], comm))[0]
    assert np.array_equal(y, (fm.weight_quant_matmul(x, weights[0], out_dtype="float32") + 3).astype(BF16))


def test_an_export_on_two_ranks_on_a_gpu_and_from_c(tmp_path, gpu):
    op = replace(OP, n=41, scatter=True)
    package = fm.load(fm.export({"run": op}, tmp_path / "kernels", ["portable", "cuda:sm_80"]))
    for where in (None, "cuda"):
        verification.verify(op, package.run, where)
    CFunction(tmp_path / "kernels", op).verify(3)


def test_nothing_is_read_past_an_operand():
    each = OP.random_for_ranks(1, 16, np.random.default_rng(0))
    for own in each:
        own["bias"] = fenced(own["bias"])
        own["epilogue"] = replace(own["epilogue"], operands=tuple(map(fenced, own["epilogue"].operands)))
    OP.expected(each).check(on_ranks(OP, fm.compile(OP), each)[0])


X, W = np.ones((4, 64), BF16), random_weight(np.random.default_rng(0), "int8", 64, 2048)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x1": X[:3]}, "m is 4 on ranks 0, 2 but 3 on rank 1"),
        ({"x1": X.repeat(100, 0)}, "m is 4 on ranks 0, 2 but 400 on rank 1"),
        ({"bias": np.ones(2048, BF16)}, "the bias is absent on ranks 0, 2 but given on rank 1"),
        ({"function": fm.all_gather_matmul}, "the call is matmul_reduce_scatter on ranks 0, 2 but all_gather_matmul"),
        ({"function": fm.matmul_all_reduce}, "but matmul_all_reduce on rank 1"),
        ({"x1": X.reshape(2, 2, 64)}, "3 ranks cannot share evenly"),
        ({"x1": X[0]}, "Give it an axis of rows"),
        ({"epilogue": fm.epilogues.swiglu()}, "takes a single total"),
        ({"x2": X.T, "activations": "int8"}, "activations needs x2 to be a QuantizedWeight"),
    ],
)
def test_one_ranks_mistake_is_raised_on_all_and_they_can_go_on(changes, message):
    def rank(comm):
        first = fm.matmul_reduce_scatter(X, W, comm)
        given = {"x1": X, "x2": W, "comm": comm, "function": fm.matmul_reduce_scatter} | (
            (comm.rank == 1 and changes) or {}
        )
        with pytest.raises(fm.ArgumentError, match=message):
            given.pop("function")(**given)
        assert np.array_equal(fm.matmul_reduce_scatter(X, W, comm), first)

    fm.run_local(3, rank)


@pytest.mark.parametrize("m", [1, 400])
def test_a_stalled_rank_is_named_on_every_other(m):
    others_are_done, x = threading.Barrier(3), X[:1].repeat(m, 0)

    def rank(comm):
        fm.matmul_reduce_scatter(X, W, comm)
        if comm.rank != 1:
            with pytest.raises(fm.CollectiveError, match="gave up: rank 1 did not answer within 1 s"):
                fm.matmul_reduce_scatter(x, W, comm, timeout=1)
        others_are_done.wait(60)

    fm.run_local(3, rank)


def test_two_threads_cannot_share_a_communicator():
    def rank(comm):
        if comm.rank == 0:
            outcomes, calling = [], lambda: fm.matmul_all_reduce(X, W, comm, timeout=5)

            def attempt():
                with pytest.raises(fm.CollectiveError if outcomes else Exception) as caught:
                    calling()
                outcomes.append(str(caught.value))
                refused.set()

            threads = [threading.Thread(target=attempt) for _ in range(2)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            return outcomes[0]
        return refused.wait(60)

    refused = threading.Event()
    assert "comm is in use by another call" in fm.run_local(2, rank)[0]


@pytest.mark.parametrize("ranks", [2, 8, thorough(64)])
@pytest.mark.parametrize("scatter", [False, True])
def test_messages_and_bytes_grow_as_the_collective_needs(ranks, scatter):
    op = replace(PLAIN, scatter=scatter)
    kernel = fm.compile(op)
    for m in (1, ranks, 16 * ranks):
        given = op.random_arguments(m, np.random.default_rng(0))

        def rank(comm, given=given):
            op.on_rank(kernel, given, comm)
            return channel_for(comm).sent()

        messages, sent = np.max(fm.run_local(ranks, rank), 0)
        assert messages <= (2 if scatter else 3) * (ranks - 1)
        assert sent <= max((4 if scatter else 6) * m * op.n, 64 << 10) + 32 * ranks
