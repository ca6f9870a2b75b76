"""Exchanges between ranks that stay in step: if a call raises on one rank, it raises on all.

Before each exchange, and at the end of a call, every rank says what it is about to do or why it can't.
Otherwise a rank that catches its error and goes on would have its next call paired with the others' last.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Group = dist.ProcessGroup | None

_NOTE_BYTES = 512
_ERRORS = {error.__name__: error for error in (ValueError, TypeError, RuntimeError)}


class _KnownToAll(Exception):
    """Carries an error past the handler that would tell the other ranks."""


def in_step(function: _Function) -> _Function:
    """For a function that takes `q` and `group`, and reaches the other ranks through `gather` alone."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        q, group = args[0] if args else kwargs.get("q"), kwargs.get("group")
        try:
            result = function(*args, **kwargs)
            _agree("the end of the call", q, group)
            return result
        except _KnownToAll as known:
            raise known.args[0] from None
        except Exception as error:
            kind = next((name for name, each in _ERRORS.items() if isinstance(error, each)), "RuntimeError")
            with contextlib.suppress(_KnownToAll):
                _share(f"{kind}: {error}", q, group)
            raise

    return cast("_Function", call)


def gather(group: _Group, **tensors: Tensor) -> list[Tensor]:
    """Of each tensor, every rank's along a new first axis."""
    note = ", ".join(f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items())
    _agree(note, next(iter(tensors.values())), group)
    return [_gather(tensor, group) for tensor in tensors.values()]


def _gather(tensor: Tensor, group: _Group) -> Tensor:
    gathered = tensor.new_empty((dist.get_world_size(group), *tensor.shape))
    source = tensor.contiguous().view(-1)
    try:
        dist.all_gather_into_tensor(gathered.view(-1), source, group)
    except RuntimeError as error:  # The group has failed, and would carry no note.
        raise _KnownToAll(error) from None
    return gathered


def _agree(note: str, like: object, group: _Group) -> None:
    notes = _share(note, like, group)
    for rank, other in enumerate(notes):
        kind, _, message = other.partition(": ")
        if kind in _ERRORS:
            raise _KnownToAll(_ERRORS[kind](f"{message} (on rank {rank})"))
    for rank, other in enumerate(notes):
        if other != notes[0]:
            difference = f"rank 0 came to {notes[0]}, and rank {rank} to {other}"
            raise _KnownToAll(ValueError(f"{difference}; expected the same calls and shapes on every rank"))


def _share(note: str, like: object, group: _Group) -> list[str]:
    """Every rank's note. A CUDA graph takes none: nothing raises when it is replayed."""
    if isinstance(like, Tensor) and like.is_cuda and torch.cuda.is_current_stream_capturing():
        return []
    own = torch.frombuffer(bytearray(note.encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES)), dtype=torch.uint8)
    if "cpu" not in dist.get_backend_config(group):
        own = own.to(like.device if isinstance(like, Tensor) and like.is_cuda else "cuda")
    return [bytes(row).decode(errors="replace").rstrip() for row in _gather(own, group).cpu().numpy()]
