"""What the emulation and the launcher assume, against NVIDIA's own headers."""

import subprocess
from pathlib import Path

import pytest
import tvm

from fractalmm.codegen import cuda

TESTS, CUTE = Path(__file__).parent, Path(tvm.__file__).parent / "3rdparty" / "cutlass" / "include"
SAME_AS_THE_DRIVER = """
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


def test_the_launcher_lays_out_what_the_driver_reads(headers):
    command = "gcc", "-fsyntax-only", *headers, f"-I{Path(cuda.__file__).parent}", "-xc", "-"
    done = subprocess.run(command, input=SAME_AS_THE_DRIVER, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
