"""The Relax pass: what it fuses, what it leaves, and the library that comes of it."""

import ctypes
import dataclasses
import functools
import math
import re
import shutil
import subprocess
from contextlib import nullcontext

import emulation
import numpy as np
import pytest
from support import BF16, lacking, run_python, thorough

import fractalmm as fm
from fractalmm.checkpoints.layers import SKIPPED
from fractalmm.codegen import build
from fractalmm.formats.formula import parse
from fractalmm.packaging import c_interface
from fractalmm.packaging.host import resolve_target
from fractalmm.relax import QuantizeMatmuls, quantize_matmuls, ranks
from fractalmm.runtime.arrays import aligned_zeros
from fractalmm.runtime.known_answers import known_answers

# isort: split
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op as R

HOST = resolve_target("cpu").name
K, N = 64, 64


def exact(*shape, seed=0, dtype="float32"):
    """A weight that int4 holds exactly, so the module before the pass says what the one after it must give."""
    codes = np.random.default_rng([seed, *shape]).integers(-7, 8, shape)
    codes[..., ::32, :] = 7
    return (codes / 32).astype(dtype)


def weight(*shape, **options):
    return relax.const(exact(*shape or (K, N), **options))


def column(seed=0, n=N, dtype="float32"):
    return relax.const(np.random.default_rng(seed).standard_normal(n).astype(dtype))


def module(body, *shapes, dtype="float32", dataflow=True):
    """`main`, of tensors with these shapes. In them "m" is symbolic."""
    m, builder = tvm.tirx.Var("m", "int64"), relax.BlockBuilder()
    types = (relax.TensorType([m if side == "m" else side for side in shape], dtype) for shape in shapes or [("m", K)])
    inputs = [relax.Var(f"x{number}", each) for number, each in enumerate(types)]
    with builder.function("main", inputs):
        if dataflow:
            with builder.dataflow():
                result = builder.emit_output(body(*inputs))
        else:
            result = builder.emit(body(*inputs))
        builder.emit_func_output(result)
    return builder.get()


def runner(mod):
    main = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]

    def run(*arrays):
        result = main(*map(tvm.runtime.tensor, arrays))
        return [each.numpy() for each in ([result] if hasattr(result, "numpy") else result)]

    return run


def operations(mod):
    """What `main` still calls, beside our kernels."""
    return re.findall(r"= R\.(?!call_dps_packed)([\w.]+)\(", mod["main"].script())


def rewrite(mod, dtype="int4", **options):
    quantize = QuantizeMatmuls(dtype, **{"targets": HOST} | options)
    result = quantize(mod)
    relax.analysis.well_formed(result)
    return result, quantize


@pytest.fixture
def uncompiled(monkeypatch):
    """For tests of the graph alone."""
    monkeypatch.setattr(quantize_matmuls, "external_modules", lambda *arguments: [])


def by_reference(mod, monkeypatch):
    """Runs the rewritten module with the reference in each kernel's place, which spares compiling them."""

    def register(prefix, names, *_):
        for op, name in names.items():
            tvm_ffi.register_global_func(name, lambda *tensors, op=op: reference(op, *tensors), override=True)
        registered.extend(names.values())
        return []

    def reference(op, *tensors):
        *inputs, y = tensors
        given = dict(zip(op.tensors, (each.numpy() for each in inputs), strict=False))
        packed = fm.Packed(given["weight"], op.weight, (op.k, op.n * op.parts), "nz", False)
        w = fm.QuantizedWeight(packed, given["scale"], None, op.group_size)
        x = given["x"].reshape(-1, op.k)
        totals = np.split(x @ w.dequantize() + given.get("bias", 0), op.parts, axis=1)
        values = {f"t{part}": total for part, total in enumerate(totals)}
        for number, _ in enumerate(op.operands):
            tensor = op.tensors[f"operand_{number}"]
            values[f"a{number}"] = given[f"operand_{number}"].reshape(tensor.shape_for(len(x)))
        y.copyfrom(
            parse(op.epilogue or "t0").evaluate(lambda *step: rule(values, *step)).astype(op.out).reshape(y.shape)
        )

    def rule(values, name, *arguments):
        return NUMPY[name](*arguments) if arguments else values[name] if name in values else np.float32(name)

    registered = []
    monkeypatch.setattr(quantize_matmuls, "external_modules", register)
    try:
        result, quantize = rewrite(mod)
        return result, quantize, runner(result)
    finally:
        for name in registered:
            tvm_ffi.remove_global_func(name)


