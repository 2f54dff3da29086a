"""Mixtures with quantised experts. test_architectures.py compares each route's logits with the dense model's."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support import random_weight, thorough
from test_architectures import assert_same_logits
from test_models import OPTIONS, converted, from_pretrained, quantized, saved
from tiny_models import LAYERS, WIDTH, logits_of, round_stack, tiny_model
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import fractalmm as fm
from fractalmm.checkpoints.converted import operators_in
from fractalmm.formats.columns import joined
from fractalmm.packaging import sources
from fractalmm.torch import FractalConfig, GroupedLinear, load_model, quantize_model

FIRST, SECOND = (f"model.layers.{layer}.mlp.experts" for layer in range(LAYERS))
STACKS = [f"{experts}.{stack}" for experts in (FIRST, SECOND) for stack in ("gate_up_proj", "down_proj")]
ONLY_EXPERTS = ["self_attn", "lm_head"]


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "dense"


def grouped_in(model):
    return [name for name, module in model.named_modules() if isinstance(module, GroupedLinear)]


def same_state(model, other):
    own, others = model.state_dict(), other.state_dict()
    return own.keys() == others.keys() and all(torch.equal(own[name], others[name]) for name in own)


def routing(tokens, experts=4):
    weights, index = torch.rand(tokens, experts).topk(2)
    return 4 * torch.randn(tokens, WIDTH), index, weights


@pytest.mark.parametrize(
    ("family", "changes", "fused"),
    [
        ("mixtral", {}, True),
        ("gpt_oss", {"swiglu_limit": 0.5, "swiglu_alpha": 1.5}, True),
        ("mixtral", {"hidden_act": "gelu"}, False),
        thorough("gpt_oss", {"intermediate_size": 40}, False),
        thorough("ergo", {}, False),
    ],
)
def test_experts_compute_what_their_own_eager_forward_does(family, changes, fused):
    dense = tiny_model(family, **changes)
    dense.set_experts_implementation("eager")
    model = quantized(copy.deepcopy(dense))
    for name in grouped_in(model):
        round_stack(dense, name, *OPTIONS)
    owner = grouped_in(model)[0].rpartition(".")[0]
    experts, own = model.get_submodule(owner), dense.get_submodule(owner)
    assert any(getattr(layer, "epilogue", None) for layer in experts.children()) == fused
    x, index, weights = routing(9)
    for inputs in ((x, index, weights), (x[:1], index[:1], weights[:1]), (x, torch.full_like(index, 3), weights)):
        torch.testing.assert_close(experts(*inputs), own(*inputs))
    assert experts(x[:0], index[:0], weights[:0]).shape == (0, WIDTH)


@pytest.mark.parametrize(
    "change",
    [
        lambda experts: experts.act_fn.register_forward_hook(lambda module, x, y: 2 * y),
        lambda experts: setattr(experts, "act_fn", torch.nn.Tanh()),
    ],
)
def test_a_later_change_to_the_activation_is_not_bypassed(change):
    (dense := tiny_model("mixtral")).set_experts_implementation("eager")
    model, inputs = quantized(copy.deepcopy(dense)), routing(9)
    for name in grouped_in(model):
        round_stack(dense, name, *OPTIONS)
    experts, own = (each.model.layers[0].mlp.experts for each in (model, dense))
    change(experts), change(own)
    torch.testing.assert_close(experts(*inputs), own(*inputs))


@pytest.mark.parametrize("family", [thorough("qwen3_moe"), "gpt_oss"])
def test_every_route_gives_the_same_bits_and_generates(family, folder, tmp_path):
    source = saved(tiny_model(family), folder)
    model = quantized(from_pretrained(source))
    assert grouped_in(model) == STACKS and set(STACKS) < set(model.quantization_report.quantized)
    assert not any(name.endswith(("gate", "router")) for name in model.quantization_report.quantized)
    model.save_pretrained(tmp_path / "saved", max_shard_size="8KB")
    fm.convert(tmp_path / "saved", tmp_path / "again")
    others = from_pretrained(source, quantization_config=FractalConfig(*OPTIONS)), load_model(converted(source))
    others += from_pretrained(tmp_path / "saved"), load_model(tmp_path / "again"), pickle.loads(pickle.dumps(model))
    tokens = model.generate(prompt := torch.tensor([[5, 6, 7]]), min_new_tokens=4, max_new_tokens=4, do_sample=False)
    for other in others:
        assert same_state(other, model)
        assert torch.equal(other.generate(prompt, min_new_tokens=4, max_new_tokens=4, do_sample=False), tokens)


def test_a_state_dict_loads_only_into_its_own_kind():
    dense, model = tiny_model("gpt_oss"), quantized(tiny_model("gpt_oss"))
    other = copy.deepcopy(model)
    for tensor in (*other.parameters(), *(other.get_submodule(name).packed for name in STACKS)):
        tensor.zero_()
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert torch.equal(logits_of(other), logits_of(model))
    quantize_model(wider := tiny_model("gpt_oss"), "int8")
    for target, source, message in [
        (dense, model, "size mismatch"),
        (model, dense, "is dense"),
        (model, wider, "form"),
    ]:
        with pytest.raises(RuntimeError, match=f"down_proj.*{message}|{message}.*down_proj"):
            target.get_submodule(FIRST).load_state_dict(source.get_submodule(FIRST).state_dict(), strict=False)


def test_a_damaged_folder_and_a_loader_without_fractalmm(folder):
    model, stack = quantized(tiny_model("mixtral")), STACKS[0]
    for tensors, message in [
        ({f"{stack}.scale": None}, f"{stack} cannot be read: its scale is missing"),
        ({f"{stack}.form": None}, f"{stack} is quantised, but"),
        ({stack: model.get_submodule(stack).packed[1:]}, "form says 4 experts"),
    ]:
        with pytest.raises(fm.FormatError, match=message):
            from_pretrained(saved(model, folder, tensors))
    quantize_model(model := tiny_model("mixtral"), *OPTIONS, skip=ONLY_EXPERTS)
    with pytest.raises(RuntimeError, match="mismatch"):
        from_pretrained(saved(model, folder, quantization_config=None))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_skipped_experts_stay_exact_beside_quantised_ones(family, folder):
    source, skip = saved(dense := tiny_model(family), folder), ["layers.0.*.experts"]
    quantize_model(in_place := from_pretrained(source), *OPTIONS, skip=skip)
    on_loading = from_pretrained(source, quantization_config=FractalConfig(*OPTIONS, skip=skip))
    in_place.save_pretrained(folder / "saved")
    for model in (in_place, on_loading, load_model(converted(source, skip=skip)), from_pretrained(folder / "saved")):
        assert grouped_in(model) == STACKS[2:] and set(STACKS[:2]) < set(model.quantization_report.left_alone)
        assert all(torch.equal(model.get_parameter(name), dense.get_parameter(name)) for name in STACKS[:2])
        model.set_experts_implementation("eager")
        assert_same_logits(model, in_place)
    report = quantize_model(dense, *OPTIONS, skip="down_proj")
    assert not grouped_in(dense) and {report.left_alone[name] for name in STACKS} == {"skip names it"}


def test_tied_stacks_stay_shared_and_can_be_saved(folder):
    model = tiny_model("mixtral")
    ties = dict(zip(STACKS[2:], STACKS[:2], strict=True))
    model._tied_weights_keys, model.config.tie_word_embeddings = ties, True
    model.tie_weights()
    assert "shares its weight" in quantize_model(copy.deepcopy(model), *OPTIONS, skip=FIRST).left_alone[STACKS[2]]
    quantized(model).tie_weights()
    assert all(model.get_submodule(a).packed is model.get_submodule(b).packed for a, b in ties.items())
    model.config.tie_word_embeddings = False
    assert torch.equal(logits_of(from_pretrained(saved(model, folder))), logits_of(model))


def test_a_block_of_experts_in_a_model_of_ones_own(folder):
    def block():
        return torch.nn.Sequential(tiny_model("gpt_oss").model.layers[0].mlp)

    folder.mkdir()
    safetensors.torch.save_file(block().state_dict(), folder / "model.safetensors")
    loaded, x = load_model(converted(folder), block().to("meta")), torch.randn(1, 3, WIDTH)
    assert len(grouped_in(loaded)) == 2 and torch.equal(loaded(x)[0], quantized(block())(x)[0])


class Doubling(MixtralExperts):
    def forward(self, *inputs):
        return 2 * super().forward(*inputs)


def test_experts_that_cannot_be_served_stay_dense_or_are_refused():
    model = tiny_model("mixtral")
    model.get_submodule(FIRST).__class__ = Doubling
    model.get_submodule(SECOND)._is_expert_parallel = True
    report = quantize_model(model, *OPTIONS)
    assert "Doubling has a forward" in report.left_alone[STACKS[0]] and "ranks" in report.left_alone[STACKS[3]]
    assert not grouped_in(model)
    (model := tiny_model("mixtral")).get_parameter(STACKS[3])[2, 0, 0] = torch.nan
    with pytest.raises(fm.ArgumentError, match=f"{STACKS[3]}: dense holds nan"):
        quantize_model(model, *OPTIONS)
    assert not grouped_in(model)
    model.set_experts_implementation("fractalmm")
    with pytest.raises(fm.ArgumentError, match="the experts are dense"):
        logits_of(model)


def test_mxfp4_experts_keep_their_values(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, tensors = tiny_model("gpt_oss"), {}
    for name in STACKS:
        experts, k, n = (stack := model.get_parameter(name)).shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        stack.copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    fm.convert(saved(model, folder, tensors, quantization_config={"quant_method": "mxfp4"}), folder / "ours")
    loaded = load_model(folder / "ours")
    assert grouped_in(loaded) == STACKS
    layer, scales = loaded.get_submodule(STACKS[0]), tensors[f"{STACKS[0]}_scales"].mT
    assert layer.weight_dtype == "float4_e2m1fn"
    assert torch.equal(layer.scale, torch.cat([scales[..., ::2], scales[..., 1::2]], -1))
    assert_same_logits(loaded, model)


def as_gptq(layer, n, k, act_order=False):
    """Its tensors and values. Only some layers have zero points that are not in the middle."""
    codes, scales = torch.randint(16, (k, n)), torch.randint(1, 9, (k // 32, n)) / 512
    zeros, groups = (
        torch.randint(16, scales.shape) if ".1.w3" in layer else torch.full(scales.shape, 8),
        torch.arange(k),
    )
    groups = (groups.roll(1) if act_order else groups) // 32

    def words(fields):
        return (fields.reshape(len(fields), -1, 8) << 4 * torch.arange(8)).sum(2).int()

    tensors = {"qweight": words(codes.T).T, "qzeros": words(zeros), "scales": scales.half(), "g_idx": groups.int()}
    return tensors | {"weight": None}, ((codes - zeros[groups]) * scales[groups]).T


def as_fp8(layer, n, k):
    codes, scale = torch.randn(n, k).to(torch.float8_e4m3fn), torch.randint(1, 9, ()) / 128
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def imported(folder, writer, settings):
    """Mixtral with each expert's layers from `writer`, and the dense model with the same values."""
    model, theirs, dense = tiny_model("mixtral"), {}, {}
    for key, weight in safetensors.torch.load_file(saved(model, folder) / "model.safetensors").items():
        if ".experts." in key:
            tensors, values = writer(layer := key.removesuffix(".weight"), *weight.shape)
            theirs |= {f"{layer}.{part}": t if t is None else t.contiguous() for part, t in tensors.items()}
            dense[key] = values.contiguous()
    fm.convert(saved(model, folder, theirs, quantization_config=settings), folder / "ours")
    return load_model(folder / "ours"), from_pretrained(saved(model, folder / "dense", dense))


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}


