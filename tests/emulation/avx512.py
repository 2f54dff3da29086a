"""Runs the AVX-512, VNNI and AMX targets on a CPU that has only AVX2.

A kernel is optimised for its own target. Then each instruction that it names is defined in plain LLVM IR, as Intel's
manual describes it, and the whole is compiled for AVX2. So all but LLVM's choice of instructions is checked.
"""

import re
from dataclasses import replace
from pathlib import Path

import tvm_ffi

from fractalmm import targets
from fractalmm.codegen import build, probes, toolchain
from fractalmm.targets.x86 import AVX2

PREFIX = "emulated:"


def _lanes(numbers):
    return f"<{len(numbers)} x i32> <{', '.join(f'i32 {number}' for number in numbers)}>"


def _lookup(kind, count, tables):
    """`tables` are the numbers of the operands that are looked up in. The second operand has the indices."""
    lanes, size = f"<{count} x {kind}>", count * len(tables)
    body = [f"%table = shufflevector {lanes} %a{tables[0]}, {lanes} %a{tables[-1]}, {_lanes(range(size))}"]
    body += [f"%memory = alloca <{size} x {kind}>", f"store <{size} x {kind}> %table, ptr %memory"]
    return "\n".join(
        [
            *body,
            f"%low = and {lanes} %a1, splat ({kind} {size - 1})",
            f"%places = getelementptr {kind}, ptr %memory, {lanes} %low",
            f"%result = call {lanes} @llvm.masked.gather.v{count}{kind}.v{count}p0"
            f"(<{count} x ptr> align 1 %places, <{count} x i1> splat (i1 true), {lanes} poison)",
        ]
    )


def _integer_dot(count, depth, first, second, total):
    """`first` and `second` are each an operand's number and how it is widened."""
    narrow, wide, sums = f"<{count * depth} x i{32 // depth}>", f"<{count * depth} x i32>", f"<{count} x i32>"
    body = [f"%w{side} = {how} {narrow} %a{number} to {wide}" for side, (number, how) in enumerate((first, second))]
    body.append(f"%products = mul {wide} %w0, %w1")
    for e in range(depth):
        body.append(f"%p{e} = shufflevector {wide} %products, {wide} poison, {_lanes(range(e, count * depth, depth))}")
        body.append(f"{(following := '%result' if e == depth - 1 else f'%s{e}')} = add {sums} {total}, %p{e}")
        total = following
    return "\n".join(body)


def _in_halves(whole, half, name):
    """An instruction on two vectors of bytes that does the same in each 128 bits as AVX2's."""
    body = []
    for part in (0, 1):
        lanes = _lanes(range(32 * part, 32 * part + 32))
        body += [f"%x{side}{part} = shufflevector <64 x i8> %a{side}, <64 x i8> poison, {lanes}" for side in (0, 1)]
        body.append(f"%r{part} = call {half} @llvm.x86.{name}(<32 x i8> %x0{part}, <32 x i8> %x1{part})")
    return "\n".join([*body, f"%result = shufflevector {half} %r0, {half} %r1, {_lanes(range(int(whole[1:3])))}"])


def _dpbf16ps():
    """The odd product first. Subnormal inputs and sums count as zero."""
    words, floats = "<16 x i32>", "<16 x float>"

    def flushed(name, bits):
        return [
            f"{name}.exponent = and {words} {bits}, splat (i32 {0xFF << 23})",
            f"{name}.tiny = icmp eq {words} {name}.exponent, zeroinitializer",
            f"{name}.sign = and {words} {bits}, splat (i32 {-1 << 31})",
            f"{name}.kept = select <16 x i1> {name}.tiny, {words} {name}.sign, {words} {bits}",
            f"{name} = bitcast {words} {name}.kept to {floats}",
        ]

    body = [f"%pairs{side} = bitcast <32 x bfloat> %a{side} to {words}" for side in (1, 2)]
    body += [f"%given = bitcast {floats} %a0 to {words}", *flushed("%total", "%given")]
    for half, take, amount, before, after in (
        ("odd", "and", -1 << 16, "%total", "%partial"),
        ("even", "shl", 16, "%partial", "%result"),
    ):
        for side in (1, 2):
            body.append(f"%{half}{side}.bits = {take} {words} %pairs{side}, splat (i32 {amount})")
            body += flushed(f"%{half}{side}", f"%{half}{side}.bits")
        body.append(
            f"%{half} = call {floats} @llvm.fma.v16f32({floats} %{half}1, {floats} %{half}2, {floats} {before})"
        )
        body += [f"%{half}.bits = bitcast {floats} %{half} to {words}", *flushed(after, f"%{half}.bits")]
    return "\n".join(body)


