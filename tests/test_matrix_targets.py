"""AMX under emulation, and the known answers that such a target must give. Arm's run in test_export_c.py."""

import ctypes
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FP4, bits, examples, fenced, lacking, require, thorough

import fractalmm as fm
from benchmarks.gpu.on_device.from_c import CFunction
from fractalmm import targets, verification
from fractalmm.codegen import build, probes, toolchain
from fractalmm.formats.table import FP8
from fractalmm.packaging import compiler
from fractalmm.schedules.space import CpuSpace
from fractalmm.targets import CPUS, x86
from fractalmm.tuning import measure

pytestmark = pytest.mark.skipif(bool(lacking("x86-64-v3")), reason="it emulates AMX with AVX2")
AMX = "x86-64-v4-amx"
OPERATORS = [
    fm.WeightQuantMatmul(1040, 70, "bfloat16", "int4", 96, offset=True, bias=True, transposed=True),
    fm.WeightQuantMatmul(330, 70, "float16", "int4", 64, offset=True, activations="int8"),
    fm.WeightQuantMatmul(70, 40, "float32", "mxfp4", activations="int8"),
    fm.WeightQuantMatmul(548, 33, "bfloat16", FP8[0]),
    fm.AllGatherMatmul(1100, 50, "int8", mode="per_token", layout="nd"),
    fm.AllGatherMatmul(96, 50, FP4),
]


def results(op, schedule, rows):
    kernel, rng = fm.compile(op, require(AMX), schedule=schedule), np.random.default_rng(0)
    assert "tdpb" in kernel.source("tir")
    given = op.random_arguments(rows[-1], rng)
    expected = op.expected([given])
    if op.is_collective():
        expected.check(y := op.alone(kernel, given))
        return y
    found = [op.alone(kernel, given | {"x": fenced(given["x"][:m])}) for m in rows]
    assert all(np.array_equal(bits(y), bits(found[-1][: len(y)])) for y in found)
    expected.check(found[-1])
    return found[-1]


@pytest.mark.parametrize("op", [*OPERATORS[::2], *map(thorough, OPERATORS[1::2])], ids=lambda op: f"{op.k}x{op.n}")
def test_a_row_is_right_and_has_the_same_bits_in_any_tile(op):
    results(op, None, (1, 15, 16, 17, 32, 33, 70, 300))


@examples(2)
@given(st.sampled_from(OPERATORS), st.sampled_from([3, 20, 100]), st.data())
def test_any_tiling_that_the_tuner_may_try_gives_the_defaults_bits(op, m, data):
    space = CpuSpace(op.computation(), CPUS[AMX], m)
    tiling = space.setting({name: data.draw(st.sampled_from(values)) for name, values in space.axes.items()})
    assert np.array_equal(bits(results(op, fm.Schedule((tiling,)), (m,))), bits(results(op, None, (m,))))


@pytest.mark.parametrize("target", [AMX, "aarch64-i8mm"])
def test_the_instructions_reach_the_assembly(target):
    names = ("tdpbssd", "tdpbf16ps") if target == AMX else ("smmla", "bfmmla")
    for name, dtype in zip(names, ("int8", "bfloat16"), strict=True):
        kernel = fm.compile(fm.AllGatherMatmul(512, 64, dtype), target, schedule=fm.Schedule((fm.Tiling(0, 3, 1),)))
        assert f"\t{name}\t" in kernel.source("asm")


def test_the_probe_of_the_peak_does_the_products_that_it_counts():
    cpu = targets.resolve(require(AMX), set())
    dot, ones = cpu.dots[0], np.ones(probes.operand_count(cpu, cpu.dots[0]), np.int8)
    totals = np.zeros((2, probes.chains(cpu, dot) * 16), np.int32)
    measure._probe(cpu, dot)(totals, ones, ones, 3)
    assert (totals == 3 * dot.arithmetic.reach).all()


def test_bfmmla_is_used_only_where_k_leaves_room_for_its_rounding():
    def name(k):
        return CPUS["aarch64-i8mm"].dot_for(fm.WeightQuantMatmul(k, 16).computation()).name

    assert (name(287), name(288)) == ("fma", "bfmmla")


@pytest.mark.parametrize(("has_amx", "permitted"), [(1, 1), (1, 0), (0, 1)])
def test_amx_counts_only_if_linux_lends_it(has_amx, permitted, tmp_path):
    (tmp_path / "main.c").write_text(f"""
        #include <cpuid.h>
        #include <stdio.h>
        #include <unistd.h>
        #define __get_cpuid_count(leaf, part, a, b, c, d) (*(a) = 0, *(d) = {has_amx} * 0x3400000)
        #define syscall(number, request, feature) (request == 0x1023 && feature == 18 && {permitted} ? 0 : -1)
        {toolchain.sources("machine.c")["machine.c"].decode()}
        int main(void) {{ puts(fmm_features()); }}""")
    subprocess.run(["gcc", "main.c"], cwd=tmp_path, check=True)
    features = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, check=True).stdout.split()
    assert ({"amx-tile", "amx-bf16", "amx-int8"} <= set(features)) == bool(has_amx and permitted)


class TestKnownAnswers:
    """Here `x86-64-v3-vnni` is an unproven target that this CPU runs, with AVX2's instructions."""

    OP, TARGET = fm.AllGatherMatmul(96, 40, "int8"), "x86-64-v3-vnni"

    @pytest.fixture(params=["sound", "faulty"])
    def is_faulty(self, request, monkeypatch, tmp_path):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        dot, target = x86.AVX2.dots[0], CPUS[self.TARGET]
        faulty = request.param == "faulty"
        emit = (lambda total, a, b: dot.emit(total, b, b)) if faulty else dot.emit
        changes = {"dots": (type(dot)(request.param, dot.arithmetic, emit, dot.exact_for),)}
        for name, value in (changes | {"features": x86.AVX2.features}).items():
            monkeypatch.setitem(vars(target), name, value)
        for module in (build, compiler):
            monkeypatch.setattr(module, "UNPROVEN", {"avx2"})
        return faulty

    def test_a_compiled_kernel(self, is_faulty, recwarn, monkeypatch):
        kernel = fm.compile(self.OP, self.TARGET)
        verification.verify(self.OP, kernel)
        assert kernel.target == ("x86-64-v3" if is_faulty else self.TARGET)
        assert any("is wrong on this CPU" in str(each.message) for each in recwarn) == is_faulty
        if not is_faulty:  # the cache remembers, so nothing is compiled or checked again
            monkeypatch.setattr(compiler, "check_on_cpu", None)
            verification.verify(self.OP, fm.compile(self.OP, self.TARGET))

    def test_an_export(self, is_faulty, recwarn, tmp_path, monkeypatch):
        folder = fm.export({"run": self.OP}, tmp_path / "kernels", [self.TARGET, "x86-64-v3"])
        package = fm.load(folder)
        verification.verify(self.OP, package.run)
        assert package.targets["run"] == ("x86-64-v3" if is_faulty else self.TARGET)
        assert any("is wrong on this CPU" in str(each.message) for each in recwarn) == is_faulty

        given, y = self.OP.random_arguments(5, np.random.default_rng(0)), np.empty((5, 40), "bfloat16")
        arrays = [*(array for array in self.OP.bind(self.OP, **given).inputs if array is not None), y]
        function, addresses = CFunction(folder, self.OP), [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        size, executor = function.first_phase([*addresses, None], 5)
        function._call("kernels_run", ctypes.create_string_buffer(size.value), size, executor, None)
        self.OP.expected([given]).check(y)
