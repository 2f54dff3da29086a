"""What the compiler emits."""

import re
from itertools import product

import numpy as np
import pytest
from support import constant_weight
from tvm import sym

import fractalmm as fm
from fractalmm.ir.definition import Definition
from fractalmm.ir.tensors import index
from fractalmm.schedules.prefetch import Position, weights_by_tile
from fractalmm.schedules.settings import Schedule, Tiling
from fractalmm.targets import CPUS

OP = fm.WeightQuantMatmul(576, 192, "bfloat16", "int4", 128)


@pytest.mark.parametrize(
    ("target", "weight", "instructions"),
    [
        ("x86-64-v4-bf16", "int4", [r"vdpbf16ps.*zmm", "vpermw", "prefetcht1"]),
        ("x86-64-v4", "int4", [r"vfmadd231ps.*zmm", r"vperm(d|ps).*zmm"]),
        ("x86-64-v3", "mxfp4", [r"vfmadd231ps.*ymm", r"vpshufb.*ymm"]),
        ("aarch64", "mxfp4", [r"fmla.*\.4s", "tbl", "prfm"]),
    ],
)
def test_each_target_uses_its_instructions(target, weight, instructions):
    assembly = fm.compile(fm.WeightQuantMatmul(256, 64, "bfloat16", weight), target).source("asm")
    assert [pattern for pattern in instructions if not re.search(pattern, assembly)] == []
    assert ("zmm" in assembly) == target.startswith("x86-64-v4")


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86-64-v4-vnni", "vpdpbusd.*zmm"),
        ("x86-64-v3-vnni", "{vex}.*vpdpbusd.*ymm"),
        ("x86-64-v3", "vpmaddwd.*ymm"),
        ("aarch64-dotprod", "sdot"),
    ],
)
def test_integer_modes_use_dot_products(target, instruction):
    assembly = fm.compile(fm.AllGatherMatmul(256, 64, "int8"), target).source("asm")
    assert re.search(instruction, assembly) and "vpmaddubsw" not in assembly


def test_sources():
    kernel = fm.compile(OP)
    te, tir = kernel.source("te"), kernel.source("tir")
    assert 'T.sblock("dot")' in te and "T.parallel" not in te
    assert "T.parallel" in tir and "def multiply_any" in tir
    assert f"def multiply_{kernel.schedule.tilings[0].up_to}(" in tir
    assert "define " in kernel.source("llvm")
    with pytest.raises(fm.ArgumentError, match="stage is 'ptx'"):
        kernel.source("ptx")


def test_a_kernel_for_another_machine_says_so_instead_of_running():
    other = next(cpu for cpu in CPUS.values() if cpu.machine != CPUS["portable"].machine)
    kernel = fm.compile(fm.WeightQuantMatmul(32, 16, "float16"), other.name)
    with pytest.raises(fm.CompileError, match=f"lacks the {other.machine} architecture"):
        kernel(np.ones((1, 32), "float16"), constant_weight("int4", 32, 16))


def test_a_missing_c_compiler_is_named(monkeypatch):
    fm.get_num_threads()
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(fm.CompileError, match="needs no-such-cc"):
        fm.compile(fm.WeightQuantMatmul(33, 17))


@pytest.mark.parametrize("limits", [(), (4,), (8, 4, 0), (0, 0), (4, 4, 0)])
def test_a_schedule_must_serve_every_number_of_rows(limits):
    with pytest.raises(fm.ArgumentError, match="must rise, and end with 0"):
        Schedule(tuple(Tiling(limit, 4, 1) for limit in limits))


@pytest.mark.parametrize("target", [name for name, cpu in CPUS.items() if cpu.base and name != "x86-64-v4-amx"])
def test_a_target_with_a_base_multiplies_quantised_weights_as_that_does(target):
    operators = (
        fm.WeightQuantMatmul(64, 64, x, weight, transposed=transposed)
        for x, weight, transposed in product(
            ("float16", "bfloat16", "float32"), ("int4", "int8", "mxfp4"), (False, True)
        )
    )
    assert all(CPUS[target].adds_nothing_for(op.computation()) for op in operators)


def test_a_schedule_and_the_stages_are_public_objects():
    import tvm

    few, many = fm.Tiling(up_to=4, rows=4, panels=1), fm.Tiling(up_to=0, rows=6, panels=1, row_tiles=16, buffered=True)
    kernel = fm.compile(fm.WeightQuantMatmul(64, 16), schedule=(schedule := fm.Schedule((few, many), fm.Gathering())))
    assert kernel.schedule == schedule and fm.GpuTiling(0, 8, 1).rows == 8
    assert {name.name_hint for name in kernel.te.get_global_vars()} == {"prepare", "multiply"}
    assert isinstance(kernel.tir["multiply_4"], tvm.tirx.PrimFunc) and kernel.source("tir") == kernel.tir.script()


def test_a_strip_prefetches_sideways_what_its_thread_reads_next():
    matmul = fm.WeightQuantMatmul(384, 64, "bfloat16", "int8", 128, transposed=True).computation()
    definition = Definition(matmul, CPUS["x86-64-v3"].dot_for(matmul).arithmetic)
    tiling, zero, simplify = Tiling(0, 1, 1, strips=4, sideways=True), index(0), sym.Analyzer().simplify
    stored = np.arange(384 * 64).reshape(matmul.b.shape)

    def prefetched(chunk, strip):
        at = Position(zero, zero, index(chunk), index(strip), (index(1), index(3)), zero, zero, zero, 4)
        wanted = weights_by_tile(definition, tiling, at, lambda amount: amount)
        return [int(simplify(wanted.byte(index(line)))) for line in range(wanted.count)]

    def read(chunk, strip):
        return np.array_split(stored, 3)[chunk][:, 16 * strip : 16 * strip + 16].ravel()[::64].tolist()

    assert prefetched(0, 1) == read(0, 2) and prefetched(0, 2) == read(1, 1) and prefetched(1, 2) == read(2, 1)
