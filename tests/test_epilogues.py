"""Epilogues: users' functions and the built-in ones, on CPUs and an emulated GPU, through each interface."""

import json
import math
from functools import partial, reduce

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from support import (
    BF16,
    bits,
    constant_weight,
    kernel_for,
    native_float_target,
    random_weight,
    require,
    run_python,
    thorough,
)
from test_cuda_kernels import EACH_KIND

import fractalmm as fm
from benchmarks.gpu.on_device.from_c import CFunction
from fractalmm import cli, reference, verification
from fractalmm.cli.operator_files import read_operators
from fractalmm.formats.formula import parse
from fractalmm.intervals import FUNCTION_ERROR
from fractalmm.operators.epilogue import BoundEpilogue
from fractalmm.torch import QuantLinear

from tvm import te  # isort: skip

W = fm.WeightQuantMatmul
SWIGLU, CLAMPED = fm.epilogues.swiglu().formula, fm.epilogues.clamped_swiglu().formula
EVERY_KIND = "element bfloat16", "row float32", "column float16", "scalar float32"
OPERATORS = {
    "operands": W(
        200, 70, "bfloat16", "int4", 64, epilogue="a0 + a1 * tanh(t0) * a2 - a3 * erf(9)", operands=EVERY_KIND
    ),
    "swiglu": W(330, 96, "bfloat16", "int4", 64, offset=True, bias=True, epilogue=SWIGLU, parts=2, y="float32"),
    "clamped": W(100, 32, "float16", "float8_e4m3fn", transposed=True, epilogue=CLAMPED, parts=2),
    "rounded": W(192, 160, "float16", "int8", 32, activations="int8", epilogue="min(t0, t1) * 9", parts=2, y="int8"),
}


@fm.epilogue
def scaled_residual(total, residual, gain):
    return residual + gain * te.tanh(total)


@pytest.mark.parametrize("target", ["cpu", thorough("x86-64-v4-bf16"), thorough("x86-64-v4-amx"), thorough("portable")])
@pytest.mark.parametrize("name", OPERATORS)
def test_on_a_cpu(name, target):
    verification.verify(OPERATORS[name], fm.compile(OPERATORS[name], target if target == "cpu" else require(target)))


@pytest.mark.parametrize("name", ["operands", "swiglu", thorough("clamped"), thorough("rounded")])
def test_on_a_gpu(name, gpu, recwarn):
    op, rng = OPERATORS[name], np.random.default_rng(0)
    kernel = fm.compile(op, "cuda", schedule=EACH_KIND)
    for m in (3, 19, 30, 41):
        given = op.random_arguments(m, rng)
        y = op.alone(kernel, verification.placed(given, "cuda")).cpu()
        op.expected([given]).check(y.view(torch.uint8).numpy().view(op.out))
    assert not recwarn


def identity(n):
    return fm.QuantizedWeight(fm.pack(np.eye(n), "int8"), np.ones(n, np.float32))


