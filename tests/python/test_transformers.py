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
    "llama4_text": {
        "head_dim": 16,
        "attention_chunk_size": 5,
        "no_rope_layer_interval": 2,
        "intermediate_size_mlp": 64,
        "moe_layers": [],
    },
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "sliding_window": 7,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 16,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "index_topk": 3,
        "index_n_heads": 32,
        "index_head_dim": 16,
    },
}
# For single tests. The first two leave their window to the mask, and Gemma 4's last layers drop queries.
OTHER_MODELS = {
    "qwen2_moe": {
        "use_sliding_window": True,
        "sliding_window": 3,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "phimoe": {"sliding_window": 3, "num_local_experts": 2},
    "doge": {},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "head_dim": 16,
        "global_head_dim": 16,
        "sliding_window": 7,
        "vocab_size_per_layer_input": 97,
        "hidden_size_per_layer_input": 16,
    },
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
        config = transformers.AutoConfig.for_model(name, **SMALL | (MODELS | OTHER_MODELS)[name])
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
    if padding == "gaps":
        mask[0, 9] = mask[1, :2] = mask[1, 6:17] = mask[2, 1::2] = 0
    ids = torch.randint(3, 97, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "attention_mask": mask}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("padding", ["none", "left", "both", "gaps"])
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


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v32", "deepseek_v4"])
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


def test_generate_hands_its_masks_to_a_compiled_step(transformers):
    """As it does by itself on a GPU, with a static cache."""
    compilation = transformers.CompileConfig(backend="eager", mode=None, fullgraph=True)
    compilation._compile_all_devices = True
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    eager, model = pair("gemma2")
    model = copy.deepcopy(model)
    tokens = model.generate(**batch("left"), **options, compile_config=compilation)
    assert hasattr(model, "_compiled_call")
    assert torch.equal(tokens, eager.generate(**batch("left"), **options))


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


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "deepseek_v32", "deepseek_v4"])
def test_autocast(device, name):
    inputs = batch("none")
    expected = pair(name)[0](**inputs).logits

    def typical_error(model):
        with torch.autocast(device, torch.float16):
            logits = copy.deepcopy(model).to(device)(inputs["input_ids"].to(device)).logits.float().cpu()
        return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.8)

    eager_error, error = map(typical_error, pair(name))
    assert error < 2 * eager_error < 0.02


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "glm_moe_dsa", "deepseek_v4"])
def test_with_gradients_on_only_the_backward_pass_raises(name):
    with torch.enable_grad():
        expected, actual = (copy.deepcopy(model)(**batch("none")).logits for model in pair(name))
        assert_same(actual, expected)
        with pytest.raises(RuntimeError, match="no backward pass"):
            actual.sum().backward()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("llama", {"attention_mask": torch.zeros(3, 3, PROMPT, PROMPT)}, r"\[3, 3, 24, 24\] for scores"),
        ("deepseek_v32", {"attention_mask": {"indexed_attention": torch.zeros(3, 1, 9, 9)}}, "padding mask"),
        ("llama", {"output_attentions": True}, "output_attentions"),
        ("glm_moe_dsa", {"output_attentions": True}, "output_attentions"),
        ("llama", {"indices": torch.zeros(3, PROMPT, TOP)}, "indices"),
        ("llama", {"tomorrows_option": 1}, "tomorrows_option"),
        ("deepseek_v32", {"tomorrows_option": 1}, "tomorrows_option"),
        ("deepseek_v4", {"tomorrows_option": 1}, "tomorrows_option"),
    ],
)
def test_what_cannot_be_honoured_raises(name, change, cause):
    with pytest.raises(ValueError, match=cause):
        pair(name)[1](**batch("none") | change, use_cache=False)


def test_keys_that_the_mask_does_not_cover_raise(transformers):
    model = pair("llama")[1]
    mask = transformers.masking_utils.create_causal_mask(model.config, torch.zeros(1, 4, 64), None, None)
    q, kv = torch.zeros(1, 4, 4, 16), torch.zeros(1, 2, 6, 16)
    with pytest.raises(ValueError, match=r"\[1, 1, 4, 4\] for scores of \[1, 4, 4, 6\]"):
        transformers.AttentionInterface()["foveal"](model, q, kv, kv, mask)


