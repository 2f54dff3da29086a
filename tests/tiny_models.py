"""A tiny model with random weights, for any of transformers' language models."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

import fractalmm as fm

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
VOCABULARY, WIDTH, HEADS, LAYERS = 96, 32, 2, 2
_MOST_PARAMETERS = 20e6
# Few distinct sizes mean few kernels to compile. The first pattern that matches a setting's name gives its value.
_SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r".*(_token|pad|bos|eos|unk|mask)_(id|index)": None,
    r"(num|n)_(\w+_)?(key_value|kv)_heads|num_query_groups": HEADS,
    r".*(head_dim|head_size|d_head|d_kv|kv_channels|dim_head)": WIDTH // HEADS,
    r".*(heads?)(_\w+)?|n_groups": HEADS,
    r"(num|n)_experts_per_tok\w*|top_k\w*|moe_topk|moe_k|moe_top_k": 2,
    r"n_group|topk_group|.*shared_experts?|first_k_dense_replace|num_dense_layers": 1,
    r".*(num|n)_(\w+_)?experts": 4,
    r"(\w+_)?(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth": LAYERS,
    r".*(intermediate|ffn|inner|d_ff|dff|dim_ff|mlp_dim|feed_forward_size).*": 2 * WIDTH,
    r".*(hidden_size|hidden_dim|d_model|n_embd|emb\w*_(dim|size)|lora_rank|lru_width|bottleneck_size).*|dim": WIDTH,
    r".*(max_position\w*|n_positions|max_seq_len\w*)": 128,
    r"image_size": 32,
    r"patch_size": 8,
    r".*(state_size|d_state|chunk_size)": 16,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_HYBRID = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_UNSET = {"head_dim": 16, "num_key_value_heads": HEADS}
_OWN = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 50, "use_cache": False},
    "codegen": {"rotary_dim": 4, "n_head": 4},
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0, "ffn_config.hidden_size": WIDTH},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "mlp"] * 3},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gptj": {"rotary_dim": 4},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 1},
    "hunyuan_v1_dense": _UNSET,
    "hunyuan_v1_moe": _UNSET,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": _UNSET,
    "nemotron": _UNSET,
    "perceiver": {"d_latents": WIDTH, "num_latents": 8, "num_self_attends_per_block": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "local"]},
    "vibevoice_asr": {"acoustic_tokenizer_chunk_size": 3200},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID | {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": WIDTH},
    "zamba2": _HYBRID | {"mamba_headdim": WIDTH, "hybrid_layer_ids": [1, 2], "attention_hidden_size": 2 * WIDTH},
}
"""What else a model needs before it runs at this size."""


def _shrunk(settings):
    def value_of(key, value):
        if isinstance(value, dict) and "model_type" in value:
            return _shrunk(value)
        if type(value) is not int or value <= 0:
            return value
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)
        return value % VOCABULARY if size is None else min(size, value)

    small = {key: value_of(key, value) for key, value in settings.items()}
    depths = {value for key, value in settings.items() if "layer" in key and small[key] != value}
    for key, value in small.items():
        if isinstance(value, list) and len(value) in depths and "token" not in key:
            distinct = list({repr(each): each for each in value}.values())  # one layer of each kind
            small[key] = (distinct * LAYERS)[:LAYERS]
    small.pop("per_layer_config", None)
    if "qk_rope_head_dim" in small:
        small |= {"qk_head_dim": small["qk_rope_head_dim"] + small.get("qk_nope_head_dim", 0)}
    return small


def tiny_config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = _shrunk(kind().to_dict())
    for path, value in (_OWN.get(model_type, {}) | changes).items():
        *parts, key = path.split(".")
        part = settings
        for name in parts:
            part = part[name]
        part[key] = value
    return kind.from_dict(settings)


def tiny_model(model_type, task="causal", **changes):
    changes |= {"is_decoder": True} if (model_type, task) == ("reformer", "causal") else {}
    kind, config = getattr(transformers, TASKS[task][model_type]), tiny_config(model_type, **changes)
    if not isinstance(config, kind.config_class):
        config = config.get_text_config()
    with torch.device("meta"):
        if (count := kind(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = kind(config).eval()
    with torch.no_grad():  # many start as zeros or ones, which would hide a tensor that is lost
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.05 if parameter.is_floating_point() else 0
    return model


def round_stack(model, name, *options):
    """Gives a dense stack of experts the values that it has once it is quantised."""
    stack, k_first = model.get_parameter(name).data, model.get_submodule(name.rpartition(".")[0]).is_transposed
    for matrix in stack if k_first else stack.mT:
        matrix.copy_(torch.from_numpy(fm.quantize(matrix, *options).dequantize()))


def logits_of(model):
    tokens = torch.arange(5, 21).view(2, 8)
    inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    with torch.no_grad():
        return model(input_ids=tokens, **inputs).logits
