"""Bad arguments, and ranks that disagree, leave or stall."""

import gc
import itertools
import threading
import weakref
from contextlib import suppress

import numpy as np
import pytest
from support import BF16, FP4, thorough

import fractalmm as fm
from fractalmm.runtime.communicators.local import LocalRank

X1, X2 = np.ones((4, 256), "float16"), np.ones((256, 64), "float16")
FP8 = {"x1": X1.astype("float8_e4m3fn"), "x2": X2.astype("float8_e4m3fn")}
INT8 = {"x1": X1.astype("int8"), "x2": X2.astype("int8"), "x2_scale": np.ones(64, "float32")}
ONE = np.ones(1, "float32")


@pytest.fixture(autouse=True)
def compiled():
    """So that no short timeout here includes a compilation."""
    fm.run_local(1, lambda comm: fm.all_gather_matmul(X1, X2, comm))


def errors_when_rank_1_passes(changes, common=None):
    def rank(comm):
        with pytest.raises(fm.ArgumentError) as caught:
            fm.all_gather_matmul(
                **{"x1": X1, "x2": X2, "comm": comm, **(common or {}), **(changes if comm.rank == 1 else {})}
            )
        assert (fm.all_gather_matmul(X1, X2, comm)[0] == 256).all()
        return caught.value

    return fm.run_local(3, rank)


@pytest.mark.parametrize(
    ("changes", "common", "message"),
    [
        ({"x1": np.ones((5, 256), "float16")}, {}, "m is 4 on ranks 0, 2 but 5 on rank 1"),
        ({"x1": X1[:0]}, {}, "m is 4 on ranks 0, 2 but 0 on rank 1"),
        ({"x1": X1[:, :128], "x2": X2[:128]}, {}, "k is 256 on ranks 0, 2 but 128 on rank 1"),
        ({"x1": X1.astype(BF16), "x2": X2.astype(BF16)}, {}, "x1 is float16 on ranks 0, 2 but bfloat16 on rank 1"),
        ({"x1_scale": ONE.repeat(4)}, INT8, "mode is per_channel on ranks 0, 2 but per_token on rank 1"),
    ],
)
def test_ranks_that_disagree_all_raise_and_can_go_on(changes, common, message):
    for error in errors_when_rank_1_passes(changes, common):
        assert isinstance(error, fm.CollectiveError) and message in str(error)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x1": X1.astype("float32")}, "x1 is float32, but must be one of"),
        ({"x1": X1[0]}, "x1 has shape (256,)"),
        ({"x1": fm.pack(X1, "float16")}, "x1 is FRACTAL_NZ"),
        ({"x1": "é" * 5000}, "x1 is a str"),
        ({"x2": X2.T}, "pass its transposed view"),
        ({"x2": X2.astype(BF16)}, "x2 is bfloat16, but must be float16"),
        ({"x1": X1[:, :0], "x2": X2[:0]}, "k is 0"),
        ({"bias": X2[0].astype(BF16)}, "bias is bfloat16"),
        ({"bias": X1[0]}, "bias has shape (256,)"),
        ({"x2_scale": ONE}, "x2_scale is given, but plain mode takes none"),
        ({"out_dtype": "float32"}, "out_dtype is float32, but must be float16"),
        ({"out_dtype": "é" * 5000}, "out_dtype is"),
        ({"gather_out": X1}, "gather_out is"),
        ({"timeout": -1}, "timeout is -1"),
        ({"timeout": float("inf")}, "timeout is inf"),
        (FP8, "x1_scale is missing, but per_tensor mode needs one of shape (1,)"),
        (FP8 | {"x1_scale": ONE[None], "x2_scale": ONE[None]}, "per_block mode with m=4, k=256 needs (1, 2)"),
        (FP8 | {"x1_scale": ONE, "x2_scale": ONE.astype("int64")}, "x2_scale is int64"),
        (FP8 | {"x1_scale": np.ones((4, 4, 2), "uint8"), "x2_scale": np.ones((64, 4, 2), "uint8")}, "needs (4, 64, 2)"),
        (INT8 | {"bias": X2[0]}, "bias is float16, but must be float32"),
        (INT8 | {"x1_scale": ONE}, "x1_scale has shape (1,)"),
        (
            {"x1": fm.pack(X1, FP4, "nd"), "x2": fm.pack(X2, FP4), "x1_scale": ONE, "x2_scale": ONE},
            "x1_scale is float32",
        ),
    ],
)
def test_one_ranks_bad_argument_is_raised_on_all(changes, message):
    errors = errors_when_rank_1_passes(changes)
    assert all(message in str(error) for error in errors)
    assert ["rank 1 could not take part" in str(error) for error in errors] == [True, False, True]


