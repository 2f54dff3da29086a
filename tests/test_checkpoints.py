import json
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fractalmm as fm
from fractalmm import cli, reference
from fractalmm.cli.operator_files import read_operators
from fractalmm.formats.weight_files import version_of
from fractalmm.torch import QuantLinear, load_model

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int", "sym": True, "iters": 200}
MODEL_FREE = AUTO_ROUND | {"model_free": True, "packing_format": "auto_round:auto_gptq", "group_size": 128}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def write(folder, tensors, settings=None):
    folder.mkdir(exist_ok=True)
    tensors = {f"up.{name}": torch.as_tensor(tensor).contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


def converted(folder, **options):
    fm.convert(folder, folder.with_name("ours.safetensors"), **options)
    return fm.load_weights(folder.with_name("ours.safetensors"))


def words(word, *shape):
    return np.full(shape, word, np.uint32).view(np.int32)


def nines(zeros, k=128, **more):
    return {"qweight": words(0x99999999, k // 8, 8), "qzeros": words(zeros, k // 128, 1), **more} | {
        "scales": np.arange(1, k // 128 + 1, dtype=np.float16).repeat(8).reshape(-1, 8)
    }


@pytest.mark.parametrize(
    ("settings", "zeros", "expected"),
    [
        ({}, 0x77777777, [128] * 8),
        ({"checkpoint_format": "gptq_v2"}, 0x88888888, [128] * 8),
        ({"format": "gptq_v2"}, 0, [1152] * 8),
        ({}, 0x7777777F, [1152] + [128] * 7),
        ({"meta": {"quantizer": ["gptqmodel:4.0"]}}, 0x88888880 - 0x11111111, [1152] + [128] * 7),
    ],
)
def test_gptq_zero_points(tmp_path, settings, zeros, expected):
    w = converted(write(tmp_path / "in", nines(zeros), GPTQ | settings))["up.weight"]
    assert w.dequantize().sum(0).tolist() == expected


def test_act_order_reaches_every_interface(tmp_path):
    tensors = nines(0x77777777, 256, g_idx=np.arange(256, dtype=np.int32) % 2)
    w = converted(write(tmp_path / "in", tensors, GPTQ | {"desc_act": True}))["up.weight"]
    x = np.tile([1, 0], (4, 128)).astype(np.float16)
    exported = fm.load(fm.export({"up": fm.WeightQuantMatmul.like(x, w)}, tmp_path / "kernels", "portable")).up
    results = fm.weight_quant_matmul(x, w), exported(x, w), x @ w.dequantize(), QuantLinear(w)(torch.from_numpy(x))
    results += (exported(x, w.packed.data, w.scale, order=w.order),)
    with pytest.raises(fm.ArgumentError, match="order is missing"):
        exported(x, w.packed.data, w.scale)
    strided = QuantLinear(w, torch.zeros(8).half())
    strided.bias.data = torch.zeros(16).half()[::2]
    results += (strided(torch.from_numpy(x)),)
    assert all((y == 128).all() for y in (*results, reference.weight_quant_matmul(x, w).value))
    assert version_of(tmp_path / "ours.safetensors") == 2


def test_awq_nibble_order(tmp_path):
    tensors = {"qweight": words(0x75316420, 128, 1), "qzeros": words(0, 1, 1), "scales": np.ones((1, 8), np.float16)}
    assert (converted(write(tmp_path / "in", tensors, AWQ))["up.weight"].dequantize() == np.arange(8)).all()


@pytest.mark.parametrize(("writer", "bits"), [("v1", 4), ("v1", 8), ("v2", 4), ("awq", 4)])
def test_layers_packed_by_auto_round(tmp_path, writer, bits):
    pytest.importorskip("auto_round")
    from auto_round.export.formats.awq.utils import WQLinear_GEMM
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    torch.manual_seed(0)
    k, n, linear = 256, 96, nn.Linear(256, 96, bias=False)
    scales, zeros = torch.randint(1, 99, (n, 2)) / 128, torch.randint(int(writer == "v1"), 2**bits, (n, 2))
    linear.weight.data = (torch.randint(2**bits, (n, k)) - zeros.repeat_interleave(128, 1)) * scales.repeat_interleave(
        128, 1
    )
    if writer == "awq":
        packed = WQLinear_GEMM.from_linear(linear, 4, 128, scales=scales.T, zeros=zeros.T, device="cpu")
    else:
        packed = (qlinear_torch_zp if writer == "v1" else qlinear_torch).QuantLinear(bits, 128, k, n, False)
        packed.device = "cpu"
        packed.pack(linear, scales, zeros, None, "cpu")
    settings = AWQ if writer == "awq" else GPTQ | {"bits": bits, "checkpoint_format": "gptq" + "_v2" * (writer == "v2")}
    packing = {"v1": "auto_round:auto_gptq", "v2": "auto_round", "awq": "auto_round:auto_awq"}[writer]
    own = AUTO_ROUND | {"packing_format": packing, "extra_config": {"u.*": {"bits": bits, "group_size": 128}}}
    for each in (settings, own):
        w = converted(write(tmp_path / "in", packed.state_dict(), each))["up.weight"]
        assert np.array_equal(w.dequantize(), linear.weight.data.T.numpy())


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "MXFP4A16", "FP8_BLOCK", "FP8", "FP8_DYNAMIC"]
)
def test_checkpoints_written_by_compressed_tensors(tmp_path, preset):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    torch.manual_seed(0)
    model = nn.ModuleDict({"up": nn.Linear(256, 136, bias=False)})
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={preset: ["Linear"]}))
    up, rule = model.up, model.up.quantization_scheme.weights
    up.weight_scale.data = 2.0 ** -torch.randint(5, 9, up.weight_scale.shape)
    if not rule.symmetric:
        up.weight_zero_point.data.random_(-8, 8)
    expected = fake_quantize(up.weight.data, up.weight_scale.data, getattr(up, "weight_zero_point", None), rule).T
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(str(write(tmp_path / "in", up.state_dict())))
    config = tmp_path / "in" / "config.json"
    if preset in ("W8A8", "FP8"):  # as older releases wrote it
        config.write_text(config.read_text().replace('"compressed"', '"frozen"'))
        assert "frozen" in config.read_text()
    weights = converted(tmp_path / "in")
    if preset == "FP8_BLOCK":
        found = fm.unpack(weights["up.weight"]) * weights["up.weight_scale"].repeat(128, 0).repeat(128, 1)[:, :136]
    else:
        found = weights["up.weight"].dequantize()
    assert expected.abs().sum() > 0 and np.array_equal(found, expected.detach().numpy())


