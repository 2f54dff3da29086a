"""Loading, quantising and saving whole models. test_architectures.py covers the ordinary case for each kind."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from support import run_python, thorough
from tiny_models import WIDTH, logits_of, tiny_config, tiny_model
from torch import nn

import fractalmm as fm
from fractalmm.torch import FractalConfig, QuantLinear, load_model, quantize_model

OPTIONS = "int4", 32
SAVED = {"quant_method": "fractalmm", "version": 1}
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "dense"


def saved(model, folder, tensors=None, **settings):
    """With more `tensors`, or without those that are None, and with other settings in its config."""
    model.save_pretrained(folder)
    stored = safetensors.torch.load_file(folder / "model.safetensors") | (tensors or {})
    stored = {name: tensor.clone() for name, tensor in stored.items() if tensor is not None}
    safetensors.torch.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


def converted(folder, **options):
    fm.convert(folder, path := folder.with_suffix(".safetensors"), *OPTIONS, **options)
    return path


def quantized(model):
    quantize_model(model, *OPTIONS)
    return model


def test_a_stored_head_is_kept_though_the_config_says_tied(folder):
    model = tiny_model("llama", tie_word_embeddings=False)
    saved(model, folder, tie_word_embeddings=True)
    quantize_model(model, *OPTIONS, skip="lm_head")
    on_loading = from_pretrained(folder, quantization_config=FractalConfig(*OPTIONS, skip="lm_head"))
    for each in (load_model(converted(folder, skip="lm_head")), on_loading):
        assert torch.equal(logits_of(each), logits_of(model))


def test_a_tied_head_stays_tied_unless_it_is_quantised(folder, tmp_path):
    saved(tiny_model("llama", tie_word_embeddings=True), folder)
    tied = load_model(converted(folder, skip="lm_head"))
    assert tied.lm_head.weight is tied.model.embed_tokens.weight
    untied = from_pretrained(folder, quantization_config=FractalConfig(*OPTIONS, untie=True))
    untied.tie_weights()
    untied.save_pretrained(tmp_path / "saved")
    again = from_pretrained(tmp_path / "saved")
    assert isinstance(again.lm_head, QuantLinear) and torch.equal(logits_of(again), logits_of(untied))


@pytest.mark.parametrize("family", ["starcoder2", "falcon"])
def test_awqs_activation_scales_are_applied_and_saved(folder, tmp_path, family):
    model, tensors = tiny_model(family), {}
    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            down = next(child for child in reversed(list(module.children())) if isinstance(child, nn.Linear))
            tensors[f"{name}.act.scales"] = 2.0 ** torch.randint(1, 3, ()).expand(down.in_features)
            tensors[f"{name}.{'c_proj' if family == 'starcoder2' else 'dense_4h_to_h'}.weight"] = (
                down.weight * tensors[f"{name}.act.scales"]
            )
    loaded = load_model(converted(saved(model, folder, tensors)))
    loaded.save_pretrained(tmp_path / "saved")
    expected = logits_of(quantized(model))
    assert torch.equal(logits_of(loaded), expected) and torch.equal(
        logits_of(from_pretrained(tmp_path / "saved")), expected
    )


def test_each_stored_tensor_is_used_harmless_or_refused(folder):
    model, mlp = tiny_model("llama"), "model.layers.0.mlp"
    harmless = {f"{mlp}.up_proj.bias": torch.zeros(2 * WIDTH), "score.weight": torch.ones(2, WIDTH)}
    assert set(load_model(converted(saved(model, folder, harmless))).quantization_report.unused) == set(harmless)
    for tensors, message in [
        ({"model.norm.weight": None}, "lacks model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight as \(3,\), which does not fit"),
        ({f"{mlp}.up_proj.weight": torch.ones(3, WIDTH)}, "up_proj.weight as .* which does not fit"),
        ({f"{mlp}.up_proj.bias": torch.ones(2 * WIDTH)}, "up_proj.bias, which the model has no place for"),
        ({f"{mlp}.gain": torch.ones(WIDTH)}, "mlp.gain, which the model has no place for"),
    ]:
        with pytest.raises(fm.FormatError, match=message):
            load_model(path := converted(saved(model, folder, tensors)))
    assert load_model(path, ignore="gain").quantization_report.unused == [f"{mlp}.gain"]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_subclass_keeps_its_forward_by_every_route(folder):
    def model():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH, False), Doubling(WIDTH, WIDTH))

    folder.mkdir()
    safetensors.torch.save_file((dense := model()).state_dict(), folder / "model.safetensors")
    loaded, x = load_model(converted(folder), model().to("meta")), torch.randn(3, WIDTH)
    assert loaded.quantization_report.left_alone == quantize_model(dense, *OPTIONS).left_alone
    dense[1].weight.copy_(torch.from_numpy(fm.quantize(dense[1].weight.T, *OPTIONS).dequantize()).T)
    assert type(loaded[1]) is Doubling and torch.equal(loaded(x), dense(x))


def test_a_model_of_ones_own_on_the_meta_device(folder):
    from accelerate import init_empty_weights

    model = tiny_model("bert", "masked")
    path = converted(saved(model, folder))
    with torch.device("meta"):
        empty = type(model)(model.config)
    with pytest.raises(fm.ArgumentError, match=r"position_ids.* is on the meta device.*init_empty_weights"):
        load_model(path, empty)
    with init_empty_weights():
        empty = type(model)(model.config)
    assert torch.equal(logits_of(load_model(path, empty)), logits_of(quantized(model)))


def test_a_saved_model_has_the_same_bits_and_does_not_load_without_fractalmm(folder):
    model = quantized(tiny_model("llama"))
    model.save_pretrained(folder, max_shard_size="8KB")
    fm.convert(folder, folder.with_suffix(".safetensors"))
    for again in (from_pretrained(folder), load_model(folder.with_suffix(".safetensors"))):
        assert again.state_dict().keys() == model.state_dict().keys()
        assert all(torch.equal(tensor, model.state_dict()[name]) for name, tensor in again.state_dict().items())
    run_python(f"""
        import pytest, transformers
        with pytest.raises(RuntimeError, match="mismatch"):
            transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r})
        assert "fractalmm" not in sys.modules
    """)


def test_a_saved_model_that_is_damaged_or_newer(folder):
    model, up = quantized(tiny_model("llama")), "model.layers.0.mlp.up_proj"
    for tensors, settings, message in [
        ({f"{up}.weight.scale": None}, {}, f"{up} cannot be read: its weight.scale is missing"),
        ({f"{up}.weight.form": None}, {}, f"{up}.weight is quantised, but"),
        ({f"{up}.weight": torch.zeros(5, dtype=torch.uint8)}, {}, f"{up} cannot be read"),
        ({}, {"quantization_config": SAVED | {"version": 2}}, "version 2.* Upgrade"),
    ]:
        with pytest.raises(fm.FormatError, match=message):
            from_pretrained(saved(model, folder, tensors, **settings))


def test_from_pretrained_refuses_what_it_cannot_quantise(folder):
    model, name = tiny_model("llama"), "model.layers.0.mlp.up_proj"
    for weight, message in [
        (torch.ones(2 * WIDTH, WIDTH).to(torch.float8_e4m3fn), "up_proj.weight is quantised, but"),
        (torch.full((2 * WIDTH, WIDTH), torch.nan), "up_proj: dense holds nan"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_pretrained(saved(model, folder, {f"{name}.weight": weight}), quantization_config=FractalConfig())
    with pytest.raises(fm.ArgumentError, match="group_size is 48"):
        FractalConfig("int4", 48)


def test_from_pretrained_quantises_each_layer_as_it_is_read(folder, monkeypatch):
    """Had a dense layer been loaded first, `from_linear` would quantise it afterwards."""
    saved(tiny_model("llama", tie_word_embeddings=False), folder)
    monkeypatch.delattr(QuantLinear, "from_linear")
    assert len(from_pretrained(folder, quantization_config=FractalConfig(*OPTIONS)).quantization_report.quantized) == 15


def test_the_dtype_and_the_generation_config_are_the_checkpoints(folder):
    model = tiny_model("llama").half()
    model.generation_config.max_new_tokens = 7
    path = converted(saved(model, folder, dtype=None))
    assert (loaded := load_model(path)).dtype == torch.float16 and loaded.generation_config.max_new_tokens == 7
    assert load_model(path, dtype=torch.bfloat16).model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16


def test_a_vision_model_whose_tensors_transformers_renames(folder):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_ratio": 2}
    model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=28, **sizes)).eval()
    loaded, image = load_model(converted(saved(model, folder))), torch.randn(1, 3, 28, 28)
    assert torch.equal(loaded(image).last_hidden_state, quantized(model)(image).last_hidden_state)


@pytest.mark.parametrize(("family", "task"), [("t5", "seq2seq"), thorough("mamba", "causal")])
def test_models_that_read_a_layers_weight_compile_whole(family, task):
    model = quantized(tiny_model(family, task, use_cache=False))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits_of(compiled), logits_of(model))


def test_a_quantised_model_can_be_offloaded(tmp_path):
    import accelerate

    for offload in (accelerate.cpu_offload, lambda model, device: accelerate.disk_offload(model, tmp_path, device)):
        expected = logits_of(model := quantized(tiny_model("llama")))
        assert torch.equal(logits_of(offload(model, torch.device("cpu"))), expected)


@pytest.mark.thorough
def test_idefics_keeps_the_extra_logits_of_its_head(folder):
    vision = {"embed_dim": WIDTH, "image_size": 16, "patch_size": 8, "intermediate_size": 2 * WIDTH}
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.IdeficsConfig(
        vocab_size=96, additional_vocab_size=2, hidden_size=WIDTH, intermediate_size=2 * WIDTH, **sizes,
        vision_config=vision | sizes,
    )  # fmt: skip
    model, x = transformers.IdeficsForVisionText2Text(config), torch.randn(3, WIDTH)
    loaded = load_model(converted(saved(model, folder), skip="lm_head"))
    assert loaded.lm_head(x).shape == (3, 98) and torch.equal(loaded.lm_head(x), model.lm_head(x))
    assert load_model(converted(folder)).lm_head(x).shape == (3, 98)


def test_a_layer_that_the_checkpoint_lacks_stays_dense_to_be_trained(folder, tmp_path):
    def classifier(path, **options):
        kind = transformers.AutoModelForSequenceClassification
        return kind.from_pretrained(path, quantization_config=FractalConfig(*OPTIONS), **options)

    trained = saved(transformers.LlamaForSequenceClassification(tiny_config("llama")), tmp_path / "trained")
    assert isinstance(classifier(trained).score, QuantLinear)
    resized = classifier(trained, num_labels=3, ignore_mismatched_sizes=True)
    for model in (classifier(saved(tiny_model("llama"), folder)), resized):
        assert type(model.score.weight) is nn.Parameter and model.score.weight.requires_grad
        assert model.quantization_report.left_alone["score"] == "the checkpoint lacks it"
        assert len(model.quantization_report.quantized) == 14


def test_another_class_reads_a_saved_model_whole_or_refuses_it(folder):
    text = tiny_model("qwen3_5").config.to_dict()
    whole = quantized(transformers.Qwen3_5ForConditionalGeneration(tiny_config("qwen3_5", text_config=text)))
    found = from_pretrained(saved(whole, folder), dtype=torch.float32).model.state_dict()
    assert all(torch.equal(found[name], each) for name, each in whole.model.language_model.state_dict().items())
    with pytest.raises(fm.FormatError, match=r"LlamaModel needs: .* no place for.* the class that saved it"):
        transformers.LlamaModel.from_pretrained(folder, config=tiny_config("llama", quantization_config=SAVED))
    classifier = transformers.AutoModelForSequenceClassification
    assert type(classifier.from_pretrained(saved(quantized(tiny_model("llama")), folder)).score) is nn.Linear


def test_an_embedding_that_is_stored_only_as_its_head_is_never_left_random(folder):
    quantize_model(model := tiny_model("llama", tie_word_embeddings=True), *OPTIONS, quantize_tied=True)
    with pytest.raises(fm.FormatError, match=r"lacks embed_tokens.weight.* quantize_tied"):
        transformers.AutoModel.from_pretrained(saved(model, folder))
    assert torch.equal(logits_of(from_pretrained(saved(model, folder, quantization_config=SAVED))), logits_of(model))


def assert_loads_alike(model, folder):
    def activations(model):
        return {name: layer.activations for name, layer in model.named_modules() if isinstance(layer, QuantLinear)}

    model.save_pretrained(folder)
    again, state = type(model).from_pretrained(folder), model.state_dict()
    assert activations(again) == activations(model) and again.state_dict().keys() == state.keys()
    assert all(torch.equal(tensor, state[name]) for name, tensor in again.state_dict().items())
    return again


def test_what_changed_after_the_first_call_is_saved(folder):
    quantize_model(model := tiny_model("llama", tie_word_embeddings=True), *OPTIONS, activations="int8")
    quantize_model(model, "float8_e4m3fn", quantize_tied=True)
    again = assert_loads_alike(model, folder)
    assert again.config.quantization_config.quantize_tied
    again.model.layers[0].mlp.up_proj.activations = None
    assert_loads_alike(again, folder)


def test_a_base_model_saves_the_embedding_that_it_reads_from_a_head(folder):
    quantize_model(model := tiny_model("llama", tie_word_embeddings=True), *OPTIONS, quantize_tied=True)
    again, tokens = transformers.AutoModel.from_pretrained(saved(model.model, folder)), torch.arange(9)
    assert torch.equal(again.embed_tokens(tokens), model.model.embed_tokens(tokens))


@pytest.mark.parametrize("part", ["model", "model.layers", "lm_head"])
def test_a_model_with_a_quantised_part_is_saved(folder, part):
    model = tiny_model("qwen3_moe", tie_word_embeddings=True)
    if part == "lm_head":
        model.lm_head = QuantLinear.from_linear(model.lm_head, *OPTIONS)
    else:
        quantized(model.get_submodule(part))
    assert_loads_alike(model, folder)


def test_a_dense_model_may_share_a_quantised_ones_config(folder):
    dense = tiny_model("qwen3_moe")
    again = assert_loads_alike(quantized(type(dense)(dense.config)), folder)
    assert not hasattr(dense.config, "quantization_config")
    assert_loads_alike(dense, folder)
    assert_loads_alike(type(dense)(again.config), folder)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.thorough
def test_a_model_with_offloaded_codes_is_saved(folder, tmp_path):
    from accelerate import dispatch_model

    expected = logits_of(model := quantized(tiny_model("llama")))
    dispatch_model(model, {"model": "disk", "lm_head": "cpu"}, offload_dir=tmp_path, offload_buffers=True)
    assert torch.equal(logits_of(from_pretrained(saved(model, folder))), expected)


def test_a_model_of_ones_own_takes_the_dtype_that_is_asked_for(folder):
    from accelerate import init_empty_weights

    path = converted(saved(model := tiny_model("glm4_moe", tie_word_embeddings=True), folder))
    with init_empty_weights():
        empty = type(model)(model.config)
    own, built = (dict(load_model(path, each, torch.bfloat16).state_dict()) for each in (empty, None))
    assert {name: each.dtype for name, each in own.items()} == {name: each.dtype for name, each in built.items()}
    assert empty.dtype == torch.bfloat16 and empty.model.rotary_emb.inv_freq.dtype == torch.float32


def test_a_buffer_that_the_file_lacks_is_refused(folder):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    with pytest.raises(fm.FormatError, match=f"lacks the buffer {name}.* `ignore`"):
        load_model(path := converted(saved(tiny_model("glm4_moe"), folder, {name: None})))
    assert not load_model(path, ignore="e_score_correction_bias").get_buffer(name).any()
