"""Each way to a quantised model of transformers, against the dense model that has the dequantised weights."""

import random
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from tiny_models import TASKS, logits_of, tiny_model
from torch import nn

import fractalmm as fm
from fractalmm.torch import FractalConfig, QuantLinear, load_model, quantize_model

OPTIONS = "int4", 32
EVERY = [(task, name) for task, names in TASKS.items() for name in names]
ONCE_WRONG = [("causal", name) for name in ("gpt2", "gpt_neox", "falcon", "ctrl", "rwkv", "gemma3", "mixtral")]
ONCE_WRONG += [("causal", "jamba"), ("masked", "gte"), ("masked", "bert"), ("seq2seq", "t5"), ("seq2seq", "marian")]
SAMPLE = ONCE_WRONG + random.Random(1).sample(sorted(set(EVERY) - set(ONCE_WRONG)), 4)


def layers_of(model):
    return {name: m for name, m in model.named_modules(remove_duplicate=False) if isinstance(m, QuantLinear)}


def with_dequantized_weights(dense, model):
    """A layer whose weight is not yet `model`'s is rounded here, so a wrong one in `model` shows in the logits."""
    for name, layer in layers_of(model).items():
        linear = dense.get_submodule(name)
        weight = linear.weight.data.T if isinstance(linear, nn.Linear) else linear.weight.data
        if not torch.equal(weight, layer.weight.T):
            weight.copy_(torch.from_numpy(fm.quantize(weight, *OPTIONS).dequantize()))
    return dense


def dequantized_checkpoint(source, converted, folder):
    shutil.copytree(source, folder)
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    for name, weight in fm.load_weights(converted).items():
        if isinstance(weight, fm.QuantizedWeight):
            both = [each for each in (weight.dequantize(), weight.dequantize().T) if each.shape == tensors[name].shape]
            nearer = min(both, key=lambda each: np.abs(each - tensors[name].numpy()).sum())
            tensors[name] = torch.from_numpy(nearer).contiguous()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_same_logits(model, dense):
    expected = logits_of(dense)
    torch.testing.assert_close(logits_of(model), expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def check(task, name, folder):
    source, converted = folder / "dense", folder / "converted.safetensors"
    try:
        kind = type(built := tiny_model(name, task))
        built.save_pretrained(source)
        assert logits_of(kind.from_pretrained(source)).isfinite().all()
    except Exception as error:
        if (task, name) in ONCE_WRONG:
            raise
        pytest.skip(f"{name} does not run dense at this size: {type(error).__name__}: {str(error).strip()[:80]}")

    quantize_model(in_place := kind.from_pretrained(source), *OPTIONS)
    on_loading = kind.from_pretrained(source, quantization_config=FractalConfig(*OPTIONS))
    fm.convert(source, converted, *OPTIONS)
    loaded = load_model(converted)

    dense = with_dequantized_weights(kind.from_pretrained(source), in_place)
    assert_same_logits(in_place, dense)
    assert_same_logits(on_loading, dense)
    rounded = kind.from_pretrained(dequantized_checkpoint(source, converted, folder / "rounded"))
    assert_same_logits(loaded, with_dequantized_weights(rounded, loaded))
    assert layers_of(in_place).keys() == layers_of(on_loading).keys() == layers_of(loaded).keys()

    for model in (on_loading, loaded):
        model.save_pretrained(folder / "saved")
        again = kind.from_pretrained(folder / "saved")
        assert layers_of(again).keys() == layers_of(model).keys()
        assert torch.equal(logits_of(again), logits_of(model))


@pytest.mark.parametrize(("task", "name"), SAMPLE)
def test_a_sample(task, name, tmp_path):
    check(task, name, tmp_path)


@pytest.mark.every_architecture
@pytest.mark.parametrize(("task", "name"), EVERY)
def test_every_architecture(task, name, tmp_path):
    check(task, name, tmp_path)
