"""An export's C interface, with arrays on an emulated GPU."""

from ctypes import c_void_p

import emulation
import numpy as np
import pytest

import fractalmm as fm
from benchmarks.gpu.on_device.from_c import CFunction, Refused, allocated
from fractalmm.packaging import publish
from fractalmm.packaging.contents import package_files
from fractalmm.schedules.cuda.tiling import GpuTiling
from fractalmm.schedules.settings import Schedule
from fractalmm.targets import GPUS

pytestmark = pytest.mark.usefixtures("gpu")
INT4 = fm.WeightQuantMatmul(256, 64, "float16", "int4", 128)


def exported(folder, op, *targets):
    def schedule(op, gpu):
        return Schedule((GpuTiling(0, 8, 1, parts=2, warpgroups=gpu.warpgroups),))

    files = package_files("kernels", {"run": op}, [GPUS[name] for name in targets], schedule, lambda *_: None)
    publish.write_folder(folder / "kernels", files)
    return CFunction(folder / "kernels", op)


@pytest.mark.parametrize(
    "op",
    [
        fm.WeightQuantMatmul(264, 40, "bfloat16", "int4", 64, offset=True, bias=True, order=True),
        fm.WeightQuantMatmul(320, 33, "float16", "int8", quant_scale=True, quant_offset=True),
        fm.AllGatherMatmul(288, 137, "float8_e4m3fn", mode="per_block", out="float32", bias=True),
        fm.AllGatherMatmul(288, 40, "float8_e5m2", mode="mx", transposed=True, scale_transposed=True),
    ],
    ids=["ordered", "int8 y", "per_block", "mx"],
)
def test_a_call_is_right_and_is_queued_on_the_callers_stream(tmp_path, op):
    function = exported(tmp_path, op, "cuda:sm_90a")
    function.verify(11)
    launches = emulation.count("launches")
    function.verify(3)
    assert emulation.count("launches") - launches <= 2 and emulation.count("last_stream") != 0


def test_a_wrong_kernel_gives_way_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("EMULATED_FAULT", "fmm_wgmma_wait<0>();|")
    exported(tmp_path / "both", INT4, "cuda:sm_90a", "cuda:sm_80").verify(3)
    with pytest.raises(Refused, match=r"361001.*its kernel gave a wrong answer"):
        exported(tmp_path / "alone", INT4, "cuda:sm_90a").verify(3)


def test_what_cannot_run_is_named_and_a_later_call_works(gpu, tmp_path, monkeypatch):
    function, memory = exported(tmp_path, INT4, "cuda:sm_90a"), np.empty(1 << 16, np.uint8)
    with allocated(memory.size) as first:
        there, host = ([c_void_p(start + (i << 14)) for i in range(4)] for start in (first.value, memory.ctypes.data))
        for addresses, setting, message in [
            ([there[0], host[1], *there[2:]], (), "161002.*on one device"),
            ([c_void_p(first.value + 8), *there[1:]], (), "161002.*aligned to 16 bytes"),
            ([*there[:3], first], (), "161002.*overlaps"),
            (host, (), "361001.*for GPUs alone"),
            (there, ("EMULATED_CAPABILITY", "89"), "361001.*no kernel that it runs"),
            (there, ("EMULATED_FULL", "1"), "361001.*on the GPU"),
        ]:
            with monkeypatch.context() as patch, pytest.raises(Refused, match=message):
                patch.setenv(*setting or ("EMULATED_FULL", "0"))
                function.first_phase(addresses, 1)
    function.verify(3)
