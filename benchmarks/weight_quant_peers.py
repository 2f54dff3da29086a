"""The other libraries' weight-only kernels, each with its best settings and prepacked, cold weights."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import onnxruntime
import torch

import fractalmm as fm
from fractalmm.arrays import like
from fractalmm.formats.table import FP4, round_up
from fractalmm.measure import Call, cold_copies

from .onnx_model import matmul_nbits_model

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then falls back to a silent stub
import openvino as ov  # noqa: E402
import openvino.opset13 as ops  # noqa: E402

_WARMING_PRODUCTS = 10**11


@dataclass(frozen=True)
class Peer:
    name: str
    bind: Callable[[np.ndarray], Call]
    """From x to a call that multiplies it by the next cold weight. Any conversion of x is left out of the time."""
    exact: bool = True
    """Whether it leaves the activations unrounded."""


class Layer:
    """A weight as (n, groups, group) codes and (n, groups) scales, with k padded to whole groups as the peers need."""

    def __init__(self, w: fm.QuantizedWeight, x_type: str) -> None:
        self.w, self.x_type, (k, self.n) = w, x_type, w.shape
        self.group = w.group_size or k
        self.k = round_up(k, self.group)
        self.codes = np.pad(w.packed.codes().T, ((0, 0), (0, self.k - k)))
        self.scale = np.ascontiguousarray(np.atleast_2d(w.scale).T)
        self.copies = range(cold_copies(w.nbytes))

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
    scale = _tensor(layer.scale)

    def prepare(x: np.ndarray) -> Any:
        return _tensor(layer.padded(x))

    if layer.w.dtype == "int8":
        codes = _tensor(layer.codes.view(np.int8))
        weights = [(codes.clone(), scale[:, 0].clone()) for _ in layer.copies]
        return [Peer("PyTorch", _rotating(weights, prepare, lambda x, w: torch._weight_int8pack_mm(x, *w)))]
    if layer.w.dtype == "int4":
        packed = torch._convert_weight_to_int4pack_for_cpu(_tensor((layer.codes ^ 8).astype(np.int32)), 1)
        scales = torch.stack([scale.T, torch.zeros_like(scale.T)], -1).contiguous()
        weights = [(packed.clone(), layer.group, scales.clone()) for _ in layer.copies]
        return [Peer("PyTorch", _rotating(weights, prepare, lambda x, w: torch._weight_int4pack_mm_for_cpu(x, *w)))]
    # PyTorch has no MXFP4 kernel on the CPU. What it can do is multiply by a dense copy, which is exact in 16 bits.
    dense = _tensor(layer.w.dequantize(layer.x_type).T)
    copies = [dense.clone() for _ in range(cold_copies(dense.nbytes))]
    return [Peer("PyTorch", _rotating(copies, prepare, torch.nn.functional.linear))]


def onnx_runtime(layer: Layer) -> list[Peer]:
    if layer.w.dtype == FP4:
        return []
    # It has no per-channel mode, so a column's scale is repeated over the longest blocks that it takes.
    group = layer.w.group_size or next(size for size in (256, 128, 64, 32, 16) if layer.k % size == 0)
    scale = np.broadcast_to(layer.scale.astype(np.float32), (layer.n, layer.k // group))
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False

    def bind(accuracy_level: int) -> Any:
        model = matmul_nbits_model(layer.codes, scale, layer.w.packed.format.bits, group, accuracy_level)
        sessions = [onnxruntime.InferenceSession(model, options) for _ in layer.copies]
        return _rotating(sessions, lambda x: {"x": layer.padded(x, np.float32)}, lambda x, s: s.run(None, x)[0])

    return [Peer("ONNX Runtime", bind(1)), Peer("ONNX Runtime, int8 x", bind(4), exact=False)]


def openvino(layer: Layer) -> list[Peer]:
    # It has no float16 arithmetic here, and bfloat16 would round float16 activations.
    bfloat16 = layer.x_type == "bfloat16"
    precision = ov.Type.bf16 if bfloat16 else ov.Type.f32
    element = {"int4": ov.Type.i4, "int8": ov.Type.i8, FP4: ov.Type.f4e2m1}[layer.w.dtype]
    stored = layer.codes if layer.w.dtype == "int8" else layer.codes[:, 0::2] | layer.codes[:, 1::2] << 4
    shape = [layer.n, layer.k // layer.group, layer.group] if layer.w.group_size else [layer.n, layer.k]
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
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
            (ov.Type.f8e8m0, layer.scale) if element == ov.Type.f4e2m1 else (ov.Type.f16, layer.scale.astype("f2"))
        )
        weight = ops.multiply(constant(element, shape, stored), constant(kind, [*shape[:-1], 1], scale))
        weight = ops.reshape(weight, [layer.n, layer.k], False) if layer.w.group_size else weight
        y = ops.convert(ops.matmul(ops.convert(x, ov.Type.f32), weight, False, True), precision)
        return core.compile_model(ov.Model([y], [x]), "CPU", settings).create_infer_request()

    requests = [request() for _ in layer.copies]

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

    return [Peer("OpenVINO", lambda x: partial(multiply, prepare(x)))]


def use_threads(threads: int) -> None:
    torch.set_num_threads(threads)
    onnxruntime.set_global_thread_pool_sizes(threads, 1)


def peers_for(w: fm.QuantizedWeight, x_type: str) -> list[Peer]:
    layer = Layer(w, x_type)
    return [*pytorch(layer), *onnx_runtime(layer), *openvino(layer)]
