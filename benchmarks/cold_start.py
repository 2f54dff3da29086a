"""How long a new process with an empty cache takes from its imports to SmolLM2's first token."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import fractalmm as fm
from fractalmm.torch import StaticStep, fuse, load_model

from .costs import row_of
from .model import GROUP, NAME

_PROGRAM = """
import time, torch, torch._inductor.package, fractalmm as fm
from transformers import LlamaForCausalLM
from fractalmm.torch import *
from fractalmm.torch import FractalConfig
start, prompt = time.perf_counter(), torch.arange(1, 33)[None]
with torch.no_grad():
    {}
print(time.perf_counter() - start)
"""
_CONFIG = f"FractalConfig('int4', {GROUP}, quantize_tied=True)"
_LOADED = "model = load_model('model.safetensors', quantize_tied=True)"
_ROUTES = {
    "quantise as it loads, and compile": (
        f"LlamaForCausalLM.from_pretrained({NAME!r}, quantization_config={_CONFIG}, local_files_only=True)(prompt)",
        5,
    ),
    "load a converted file, and compile": (f"{_LOADED}; model(prompt)", 5),
    "load a converted file, with exported kernels": (f"fm.use('my_kernels'); {_LOADED}; model(prompt)", 0.5),
    "open AOTInductor's package, with exported kernels": (
        "fm.use('my_kernels'); step = CompiledStep('model.pt2'); step(prompt, step.new_state())",
        0.5,
    ),
}
_RUNS = 3


@torch.no_grad()
def _prepare(folder: str) -> None:
    fm.convert(NAME, f"{folder}/model.safetensors", "int4", GROUP)
    model, prompt = load_model(f"{folder}/model.safetensors", quantize_tied=True), torch.arange(1, 33)[None]
    model(prompt)
    fuse(model)
    step = StaticStep(model, 512).package(f"{folder}/model.pt2")
    step(prompt, step.new_state())
    operators = fm.used_operators()
    fm.export(operators, f"{folder}/my_kernels", [fm.compile(next(iter(operators.values()))).target])


def _seconds(code: str, folder: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "HF_HOME": transformers.utils.hub.constants.HF_HOME, "XDG_CACHE_HOME": cache}
        command = [sys.executable, "-c", _PROGRAM.format(code)]
        return float(subprocess.check_output(command, cwd=folder, env=environment).split()[-1])


def run() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        _prepare(folder)
        for what, (code, goal) in _ROUTES.items():
            yield row_of(what, statistics.median(_seconds(code, folder) for _ in range(_RUNS)), "s", goal)
