"""Living in a process with other libraries: their tensors, streams, contexts and threads."""

import contextlib
import functools
import os
import subprocess
import sys

import numpy as np
import pytest

import foveal
from foveal import _core


def ones(torch, device, *shape):
    return torch.ones(*shape, dtype=torch.bfloat16, device=device)


def run_python(program, **environment):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def without_memory(torch, tensor):
    """As a sharded parameter is between its uses."""
    whole = torch.cat([tensor, tensor])
    part = whole[len(tensor) :]
    whole.untyped_storage().resize_(0)
    return part


def wrapped(torch, tensor):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise NotImplementedError

    return torch.Tensor._make_wrapper_subclass(
        Wrapper, tensor.shape, tensor.stride(), storage_offset=64, dtype=tensor.dtype, device=tensor.device
    )


UNUSUAL = {
    "negated": lambda torch, tensor: torch._neg_view(tensor),
    "without memory": without_memory,
    "lazy zeros": lambda torch, tensor: torch._efficientzerotensor(
        (2, *tensor.shape), dtype=tensor.dtype, device=tensor.device
    )[1],
    "wrapped": wrapped,
    "functional": lambda torch, tensor: torch._to_functional_tensor(tensor),
}


@pytest.mark.parametrize("name", ["q", "v", "seqlens_k", "out"])
@pytest.mark.parametrize("kind", UNUSUAL)
def test_a_tensor_whose_memory_is_not_its_value_is_refused(torch, device, kind, name):
    arguments = {key: ones(torch, device, 1, 2, 1, 64) for key in ("q", "k", "v", "out")}
    arguments["seqlens_k"] = torch.tensor([2], device=device)
    arguments[name] = UNUSUAL[kind](torch, arguments[name])
    with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
        foveal.attention(**arguments)


def test_a_slice_of_a_dtensor_is_refused():
    program = """import foveal, pytest, torch, torch.distributed as dist
from torch.distributed.tensor import DTensor, init_device_mesh
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
scores = DTensor.from_local(torch.ones(4, 8), init_device_mesh("cpu", (1,)))
pytest.raises(TypeError, foveal.top_k, scores[2:], 1).match("^scores: got a DTensor")
dist.destroy_process_group()"""
    pytest.importorskip("torch")
    run_python(program, GLOO_SOCKET_IFNAME="lo")


def test_a_tangent_is_not_dropped(torch, device):
    q = ones(torch, device, 1, 2, 1, 64)
    with torch.autograd.forward_ad.dual_level():
        assert (foveal.attention(q, q, q)[0] == 1).all()
        with pytest.raises(ValueError, match=r"^v: .* tangent"):
            foveal.attention(q, q, torch.autograd.forward_ad.make_dual(q, q))


@pytest.mark.parametrize("transform", ["vmap", "grad", "functionalize"])
def test_function_transforms_are_refused(torch, device, transform):
    q = ones(torch, device, 1, 2, 1, 64)
    with pytest.raises((TypeError, ValueError), match=r"^k: "):
        getattr(torch.func, transform)(lambda k: foveal.attention(q, k, q)[0].sum())(q)


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match=r"^scores: got a masked array"):
        foveal.top_k(np.ma.masked_array(np.float32([1, 2]), [False, True]), 1)


def writes(array):
    """For each written argument its name, a call that takes it, and a value for it."""
    q, slots, scores = array((1, 2, 1, 64), "float16"), array((1,), "int32"), array((2, 8), "float32")
    indices, index = array((1, 2, 2), "int32"), (q, q[:, :, 0], q[..., 0])
    rows = array((1, 1, 64), "float16")
    calls = [
        ("cache", functools.partial(foveal.write_cache, rows=rows, slots=slots), q),
        ("out", functools.partial(foveal.read_cache, q, slots), rows),
        ("out", functools.partial(foveal.attention, q, q, q), q),
        ("out", functools.partial(foveal.sparse_attention, q, q, indices), q),
        ("out", functools.partial(foveal.merge, q, array((1, 2, 1), "float32")), q[0]),
        ("out", functools.partial(foveal.top_k, scores, 2), indices[0]),
        ("out", functools.partial(foveal.index_scores, *index), array((1, 2, 2), "float32")),
        ("out", functools.partial(foveal.select_tokens, *index, 2), indices),
        ("workspace", functools.partial(foveal.attention, q, q, q), array((2**24,), "uint8")),
    ]
    return [
        (name, call, array(like.shape, str(like.dtype).removeprefix("torch."))) for name, call, like in calls
    ]


def test_writes_move_the_version_counter(torch, device):
    def array(shape, dtype):
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)

    for name, call, target in writes(array):
        call(**{name: target[:]})
        assert target._version > 0, call
    with torch.inference_mode():
        for name, call, target in writes(array):
            call(**{name: target})


def test_a_write_to_a_lazy_clone_spares_its_source(torch, device):
    source = ones(torch, device, 4, 64)
    clone = torch._lazy_clone(source)
    foveal.write_cache(clone, 2 * source, torch.arange(4, device=device))
    assert (source == 1).all() and (clone == 2).all()


class JaxLike:
    """Like JAX's arrays, it hands out its memory with no word that it must not change."""

    __module__ = "jaxlib._jax"

    def __init__(self, array):
        self.__dlpack_device__, self.array = array.__dlpack_device__, array

    def __dlpack__(self, **options):
        return self.array.__dlpack__()