@native_float_target
def test_each_function_is_within_its_stated_error(target):
    rng, (share, amount) = np.random.default_rng(0), FUNCTION_ERROR
    values = np.r_[rng.uniform(-1.2, 1.2, 1 << 15), rng.uniform(-110, 95, 1 << 15), rng.uniform(-5, 5, 1 << 15)]
    values[:4096] *= 2.0 ** rng.integers(-149, 0, 4096)
    values[:8] = 0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 88.7
    values = values.astype(np.float32).reshape(-1, 16)
    exact = {"exp": np.exp, "tanh": np.tanh, "erf": np.vectorize(math.erf), "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
    # The total says which function to apply.
    text = "where(t0 < 1, exp(a0), where(t0 < 2, tanh(a0), where(t0 < 3, erf(a0), sigmoid(a0))))"
    op = W(16, 16, "float32", "int8", epilogue=text, operands=["element float32"])
    kernel = kernel_for(1, op, target)
    for number, function in enumerate(exact.values()):
        found = kernel(np.full(values.shape, number, np.float32), identity(16), epilogue=[values])
        with np.errstate(all="ignore"):
            wanted = function(values.astype(np.float64))
            np.testing.assert_allclose(found, np.where(wanted > 3.4028235e38, np.inf, wanted), share, amount)
    assert not {"expf", "tanhf", "erff"} & set(kernel.source("asm").replace("@", " ").split())


AS_WRITTEN = (
    "where(a0 != a0, 5, a0)",
    "where(a0 != 0, 5, 7)",
    "where(not a0 < 1, 5, 7)",
    "where(a0 < 1 or a0 >= 1, 5, 7)",
    "where(a0 < 1, 5, 7) * where(a0 < 1, a0, 2)",
    "a0 + 12582912 - 12582912",
    "a0 - a0",
    "a0 * 0",
    "a0 / a0",
    "a0 / 0",
    "a0 / 3",
    "where(t0 > 0, a0, 0) - a0",
    "where(a0 > 0, a0, a0 * t0) * a0",
    "max(t0, a0) * t0",
    "min(t0, a0)",
    "max(a0, -3.4028235e38)",
)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_step_is_computed_as_it_is_written(device, request):
    """In float32, and with NaN, none of these is what algebra would make of it."""
    values = np.float32([[0, -0.0, 1, 0.7, 5, -2.5, 7, 10, 14, 1e-3, 6.7277, 3e38, -3e38, np.inf, -np.inf, np.nan]])
    text = reduce(lambda rest, each: f"where(t0 == {each[0]}, {each[1]}, {rest})", enumerate(AS_WRITTEN), "t0")
    op = W(16, 16, "float16", "int8", scale="float32", epilogue=text, operands=["element float32"], y="float32")
    kernel = kernel_for(1, op) if device == "cpu" else request.getfixturevalue("gpu") and fm.compile(op, "cuda")
    steps = {"where": np.where, "not": np.logical_not, "or": np.logical_or, "<": np.less, "<=": np.less_equal}
    steps |= {"==": np.equal, "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "a0": lambda: values}
    steps |= {"max": np.maximum, "min": np.minimum}
    for number, each in enumerate(AS_WRITTEN):
        steps["t0"] = partial(np.float32, number)
        given = {"x": np.full((1, 16), number, "e"), "w": identity(16), "epilogue": BoundEpilogue(text, 1, (values,))}
        found = kernel(**verification.placed(given, device))
        with np.errstate(all="ignore"):
            wanted = parse(each).evaluate(lambda name, *args: steps[name](*args) if name in steps else np.float32(name))
        np.testing.assert_array_equal(found if device == "cpu" else found.cpu(), wanted, each)


def test_numbers_and_conditions_as_users_write_them():
    gain = fm.epilogue(lambda total, gain: total * gain)
    assert [gain(each).formula for each in (1 / np.sqrt(4), np.int64(2), 0.5)] == ["t0 * 0.5", "t0 * 2.0", "t0 * 0.5"]
    switched_off = fm.epilogue(lambda t, a, gain: t + gain * a + (a + 1) * gain + gain * te.exp(a))(np.ones(1, "f"), 0)
    assert switched_off.formula == "t0 + a0 * 0.0 + (a0 + 1.0) * 0.0 + exp(a0) * 0.0"
    assert fm.epilogue(lambda t: te.if_then_else((t > 0) & ~(t > 2) | (t < -9), t, 1 - (t > 5)))().formula == (
        "where(0.0 < t0 and (not 2.0 < t0) or t0 < -9.0, t0, 1.0 - where(5.0 < t0, 1.0, 0.0))"
    )
    for function, message in ((lambda t: t / np.sqrt(2), "Write float"), (lambda t: te.if_then_else(t, t, 0), "fails")):
        with pytest.raises(fm.ArgumentError, match=message):
            fm.epilogue(function)()


def test_a_graph_is_not_reused_for_another_epilogue_or_number():
    layer, x = QuantLinear(identity(16)), torch.ones(1, 16)
    forward = torch.compile(lambda epilogue, number: layer(x, epilogue(number)), backend="eager", fullgraph=True)
    times, plus = fm.epilogue(lambda t, number: t * number), fm.epilogue(lambda t, number: t + number)
    assert [forward(*each)[0, 0] for each in ((times, 2.0), (plus, 2.0), (times, 5.0))] == [2, 3, 5]


@pytest.mark.parametrize(
    ("epilogue", "expected"),
    [
        (fm.epilogues.relu(), torch.relu),
        (fm.epilogues.gelu(), torch.nn.functional.gelu),
        (fm.epilogues.gelu_tanh(), lambda t: torch.nn.functional.gelu(t, approximate="tanh")),
        (fm.epilogues.silu(), torch.nn.functional.silu),
        (fm.epilogues.swiglu(), lambda t: torch.nn.functional.silu(t[:, :32]) * t[:, 32:]),
        (
            fm.epilogues.clamped_swiglu(),
            lambda t: (g := t[:, :32].clamp(max=7)) * torch.sigmoid(1.702 * g) * (t[:, 32:].clamp(-7, 7) + 1),
        ),
        (fm.epilogues.residual(np.float32([2])), lambda t: t + 2),
    ],
)
def test_each_built_in_is_the_function_that_it_is_named_for(epilogue, expected):
    x = np.random.default_rng(0).standard_normal((9, 64), np.float32) * 5
    found = reference.weight_quant_matmul(x, identity(64), epilogue=epilogue)
    np.testing.assert_allclose(found.value, expected(torch.from_numpy(x).double()), 1e-5, 1e-6)
    assert (found.slack < 1e-4 * (1 + np.abs(found.value))).all()


def test_operands_broadcast_and_the_result_is_rounded_once():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 3, 64)).astype(BF16), random_weight(rng, "int4", 64, 20)
    for shape in ((2, 3, 20), (2, 1, 20), (3, 20)):
        bound = scaled_residual(rng.standard_normal(shape).astype(BF16), gain=rng.standard_normal((2, 3, 1), "float32"))
        y = fm.weight_quant_matmul(x, w, epilogue=bound)
        reference.weight_quant_matmul(x, w, epilogue=bound).check(y)
    op = W.like(x, w, epilogue=bound)
    assert (op.epilogue, op.operands) == ("a0 + a1 * tanh(t0)", ("element bfloat16", "row float32"))
    with pytest.raises(fm.ArgumentError, match=r"residual has shape \(3, 20\), which does not broadcast"):
        fm.weight_quant_matmul(x.reshape(3, 2, 64), w, epilogue=bound)


