"""FlashAttention's arguments, translated into one call of `foveal.attention`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import foveal
from foveal._step_plans import StepPlans
from foveal._torch_batches import dropout_seed
from foveal._tracing import is_traced
from foveal.compat._conventions import is_e4m3, refuse, require_axes

# These steer FlashAttention's kernels and leave its result alone.
_HINTS = frozenset({"scheduler_metadata", "pack_gqa", "sm_margin"})
# Features that a function may lack, with the value that switches each off. Any other keyword must be None.
_SWITCHED_OFF = {
    "cp_world_size": 1,
    "cp_rank": 0,
    "rel_bias_presheared": False,
}
_LONGEST_CHUNK = 1 << 30  # Of `foveal.attention`. Callers spell "no chunks" as a larger one too.
_INDEX_TYPES = (torch.int32, torch.int64)
# A step's layers get the same `scheduler_metadata`. An engine's buffer for it is too small to hold a plan.
_PLANS_BY_METADATA = WeakIdKeyDictionary()


def begin_step(lengths: Tensor) -> None:
    """Drops the earlier steps' plans, since an engine may fill the same buffer again."""
    if not is_traced(lengths):
        _PLANS_BY_METADATA.clear()


def refuse_unknown(function: str, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        is_off = value is None or (isinstance(value, int) and value == _SWITCHED_OFF.get(name))
        refuse(function, **{name: not is_off and name not in _HINTS})


def either(**spellings: Any) -> Any:
    first, second = spellings.values()
    if first is not None and second is not None:
        raise ValueError(f"{' and '.join(spellings)} are both given; expected one of them")
    return second if first is None else first


class Call:
    """The arguments of `foveal.attention`. Its constructor honours or refuses each of `keywords`."""

    def __init__(
        self,
        function: str,
        tensors: dict[str, Tensor | None],
        axes: tuple[str, str],
        keywords: dict[str, Any],
        cu_seqlens_q: Tensor | None = None,
    ) -> None:
        """`tensors` are the queries, keys and values, by name. `axes` are those of the first two."""
        take = keywords.pop
        self.function = function
        self.version = either(fa_version=take("fa_version", None), ver=take("ver", None)) or 2
        if self.version not in (2, 3, 4):
            raise ValueError(f"fa_version or ver is {self.version!r}; expected 2, 3 or 4")
        self.is_vllms_qv = keywords.get("q_v") is not None
        qv = either(qv=take("qv", None), q_v=take("q_v", None))
        self.only_qv = bool(take("only_qv", False))
        (q_name, q), (k_name, k), (v_name, v) = tensors.items()
        if self.only_qv:
            if qv is None:
                raise ValueError("qv is None; only_qv=True expects it")
            q_name, q, qv, k_name, k = "qv", qv, None, v_name, v
        self.v: Tensor | None = require_axes(v_name, v, axes[1])
        self.k = require_axes(k_name, k, axes[1])
        q = require_axes(q_name, q, axes[0])

        out, sink = take("out", None), either(sinks=take("sinks", None), s_aux=take("s_aux", None))
        self.q = q
        self.qv: Tensor | None = qv
        if sink is not None and sink.dtype not in (torch.bfloat16, torch.float16):
            sink = sink.float()
        self.options: dict[str, Any] = {"out": out, "sink": sink, "cu_seqlens_q": cu_seqlens_q}
        self.requests = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1

        # Engines pass descales with 16-bit tensors too, where they mean nothing.
        q_descale, k_descale = take("q_descale", None), take("k_descale", None)
        v_descale = take("v_descale", None)
        if is_e4m3(self.k):
            k_descale = v_descale if k_descale is None and self.only_qv else k_descale
            self.options.update(
                q_scale=q_descale if is_e4m3(q) else None,
                k_scale=k_descale,
                v_scale=1.0 if v_descale is None else v_descale,
            )
        elif is_e4m3(q):
            raise TypeError(f"q is {q.dtype} and the keys are {self.k.dtype}; expected e4m3 keys too")

        self.chunk: int = take("attention_chunk", None) or 0
        if not isinstance(self.chunk, int) or self.chunk < 0:
            raise ValueError(
                f"attention_chunk is {self.chunk!r}; expected a number of keys, or 0 for no chunks"
            )
        if self.chunk:
            self.options["chunk"] = min(self.chunk, _LONGEST_CHUNK)
        flags = take("dynamic_causal", None)
        self.is_causal = (
            None if flags is None or flags is False else require_axes("dynamic_causal", flags, "batch")
        )
        if (flags := self.is_causal) is not None:
            self.require_one_a_request(dynamic_causal=flags)
            self.options["causal_flags"] = flags if flags.dtype in (torch.bool, *_INDEX_TYPES) else flags != 0
        self.metadata = take("scheduler_metadata", None)
        refuse_unknown(function, keywords)

    def require_one_a_request(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            if tensor is not None and tensor.shape != (self.requests,):
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}; expected [{self.requests}], one a request"
                )

    def set_scores(
        self,
        scale: float | None,
        causal: bool,
        window: Sequence[int] | None,
        softcap: float,
        slopes: Tensor | None,
    ) -> None:
        if isinstance(scale, bool) or isinstance(causal, float) or isinstance(window, bool):
            raise TypeError(
                f"{self.function}: softmax_scale is {scale}, causal {causal} and window_size {window}; "
                "expected FlashAttention 2's order. foveal.compat.flash_attn_interface has version 3's"
            )
        if scale is None and self.is_vllms_qv:
            scale = self.q.shape[-1] ** -0.5  # FlashAttention 3's own default counts the second query too.
        sides = None if window is None else tuple([-1 if side is None else max(side, -1) for side in window])
        self.options.update(
            scale=scale,
            causal=causal and self.is_causal is None,
            window=None if sides == (-1, -1) else sides,
            softcap=softcap if softcap is not None and softcap > 0 else None,
            alibi_slopes=slopes,
        )

    def set_dropout(self, dropout: float, returns_probabilities: bool) -> None:
        if dropout != 0:
            refuse(f"{self.function} with dropout", return_attn_probs=returns_probabilities)
            refuse(f"{self.function} for FlashAttention {self.version}", dropout_p=self.version > 2)
            self.options.update(dropout=dropout, seed=dropout_seed(self.q.device))

    def set_splits(self, splits: int | None) -> None:
        """One split is how engines ask FlashAttention for batch invariance."""
        if splits is not None and splits > 0:
            self.options.update(splits=splits, batch_invariant=splits == 1)

    def lay_out_keys(self, *, is_cache: bool, is_joined_later: bool = False) -> bool:
        """Puts the keys and values in a form that Foveal reads. True if that took a copy.

        With `is_joined_later`, a copy of both in one tensor is left for the caller to fill.
        """
        k, v = self.k, self.v
        assert v is not None
        if self.only_qv or self.qv is not None:
            self.v, self.options["value_dim"] = None, v.shape[-1]
            self.k = v if self.qv is None else self._latent_rows(self.qv, k, v, is_joined_later)
        is_joined = self.qv is not None and self.k.shape[-1] > v.shape[-1] and _offset_in(k, v) != v.shape[-1]
        is_strided = _is_strided(self.k) or (self.v is not None and _is_strided(self.v))
        if is_cache and is_joined:
            self._warn_of_copy(
                "`qv`", "values and keys are cache[..., :Dv] and cache[..., Dv:] of one tensor"
            )
        elif is_cache and is_strided:
            self._warn_of_copy("a strided last axis", "its rows are contiguous")
        if is_strided:
            self.k = with_contiguous_rows(self.k)
            self.v = None if self.v is None else with_contiguous_rows(self.v)
        return is_joined or is_strided

    def _latent_rows(self, qv: Tensor, k: Tensor, v: Tensor, is_joined_later: bool) -> Tensor:
        """q.k + qv.v is latent attention of (qv, q) over rows of (v, k)."""
        width, expected = k.shape[-1], (*self.q.shape[:-1], v.shape[-1])
        if qv.shape != expected:
            raise ValueError(f"qv has shape {list(qv.shape)}; expected {list(expected)}")
        if k.shape[:-1] != v.shape[:-1] or k.dtype != v.dtype or width != self.q.shape[-1]:
            raise ValueError(
                f"the keys are {k.dtype} {list(k.shape)}; expected the values' {v.dtype} {list(v.shape)}, "
                f"but for a last axis of {self.q.shape[-1]}"
            )
        offset = _offset_in(k, v)
        if offset is not None and 0 <= offset <= v.shape[-1] - width:  # The keys are a part of the values.
            if self.options["scale"] is None:
                self.options["scale"] = (width + v.shape[-1]) ** -0.5
            self.options["tail_start"] = offset
            return v
        if offset == v.shape[-1]:
            return v.as_strided((*v.shape[:-1], v.shape[-1] + width), v.stride())
        return v.new_empty((*v.shape[:-1], v.shape[-1] + width)) if is_joined_later else torch.cat([v, k], -1)

    def _warn_of_copy(self, cause: str, remedy: str) -> None:
        if not torch.compiler.is_compiling():
            message = f"{self.function}: with {cause}, each call copies the whole cache, unless {remedy}"
            warnings.warn(message, stacklevel=4)

    def skip_left_padding(self, padding: Tensor) -> None:
        self.options["key_starts"] = padding if padding.dtype in _INDEX_TYPES else padding.long()

    def attend_to_shard(self, ranks: int, rank: int, totals: Tensor | None, most_queries: int | None) -> None:
        """Key j of this rank is key `j * ranks + rank` of a request that has `totals` keys in all."""
        options = self.options
        if not 0 <= rank < ranks or totals is None:
            raise ValueError(
                f"cp_world_size is {ranks} and cp_rank {rank}; expected a lower rank, and cp_tot_seqused_k"
            )
        refuse(
            f"{self.function} with cp_world_size",
            window_size=options["window"] is not None,
            alibi_slopes=options["alibi_slopes"] is not None,
            dropout_p="dropout" in options,
            attention_chunk=self.chunk > 0,
            dynamic_causal=self.is_causal is not None,
        )
        if not options["causal"]:
            return
        self.require_one_a_request(cp_tot_seqused_k=totals)
        if most_queries == 1 and math.prod(self.q.shape[:-2]) <= self.requests:
            options["causal"] = False  # A request's last query sees all its keys.
        else:
            options.update(total_keys=totals, rank=rank, ranks=ranks)

    def queries(self) -> Tensor:
        """Foveal's `q`. With `qv` that is it, and FlashAttention's `q` is set as its tail."""
        if self.qv is None:
            return self.q
        if self.qv.dtype != self.q.dtype:
            dtype = self.qv.dtype if is_e4m3(self.q) else self.q.dtype
            self.q, self.qv = self.q.to(dtype), self.qv.to(dtype)
        if self.qv is self.options["out"]:
            self.qv = self.qv.clone()
        self.options["q_tail"] = self.q
        return self.qv

    def run(self, returns_lse: bool, returns_probabilities: bool = False) -> Any:
        attention: Callable[..., tuple[Tensor, Tensor]] = foveal.attention
        # A plan would serve only one `key_count`.
        if isinstance(self.metadata, Tensor) and "key_count" not in self.options and not is_traced(self.q):
            attention = _PLANS_BY_METADATA.setdefault(self.metadata, StepPlans()).attention
        returns_lse = returns_lse or returns_probabilities
        heads_first = returns_lse and not (self.version == 4 and self.is_vllms_qv)
        if returns_lse:
            empty_lse = math.inf if self.version == 2 else None
            self.options.update(heads_first=heads_first, empty_lse=empty_lse, lse_with_sink=True)
        q = self.queries()
        out, lse = attention(q, self.k, self.v, **self.options)
        if not returns_lse:
            return out
        return (out, lse, out.new_empty(0)) if returns_probabilities and self.version == 2 else (out, lse)


def _is_strided(rows: Tensor) -> bool:
    return rows.stride(-1) != 1 and rows.shape[-1] > 1


def with_contiguous_rows(rows: Tensor) -> Tensor:
    return rows.contiguous() if _is_strided(rows) else rows


def _offset_in(k: Tensor, v: Tensor) -> int | None:
    """How far each key begins after its value, if both are slices of the same rows."""
    is_same_rows = (
        k.stride(-1) == v.stride(-1) == 1
        and all(size == 1 or k.stride(axis) == v.stride(axis) for axis, size in enumerate(k.shape))
        and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
    )
    return int(k.storage_offset() - v.storage_offset()) if is_same_rows else None
