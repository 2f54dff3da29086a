"""Exports from C: on this machine, and under emulation on older CPUs and on the other architecture."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import FP4, python_command, thorough

import fractalmm as fm
from fractalmm import verification
from fractalmm.cli.operator_files import read_operators

TESTS, HOST = Path(__file__).parent, platform.machine()
TUTORIALS = TESTS.parent / "tutorials"
OPERATORS = {
    **verification.SAMPLE_OPERATORS,
    "int4_transposed": fm.WeightQuantMatmul(330, 49, "bfloat16", "int4", 64, transposed=True),
    "fp4_transposed": fm.WeightQuantMatmul(96, 33, "bfloat16", FP4, transposed=True, per_tensor=True),
    "int8_offset": fm.WeightQuantMatmul(67, 81, "bfloat16", "int8", 32, offset=True),
    "act_order": fm.WeightQuantMatmul(70, 20, "float16", "int4", 32, offset=True, order=True),
    "rounded_transposed": fm.WeightQuantMatmul(70, 20, "float16", "int4", transposed=True, activations="int8"),
    "rounded_fp4": fm.WeightQuantMatmul(70, 20, "float16", "mxfp4", activations="int8"),
    "int4_tokens": fm.AllGatherMatmul(131, 20, "int4", mode="per_token", layout="nd", packed_scale=True),
    "plain_bfloat16": fm.AllGatherMatmul(291, 20, "bfloat16"),
    "all_reduce": fm.WeightQuantMatmulReduce(70, 20, "float16", "int8", bias=True),
    "int8_transposed": fm.AllGatherMatmul(96, 48, "int8", transposed=True),
}
on_x86 = pytest.mark.skipif(HOST != "x86_64", reason="it emulates older x86 CPUs with this machine's own libraries")


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def build(package, source, *flags, architecture=HOST, compiler="gcc"):
    libraries, program = package / "lib" / architecture, package.parent / "program"
    link = [f"-I{package}/include", f"-L{libraries}", f"-l{package.name}", f"-Wl,-rpath,{libraries}"]
    compiler = tool(compiler if architecture == HOST else f"{architecture}-linux-gnu-{compiler}")
    subprocess.run([compiler, "-Wall", "-Werror", *flags, source, *link, "-o", program], check=True)
    return program


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **options)


def program_text(statements):
    return (TESTS / "c_runner.c").read_text() + "int main(void) {\n" + "\n".join(statements) + "\nreturn 0;\n}\n"


def one_call(name, op, m, folder):
    """The C for a call on random arguments, the file in which it leaves y, and what y should be."""
    rng, stem = np.random.default_rng(m), f"{name}.{m}"
    given, ranks = op.random_arguments(m, rng), 1 + op.is_collective()
    chunk_rows = m // 3 if op.gathered else 0  # the peer can be played only where a sum takes one step
    expected, scalars = op.expected([given] * ranks), f"{m}, 2, 0, {chunk_rows}, &transport" if ranks > 1 else f"{m}"
    y_bytes, arrays = expected.value.size * expected.dtype.itemsize, []
    for parameter, data in zip(op.inputs(), op.bind(op, **given).inputs, strict=True):
        if data is not None:
            (folder / f"{stem}.{parameter}").write_bytes(data.tobytes())
            arrays.append(f'read_file("{stem}.{parameter}", {data.nbytes})')
    others = (op.tensors[each.name].bytes_for(ranks * m) for each in op.public_parameters[len(arrays) + 1 :])
    arrays += ["y", *(f"fenced({size})" for size in others)]
    code = f"""{{ void *y = fenced({y_bytes});
        EXPECT(0, kernels_{name}_get_workspace_size({", ".join(arrays)}, {scalars}, &size, &executor));
        EXPECT(0, !!strstr(kernels_get_recent_err_msg(), "wrong answer"));  /* no other variant has stood in */
        EXPECT(0, kernels_{name}(fenced(size), size, &executor, NULL));
        write_file("{stem}.y", y, {y_bytes}); }}"""
    return code, folder / f"{stem}.y", expected


@pytest.mark.parametrize(
    ("architecture", "targets", "models", "every"),
    [
        ("aarch64", ["aarch64-i8mm"], ["max"], 3),
        thorough("aarch64", ["aarch64", "aarch64-dotprod", "aarch64-i8mm"], ["cortex-a72", "neoverse-n1", "max"], 1),
        thorough("x86_64", ["x86-64-v3"], ["Haswell"], 1),
    ],
)
def test_every_mode_on_each_architecture(architecture, targets, models, every, tmp_path):
    operators = dict(list(OPERATORS.items())[::every])
    emulator = [tool(f"qemu-{architecture}"), *(["-L", f"/usr/{architecture}-linux-gnu"] * (architecture != HOST))]
    if architecture != HOST:
        tool(f"{architecture}-linux-gnu-gcc")
    package = fm.export(operators, tmp_path / "kernels", targets)
    calls = [one_call(name, op, m, tmp_path) for name, op in operators.items() for m in (1, 2, 17)]
    (tmp_path / "main.c").write_text(program_text(code for code, _, _ in calls))
    program = build(package, tmp_path / "main.c", architecture=architecture)
    for model in models:
        done = run(*emulator, "-cpu", model, program, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        for _, path, expected in calls:
            expected.check(np.fromfile(path, expected.dtype).reshape(expected.value.shape))
            path.unlink()


def test_status_codes(tmp_path):
    operators = {"a": fm.WeightQuantMatmul(32, 16), "b": fm.AllGatherMatmul(32, 16)}
    first, second = "kernels_a_get_workspace_size", "kernels_a"
    checks = [
        (161001, f"{first}(NULL, p, p, y, -1, &size, &executor)"),
        (161001, f"{first}(p, p, p, y, 1, NULL, &executor)"),
        (161002, f"{first}(p, p, p, y, -1, &size, &executor)"),
        (161002, f"{first}(p, p, p, y, INT64_MAX, &size, &executor)"),
        (161002, f"{first}(p + 1, p, p, y, 1, &size, &executor)"),
        (161002, f"{second}(w, 1 << 16, &executor, NULL)"),
        (0, f"{first}(NULL, p, p, NULL, 0, &size, &executor)"),
        (0, "size"),
        (0, f"{second}(NULL, 0, &executor, NULL)"),
        (0, f"{first}(p, p, p, y, 1, &size, &executor)"),
        (161001, f"{second}(NULL, size, &executor, NULL)"),
        (161002, f"{second}(w, size - 1, &executor, NULL)"),
        (161002, "kernels_b(w, size, &executor, NULL)"),
        (0, f"{second}(w + 1, size, &executor, NULL)"),
        (161002, f"{second}(w, size, &executor, NULL)"),
        (161001, "kernels_b_get_workspace_size(p, p, y, y + 512, 1, 2, 0, 0, NULL, &size, &executor)"),
        (161002, "kernels_b_get_workspace_size(p, p, y, y + 512, 1, 2, 2, 0, &transport, &size, &executor)"),
        (0, "kernels_b_get_workspace_size(p, p, y, y + 512, 2, 2, 0, 1, &failing, &size, &executor)"),
        (361001, "kernels_b(w, size, &executor, NULL)"),
        (161002, "kernels_set_num_threads(-1)"),
    ]
    buffers = "char *p = fenced(4096), *y = fenced(4096), *w = fenced(1 << 16);"
    unused = "(void)read_file, (void)write_file;"
    (tmp_path / "main.c").write_text(
        program_text([buffers, unused, *(f"EXPECT({status}, {call});" for status, call in checks)])
    )
    done = run(build(fm.export(operators, tmp_path / "kernels", ["portable"]), tmp_path / "main.c"))
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def tutorial_package(tmp_path_factory):
    return fm.export(
        {"up_proj": read_operators(TUTORIALS / "ops.toml")["up_proj"]}, tmp_path_factory.mktemp("c") / "my_kernels"
    )


@pytest.mark.parametrize(
    ("compiler", "flags"), [("gcc", ["-fsanitize=address", "-std=c99", "-pedantic"]), thorough("g++", [])]
)
def test_the_example(tutorial_package, compiler, flags):
    done = run(build(tutorial_package, TUTORIALS / "example.c", *flags, compiler=compiler))
    assert (done.returncode, done.stdout) == (0, "C: 56832 of 56832 results are 4096\n"), done.stderr


@on_x86
@pytest.mark.thorough
def test_an_older_cpu_gets_a_variant_that_fits_or_the_name_of_what_it_lacks(tutorial_package):
    emulator, program = tool("qemu-x86_64"), build(tutorial_package, TUTORIALS / "example.c")
    script = python_command("""
        import numpy as np, ml_dtypes, my_kernels
        x, scale = np.ones((1, 576), "bfloat16"), np.ones((9, 1536), "bfloat16")
        y = my_kernels.up_proj(x, np.full(576 * 768, 0x11, np.uint8), scale, bias=0 * scale[0])
        print(my_kernels.targets["up_proj"], *np.unique(y))
    """)
    assert run(emulator, "-cpu", "Haswell", program).returncode == 0
    assert run(emulator, "-cpu", "Haswell", *script, cwd=tutorial_package.parent).stdout == "x86-64-v3 576\n"
    in_c, in_python = (
        run(emulator, "-cpu", "SandyBridge", *command, cwd=tutorial_package.parent) for command in ([program], script)
    )
    assert (in_c.returncode, in_python.returncode) == (1, 1)
    assert "status 361001: this CPU lacks avx2" in in_c.stderr
    assert "up_proj is for x86-64-v3, and this machine lacks avx2, fma" in in_python.stderr