def test_immutable_arrays_are_read_and_not_written():
    assert foveal.top_k(JaxLike(np.float32([1, 3, 2])), 1).tolist() == [1]
    for name, call, target in writes(np.zeros):
        with pytest.raises(ValueError, match=f"^{name}: got a read-only"):
            call(**{name: JaxLike(target)})


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy exports no copies")
def test_a_write_to_an_exported_copy_is_refused():
    class Copying:
        array = np.zeros(1, np.int32)
        __dlpack_device__ = array.__dlpack_device__
        __dlpack__ = functools.partial(array.__dlpack__, copy=True)

    with pytest.raises(ValueError, match=r"^out: got a read-only"):
        foveal.top_k(np.float32([1, 3, 2]), 1, out=Copying())


@pytest.mark.timeout(300, method="thread")
def test_jax_arrays(device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    try:
        place = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip(f"this JAX has no {device}")
    with jax.default_device(place):
        for name, call, target in writes(jax.numpy.zeros):
            with pytest.raises(ValueError, match=f"^{name}: got a read-only"):
                call(**{name: target})
        q = jax.numpy.ones((1, 2, 1, 64), "float16")
        out, _ = foveal.attention(q, q, 3 * q)
        assert isinstance(out, jax.Array) and (out == 3).all()


FORK = """import os, signal, numpy as np, torch
{before}
torch.set_num_threads(2)
torch.ones(2**22).sum()
def check(depth):
    if os.fork() == 0:
        signal.alarm(60)
        import foveal
        q = np.ones((8, 256, 4, 16), np.float32)
        right = np.allclose(foveal.attention(q, q, q)[0], 1) and foveal.devices()[0].processors == 2
        os._exit(0 if right and (depth == 0 or check(depth - 1)) else 1)
    return os.wait()[1] == 0
assert check(1)"""


@pytest.mark.parametrize("before", ["", "import foveal"], ids=["imported later", "imported before"])
def test_a_forked_child_runs_on_all_threads_after_pytorch_has_used_them(torch, before):
    run_python(FORK.format(before=before))


def test_without_a_gpu_the_reason_is_given():
    program = """import pytest, foveal._device
error = pytest.raises(RuntimeError, foveal._device.DeviceArray, (1,), "uint8", 0).value
print(error)"""
    message = run_python(program, CUDA_VISIBLE_DEVICES="")
    assert ("CUDA says: " if foveal.cuda_architectures() else "built without CUDA") in message
    if "driver version is insufficient" in message:
        assert "needs NVIDIA driver 5" in message
    assert bool(_core.why_no_gpu()) == all(device.kind == "cpu" for device in foveal.devices())


DELAY = 50_000_000  # Cycles.


class Foreign:
    """Another library's tensor, which is made on `stream`."""

    def __init__(self, torch, tensor, stream):
        self.torch, self.tensor, self.stream = torch, tensor, stream
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, **options):
        with self.torch.cuda.stream(self.stream):
            return self.tensor.__dlpack__(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("late", ["torch", "other"])
@pytest.mark.parametrize("first", ["torch", "other"])
@pytest.mark.parametrize("library", ["dlpack", "cupy"])
def test_tensors_of_two_libraries_are_ordered_against_the_calls_stream(torch, library, first, late):
    streams = {"torch": torch.cuda.Stream(), "other": torch.cuda.Stream()}
    values = {name: torch.zeros(1, 1, 64, device="cuda") for name in streams}
    lses, out = torch.zeros(2, 1, 1, device="cuda"), torch.zeros(1, 1, 64, device="cuda")
    if library == "cupy":
        cupy = pytest.importorskip("cupy")
        other, scope = (
            cupy.from_dlpack(values["other"]),
            cupy.cuda.ExternalStream(streams["other"].cuda_stream),
        )
    else:
        other, scope = Foreign(torch, values["other"], streams["other"]), contextlib.nullcontext()
    parts = [values["torch"], other] if first == "torch" else [other, values["torch"]]

    for value in (2, 6):  # The first round's allocations wait for the device.
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[late]):
            torch.cuda._sleep(DELAY)
            values[late].fill_(value)
        with torch.cuda.stream(streams["torch"]), scope:
            foveal.merge(parts, lses, out=out)
            assert (out == value / 2).all()


CONTEXTS = """import ctypes, numpy as np, foveal
from foveal._device import DeviceArray
cuda = ctypes.CDLL("libcuda.so.1")
def current():
    context = ctypes.c_void_p()
    assert cuda.cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value
def has_primary(index):
    flags, active = ctypes.c_uint(), ctypes.c_int()
    assert cuda.cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active)) == 0
    return bool(active.value)
def attend(index):
    before = current()
    q = DeviceArray.from_numpy(np.ones((1, 300, 2, 128), np.float16), index)
    assert (foveal.attention(q, q, q)[0].numpy() == 1).all()
    assert current() == before
assert cuda.cuInit(0) == 0
own = ctypes.c_void_p()
assert cuda.cuCtxCreate_v2(ctypes.byref(own), 0, 0) == 0
attend(0)
assert not has_primary(0)
assert cuda.cuCtxSetCurrent(None) == 0
last = foveal.devices()[-1].index
attend(last)
assert current() is None and has_primary(0) == (last == 0)"""


@pytest.mark.gpu
@pytest.mark.timeout(300, method="thread")
def test_a_call_keeps_the_threads_context_and_makes_none_elsewhere():
    run_python(CONTEXTS)
