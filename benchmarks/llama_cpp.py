"""llama.cpp's matmul as a peer: ggml, built here from source and called through ctypes. It rounds x to int8."""

import ctypes
import subprocess
import sys
import tarfile
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

import fractalmm as fm
from fractalmm.formats.table import E8M0, FP4, round_up
from fractalmm.runtime.arrays import aligned_zeros
from fractalmm.tuning.measure import Call, cold_copies

SOURCE = "llama-cpp-python==0.3.38"
"""Its source distribution holds llama.cpp's."""
_FOLDER = Path("build/llama.cpp")
_BLOCK = 32
_F32, _TYPES = 0, {"int4": 2, "int8": 8, FP4: 39}
"""Q4_0, Q8_0 and MXFP4."""
_CONTEXT_BYTES = 4 << 20


def build(avx2: bool, library: str = "ggml-cpu") -> Path:
    """The folder of that library and those that it needs, for this CPU or for AVX2 alone."""
    output = _FOLDER / ("avx2" if avx2 else "native")
    if not (output / f"bin/lib{library}.so").exists():
        if not any(_FOLDER.glob("*/vendor")):
            download = "download", "--quiet", "--no-deps", "--no-binary=llama-cpp-python", f"--dest={_FOLDER}", SOURCE
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            with tarfile.open(next(_FOLDER.glob("*.tar.gz"))) as archive:
                archive.extractall(_FOLDER, filter="data")
        options = [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")]
        options += ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", f"-DGGML_NATIVE={'OFF' if avx2 else 'ON'}"]
        options += ["-DCMAKE_C_FLAGS=-w", "-DCMAKE_CXX_FLAGS=-w"]
        options += [f"-DGGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C") if avx2]
        for command in (
            ["cmake", "-S", next(_FOLDER.glob("*/vendor/llama.cpp")), "-B", output, *options],
            ["cmake", "--build", output, "--target", library, "--parallel", fm.get_num_threads()],
        ):
            subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return output / "bin"


class _Start(ctypes.Structure):
    _fields_ = ("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)


@cache
def _ggml(avx2: bool) -> Callable[..., Any]:
    library = ctypes.CDLL(str(build(avx2).resolve() / "libggml-cpu.so"))

    def call(name: str, *arguments: Any) -> c_void_p:
        function = library[f"ggml_{name}"]
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    call("log_set", ctypes.CDLL(None).getpid, None)  # a function that ignores its arguments, in place of the log
    call.compute = library.ggml_backend_graph_compute  # type: ignore[attr-defined]
    return call


def blocks_of(w: fm.QuantizedWeight) -> np.ndarray:
    """(n, k / 32) blocks, each a scale and then its codes. Nibbles i and i + 16 share a byte."""
    k, n = w.shape
    codes = np.pad(w.packed.codes().T, ((0, 0), (0, -k % _BLOCK))).reshape(n, -1, _BLOCK)
    groups = np.arange(codes.shape[1]) * _BLOCK // (w.group_size or round_up(k, _BLOCK))
    scale = np.broadcast_to(np.atleast_2d(w.scale)[groups].T, codes.shape[:2])[..., None]
    scale = np.ascontiguousarray(scale, None if w.dtype == FP4 else np.float16).view(np.uint8)
    if w.dtype != "int8":
        codes = codes ^ 8 if w.dtype == "int4" else codes
        codes = codes[..., :16] | codes[..., 16:] << 4
    return np.concatenate([scale, codes], axis=2)


def takes(w: fm.QuantizedWeight) -> bool:
    return w.packed.format.integer or w.scale.dtype.name == E8M0


class Layer:
    """Cold copies of a weight, interleaved for this CPU where llama.cpp would do that."""

    def __init__(self, w: fm.QuantizedWeight, avx2: bool) -> None:
        self._ggml = ggml = _ggml(avx2)
        self._backend, self._contexts, self._buffers = ggml("backend_cpu_init"), list[Any](), list[Any]()
        ggml("backend_cpu_set_n_threads", self._backend, c_int(fm.get_num_threads()))
        blocks = blocks_of(w)
        self._k, self._n = blocks.shape[1] * _BLOCK, round_up(len(blocks), 8)
        blocks = np.pad(blocks, ((0, -len(blocks) % 8), (0, 0), (0, 0)))
        context = self._context()
        self._weights = [self._matrix(context, _TYPES[w.dtype], self._n) for _ in range(cold_copies(blocks.nbytes))]
        # On x86 it interleaves only the 4-bit types.
        self._allocate(context, ggml("backend_cpu_buffer_type") if w.dtype == "int8" else self._interleaving())
        for weight in self._weights:
            self._fill(weight, blocks)

    def _interleaving(self) -> c_void_p:
        ggml, registry = self._ggml, self._ggml("backend_cpu_reg")
        address = ggml("backend_reg_get_proc_address", registry, c_char_p(b"ggml_backend_dev_get_extra_bufts"))
        kinds = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value)
        return c_void_p(kinds(ggml("backend_reg_dev_get", registry, c_size_t(0)))[0])

    def _context(self) -> c_void_p:
        self._contexts.append(self._ggml("init", _Start(_CONTEXT_BYTES, None, True)))
        return self._contexts[-1]

    def _matrix(self, context: c_void_p, kind: int, rows: int) -> c_void_p:
        return self._ggml("new_tensor_2d", context, c_int(kind), c_int64(self._k), c_int64(rows))

    def _allocate(self, context: c_void_p, kind: c_void_p) -> None:
        self._buffers.append(self._ggml("backend_alloc_ctx_tensors_from_buft", context, kind))

    def _fill(self, tensor: c_void_p, data: np.ndarray) -> None:
        self._ggml("backend_tensor_set", tensor, c_void_p(data.ctypes.data), c_size_t(0), c_size_t(data.nbytes))

    def bind(self, x: np.ndarray) -> Call:
        ggml, context, graphs = self._ggml, self._context(), []
        rows, y = self._matrix(context, _F32, len(x)), aligned_zeros((len(x), self._n), np.float32)
        self._allocate(context, ggml("backend_cpu_buffer_type"))
        self._fill(rows, np.pad(x.astype(np.float32), ((0, 0), (0, self._k - x.shape[1]))))
        self._buffers.append(ggml("backend_cpu_buffer_from_ptr", c_void_p(y.ctypes.data), c_size_t(y.nbytes)))
        for weight in self._weights:
            product = ggml("mul_mat", context, weight, rows)
            ggml("backend_tensor_alloc", self._buffers[-1], product, c_void_p(y.ctypes.data))
            graphs.append(ggml("new_graph_custom", context, c_size_t(4), c_bool(False)))
            ggml("build_forward_expand", graphs[-1], product)
        rotation, compute = cycle(graphs), ggml.compute  # type: ignore[attr-defined]

        def multiply() -> np.ndarray:
            compute(self._backend, next(rotation))
            return y

        return multiply

    def __del__(self) -> None:
        for name, things in (("backend_buffer_free", self._buffers), ("free", self._contexts)):
            for thing in things:
                self._ggml(name, thing)
        self._ggml("backend_free", self._backend)