@pytest.mark.parametrize(("writer", "settings"), [(as_gptq, GPTQ), thorough(as_fp8, {"quant_method": "fp8"})])
def test_experts_that_came_quantised_keep_their_values(folder, writer, settings):
    loaded, dense = imported(folder, writer, settings)
    assert grouped_in(loaded) == STACKS
    assert_same_logits(loaded, dense)


def test_experts_with_an_act_order_are_dequantised_and_reported(folder):
    loaded, dense = imported(folder, lambda *layer: as_gptq(*layer, act_order=True), GPTQ | {"desc_act": True})
    assert not grouped_in(loaded) and all("act-order" in loaded.quantization_report.left_alone[name] for name in STACKS)
    assert torch.equal(logits_of(loaded), logits_of(dense))


@pytest.mark.parametrize("n", [128, 40])
@pytest.mark.parametrize("kind", ["per_tensor", "per_block", "offset", "transposed"])
def test_joining_weights_changes_no_value(kind, n):
    rng = np.random.default_rng(0)

    def weight(is_special):
        if kind == "per_block":
            codes = fm.pack(rng.integers(-4, 5, (200, n)), "float8_e4m3fn")
            return fm.QuantizedWeight(codes, rng.random((2, 1), np.float32), None, 128)
        special = {kind: "float16" if kind == "offset" else True} if is_special else {}
        return random_weight(rng, "int4", 72, n, 0 if kind == "per_tensor" else 32, **special)

    for rows in ([[weight(True), weight(False)], [weight(False), weight(False)]], [[weight(True)], [weight(False)]]):
        results = joined(rows)
        assert results[0].traits == results[1].traits
        for result, row in zip(results, rows, strict=True):
            assert np.array_equal(result.dequantize(), np.hstack([each.dequantize() for each in row]))


