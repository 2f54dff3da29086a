"""A compiler for quantised and collective matmuls, on Apache TVM."""

from .checkpoints.convert import convert
from .communicators.local import run_local
from .compiler import Kernel, compile
from .errors import ArgumentError, CollectiveError, CompileError, DeviceError, FormatError, MismatchError, TuningWarning
from .exporting import export
from .formats.packing import Packed, pack, unpack
from .formats.quantize import quantize
from .formats.scale_words import trans_quant_param
from .formats.weights import QuantizedWeight
from .functions import all_gather_matmul, weight_quant_matmul
from .quantize_operands import quantize_x1, quantize_x2, shard_x2
from .runtime.package import load
from .signatures import AllGatherMatmul, WeightQuantMatmul
from .sources import get_num_threads, set_num_threads, use
from .tuning import tune
from .weight_files import load_weights, save_weights

__version__ = "0.2.0"

__all__ = [
    "AllGatherMatmul",
    "ArgumentError",
    "CollectiveError",
    "CompileError",
    "DeviceError",
    "FormatError",
    "Kernel",
    "MismatchError",
    "Packed",
    "QuantizedWeight",
    "TuningWarning",
    "WeightQuantMatmul",
    "all_gather_matmul",
    "compile",
    "convert",
    "export",
    "get_num_threads",
    "load",
    "load_weights",
    "pack",
    "quantize",
    "quantize_x1",
    "quantize_x2",
    "run_local",
    "save_weights",
    "set_num_threads",
    "shard_x2",
    "trans_quant_param",
    "tune",
    "unpack",
    "use",
    "weight_quant_matmul",
]
