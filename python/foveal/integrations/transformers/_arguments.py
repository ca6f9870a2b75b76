"""What transformers passes to a layer, and how it becomes what Foveal takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

NAME = "foveal"

# Models hand their own arguments down to every layer. These say nothing of attention that the tensors and the
# mask don't. Any other name may, so it is refused.
OF_EVERY_MODEL = frozenset(
    """
    cache_position labels logits_to_keep max_length_k max_length_q num_items_in_batch output_hidden_states
    output_router_logits position_ids return_dict shift_labels special_tokens_mask token_type_ids use_cache
    """.split()  # noqa: SIM905
)
OF_SOME_MODELS = OF_EVERY_MODEL | frozenset(
    """
    always_partition cache cache_offset cache_params cross_attention_mask cu_seqlens cycle_offset
    decoder_attention_mask decoder_input_ids decoder_inputs_embeds decoder_position_ids deterministic
    encoder_outputs full_text_row_masked_out_mask grid_thw image_sizes input_ids inputs_embeds
    interpolate_pos_encoding max_seqlen mm_token_type_ids output_hidden_states_before_downsampling
    logits_indices logits_processor_args past_key_values position_embeddings prev_topk_indices read_index
    second_per_grid_ts seq_idx t_cond timestep_embeds write_index
    """.split()  # noqa: SIM905
)


def refusal(what: str) -> str:
    return f"attn_implementation foveal cannot honour {what}"


def refuse(what: str) -> NoReturn:
    raise ValueError(refusal(what))


def refuse_options(**options: object) -> None:
    """Raises for the first option that is switched on."""
    for name, value in options.items():
        if value is not None and value is not False:
            refuse(f"`{name}`")


def refuse_unknown(arguments: dict[str, Any], known: frozenset[str]) -> None:
    refuse_options(**{name: value for name, value in arguments.items() if name not in known})


def autocast(*tensors: Tensor) -> list[Tensor]:
    """Under `torch.autocast` a layer's tensors come in mixed types. PyTorch's attention casts them too."""
    device = tensors[0].device.type
    if torch.is_autocast_enabled(device):
        return [tensor.to(torch.get_autocast_dtype(device)) for tensor in tensors]
    if device == "cuda" and tensors[0].dtype == torch.float32:
        raise TypeError(
            refusal("a layer in float32 on a GPU; load the model in bfloat16, or use torch.autocast")
        )
    return list(tensors)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("attn_implementation foveal has no backward pass; train with another one")


def forward_only(function: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Runs with gradients on as well, and leaves the error to `backward()`."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    result: Tensor = _ForwardOnly.apply(function, *inputs)  # type: ignore[no-untyped-call]
    return result
