"""Quantise a real language model, and generate text. It needs the transformers extra, and downloads 270 MB.

python tutorials/language_model.py [FOLDER]
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

import fractalmm as fm
from fractalmm.torch import load_model, quantize_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
out = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp())
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
question = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")


def answer(model: torch.nn.Module) -> str:
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    return tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


# 1. Quantise a model that is in memory. The first call compiles a kernel for each shape of layer, into the cache.
for weight, options in (("int8", {}), ("int4", {"group_size": 32, "offset": True}), ("mxfp4", {})):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    report = quantize_model(model, weight, **options)
    print(f"{weight}: {answer(model)!r}")
print(report)

# 2. Or convert the checkpoint once, as `fractalmm convert NAME -o FILE` does, and load it with no dense layer.
#    A GPTQ, AWQ or compressed-tensors checkpoint goes the same way, and keeps its own values.
print(fm.convert(NAME, out / "smol.safetensors", "mxfp4"))
loaded = load_model(out / "smol.safetensors")
with torch.no_grad():
    assert torch.equal(loaded(**prompt).logits, model(**prompt).logits)
print(f"loaded: {answer(loaded)!r}")
