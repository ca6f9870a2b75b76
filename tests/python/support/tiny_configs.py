"""A tiny version of any transformers configuration, with windows and top-ks that a short prompt outgrows."""

VOCABULARY = 128
_SIZES = {
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size cross_attention_hidden_size out_hidden_size max_target_positions "
    "mamba_d_ssm entity_vocab_size true_hidden_size intra_bottleneck_size pooler_hidden_size "
    "input_embedding_size output_embedding_size",
    32: "intermediate_size ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size "
    "prefix_dense_intermediate_size dff q_lora_rank swa_q_lora_rank swa_kv_lora_rank kv_lora_rank "
    "o_lora_rank index_n_heads moe_shared_expert_intermediate_size mamba_head_dim",
    16: "head_dim d_kv v_head_dim global_head_dim kv_channels index_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim swa_head_dim hidden_size_per_layer_input mamba_d_state "
    "ssm_state_size state_size mamba_chunk_size chunk_size mamba_d_head",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim index_topk sliding_window attention_chunk_size "
    "local_attention attention_window_size sliding_window_size keep_window_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num "
    "linear_num_value_heads linear_num_heads n_mamba_heads mamba_num_heads swa_num_attention_heads "
    "index_block_size",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads "
    "o_groups swa_num_key_value_heads index_kpool num_global_key_value_heads index_topk_blocks",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
LAYER_COUNTS = (
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth"
)


# For those that are None by default, and that some models can't do without.
DEFAULTS = {"pad_token_id": 0, "head_dim": 16, "n_shared_experts": 1, "top_k_experts": 2} | {
    name: SIZES[name]
    for name in (
        "vocab_size",
        "num_experts",
        "num_experts_per_tok",
        "n_routed_experts",
        "moe_intermediate_size",
    )
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
# By model type: what the rules above get wrong.
FIXES = {
    "bailing_hybrid": {"num_local_experts": 4, "n_group": 1, "head_dim": 16, "num_experts_per_tok": 2},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "chameleon": {"vocabulary_map": {"<image>": 127}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "dense"]},
    "glm5_next_text": {"qk_rope_head_dim": 0, "head_dim": 0},
    "hy_v4_vl_text": {"rope_parameters": _MROPE["rope_parameters"] | {"mrope_section": [2, 1, 1]}},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16},
    "lilt": {"hidden_size": 96},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1, "layer_types": None},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "kolibri1_1": {"index_num_heads": 2, "index_num_local_tokens": 2, "index_num_sink_tokens": 2}
    | {"layer_types": None, "index_layers": None, "kv_source_layers": None, "num_hidden_layers": 5},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mistral4": {"head_dim": 16},
    "mistral_large4_text": {"kv_source_layers": None, "indexer_types": None, "no_rope_layers": None},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "step3p5": {"sliding_window": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 128,
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    "zamba2": {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
    **{
        f"{name}_text": _MROPE
        for name in (
            "glm4v",
            "glm_ocr",
            "qwen2_vl",
            "qwen2_5_vl",
            "paddleocr_vl",
            "hunyuan_vl",
            "qwen2_5_omni",
        )
    },
    "glm4v_moe_text": _MROPE | {"partial_rotary_factor": 1.0, "head_dim": 16},
    "ernie4_5_vl_moe_text": {"rope_parameters": _MROPE["rope_parameters"] | {"mrope_section": [3, 3, 2]}},
}


def _one_layer_of_each_kind(fields, count):
    """The layers to keep: the first of each combination of the lists that have an entry for every layer."""
    lists = {name: each for name, each in fields.items() if isinstance(each, list) and len(each) == count > 4}
    kinds = [[each[layer] for each in lists.values() if isinstance(each[0], str)] for layer in range(count)]
    kept = sorted({0, count - 1, *map(kinds.index, kinds)})
    return len(kept), {name: [each[layer] for layer in kept] for name, each in lists.items()}


def tiny_fields(config):
    fields = config.to_dict()
    changes = {name: SIZES[name] for name, value in fields.items() if name in SIZES and type(value) is int}
    for name in fields.keys() & LAYER_COUNTS.split():
        if type(fields[name]) is int and fields[name] > 2:
            changes[name], lists = _one_layer_of_each_kind(fields, fields[name])
            changes |= lists
    for name, value in fields.items():
        if name.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            changes[name] = {"pad": 0, "bos": 1, "eos": 2, "dec": 1}.get(
                name[:3], VOCABULARY - 1 - len(changes) % 8
            )
    if "kv_lora_rank" in changes or fields.get("num_key_value_heads") == fields.get("num_attention_heads", 0):
        changes |= {"num_key_value_heads": 4}
    if "qk_rope_head_dim" in changes and "head_dim" in changes and "qk_nope_head_dim" in changes:
        changes["head_dim"] = 8
    if "mamba_n_heads" in fields:
        changes["mamba_n_heads"] = 4 if "mamba_d_ssm" in changes else 8
    for name, value in DEFAULTS.items():
        if fields.get(name, value) is None:
            changes[name] = value
    if "initializer_range" in fields:
        changes["initializer_range"] = 0.1  # The default gives nearly uniform attention.
    rope = fields.get("rope_parameters") or {}
    if "mrope_section" in rope:
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        changes["rope_parameters"] = rope | {
            "mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
        }
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            changes[name] = tiny_fields(part) | {"model_type": part.model_type}
    return changes | FIXES.get(config.model_type, {})


def tiny_config(config):
    return type(config)(**tiny_fields(config))
