"""Weight files, and the samples of each released format, which must open for good."""

import mmap
import os
import platform
import stat
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from support import BF16, E8M0, FP4, bits, random_weight, run_python

import fractalmm as fm
from fractalmm import verification
from fractalmm.formats import weight_files
from fractalmm.runtime.communicators.local import only_rank
from fractalmm.torch import QuantLinear, load_model

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def weights():
    rng = np.random.default_rng(0)
    return {
        "layers.0.up": random_weight(rng, "int4", 100, 33, 32, "float16", "bfloat16", transposed=True),
        "é/mx": random_weight(rng, FP4, 64, 16, 32, E8M0),
        "one scale": random_weight(rng, "int8", 3, 5, scale="float32", per_tensor=True),
        "x2": fm.pack(np.ones((5, 7)), "bfloat16", "nd"),
        "bias": np.arange(12).astype(BF16)[::2],
        "fp8": np.ones((2, 3), "float8_e4m3fn").T,
        "empty": np.zeros((0, 3), np.int8),
        "scalar": np.array(3, np.float32),
    }


def arrays(weight):
    return (
        weight.arrays
        if isinstance(weight, fm.QuantizedWeight)
        else [weight.data if isinstance(weight, fm.Packed) else weight]
    )


def test_round_trip_is_memory_mapped(weights, tmp_path):
    fm.save_weights(tmp_path / "w.safetensors", weights)
    loaded = fm.load_weights(tmp_path / "w.safetensors")
    fm.save_weights(tmp_path / "w.safetensors", {"x2": loaded["x2"]})  # what was loaded stays valid
    assert repr(loaded) == repr(weights)
    for name, weight in loaded.items():
        for found, saved in zip(arrays(weight), arrays(weights[name]), strict=True):
            assert found.dtype == saved.dtype and np.array_equal(bits(found), bits(saved)) and not found.flags.writeable
    base = loaded["layers.0.up"].packed.data
    while isinstance(base, np.ndarray):
        base = base.base
    assert isinstance(base.obj, mmap.mmap)
    x = np.ones((2, 100), BF16)
    assert np.array_equal(
        *(fm.weight_quant_matmul(x, each["layers.0.up"], loaded["scalar"].repeat(33)) for each in (loaded, weights))
    )


def test_any_damaged_byte_is_refused_or_harmless(weights, tmp_path):
    path = tmp_path / "w.safetensors"
    fm.save_weights(path, weights)
    whole, expected, rng = path.read_bytes(), repr(weights), np.random.default_rng(0)
    for at in rng.integers(len(whole), size=600):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        try:
            loaded = fm.load_weights(path)
        except fm.FormatError as error:
            assert str(path) in str(error)
        else:
            assert repr(loaded) == expected and at < 8 + int.from_bytes(whole[:8], "little")
    for data in (b"", whole[:-1], b"\x80\x04N."):
        path.write_bytes(data)
        with pytest.raises(fm.FormatError, match="is damaged, or not a weight file"):
            fm.load_weights(path)


def test_newer_and_foreign_files(tmp_path, monkeypatch):
    safetensors.numpy.save_file({"a": np.ones(1)}, tmp_path / "foreign")
    with pytest.raises(fm.FormatError, match=r"not one from save_weights"):
        fm.load_weights(tmp_path / "foreign")
    with monkeypatch.context() as patch:
        patch.setattr(weight_files, "VERSION", 4)
        fm.save_weights(tmp_path / "newer", fm.load_weights(SAMPLES / "weights_v3.safetensors"))
    with pytest.raises(fm.FormatError, match="format version 4, and this release reads up to 3"):
        fm.load_weights(tmp_path / "newer")


def test_a_failed_save_leaves_the_earlier_file(weights, tmp_path):
    path = tmp_path / "w.safetensors"
    fm.save_weights(path, weights)
    before = path.read_bytes()
    for bad, message in [
        ({"a": [1]}, "a is a list"),
        ({"a": weights["x2"], "a.data": np.ones(1)}, "both be stored as 'a.data'"),
    ]:
        with pytest.raises(fm.ArgumentError, match=message):
            fm.save_weights(path, bad)
    too_large = f"""
        import resource, numpy as np, pytest, fractalmm as fm
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        pytest.raises(OSError, fm.save_weights, {str(path)!r}, {{"a": np.ones(1 << 20)}})
    """
    run_python(too_large)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_saving_keeps_permissions_and_links(tmp_path):
    path, link = tmp_path / "w", tmp_path / "link"
    fm.save_weights(path, {})
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    fm.save_weights(link, {"a": np.ones(1)})
    assert os.path.islink(link) and stat.S_IMODE(path.stat().st_mode) == 0o640 and "a" in fm.load_weights(path)