def test_a_bad_communicator():
    with pytest.raises(fm.ArgumentError, match="comm is a str"):
        fm.all_gather_matmul(X1, X2, "world")


@pytest.mark.parametrize("fault", ["leaves", "stalls"])
def test_a_lost_rank_is_named_and_the_buffers_are_freed(fault):
    others_are_done, buffers = threading.Barrier(4), []

    def rank(comm):
        buffers.append(weakref.ref(fm.all_gather_matmul(X1, X2, comm)[1]))
        message = None
        if comm.rank != 2:
            with pytest.raises(fm.CollectiveError) as caught:
                fm.all_gather_matmul(X1, X2, comm, timeout=2)
            message = str(caught.value)
            with pytest.raises(fm.CollectiveError, match="an earlier call on this communicator failed"):
                fm.all_gather_matmul(X1, X2, comm)
        if fault == "stalls":
            others_are_done.wait(60)
        return message

    messages = fm.run_local(4, rank)
    reason = "rank 2 left" if fault == "leaves" else "rank 2 did not answer within 2 s"
    assert messages == [None if rank == 2 else f"rank {rank} gave up: {reason}." for rank in range(4)]
    gc.collect()
    assert [buffer() for buffer in buffers] == [None] * 4


@pytest.mark.parametrize("m", [4, 128, 200])
def test_a_rank_that_fails_during_the_transfer_gives_nobody_a_result(m, monkeypatch):
    send = LocalRank.send

    def breaking(self, peer, tag, data):
        if self.rank == 1 and data.size > 100:  # more than an empty envelope
            raise KeyboardInterrupt
        return send(self, peer, tag, data)

    def rank(comm):
        with pytest.raises(KeyboardInterrupt if comm.rank == 1 else fm.CollectiveError) as caught:
            fm.all_gather_matmul(np.ones((m, 256), "float16"), X2, comm)
        return str(caught.value)

    monkeypatch.setattr(LocalRank, "send", breaking)
    assert fm.run_local(2, rank)[0] == "rank 0 gave up: rank 1 left."


@pytest.mark.parametrize(
    "op",
    [
        fm.WeightQuantMatmulReduce(64, 4100, "float16", "int8", bias=True),
        fm.WeightQuantMatmulReduce(64, 4100, "float16", "int8", bias=True, scatter=True),
        thorough(fm.AllGatherWeightQuantMatmul(4096, 32, "float16", "int8", activations="int8")),
    ],
)
@pytest.mark.parametrize("m", [2, 200])
def test_whichever_send_fails_the_others_get_an_error_or_the_right_result(op, m, monkeypatch):
    kernel, each, send = fm.compile(op), op.random_for_ranks(m, 3, np.random.default_rng(0)), LocalRank.send
    right = fm.run_local(3, lambda comm: op.alone(kernel, each[comm.rank], comm))

    def breaking(self, *message):
        if self.rank == 1 and next(sends) == failing:
            raise KeyboardInterrupt
        return send(self, *message)

    def rank(comm):
        with suppress(KeyboardInterrupt if comm.rank == 1 else fm.CollectiveError):
            assert op.alone(kernel, each[comm.rank], comm).tobytes() == right[comm.rank].tobytes()
            return True

    monkeypatch.setattr(LocalRank, "send", breaking)
    for failing in itertools.count():
        sends = itertools.count()
        if all(fm.run_local(3, rank)):
            assert next(sends) == failing >= 2
            break


def test_run_local_raises_the_first_cause():
    def rank(comm):
        return fm.all_gather_matmul(X1, X2, comm) if comm.rank != 2 else 1 / 0

    with pytest.raises(ZeroDivisionError, match="on local rank 2"):
        fm.run_local(3, rank)


def test_run_local_does_not_wait_for_ever_on_a_stalled_rank():
    release = threading.Event()
    with pytest.raises(fm.CollectiveError, match="rank 1 did not answer"):
        fm.run_local(
            2, lambda comm: release.wait(200) if comm.rank else fm.all_gather_matmul(X1, X2, comm, timeout=0.1)
        )
    release.set()