def test_mxfp4_experts_as_transformers_reads_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks, scales = (
        torch.randint(256, (2, 24, 3, 16), dtype=torch.uint8),
        torch.randint(120, 130, (2, 24, 3), dtype=torch.uint8),
    )
    weights = converted(
        write(tmp_path / "in", {"proj_blocks": blocks, "proj_scales": scales}, {"quant_method": "mxfp4"})
    )
    for expert, expected in enumerate(convert_moe_packed_tensors(blocks, scales)):
        assert np.array_equal(weights[f"up.proj.{expert}.weight"].dequantize(), expected.float().numpy())


@pytest.mark.parametrize(
    ("settings", "scale", "corners"),
    [
        ({"weight_block_size": [128, 128]}, [[1.0, 2], [4, 8]], [[1, 2], [4, 8]]),
        ({"weight_block_size": [128, 128], "weight_scale_semantics": "inverse"}, [[8.0, 4], [2, 1]], [[1, 2], [4, 8]]),
        ({"weight_block_size": [64, 128]}, [[1.0, 2], [3, 3], [4, 8]], [[1, 2], [4, 8]]),
        ({}, 2.0, [[2, 2], [2, 2]]),
        ({}, [[n + 1.0] for n in range(136)], [[1, 1], [136, 136]]),
    ],
    ids=["blocks", "inverse", "oblong blocks", "tensor", "channel"],
)
def test_fp8_scales(tmp_path, settings, scale, corners):
    codes = torch.full((136, 256), 8.0 if "weight_scale_semantics" in settings else 1).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale_inv": torch.tensor(scale), "input_scale": torch.ones(())}
    converted(write(tmp_path / "in", tensors, FP8 | settings))
    model = load_model(tmp_path / "ours.safetensors", nn.ModuleDict({"up": nn.Linear(256, 136, False, "meta")}))
    assert isinstance(model.up, QuantLinear) and model.up.weight[[0, -1]][:, [0, -1]].tolist() == corners
    (op,) = read_operators(tmp_path / "ours.safetensors").values()
    assert (op.k, op.n, op.weight) == (256, 136, "float8_e4m3fn")


