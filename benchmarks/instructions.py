"""Holds a whole process, peers included, to AVX2."""

import ctypes
import os
import platform
from pathlib import Path

import numpy as np

from fractalmm.codegen import toolchain
from fractalmm.packaging.host import this_machine
from fractalmm.targets.x86 import AVX2

from .onnx_model import matmul_nbits_model

AVX2_ENVIRONMENT = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
"""For PyTorch and OpenVINO, from the start of the process."""


def beyond_avx2() -> bool:
    return this_machine().features > set(AVX2.features)


def held_to_avx2() -> bool:
    return os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2"


def hold_the_rest() -> None:
    """Ours, and ONNX Runtime, which has no such setting: it is shown a lesser CPU while it chooses its kernels."""
    vars(this_machine())["features"] = frozenset(AVX2.features)
    source = Path(__file__).with_name("lesser_cpu.c")
    with toolchain.scratch_folder() as folder:
        (folder / "lesser_cpu.so").write_bytes(
            toolchain.link_files(platform.machine(), {source.name: source.read_bytes()})
        )
        library = ctypes.CDLL(str(folder / "lesser_cpu.so"))
    model = matmul_nbits_model(np.zeros((16, 32), np.uint8), np.ones((16, 1), np.float32), 4, 32, 1)
    if library.show_lesser_cpu(1):
        raise OSError("this system cannot intercept CPUID, so ONNX Runtime cannot be held to AVX2")
    try:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a thread started now would inherit the interception
        onnxruntime.InferenceSession(model, options).run(None, {"x": np.ones((1, 32), np.float32)})
    finally:
        library.show_lesser_cpu(0)
