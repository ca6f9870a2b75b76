"""Foveal as an attention back end of SGLang: `sglang serve --model-path MODEL --attention-backend foveal`."""

from __future__ import annotations

from typing import Any

NAME = "foveal"


def register() -> None:
    """SGLang's entry point. It adds the name; the back end is loaded only when an engine chooses it."""
    from sglang.srt.arg_groups import choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    choices.add_attention_backend_choices([NAME])
    choices.add_chunked_prefix_cache_attention_backend(NAME)
    register_attention_backend(NAME)(_make_backend)


def _make_backend(runner: Any) -> Any:
    from foveal.integrations.sglang import _support

    _support.require_known_sglang()  # Before anything else of it is imported.
    _support.check(runner)
    from foveal.integrations.sglang._dense import DenseBackend
    from foveal.integrations.sglang._latent import LatentBackend
    from foveal.integrations.sglang._sparse import SparseBackend

    if runner.spec_algorithm.is_speculative():
        from foveal.integrations.sglang._drafts import offer_to_drafts

        offer_to_drafts(_make_backend)
    if _support.is_sparse(runner):
        return SparseBackend(runner)
    return LatentBackend(runner) if runner.use_mla_backend else DenseBackend(runner)
