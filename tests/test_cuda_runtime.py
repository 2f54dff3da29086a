"""Calls with arrays on an emulated GPU."""

import copy
import ctypes
import pickle
import platform
import re
import sys
import tarfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import emulation
import numpy as np
import pytest
import torch
from emulation import libraries
from support import constant_weight, python_command, random_weight, run_python

import fractalmm as fm
from fractalmm import verification
from fractalmm.codegen.cuda import toolchain
from fractalmm.runtime import cuda
from fractalmm.runtime.communicators.local import only_rank
from fractalmm.schedules.search import Search
from fractalmm.tuning import run, studies, workers

pytestmark = pytest.mark.usefixtures("gpu")


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype).cuda()


@pytest.fixture
def w():
    return constant_weight("int4", 256, 64, 128).to("cuda")


def test_a_call_uses_the_current_stream_and_neither_waits_nor_allocates(w):
    x = ones(2, 2, 256)
    y = fm.weight_quant_matmul(x, w)
    assert y.is_cuda and y.shape == (2, 2, 64) and (y == 256).all()
    blocking, stream = emulation.count("blocking_calls"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert fm.weight_quant_matmul(2 * x, w, out=y) is y
    assert (y == 512).all()
    assert (emulation.count("last_stream"), emulation.count("blocking_calls")) == (stream.cuda_stream, blocking)


@pytest.mark.parametrize("called_before", [True, False])
def test_a_captured_graph_sees_new_inputs(w, called_before):
    x, graph = ones(4, 256), torch.cuda.CUDAGraph()
    if called_before:
        fm.weight_quant_matmul(x, w)
    with torch.cuda.graph(graph):
        y = fm.weight_quant_matmul(x, w)
    x.fill_(2)
    graph.replay()
    assert (y == 512).all()


def test_an_empty_batch_launches_nothing(w):
    fm.weight_quant_matmul(ones(1, 256), w)
    launches = emulation.count("launches")
    assert fm.weight_quant_matmul(ones(0, 256), w).shape == (0, 64) and emulation.count("launches") == launches


def test_strided_and_misaligned_arrays(w):
    wide = ones(4, 512)
    wide[:, 1::2] = torch.nan
    shifted, scale = ones(4 * 256 + 1)[1:].view(4, 256), ones(129)[1:].view(2, 64)
    out = ones(4, 129)[:, 1::2]
    assert (fm.weight_quant_matmul(wide[:, ::2], w) == 256).all()
    assert (fm.weight_quant_matmul(shifted, fm.QuantizedWeight(w.packed, scale), out=out) == 256).all()
    x = ones(4, 256)
    assert (fm.weight_quant_matmul(x, w, out=x.view(-1)[:256].view(4, 64)) == 256).all()


def test_one_quant_scale_for_all_columns(w):
    y = fm.weight_quant_matmul(ones(4, 256), w, ones(64), ones(1, dtype=torch.float32) / 4)
    assert y.dtype == torch.int8 and (y == 64).all()


def test_all_gather_takes_plain_tensors_as_they_lie():
    x1, x2 = ones(3, 256, dtype=torch.bfloat16), ones(40, 256, dtype=torch.bfloat16).T
    y, gathered = fm.all_gather_matmul(x1, x2, only_rank())
    assert y.is_cuda and (y == 256).all() and gathered.is_cuda and torch.equal(gathered, x1)
    y, gathered = fm.all_gather_matmul(x1, x2[:, :0], only_rank())
    assert y.shape == (3, 0) and torch.equal(gathered, x1)
    with pytest.raises(fm.ArgumentError, match="comm must be a torch process group"):
        fm.run_local(2, lambda comm: fm.all_gather_matmul(x1, x2, comm))


def test_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy := libraries.cupy())
    x = cupy.empty((4, 256), np.float16)
    x[:] = 1
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        y = fm.weight_quant_matmul(x, constant_weight("int4", 256, 64, 128).to(x))
    assert type(y) is cupy.ndarray and (y == 256).all() and emulation.count("last_stream") == stream.ptr


