"""Seeded property tests that draw shapes, layouts, forms and options together."""

import numpy as np
import pytest
from hypothesis import strategies as st
from support import (
    BF16,
    FORMATS,
    FP16,
    LATENT_FORMATS,
    MATRIX_KINDS,
    RANGE_KINDS,
    check,
    dense_case,
    for_all,
    relaid,
    sparse_case,
    types_of,
)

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
    out_type = None
    if arguments.get("e4m3_q"):  # Their result's type is the caller's choice, whatever the cache's.
        out_type = FP16 if arguments["data_seed"] % 2 else BF16
    for name in case.keys() & layouts.keys():
        if isinstance(case[name], np.ndarray) and case[name].size:
            case[name] = relaid(case[name], layouts[name])
    check(device, case, schedule=schedule, out_type=out_type)


def sparse_scales(draw, arguments):
    scales = one_of(None, 0.75, np.full(1, 1.25, np.float32), np.full((), 0.5, np.float32))
    options = {"e4m3": draw(one_of(False, False, True)), "e4m3_q": draw(one_of(False, False, True))}
    if options["e4m3"] and not arguments["kv_format"] and not arguments.get("extra_kv_format"):
        options["kv_scale"] = draw(scales)
    return options | {"q_scale": draw(scales) if options["e4m3_q"] else None}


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
    return arguments | sparse_scales(draw, arguments), layouts, draw(SCHEDULES)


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


def bounds(draw, requests, index_type):
    def for_each(values):
        return st.lists(values, min_size=requests, max_size=requests).map(
            lambda each: np.array(each, index_type)
        )

    return {
        "chunk": draw(maybe(one_of(1, 64, 100) | st.integers(2, 200))),
        "key_starts": draw(maybe(for_each(lengths_up_to(200)))),
        "causal_flags": draw(maybe(for_each(one_of(0, 1, 256)))),
    }


def masks_by_query(draw, arguments):
    """At least one of `seqlens_q`, the bounds, `key_ranges` and `mask`."""
    chosen = draw(st.sets(one_of("ranges", "matrix", "counts", "bounds"), min_size=1))
    options = {"poison_gaps": draw(one_of(False, False, True))}
    if "bounds" in chosen:
        options |= bounds(draw, len(arguments["keys"]), arguments["index_type"])
    if "counts" in chosen:
        queries = np.broadcast_to(arguments["queries"], len(arguments["keys"])).tolist()
        options["seqlens_q"] = np.array([draw(st.integers(-1, n)) for n in queries], arguments["index_type"])
    if "ranges" in chosen:
        options["ranges"] = draw(one_of(*RANGE_KINDS))
    if "matrix" in chosen:
        options |= {
            "matrix": draw(one_of(*MATRIX_KINDS)),
            "matrix_columns": draw(maybe(one_of(0, 1, 32, 33, 400) | st.integers(2, 200))),
            "matrix_per_head": draw(st.booleans()),
        }
        if options["matrix"] == "bias" and arguments["e4m3_q"]:
            options["matrix"] = "bias_in_fp32"
    return options


@st.composite
def dense_calls(draw, device, latent, masked):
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
    shapes = [kv_heads, (requests, kv_heads)]
    if kv_format is None and draw(one_of(False, False, True)):
        arguments["e4m3"] = True
        arguments |= {name: fp32_arrays(draw, shapes, 0.5, 1.25) for name in ("k_scale", "v_scale")}
    arguments["e4m3_q"] = draw(st.booleans() if "e4m3" in arguments else one_of(*[False] * 5, True))
    if arguments["e4m3_q"] or draw(one_of(False, False, False, True)):
        arguments["q_scale"] = fp32_arrays(draw, shapes, 0.5, 1.25)
    if masked:
        arguments |= masks_by_query(draw, arguments)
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
        "q_scale",
        "k_scale",
        "seqlens_q",
        "key_starts",
        "causal_flags",
        "key_ranges",
        "mask",
    ]
    layouts = dict.fromkeys(tensors, draw(ANY_LAYOUT)) | dict.fromkeys("kv", draw(cache_layout(kv_format)))
    return arguments, layouts, draw(SCHEDULES)


@seeds
@pytest.mark.parametrize("values", ["separate", "latent"])
def test_dense_attention(device, values, seed):
    def holds(drawn):
        check_drawn(device, dense_case, drawn)

    calls = dense_calls(device, values == "latent", masked=False)
    for_all(device, calls, holds, seed=seed, examples=examples(device))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("values", ["separate", "latent"])
def test_masks_with_every_other_option(device, values, seed):
    def holds(drawn):
        check_drawn(device, dense_case, drawn)

    calls = dense_calls(device, values == "latent", masked=True)
    for_all(device, calls, holds, seed=seed, examples=examples(device))
