"""`fuse`, and an embedding that is tied to a quantised head."""

import copy
import io
from contextlib import nullcontext

import numpy as np
import peft
import pytest
import torch
import transformers
from support import E8M0, FP4, random_weight, thorough
from tiny_models import TASKS, logits_of, tiny_model
from torch import nn
from torch.nn.utils import parametrize, prune

import fractalmm as fm
from fractalmm.torch import FractalConfig, QuantLinear, StaticStep, fuse, load_model, quantize_model
from fractalmm.torch.embedding import TiedEmbedding

OPTIONS = "int4", 32
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def assert_same(model, expected):
    torch.testing.assert_close(logits_of(model), expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def quantized(name="qwen2", **options):
    quantize_model(model := tiny_model(name), *OPTIONS, **options)
    return model, logits_of(model)


def stored_bytes(model):
    return sum(
        {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in model.buffers()}.values()
    )


def test_a_fused_model_makes_fewer_calls_on_the_same_memory(monkeypatch):
    model, expected = quantized()
    before, state, calls, multiply = stored_bytes(model), copy.deepcopy(model.state_dict()), [], QuantLinear.multiply
    assert str(fuse(model)).splitlines()[1:] == [
        "  q_proj, k_proj, v_proj in one matmul: model.layers.0.self_attn, model.layers.1.self_attn",
        "  gate_proj, up_proj and silu in one matmul: model.layers.0.mlp, model.layers.1.mlp",
    ]
    monkeypatch.setattr(QuantLinear, "multiply", lambda *given: calls.append(1) or multiply(*given))
    assert_same(model, expected)
    assert len(calls) == 2 * 4 + 1 and stored_bytes(model) == before
    assert all(torch.equal(tensor, state[key]) for key, tensor in model.state_dict().items())


def test_it_saves_copies_loads_and_compiles(tmp_path):
    model, expected = quantized()
    fuse(model)
    model.save_pretrained(tmp_path)
    torch.save(model.model.layers[0].mlp, file := io.BytesIO())
    mlp, x = torch.load(io.BytesIO(file.getvalue()), weights_only=False), torch.randn(3, 32)
    mlp.requires_grad_(False)
    assert torch.equal(mlp(x), model.model.layers[0].mlp(x))
    for same in (from_pretrained(tmp_path), copy.deepcopy(model)):
        assert_same(same, expected)
    program = torch.export.export(mlp, (x,))
    assert torch.equal(program.module()(x), mlp(x)) and mlp.forward.__self__.joints[0].serves(x)
    assert sum(node.op == "call_function" and "fractalmm" in str(node.target) for node in program.graph.nodes) == 2
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_same(model, expected)


@pytest.mark.parametrize("assign", [False, True])
def test_it_follows_a_new_state(assign):
    (model, _), (other, _) = quantized(), quantized()
    for name, buffer in other.named_buffers():
        buffer *= 2 if name.endswith("scale") else 1
    fuse(model)
    model.load_state_dict(other.state_dict(), assign=assign)
    assert_same(model, logits_of(other))


@torch.no_grad()
@pytest.mark.parametrize("packaged", [False, thorough(True)])
def test_a_static_step_and_its_package_follow_the_model(packaged, tmp_path):
    (model, expected), tokens = quantized("llama"), torch.arange(5, 21).view(2, 8)
    fuse(model)
    step = StaticStep(model, 8, batch=2)
    step = step.package(tmp_path / "model.pt2") if packaged else step
    state = step.new_state()
    found = [step(tokens[:, first:end], state) for first, end in ((0, 1), (1, 6), (6, 7), (7, 8))]  # strided
    torch.testing.assert_close(torch.stack(found, 1), expected[:, [0, 5, 6, 7]], rtol=0, atol=1e-4)
    with pytest.raises((IndexError, fm.ArgumentError), match="would have 9 tokens" if packaged else "out of bounds"):
        step(tokens[:, :1], state)
    for given, own_state, message in packaged * [
        (tokens[:1], step.new_state(), "has 1 texts"),
        (tokens.int(), step.new_state(), "int64"),
        (-tokens, step.new_state(), "an id outside"),
        (tokens, StaticStep(model, 9, batch=2).new_state(), "not this step's"),
    ]:
        with pytest.raises(fm.ArgumentError, match=message):
            step(given, own_state)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mistral", {"sliding_window": 4}, "full attention"),
        ("gpt_neo", {}, "full attention"),
        ("bert", {"is_decoder": False}, "must be a decoder"),
        ("rwkv", {}, "cannot run with a static cache"),
    ],
)
def test_a_static_step_refuses_a_model_that_it_would_get_wrong(name, changes, message):
    with pytest.raises(fm.ArgumentError, match=message):
        StaticStep(tiny_model(name, **changes), 8)


def test_adapters_and_hooks_that_come_later_are_not_bypassed():
    found = []
    for prepare in (lambda model: None, fuse):
        prepare(model := quantized()[0])
        model.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, x, y: 2 * y)
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=r".*0.*(k|gate)_proj", init_lora_weights=False)
        model = peft.get_peft_model(model, config).eval()
        model(torch.arange(5, 13)[None]).logits.sum().backward()
        found.append([logits_of(model), *(each.grad for each in model.parameters() if each.requires_grad)])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def doubled(module, x, y):
    return 2 * y if isinstance(module, nn.SiLU | QuantLinear) else y