NUMPY = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "<": np.less,
    "<=": np.less_equal,
    "==": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
    "exp": np.exp,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
}


def check_same(run, mod, shapes, rows=(1, 7), dtype="float32", tolerance=2e-5):
    before = runner(mod)
    for m in rows:
        rng = np.random.default_rng(m)
        arrays = [rng.standard_normal([m if s == "m" else s for s in shape]).astype(dtype) for shape in shapes]
        for found, expected in zip(run(*arrays), before(*arrays), strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(*(a.astype(np.float32) for a in (found, expected)), tolerance, tolerance)


def linear(x, seed=0, n=N, bias=True):
    y = R.matmul(x, weight(K, n, seed=seed))
    return emit(y + column(seed, n) if bias else y)


def emit(value):
    return relax.BlockBuilder.current().emit(value)


def number(value):
    return relax.const(value, "float32")


def halves(x, n=N):
    both = emit(R.split(linear(x, n=2 * n), 2, axis=-1))
    return emit(both[0]), emit(both[1])


def sliced(x):
    both = linear(x, n=2 * N)
    return R.nn.silu(R.strided_slice(both, [1], [N], [2**63 - 1])) * R.strided_slice(both, [1], [0], [N])


def every_function(x):
    t = linear(x)
    positive = emit(R.abs(t) + number(0.5))
    inside = R.logical_or(R.logical_and(t > number(-1), R.logical_not(t >= number(1))), R.equal(t, positive))
    first = R.where(inside, R.sqrt(positive) - R.rsqrt(positive), R.erf(t) / positive)
    second = R.maximum(R.tanh(t), R.minimum(R.exp(-t), R.square(t))) + R.power(t, number(3))
    third = R.nn.gelu(t) + R.nn.gelu_tanh(t) * R.nn.leakyrelu(t, 0.2) - R.clip(t, -np.inf, 0.5) * R.clip(t, -1, 2)
    return R.where(R.not_equal(t, number(0)), first + second, t) + R.where(t <= number(0.1), third, R.sigmoid(t))


def used_twice(x):
    t = linear(x)
    return relax.Tuple([R.nn.relu(t), t])


def around_a_softmax(x):
    t = emit(R.nn.relu(linear(x)))
    return t * R.nn.softmax(t)


def bias_and_not(x):
    t = linear(x, bias=False)
    return (t + column()) * t


def batched(x):
    flat = [R.reshape(x, (-1, K)) for _ in range(2)]
    gate, up = (R.reshape(linear(each, seed), (2, -1, N)) for seed, each in enumerate(flat))
    return R.nn.silu(gate) * up + x


X, Y = ("m", K), ("m", N)
GRAPHS = {
    # The body, its inputs, the operations that must remain, and each kernel's parts and kinds of operand.
    "every function": (every_function, [X], [], ["1"]),
    "every operand": (
        lambda x, e, r, c, s: (linear(x) * r + e) * c - s,
        [X, Y, ("m", 1), (1, N), ()],
        [],
        ["1 row element column scalar"],
    ),
    "five operands": (
        lambda x, *others: functools.reduce(R.multiply, others, linear(x)),
        [X, *[Y] * 5],
        ["multiply"],
        ["1 element element element element"],
    ),
    "two matmuls": (lambda x: R.nn.silu(linear(x, bias=False)) * linear(x, 1), [X], [], ["2"]),
    "split": (lambda x: (lambda gate, up: R.nn.gelu(gate) * up)(*halves(x)), [X], [], ["2"]),
    "sliced": (sliced, [X], [], ["2"]),
    "batched": (batched, [(2, "m", K)], ["reshape"], ["2 element"]),
    "halves that do not meet": (
        lambda x: relax.Tuple([*map(R.nn.relu, halves(x))]),
        [X],
        ["split", *["nn.relu"] * 2],
        ["1"],
    ),
    "narrow halves": (lambda x: R.multiply(*halves(x, 48)), [X], ["split", "multiply"], ["1"]),
    "narrow pair": (lambda x: linear(x, n=48) * linear(x, 1, n=48), [X], [], ["1 element", "1"]),
    "pair of other rows": (lambda x, z: linear(x) * R.nn.relu(linear(z, 1)), [X, X], [], ["1 element", "1"]),
    "used twice": (used_twice, [X], ["nn.relu"], ["1"]),
    "around a softmax": (around_a_softmax, [X], ["nn.softmax", "multiply"], ["1"]),
    "bias and not": (bias_and_not, [X], [], ["1 column"]),
    "broadcast total": (lambda x, e: linear(x) + e, [(1, K), Y], ["add"], ["1"]),
    "operand for each batch": (lambda x, e: linear(x) + e, [(2, "m", K), Y], ["add"], ["1"]),
    "a vector": (lambda x: R.nn.relu(linear(x)), [(K,)], [], ["1"]),
    "a condition": (lambda x: linear(x) > number(0.01), [X], ["greater"], ["1"]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_what_is_fused_computes_the_same(name, monkeypatch):
    body, shapes, remaining, kernels = GRAPHS[name]
    mod = module(body, *shapes)
    result, quantize, run = by_reference(mod, monkeypatch)
    found = (
        " ".join([str(op.parts), *(each.split()[0] for each in op.operands)]) for op in quantize.operators.values()
    )
    assert operations(result) == remaining and list(dict.fromkeys(found)) == kernels
    check_same(run, mod, shapes)


@pytest.mark.thorough
def test_a_chain_too_long_for_one_epilogue_is_cut(monkeypatch):
    mod = module(lambda x: functools.reduce(lambda t, i: emit(t + number(i / 64)), range(120), linear(x)))
    result, _, run = by_reference(mod, monkeypatch)
    assert 0 < len(operations(result)) < 40
    check_same(run, mod, [X])


def test_nothing_moves_past_a_call_with_effects(uncompiled):
    def body(x):
        t = linear(x)
        emit(tvm.ir.Call(relax.extern("overwrite"), [x], ty_args=[relax.TupleType([])]))
        return R.nn.relu(t)

    x, builder = relax.Var("x", relax.TensorType((4, K), "float32")), relax.BlockBuilder()
    with builder.function("main", [x], pure=False):
        builder.emit_func_output(body(x))
    text = rewrite(builder.get())[0].script()
    assert text.index("call_dps_packed") < text.index("overwrite") < text.index("relu")


def test_the_report_says_what_was_left_alone_and_why(uncompiled):
    def body(x, w):
        builder, whole = relax.BlockBuilder.current(), R.astype(x, "int32")
        matmuls = {
            "plain": (x, weight()),
            "skipped": (x, weight()),
            "given": (x, w),
            "left": (weight(), w),
            "stack": (x, weight(2, K, N)),
            "whole": (whole, weight(dtype="int32")),
            "gathered": (rows := builder.emit(R.ccl.allgather(x, 2)), weight()),
        }
        builder.emit(R.exp(rows))
        return relax.Tuple([builder.emit(R.matmul(*pair), name) for name, pair in matmuls.items()])

    mod = module(body, X, (K, N))
    before = mod.script()
    result, quantize = rewrite(mod, skip="skipped")
    assert quantize.report.quantized == ["main.plain", "main.gathered"] and mod.script() == before
    assert quantize.report.left_alone == {
        "main.skipped": SKIPPED,
        "main.given": "its weight is not a constant",
        "main.left": "its constant is on the left",
        "main.stack": "its weight is not one matrix",
        "main.whole": "its x is int32",
        "the allgather before main.gathered": "its result is needed before the matmul's",
    }
    assert operations(result).count("matmul") == 5 and "ccl.allgather" in operations(result)


def test_an_allgather_becomes_our_collective_or_else_calls_tvms(tmp_path):
    def body(x):
        rows = relax.BlockBuilder.current().emit(R.ccl.allgather(x, 2))
        return relax.Tuple([R.nn.relu(R.matmul(R.reshape(rows, (-1, K)), weight())), R.negative(rows)])

    mod, quantize = rewrite(module(body, ("m", 2, K)))
    assert operations(mod) == ["negative"] and not quantize.report.left_alone
    tvm.compile(mod, "llvm").export_library(path := str(tmp_path / "model.so"))

    def run(x):
        found = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())["main"](tvm.runtime.tensor(x))
        return [each.numpy() for each in found]

    def rank(comm):
        with ranks(comm):
            for m in (0, 3, 70):
                x = np.random.default_rng(m).standard_normal((2 * m, 2, K), np.float32)
                y, negated = run(np.split(x, 2)[comm.rank])
                assert np.allclose(y, np.maximum(x.reshape(-1, K) @ exact(K, N), 0), atol=1e-4)
                assert np.array_equal(negated, -x)
            with pytest.raises(fm.MismatchError, match=r"x's shape is \(1, 2, 64\) on rank 0"):
                run(x[: 1 + comm.rank])

    fm.run_local(2, rank)
    real, x = tvm_ffi.get_global_func("runtime.disco.allgather"), np.ones((3, 2, K), np.float32)
    try:  # this TVM has no NCCL, so another function stands in for Disco's
        twice = lambda own, in_group, rows: rows.copyfrom(np.concatenate([own.numpy(), 2 * own.numpy()])) and None  # noqa: E731
        tvm_ffi.register_global_func("runtime.disco.allgather", twice, override=True)
        assert np.allclose(run(x)[0], np.maximum(np.repeat([1, 2], 6)[:, None] * exact(K, N).sum(0), 0))
    finally:
        tvm_ffi.register_global_func("runtime.disco.allgather", real, override=True)


def test_a_module_with_nothing_to_quantise_is_unchanged():
    mod = module(R.nn.relu)
    tvm.ir.assert_structural_equal(rewrite(mod)[0], mod)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int3"}, "dtype is int3"),
        ({"group_size": 48}, "group_size is 48"),
        ({"dtype": "float8_e5m2", "activations": "int8"}, "activations is int8"),
        ({"targets": ["x86-64-v3", "aarch64"]}, "a library has one architecture"),
        ({"skip": "head"}, "'head', which matches no layer"),
        ({}, r"main\.lv: dense holds nan"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(fm.ArgumentError, match=message):
        rewrite(module(lambda x: emit(R.matmul(x, relax.const(np.full((K, N), np.nan, np.float32))))), **options)


@pytest.mark.parametrize("name", ["every operand", thorough("every function"), thorough("split")])
def test_kernels_compute_the_same(name):
    body, shapes, *_ = GRAPHS[name]
    mod = module(body, *shapes, dataflow=False)
    check_same(runner(tvm.transform.Sequential([QuantizeMatmuls("int4", targets=HOST)])(mod)), mod, shapes, (0, 1, 37))


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        ("bfloat16", "float32", {"dtype": "mxfp4"}),
        thorough("float16", "float16", {"dtype": "int4", "group_size": 32, "offset": True, "activations": "int8"}),
        thorough("float32", "float32", {"dtype": "float8_e4m3fn", "scale_dtype": "float32", "transposed": True}),
    ],
)
def test_options_give_the_bits_of_a_direct_call(x, y, options):
    rng = np.random.default_rng(0)
    dense, rows = (rng.standard_normal(shape).astype(BF16 if x == "bfloat16" else x) for shape in [(40, 100), (5, 100)])
    mod = module(lambda x: R.matmul(x, R.permute_dims(relax.const(dense)), out_dtype=y), ("m", 100), dtype=x)
    result, quantize = rewrite(mod, **options)
    (op,), w = (
        quantize.operators.values(),
        fm.quantize(dense.T, **{k: v for k, v in options.items() if k != "activations"}),
    )
    assert (op.x, op.out, op.activations) == (x, y, options.get("activations"))
    np.testing.assert_array_equal(runner(result)(rows)[0], fm.compile(op)(rows, w), strict=True)


@pytest.mark.parametrize("targets", [HOST, thorough("cpu")])
def test_a_pytorch_module_becomes_a_library_that_needs_no_fractalmm(tmp_path, targets):
    torch = pytest.importorskip("torch")
    from tvm.relax.frontend.torch import from_exported_program

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = (torch.nn.Linear(*shape) for shape in [(256, 512), (256, 512), (512, 256)])
            for seed, layer in enumerate(self.children()):
                layer.weight.data = torch.from_numpy(exact(*layer.weight.T.shape, seed=seed).T.copy()) / 4

        def forward(self, x):
            return x + self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))

    torch.manual_seed(0)
    block, x = Block(), torch.randn(2, 300, 256)
    program = torch.export.export(block, (x,), dynamic_shapes=({1: torch.export.Dim("m")},))
    result, quantize = rewrite(from_exported_program(program), targets=targets)
    assert len(quantize.report.quantized) == 3 and set(operations(result)) <= {"reshape"}
    tvm.compile(result, "llvm").export_library(tmp_path / "block.so")
    assert (tmp_path / "block.so").stat().st_size < 3 * 256 * 512 * 4, "it should hold no dense weight"
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=block(x).detach().numpy())
    code = """
        sys.modules["fractalmm"] = None
        import gc, os, pathlib, numpy as np, tvm
        from tvm import relax

        main = relax.VirtualMachine(tvm.runtime.load_module("./block.so"), tvm.cpu())["main"]
        data, threads = np.load("data.npz"), len(os.listdir("/proc/self/task"))
        for m in (1, 5, 300):
            y = main(tvm.runtime.tensor(data["x"][:, :m].copy()))[0].numpy()
            np.testing.assert_allclose(y, data["y"][:, :m], 2e-5, 2e-5)
        assert "libfractalmm" not in pathlib.Path("/proc/self/maps").read_text()
        print(len(os.listdir("/proc/self/task")) - threads)
    """
    assert int(run_python(code, cwd=tmp_path)) == fm.get_num_threads() - 1


