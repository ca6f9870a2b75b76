"""`attn_implementation="foveal"` against "eager", on small random models."""

import copy
import functools

import pytest

import foveal

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.timeout(300, method="thread")  # The first test waits for transformers to load.

PROMPT, TOP = 24, 8
SMALL = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,  # The default gives nearly uniform attention.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "first_k_dense_replace": 2,
}
# With few indexer heads, ReLU would leave ties at zero, which PyTorch's top-k breaks as it likes.
INDEXED = LATENT | {"index_topk": TOP, "index_n_heads": 32, "index_head_dim": 16}
MODELS = {
    "llama": {},
    "gemma2": {
        "head_dim": 16,
        "sliding_window": 7,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 8,
    },
    "gpt_oss": {"head_dim": 16, "sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": LATENT,
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": INDEXED | {"indexer_types": ["full", "shared"]},
}
SPARSE = ("deepseek_v32", "glm_moe_dsa")


@pytest.fixture(autouse=True)
def transformers():
    module = pytest.importorskip("transformers")
    import foveal.integrations.transformers  # noqa: F401

    with torch.no_grad():
        yield module


@functools.cache
def pair(name):
    """The same model with "eager" and with "foveal"."""
    import transformers

    def build(implementation):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **SMALL | MODELS[name])
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, experts_implementation="eager"
        ).eval()

    return build("eager"), build("foveal")


def batch(padding):
    mask = torch.ones(3, PROMPT, dtype=torch.long)
    if padding in ("left", "both"):
        mask[1, :5] = mask[2, :19] = 0
    if padding in ("right", "both"):
        mask[0, -9:] = mask[1, -1:] = 0
    ids = torch.randint(3, 97, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "attention_mask": mask}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("padding", ["none", "left", "right", "both"])
@pytest.mark.parametrize("name", MODELS)
def test_logits(name, padding):
    inputs = batch(padding)
    real = inputs["attention_mask"].bool()
    expected, actual = (model(**inputs, use_cache=False).logits[real] for model in pair(name))
    assert_same(actual, expected)


@pytest.mark.parametrize("name", MODELS)
def test_logits_in_16_bits(device, name):
    """Most tokens, since rounding may change which keys one of them selects."""
    inputs = batch("left")
    real = inputs["attention_mask"].bool()
    expected = pair(name)[0](**inputs).logits[real]
    inputs = {key: value.to(device) for key, value in inputs.items()}

    def typical_error(model):
        logits = copy.deepcopy(model).to(device, torch.float16)(**inputs).logits.float().cpu()[real]
        return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.8)

    eager_error, error = map(typical_error, pair(name))
    assert error < 2 * eager_error < 0.02


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", MODELS)
def test_generation(name, padding, cache):
    options = {
        "min_new_tokens": 4,
        "max_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected, actual = (
        model.generate(**batch(padding), **options, do_sample=False, cache_implementation=cache)
        for model in pair(name)
    )
    assert_same(actual.logits, expected.logits)


@pytest.mark.parametrize("name", ["llama", "deepseek_v32"])
def test_a_second_padded_turn_follows_a_cached_one(name):
    first, second = batch("both"), batch("left")
    mask = torch.cat([first["attention_mask"], second["attention_mask"]], dim=1)

    def second_turn(model):
        cache = model(**first).past_key_values
        return model(second["input_ids"], mask, past_key_values=cache).logits[second["attention_mask"].bool()]

    assert_same(*map(second_turn, pair(name)))


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_models_select_and_attend_on_the_latent_cache(name, monkeypatch):
    calls = []

    def counted(operation, /, *args, **kwargs):
        calls.append(operation.__name__)
        return operation(*args, **kwargs)

    for operation in (foveal.attention, foveal.select_tokens, foveal.sparse_attention):
        monkeypatch.setattr(foveal, operation.__name__, functools.partial(counted, operation))
    cache = pair(name)[1](**batch("left")).past_key_values
    selections = 2 if name == "deepseek_v32" else 1
    assert sorted(calls) == ["select_tokens"] * selections + ["sparse_attention"] * 2
    assert (cache.layers[0].keys.shape, cache.layers[0].values.numel()) == ((3, 1, PROMPT, 40), 0)


def test_a_wrapped_expansion_is_applied_not_read():
    class Doubled(torch.nn.Sequential):
        def forward(self, x):
            return 2 * super().forward(x)

    def logits(model):
        model = copy.deepcopy(model)
        layer = model.model.layers[1].self_attn
        layer.kv_b_proj = Doubled(layer.kv_b_proj)
        return model(**batch("none")).logits

    assert_same(*map(logits, pair("deepseek_v32")))