@pytest.mark.parametrize("name", [*SPARSE, "deepseek_v4"])
def test_a_sparse_layer_with_an_unknown_part_is_refused(name):
    model = copy.deepcopy(pair(name)[1])
    model.model.layers[0].self_attn.tomorrows_gate = torch.nn.Sigmoid()
    with pytest.raises(ValueError, match=r"Attention of transformers 5.*has a part `tomorrows_gate`"):
        model(**batch("none"))


def test_a_sparse_layer_with_an_unknown_parameter_is_refused():
    from foveal.integrations.transformers._layers import divert

    class Layer:
        config = pair("llama")[1].config

        def forward(self, hidden_states, history=None, **kwargs):
            return hidden_states

    divert(Layer, lambda layer, hidden_states, cache=None, **kwargs: hidden_states)
    with pytest.raises(ValueError, match="which takes `history`"):
        Layer().forward(1)


@pytest.mark.parametrize("kind", ["bloom", "deberta-v2"])
def test_a_model_outside_the_interface_is_refused_as_it_is_made(transformers, kind):
    with pytest.raises(ValueError, match="doesn't use transformers' attention interface"):
        transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(kind, **SMALL), attn_implementation="foveal"
        )


@pytest.fixture
def options_of_calls(monkeypatch):
    """The names of the options that are given to `foveal.attention`."""
    names, attention = set(), foveal.attention

    def watched(*args, **options):
        names.update(name for name, value in options.items() if value is not None)
        return attention(*args, **options)

    monkeypatch.setattr(foveal, "attention", watched)
    return names


@pytest.mark.parametrize("padding", ["none", "left", "right", "gaps"])
@pytest.mark.parametrize("name", ["gemma2", "llama4_text"])
def test_windows_and_chunks_build_no_matrix(name, padding, options_of_calls):
    pair(name)[1](**batch(padding))
    assert options_of_calls and "mask" not in options_of_calls


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens"])
def test_each_packed_document_is_as_if_alone(name, told_by, options_of_calls):
    eager, model = pair(name)
    documents = batch("none")["input_ids"][:1].split([2, 13, 9], dim=1)
    inputs = {"position_ids": torch.cat([torch.arange(each.shape[1]) for each in documents])[None]}
    if told_by == "cu_seq_lens":  # With a cache, transformers doesn't look for documents itself.
        inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 2, 15, 24]))
    logits = model(torch.cat(documents, dim=1), **inputs, use_cache=told_by == "cu_seq_lens").logits
    assert_same(logits, torch.cat([eager(each).logits for each in documents], dim=1))
    assert "key_ranges" in options_of_calls and "mask" not in options_of_calls


@pytest.mark.parametrize("use_cache", [False, True])
def test_the_last_queries_of_packed_documents(use_cache):
    eager, model = pair("gemma4_text")
    documents = batch("none")["input_ids"][:1].split([13, 9, 2], dim=1)
    inputs = {"position_ids": torch.cat([torch.arange(each.shape[1]) for each in documents])[None]}
    inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 13, 22, 24]))
    logits = model(torch.cat(documents, dim=1), **inputs, use_cache=use_cache, logits_to_keep=3).logits
    assert_same(logits, torch.cat([eager(each).logits for each in documents], dim=1)[:, -3:])


@pytest.mark.parametrize("padding", ["none", "left", "gaps"])
def test_gemma3_with_an_image(transformers, padding, options_of_calls):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"head_dim": 16, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=SMALL | text,
        vision_config=vision | {"image_size": 12, "patch_size": 4},
        mm_tokens_per_image=9,
        image_token_index=2,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.multi_modal_projector.mm_input_projection_weight.normal_()
    inputs, logits = batch(padding), []
    inputs["input_ids"][0, 11:20] = 2
    inputs |= {"token_type_ids": (inputs["input_ids"] == 2).long(), "pixel_values": torch.randn(1, 3, 12, 12)}
    for implementation in ("eager", "foveal"):
        model.set_attn_implementation(implementation)
        logits.append(model(**inputs).logits[inputs["attention_mask"].bool()])
    assert_same(*logits)
    assert "key_ranges" in options_of_calls and "mask" not in options_of_calls


