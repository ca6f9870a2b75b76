"""Importing this module makes `attn_implementation="foveal"` available in Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from foveal.integrations.transformers import _dense, _mask, _sparse

__all__: list[str] = []

_NAME = "foveal"

AttentionInterface.register(_NAME, _dense.attend)
AttentionMaskInterface.register(_NAME, _mask.describe_mask)
_sparse.divert_layers(_NAME)
