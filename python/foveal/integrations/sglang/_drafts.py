"""The back ends of a draft model. SGLang takes them from a closed list, so one of its methods is wrapped."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.speculative.draft_utils import DraftBackendFactory

from foveal.integrations.sglang import NAME
from foveal.integrations.sglang._backend import Backend
from foveal.integrations.sglang._trees import DraftStep


class DraftBackends:
    """A back end for each step but the last, in which the draft model doesn't run."""

    needs_cpu_seq_lens = True

    def __init__(self, make_backend: Callable[[], Backend], branches: int, steps: int) -> None:
        self.attn_backends = [make_backend() for _ in range(steps - 1)]
        for step, backend in enumerate(self.attn_backends):
            backend.grow(DraftStep(branches, steps, step, backend.page_size))

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        last = self.attn_backends[-1]  # Its tables reach the farthest, and serve all steps.
        last.init_cuda_graph_state(max_bs, max_num_tokens)
        for backend in self.attn_backends:
            backend.graph_tables = last.graph_tables

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self.attn_backends[-1].init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_in_graph(forward_batch)


@functools.cache
def offer_to_drafts(make_backend: Callable[[Any], Backend]) -> None:
    create = DraftBackendFactory._create_backend

    @functools.wraps(create)
    def create_backend(
        factory: Any,
        backend_name: str,
        backend_map: dict[str, Any],
        *args: Any,
        stamps_children: bool = False,
    ) -> Any:
        def make() -> tuple[str, Any]:
            one = functools.partial(make_backend, factory.draft_model_runner)
            if stamps_children:
                return NAME, DraftBackends(one, factory.topk, factory.speculative_num_steps)
            return NAME, one()

        return create(
            factory, backend_name, backend_map | {NAME: make}, *args, stamps_children=stamps_children
        )

    DraftBackendFactory._create_backend = create_backend
