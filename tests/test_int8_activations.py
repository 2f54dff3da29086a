"""`activations="int8"`: the kernel rounds each row in blocks."""

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from support import E8M0, FP4, HOST_TARGETS, bits, constant_weight, examples, fenced, random_weight, require, thorough

import fractalmm as fm
from fractalmm import aclnn, cli, reference, verification
from fractalmm.targets import CPUS
from fractalmm.torch import FractalConfig, QuantLinear, load_model, npu_weight_quant_batchmatmul, quantize_model
from fractalmm.torch.nz import NzTensor

rounds_here = pytest.mark.skipif(
    not CPUS[fm.packaging.host.resolve_target("cpu").name].rounding_dots, reason="this CPU has no int8 dot product"
)


def rounded(x, block):
    """x as the docs say that it is rounded, in float64."""
    k = x.shape[1]
    blocks = np.pad(x.astype(np.float32) * np.float32(2.0**64), ((0, 0), (0, -k % block))).reshape(len(x), -1, block)
    step = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(2.0**-100)) / np.float32(127)
    return (np.rint(blocks / step).astype(np.float64) * step * 2.0**-64).reshape(len(x), -1)[:, :k]


def check(y, x, w, block, bias=None):
    """Within the stated bound of the exact result, and within the usual one of the result for the rounded x."""
    reference.weight_quant_matmul(x, w, bias, activations="int8").check(y)
    stored = x if w.order is None else x[:, w.order]
    close = reference.weight_quant_matmul(
        rounded(stored, block), fm.QuantizedWeight(w.packed, w.scale, w.offset, w.group_size), bias
    )
    reference.Expected(close.value, close.slack, x.dtype).check(y)


def kernel_for(x, w, target="cpu", bias=None, **options):
    return fm.compile(fm.WeightQuantMatmul.like(x, w, bias, activations="int8"), target, **options)


ROUNDING_TARGETS = [name for name in HOST_TARGETS if CPUS[name].rounding_dots]
ONE_NEST = fm.Schedule((fm.Tiling(0, 2, 1, 2, 2, buffered=True),))


@pytest.mark.parametrize(
    "target", [thorough(name) if name in ("x86-64-v4", "x86-64-v4-bf16") else name for name in ROUNDING_TARGETS]
)
@pytest.mark.parametrize(
    ("dtype", "group", "scale", "offset", "block"),
    [("int4", 128, "bfloat16", "float16", 64), ("int8", 64, "float16", "float32", 64), (FP4, 32, E8M0, None, 32)],
)
def test_each_instruction_on_random_and_on_the_largest_sums(target, dtype, group, scale, offset, block):
    rng = np.random.default_rng(0)
    w, x = random_weight(rng, dtype, 300, 24, group, scale, offset), rng.standard_normal((5, 300)).astype("float32")
    kernel = kernel_for(x, w, require(target), schedule=ONE_NEST)
    check(kernel(fenced(x), w), x, w, block)
    x[0], x[1], x[2, ::2], x[2, 1::2] = 1, -1, 1, -1
    low, high = {"int4": (-8, 7), "int8": (-128, 127), FP4: (-6, 6)}[dtype]
    codes = np.broadcast_to([low, high] * 12, (300, 24))
    w = fm.QuantizedWeight(fm.pack(codes, dtype), w.scale, w.offset, group)
    check(kernel(x, w), x, w, block)


