"""Whether PyTorch records a call. Its tracers see only operators, and would miss a call of the extension."""

from __future__ import annotations

import sys
from typing import Any

# These stand for tensors even outside the mode that made them. Named, as PyTorch may not be installed.
_STAND_INS = frozenset({"FakeTensor", "FunctionalTensor"})


def is_traced(tensor: object) -> bool:
    """Whether a call on `tensor`, or on a list of tensors, is being recorded."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_compiling():
        return True
    if type(tensor) is not torch.Tensor:
        if isinstance(tensor, (list, tuple)) and tensor:
            tensor = tensor[0]
        if not isinstance(tensor, torch.Tensor):
            return False
        if type(tensor).__name__ in _STAND_INS:
            return True
    return is_watched(torch)


def is_watched(torch: Any) -> bool:
    """Whether `torch.jit.trace` or a dispatch mode, such as that of `make_fx`, follows this thread."""
    state = torch._C
    if state._len_torch_dispatch_stack() or state._is_tracing():
        return True
    if not state._is_torch_function_mode_enabled():  # Much quicker to ask than the next, which implies it.
        return False
    return bool(state._dispatch_tls_is_dispatch_key_included(state.DispatchKey.PreDispatch))