def test_a_cpu_that_lacks_the_target_gets_an_error():
    if not (target := next((name for name in ("x86-64-v4", "x86-64-v4-amx") if lacking(name)), None)):
        pytest.skip("this machine runs every x86 target")
    if "architecture" in lacking(target)[0]:
        pytest.skip("this is no x86 machine")
    run = runner(rewrite(module(linear), targets=target)[0])
    with pytest.raises(RuntimeError, match=f"this CPU lacks {lacking(target)[0]}"):
        run(np.ones((1, K), np.float32))


@pytest.mark.parametrize("is_right", [False, thorough(True)])
def test_an_unproven_target_must_give_known_answers(is_right, monkeypatch):
    def of_another_operator(op, *arguments):
        return known_answers(dataclasses.replace(op, epilogue="t0 + 1"), *arguments)

    monkeypatch.setattr(build, "UNPROVEN", set(resolve_target("cpu").features))
    if not is_right:
        monkeypatch.setattr(c_interface, "known_answers", of_another_operator)
    mod = module(lambda x: R.nn.relu(linear(x)))
    run = runner(rewrite(mod)[0])
    with nullcontext() if is_right else pytest.raises(RuntimeError, match="gave a wrong answer"):
        check_same(run, mod, [X])


@pytest.mark.thorough
def test_a_second_pass_takes_what_the_first_skipped():
    mod = module(lambda x: linear(R.nn.softmax(linear(x)), 1))
    first, quantize = rewrite(mod, skip="lv")
    second, again = rewrite(first, group_size=32)
    assert (len(quantize.report.quantized), again.report.quantized) == (1, ["main.lv"])
    check_same(runner(second), mod, [X])