def test_the_version_1_weight_file():
    loaded, codes = fm.load_weights(SAMPLES / "weights_v1.safetensors"), np.arange(40 * 3).reshape(40, 3) % 16 - 8
    assert np.array_equal(loaded["int4"].dequantize(), (codes + 1) * np.array([0.5, 2]).repeat(32)[:40, None])
    assert loaded["int4"].packed.transposed
    assert np.array_equal(loaded["mxfp4"].dequantize(), [[2, -24]])
    assert fm.unpack(loaded["packed"]).tolist() == [[1, 20]] and loaded["packed"].dtype == "hifloat8"
    assert loaded["bias"].dtype == BF16 and loaded["bias"].tolist() == [1, 2, 3]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="the sample has no code for this machine")
def test_the_version_1_package(tmp_path):
    with tarfile.open(SAMPLES / "package_v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    package = fm.load(tmp_path / "sample")
    assert package.operators == {
        "linear": fm.WeightQuantMatmul(40, 3, "float16", "int4", 32, offset=True, bias=True),
        "gather": fm.AllGatherMatmul(40, 3, "int8", mode="per_token"),
    }
    for name, op in package.operators.items():
        verification.verify(op, getattr(package, name))
    assert run_python("import sample; print(*sample.operators)", cwd=tmp_path) == "linear gather"
    without_a_compiler = """
        import pytest, fractalmm as fm
        from fractalmm import verification
        pytest.raises(fm.CompileError, fm.use, "sample").match("from another release, so export it again")
        op = fm.WeightQuantMatmul(40, 3, "float16", "int4", 32, offset=True, bias=True)
        verification.verify(op, fm.load("sample").linear)
    """
    run_python(without_a_compiler, cwd=tmp_path, env={**os.environ, "PATH": "", "XDG_CACHE_HOME": str(tmp_path)})
    x1 = np.frombuffer(mmap.mmap(-1, 80, prot=mmap.PROT_READ), np.int8).reshape(2, 40)  # it must not be written to
    x2, ones = fm.pack(np.ones((40, 3)), "int8"), np.ones(3, np.float32)
    for _ in range(2):
        assert not package.gather(x1, x2, only_rank(), None, ones[:2], ones, gather_out=False)[0].any()


def test_a_version_2_weight_file_still_opens():
    w = fm.load_weights(Path(__file__).parent / "samples" / "weights_v2.safetensors")["w"]
    assert w.dequantize().tolist() == [[6, 8], [10, 12], [2, 4]]


def test_the_version_3_weight_file():
    w = fm.load_weights(SAMPLES / "weights_v3.safetensors")["w"]
    assert w.dtype == "float8_e4m3fn" and w.dequantize().tolist() == [[0.5, 1.5], [1, -2]]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the sample has no code for this machine")
def test_the_version_3_package(tmp_path):
    with tarfile.open(SAMPLES / "package_v3.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    package = fm.load(tmp_path / "third")
    assert package.operators == {
        "linear": fm.WeightQuantMatmul(40, 3, "float16", "int4", 32, offset=True, bias=True, activations="int8"),
        "gather": fm.AllGatherMatmul(40, 3, "int8", mode="per_token"),
    }
    for name, op in package.operators.items():
        verification.verify(op, getattr(package, name))
    on_its_own = """
        import numpy as np, third
        ones = np.ones((2, 3), "float16")
        print(third.linear(np.ones((1, 40), "float16"), np.full(384, 0x22, "uint8"), ones, ones, ones[0]).tolist())
    """
    assert run_python(on_its_own, cwd=tmp_path) == "[[121.0, 121.0, 121.0]]"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples have no code for this machine")
@pytest.mark.parametrize(("version", "rows"), [(1, [[40, 40], [80, 80]]), (2, [[40, 80], [40, 80]])])
def test_packages_with_a_per_tensor_scale_and_an_ordered_weight(version, rows, tmp_path):
    """Version 1 gathers no such scale, and its kernels take no order."""
    with tarfile.open(SAMPLES / f"package_v{version}_per_tensor.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    code = """
        import numpy as np, fractalmm as fm, per_tensor
        x1, x2, one = np.ones((1, 40), "float8_e4m3fn"), fm.pack(np.ones((40, 3)), "float8_e4m3fn"), np.ones(1, "f")
        halves, order = np.ones((2, 3), "float16"), np.arange(40)[::-1]
        w = fm.QuantizedWeight(fm.pack(np.arange(120).reshape(40, 3) % 16 - 8, "int4"), halves, halves, 32, order)
        for package in (per_tensor, fm.load("per_tensor")):
            assert np.array_equal(package.linear(np.eye(40, dtype="float16"), w), w.dequantize())
        def on_rank(comm):
            return package.gather(x1, x2, comm, None, one + comm.rank, one)[0][:, 0].astype(int).tolist()
        print(fm.run_local(2, on_rank))
    """
    assert run_python(code, cwd=tmp_path) == str(rows)


def stored_layers():
    """Empty ones of the kinds in the samples of a `state_dict`."""
    codes, scale = np.zeros((40, 3)), np.ones((2, 3), "float16")
    int4 = fm.QuantizedWeight(fm.pack(codes, "int4"), scale, scale, 32, np.roll(np.arange(40), 1))
    fp8 = fm.QuantizedWeight(fm.pack(np.zeros((2, 2)), "float8_e4m3fn"), np.ones((1, 1), "float32"), None, 128)
    layers = {"int4": QuantLinear(int4, torch.zeros(3)), "mxfp4": QuantLinear(fm.quantize(np.zeros((1, 2)), "mxfp4"))}
    return torch.nn.ModuleDict(layers | {"fp8": QuantLinear(fp8)})


FP8_ROWS = [[0.5, 1], [1.5, -2]]


@pytest.mark.parametrize("version", [1, 2])
def test_the_state_dicts(version):
    """In version 1 the FP8 layer was an `AllGatherLinear`."""
    layers, codes = stored_layers(), np.arange(40 * 3).reshape(40, 3) % 16 - 8
    layers.load_state_dict(safetensors.torch.load_file(SAMPLES / f"state_dict_v{version}.safetensors"))
    assert np.array_equal(layers.int4.weight.T, ((codes + 1) * np.array([0.5, 2]).repeat(32)[:40, None])[::-1])
    assert layers.int4.bias.tolist() == [1, 2, 3]
    assert layers.mxfp4.weight.tolist() == [[2], [-24]] and layers.fp8.weight.tolist() == FP8_ROWS


def test_an_fp8_checkpoint_that_the_first_release_converted():
    model = torch.nn.ModuleDict({"fp8": torch.nn.Linear(2, 2, False)})
    layer = load_model(SAMPLES / "converted_fp8_v1.safetensors", model).fp8
    assert isinstance(layer, QuantLinear) and layer.weight.tolist() == FP8_ROWS


def test_the_version_1_saved_model():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SAMPLES / "saved_model_v1")
    layer = model.model.layers[0].mlp.up_proj
    assert isinstance(layer, QuantLinear) and layer.weight.tolist() == (torch.arange(64).view(8, 8) % 16 - 8).tolist()


def test_the_version_1_saved_experts(tmp_path):
    """A gpt-oss, whose gate and up are stored apart though they alternate in the model."""
    import transformers

    expert, row, column = np.indices((2, 16, 64))
    values, name = (expert + row + 3 * column) % 16 - 8, "model.layers.0.mlp.experts.gate_up_proj"
    layer = transformers.AutoModelForCausalLM.from_pretrained(SAMPLES / "saved_experts_v1").get_submodule(name)
    held = fm.StackedWeight(layer.packed, layer.scale, None, "int4", (16, 64), 32)
    assert np.array_equal(held[1].dequantize(), np.hstack([values[1, :, ::2], values[1, :, 1::2]]))
    assert layer.bias[1].tolist() == [*range(64, 128, 2), *range(65, 128, 2)]
    fm.convert(SAMPLES / "saved_experts_v1", tmp_path / "ours")
    assert np.array_equal(fm.load_weights(tmp_path / "ours")[f"{name}.1.weight"].dequantize(), values[1])
