"""fractalmm in PyTorch: torch_npu's functions, custom ops, and layers."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .fusing import fuse
from .grouped import GroupedLinear
from .layers import QuantLinear
from .models import load_model, quantize_model, transformers_support
from .npu import (
    npu_all_gather_base_mm,
    npu_all_gather_quant_mm,
    npu_convert_weight_to_int4pack,
    npu_format_cast,
    npu_trans_quant_param,
    npu_weight_quant_batchmatmul,
)
from .npu_grouped import npu_grouped_matmul
from .npu_reduce import npu_mm_all_reduce_base, npu_mm_reduce_scatter_base
from .parallel import parallelize
from .parallel_layers import AllGatherLinear, ColumnParallelLinear, RowParallelLinear
from .static_step import CompiledStep, StaticStep

if TYPE_CHECKING:
    from .quantizer import FractalConfig as FractalConfig

with suppress(ImportError):  # transformers is optional
    transformers_support()


def __getattr__(name: str) -> Any:
    if name == "FractalConfig":
        return transformers_support().FractalConfig
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# For the arguments that relabel a tensor's bytes, under torch_npu's names.
hifloat8, int4, float4_e2m1fn_x2, float8_e8m0fnu = "hifloat8", "int4", "float4_e2m1fn_x2", "float8_e8m0fnu"

__all__ = [
    "AllGatherLinear",
    "ColumnParallelLinear",
    "CompiledStep",
    "GroupedLinear",
    "QuantLinear",
    "RowParallelLinear",
    "StaticStep",
    "fuse",
    "load_model",
    "npu_all_gather_base_mm",
    "npu_all_gather_quant_mm",
    "npu_convert_weight_to_int4pack",
    "npu_format_cast",
    "npu_grouped_matmul",
    "npu_mm_all_reduce_base",
    "npu_mm_reduce_scatter_base",
    "npu_trans_quant_param",
    "npu_weight_quant_batchmatmul",
    "parallelize",
    "quantize_model",
]