LATER_CHANGES = {
    "a hook on the activation": lambda block: block.act.register_forward_hook(doubled),
    "a hook on every module": lambda block: nn.modules.module.register_module_forward_hook(doubled),
    "another activation": lambda block: setattr(block, "act", nn.Tanh()),
    "dropout alone trains": lambda block: block.drop.train() and None,
    "a parametrised bias": lambda block: parametrize.register_parametrization(block.b, "bias", nn.Tanh()) and None,
    "a pruned bias": lambda block: prune.l1_unstructured(block.b, "bias", 0.5).bias_orig.data.add_(1).sum() and None,
    "new data for a scale": lambda block: setattr(block.b.scale, "data", 2 * block.b.scale),
}


@torch.no_grad()
@pytest.mark.parametrize("change", LATER_CHANGES)
@pytest.mark.parametrize("ending", [lambda y: y, torch.neg], ids=["as an MLP", "as a joint"])
def test_a_later_change_is_not_bypassed(change, ending):
    block, x, found = Block(lambda s, x: ending(s.c(s.drop(s.act(s.a(x)) * s.b(x))))), torch.randn(3, 32), []
    block.act, block.drop = nn.SiLU(), nn.Dropout()
    quantize_model(plain := nn.Sequential(block).eval(), *OPTIONS)
    fused = copy.deepcopy(plain)
    assert fuse(fused, {"input": x}).fused
    before = fused(x)
    for model in (plain, fused):
        with LATER_CHANGES[change](model[0]) or nullcontext():
            torch.manual_seed(0)
            found.append(model(x))
    torch.testing.assert_close(*found)
    assert not torch.allclose(found[0], before)


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c, self.body = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32), body

    def forward(self, x):
        return self.body(self, x)


def changing(block, x):
    return block.a(x) + block.b(x.mul_(2)) + block.c(-x)


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        (lambda s, x: s.c(s.a(x) * nn.functional.gelu(s.b(x), approximate="tanh")), "b, a and gelu_tanh in one matmul"),
        (lambda s, x: s.c(nn.functional.silu(s.a(x).clamp(max=500)) * s.b(x)), "a, b in one matmul"),
        (lambda s, x: s.c(nn.functional.silu(s.a(x)) * s.b(x)) + x, "a, b in one matmul"),
        (lambda s, x: s.c(nn.functional.silu(s.a(x)) * s.b(x)).relu_(), "a, b in one matmul"),
        (lambda s, x: s.c(nn.functional.silu(s.a(x.relu_())) * s.b(x)), "a, b in one matmul"),
        (lambda s, x: s.c(nn.functional.silu(s.a(x)) * s.b(x)).float(), "a, b in one matmul"),
        (lambda s, x: s.c((nn.functional.silu(s.a(x)) * s.b(x)).float()), "a, b in one matmul"),
        (changing, "its layers take different inputs"),
    ],
)
def test_only_what_a_block_really_computes_is_fused(body, outcome):
    quantize_model(model := nn.Sequential(Block(body)).eval(), *OPTIONS)
    with torch.no_grad():
        x = torch.randn(3, 32)
        expected, report = model(x.clone()), fuse(model, {"input": x.clone()})
        assert report.fused | report.left_alone == {"0": outcome}
        torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: random_weight(rng, "int4", 70, 45, 32, offset="float16"),
        lambda rng: random_weight(rng, "int4", 70, 45, transposed=True, per_tensor=True),
        lambda rng: random_weight(rng, "int8", 70, 45, transposed=True),
        lambda rng: random_weight(rng, FP4, 70, 45, 32, E8M0),
        lambda rng: fm.QuantizedWeight(
            random_weight(rng, "float8_e4m3fn", 70, 45).packed, rng.random((3, 2), "f"), None, 32, rng.permutation(70)
        ),
    ],
)
def test_a_tied_embedding_has_the_heads_values(make):
    w = make(np.random.default_rng(0))
    embedding, tokens = TiedEmbedding(nn.Embedding(45, 70), QuantLinear(w)), torch.randperm(45).view(5, 9)
    assert torch.equal(embedding(tokens), torch.from_numpy(w.dequantize()).T[tokens])
    for token in (-1, 45):
        with pytest.raises(IndexError):
            embedding(torch.tensor([token]))


@pytest.mark.parametrize("name", ["llama", thorough("gemma3_text")])
def test_a_tied_head_is_stored_once_by_every_route(name, tmp_path):
    (dense := tiny_model(name, tie_word_embeddings=True)).save_pretrained(tmp_path / "dense")
    fm.convert(tmp_path / "dense", tmp_path / "converted.safetensors", *OPTIONS)
    quantize_model(in_place := copy.deepcopy(dense), *OPTIONS, quantize_tied=True)
    dense.lm_head.weight.data = in_place.lm_head.weight.clone()
    quantize_model(dense, *OPTIONS)
    in_place.save_pretrained(tmp_path / "saved")
    for model in (
        in_place,
        from_pretrained(tmp_path / "saved"),
        from_pretrained(tmp_path / "dense", quantization_config=FractalConfig(*OPTIONS, quantize_tied=True)),
        load_model(tmp_path / "converted.safetensors", quantize_tied=True),
    ):
        model.tie_weights()
        assert_same(model, logits_of(dense))
        assert max(each.dim() for each in model.parameters()) == 1


@pytest.mark.every_architecture
@pytest.mark.parametrize("name", TASKS["causal"])
def test_every_architecture(name):
    try:
        model = tiny_model(name)
        assert logits_of(model).isfinite().all()
    except Exception as error:
        pytest.skip(f"{name} does not run dense at this size: {type(error).__name__}")
    quantize_model(model, *OPTIONS, quantize_tied=True)
    expected = logits_of(model)
    fuse(model)
    assert_same(model, expected)
