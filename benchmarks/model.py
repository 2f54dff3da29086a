"""SmolLM2-135M-Instruct with each kind of linear layer. All that round to nearest quantise the head too."""

import copy
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from fractalmm.torch import QuantLinear, load_model, quantize_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 64
"""torchao's groups must divide k, which is 576."""
_WEIGHTS = {"int8": None, "int4": GROUP, "mxfp4": None}
OURS: dict[str, dict[str, Any]] = {
    f"fractalmm, {weight}{label}": {"dtype": weight, "group_size": group, "untie": True, "activations": activations}
    for label, activations in (("", None), (", int8 x", "int8"))
    for weight, group in _WEIGHTS.items()
}
CONTENDERS: dict[str, Callable[[Any], object]] = {
    "PyTorch, bfloat16": lambda model: None,
    "torchao, int8": lambda model: quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False)),
    "torchao, int4": lambda model: quantize_(model, PrototypeInt4WeightOnlyConfig(GROUP, set_inductor_config=False)),
    **{name: partial(quantize_model, **options) for name, options in OURS.items()},
}
_TEXT_TOKENS, _PROMPT_TOKENS, _NEW_TOKENS, _ROUNDS = 1024, 256, 12, 5
_CALIBRATED = Path("build/language_model/chat.safetensors")


def _bytes(model: Any) -> int:
    def stored(tensor: Any) -> list[Any]:
        inner = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else None
        return [tensor] if inner is None else [getattr(tensor, name) for name in inner]

    return sum(
        {part.data_ptr(): part.nbytes for tensor in model.state_dict().values() for part in stored(tensor)}.values()
    )


class _LinearClock:
    """The time that a model's linear layers have taken, in the midst of its other work."""

    def __init__(self, model: Any) -> None:
        self.seconds = 0.0
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear | QuantLinear):
                layer.__dict__.update(forward=partial(self._timed, layer.forward))

    def _timed(self, forward: Callable[[Any], Any], x: Any) -> Any:
        start = time.perf_counter()
        y = forward(x)
        self.seconds += time.perf_counter() - start
        return y


def _turn(model: Any, clock: _LinearClock, tokens: Any) -> dict[str, float]:
    start = time.perf_counter()
    cache = model(tokens[:, :_PROMPT_TOKENS], logits_to_keep=1).cache
    prefilled, clock.seconds = time.perf_counter(), 0.0
    for position in range(_PROMPT_TOKENS, _PROMPT_TOKENS + _NEW_TOKENS):
        model(tokens[:, position : position + 1], cache=cache)
    decoding = time.perf_counter() - prefilled
    return {
        "prefill, tokens/s": _PROMPT_TOKENS / (prefilled - start),
        "decode, tokens/s": _NEW_TOKENS / decoding,
        "linear, ms": 1e3 * clock.seconds / _NEW_TOKENS,
        "the rest, ms": 1e3 * (decoding - clock.seconds) / _NEW_TOKENS,
    }


def _rounding(model: Any, plain: Any, tokens: Any) -> float:
    """Its logits' error over that of PyTorch's bfloat16 layers, both against float32 layers with the same weights."""
    exact = copy.deepcopy(plain).float()
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLinear):
            exact.get_submodule(name).weight = torch.nn.Parameter(
                torch.from_numpy(layer.quantized_weight().dequantize().T)
            )
    expected, rounded = exact(tokens).logits, copy.deepcopy(plain)
    rounded.load_state_dict({name: tensor.bfloat16() for name, tensor in exact.state_dict().items()}, assign=True)
    return float((model(tokens).logits - expected).norm() / (rounded(tokens).logits - expected).norm())


def _calibrated(activations: str | None) -> Any:
    """The tutorial's model, whose head is dense."""
    if not _CALIBRATED.exists():
        subprocess.run([sys.executable, "tutorials/language_model.py", _CALIBRATED.parent], check=True)
    return load_model(_CALIBRATED, dtype=torch.bfloat16, activations=activations)


@torch.no_grad()
def run() -> Iterator[dict[str, Any]]:
    plain = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    text = topics["execmodel"][: 8 * _TEXT_TOKENS]
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[:, :_TEXT_TOKENS]
    models, rows = {name: copy.deepcopy(plain) for name in CONTENDERS}, {}
    for name, model in models.items():
        model.lm_head.weight = model.lm_head.weight if "PyTorch" in name else copy.deepcopy(model.lm_head.weight)
        CONTENDERS[name](model)
    quantize_model(nearest := copy.deepcopy(plain), "int4", GROUP, offset=True)
    models["fractalmm, int4 with offsets, dense head"] = nearest
    models |= {"the same, calibrated": _calibrated(None), "the same, calibrated, int8 x": _calibrated("int8")}
    for name, model in models.items():
        rows[name] = {"perplexity": math.exp(model(tokens, labels=tokens).loss), "MB": _bytes(model) / 1e6}
    clocks = {name: _LinearClock(model) for name, model in models.items()}
    turns = [{name: _turn(model, clocks[name], tokens) for name, model in models.items()} for _ in range(_ROUNDS)]
    for name, model in models.items():
        rows[name] |= {figure: statistics.median(turn[name][figure] for turn in turns) for figure in turns[0][name]}
        if name in OURS:
            rows[name] |= {"logit error": _rounding(model, plain, tokens[:, :64])}
        yield {"model": name, **rows[name]}
