"""The binding's ways into a tensor: PyTorch's two, and DLPack's."""

import gc
import sys
import weakref

import numpy as np
import pytest

import foveal


class Legacy:
    """A library from before DLPack 1.0, which brings its own `from_dlpack`."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return Legacy

    @staticmethod
    def from_dlpack(array):
        return Legacy(np.from_dlpack(array))


def test_results_come_back_through_the_librarys_own_import():
    indices = foveal.top_k(Legacy(np.arange(5, dtype=np.float32)), 2)
    gc.collect()
    assert isinstance(indices, Legacy)
    assert indices.array.tolist() == [3, 4]


@pytest.mark.parametrize("missing", ["exchange", "allocator"])
def test_pytorch_without_its_short_cuts(device, torch, monkeypatch, missing):
    if missing == "exchange":
        monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    else:
        monkeypatch.setattr(torch._C._dynamo.guards, f"_empty_strided_{device}", None)

    class Unseen(torch.Tensor):
        """The binding looks for the short cuts once for each type."""

    q = torch.zeros(1, 1, 2, 64, dtype=torch.bfloat16, device=device).as_subclass(Unseen)
    kv = torch.arange(5, dtype=q.dtype, device=device).repeat_interleave(64).view(1, 5, 1, 64)
    out, lse = foveal.attention(q, kv, kv, split_size=2)
    assert out.device == q.device and out.dtype == q.dtype
    assert (out == 2).all()
    assert lse.flatten().tolist() == pytest.approx([np.log(5)] * 2)


@pytest.mark.parametrize("wrap", [lambda array: array, Legacy], ids=["numpy", "dlpack"])
def test_calls_hold_no_reference_afterwards(wrap):
    kv = np.ones((1, 5, 1, 8), np.float32)
    before = sys.getrefcount(kv)
    plan = foveal.plan(wrap(kv), wrap(kv))
    out, _ = foveal.attention(wrap(kv), wrap(kv), plan=plan)
    with pytest.raises(ValueError, match="splits"):
        foveal.attention(wrap(kv), wrap(kv), splits=0)
    held = [weakref.ref(out), weakref.ref(plan._memory)]
    del out, plan
    gc.collect()
    assert sys.getrefcount(kv) == before
    assert [reference() for reference in held] == [None, None]
