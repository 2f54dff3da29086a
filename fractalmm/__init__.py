"""A compiler for quantised and collective matmuls, on Apache TVM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import epilogues
from .checkpoints.convert import convert
from .epilogues import epilogue
from .errors import ArgumentError, CollectiveError, CompileError, DeviceError, FormatError, MismatchError, TuningWarning
from .formats.packing import Packed, pack, unpack
from .formats.quantize import quantize
from .formats.scale_words import trans_quant_param
from .formats.stacked import StackedWeight, stack
from .formats.weight_files import load_weights, save_weights
from .formats.weights import QuantizedWeight
from .functions import all_gather_matmul, grouped_matmul, matmul_all_reduce, matmul_reduce_scatter, weight_quant_matmul
from .operators import (
    AllGatherMatmul,
    AllGatherWeightQuantMatmul,
    GroupedMatmul,
    MatmulReduce,
    QuantizeX1,
    WeightQuantMatmul,
    WeightQuantMatmulReduce,
)
from .packaging.compiler import Kernel, compile
from .packaging.export import export
from .packaging.sources import get_num_threads, load, set_num_threads, use, used_operators
from .quantize_operands import quantize_x1, quantize_x2, shard_x2
from .runtime.communicators.gathering import Gathering
from .runtime.communicators.local import run_local
from .tuning import tune

if TYPE_CHECKING:
    from .schedules.cuda.tiling import GpuTiling as GpuTiling
    from .schedules.settings import Schedule as Schedule
    from .schedules.settings import Tiling as Tiling

__version__ = "0.2.0"
_IN_THE_COMPILER = {"Schedule": "settings", "Tiling": "settings", "GpuTiling": "cuda.tiling"}


def __getattr__(name: str) -> Any:
    """These load TVM, so they wait until they are asked for."""
    if name not in _IN_THE_COMPILER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".schedules.{_IN_THE_COMPILER[name]}", __name__), name)


__all__ = [
    "AllGatherMatmul",
    "AllGatherWeightQuantMatmul",
    "ArgumentError",
    "CollectiveError",
    "CompileError",
    "DeviceError",
    "FormatError",
    "Gathering",
    "GroupedMatmul",
    "Kernel",
    "MatmulReduce",
    "MismatchError",
    "Packed",
    "QuantizeX1",
    "QuantizedWeight",
    "StackedWeight",
    "TuningWarning",
    "WeightQuantMatmul",
    "WeightQuantMatmulReduce",
    "all_gather_matmul",
    "compile",
    "convert",
    "epilogue",
    "epilogues",
    "export",
    "get_num_threads",
    "grouped_matmul",
    "load",
    "load_weights",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "pack",
    "quantize",
    "quantize_x1",
    "quantize_x2",
    "run_local",
    "save_weights",
    "set_num_threads",
    "shard_x2",
    "stack",
    "trans_quant_param",
    "tune",
    "unpack",
    "use",
    "used_operators",
    "weight_quant_matmul",
]