def test_another_librarys_argument_is_copied_on_the_kernels_stream(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy := libraries.cupy())
    x, bias = torch.ones(4, 256).half().cuda(), cupy.empty((128,), np.float16)
    bias[:] = 1
    current, allocated_on, empty = [0], [], cupy.empty

    @contextmanager
    def own_stream(handle):  # the stand-ins otherwise share one current stream
        current.append(handle)
        yield
        current.pop()

    cupy.cuda.ExternalStream, cupy.cuda.get_current_stream = own_stream, lambda: SimpleNamespace(ptr=current[-1])
    cupy.empty = lambda *given: allocated_on.append(current[-1]) or empty(*given)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        y = fm.weight_quant_matmul(x, constant_weight("int4", 256, 64, 128).to(x), bias[::2])
    assert (y.cpu() == 257).all() and allocated_on == [stream.ptr]


def test_a_weight_moves_without_change(tmp_path):
    host = random_weight(np.random.default_rng(0), "int4", 70, 33, 32, offset="float16")
    there = host.to("cuda")
    assert there.to(ones(1)).packed.data.pointer == there.packed.data.pointer
    fm.save_weights(tmp_path / "w.safetensors", {"w": there})
    for same in (there, there.to("cpu"), copy.deepcopy(there), fm.load_weights(tmp_path / "w.safetensors")["w"]):
        assert np.array_equal(same.dequantize(), host.dequantize())
    assert pickle.loads(pickle.dumps(there)).scale.device == "cuda:0"


def test_arrays_in_the_wrong_place_are_named(w):
    x, host = ones(4, 256), w.to("cpu")
    op = fm.WeightQuantMatmul.like(x, w)
    for call, message in [
        (lambda: fm.weight_quant_matmul(x, host), "w is on cpu, but x is on cuda:0"),
        (lambda: fm.weight_quant_matmul(x.cpu(), w), "w is on cuda:0, but x is on cpu"),
        (lambda: fm.weight_quant_matmul(x, w, bias=np.ones(64, np.float16)), "bias is on cpu"),
        (lambda: fm.weight_quant_matmul(x, w, out=np.ones((4, 64), np.float16)), "out is on cpu"),
        (lambda: fm.all_gather_matmul(x, np.ones((256, 4), np.float16), only_rank()), "x2 is on cpu"),
        (lambda: fm.QuantizedWeight(w.packed, host.scale), "scale is on cpu"),
        (lambda: fm.compile(op, "cpu")(x, w), "the arrays are on cuda:0, but the kernel is for cpu"),
        (lambda: fm.compile(op, "cuda")(x.cpu(), host), "the arrays are on cpu, but the kernel is for cuda"),
        (lambda: fm.weight_quant_matmul(x.clone().requires_grad_(), w), "requires a gradient"),
        (lambda: fm.weight_quant_matmul(torch._neg_view(x), w), "lazily negated"),
    ]:
        with pytest.raises(fm.ArgumentError, match=message):
            call()


def test_gpus_that_cannot_run_a_kernel(gpu, w):
    op = fm.WeightQuantMatmul.like(x := ones(4, 256), w)
    for capability, target, message in [
        (0, "cuda", "it found no GPU"),
        (75, "cuda", "sm_75, but CUDA kernels need sm_80"),
        (89, "cuda:sm_90a", r"is for cuda:sm_90a, which Emulated GPU \(sm_89\) cannot run"),
    ]:
        gpu(capability)
        with pytest.raises(fm.CompileError, match=message):
            fm.compile(op, target)(x, w)