def test_fp8_layers_do_not_round_x_so_a_row_has_the_same_bits_beside_any_others(tmp_path):
    torch.manual_seed(0)
    tensors = {"weight": torch.randn(136, 256).to(torch.float8_e4m3fn), "weight_scale_inv": torch.rand(2, 2)}
    converted(write(tmp_path / "in", tensors, FP8 | {"weight_block_size": [128, 128]}))
    layer = load_model(tmp_path / "ours.safetensors", nn.ModuleDict({"up": nn.Linear(256, 136, False)})).up
    x = torch.randn(5, 256)
    reference.weight_quant_matmul(x.numpy(), layer.quantized_weight()).check((alone := layer(x)).numpy())
    assert torch.equal(layer(torch.cat([100 * torch.randn(126, 256), x]))[126:], alone)
    assert torch.equal(layer(x[4:]), alone[4:])


@pytest.mark.parametrize("settings", [None, FP8, {"quant_method": "mxfp4"}])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_codes_without_their_scales_are_never_taken_for_weights(tmp_path, settings, dtype):
    with pytest.raises(fm.FormatError, match=r"up\.weight is quantised, but"):
        converted(write(tmp_path / "in", {"weight": torch.ones(8, 32).to(dtype)}, settings))


def test_settings_in_a_nested_config_and_a_tensor_that_they_do_not_explain(tmp_path):
    folder = write(tmp_path / "in", nines(0x77777777))
    (folder / "config.json").write_text(json.dumps({"text_config": {"quantization_config": GPTQ}}))
    assert (converted(folder)["up.weight"].dequantize() == 1).all()
    with pytest.raises(fm.FormatError, match=r"up\.rotation is part of a quantised layer"):
        converted(write(folder, nines(0, rotation=np.ones(128, "f")), GPTQ))


def scheme(format="pack-quantized", **weights):
    groups = {"g": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 128} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "up.qweight is quantised, but .* does not say how"),
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"group_size": 16}, "group_size is 16"),
        (GPTQ | {"group_size": 64}, r"up.scales is float16 \(1, 8\), but .* \(2, 8\)"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"desc_act": True}, "lacks up.g_idx"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ, "up.scales is"),
        (GPTQ | {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format is 'auto_round:mlx'"),
        (MODEL_FREE | {"extra_config": {"up": {"sym": False}}}, "gives up another sym"),
        (FP8 | {"weight_block_size": [128]}, r"weight_block_size is \[128\]"),
        (FP8 | {"weight_scale_method": "row"}, "weight_scale_semantics is None"),
        (FP8 | {"weight_scale_semantics": "log"}, "weight_scale_semantics is 'log'"),
        (scheme() | {"quantization_status": "calibration"}, "quantization_status is 'calibration'"),
        (scheme("nvfp4-pack-quantized"), "format is 'nvfp4-pack-quantized'"),
        (scheme("float-quantized", type="float", strategy="channel"), "num_bits is 4"),
        (scheme() | {"transform_config": {"config_groups": {}}}, "transform_config is"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_and_nothing_is_lost(tmp_path, settings, message):
    (tmp_path / "ours.safetensors").write_text("earlier")
    with pytest.raises(fm.FormatError, match=message):
        converted(write(tmp_path / "in", nines(0), settings))
    assert (tmp_path / "ours.safetensors").read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


JUNK = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists)


@given(st.sampled_from([GPTQ, AWQ, FP8, AUTO_ROUND, scheme()]), st.data())
def test_no_setting_can_break_the_importers(tmp_path, settings, data):
    key = data.draw(st.sampled_from([*settings, "dynamic", "meta", "sparsity_config", "desc_act"]))
    try:
        weights = converted(write(tmp_path / "in", nines(0x77777777), settings | {key: data.draw(JUNK)}))
    except fm.FormatError:
        return
    assert (weights["up.weight"].dequantize() == 1).all()


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_dense_model_converts_and_loads(tmp_path, family):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=50, tie_word_embeddings=True, **sizes)
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    plain.save_pretrained(tmp_path / "in", max_shard_size="20KB")
    skip, path = "mlp" if family == "GPT2" else "layers.0.*.up_proj", str(tmp_path / "ours.safetensors")
    done = CliRunner().invoke(
        cli.main, ["convert", str(tmp_path / "in"), "-o", path, "--weight", "int8", "--skip", skip]
    )
    assert "left alone, as skip names it" in done.stdout and "an embedding's" in done.stdout
    model = load_model(path)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantLinear)}
    assert (
        len(layers) == (4 if family == "GPT2" else 13) and model.lm_head.weight is model.get_input_embeddings().weight
    )
    with torch.no_grad():
        for name, layer in layers.items():
            weight = plain.get_submodule(name).weight
            torch.testing.assert_close(
                found := (layer.weight.T if family == "GPT2" else layer.weight).clone(), weight, atol=1e-3, rtol=0
            )
            weight.copy_(found)
        tokens = torch.arange(9).view(1, 9)
        torch.testing.assert_close(model(tokens).logits, plain(tokens).logits)
    operators = read_operators(tmp_path / "ours.safetensors")
    assert set(operators.values()) == {
        fm.WeightQuantMatmul.like(torch.ones(32), layer.quantized_weight(), getattr(layer.bias, "data", None))
        for layer in layers.values()
    }
    next(iter((tmp_path / "in").glob("*.safetensors"))).unlink()
    with pytest.raises(fm.FormatError, match="is not a whole safetensors file"):
        converted(tmp_path / "in")


