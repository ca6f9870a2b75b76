"""What Foveal computes, written out in NumPy and float64. It shares no code with the kernels.

Each function takes the arguments of the operation of the same name, as NumPy arrays or as PyTorch tensors on
any device, and returns NumPy arrays. Arguments are not validated, and those that only say how or where to
compute (`splits`, `plan`, `out` and so on) are ignored.
"""

from foveal.reference._accuracy import Accuracy, accuracy
from foveal.reference._arrays import to_numpy
from foveal.reference._attention import attention, merge, sparse_attention
from foveal.reference._cache import read_cache
from foveal.reference._cache_writer import write_cache
from foveal.reference._dropout import dropout_mask
from foveal.reference._selection import index_scores, select_tokens, top_k

__all__ = [
    "Accuracy",
    "accuracy",
    "attention",
    "dropout_mask",
    "index_scores",
    "merge",
    "read_cache",
    "select_tokens",
    "sparse_attention",
    "to_numpy",
    "top_k",
    "write_cache",
]
