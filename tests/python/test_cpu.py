"""What is particular to the CPU: instruction sets, its blocking, long fp32 sums, forks and Ctrl-C."""

import os
import subprocess
import sys
from pathlib import Path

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
    for heads in (4, 20):
        check("cpu", sparse_case(dtype=dtype, heads=heads, kv_format=kv_format))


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


LEVELS = {
    "baseline": ("SSSE3", "ssse3"),
    "avx2": ("AVX2", "avx2"),
    "avx512": ("AVX-512", "avx512vl"),
    "avx512bf16": ("AVX-512 BF16", "avx512_bf16"),
    "amx": ("AMX", "amx_bf16"),
}
SHOW = ["-c", "import foveal; print(foveal.devices()[0].architecture)"]


def require_level(level):
    if LEVELS[level][1] not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this CPU has no {LEVELS[level][0]}")


@pytest.mark.parametrize("level", list(LEVELS)[:-1])
def test_with_a_lower_instruction_set(level):
    require_level(level)
    done = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "routines", FOVEAL_CPU=level
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("level", LEVELS)
def test_the_instruction_set_can_be_capped(level):
    require_level(level)
    assert python(*SHOW, FOVEAL_CPU=level).stdout == LEVELS[level][0] + "\n"


def test_an_instruction_set_is_only_a_cap_but_must_exist():
    assert python(*SHOW, FOVEAL_CPU="amx").stdout == python(*SHOW, FOVEAL_CPU="").stdout != ""
    assert 'ValueError: FOVEAL_CPU: got "mmx"; expected' in python(*SHOW, FOVEAL_CPU="mmx").stderr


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


@pytest.mark.parametrize("threads", ["1", "2"])
def test_ctrl_c_stops_a_long_call_within_a_second(threads):
    """Each call would take minutes. With two threads, either may get the first call's only tile."""
    script = """
import os, signal, threading, time, ml_dtypes, numpy as np, foveal

def rows(*shape, value=1.0):
    return np.broadcast_to(np.full(shape[-1], value, ml_dtypes.bfloat16), shape)

long, huge = rows(1, 1 << 30, 1, 128), rows(1, 1 << 13, 1, 128, value=3e38)
weights = np.broadcast_to(np.float32(1), (1 << 12, 64))
signal.signal(signal.SIGINT, signal.default_int_handler)
for call in (
    lambda: foveal.attention(rows(1, 1, 128, 128), long, long, splits=1),
    lambda: foveal.attention(rows(1, 1, 128, 128), long, long),
    lambda: foveal.attention(rows(1, 1 << 10, 128, 128, value=3e38), huge, huge),
    lambda: foveal.select_tokens(rows(1 << 12, 64, 128), rows(1 << 22, 128), weights, 16),
):
    sent = []
    threading.Timer(0.3, lambda: (sent.append(time.monotonic()), os.kill(os.getpid(), signal.SIGINT))).start()
    try:
        call()
    except KeyboardInterrupt:
        print(time.monotonic() - sent[0])
    assert (foveal.attention(rows(2, 64, 16, 32), rows(2, 64, 1, 32), rows(2, 64, 1, 32))[0] == 1).all()
"""
    done = python("-c", script, OMP_NUM_THREADS=threads)
    assert done.returncode == 0, done.stderr
    delays = [float(line) for line in done.stdout.split()]
    assert len(delays) == 4
    assert max(delays) < 1
