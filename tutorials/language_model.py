"""Calibrate a real model to int4, export its kernels, and ask it a question in a process that compiles nothing.

It needs the transformers extra and `pip install auto-round`, downloads 270 MB, and takes four minutes on two cores.

python tutorials/language_model.py [FOLDER [CALIBRATION_STEPS]]
"""

import gc
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fractalmm as fm
from fractalmm.torch import fuse, load_model

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def to_int4(out: Path, steps: int) -> None:
    """int4 needs calibration. auto-round chooses the weights' values, and `convert` keeps those exactly."""
    from auto_round import AutoRound

    model = AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    torch.manual_seed(0)  # it calibrates on the model's own writing here. Your users' texts would be better.
    starts, length = torch.randint(100, 20000, (min(4 * steps, 32), 1)), min(16 * steps, 128)
    texts = model.generate(starts, do_sample=True, min_length=length, max_new_tokens=length - 1)
    data = {"dataset": list(texts[:, None]), "nsamples": len(texts), "seqlen": length, "batch_size": 4}
    options = {"group_size": 64, "sym": False, "iters": steps, "amp": False, "enable_torch_compile": False}
    calibration = AutoRound(model, AutoTokenizer.from_pretrained(CHAT), scheme="W4A16", **data, **options)
    gc.freeze()  # auto-round collects garbage after each layer, and would search all of PyTorch every time
    _, checkpoint = calibration.quantize_and_save(str(out / "calibrated"), format="auto_round")
    print(fm.convert(checkpoint, out / "chat.safetensors"))


def ask_chat(out: Path) -> str:
    model, tokenizer = load_model(out / "chat.safetensors", activations="int8"), AutoTokenizer.from_pretrained(CHAT)
    fuse(model)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt.input_ids.shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def export_kernels(out: Path) -> None:
    """One run shows which kernels the model needs. Leave out `targets` to serve every CPU of this architecture."""
    ask_chat(out)
    operators = fm.used_operators()
    fm.export(operators, out / "my_kernels", targets=[fm.compile(next(iter(operators.values()))).target])


folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp())
if "--ask" in sys.argv:
    fm.use(folder / "my_kernels")
    print(f"SmolLM2: {ask_chat(folder)!r}\nthe compiler was loaded: {'tvm' in sys.modules}")
else:
    to_int4(folder, int(sys.argv[2]) if len(sys.argv) > 2 else 20)
    export_kernels(folder)
    subprocess.run([sys.executable, __file__, folder, "--ask"], check=True)
