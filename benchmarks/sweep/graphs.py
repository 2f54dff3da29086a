"""A case as a call of a compiled graph: PyTorch's, or Relax's."""

from itertools import batched, cycle
from typing import Any

import numpy as np
import torch

import fractalmm as fm
from fractalmm.tuning.measure import Call

from ..relax import libraries
from .interfaces import layers_for

_LAYERS = 8


def compiled_call(op: fm.WeightQuantMatmul, arguments: dict[str, Any], copies: int) -> tuple[Call, int]:
    """With the number of layers in its graph. A model has many, so it pays for PyTorch's guards only once."""
    count = min(copies, _LAYERS)
    layers, given = layers_for(op, arguments, copies - copies % count)
    torch.compiler.reset()
    graph = torch.compile(lambda some, *given: [layer(*given) for layer in some], fullgraph=True, dynamic=False)
    cold = cycle(list(batched(layers, count, strict=True)))
    return lambda: graph(next(cold), *given)[0], count


def relax_call(op: fm.WeightQuantMatmul, arguments: dict[str, Any], copies: int) -> tuple[Call, fm.QuantizedWeight]:
    """With the weight that the pass makes."""
    import tvm

    dense, x = arguments["w"].dequantize(op.x), tvm.runtime.tensor(arguments["x"])
    weight = "mxfp4" if op.scale.endswith("e8m0fnu") else op.weight
    options: dict[str, Any] = {"offset": bool(op.offset), "transposed": op.transposed, "group_size": op.group_size}
    options |= {} if weight == "mxfp4" else {"scale_dtype": op.scale}
    target = fm.compile(op).target
    cold = libraries(
        dense, copies, arguments["bias"], dtype=weight, **options, activations=op.activations, targets=[target]
    )
    return lambda: next(cold)(x), fm.quantize(np.asarray(dense), weight, **options)
