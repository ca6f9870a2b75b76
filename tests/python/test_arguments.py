"""The extension module binds a call's arguments as the function's signature says."""

import inspect

import numpy as np
import pytest
from support import assert_same_bits, dense_case, index_case, ints, normal, sparse_case

import foveal

RNG = np.random.default_rng(0)
CACHE = {"cache": normal(RNG, (9, 64)), "slots": ints([1, 7])}
CALLS = {
    foveal.attention: dense_case(),
    foveal.sparse_attention: sparse_case(),
    foveal.merge: {"outs": normal(RNG, (3, 4, 64)), "lses": normal(RNG, (3, 4), np.float32)},
    foveal.write_cache: CACHE | {"rows": normal(RNG, (2, 64))},
    foveal.read_cache: CACHE,
    foveal.index_scores: index_case(),
    foveal.top_k: {"scores": normal(RNG, (2, 50), np.float32), "count": 7},
    foveal.select_tokens: index_case(count=16),
}
every_operation = pytest.mark.parametrize("operation", CALLS, ids=lambda operation: operation.__name__)


@every_operation
def test_positions_keywords_and_defaults_are_the_signatures(operation):
    bound = inspect.signature(operation).bind(**CALLS[operation])
    bound.apply_defaults()
    spelled_out, short = operation(*bound.args, **bound.kwargs), operation(**CALLS[operation])
    if short is not None:
        assert_same_bits(*(each if isinstance(each, tuple) else (each,) for each in (spelled_out, short)))


@every_operation
def test_no_argument_is_swallowed(operation):
    bound = inspect.signature(operation).bind(**CALLS[operation])
    args, kwargs, first = bound.args, bound.kwargs, next(iter(bound.arguments))
    for message, call in {
        "unexpected keyword argument 'casual'": lambda: operation(*args, **kwargs, casual=None),
        "positional arguments": lambda: operation(*args, None, **kwargs),
        f"multiple values for argument '{first}'": lambda: operation(*args, **kwargs, **{first: args[0]}),
        "missing required argument": lambda: operation(args[0]),
    }.items():
        with pytest.raises(TypeError, match=message):
            call()
