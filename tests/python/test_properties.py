"""Seeded property tests that draw shapes, layouts, forms and options together."""

import numpy as np
import pytest
from hypothesis import strategies as st
from support import FORMATS, LATENT_FORMATS, check, dense_case, for_all, relaid, sparse_case, types_of

seeds = pytest.mark.parametrize("seed", range(4))


def examples(device):
    return 60 if device == "cpu" else 20


def one_of(*values):
    return st.sampled_from(values)


def maybe(strategy):
    return st.none() | strategy


def lengths_up_to(most):
    """Lengths near a multiple of a block of keys are the ones that go wrong."""
    edges = [length for length in (-1, 0, 1, 63, 64, 65, 127, 128, 129, 256, 257) if length <= most]
    return st.sampled_from([most, *edges]) | st.integers(0, most)


def common_options(device):
    return {
        "dtype": st.sampled_from(types_of(device)),
        "index_type": one_of(np.int32, np.int64),
        "with_sink": st.booleans(),
        "splits": maybe(one_of(1, 2, 3, 17)),
        "batch_invariant": one_of(False, False, True),
        "data_seed": st.integers(0, 1000),
    }


ANY_LAYOUT = one_of("contiguous", "contiguous", "head_major", "padded_rows", "odd_rows", "strided_last")
# Odd layouts and sizes are drawn less often: on a GPU they all take the same kernel.
PAGE_LAYOUT = one_of(*["contiguous", "padded_pages"] * 4, "odd_pages")
ROW_LAYOUT = PAGE_LAYOUT | one_of(*["head_major", "padded_rows"] * 4, "odd_rows")
SCHEDULES = maybe(one_of("auto", "grid", "persistent", "per_head"))


def cache_layout(kv_format):
    return PAGE_LAYOUT if kv_format and FORMATS[kv_format].bytes_first else ROW_LAYOUT


def check_drawn(device, builder, drawn):
    arguments, layouts, schedule = drawn
    case = builder(**arguments)
    for name in case.keys() & layouts.keys():
        if isinstance(case[name], np.ndarray) and case[name].size:
            case[name] = relaid(case[name], layouts[name])
    check(device, case, schedule=schedule)