@pytest.mark.parametrize("padding", ["none", "both"])
@pytest.mark.parametrize(("name", "options"), [("bert", {}), ("modernbert", {"local_attention": 8})])
def test_encoders(transformers, name, options, padding):
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(name, **SMALL, **options)
    ).eval()
    inputs, states = batch(padding), []
    for implementation in ("eager", "foveal"):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        states.append(model(**inputs).last_hidden_state[inputs["attention_mask"].bool()])
    assert_same(*states)


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v32"])
def test_a_compiled_model(name):
    eager, model = pair(name)
    inputs = batch("left")
    real = inputs["attention_mask"].bool()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(compiled(**inputs, use_cache=False).logits[real], eager(**inputs).logits[real])


@pytest.mark.parametrize("keyword", ["past_key_values", "cache"])
@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_layer_fills_its_cache_under_either_name(transformers, name, keyword):
    """transformers 5.24 renamed the argument."""

    def rename(layer, args, kwargs):
        caches = [kwargs.pop(key) for key in ("past_key_values", "cache") if key in kwargs]
        return args, kwargs | {keyword: caches[0]}

    eager, model = pair(name)
    model = copy.deepcopy(model)
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(rename, with_kwargs=True)
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**batch("left"), **options), eager.generate(**batch("left"), **options))


def test_cross_attention_without_a_mask_sees_every_state(transformers):
    config = transformers.MllamaTextConfig(**SMALL, cross_attention_layers=[1])
    model = transformers.MllamaTextModel(config).eval()
    model.layers[1].cross_attn_attn_gate.fill_(1)
    inputs, states = batch("none") | {"cross_attention_states": torch.randn(3, 30, 64)}, []
    for implementation in ("eager", "foveal"):
        model.set_attn_implementation(implementation)
        states.append(model(**inputs, use_cache=False).last_hidden_state)
    assert_same(*states)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "deepseek_v32"])
def test_autocast(device, name):
    inputs = batch("none")
    expected = pair(name)[0](**inputs).logits

    def typical_error(model):
        with torch.autocast(device, torch.float16):
            logits = copy.deepcopy(model).to(device)(inputs["input_ids"].to(device)).logits.float().cpu()
        return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.8)

    eager_error, error = map(typical_error, pair(name))
    assert error < 2 * eager_error < 0.02


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "glm_moe_dsa"])
def test_with_gradients_on_only_the_backward_pass_raises(name):
    with torch.enable_grad():
        expected, actual = (copy.deepcopy(model)(**batch("none")).logits for model in pair(name))
        assert_same(actual, expected)
        with pytest.raises(RuntimeError, match="no backward pass"):
            actual.sum().backward()


GAP = torch.ones(3, PROMPT, dtype=torch.long).index_fill(1, torch.tensor([9]), 0)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("llama", {"attention_mask": torch.zeros(3, 1, PROMPT, PROMPT)}, "ready-made"),
        ("deepseek_v32", {"attention_mask": torch.zeros(3, 1, PROMPT, PROMPT)}, "ready-made"),
        ("llama", {"attention_mask": None, "position_ids": torch.arange(PROMPT)[None] % 9}, "packed"),
        ("llama", {"attention_mask": GAP}, "padding between"),
        ("llama", {"output_attentions": True}, "output_attentions"),
        ("glm_moe_dsa", {"output_attentions": True}, "output_attentions"),
        ("llama", {"indices": torch.zeros(3, PROMPT, TOP)}, "indices"),
        ("llama", {"tomorrows_option": 1}, "tomorrows_option"),
        ("deepseek_v32", {"tomorrows_option": 1}, "tomorrows_option"),
        ("llama", {"position_bias": torch.zeros(1, 4, PROMPT, PROMPT)}, "position_bias"),
    ],
)
def test_what_cannot_be_honoured_raises(name, change, cause):
    with pytest.raises(ValueError, match=cause):
        pair(name)[1](**batch("none") | change, use_cache=False)


def test_keys_that_the_mask_does_not_cover_raise(transformers):
    model = pair("llama")[1]
    mask = transformers.masking_utils.create_causal_mask(model.config, torch.zeros(1, 4, 64), None, None)
    q, kv = torch.zeros(1, 4, 4, 16), torch.zeros(1, 2, 6, 16)
    with pytest.raises(ValueError, match="6 keys"):
        transformers.AttentionInterface()["foveal"](model, q, kv, kv, mask)


def test_a_window_across_padding_raises():
    model = pair("gemma2")[1]
    with pytest.raises(ValueError, match="sliding window"):
        model.generate(**batch("right"), max_new_tokens=2, min_new_tokens=2)
