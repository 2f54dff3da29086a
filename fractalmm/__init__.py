"""A compiler for quantised and collective matmuls, on Apache TVM."""

from .compiler import Kernel, compile, get_num_threads, set_num_threads
from .errors import ArgumentError, CompileError
from .formats.packing import Packed, pack, unpack
from .formats.quantize import quantize
from .formats.scale_words import trans_quant_param
from .formats.weights import QuantizedWeight
from .functions import weight_quant_matmul
from .signatures import WeightQuantMatmul

__all__ = [
    "ArgumentError",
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
