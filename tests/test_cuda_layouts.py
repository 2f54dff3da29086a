"""What the emulation and the launcher assume, against NVIDIA's own headers."""

import subprocess
from pathlib import Path

import pytest
import tvm

from fractalmm.runtime import native

TESTS, CUTE = Path(__file__).parent, Path(tvm.__file__).parent / "3rdparty" / "cutlass" / "include"
SAME_IN_THE_LAUNCHER = """
#include <stddef.h>
#include <cuda.h>
#include "launcher.c"
#define SAME(ours, theirs) _Static_assert((int)(ours) == (int)(theirs), #ours);
SAME(sizeof(attribute), sizeof(CUlaunchAttribute)) SAME(offsetof(attribute, value), offsetof(CUlaunchAttribute, value))
SAME(sizeof(tensor_map), sizeof(CUtensorMap)) SAME(_Alignof(tensor_map) % _Alignof(CUtensorMap), 0)
SAME(offsetof(config, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes))
SAME(offsetof(config, stream), offsetof(CUlaunchConfig, hStream))
SAME(offsetof(config, count), offsetof(CUlaunchConfig, numAttrs))
SAME(CLUSTER_DIMENSION, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
SAME(PROGRAMMATIC_STREAM_SERIALIZATION, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
SAME(L2_PROMOTION_256B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B) SAME(BYTES, CU_TENSOR_MAP_DATA_TYPE_UINT8)
SAME(SWIZZLE(32), CU_TENSOR_MAP_SWIZZLE_32B) SAME(SWIZZLE(64), CU_TENSOR_MAP_SWIZZLE_64B)
SAME(SWIZZLE(128), CU_TENSOR_MAP_SWIZZLE_128B)
"""
SAME_IN_THE_LOADER = """
#include <cuda.h>
#include "cuda.c"
_Static_assert(MOST_SHARED_BYTES == (int)CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, "");
_Static_assert(NO_DEVICE == (int)CUDA_ERROR_NO_DEVICE, "");
#define SAME(ours, theirs) _Static_assert((int)(ours) == (int)(theirs), #ours);
SAME(MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) SAME(DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
SAME(DEVICE_MEMORY, CU_MEMORYTYPE_DEVICE) SAME(MULTIPROCESSORS, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
SAME(MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) SAME(MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
SAME(DYNAMIC_SHARED_BYTES, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) SAME(NON_BLOCKING, CU_STREAM_NON_BLOCKING)
SAME(MOST_THREADS, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
SAME(RELAXED_CAPTURE, CU_STREAM_CAPTURE_MODE_RELAXED) SAME(OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY)
"""


@pytest.fixture
def headers():
    """Those of the cuda extra."""
    (folder,) = (path.parent for path in CUTE.parents[3].glob("nvidia/cu*/include/cuda.h"))
    return f"-I{folder}", f"-I{folder / 'cccl'}"


def test_the_emulated_layouts_are_cutes(headers, tmp_path):
    folders = *headers, f"-I{CUTE}", f"-I{TESTS / 'emulation'}"
    subprocess.run(["g++", "-std=c++17", "-w", *folders, TESTS / "against_cute.cc", "-o", tmp_path / "a"], check=True)
    printed = subprocess.check_output([tmp_path / "a"], text=True)
    assert "differs" not in printed and int(printed.split()[-1]) > 60_000


@pytest.mark.parametrize("source", [SAME_IN_THE_LAUNCHER, SAME_IN_THE_LOADER], ids=["launcher", "loader"])
def test_our_structures_and_constants_are_the_drivers(headers, source):
    command = "gcc", "-fsyntax-only", *headers, f"-I{Path(native.__file__).parent}", "-xc", "-"
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
