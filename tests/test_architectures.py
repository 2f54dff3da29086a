"""Each way to a quantised model of transformers, against the dense model that has the dequantised weights."""

import random
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from tiny_models import LAYERS, TASKS, logits_of, round_stack, tiny_model
from torch import nn

import fractalmm as fm
from fractalmm.torch import FractalConfig, GroupedLinear, QuantLinear, load_model, quantize_model

OPTIONS = "int4", 32
EVERY = [(task, name) for task, names in TASKS.items() for name in names]
ONCE_WRONG = [("causal", name) for name in ("gpt2", "gpt_neox", "falcon", "ctrl", "rwkv", "gemma3", "mixtral")]
ONCE_WRONG += [("causal", "jamba"), ("masked", "gte"), ("masked", "bert"), ("seq2seq", "t5"), ("seq2seq", "marian")]
WITH_EXPERTS = [("causal", name) for name in ("mixtral", "qwen3_moe", "gpt_oss")]
SAMPLE = ONCE_WRONG + random.Random(1).sample(sorted(set(EVERY) - set(ONCE_WRONG)), 2)
SAMPLE += [each for each in WITH_EXPERTS if each not in SAMPLE]


def layers_of(model):
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, QuantLinear | GroupedLinear)}


def with_dequantized_weights(dense, model, already_rounded=lambda name: False):
    """A layer whose weight is not yet `model`'s is rounded here, so a wrong one in `model` shows in the logits."""
    for name, layer in layers_of(model).items():
        if isinstance(layer, GroupedLinear):
            if not already_rounded(name):
                round_stack(dense, name, *OPTIONS)
            continue
        linear = dense.get_submodule(name)
        weight = linear.weight.data.T if isinstance(linear, nn.Linear) else linear.weight.data
        if not torch.equal(weight, layer.weight.T):
            weight.copy_(torch.from_numpy(fm.quantize(weight, *OPTIONS).dequantize()))
    return dense


def dequantized_checkpoint(source, converted, folder):
    shutil.copytree(source, folder)
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    for name, weight in fm.load_weights(converted).items():
        if isinstance(weight, fm.QuantizedWeight) and name not in tensors:  # one expert of a stack
            stack, expert, turned = re.fullmatch(r"(.*)\.(\d+)(\.t)?\.weight", name).groups()
            tensors[stack][int(expert)] = torch.from_numpy(weight.dequantize().T if turned else weight.dequantize())
        elif isinstance(weight, fm.QuantizedWeight):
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
        if (task, name) in ONCE_WRONG + WITH_EXPERTS:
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
    exact = kind.from_pretrained(source)

    def already_rounded(stack):
        return not torch.equal(rounded.get_parameter(stack), exact.get_parameter(stack))

    assert_same_logits(loaded, with_dequantized_weights(rounded, loaded, already_rounded))
    assert layers_of(in_place).keys() == layers_of(on_loading).keys() == layers_of(loaded).keys()
    if (task, name) in WITH_EXPERTS:
        assert sum(isinstance(layer, GroupedLinear) for layer in layers_of(loaded).values()) == 2 * LAYERS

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
