"""The other libraries' weight-only kernels, each with its best settings and prepacked, cold weights."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import onnxruntime
import torch

import fractalmm as fm
from fractalmm.formats.table import E8M0, FP4, FP8, round_up
from fractalmm.runtime.arrays import like
from fractalmm.tuning.measure import Call, cold_copies

from . import llama_cpp
from .instructions import held_to_avx2
from .onnx_model import matmul_nbits_model

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then falls back to a silent stub
import openvino as ov  # noqa: E402
import openvino.opset13 as ops  # noqa: E402

_WARMING_PRODUCTS = 3 * 10**10
_BUILDING_SECONDS = 0.5
_OPENVINO_TYPES = {"int4": "i4", "int8": "i8", FP4: "f4e2m1", FP8[0]: "f8e4m3", FP8[1]: "f8e5m2"}


@dataclass(frozen=True)
class Peer:
    name: str
    bind: Callable[[np.ndarray], Call]
    """From x to a call that multiplies it by the next cold weight. Any conversion of x is left out of the time."""
    exact: bool = True
    """Whether it leaves the activations unrounded."""


class Layer:
    """A weight as (n, k) codes and (n, groups) scales, padded as the peers need. They are let off its offsets."""

    def __init__(self, w: fm.QuantizedWeight, x_type: str) -> None:
        self.w, self.x_type, (k, n) = w, x_type, w.shape
        self.k, self.n = round_up(k, w.group_size or 32), round_up(n, 16)
        self.codes = np.pad(w.packed.codes().T, ((0, self.n - n), (0, self.k - k)))
        self.scale = np.atleast_2d(w.scale).T.take(range(self.n), 0, mode="clip")
        self.copies = range(cold_copies(w.nbytes))

    def in_groups(self) -> tuple[int, np.ndarray]:
        """For a peer with no per-channel mode, a column's scale is repeated over the longest groups that it takes."""
        group = self.w.group_size or next(size for size in (256, 128, 64, 32) if self.k % size == 0)
        return group, np.broadcast_to(self.scale, (self.n, self.k // group))

    def built(self, build: Callable[[], Any]) -> list[Any]:
        """A peer whose copies are slow to build is let off with fewer, which the cache may then hold."""
        deadline = time.perf_counter() + _BUILDING_SECONDS
        return [build() for copy in self.copies if copy < 2 or time.perf_counter() < deadline]

    def padded(self, x: np.ndarray, dtype: Any = None) -> np.ndarray:
        return np.pad(x, ((0, 0), (0, self.k - x.shape[1]))).astype(dtype or x.dtype)


def _tensor(array: np.ndarray) -> Any:
    # The copy is aligned to 64 bytes, which PyTorch's int8 kernel assumes.
    return like(np.ascontiguousarray(array), torch.empty(0)).clone()


def _rotating(weights: list[Any], prepare: Callable[[np.ndarray], Any], multiply: Callable[[Any, Any], Any]) -> Any:
    rotation = cycle(weights)

    def bind(x: np.ndarray) -> Call:
        ready = prepare(x)
        return lambda: multiply(ready, next(rotation))

    return bind


def pytorch(layer: Layer) -> list[Peer]:
    def prepare(x: np.ndarray) -> Any:
        return _tensor(layer.padded(x))

    if layer.w.dtype == "int8" and not layer.w.group_size:
        codes, scale = _tensor(layer.codes.view(np.int8)), _tensor(layer.scale.astype(layer.x_type))
        weights = [(codes.clone(), scale[:, 0].clone()) for _ in layer.copies]
        return [Peer("PyTorch", _rotating(weights, prepare, lambda x, w: torch._weight_int8pack_mm(x, *w)))]
    if layer.w.dtype == "int4":
        packed = torch._convert_weight_to_int4pack_for_cpu(_tensor((layer.codes ^ 8).astype(np.int32)), 1)
        group, grouped = layer.in_groups()
        scale = _tensor(grouped.astype(layer.x_type))
        scales = torch.stack([scale.T, torch.zeros_like(scale.T)], -1).contiguous()
        weights = [(packed.clone(), group, scales.clone()) for _ in layer.copies]
        return [Peer("PyTorch", _rotating(weights, prepare, lambda x, w: torch._weight_int4pack_mm_for_cpu(x, *w)))]
    # PyTorch has no kernel for the rest on the CPU. What it can do is multiply by a dense copy.
    dense = _tensor(layer.w.dequantize(layer.x_type).T)
    copies = [dense.clone() for _ in range(cold_copies(dense.nbytes))]
    return [Peer("PyTorch", _rotating(copies, _tensor, torch.nn.functional.linear))]


def onnx_runtime(layer: Layer) -> list[Peer]:
    if not layer.w.packed.format.integer:
        return []
    group, scale = layer.in_groups()
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False

    def bind(accuracy_level: int) -> Any:
        model = matmul_nbits_model(layer.codes, scale.astype("f4"), layer.w.packed.format.bits, group, accuracy_level)
        sessions = layer.built(lambda: onnxruntime.InferenceSession(model, options))
        return _rotating(sessions, lambda x: {"x": layer.padded(x, np.float32)}, lambda x, s: s.run(None, x)[0])

    return [Peer("ONNX Runtime", bind(1)), Peer("ONNX Runtime, int8 x", bind(4), exact=False)]


def openvino(layer: Layer, rounding_group: int = 0) -> list[Peer]:
    """With a `rounding_group`, it rounds x to int8, which it does only from float32."""
    # It has no float16 arithmetic here, and bfloat16 would round float16 activations.
    bfloat16 = layer.x_type == "bfloat16" and not held_to_avx2() and not rounding_group
    precision = ov.Type.bf16 if bfloat16 else ov.Type.f32
    element, bits = getattr(ov.Type, _OPENVINO_TYPES[layer.w.dtype]), layer.w.packed.format.bits
    stored = layer.codes if bits == 8 else layer.codes[:, 0::2] | layer.codes[:, 1::2] << 4
    group = layer.w.group_size
    shape = [layer.n, layer.k // group, group] if group else [layer.n, layer.k]
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": rounding_group,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": fm.get_num_threads(),
    }
    core = ov.Core()

    def constant(kind: Any, extents: list[int], data: np.ndarray) -> Any:
        tensor = ov.Tensor(kind, ov.Shape(extents))
        tensor.data.reshape(-1).view(np.uint8)[:] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        return ops.convert(ov.op.Constant(tensor), ov.Type.f32)

    def request() -> Any:
        x = ops.parameter([-1, layer.k], precision)
        kind, scale = (
            (ov.Type.f8e8m0, layer.scale) if layer.scale.dtype.name == E8M0 else (ov.Type.f16, layer.scale.astype("f2"))
        )
        weight = ops.multiply(constant(element, shape, stored), constant(kind, [*shape[:-1], 1], scale))
        weight = ops.reshape(weight, [layer.n, layer.k], False) if layer.w.group_size else weight
        y = ops.convert(ops.matmul(ops.convert(x, ov.Type.f32), weight, False, True), precision)
        return core.compile_model(ov.Model([y], [x]), "CPU", settings).create_infer_request()

    requests = layer.built(request)

    def prepare(x: np.ndarray) -> Iterator[Any]:
        given = layer.padded(x) if bfloat16 else layer.padded(x, np.float32)
        tensor, result = ov.Tensor(precision, ov.Shape(given.shape)), ov.Tensor(precision, ov.Shape([len(x), layer.n]))
        tensor.data.view(given.dtype)[:] = given
        # Each copy repacks its weights and builds its kernel at its first call with a shape, so each gets one now.
        # Where that would take long, the call is bound by arithmetic, and OpenVINO is let off with fewer copies.
        used = requests[: max(2, _WARMING_PRODUCTS // (given.size * layer.n))]
        for one in used:
            one.set_input_tensor(tensor)
            one.set_output_tensor(result)
            one.infer(share_outputs=True)
        return cycle(used)

    def multiply(used: Iterator[Any]) -> Any:
        result = next(used).infer(share_outputs=True)[0]
        return result.view(layer.x_type) if bfloat16 else result

    return [
        Peer(
            "OpenVINO" + ", int8 x" * bool(rounding_group), lambda x: partial(multiply, prepare(x)), not rounding_group
        )
    ]


def use_threads(threads: int) -> None:
    torch.set_num_threads(threads)
    onnxruntime.set_global_thread_pool_sizes(threads, 1)


def peers_for(w: fm.QuantizedWeight, x_type: str) -> list[Peer]:
    """`w` has no offsets."""
    layer = Layer(w, x_type)
    llama = [Peer("llama.cpp, int8 x", llama_cpp.Layer(w, held_to_avx2()).bind, False)] if llama_cpp.takes(w) else []
    rounding = openvino(layer, min(w.group_size or 128, 128)) if w.packed.format.integer else []
    return [*pytorch(layer), *onnx_runtime(layer), *openvino(layer), *rounding, *llama]