@pytest.mark.parametrize("padding", ["none", "both", "gaps"])
def test_t5s_position_bias(transformers, padding):
    config = transformers.T5Config(vocab_size=97, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4)
    inputs, logits = batch(padding), []
    for implementation in ("eager", "foveal"):
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=implementation)
        logits.append(model.eval()(**inputs, decoder_input_ids=inputs["input_ids"][:, :7]).logits)
    assert_same(*logits)


@pytest.mark.parametrize("shape", [(3, 4, PROMPT, PROMPT), (1, 1, PROMPT, PROMPT), (3, 1, 1, PROMPT)])
def test_a_ready_made_mask(shape):
    bias = torch.randn(shape).masked_fill(torch.rand(shape) < 0.4, torch.finfo(torch.float32).min)
    assert_same(*(model(batch("none")["input_ids"], bias).logits for model in pair("llama")))


def test_a_mask_function_with_gaps(transformers):
    def logits(model):
        inputs, embeddings = batch("left"), torch.zeros(3, PROMPT, 64)
        mask = transformers.masking_utils.create_causal_mask(
            model.config, embeddings, inputs["attention_mask"], None, and_mask_function=is_even_distance
        )
        return model(inputs["input_ids"], mask).logits[inputs["attention_mask"].bool()]

    def is_even_distance(request, head, query, key):
        return (query - key) % 2 == 0

    assert_same(*map(logits, pair("llama")))


def test_a_model_that_edits_its_mask_gets_eagers(transformers):
    def logits(model):
        mask = transformers.masking_utils.create_causal_mask(
            model.config, torch.zeros(3, PROMPT, 64), None, None
        )
        assert torch.equal(mask[:, :, -2:, :] == 0, torch.ones(3, 1, PROMPT, PROMPT).tril()[:, :, -2:] == 1)
        mask[..., :5] = 0
        return model(batch("none")["input_ids"], mask).logits

    assert_same(*map(logits, pair("llama")))


def test_deepseek_v4_selects_and_attends_to_lists(options_of_calls, monkeypatch):
    lists, attend = [], foveal.sparse_attention
    monkeypatch.setattr(
        foveal, "sparse_attention", lambda *a, **o: lists.append(o.get("extra_indices")) or attend(*a, **o)
    )
    pair("deepseek_v4")[1](**batch("left"))
    assert [each if each is None else each.shape[-1] for each in lists] == [None, 3, 3]
    assert not options_of_calls


def generated_in_a_batch(transformers, name):
    """What `generate_batch` gives, and the tokens of "eager"'s `generate`."""
    eager, model = pair(name)
    prompts = [batch("none")["input_ids"][row, :count].tolist() for row, count in enumerate((24, 3, 11))]
    generation = transformers.GenerationConfig(
        max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    sizes = transformers.ContinuousBatchingConfig(num_blocks=32, page_size=8, max_batch_tokens=16)
    results = model.generate_batch(prompts, generation, sizes, progress_bar=False)
    expected = [eager.generate(torch.tensor([each]), generation)[0, len(each) :].tolist() for each in prompts]
    return list(results.values()), expected


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen2_moe", "phimoe"])
def test_generate_batch_on_its_paged_cache(transformers, name, options_of_calls):
    results, expected = generated_in_a_batch(transformers, name)
    assert [each.generated_tokens for each in results] == expected
    assert "cu_seqlens_q" in options_of_calls


def test_generate_batch_refuses_a_layers_own_mask(transformers):
    results, _ = generated_in_a_batch(transformers, "doge")
    assert results
    assert all("own mask or bias" in each.error and not each.generated_tokens for each in results)


def test_learnt_queries_serve_a_whole_batch(transformers):
    config = transformers.Blip2QFormerConfig(
        hidden_size=32,
        encoder_hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model, results = transformers.Blip2QFormerModel(config).eval(), []
    inputs = {"query_embeds": torch.randn(1, 3, 32), "encoder_hidden_states": 9 * torch.randn(4, 15, 32)}
    for implementation in ("eager", "foveal"):
        model.set_attn_implementation(implementation)
        results.append(model(**inputs).last_hidden_state)
    assert_same(*results)


def test_fp32_on_a_gpu_names_its_remedy(transformers):
    with torch._subclasses.FakeTensorMode(), pytest.raises(TypeError, match=r"float32 on a GPU.*bfloat16"):
        rows = torch.empty(1, 2, 3, 16, device="cuda")
        transformers.AttentionInterface()["foveal"](torch.nn.Identity(), rows, rows, rows, None)
