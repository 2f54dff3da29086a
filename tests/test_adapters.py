"""The gradient of a quantised layer, and adapters that are trained through it."""

import copy

import numpy as np
import peft
import pytest
import torch
from support import bits, random_weight, require, thorough
from tiny_models import logits_of, tiny_model

import fractalmm as fm
from fractalmm import verification
from fractalmm.operators import WeightQuantGradient
from fractalmm.torch import QuantLinear, parallelize, quantize_model


@pytest.mark.parametrize(
    "op",
    [
        WeightQuantGradient(145, 330, "bfloat16", "int4", 64, offset=True),
        WeightQuantGradient(300, 140, "bfloat16", "float8_e4m3fn", 128, "float32", transposed=True, per_block=True),
        thorough(WeightQuantGradient(33, 577, "float16", "int8", offset=True, per_tensor=True)),
        thorough(WeightQuantGradient(530, 70, "float32", "mxfp4")),
        thorough(WeightQuantGradient(1030, 96, "bfloat16", "int8", 32, transposed=True)),
    ],
    ids=lambda op: op.weight,
)
@pytest.mark.parametrize("target", ["cpu", thorough("x86-64-v4-bf16"), thorough("portable")])
def test_the_kernel_is_within_the_bound_and_a_row_has_its_own_bits(op, target):
    verification.verify(op, kernel := fm.compile(op, target if target == "cpu" else require(target)))
    given = op.random_arguments(30, np.random.default_rng(0))
    if op.x != "float16":
        given["x"][1] *= 2.0**100  # it is computed again, in float64
    op.expected([given]).check(y := op.alone(kernel, given))
    if op.scale == "float32":
        tiny = given | {"scale": given["scale"] * np.float32(2.0**-130)}
        op.expected([tiny]).check(op.alone(kernel, tiny))
    assert np.array_equal(bits(y[:1]), bits(op.alone(kernel, given | {"x": given["x"][:1]})))


@pytest.mark.parametrize("backend", [None, "aot_eager", thorough("inductor")])
def test_a_layers_gradients_are_those_of_its_dense_weight(backend):
    rng = np.random.default_rng(0)
    w = random_weight(rng, "int4", 330, 145, 64, "bfloat16", offset="bfloat16")
    ordered = fm.QuantizedWeight(w.packed, w.scale, w.offset, 64, rng.permutation(330))
    layer = QuantLinear(ordered, torch.nn.Parameter(torch.randn(145)))
    x, gradient = torch.randn(2, 3, 330).bfloat16().requires_grad_(), torch.randn(2, 3, 145).bfloat16()
    (torch.compile(layer, backend=backend, fullgraph=True) if backend else layer)(x).backward(gradient)
    expected = gradient.float() @ torch.from_numpy(ordered.dequantize()).T
    torch.testing.assert_close(x.grad.float(), expected, rtol=2**-8, atol=1e-3)
    torch.testing.assert_close(layer.bias.grad, gradient.float().sum((0, 1)))


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


@pytest.mark.parametrize("first", ["quantised", "adapted"])
def test_peft_trains_a_lora_that_stays_dense_and_cannot_be_merged_unseen(first):
    model, tokens = tiny_model("llama"), torch.arange(5, 21).view(2, 8)
    if first == "quantised":
        quantize_model(model, "int4", 32)
    model = lora(model)
    if first == "adapted":
        assert "it is an adapter" in quantize_model(model, "int4", 32).left_alone.values()
    wrapper = model.get_base_model().model.layers[0].mlp.up_proj
    assert type(wrapper.base_layer) is QuantLinear and type(wrapper.lora_A["default"]) is torch.nn.Linear
    optimiser, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2), []
    for _ in range(15):
        (loss := model(tokens, labels=tokens).loss).backward()
        optimiser.step(), optimiser.zero_grad(), losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    for safely in (False, True):
        with pytest.raises(fm.ArgumentError, match="from_linear"):
            model.merge_adapter(safe_merge=safely) if safely else model.merge_and_unload()
    assert model(tokens, labels=tokens).loss.item() < losses[-1]


@pytest.mark.thorough
def test_a_model_with_an_adapter_is_shared_among_ranks():
    model = tiny_model("llama", hidden_size=64, intermediate_size=128, head_dim=32, num_hidden_layers=1)
    quantize_model(model, "int8")
    config, tokens = (
        peft.LoraConfig(target_modules=["o_proj", "q_proj"], init_lora_weights=False),
        torch.arange(8)[None],
    )
    model = peft.get_peft_model(model, config).requires_grad_(False)
    copies = [copy.deepcopy(model) for _ in range(2)]

    def rank(comm):
        report = parallelize(copies[comm.rank], comm)
        assert report.gathering == {"model.layers.0.self_attn": "one of its layers has an adapter"}
        assert "model.layers.0.self_attn.o_proj.base_layer" in report.sharded
        return copies[comm.rank](tokens).logits

    for logits in fm.run_local(2, rank):
        torch.testing.assert_close(logits, model(tokens).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False),
        peft.IA3Config(target_modules=["up_proj"], feedforward_modules=[]),
    ],
    ids=["lora", "ia3"],
)
def test_a_ranks_share_refuses_a_new_adapter(config):
    model = tiny_model("llama", hidden_size=64, intermediate_size=128, head_dim=32, num_hidden_layers=1)
    quantize_model(model, "int8")
    copies = [copy.deepcopy(model) for _ in range(2)]
    fm.run_local(2, lambda comm: parallelize(copies[comm.rank], comm))
    with pytest.raises(fm.ArgumentError, match="adapter first, and then call parallelize"):
        peft.get_peft_model(copies[0], config)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize(("name", "tied"), [("lm_head", False), ("mlp", False), ("embed_tokens", True)])
def test_a_module_to_save_is_dense_or_refused(name, tied):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[name])
    quantize_model(model := tiny_model("llama", tie_word_embeddings=tied), "int4", 32, quantize_tied=tied)
    with pytest.raises(fm.ArgumentError, match=r"modules_to_save names a quantised .*skip="):
        peft.get_peft_model(model, config)
    model = peft.get_peft_model(tiny_model("llama", tie_word_embeddings=tied), config)
    quantize_model(model, "int4", 32, quantize_tied=tied)
    model.add_adapter("second", config)
    assert any("modules_to_save.second" in key and each.dim() == 2 for key, each in model.named_parameters())


def test_a_lora_on_experts_needs_them_dense(tmp_path):
    def quantized(**options):
        quantize_model(model := tiny_model("qwen3_moe"), "int4", 32, **options)
        return model

    config = peft.LoraConfig(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(tiny_model("qwen3_moe"), copy.deepcopy(config))).save_pretrained(tmp_path)
    for adapt in (
        lambda model: peft.get_peft_model(model, copy.deepcopy(config)),
        lambda model: peft.PeftModel.from_pretrained(model, tmp_path),
        lambda model: model.load_adapter(str(tmp_path)),
    ):
        with pytest.raises(fm.ArgumentError, match='skip="experts"'):
            adapt(quantized())
    assert not any("experts" in name for name in quantize_model(adapted, "int4", 32).quantized)
    loaded = peft.PeftModel.from_pretrained(quantized(skip="experts"), tmp_path)
    torch.testing.assert_close(logits_of(loaded), logits_of(adapted))