_INSTRUCTIONS = {
    "avx512.permvar.si.512": _lookup("i32", 16, [0]),
    "avx512.permvar.hi.512": _lookup("i16", 32, [0]),
    "avx512.vpermi2var.qi.512": _lookup("i8", 64, [0, 2]),
    "avx512.pshuf.b.512": _in_halves("<64 x i8>", "<32 x i8>", "avx2.pshuf.b"),
    "avx512.pmaddubs.w.512": _in_halves("<32 x i16>", "<16 x i16>", "avx2.pmadd.ub.sw"),
    "avx512.pmaddw.d.512": _integer_dot(16, 2, (0, "sext"), (1, "sext"), "zeroinitializer"),
    "avx512.vpdpbusd.512": _integer_dot(16, 4, (1, "zext"), (2, "sext"), "%a0"),
    "avx512.vpdpbusd.256": _integer_dot(8, 4, (1, "zext"), (2, "sext"), "%a0"),
    "avx512.mask.vcvtph2ps.512": (  # TVM leaves no lane masked
        "%halves = bitcast <16 x i16> %a0 to <16 x half>\n%result = fpext <16 x half> %halves to <16 x float>"
    ),
    "avx512bf16.dpbf16ps.512": _dpbf16ps(),
}


def _definition(declaration):
    result, name, operands = declaration.groups()
    parameters = ", ".join(
        f"{kind} %a{number}" for number, kind in enumerate(operands.replace(" immarg", "").split(", "))
    )
    return (
        f"define internal {result} @llvm.x86.{name}({parameters}) {{\n{_INSTRUCTIONS[name]}\nret {result} %result\n}}"
    )


def _for_avx2(source):
    source = re.sub(r"declare (<.*?>) @llvm\.x86\.(avx512\S*)\((.*)\).*", _definition, source)
    source = source.replace("@llvm.x86.avx512", "@emulated.avx512").replace("x86-64-v4", AVX2.model)
    source = re.sub(r"\+(avx512\w+|avxvnni|amx-\w+)", "+avx2", source)
    source = re.sub(r"@llvm\.x86\.((?:ldtile|tile|tdpb)\w+)", r"@emulated_\1", source)
    source = re.sub(r"(?m)^(declare void @emulated_.*\)).*", lambda found: found[1].replace(" immarg", ""), source)
    source = source.replace(" dllexport", "")  # TVM writes it even where LLVM's parser forbids it
    with toolchain.scratch_folder() as folder:
        (folder / "kernel.ll").write_text(source)
        return tvm_ffi.load_module(str(folder / "kernel.ll"))


def install():
    """From now on, `PREFIX` before such a target's name gives the emulated one."""
    resolve, to_llvm, twins = targets.resolve, build.to_llvm, {}
    for cpu in (targets.amx.AMX, *targets.x86.TARGETS):
        twins[PREFIX + cpu.name] = replace(cpu, features=AVX2.features, tuning=tuple(cpu.llvm_options["mattr"]))

    def lowered(module, cpu, *packed):
        llvm = to_llvm(module, cpu, *packed)
        return _for_avx2(llvm.inspect_source("ll")) if cpu in twins.values() else llvm

    def linked(architecture, objects, *flags):
        uses_tiles = any(b"emulated_ldtilecfg" in code for code in objects)
        return link(architecture, objects, *flags, *[str(Path(__file__).with_name("amx.c"))] * uses_tiles)

    probes.to_llvm = lowered
    link, toolchain.link_kernels = toolchain.link_kernels, linked
    targets.resolve, build.to_llvm = lambda target, features: twins.get(target) or resolve(target, features), lowered