def test_a_row_in_float64_has_the_same_constants():
    x, w, tenth = np.ones((2, 64), BF16), constant_weight("int8", 64, 64, scale_type="bfloat16"), np.float32([0.1])
    x[1] = 2.0**80
    y = fm.weight_quant_matmul(x, w, epilogue=BoundEpilogue("where(a0 > 0.1, t0, -1)", 1, (tenth,)))
    assert (y == -1).all()


def test_a_total_that_overflows_is_not_hidden_by_the_epilogue():
    x = np.ones((3, 64), BF16)
    x[0, :32], x[0, 32:], x[1, 0] = -3e38, 3e38, np.nan
    w = constant_weight("int8", 64, 64, scale_type="bfloat16")
    y = fm.weight_quant_matmul(x, w, np.ones(64, BF16), epilogue=BoundEpilogue("max(t0, 0) + min(t1, 5)", 2))
    assert np.array_equal(y[:, 0].astype(float), [2, np.nan, 70], equal_nan=True)


@pytest.mark.parametrize(("formula", "total"), [("t0 * sigmoid(t0)", -np.inf), ("(tanh(t0) - 1) / max(-t0, 0)", 30)])
def test_the_reference_allows_the_nan_of_a_zero_within_an_interval(formula, total):
    given = {"x": np.float32([[total], [-1]]), "w": identity(1), "epilogue": BoundEpilogue(formula)}
    y = fm.weight_quant_matmul(**given)
    expected = reference.weight_quant_matmul(**given)
    expected.check(y)
    assert np.isnan(y[:, 0]).tolist() == expected.unbounded[:, 0].tolist() == [True, False]


def test_the_key_is_what_a_function_computes():
    def made(factor):
        @fm.epilogue
        def same_name(total):
            return total * factor

        return same_name

    @fm.epilogue(parts=2)
    def gated(gate, up):
        return gate * te.sigmoid(gate) * up

    x, w = np.ones((1, 64), BF16), constant_weight("int8", 64, 64)
    assert [fm.weight_quant_matmul(x, w, epilogue=made(f)())[0, 0] for f in (2, 3)] == [128, 192]
    assert W.like(x, w, epilogue=gated()) == W.like(x, w, epilogue=fm.epilogues.swiglu())
    assert parse("v = t0+1;  w = 3; v*v").text == parse("(t0 + 1.0) * (t0 + 1)").text == "v0 = t0 + 1.0; v0 * v0"


