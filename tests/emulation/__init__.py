"""A GPU on the CPU, for tests: stand-ins for nvcc, the driver, and the CUDA side of PyTorch and CuPy.

The kernels' source, the host's code and the runtime are the real ones. It cannot show how fast they are, and a
misreading of the PTX manual that it shares with them would pass.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from .nvcc import KERNEL_COMPILER

HERE = Path(__file__).parent


def build(folder):
    """Makes the driver and nvcc in `folder`, and gives the environment in which they are found."""
    (folder / "bin").mkdir()
    (folder / "bin" / "nvcc").write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{HERE / "nvcc.py"}" "$@"\n')
    (folder / "bin" / "nvcc").chmod(0o755)
    flags = "-std=c++17", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
    subprocess.run(["g++", *flags, *HERE.glob("*.cc"), "-o", folder / "libcuda.so.1"], check=True)
    subprocess.run([*KERNEL_COMPILER, "-xc++-header", HERE / "device.h", "-o", folder / "device.h.gch"], check=True)
    return {"CUDA_HOME": str(folder), "XDG_CACHE_HOME": str(folder / "cache")}


def driver():
    """Once it is loaded, it answers to its name."""
    return ctypes.CDLL(str(Path(os.environ["CUDA_HOME"], "libcuda.so.1")))


def count(name):
    return ctypes.c_long.in_dll(driver(), f"emulated_{name}").value


def start():
    """Gives this process the emulated GPU for good."""
    from .libraries import patch_torch

    driver()
    patch_torch(setattr)
