"""What is particular to the CPU: instruction sets, its blocking, long fp32 sums and forked processes."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    FP16,
    FP32,
    LATENT_FORMATS,
    assert_exactly,
    check,
    dense_case,
    index_case,
    sparse_case,
)

import foveal
from foveal import reference


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=100,
        check=False,
    )


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("dim", [48, 171])
def test_routines_for_every_shape_of_panel(dtype, dim):
    for heads in (1, 2, 3, 5, 8, 9, 16, 20, 37):
        shape = {"dtype": dtype, "heads": 2 * heads, "kv_heads": 2, "dim": dim, "keys": [131, 7]}
        check("cpu", dense_case(queries=1, **shape))
        slopes = np.linspace(0, 0.5, 2 * heads, dtype=FP32)
        check("cpu", dense_case(queries=2, window=(90, 0), softcap=3.0, alibi_slopes=slopes, **shape))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("kv_format", LATENT_FORMATS)
def test_routines_for_packed_rows(dtype, kv_format):
    check("cpu", sparse_case(dtype=dtype, heads=4, kv_format=kv_format))


@pytest.mark.parametrize("dtype", [BF16, FP16, E4M3], ids=str)
def test_routines_read_every_code(dtype):
    codes = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).reshape(-1, 256)
    rows = foveal.read_cache(codes, np.arange(len(codes)), dtype=FP32)
    np.testing.assert_array_equal(rows, codes.astype(FP32))


@pytest.mark.parametrize("heads", [3, 8, 40])
def test_routines_for_choosing_tokens(heads):
    case = index_case(heads=heads, keys=[5000, 70], whole_numbers=True)
    assert_exactly(foveal.index_scores(**case), reference.index_scores(**case))
    assert_exactly(foveal.select_tokens(**case, count=100), reference.select_tokens(**case, count=100))


@pytest.mark.parametrize("level", ["baseline", "avx2"])
def test_with_a_lower_instruction_set(level):
    done = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "routines", FOVEAL_CPU=level
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has several instruction sets")
def test_the_instruction_set_can_be_capped():
    show = ["-c", "import foveal; print(foveal.devices()[0].architecture)"]
    assert python(*show, FOVEAL_CPU="baseline").stdout == "SSSE3\n"
    assert python(*show, FOVEAL_CPU="avx2").stdout in ("AVX2\n", "SSSE3\n")
    assert 'ValueError: FOVEAL_CPU: got "mmx"; expected' in python(*show, FOVEAL_CPU="mmx").stderr


@pytest.mark.parametrize(("heads", "splits"), [(4, 1), (16, 1), (4, 1024)])
@pytest.mark.parametrize("lead", [0, 19, 21.5])
def test_tiny_weights_behind_a_huge_one_still_count(heads, splits, lead):
    keys = 131072
    k = np.zeros((1, keys, 1, 16), FP32)
    k[0, 0, 0, 0] = lead
    v = np.full_like(k, 0.1)
    v[0, 0] = 0.07
    out, lse = foveal.attention(np.ones((1, 1, heads, 16), FP32), k, v, scale=1.0, splits=splits)
    total = np.exp(lead) + keys - 1
    np.testing.assert_allclose(out, (0.07 * np.exp(lead) + 0.1 * (keys - 1)) / total, rtol=1e-5)
    np.testing.assert_allclose(lse, np.log(total), atol=1e-5, rtol=0)


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    script = """
import os, signal, numpy as np, foveal
q = np.ones((8, 256, 4, 16), np.float32)
foveal.attention(q, q, q)
if os.fork() == 0:
    signal.alarm(30)
    os._exit(0 if np.allclose(foveal.attention(q, q, q)[0], 1) else 1)
print(os.wait()[1])
"""
    assert python("-c", script, OMP_NUM_THREADS="2").stdout == "0\n"