def test_experts_compile_whole_for_any_routing():
    experts = quantized(tiny_model("gpt_oss")).get_submodule(FIRST)
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*(inputs := routing(5))), experts(*inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(*(inputs := routing(11))), experts(*inputs))


@pytest.mark.thorough
def test_a_whole_model_compiles_and_can_be_offloaded():
    import accelerate

    expected = logits_of(model := quantized(tiny_model("qwen3_moe", use_cache=False)))
    torch.testing.assert_close(logits_of(torch.compile(model, fullgraph=True)), expected)
    assert torch.equal(logits_of(accelerate.cpu_offload(model, torch.device("cpu"))), expected)


def test_converting_the_model_changes_the_bias_and_no_buffer():
    model = quantized(tiny_model("gpt_oss"))
    layer = model.get_submodule(STACKS[0])
    before = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    model.half()
    assert layer.bias.dtype == torch.float16 and layer.scale.dtype == torch.bfloat16
    assert all(torch.equal(buffer, before[name]) for name, buffer in layer.named_buffers())
    assert model.to("meta").get_submodule(STACKS[0]).packed.is_meta


@pytest.mark.thorough
def test_rounded_activations_change_the_result_a_little():
    experts, inputs = quantized(tiny_model("mixtral")).get_submodule(FIRST), routing(16)
    expected = experts(*inputs)
    experts.gate_up_proj.activations = experts.down_proj.activations = "int8"
    assert 0 < (experts(*inputs) - expected).abs().max() < 0.05 * expected.abs().max()