@pytest.mark.thorough
def test_a_library_for_arm_links(tmp_path):
    if not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("there is no cross compiler")
    result, _ = rewrite(module(linear), targets="aarch64")
    executable = tvm.compile(result, tvm.target.Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu"}))
    executable.export_library(tmp_path / "arm.so", cc="aarch64-linux-gnu-gcc")
    header = subprocess.run(["readelf", "-hd", tmp_path / "arm.so"], capture_output=True, text=True).stdout
    assert "AArch64" in header and "libgomp" in header


def claiming_a_gpu(array):
    """A tensor in host memory, which is all that the emulated GPU has."""
    capsule = array.__dlpack__()
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = address_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(tensor + 8).value = tvm_ffi.DLDeviceType.kDLCUDA
    return tvm_ffi.from_dlpack(capsule)


@pytest.mark.thorough
@pytest.mark.usefixtures("gpu")
def test_a_gpus_kernel_runs_on_tvms_stream_and_workspace(tmp_path):
    """TVM's CUDA runtime does not run on the emulated driver, so this stands in for its VM and its pool."""
    dense = exact(K, N, dtype="float16")
    mod = module(lambda x: R.nn.relu(R.matmul(x, relax.const(dense))), dtype="float16")
    result, _ = rewrite(mod, offset=True, targets="cuda:sm_80")
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="llvm")
    tvm.compile(result, target).export_library(path := tmp_path / "gpu.so")
    function = tvm.runtime.load_module(path).get_function("fractalmm_matmul_0", query_imports=True)
    library, pool, log = ctypes.CDLL(path), aligned_zeros((1 << 20,), np.uint8), []
    number, address = ctypes.c_int, ctypes.c_void_p
    slots = {
        "Alloc": ctypes.CFUNCTYPE(address, number, number)(lambda *device: log.append(device) or pool.ctypes.data),
        "Free": ctypes.CFUNCTYPE(number, number, number, address)(lambda *given: log.append(given[2]) or 0),
    }
    for name, stand_in in slots.items():
        slot = address.in_dll(library, f"__TVMBackend{name}Workspace")
        assert slot.value, "TVM's loader should have filled it"
        slot.value = ctypes.cast(stand_in, address).value
    # Only many rows need a workspace.
    w, x = fm.quantize(dense, "int4", offset=True), np.random.default_rng(0).standard_normal((130, K)).astype("e")
    arrays = [aligned_zeros(each.shape, each.dtype) for each in (x, *w.arrays, x)]
    for array, values in zip(arrays, (x, *w.arrays), strict=False):
        array[...] = values
    arrays = [array.view(f"uint{8 * array.itemsize}") for array in arrays]
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), 0x1230):
        function(*map(claiming_a_gpu, arrays))
    np.testing.assert_allclose(arrays[-1].view(np.float16), np.maximum(x @ w.dequantize(), 0), 1e-3, 1e-5)
    assert emulation.count("last_stream") == 0x1230 and log == [(2, 0), pool.ctypes.data]
    with pytest.raises(RuntimeError, match="on the CPU, which was not among the pass's targets"):
        function(*arrays)