@rounds_here
@examples(4)
@given(st.data())
def test_any_mode_and_shape(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    rng, dtype, x_type = np.random.default_rng(0), draw("int4", "int8", FP4), draw("bfloat16", "float16", "float32")
    k, n, group = draw(577, 1, 31, 96, 200), draw(33, 1, 16, 130), draw(96, 0, 32, 160, 256)
    offset = draw("float16", None) if dtype != FP4 else None
    w = random_weight(rng, dtype, k, n, group, "bfloat16", offset, draw(True, False))
    w = fm.QuantizedWeight(w.packed, w.scale, w.offset, group, rng.permutation(k) if draw(True, False) else None)
    x, bias = (rng.standard_normal(shape).astype(x_type) for shape in ((40, k), n))
    kernel = kernel_for(x, w, bias=bias)
    check(y := kernel(fenced(x), w, bias), x, w, kernel.op.rounding_block, bias)
    for m in (1, 2, 5, 17):  # a row has the same bits whatever its neighbours
        assert np.array_equal(bits(kernel(x[-m:], w, bias)), bits(y[-m:]))


@pytest.fixture(scope="module")
def w():
    return random_weight(np.random.default_rng(0), "int4", 256, 32, 128, "bfloat16")


@rounds_here
def test_extreme_rows_stay_in_their_own(w):
    x = np.random.default_rng(0).standard_normal((8, 256))
    x *= np.array([1, 0, 2.0**-130, 2.0**100, 1, 1, 1, 1])[:, None]
    x[4, 200], x[5, 3], x[6, :128], x[7, 0] = np.nan, np.inf, 0, 1e4
    x = x.astype("bfloat16")
    y = fm.weight_quant_matmul(x, w, activations="int8")
    finite = [0, 1, 2, 3, 6, 7]
    reference.weight_quant_matmul(x[finite], w, activations="int8").check(y[finite])
    reference.weight_quant_matmul(x[4:6], w).check(y[4:6])
    check(y[[0, 1, 2, 6, 7]], x[[0, 1, 2, 6, 7]], w, 64)


@rounds_here
def test_every_front_end_rounds_only_when_it_is_asked_to(w, tmp_path):
    x = np.random.default_rng(0).standard_normal((3, 256)).astype("bfloat16")
    tensor, scale, y = torch.from_dlpack(x), torch.from_dlpack(w.scale), np.empty((3, 32), "bfloat16")

    def two_phases(activations):
        arguments = x, w.packed, w.scale, None, None, None, None, 128, y
        _, size, executor = aclnn.weight_quant_batch_matmul_nz_get_workspace_size(*arguments, activations=activations)
        assert aclnn.weight_quant_batch_matmul_nz(bytearray(size), size, executor, None) == 0
        return y

    def graph(activations):
        return torch.compile(QuantLinear(w, activations=activations), backend="aot_eager", fullgraph=True)(tensor)

    front_ends = [
        lambda activations: fm.weight_quant_matmul(x, w, activations=activations),
        lambda activations: QuantLinear(w, activations=activations)(tensor),
        lambda activations: npu_weight_quant_batchmatmul(
            tensor, NzTensor.of(w.packed, torch.int32), scale, antiquant_group_size=128, activations=activations
        ),
        two_phases,
        graph,
    ]
    results = {None: fm.weight_quant_matmul(x, w), "int8": kernel_for(x, w)(x, w)}
    check(results["int8"], x, w, 64)
    assert not np.array_equal(*results.values())
    for call in front_ends:
        for activations in (None, "int8") * 2:
            assert np.array_equal(np.from_dlpack(call(activations)), results[activations])


@pytest.mark.parametrize("target", ["portable", "cuda:sm_80"])
def test_a_target_without_such_an_instruction_multiplies_x_as_it_is(target, request):
    on_gpu = target != "portable" and request.getfixturevalue("gpu") and "cuda"
    op = fm.WeightQuantMatmul(128, 16, "float16", "int4", 64, activations="int8")
    assert not fm.compile(op, target).te["prepare"].script().count("largest")
    verification.verify(op, fm.compile(op, target), on_gpu or None)


def test_what_cannot_be_rounded_is_refused(w):
    x = np.ones((1, 256), "bfloat16")
    for call, message in [
        (lambda: fm.weight_quant_matmul(x, w, activations="int4"), "activations is int4, but must be int8"),
        (lambda: fm.weight_quant_matmul(x, w, activations=[]), "but must be int8"),
        (lambda: QuantLinear(constant_weight("float8_e4m3fn", 8, 8), activations="int8"), "does not take"),
        (lambda: FractalConfig("float8_e4m3fn", activations="int8"), "does not take"),
        (
            lambda: fm.compile(fm.WeightQuantMatmul.like(x, w))(x, w, activations="int8"),
            "compiled for activations=None",
        ),
    ]:
        with pytest.raises(fm.ArgumentError, match=message):
            call()


def test_a_model_takes_it_by_every_route_and_saves_it(tmp_path, monkeypatch):
    def asked(model):
        return {layer.activations for layer in model.modules() if isinstance(layer, QuantLinear)}

    monkeypatch.chdir(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained("dense")
    fm.convert("dense", "model.safetensors")
    quantize_model(in_place := load("dense"), activations="int8")
    models = in_place, load("dense", quantization_config=FractalConfig(activations="int8"))
    for number, model in enumerate((*models, load_model("model.safetensors", activations="int8"))):
        model.save_pretrained(f"saved{number}")
        assert asked(model) == asked(load(f"saved{number}")) == {"int8"}
    assert asked(load_model("model.safetensors")) == {None}
    command = "compile model.safetensors -o kernels -t portable --activations int8"
    assert CliRunner().invoke(cli.main, command).exit_code == 0
    assert {op.activations for op in fm.load("kernels").operators.values()} == {"int8"}
