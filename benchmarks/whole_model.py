"""Whole Llama models with random weights, in int4 groups of 32 with x rounded, beside llama.cpp's Q4_0."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from fractalmm.torch import StaticStep, fuse, quantize_model

from . import llama_model
from .turns import wait_for_quiet

SHAPES = {"135M": (576, 1536, 30, 9, 3, 49152), "1B": (2048, 8192, 16, 32, 8, 128256)}
_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
PROMPT, NEW, _ROUNDS = 256, 32, 5
Feed = Callable[[Any, bool], Any]


def random_model(shape: str) -> Any:
    config = transformers.LlamaConfig(
        **dict(zip(_FIELDS.split(), SHAPES[shape], strict=True)), tie_word_embeddings=True
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    quantize_model(model, "int4", 32, scale_dtype="float16", quantize_tied=True, activations="int8")
    return model


def eager(model: Any) -> Feed:
    caches: list[Any] = [None]

    def feed(tokens: Any, anew: bool) -> Any:
        output = model(tokens, cache=None if anew else caches[0], logits_to_keep=1)
        caches[0] = output.cache
        return output.logits[:, -1]

    return feed


def packaged(model: Any) -> Feed:
    with tempfile.TemporaryDirectory() as folder:
        step = StaticStep(model, PROMPT + NEW).package(f"{folder}/model.pt2")
    states = [step.new_state()]

    def feed(tokens: Any, anew: bool) -> Any:
        states[0] = step.new_state() if anew else states[0]
        return step(tokens, states[0])

    return feed


def turn(feed: Feed, tokens: Any) -> tuple[float, float]:
    """Tokens a second, of the prompt and then of the new ones."""
    wait_for_quiet()
    start = time.perf_counter()
    feed(tokens[:, :PROMPT], True)
    middle = time.perf_counter()
    for position in range(PROMPT, PROMPT + NEW):
        feed(tokens[:, position : position + 1], False)
    return PROMPT / (middle - start), NEW / (time.perf_counter() - middle)


@torch.no_grad()
def run(shapes: Any) -> Iterator[dict[str, Any]]:
    tokens = torch.randint(1000, (1, PROMPT + NEW), generator=torch.Generator().manual_seed(0))
    for shape in shapes:
        plain = random_model(shape)
        fuse(fused := copy.deepcopy(plain))
        ours = {
            "eager": eager(plain),
            "fused": eager(fused),
            "fused, AOTInductor": packaged(fused),
        }
        logits = [(feed(tokens[:, :PROMPT], True), feed(tokens[:, PROMPT:][:, :1], False))[1] for feed in ours.values()]
        assert all((each - logits[0]).norm() < 0.1 * logits[0].norm() for each in logits)
        with llama_model.opened(plain, PROMPT + NEW) as peer:
            feeds = {"llama.cpp": peer, **ours}
            turns = [{name: turn(feed, tokens) for name, feed in feeds.items()} for _ in range(_ROUNDS)]
        for name in feeds:
            prefill, decode = map(statistics.median, zip(*(each[name] for each in turns), strict=True))
            yield {"model": f"{shape}, {name}", "prefill, tokens/s": prefill, "decode, tokens/s": decode}
