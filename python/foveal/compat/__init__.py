"""Other libraries' interfaces on PyTorch tensors: FlashMLA, FlashAttention 2 and 3, and DeepGEMM."""
