"""A call whose key is cached goes straight to the native entry, which must still see all that has changed."""

import copy
import pickle
import subprocess
import sys
import sysconfig
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import constant_weight, random_weight
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import fractalmm as fm
from fractalmm import aclnn, reference
from fractalmm.runtime import native
from fractalmm.runtime.call import Launch
from fractalmm.runtime.communicators.local import only_rank
from fractalmm.runtime.communicators.transport import Link
from fractalmm.torch import QuantLinear, npu_weight_quant_batchmatmul
from fractalmm.torch.nz import NzTensor

SIZE = 64


@pytest.fixture
def w():
    return random_weight(np.random.default_rng(0), "int4", SIZE, SIZE, 32, "float16")


def rows(m=3, seed=0):
    return np.random.default_rng(seed).standard_normal((m, SIZE)).astype("float16")


def checked(x, w, **optional):
    expected = reference.weight_quant_matmul(np.asarray(x).copy(), w, optional.get("bias"))
    expected.check(np.asarray(y := fm.weight_quant_matmul(x, w, **optional)))
    return y


def unrecorded_calls(w):
    return lambda x: fm.weight_quant_matmul(x, w), lambda x: fm.matmul_all_reduce(x, w, only_rank())


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_cached_call_reads_this_calls_arrays_and_gives_a_new_one(w, kind, monkeypatch):
    first = checked(kind(rows()), w, bias=rows(1)[0])
    monkeypatch.delattr(Launch, "run")
    other = random_weight(np.random.default_rng(1), "int4", SIZE, SIZE, 32, "float16")
    second = checked(kind(rows(seed=1)), other, bias=rows(1, 2)[0])
    assert type(second) is type(first) and not np.shares_memory(np.asarray(first), np.asarray(second))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_the_same_memory_in_another_form(w, kind):
    x = rows(SIZE)
    for view in (x, x.T, x[:5], x[::2][:5], x.view("bfloat16") if kind is np.asarray else x) * 2:
        checked(kind(view), w)
    with pytest.raises(fm.ArgumentError, match="x has shape"):
        fm.weight_quant_matmul(kind(x.reshape(2 * SIZE, -1)), w)


