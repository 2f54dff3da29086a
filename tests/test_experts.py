"""`grouped_matmul`, on CPUs and an emulated GPU."""

import copy
import ctypes
import mmap
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import BF16, bits, constant_weight, fenced, random_weight, thorough
from test_cuda_kernels import HOPPER, WHOLE

import fractalmm as fm
from benchmarks.gpu.on_device.from_c import CFunction
from fractalmm import verification
from fractalmm.runtime.arrays import as_array, moved, to_host
from fractalmm.torch import ops
from fractalmm.torch.tensors import tensor_of

G = fm.GroupedMatmul
PLAIN = G(200, 70, "bfloat16", "int4", 64, offset=True, bias=True, experts=37)
GATED = G(
    130, 32, "float16", "int8", transposed=True, experts=3, counts="int32",
    epilogue="t0 * sigmoid(t0) * t1 * a0", parts=2, operands=["row float32"],
)  # fmt: skip


def call(given, **changed):
    return fm.grouped_matmul(**given | changed)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_each_expert_has_the_bits_of_its_own_call(count, threads):
    threads(count)
    rng = np.random.default_rng(0)
    weights = PLAIN.random_weights(rng)
    for m in (0, 1, 8, 150, 3000):
        given = PLAIN.random_rows(m, rng) | weights
        given["x"][5::97] *= BF16(1e37)  # these rows are computed again, in float64
        y, ends = call(given, x=fenced(given["x"])), np.cumsum(given["counts"])
        for expert, (x, own) in enumerate(zip(np.split(given["x"], ends[:-1]), np.split(y, ends[:-1]), strict=True)):
            assert np.array_equal(bits(own), bits(fm.weight_quant_matmul(x, given["w"][expert], given["bias"][expert])))


def test_with_an_epilogue():
    verification.verify(GATED, fm.compile(GATED))


def test_an_empty_expert_is_not_read():
    w, size = fm.stack([constant_weight("int8", 256, 64)] * 3), 256 * 64
    data = fenced(w.data, at_end=False)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(data.ctypes.data + size), size, 0) == 0 == size % mmap.PAGESIZE
    y = fm.grouped_matmul(np.ones((30, 256), np.float16), replace(w, data=data), [1, 0, 29])
    assert (y == 256).all()


BAD_COUNTS = [[2, -1, 4], [1, 1, 1], [3, 3, 3], [2**31 - 1, 2**31 - 1, 7], [-(2**31), 0, 0]]


@pytest.mark.parametrize("counts", BAD_COUNTS)
def test_a_cpu_refuses_bad_counts_even_after_a_good_call(counts):
    given = GATED.random_arguments(5, np.random.default_rng(0))
    out = call(given, out=np.empty((5, 32), np.float16))
    before = out.copy()
    with pytest.raises(fm.ArgumentError, match="counts must not be negative, and must add up"):
        call(given, counts=np.int32(counts), out=out)
    assert np.array_equal(out, before)


@pytest.mark.parametrize(
    ("op", "tiling"),
    [(PLAIN, HOPPER), (GATED, WHOLE), thorough(PLAIN, WHOLE), thorough(GATED, HOPPER), thorough(PLAIN, None)],
)
def test_on_a_gpu_the_counts_stay_there_and_wrong_ones_give_nan(op, tiling, gpu, recwarn):
    kernel, rng = (
        fm.compile(op, "cuda", schedule=tiling and fm.Schedule((replace(tiling, up_to=0),))),
        np.random.default_rng(1),
    )
    for m in (1, 90, 5):
        given = op.random_arguments(m, rng)
        there = verification.placed(given, "cuda")
        op.expected([given]).check(to_host(as_array("y", op.alone(kernel, there))))
    for counts in BAD_COUNTS:  # each array ends at an unreadable page
        padded = np.pad(counts, (op.experts - len(counts), 0)).astype(op.counts)
        assert np.isnan(to_host(as_array("y", op.alone(kernel, there | {"counts": moved(padded, "cuda")})))).all()
    assert not recwarn


def test_an_export_takes_a_stack_or_its_arrays_and_runs_from_c(tmp_path, gpu):
    package = fm.load(fm.export({"run": GATED}, tmp_path / "kernels", ["portable", "cuda:sm_80"]))
    given = GATED.random_arguments(9, np.random.default_rng(0))
    w, operands = given["w"], given["epilogue"].operands
    GATED.expected([given]).check(y := GATED.alone(package.run, given))
    assert np.array_equal(package.run(given["x"], w.data, given["counts"], w.scale, epilogue=operands), y)
    CFunction(tmp_path / "kernels", GATED).verify(9)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_pytorch_op(backend):
    given = PLAIN.random_arguments(9, np.random.default_rng(0))
    w, run = (
        given["w"],
        torch.compile(ops.grouped_matmul, backend=backend, fullgraph=True) if backend else ops.grouped_matmul,
    )
    tensors = map(tensor_of, (given["x"], w.data, w.scale, w.offset, given["bias"], given["counts"]))
    assert torch.equal(run(*tensors, ("int4", 200, 70, False, 64, None)), tensor_of(call(given)))


@pytest.mark.thorough
def test_a_cpu_is_tuned_as_one_expert(tmp_path):
    assert fm.tune(PLAIN, m=4, seconds=10, database=tmp_path).op == PLAIN.each
    verification.verify(PLAIN, fm.compile(PLAIN, database=tmp_path))


def test_a_stack_holds_its_weights_and_names_what_it_cannot():
    rng = np.random.default_rng(0)
    weights = [random_weight(rng, "float4_e2m1fn", 40, 20, 32, "float8_e8m0fnu") for _ in range(3)]
    w = fm.stack(weights)
    for other in (w, copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert [own.dequantize().tolist() for own in other] == [each.dequantize().tolist() for each in weights]
    ordered = fm.QuantizedWeight(weights[0].packed, weights[0].scale, order=np.arange(40))
    x = np.ones((3, 40), BF16)
    for mistake, message in [
        (lambda: fm.stack([]), "one or more QuantizedWeight"),
        (lambda: fm.stack([weights[0], constant_weight("int8", 40, 20)]), "weight 1 is .* Quantise them alike"),
        (lambda: fm.stack([ordered]), "has an order"),
        (lambda: fm.grouped_matmul(x, weights, [1, 1, 1]), r"Make one with stack\(\)"),
        (lambda: fm.grouped_matmul(x, w, [1, 2]), r"counts has shape \(2,\)"),
        (lambda: fm.grouped_matmul(x, w, np.ones(3)), "counts is float64"),
        (lambda: fm.grouped_matmul(x[None], w, [1, 1, 1]), r"Pass \(m, k\)"),
        (lambda: fm.grouped_matmul(x, w, [1, 1, 1], np.ones(20, BF16)), "a row for each expert"),
    ]:
        with pytest.raises(fm.ArgumentError, match=message):
            mistake()
