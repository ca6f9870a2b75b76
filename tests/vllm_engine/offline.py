"""Imported before vLLM: keeps it off the network and in one process."""

import os

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "USE_HUB_KERNELS": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")


def platform():
    """The entry point that plain_cpu-0.dist-info names. A GPU test's engine has vLLM's own platform."""
    return None if "ENGINE_ON_GPU" in os.environ else "cpu_platform.PlainCpu"
