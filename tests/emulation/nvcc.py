"""A stand-in for nvcc. It rewrites each PTX statement as a call into device.h, and g++ compiles the rest as it is."""

import os
import re
import struct
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CHECKS = "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"
KERNEL_COMPILER = "g++", "-std=c++17", "-Og", "-w", "-fPIC", "-fno-strict-aliasing", "-fwrapv", *CHECKS
COUNTED = "mbarrier::complete_tx::bytes"
INSTRUCTIONS = {
    r"prmt\.b32": "prmt",
    r"lop3\.b32": "lop3",
    r"setp\.eq\.u32": "setp_eq",
    r"selp\.u32": "selp",
    r"elect\.sync": "elect",
    r"fma\.rn\.(b?f16)x2": r"fma<ptx::\1>",
    r"cvt\.rn\.f16x2\.e4m3x2": "cvt_e4m3",
    r"cvt\.f32\.f16": "cvt_f16",
    r"cvt\.rn\.bf16\.f32": "cvt_bf16",
    r"cvt\.rn\.satfinite\.(e\dm\d)x2\.f32": r"cvt_saturating<ptx::\1>",
    r"prefetch\.global\.L2": "prefetch",
    r"ldmatrix\.sync\.aligned\.m8n8\.x(\d)\.shared\.b16": r"ldmatrix<\1, false>",
    r"ldmatrix\.sync\.aligned\.m8n8\.x(\d)\.trans\.shared\.b16": r"ldmatrix<\1, true>",
    r"mma\.sync\.aligned\.m16n8k(\d+)\.row\.col\.([fs]32)\.(\w+)\.(\w+)\.\2": r"mma<\1, ptx::\3, ptx::\4>",
    r"cp\.async\.cg\.shared\.global": "cp_async",
    r"cp\.async\.(commit|wait)_group": r"cp_async_\1",
    rf"cp\.async\.bulk\.shared::cluster\.global\.{COUNTED}": "cp_async_bulk",
    r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32": "setmaxnreg",
    r"cp\.async\.bulk\.prefetch\.L2\.global": "cp_async_bulk_prefetch",
    rf"cp\.async\.bulk\.tensor\.2d\.shared::cluster\.global\.{COUNTED}(\.multicast::cluster)?": "cp_async_bulk_tensor",
    rf"st\.async\.weak\.shared::cluster\.{COUNTED}\.v4\.f32": "st_async",
    r"mapa\.shared::cluster\.u32": "mapa",
    r"barrier\.cluster\.wait\.aligned": "meet_cluster",
    r"griddepcontrol\.wait": "griddepcontrol_wait",
    r"barrier\.cluster\.arrive\.relaxed\.aligned|fence\.mbarrier_init\.release\.cluster": "nothing",
    r"griddepcontrol\.launch_dependents|prefetch\.tensormap": "nothing",
    r"mbarrier\.(init|arrive|try_wait)(\.expect_tx|\.parity)?\.shared::(cta|cluster)\.b64": r"mbarrier_\1",
    r"wgmma\.(fence|commit|wait)(_group)?\.sync\.aligned": r"wgmma_\1",
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)\.[fs]32\.(\w+)\.(\w+)": r"wgmma<\1, \2, ptx::\3, ptx::\4>",
}
ASM = re.compile(r'\basm(?: volatile)?\("([^"]*)"(.*?)\);(?=\s)', re.DOTALL)
OPERAND = re.compile(r'"[=+]?[a-z]"\(((?:[^()]|\([^()]*\))*)\)')
KERNEL = re.compile(r'extern "C" __global__ void __launch_bounds__\((\d+), \d\) (\w+)\((.*)\) \{')


def statement(text):
    if text.startswith(".reg .pred "):
        return f"bool {text.split()[-1]};"
    opcode, _, operands = text.partition(" ")
    calls = [match.expand(call) for pattern, call in INSTRUCTIONS.items() if (match := re.fullmatch(pattern, opcode))]
    if not calls:
        sys.exit(f"the emulation lacks {opcode}")
    operands = re.sub(r"\{(.*?)\}", r"ptx::vector(\1)", re.sub(r"[][]|^_(, |\|)", "", operands))
    return f"ptx::{calls[0]}({operands});"


def translated(asm):
    operands = OPERAND.findall(asm[2])
    parts = filter(None, (part.strip() for part in re.sub(r"^\{ | \}$", "", asm[1]).split(";")))
    return "{ " + re.sub(r"%(\d+)", lambda number: operands[int(number[1])], " ".join(map(statement, parts))) + " }"


def host_source(source):
    source = re.sub(r"^\s*(#include <(cuda|math_constants).*|extern __shared__.*)$", "", source, flags=re.MULTILINE)
    lines = ['#include "device.h"', ASM.sub(translated, source)]
    lines.append("struct Kernel { std::function<void()> (*with)(void**); int most_threads, most_shared = 48 << 10; };")
    for threads, name, parameters in KERNEL.findall(source):
        types = [parameter.rpartition(" ")[0] for parameter in parameters.split(", ")]
        copies = ", ".join(f"p{number} = ptx::copy_of<{kind}>(p[{number}])" for number, kind in enumerate(types))
        call = f"[{copies}] {{ {name}({', '.join(f'p{number}' for number in range(len(types)))}); }}"
        lines.append(
            f"Kernel emulated_{name}{{[](void** p) -> std::function<void()> {{ return {call}; }}, {threads}}};"
        )
    return "\n".join(lines)


def main(*arguments):
    source, output = Path(arguments[-3]).read_text(), Path(arguments[-1])
    capability, only = re.search(r"arch=compute_(\d+)(a?)", " ".join(arguments)).groups()
    if fault := os.environ.get("EMULATED_FAULT"):  # a planted one, as "old|new"
        source = source.replace(*fault.split("|", 1))
    home = Path(os.environ["CUDA_HOME"])  # it has device.h, precompiled
    command = [*KERNEL_COMPILER, "-shared", f"-I{home}", f"-I{HERE}", home / "libcuda.so.1", "-xc++", "-"]
    subprocess.run([*command, "-o", output], input=host_source(source), text=True, check=True)
    library = output.read_bytes()
    output.write_bytes(struct.pack("3q", len(library), int(capability), int(capability) if only else 999) + library)


if __name__ == "__main__":
    main(*sys.argv[1:])
