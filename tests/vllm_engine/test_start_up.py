"""What the plugin does to a vLLM that doesn't choose it, and what it refuses."""

import pickle
import subprocess
import sys
import types

import pytest
import tiny_models
from vllm.config import AttentionConfig
from vllm.plugins import load_general_plugins

import foveal.integrations.vllm

UNPICKLE = """
import pickle, sys
import offline
assert pickle.load(sys.stdin.buffer).backend.name == "FOVEAL"
print(*sorted(name.split(".")[-1] for name in sys.modules if name.startswith("foveal.integrations.vllm.")))
print(any(name.startswith(("vllm.models.", "vllm.model_executor.models.deepseek")) for name in sys.modules))
"""


def test_the_choice_reaches_a_spawned_process_and_registering_loads_no_back_end():
    load_general_plugins()
    chosen = pickle.dumps(AttentionConfig(backend="FOVEAL"))
    done = subprocess.run([sys.executable, "-c", UNPICKLE], input=chosen, stdout=subprocess.PIPE, check=True)
    assert done.stdout.decode().splitlines()[-2:] == ["_patches _support", "False"]


def test_an_engine_that_chose_otherwise_gets_vllms_own_after_one_that_chose_foveal(engine, tmp_path):
    tiny_models.save("deepseek_v32", tmp_path)
    with pytest.raises(ValueError, match="FOVEAL can't serve this model: kv_cache_dtype not supported"):
        engine(tmp_path, kv_cache_dtype="fp8_e5m2")
    with pytest.raises(NotImplementedError, match="Sparse Attention is not supported on CPU"):
        engine(tmp_path, attention_backend=None)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"attention_config": {"indexer_kv_dtype": "mxfp4"}}, "indexer_kv_dtype=mxfp4"),
        ({"attention_config": {"use_prefill_query_quantization": True}}, "use_prefill_query_quantization"),
        ({"hf_overrides": {"index_head_dim": 64}}, "an indexer with heads of 64"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(engine, tmp_path, options, reason):
    tiny_models.save("deepseek_v32", tmp_path)
    with pytest.raises(ValueError, match=f"FOVEAL can't serve {reason}"):
        engine(tmp_path, **options)


def test_a_model_that_ignores_the_choice_is_refused(engine, tmp_path, monkeypatch):
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    tiny_models.save("llama", tmp_path)
    monkeypatch.setattr(
        "vllm.model_executor.layers.attention.Attention.get_attn_backend", lambda self: CPUAttentionBackend
    )
    with pytest.raises(ValueError, match="LlamaForCausalLM, which insists on CPU_ATTN"):
        engine(tmp_path)


def test_another_version_of_vllm_is_refused(engine, tmp_path, monkeypatch):
    tiny_models.save("llama", tmp_path)
    monkeypatch.setattr("vllm.__version__", "0.37.1")
    with pytest.raises(ValueError, match=r"vLLM 0\.37\.1: it knows the interfaces of vLLM 0\.36 only"):
        engine(tmp_path)


def test_a_function_that_has_changed_is_not_patched():
    from foveal.integrations.vllm._patches import _wrap

    module = types.ModuleType("layers")
    module.select = original = lambda config, backend: None
    with pytest.raises(RuntimeError, match=r"layers\.select to take \('backend',\); found \('config',\)"):
        _wrap(module, "select", ("backend",), print)
    assert module.select is original


def test_a_vllm_without_the_hooks_still_starts(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    monkeypatch.delitem(sys.modules, "foveal.integrations.vllm._patches", raising=False)
    monkeypatch.delattr(foveal.integrations.vllm, "_patches", raising=False)
    foveal.integrations.vllm.register()
    assert "can't take the attention back end FOVEAL" in caplog.text
