"""nvcc's and cuobjdump's jobs. It imports no TVM."""

import os
import shutil
import sysconfig
from pathlib import Path

from ...errors import CompileError
from ..toolchain import run_tool, scratch_folder


def tool(name: str) -> str:
    """From CUDA_HOME, the PATH, NVIDIA's Python packages, or the usual place."""
    homes = [Path(os.environ["CUDA_HOME"], "bin")] if "CUDA_HOME" in os.environ else []
    packaged = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/cu[0-9]*/bin"))
    folders = [*homes, *os.get_exec_path(), *packaged, "/usr/local/cuda/bin"]
    if found := shutil.which(name, path=os.pathsep.join(map(str, folders))):
        return found
    raise CompileError(f"CUDA kernels need {name}, which was not found. Install the CUDA toolkit, or the cuda extra.")


def device_code(source: str, architecture: str) -> bytes:
    """A fatbin. Unless the architecture is one capability's own, it has PTX too, which later GPUs compile."""
    virtual = architecture.replace("sm_", "compute_")
    code = architecture if architecture.endswith("a") else f"[{architecture},{virtual}]"
    with scratch_folder() as folder:
        (folder / "kernels.cu").write_text(source)
        options = "-fatbin", "-std=c++17", f"-gencode=arch={virtual},code={code}"
        run_tool([tool("nvcc"), *options, "kernels.cu", "-o", "kernels.fatbin"], folder)
        return (folder / "kernels.fatbin").read_bytes()


def disassembly(fatbin: bytes) -> str:
    """Each kernel's use of registers and memory, and its SASS."""
    with scratch_folder() as folder:
        (folder / "kernels.fatbin").write_bytes(fatbin)
        (folder / "nvdisasm").symlink_to(tool("nvdisasm"))
        command = ["env", f"NVDISASM_PATH={folder}", tool("cuobjdump"), "-res-usage", "-sass", "kernels.fatbin"]
        return run_tool(command, folder)
