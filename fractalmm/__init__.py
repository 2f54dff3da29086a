"""A compiler for quantised and collective matmuls, on Apache TVM."""

from .communicators.local import run_local
from .compiler import Kernel, compile, get_num_threads, set_num_threads
from .errors import ArgumentError, CollectiveError, CompileError, MismatchError
from .formats.packing import Packed, pack, unpack
from .formats.quantize import quantize
from .formats.scale_words import trans_quant_param
from .formats.weights import QuantizedWeight
from .functions import all_gather_matmul, weight_quant_matmul
from .quantize_operands import quantize_x1, quantize_x2
from .signatures import AllGatherMatmul, WeightQuantMatmul

__all__ = [
    "AllGatherMatmul",
    "ArgumentError",
    "CollectiveError",
    "MismatchError",
    "all_gather_matmul",
    "quantize_x1",
    "quantize_x2",
    "run_local",
    "CompileError",
    "Kernel",
    "Packed",
    "QuantizedWeight",
    "WeightQuantMatmul",
    "compile",
    "get_num_threads",
    "pack",
    "quantize",
    "set_num_threads",
    "trans_quant_param",
    "unpack",
    "weight_quant_matmul",
]
