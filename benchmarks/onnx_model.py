"""ONNX Runtime's weight-only matmul as a model of one node."""

from typing import Any

import numpy as np
import onnx


def matmul_nbits_model(codes: np.ndarray, scale: np.ndarray, bits: int, group: int, accuracy_level: int) -> bytes:
    """An ONNX model of signed `codes` (n, k), given as bit patterns, and float32 `scale` (n, k / group)."""
    n, k = codes.shape
    biased = codes ^ (1 << bits - 1)
    stored = biased[:, 0::2] | biased[:, 1::2] << 4 if bits == 4 else biased
    settings: dict[str, Any] = {"K": k, "N": n, "bits": bits, "block_size": group, "accuracy_level": accuracy_level}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMulNBits", ["x", "w", "scale"], ["y"], domain="com.microsoft", **settings)],
        "layer",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["m", k])],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["m", n])],
        [
            onnx.numpy_helper.from_array(stored.reshape(n, k // group, -1), "w"),
            onnx.numpy_helper.from_array(scale, "scale"),
        ],
    )
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    return bytes(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())
