"""What each process does in test_torch_parallel.py: `parallel_model.py LAUNCHER CONVERTED`."""

import os
import sys

from transformers import AutoTokenizer

from fractalmm.runtime.communicators.launchers import launched
from fractalmm.torch import load_model

launcher, path = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
question = [{"role": "user", "content": "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
with launched({"mpiexec": "mpi", "torchrun": "torch"}.get(launcher)) as (comm, rank):
    model = load_model(path, dtype="float32", comm=comm)
    assert comm is None or not model.parallel_report.gathering
    tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt.input_ids.shape[1] :]
    os.write(1, f"{tokenizer.decode(tokens)!r}\n".encode())