def test_rounded_activations_reach_the_experts_and_are_saved(folder):
    loaded = load_model(converted(saved(tiny_model("mixtral"), folder)), activations="int8")
    for model in (loaded, from_pretrained(saved(loaded, folder))):
        assert {model.get_submodule(name).activations for name in STACKS} == {"int8"}
    with pytest.raises(fm.ArgumentError, match="float8_e4m3fn weight does not take"):
        GroupedLinear(fm.stack([fm.quantize(np.ones((32, 32)), "float8_e4m3fn")]), activations="int8")


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", thorough("qwen3_moe")])
def test_a_converted_file_lists_the_operators_that_its_experts_run(family, folder, monkeypatch):
    path, used = converted(saved(tiny_model(family), folder)), set()
    bind = fm.GroupedMatmul.bind

    def recording(*arguments, **options):
        used.add((bound := bind(*arguments, **options)).op)
        return bound

    listed = {op for op in operators_in(path).values() if isinstance(op, fm.GroupedMatmul)}
    monkeypatch.setattr(fm.GroupedMatmul, "bind", recording)
    sources.forget_kernels()
    load_model(path).get_submodule(FIRST)(*routing(3))
    assert len(used) == 2 and listed == used


def test_stacks_that_only_the_model_can_tell_are_quantised_on_loading(folder):
    """Granite's checkpoints have other names for them."""
    model = tiny_model("granitemoe")
    loaded = load_model(converted(saved(model, folder)))
    assert len(grouped_in(loaded)) == 2 * LAYERS and same_state(loaded, quantized(model))


def test_stacks_whose_matrices_lie_as_a_linear_layers(folder):
    (model := tiny_model("qwen3_moe")).save_pretrained(folder, save_original_format=False)
    assert f"{STACKS[0]}.3.t.weight" in fm.load_weights(path := converted(folder))
    assert same_state(load_model(path), quantized(model))
    own = transformers.AutoModelForCausalLM.from_config(tiny_model("qwen3_moe").config)
    assert same_state(load_model(path, own), model)