def test_a_wrong_kernel_is_never_used(w, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("EMULATED_FAULT", "0x6a|0x6b")
    with pytest.raises(fm.DeviceError, match="kernel is wrong on Emulated GPU"):
        fm.weight_quant_matmul(ones(4, 256), w)


@pytest.mark.parametrize("exported", [False, True])
def test_a_wrong_hopper_kernel_gives_way_and_says_so(w, monkeypatch, tmp_path, exported):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("EMULATED_FAULT", "(further >> 4)|(further >> 5)")
    op = fm.WeightQuantMatmul.like(x := ones(300, 256), w)
    kernel = (
        fm.load(fm.export({"up": op}, tmp_path / "kernels", "cuda:sm_90a")).up if exported else fm.compile(op, "cuda")
    )
    with pytest.warns(RuntimeWarning, match=r"sm_90a kernel is wrong.*sm_[89]0 kernel takes its place"):
        assert (kernel(x, w) == 256).all()
    assert exported or kernel.target == "cuda:sm_90"


def test_a_full_gpu_raises_and_does_not_demote_the_kernel(w, monkeypatch):
    kernel = fm.compile(fm.WeightQuantMatmul.like(x := ones(4, 256), w), "cuda")
    monkeypatch.setenv("EMULATED_FULL", "1")
    with pytest.raises(MemoryError, match="cuMemAlloc"):
        kernel(x, w)
    monkeypatch.delenv("EMULATED_FULL")
    with warnings.catch_warnings(action="error"):
        assert (kernel(x, w) == 256).all() and kernel.target == "cuda:sm_90a"


def test_an_export_needs_no_compiler_and_serves_both_kinds_of_device(gpu, tmp_path):
    operators = {"up": fm.WeightQuantMatmul(256, 64, "float16", "int4", 128), "qkv": fm.AllGatherMatmul(64, 40, "int8")}
    gpu(0)
    fm.export(operators, tmp_path / "kernels", ["portable", "cuda"])
    for capability in (90, 120):
        gpu(capability)
        package = fm.load(tmp_path / "kernels")
        verification.verify(operators["qkv"], package.qkv, "cuda")
    code = """
        import emulation, torch
        emulation.start()
        import kernels
        arrays = torch.ones(4, 256).half(), torch.full((8192,), 0x11, dtype=torch.uint8), torch.ones(2, 64).half()
        print(int(kernels.up(*arrays).min()), int(kernels.up(*(a.cuda() for a in arrays)).min()))
        assert not {"tvm", "fractalmm"} & set(sys.modules)
    """
    assert run_python(code, cwd=tmp_path) == "256 256"
    only_gpu = fm.load(fm.export(operators, tmp_path / "only", "cuda:sm_80"))
    with pytest.raises(fm.ArgumentError, match=r"up has no kernel for that\. Export it for 'cpu'"):
        only_gpu.up(np.ones((1, 256), np.float16), constant_weight("int4", 256, 64, 128))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the sample has no code for this machine")
def test_a_version_1_package_still_launches(monkeypatch, tmp_path):
    """Its host code is run as it is stored. The emulation cannot run its fatbin, so that is built from its source."""
    with tarfile.open(Path(__file__).with_name("samples") / "package_v1_gpu.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    source = re.sub(r'"fence\.proxy[^"]*"', '""', (tmp_path / "on_gpu.cu").read_text())  # only Hopper's used it
    image, stored = ctypes.create_string_buffer(toolchain.device_code(source, "sm_80")), cuda.address_of
    monkeypatch.setattr(
        cuda, "address_of", lambda *symbol: ctypes.addressof(image) if "kernel_image" in symbol else stored(*symbol)
    )
    y = fm.load(tmp_path / "on_gpu").linear(ones(3, 512), constant_weight("int4", 512, 64, 128).to("cuda"))
    assert y.shape == (3, 64) and (y == 512).all()


@pytest.mark.thorough
def test_tuning(monkeypatch, tmp_path):
    start = "import emulation; emulation.start(); from fractalmm.tuning import gpu_timing; gpu_timing._PROBE_SIDE = 64"
    monkeypatch.setattr(
        workers, "COMMAND", python_command(f"{start}\nfrom fractalmm.tuning.worker import main; main()")
    )
    monkeypatch.setattr(workers, "_MOST_WORKERS", 1)
    asked, ask = [], Search.ask
    monkeypatch.setattr(Search, "ask", lambda self: ask(self) if asked.append(1) or len(asked) <= 3 else None)
    monkeypatch.setattr(run, "_MOST_FINAL_ROUNDS", 8)
    monkeypatch.setattr(studies.TilingStudy, "widest", studies.Study.widest)  # many rows are slow to emulate
    report = fm.tune(fm.WeightQuantMatmul(256, 64), "cuda", m=2, seconds=600, database=tmp_path)
    assert (report.target, report.hardware, report.errors) == ("cuda:sm_90a", "Emulated GPU", [])
    assert report.trials and "column_warps" in (tmp_path / "trials.jsonl").read_text()
    assert fm.compile(report.op, "cuda", tmp_path).schedule == report.schedule