def test_out_whose_rows_overlap_each_other_is_refused(w):
    memory = np.zeros((3, 2 * SIZE), "float16")
    checked(rows(), w, out=memory[::-1, ::2])
    with pytest.raises(fm.ArgumentError, match="its elements share memory"):
        fm.weight_quant_matmul(rows(), w, out=torch.from_numpy(memory[0]).unfold(0, SIZE, SIZE // 2))


def test_a_result_for_tvm_is_aligned_as_its_kernels_expect(w):
    import tvm

    results = [fm.weight_quant_matmul(tvm.runtime.tensor(rows(m)), w) for m in range(1, 17)]
    assert [np.from_dlpack(y).ctypes.data % 64 for y in results] == [0] * 16
    assert np.array_equal(results[2].numpy(), checked(rows(3), w))


def test_a_first_call_under_torch_compile_runs_outside_the_graph(w):
    x = torch.from_numpy(rows()).bfloat16()
    native.forget()
    y = torch.compile(lambda x: fm.weight_quant_matmul(x, w), backend="eager")(x)
    assert torch.equal(y, fm.weight_quant_matmul(x, w))


def test_out_that_overlaps_or_is_read_only_after_one_that_was_not(w):
    memory = rows(300)
    checked(memory[:200], w, out=np.empty((200, SIZE), "float16"))
    checked(memory[:200], w, out=memory[100:])
    memory.flags.writeable = False
    with pytest.raises(fm.ArgumentError, match="out"):
        fm.weight_quant_matmul(rows(200), w, out=memory[100:])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_a_copy_of_a_weight_has_its_own_memory(duplicate):
    w, x = constant_weight("int4", SIZE, SIZE), np.ones((1, SIZE), "float16")
    assert (fm.weight_quant_matmul(x, w) == SIZE).all()
    twin = duplicate(w)
    w.packed.data[...], w.scale[...] = 0x22, 3
    assert (fm.weight_quant_matmul(x, twin) == SIZE).all() and (fm.weight_quant_matmul(x, w) == 6 * SIZE).all()


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_pytorch_still_sees_the_calls_that_it_must(w):
    x, weight, scale = torch.from_numpy(rows()), NzTensor.of(w.packed, torch.int32), torch.from_numpy(w.scale)

    def npu(x):
        return npu_weight_quant_batchmatmul(x, weight, scale, antiquant_group_size=32)

    y, wanting = npu(x), x.clone().requires_grad_()
    assert torch.equal(npu(x._neg_view()), -y)
    with torch.no_grad():
        assert torch.equal(fm.weight_quant_matmul(wanting, w), y)
    with pytest.raises(fm.ArgumentError, match="requires a gradient"):
        fm.weight_quant_matmul(wanting, w)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert npu(mode.from_tensor(x)).shape == y.shape
    for function in (npu, lambda x: fm.weight_quant_matmul(x, w)):
        compiled = torch.compile(function, backend="eager")
        assert torch.equal(compiled(x), y) and torch.equal(compiled(2 * x), npu(2 * x))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_never_takes_a_cached_call_for_a_constant(w, pre_dispatch):
    x, other, layer = torch.from_numpy(rows()), torch.from_numpy(rows(seed=1)), QuantLinear(w)
    expected = layer(other)
    assert torch.equal(make_fx(layer, pre_dispatch=pre_dispatch)(x)(other), expected)
    for function in unrecorded_calls(w):
        assert torch.equal(function(other), expected)
        with pytest.raises(fm.ArgumentError, match="is being traced"):
            make_fx(function, pre_dispatch=pre_dispatch)(x)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is not supported")
def test_a_cached_call_never_drops_a_tangent(w):
    x = torch.from_numpy(rows())
    for function in unrecorded_calls(w):
        y = function(x)
        with forward_ad.dual_level():
            assert torch.equal(function(x), y)
            with pytest.raises(fm.ArgumentError, match="has a tangent"):
                function(forward_ad.make_dual(x, x))


def test_an_argument_that_changes_between_the_phases_is_refused(w):
    x, y = rows(4), np.empty((4, SIZE), "float16")
    arguments = x, w.packed, w.scale, None, None, None, None, 32, y
    for changed, wanted in ((False, 0), (False, 0), (True, aclnn.ACLNN_ERR_PARAM_INVALID)):
        _, size, executor = aclnn.weight_quant_batch_matmul_nz_get_workspace_size(*arguments)
        if changed:
            x.resize((2, 2 * SIZE))
        assert aclnn.weight_quant_batch_matmul_nz(bytearray(size), size, executor, None) == wanted
    assert "since phase 1" in aclnn.get_recent_err_msg()


def test_ranks_whose_calls_are_cached_still_agree_first():
    x2 = np.eye(SIZE, dtype="float16")

    def rank(comm):
        for seed in range(3):
            y, gathered = fm.all_gather_matmul(rows(3, seed + comm.rank), x2, comm)
            assert np.array_equal(y, np.vstack([rows(3, seed), rows(3, seed + 1)])) and np.array_equal(gathered, y)
        with pytest.raises(fm.CollectiveError, match="m is 3 on rank 0 but 4 on rank 1"):
            fm.all_gather_matmul(rows(3 + comm.rank), x2, comm)

    fm.run_local(2, rank)


def test_a_slow_link_is_timed_ever_more_rarely_and_a_fast_one_never_overlaps():
    def plain_calls(link, seconds):
        for call in range(100):
            if not link.overlaps():
                link.took(seconds)
                yield call

    assert list(plain_calls(Link(), 1.0)) == [1, 3, 12, 77]
    assert list(plain_calls(Link(), 1e-4)) == list(range(1, 100))


def test_a_transposed_out_is_never_written_as_if_it_were_in_order(w):
    for _ in range(3):
        checked(rows(SIZE), w, out=np.empty((SIZE, SIZE), "float16").T)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_one_key_serves_any_number_of_rows(w, kind, monkeypatch):
    checked(kind(rows(2)), w)
    monkeypatch.delattr(Launch, "run")
    for m in (1, 7, 300):
        checked(kind(rows(m)), w)


def test_a_misaligned_x_after_an_aligned_one(w):
    shifted = np.zeros(3 * SIZE * 2 + 1, np.uint8)[1:].view("float16").reshape(3, SIZE)
    shifted[...] = rows()
    assert np.array_equal(checked(rows(), w), checked(shifted, w))


def test_a_tensor_whose_storage_has_shrunk_is_refused(w):
    x = torch.from_numpy(rows()).clone()
    fm.weight_quant_matmul(x, w)
    x.untyped_storage().resize_(SIZE)
    with pytest.raises(fm.ArgumentError, match="freed"):
        fm.weight_quant_matmul(x, w)


def test_scales_for_other_rows_are_refused_after_ones_that_fit():
    x2, scale = np.ones((SIZE, 4), np.int8), np.ones(4, np.float32)
    arguments = x2, only_rank(), None, scale, scale, None, False
    assert (fm.all_gather_matmul(np.ones((4, SIZE), np.int8), *arguments)[0] == SIZE).all()
    with pytest.raises(fm.ArgumentError, match="x1_scale has shape"):
        fm.all_gather_matmul(np.ones((5, SIZE), np.int8), *arguments)


def test_the_entry_checks_whatever_it_is_given(w):
    x, y, op = rows(), np.empty((3, SIZE), "float16"), fm.WeightQuantMatmul.like(rows(), w)
    entry, fitting = fm.compile(op).entry(op, "cpu"), {"x": x, "weight": w.packed.data, "scale": w.scale, "y": y}

    def launch(workspace=None, m=3, **changed):
        native.launch(entry.handle, tuple((fitting | changed).get(each.name) for each in op.PARAMETERS), workspace, m)

    launch()
    reference.weight_quant_matmul(x, w).check(y)
    for changed, message in [
        ({"m": 4}, "wrong size"),
        ({"m": -1}, "out of range"),
        ({"m": 2**31}, "must be fewer than 2"),
        ({"scale": None}, "is null"),
        ({"scale": w.scale[:1]}, "wrong size"),
        ({"bias": x[0]}, "wrong size"),
        ({"x": rows(6)[::2]}, "has gaps"),
        ({"x": np.zeros(x.nbytes + 1, np.uint8)[1:]}, "aligned"),
        ({"x": [1.0]}, "cannot be read"),
        ({"y": x}, "overlaps"),
        ({"y": np.frombuffer(y.tobytes(), "float16")}, "read-only"),
        ({"workspace": np.empty(entry.workspace_size(3) - 1, np.uint8)}, "workspace is too small"),
    ]:
        with pytest.raises(fm.ArgumentError, match=message):
            launch(**changed)


def test_threads_share_the_cache_while_it_is_emptied(w):
    expected, stop = checked(rows(), w), threading.Event()

    def work(_):
        return all(np.array_equal(fm.weight_quant_matmul(rows(), w), expected) for _ in range(300))

    def empty():
        while not stop.wait(0.0005):
            native.forget()

    with ThreadPoolExecutor(4) as pool:
        pool.submit(empty)
        results = list(pool.map(work, range(3)))
        stop.set()
    assert results == [True] * 3


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_call_keeps_no_reference(w, kind):
    x, out = kind(rows()), kind(rows())
    checked(x, w), checked(x, w, out=out)
    before = [sys.getrefcount(each) for each in (x, out, *w.call_key[1:3])]
    results = [
        weakref.ref(fm.weight_quant_matmul(x, w)) for _ in range(10) if fm.weight_quant_matmul(x, w, out=out) is out
    ]
    assert [result() for result in results] == [None] * 10
    assert [sys.getrefcount(each) for each in (x, out, *w.call_key[1:3])] == before


def test_the_declarations_agree_with_pythons_own_header():
    include = Path(sysconfig.get_path("include"))
    if not (include / "Python.h").exists():
        pytest.skip("Python's headers are not installed")
    flags = "-fsyntax-only", "-Wall", "-Werror", "-DPy_LIMITED_API=0x030C0000", f"-I{include}", "-include", "Python.h"
    subprocess.run(["gcc", *flags, Path(native.__file__).with_name("python.c")], check=True)