def test_every_kind_of_expression_is_traced():
    @fm.epilogue
    def busy(total, scale, *, slope):
        leaky = te.if_then_else(te.all(total > 0, total != 3), total, slope * total)
        return te.power(leaky, 2) * te.rsqrt(te.abs(scale)) + (total <= 0).astype("float32") - te.max(-total, 1e-3)

    x, scale = np.float32([[-2, 0, 3, 4]]), np.float32([-4])
    y = fm.weight_quant_matmul(x, identity(4), epilogue=busy(scale, slope=0.5))
    np.testing.assert_allclose(y, [[-0.5, 0.999, 1.124, 7.999]], 1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: t if t > 0 else 0, "Write te.if_then_else"),
        (lambda t: 1 if t == 0 else t, "Write te.if_then_else"),
        (lambda t: max(t, 0), "te.min and te.max"),
        (lambda t: t / te.sum(t, axis=te.reduce_axis((0, 4))), "has a reduction"),
        (lambda t: t.sum(), "has a reduction"),
        (lambda t: np.exp(t), "te.exp"),
        (lambda t: te.sin(t), "calls sin"),
        (lambda t: t.astype("float16"), "out_dtype"),
        (lambda t: t > 0, "its result is a condition"),
        (lambda t: None, "gives a NoneType"),
        (lambda t: 1.0, "ignores a total"),
        (lambda t, missing: t, "missing a required argument"),
    ],
)
def test_what_cannot_be_an_epilogue_says_what_to_write(function, message):
    with pytest.raises(fm.ArgumentError, match=message):
        W.like(np.ones((1, 4), BF16), identity(4), epilogue=fm.epilogue(function)())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"epilogue": "open('x')"}, "not part of that language"),
        ({"epilogue": "v = v; v"}, "not part of that language"),
        ({"epilogue": "t0 +"}, "invalid syntax"),
        ({"epilogue": "t0" + " + t0" * 300}, "over 200 steps"),
        ({"epilogue": "t0 + a0"}, "List it in operands"),
        ({"operands": ["row float32"]}, "no epilogue reads them"),
        ({"epilogue": SWIGLU}, "Set parts to 2"),
        ({"epilogue": SWIGLU, "parts": 2}, "multiple of 32"),
        ({"epilogue": fm.epilogues.silu()}, r"\.like\(x, w, epilogue"),
        ({"epilogue": "-t0", "quant_scale": True}, "quant_scale is an epilogue too"),
    ],
)
def test_a_bad_signature_is_refused(fields, message):
    with pytest.raises(fm.ArgumentError, match=message):
        W(64, 48, **fields)


def test_it_is_listed_and_exported_and_runs_from_c_and_with_no_compiler(tmp_path, gpu):
    op = OPERATORS["operands"]
    lines = (f"{key} = {json.dumps(value)}" for key, value in op.record()["signature"].items() if value is not None)
    (tmp_path / "ops.toml").write_text("\n".join(["[run]", *lines]))
    arguments = "compile", str(tmp_path / "ops.toml"), "-o", str(tmp_path / "kernels"), "-t", "portable"
    assert CliRunner().invoke(cli.main, [*arguments, "-t", "cuda:sm_80"]).exit_code == 0
    CFunction(tmp_path / "kernels", op).verify(5)
    code = """
        sys.modules["tvm"] = sys.modules["fractalmm"] = None
        import kernels, numpy as np
        x, w, scale = np.ones((2, 200), "bfloat16"), np.zeros(5 * 208 * 8, np.uint8), np.ones((4, 70), "bfloat16")
        one = np.ones(1, np.float32)
        print(*np.unique(kernels.run(x, w, scale, epilogue=(5 * x[:, :70], one, one.astype("float16"), one))))
    """
    assert run_python(code, cwd=tmp_path) == "4"


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_layer_takes_one_eagerly_and_in_a_graph(backend):
    @fm.epilogue
    def untraced(total, residual, gain):
        return residual + gain * te.tanh(total)

    rng = np.random.default_rng(0)
    w = random_weight(rng, "int4", 64, 20)
    layer = QuantLinear(w)

    def forward(x, residual, gain):
        return layer(x, untraced(residual, gain))

    forward = torch.compile(forward, backend=backend, fullgraph=True) if backend else forward
    for m in (3, 5):
        given = torch.randn(m, 64).bfloat16(), torch.randn(m, 20).bfloat16(), torch.randn(m, 1)
        expected = fm.weight_quant_matmul(given[0], w, epilogue=scaled_residual(*given[1:]))
        assert torch.equal(forward(*given), expected)
    with pytest.raises(NotImplementedError, match="no gradients"):
        forward(*given[:2], given[2].requires_grad_()).sum().backward()


def test_a_rows_bits_do_not_depend_on_the_other_rows():
    op = OPERATORS["swiglu"]
    given, kernel = op.random_arguments(70, np.random.default_rng(0)), fm.compile(op)
    whole = op.alone(kernel, given)
    for m in (1, 2, 5, 9):
        assert np.array_equal(bits(op.alone(kernel, given | {"x": given["x"][:m]})), bits(whole[:m]))


def test_a_list_may_name_a_built_in(tmp_path):
    (tmp_path / "ops.toml").write_text('[gate_up]\nk = 64\nn = 32\nexperts = 4\nepilogue = "SwiGLU"\n')
    assert read_operators(tmp_path / "ops.toml") == {
        "gate_up": fm.GroupedMatmul(64, 32, epilogue=SWIGLU, parts=2, experts=4)
    }
