"""Lets vLLM's official wheel, which is built for GPUs, run its scheduler and models on a CPU.

The wheel lacks the CPU build's bookkeeping operators. These stand in for them, for greedy sampling.
"""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PlainCpu(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86 vLLM would want Triton's CPU back end.

    @classmethod
    def import_kernels(cls):
        for operator in OPERATORS:
            setattr(torch.ops._C, operator.__name__, operator)

    @classmethod
    def check_and_update_config(cls, config):
        """vLLM's own latent attention for CPUs takes no chunks and no cached prefixes, so it forbids them."""
        scheduler, cache = config.scheduler_config, config.cache_config
        asked = (
            scheduler.enable_chunked_prefill,
            scheduler.max_num_batched_tokens,
            cache.enable_prefix_caching,
        )
        super().check_and_update_config(config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = (
            asked
        )
        config.compilation_config.custom_ops = ["none"]

    @classmethod
    def get_mla_prefill_backend_cls(cls, selector):
        """As on a GPU, the configuration decides."""
        from vllm.config import get_current_vllm_config

        chosen = get_current_vllm_config().attention_config.mla_prefill_backend
        return chosen.get_class() if chosen else super().get_mla_prefill_backend_cls(selector)


def spans(states, offsets):
    """For each request of the batch: its place, its row of the engine's state, and its tokens."""
    bounds = offsets.tolist()
    return [(place, state, slice(*bounds[place : place + 2])) for place, state in enumerate(states.tolist())]


def init_cpu_memory_env(nodes):
    pass


def gather_block_table_cpu(tables, batch_tables, states, counts, padded):
    for place, state in enumerate(states.tolist()):
        batch_tables[place, : counts[state]] = tables[state, : counts[state]]


def compute_slot_mapping_cpu(tables, slots, states, offsets, positions, page, is_enabled, no_slot):
    slots.fill_(no_slot)
    for _, state, tokens in spans(states, offsets) if is_enabled else ():
        slots[tokens] = tables[state, positions[tokens] // page].long() * page + positions[tokens] % page


def prepare_prefill_inputs_cpu(inputs, next_inputs, states, offsets, histories, prompt_lengths, computed):
    for _, state, tokens in spans(states, offsets):
        begin = int(computed[state])
        end = begin + tokens.stop - tokens.start
        if begin < prompt_lengths[state]:
            inputs[tokens] = histories[state, begin:end]
        if end < prompt_lengths[state]:
            next_inputs[..., state] = histories[state, end]


def prepare_pos_seq_lens_cpu(states, offsets, computed, positions, lengths):
    lengths.zero_()
    for place, state, tokens in spans(states, offsets):
        lengths[place] = computed[state] + tokens.stop - tokens.start
        positions[tokens] = torch.arange(computed[state], lengths[place])


def combine_sampled_and_draft_tokens_cpu(inputs, states, sampled, offsets, lengths, prompt_lengths, *_):
    for place, state, tokens in spans(states, offsets):
        if lengths[place] > prompt_lengths[state]:
            inputs[tokens.stop - 1] = sampled[state].item()
    return offsets[1 : len(states) + 1].long() - 1


def post_update_cpu(states, computed, last, counts, sampled, accepted, rejected, offsets, histories, totals):
    for place, state in enumerate(states.tolist()):
        if state < 0:
            continue
        for token in sampled[place, : accepted[place]].tolist():
            last[state] = histories[state, totals[state]] = token
            totals[state] += 1
        computed[state] += (0 if offsets is None else offsets[place + 1] - offsets[place]) - rejected[place]


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


OPERATORS = (
    init_cpu_memory_env,
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    gumbel_sample_cpu,
)
