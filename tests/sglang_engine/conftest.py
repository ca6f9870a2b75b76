"""These tests need SGLang, which `.ci/check-engine sglang` installs. It stays off the network."""

import os

os.environ |= {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",
    "DO_NOT_TRACK": "1",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # The one in Rust is built for another PyTorch.
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",  # OpenMP's threads don't survive a fork.
}

import torch

# Where SGLang sees a GPU it needs its compiled kernels, which are built for another PyTorch.
torch.cuda.is_available = lambda: False
