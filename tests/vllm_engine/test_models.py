"""A real engine on the CPU against transformers."""

import pytest
import tiny_models
import torch
import transformers
from tiny_models import error, prompts
from vllm import SamplingParams

import foveal

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXACT = 1e-4  # Both sides are in fp32.
FP8 = 0.12  # Every key and value is off by up to 6%. Wrong attention gives more than 1.


@pytest.fixture
def calls(monkeypatch):
    """The shape of `q` in each call of each operation."""
    seen = {}

    def watch(name):
        operation = getattr(foveal, name)
        shapes = seen[name] = []
        monkeypatch.setattr(foveal, name, lambda q, *a, **k: shapes.append(q.shape) or operation(q, *a, **k))

    for name in ("attention", "sparse_attention", "select_tokens", "plan"):
        watch(name)
    return seen


def test_smollm2_gives_transformers_text_through_chunks_and_a_cached_prefix(engine, calls):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, use_kernels=False)
    story = "The lighthouse keeper, Mara, had a grey cat called Pebble and a red boat called Swift. " * 4
    served = engine(SMOLLM2, skip_tokenizer_init=False)
    for question, is_cached in (("What is the cat called?", False), ("What colour is the boat?", True)):
        chat = [{"role": "user", "content": story + question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=16)[0, length:]
        (request,) = served.chat(chat, SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
        assert request.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)
        assert length > 2 * 48 and (request.num_cached_tokens > 48) == is_cached
    assert (48, 9, 64) in calls["attention"] and (1, 1, 9, 64) in calls["attention"]


@pytest.mark.parametrize(
    "kind", ["llama", "gemma2", "bloom", "llama4_text"], ids=["plain", "window-and-cap", "alibi", "chunks"]
)
def test_dense_models(engine, calls, tmp_path, kind):
    model = tiny_models.save(kind, tmp_path)
    served = engine(tmp_path)
    assert error(served, model, prompts(5, 130, 1, 70, 33)) < EXACT
    assert {len(shape) for shape in calls["attention"]} == {3, 4}


def test_a_step_is_planned_once_and_steady_decoding_hardly_ever(engine, calls, tmp_path):
    tiny_models.save("llama", tmp_path, num_hidden_layers=3)
    served = engine(tmp_path)
    calls["plan"].clear()
    tiny_models.generate(served, prompts(96), count=33)
    assert calls["plan"] == [(48, 4, 16)] * 2 + [(1, 1, 4, 16)] * 2


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_an_fp8_cache(engine, tmp_path, kind):
    model = tiny_models.save(kind, tmp_path)
    served = engine(tmp_path, kv_cache_dtype="fp8", max_num_batched_tokens=128)
    assert 10 * EXACT < error(served, model, prompts(5, 130, 70)) < FP8


@pytest.mark.parametrize(("kind", "module"), [("llama", "_dense"), ("deepseek_v3", "_latent")])
def test_fp8_queries_reach_foveal(engine, tmp_path, monkeypatch, kind, module):
    """As on Hopper. Each layer's queries get a scale, which a result that ignored it would show."""
    monkeypatch.setattr(f"foveal.integrations.vllm.{module}.wants_fp8_queries", lambda config: True)
    types, attention = set(), foveal.attention
    monkeypatch.setattr(foveal, "attention", lambda q, *a, **k: types.add(q.dtype) or attention(q, *a, **k))
    model = tiny_models.save(kind, tmp_path, head_dim=64)
    served = engine(tmp_path, kv_cache_dtype="fp8", dtype="float16", max_num_batched_tokens=128)
    for layer in served.llm_engine.vllm_config.compilation_config.static_forward_context.values():
        layer._q_scale.fill_(0.125)
    assert error(served, model, prompts(5, 70), count=4) < FP8
    assert types == {torch.float8_e4m3fn}


def test_an_encoder(engine, tmp_path):
    model = tiny_models.save("bert", tmp_path, transformers.AutoModel)
    served = engine(
        tmp_path,
        tokenizer=SMOLLM2,
        skip_tokenizer_init=False,
        runner="pooling",
        max_num_batched_tokens=512,
        pooler_config={"seq_pooling_type": "MEAN"},
    )
    token_lists = prompts(1, 40, 7)
    outputs = served.embed([{"prompt_token_ids": tokens} for tokens in token_lists], use_tqdm=False)
    for tokens, output in zip(token_lists, outputs, strict=True):
        expected = model(torch.tensor([tokens])).last_hidden_state[0].mean(0)
        assert torch.allclose(torch.tensor(output.outputs.embedding), expected / expected.norm(), atol=EXACT)


def test_deepseek_v3(engine, calls, tmp_path):
    model = tiny_models.save("deepseek_v3", tmp_path)
    served = engine(tmp_path, max_num_batched_tokens=150)
    assert error(served, model, prompts(140, 5, 450, 70)) < EXACT
    # Expanded prompts, short chunks and decodes. The last two give their rotary half as `q_tail`.
    assert {(len(shape), shape[-1]) for shape in calls["attention"]} == {(3, 96), (3, 512), (4, 512)}


@pytest.mark.parametrize(
    ("kind", "cache"), [("deepseek_v32", "auto"), ("deepseek_v32", "fp8_ds_mla"), ("glm_moe_dsa", "auto")]
)
def test_sparse_models_beyond_their_top_k(engine, calls, tmp_path, monkeypatch, kind, cache):
    model = tiny_models.save(kind, tmp_path)
    served = engine(tmp_path, max_num_batched_tokens=150, kv_cache_dtype=cache)
    tolerance = EXACT if cache == "auto" else FP8
    assert error(served, model, prompts(140, 5)) < tolerance
    assert calls["attention"], "a prompt within the top-k takes dense attention"
    assert error(served, model, prompts(450, 300, 155)) < tolerance
    assert (150, 4, 512) in calls["sparse_attention"] and (150, 16, 128) in calls["select_tokens"]

    select = foveal.select_tokens
    monkeypatch.setattr(
        foveal, "select_tokens", lambda q, k, weights, *a, **o: select(q, k, -weights, *a, **o)
    )
    assert error(served, model, prompts(451)) > 1


def test_cross_attention(engine, tmp_path):
    """Whisper's decoder attends to a cache of what its encoder made of a sound."""
    name = "openai/whisper-tiny"
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, use_kernels=False)
    sound = torch.sin(torch.arange(16000.0) ** 1.3 / 50).numpy()
    start = processor.tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>"])
    served = engine(name, skip_tokenizer_init=False, max_model_len=64, max_num_batched_tokens=1500)
    prompt = {
        "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, 16000)}},
        "decoder_prompt": {"prompt_token_ids": start},
    }
    sampling = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    output = served.generate(prompt, sampling, use_tqdm=False)[0].outputs[0]
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    logits = model(features, decoder_input_ids=torch.tensor([start + list(output.token_ids)])).logits[0, 2:-1]
    expected = logits.log_softmax(-1)[range(4), output.token_ids].tolist()
    found = [row[token].logprob for row, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert found == pytest.approx(expected, abs=0.01)
