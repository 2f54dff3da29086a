"""Other libraries' kernels for the same shapes and types, on random weights of their own."""

from collections.abc import Callable
from typing import Any

import torch

from fractalmm.operators import GroupedMatmul, Operator, WeightQuantMatmul

Peer = Callable[[Any, int], Callable[[], Any]]
"""From an operator and m to a call, with a weight that no other call shares."""


def _random(dtype: Any, *shape: int) -> Any:
    values = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_()
    return (values if dtype.is_floating_point else values.abs() * 3 % 16).to(dtype)


def _cublas(op: Operator, m: int) -> Callable[[], Any]:
    x, weight = _random(torch.bfloat16, m, op.k), _random(torch.bfloat16, getattr(op, "columns", op.n), op.k)
    return lambda: x @ weight.T


def _grouped_mm(op: GroupedMatmul, m: int) -> Callable[[], Any]:
    """The experts have equal shares of the rows."""
    x, weights = _random(torch.bfloat16, m, op.k), _random(torch.bfloat16, op.experts, op.n, op.k).mT
    ends = torch.arange(1, op.experts + 1, dtype=torch.int32, device="cuda") * m // op.experts
    return lambda: torch._grouped_mm(x, weights, ends)


def _int4pack(op: WeightQuantMatmul, m: int) -> Callable[[], Any]:
    x, scales = _random(torch.bfloat16, m, op.k), _random(torch.bfloat16, op.k // op.group_size, op.columns, 2)
    weight = torch._convert_weight_to_int4pack(_random(torch.uint8, op.columns, op.k // 2), 8)
    return lambda: torch._weight_int4pack_mm(x, weight, op.group_size, scales)


def _int_mm(op: Operator, m: int) -> Callable[[], Any]:
    """Without the scales, which would be another kernel."""
    x, weight = _random(torch.int8, m, op.k), _random(torch.int8, op.n, op.k)
    return lambda: torch._int_mm(x, weight.T)


def _scaled_mm(op: Operator, m: int) -> Callable[[], Any]:
    """With one scale for each matrix, which is less work than one for each block."""
    x, weight, one = *(_random(torch.float8_e4m3fn, rows, op.k) for rows in (m, op.n)), _random(torch.float32, 1)
    return lambda: torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16)


def _gemlite(op: WeightQuantMatmul, m: int) -> Callable[[], Any]:
    from gemlite import DType, GemLiteLinear

    bits, group, x = int(op.weight[3:]), op.group_size or op.k, _random(torch.bfloat16, m, op.k)
    layer = GemLiteLinear(bits, group, op.k, op.n, input_dtype=DType.BF16, output_dtype=DType.BF16)
    layer.pack(_random(torch.uint8, op.n, op.k), _random(torch.bfloat16, op.n * op.k // group, 1), 8, None)
    return lambda: layer(x)


def _humming(op: WeightQuantMatmul, m: int) -> Callable[[], Any]:
    from humming.layer import HummingLayer

    config, x = {"dtype": op.weight, "group_size": op.group_size}, _random(torch.bfloat16, m, op.k)
    layer = HummingLayer(shape_n=op.n, shape_k=op.k, weight_config=config, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(_random(torch.bfloat16, op.n, op.k))
    layer.transform()
    return lambda: layer(x)


def peers_for(case: str) -> dict[str, Peer]:
    if case == "experts":
        return {"_grouped_mm bfloat16": _grouped_mm}
    weight_only: dict[str, Peer] = {"gemlite": _gemlite, "humming": _humming}
    own: dict[str, dict[str, Peer]] = {
        "int4": {"_weight_int4pack_mm": _int4pack, **weight_only},
        "int8": weight_only,
        "per_token": {"_int_mm": _int_mm},
        "per_block": {"_scaled_mm": _scaled_mm},
    }
    return {"cuBLAS bfloat16": _cublas, **own.get("int4" if case.startswith("int4") else case, {})}
