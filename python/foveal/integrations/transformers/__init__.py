"""Importing this module makes `attn_implementation="foveal"` available in Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from foveal.integrations.transformers import _compressed, _dense, _describe, _models, _sparse
from foveal.integrations.transformers._arguments import NAME

__all__: list[str] = []

AttentionInterface.register(NAME, _dense.attend)
AttentionMaskInterface.register(NAME, _describe.describe_mask)
_sparse.divert_layers()
_compressed.divert_layers()
_models.check_new_models()
_models.ask_for_matrices()
_models.allow_continuous_batching()
