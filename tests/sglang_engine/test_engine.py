"""Small models in SGLang's engine, against transformers."""

import sys

import pytest
import torch
from cpu_engine import generate
from tiny_models import prompts, save

# What the published models' configurations have, and SGLang expects.
AS_PUBLISHED = {"gemma2": {"hidden_act": "gelu_pytorch_tanh"}} | {
    kind: {"moe_layer_freq": 1} for kind in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa")
}


def errors(model, token_lists, results):
    """Each request's mean difference in log-probability from transformers, on the engine's own tokens."""
    found = []
    for prompt, (tokens, log_probabilities, _) in zip(token_lists, results, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        found.append((torch.tensor(log_probabilities) - logits.log_softmax(-1)).abs().mean().item())
    print("errors", found)
    return found


def serve(kind, folder, **options):
    """Prompts in chunks, and then one that begins as the first did. Gives the model, prompts and results."""
    model, first = save(kind, folder, **AS_PUBLISHED.get(kind, {})), prompts(40, 9, 300)
    second = [first[2][:256] + first[1]]
    results = generate(folder, [first, second], **options)
    assert results is not None, "the engine failed"
    assert results[-1][2]["cached_tokens"] == 256, "the prefix cache was not used"
    return model, first + second, results


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"enable_mixed_chunk": True}), ("gemma2", {"page_size": 16}), ("deepseek_v3", {})],
)
def test_models(kind, options, tmp_path, monkeypatch):
    # So that a latent model's chunks meet each of SGLang's three ways to attend to a prefix.
    monkeypatch.setenv("SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD", "100")
    monkeypatch.setenv("SGLANG_MAX_KV_CHUNK_CAPACITY", "220")
    assert max(errors(*serve(kind, tmp_path, **options))) < 1e-4


@pytest.mark.parametrize(("kind", "cache_type"), [("deepseek_v32", "bfloat16"), ("glm_moe_dsa", "fp8_e4m3")])
def test_sparse_models(kind, cache_type, tmp_path):
    """SGLang runs these in bf16, which changes a few choices. Choosing all keys must be far worse."""
    model, token_lists, results = serve(kind, tmp_path, dtype="bfloat16", kv_cache_dtype=cache_type)
    rounding = max(errors(model, token_lists, results))
    dense = save(kind, tmp_path / "dense", index_topk=512)
    assert rounding < min(errors(dense, token_lists[2:], results[2:])) / 2


def test_a_tree_of_speculative_tokens(tmp_path):
    """The model drafts for itself, so a right draft is accepted to its full depth."""
    model, token_lists = save("llama", tmp_path), prompts(14, 9)
    speculation = {"algorithm": "STANDALONE", "num_steps": 3, "eagle_topk": 2, "num_draft_tokens": 11}
    options = {f"speculative_{name}": value for name, value in speculation.items()}
    results = generate(
        tmp_path, [token_lists], count=9, speculative_draft_model_path=str(tmp_path), **options
    )
    assert results is not None, "the engine failed"
    assert max(errors(model, token_lists, results)) < 1e-4
    assert max(facts["spec_verify_ct"] for _, _, facts in results) <= 3


def test_what_cannot_be_honoured_stops_the_start(tmp_path, capfd):
    save("llama", tmp_path)
    assert generate(tmp_path, [], kv_cache_dtype="bfloat16") is None
    assert "foveal can't serve a torch.float32 model with a torch.bfloat16 cache" in capfd.readouterr().err


def test_nothing_is_loaded_unless_it_is_chosen(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "foveal.integrations.sglang._support", None)  # Importing it now fails.
    monkeypatch.delattr("foveal.integrations.sglang._support", raising=False)
    model, token_lists = save("llama", tmp_path), prompts(9)
    assert (
        max(errors(model, token_lists, generate(tmp_path, [token_lists], attention_backend="torch_native")))
        < 1e-4
    )
