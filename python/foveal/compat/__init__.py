"""Other libraries' interfaces on PyTorch tensors: `flash_mla`, `flash_attn` and `deep_gemm`."""
