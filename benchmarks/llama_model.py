"""llama.cpp's whole model as a peer, in Q4_0, with the weights of one of ours."""

import ctypes
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import fractalmm as fm

from . import llama_cpp

_LAYERS = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def _write(model: Any, path: Path) -> None:
    """It rotates other pairs of q and k than transformers does, so only its time is comparable."""
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_vocab_size(config.vocab_size)
    file.add_tokenizer_model("none")

    def add(name: str, layer: Any) -> None:
        blocks = llama_cpp.blocks_of(layer.quantized_weight())
        file.add_tensor(f"{name}.weight", blocks.reshape(len(blocks), -1), raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    add("token_embd", model.lm_head)
    norms = ["output_norm"]
    for number, block in enumerate(model.model.layers):
        norms += f"blk.{number}.attn_norm", f"blk.{number}.ffn_norm"
        for name, own in _LAYERS.items():
            add(f"blk.{number}.{name}", block.get_submodule(own))
    for name in norms:
        file.add_tensor(f"{name}.weight", np.ones(config.hidden_size, np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


@contextmanager
def opened(model: Any, most_tokens: int) -> Iterator[Any]:
    """A function of tokens, and of whether they start a new text."""
    libraries = llama_cpp.build(False, "llama").resolve()
    source = next(libraries.parents[1].glob("*/vendor/llama.cpp"))
    with tempfile.TemporaryDirectory() as folder:
        flags = (
            f"-I{source}/include",
            f"-I{source}/ggml/include",
            f"-L{libraries}",
            f"-Wl,-rpath,{libraries}",
            "-lllama",
        )
        glue = Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-w", glue, *flags, "-o", f"{folder}/glue.so"], check=True)
        _write(model, Path(folder, "model.gguf"))
        library = ctypes.CDLL(f"{folder}/glue.so")
        library.open_model.restype = ctypes.c_void_p
        context = ctypes.c_void_p(
            library.open_model(f"{folder}/model.gguf".encode(), most_tokens, fm.get_num_threads())
        )
        assert context, "llama.cpp could not load the model"

        def feed(tokens: Any, anew: bool) -> None:
            numbers = tokens[0].int()
            assert library.feed(context, ctypes.c_void_p(numbers.data_ptr()), len(numbers), anew) == 0

        try:
            yield feed
        finally:
            library.close_model(context)