@st.composite
def sparse_calls(draw, device):
    arguments = draw(st.fixed_dictionaries(common_options(device)))
    dim = draw(one_of(*[576, 512] * 6, 64, 130, 9))
    formats = one_of(None, *(name for name in LATENT_FORMATS if FORMATS[name].width == dim))
    tokens = draw(one_of((2,), (1,), (5,), (2, 3), (3, 1)))
    arguments |= {
        "dim": dim,
        "tokens": tokens,
        "heads": draw(one_of(16, 64, 128) | st.integers(1, 70)),
        "invalid": draw(one_of(0.1, 0, 0.6, 0.99)),
        "value_dim": draw(one_of(*[None] * 8, dim, dim // 2)),
        "scale": draw(one_of(None, None, 0.02, -0.03)),
    }
    layouts = {"q": draw(ANY_LAYOUT)}
    for prefix in ["", "extra_"][: draw(st.integers(1, 2))]:
        count, kv_format = draw(one_of(200, 64, 129) | st.integers(0, 400)), draw(formats)
        size = int(np.prod(tokens))
        arguments |= {
            f"{prefix}count": count,
            f"{prefix}kv_format": kv_format,
            f"{prefix}page_size": draw(one_of(64, 1, 2, 7, 256)),
            f"{prefix}lengths": draw(maybe(st.lists(lengths_up_to(count), min_size=size, max_size=size))),
        }
        layouts |= {
            f"{prefix}kv": draw(cache_layout(kv_format)),
            f"{prefix}indices": draw(ANY_LAYOUT),
            f"{prefix}lengths": draw(ANY_LAYOUT),
        }
    return arguments, layouts, draw(SCHEDULES)


@seeds
def test_sparse_attention(device, seed):
    def holds(drawn):
        check_drawn(device, sparse_case, drawn)

    for_all(device, sparse_calls(device), holds, seed=seed, examples=examples(device))


def fp32_arrays(draw, shapes, low, high):
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    return rng.uniform(low, high, draw(st.sampled_from(shapes))).astype(np.float32)


def batches(draw, most_queries):
    layout = draw(one_of("paged", "paged", "padded", "ragged", "full"))
    keys = draw(st.lists(lengths_up_to(330) | st.integers(100, 330), min_size=1, max_size=4))
    if layout in ("ragged", "full"):
        keys = [max(keys[0] if layout == "full" else length, 0) for length in keys]
    counts = st.integers(1, 4) | st.integers(1, most_queries)
    queries = draw(counts | st.lists(counts | st.just(0), min_size=len(keys), max_size=len(keys)))
    return {
        "layout": layout,
        "keys": keys,
        "queries": queries,
        "page_size": draw(one_of(16, 64, 1, 2, 5, 128)),
    }


def masks_and_scores(draw, requests, heads):
    side = maybe(one_of(-1, 0, 1, 63, 64) | st.integers(0, 200))
    positions = st.integers(-20, 300)
    each_position = st.lists(positions, min_size=requests, max_size=requests).map(np.array)
    options = {
        "causal": draw(st.booleans()),
        "window": draw(maybe(st.tuples(side, side))),
        "q_offset": draw(maybe(positions | each_position)) if draw(st.booleans()) else None,
    }
    if draw(st.booleans()):
        options |= {
            "softcap": draw(one_of(None, 3.0, 30.0)),
            "dropout": draw(one_of(0.0, 0.0, 0.3)),
            "seed": draw(one_of(0, 2**40 + 3)),
            "alibi_slopes": fp32_arrays(draw, [heads, (requests, heads)], 0, 0.1)
            if draw(st.booleans())
            else None,
        }
    return options


@st.composite
def dense_calls(draw, device, latent):
    arguments = draw(st.fixed_dictionaries(common_options(device))) | batches(draw, 6 if latent else 90)
    requests, kv_format = len(arguments["keys"]), None
    if latent:
        kv_heads, group = draw(one_of(1, 1, 2)), draw(one_of(16, 8, 64, 5))
        arguments |= {"latent": True, "dim": draw(one_of(*[576, 512] * 4, 88))}
        kv_format = draw(maybe(one_of(*LATENT_FORMATS)))
        if kv_format is not None and FORMATS[kv_format].bytes_first:
            kv_heads, arguments["layout"] = 1, "paged"
    else:
        kv_heads, group = draw(one_of(2, 1, 3)), draw(one_of(4, 1, 2, 3))
        sizes = one_of(*[(128, 128), (64, 64), (192, 128), (256, 256)] * 2, (72, 40), (17, 5))
        arguments["dim"], arguments["v_dim"] = draw(sizes)
    arguments |= {"heads": kv_heads * group, "kv_heads": kv_heads, "kv_format": kv_format}
    arguments |= masks_and_scores(draw, requests, kv_heads * group)
    if kv_format is None and draw(one_of(False, False, True)):
        shapes = [kv_heads, (requests, kv_heads)]
        arguments["e4m3"] = True
        arguments |= {name: fp32_arrays(draw, shapes, 0.5, 1.25) for name in ("k_scale", "v_scale")}
    if arguments["splits"] is None:
        arguments["split_size"] = draw(maybe(one_of(64, 100, 7)))
    tensors = [
        "q",
        "page_table",
        "seqlens_k",
        "cu_seqlens_q",
        "cu_seqlens_k",
        "alibi_slopes",
        "sink",
        "k_scale",
    ]
    layouts = dict.fromkeys(tensors, draw(ANY_LAYOUT)) | dict.fromkeys("kv", draw(cache_layout(kv_format)))
    return arguments, layouts, draw(SCHEDULES)


@seeds
@pytest.mark.parametrize("values", ["separate", "latent"])
def test_dense_attention(device, values, seed):
    def holds(drawn):
        check_drawn(device, dense_case, drawn)

    for_all(device, dense_calls(device, values == "latent"), holds, seed=seed, examples=examples(device))
