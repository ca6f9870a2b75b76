"""Small models with random weights, and their log-probabilities by transformers and by an engine."""

import torch
import transformers

VOCABULARY = 128
COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {
    **COMMON,
    "intermediate_size": 96,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LATENT = {
    **DECODER,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
}
SPARSE = {**LATENT, "index_n_heads": 16, "index_head_dim": 128, "index_topk": 160}
CONFIGS = {
    "llama": {**DECODER, "num_key_value_heads": 2},
    "gemma2": {
        **DECODER,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "query_pre_attn_scalar": 8,
        "sliding_window": 20,
        "attn_logit_softcapping": 3.0,
    },
    "llama4_text": {
        **DECODER,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "intermediate_size_mlp": 96,
        "attention_chunk_size": 32,
        "no_rope_layer_interval": 2,
        "interleave_moe_layer_step": 3,
        "attn_temperature_tuning": False,
    },
    "bloom": COMMON,
    "bert": {**COMMON, "intermediate_size": 96},
    "deepseek_v3": LATENT,
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": {**SPARSE, "indexer_rope_interleave": True},
}


def save(kind, folder, auto=transformers.AutoModelForCausalLM, **changes):
    """Weights large enough for attention to be peaked, and to decide the result."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    model = auto.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.data.normal_(std=1.2 * weight.shape[1] ** -0.5)
    model.save_pretrained(folder)
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            module.forward = with_fp8_product(module.forward)
        if hasattr(module, "gelu_impl"):
            module.gelu_impl = torch.nn.GELU()  # vLLM's BLOOM has the exact one.
    return model


def quantized(rows, *_, **__):
    """Codes and scales of an indexer's queries or keys."""
    scales = rows.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return (rows / scales).to(torch.float8_e4m3fn), scales


def with_fp8_product(indexer):
    """DeepSeek's indexer, and vLLM's, multiply queries and keys in FP8. That of transformers doesn't."""

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.matmul and args[0].shape[-1] == SPARSE["index_head_dim"]:
                q, k = (codes.float() * scales for codes, scales in map(quantized, (args[0], args[1].mT)))
                args = q, k.mT
            return function(*args, **kwargs or {})

    def forward(*args, **kwargs):
        with Rounding():
            return indexer(*args, **kwargs)

    return forward


def prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def generate(engine, token_lists, count=12):
    """For each prompt: its new tokens, and the log-probabilities that each was chosen from."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=VOCABULARY)
    requests = engine.generate(
        [{"prompt_token_ids": tokens} for tokens in token_lists], sampling, use_tqdm=False
    )
    outputs = [request.outputs[0] for request in requests]
    return [
        (
            list(output.token_ids),
            torch.tensor([[row[t].logprob for t in range(VOCABULARY)] for row in output.logprobs]),
        )
        for output in outputs
    ]


def error(engine, model, token_lists, count=12):
    """The worst request's mean difference in log-probability from transformers, on the same tokens."""
    errors = []
    for prompt, (tokens, found) in zip(token_lists, generate(engine, token_lists, count), strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        errors.append((found - logits.log_softmax(-1)).abs().mean().item())
    return max(errors)