def test_converting_holds_about_two_tensors(tmp_path):
    matrix = np.ones((1024, 1024), np.float16)
    safetensors.numpy.save_file({f"layer{i}.weight": matrix for i in range(24)}, tmp_path / "in.safetensors")
    fm.convert(tmp_path / "in.safetensors", tmp_path / "ours.safetensors")  # its imports are not what is measured
    tracemalloc.start()
    fm.convert(tmp_path / "in.safetensors", tmp_path / "ours.safetensors", "int8")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * matrix.nbytes and len(fm.load_weights(tmp_path / "ours.safetensors")) == 24


def test_arguments_that_would_lose_or_ignore_something(tmp_path):
    folder = write(tmp_path / "in", nines(0), GPTQ)
    with pytest.raises(fm.ArgumentError, match="the checkpoint's own file"):
        fm.convert(folder, folder / "model.safetensors")
    with pytest.raises(fm.ArgumentError, match="quantised already"):
        converted(folder, weight="int8")
    converted(folder)
    for model, message in [
        ({"down": nn.Identity()}, "holds up.weight, which the model has no place for"),
        ({"up": nn.Linear(8, 128)}, "does not fit"),
        ({"up": nn.Linear(128, 8)}, "lacks up.bias"),
    ]:
        with pytest.raises(fm.FormatError, match=message):
            load_model(tmp_path / "ours.safetensors", nn.ModuleDict(model))


def test_auto_rounds_record_of_its_run_is_accepted_in_every_format(tmp_path):
    record = {"provider": "auto-round", "autoround_config": {"iters": 0}, "autoround_version": "0.17.0", "nsamples": 8}
    fp8 = {"weight": torch.ones(8, 128).to(torch.float8_e4m3fn), "weight_scale": torch.ones(8, 1)}
    for tensors, settings in [
        (nines(0x77777777), MODEL_FREE),
        (fp8, scheme("float-quantized", type="float", strategy="channel", num_bits=8)),
        (fp8, FP8 | {"act_bits": 8, "act_dynamic": True, "data_type": "fp", "block_name_to_quantize": "layers"}),
    ]:
        assert (converted(write(tmp_path / "in", tensors, settings | record))["up.weight"].dequantize() == 1).all()


def test_a_layer_that_auto_round_has_padded_is_refused_with_the_way_out(tmp_path):
    converted(write(tmp_path / "in", nines(0x77777777), MODEL_FREE))
    with pytest.raises(fm.FormatError, match=r"padded it to whole groups.* disable_model_free"):
        load_model(tmp_path / "ours.safetensors", nn.ModuleDict({"up": nn.Linear(96, 8, False)}))


def test_an_index_that_an_earlier_save_left_is_passed_over(tmp_path):
    folder, shards = write(tmp_path / "in", nines(0x77777777), GPTQ), {"up.qweight": "model-00001-of-00002.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert (converted(folder)["up.weight"].dequantize() == 1).all()
