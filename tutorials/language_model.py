"""Quantise two real models as they load, save them, and ask them questions in a new process.

It needs the transformers extra, and downloads 580 MB.

python tutorials/language_model.py [FOLDER]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from fractalmm.torch import FractalConfig  # this import also lets from_pretrained read a saved model

CHAT, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"


def quantise_and_save(out: Path) -> None:
    """Each layer is quantised as it is read, so the dense model is never in memory."""
    for name, kind, config in (
        (CHAT, AutoModelForCausalLM, FractalConfig("int4", group_size=32, offset=True)),
        (T5, AutoModelForSeq2SeqLM, FractalConfig("int8")),
    ):
        model = kind.from_pretrained(name, quantization_config=config)
        print(name, model.quantization_report, sep="\n")
        model.save_pretrained(out / name)
        AutoTokenizer.from_pretrained(name).save_pretrained(out / name)


def load_and_ask(out: Path) -> None:
    """The first call compiles a kernel for each shape of layer, into the cache."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out / CHAT), AutoTokenizer.from_pretrained(out / CHAT)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt.input_ids.shape[1] :]
    print(f"SmolLM2: {tokenizer.decode(tokens, skip_special_tokens=True)!r}")

    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(out / T5), AutoTokenizer.from_pretrained(out / T5)
    prompt = tokenizer("Anna lives in Berlin, and Tom lives in Rome. Where does Anna live?", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=16)[0]
    print(f"flan-t5: {tokenizer.decode(tokens, skip_special_tokens=True)!r}")


folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp())
if "--ask" in sys.argv:
    load_and_ask(folder)
else:
    quantise_and_save(folder)
    subprocess.run([sys.executable, __file__, folder, "--ask"], check=True)
