"""The dropout mask: Philox4x32-10 (Salmon et al., 2011) of a probability's logical coordinates."""

from collections.abc import Sequence

import numpy as np

from foveal.reference._arrays import Array, Tensor, to_numpy

_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Array], key: int) -> Array:
    """Four random words, along a new last axis, for each counter of four words."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word).astype(np.uint64) for word in counter))
    for step in range(10):
        low_key = np.uint64((key + step * 0x9E3779B9) & _WORD)
        high_key = np.uint64(((key >> 32) + step * 0xBB67AE85) & _WORD)
        from_a, from_c = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (
            (from_c >> np.uint64(32)) ^ b ^ low_key,
            from_c & np.uint64(_WORD),
            (from_a >> np.uint64(32)) ^ d ^ high_key,
            from_a & np.uint64(_WORD),
        )
    return np.stack([a, b, c, d], axis=-1)


def _coordinates(axis: int | range) -> Array:
    return np.arange(axis.start, axis.stop, axis.step) if isinstance(axis, range) else np.arange(axis)


def dropout_mask(
    dropout: float,
    seed: Tensor,
    *,
    requests: int | range,
    heads: int | range,
    queries: int | range,
    keys: int | range,
    like: Tensor = None,
) -> Array:
    """`[requests, heads, queries, keys]`, True where a probability is kept.

    Key `j` takes word `j % 4` of the block for the counter `(j // 4, query, head, request)`, and is kept if
    that word is at least `dropout * 2 ** 32`, rounded down.
    """
    del like
    key = _coordinates(keys)
    quads, quad_of_key = np.unique(key // 4, return_inverse=True)
    counter = np.ix_(_coordinates(requests), _coordinates(heads), _coordinates(queries), quads)[::-1]
    number = seed if isinstance(seed, int) else int(to_numpy(seed).item())
    kept = philox(counter, number % 2**64) >= int(dropout * 2**32)
    return np.asarray(kept[..., quad_of_key, key % 4])
