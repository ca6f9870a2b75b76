"""The engines that run on the GPU. Each model is a few layers of one rank of the real one."""

from dataclasses import dataclass, field

VOCABULARY = 256
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}
LATENT = COMMON | {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "first_k_dense_replace": 4,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
SPARSE = LATENT | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}


def model(architecture, model_type, common, **sizes):
    return common | {"architectures": [architecture], "model_type": model_type} | sizes


GQA = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
MODELS = {
    "llama": model("LlamaForCausalLM", "llama", COMMON, **GQA),
    "mistral": model("MistralForCausalLM", "mistral", COMMON, **GQA, sliding_window=300),
    "v3": model("DeepseekV3ForCausalLM", "deepseek_v3", LATENT),
    "v32": model("DeepseekV32ForCausalLM", "deepseek_v32", SPARSE),
    "glm5": model(
        "GlmMoeDsaForCausalLM", "glm_moe_dsa", SPARSE, num_hidden_layers=3, qk_nope_head_dim=192,
        v_head_dim=256, index_n_heads=32, indexer_rope_interleave=True, index_topk_pattern="FSF",
    ),
    "v4": model(
        "DeepseekV4ForCausalLM", "deepseek_v4", COMMON, num_hidden_layers=3, num_attention_heads=16,
        layer_types=["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        o_groups=2, n_routed_experts=8, moe_intermediate_size=256,
    ),
}  # fmt: skip


# Mean differences in log-probability. Halving the scores of attention makes one of 0.2 or more.
ROUNDING = 0.03
FP8_ROUNDING = 0.1  # The two engines' caches hold different codes.


@dataclass
class Case:
    model: str
    options: dict = field(default_factory=dict)
    like: str | None = None  # The engine with vLLM's own back ends that this one, with Foveal's, must match.
    invariant: bool = False
    ampere: bool = False
    tolerance: float = ROUNDING

    @property
    def foveal(self):
        return self.like is not None


PACKED = {"kv_cache_dtype": "fp8_ds_mla"}
PIECEWISE = {
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "max_prefill_cudagraph_capture_tokens": 256,
    }
}
MIXED_GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}}
NGRAMS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}

CASES = {f"own-{name}": Case(name) for name in MODELS} | {
    "own-v32-fp8": Case("v32", PACKED),
    **{name: Case(name, like=f"own-{name}") for name in MODELS},
    "llama-piecewise": Case("llama", PIECEWISE, "own-llama"),
    "llama-mixed-graphs": Case("llama", MIXED_GRAPHS, "own-llama"),
    "llama-speculative": Case("llama", NGRAMS, "own-llama"),
    "llama-fp8": Case("llama", {"kv_cache_dtype": "fp8"}, "own-llama", tolerance=FP8_ROUNDING),
    "llama-invariant": Case("llama", {}, "own-llama", invariant=True),
    "mistral-invariant": Case("mistral", {}, "own-mistral", invariant=True),
    "v3-speculative": Case("v3", NGRAMS, "own-v3"),
    "v3-fp8": Case("v3", {"kv_cache_dtype": "fp8"}, "own-v3", tolerance=FP8_ROUNDING),
    "v32-fp8": Case("v32", PACKED, "own-v32-fp8"),
    "v32-piecewise-mtp": Case("v32", PIECEWISE | MTP, "own-v32"),
    "v32-invariant": Case("v32", {}, "own-v32", invariant=True),
    "v4-piecewise-speculative": Case("v4", PIECEWISE | NGRAMS, "own-v4"),
    "v32-as-on-ampere": Case("v32", PACKED | PIECEWISE, "own-v32-fp8", ampere=True, tolerance=FP8_ROUNDING),
}
