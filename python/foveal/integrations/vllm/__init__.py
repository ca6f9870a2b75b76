"""Foveal as an attention back end of vLLM: `vllm serve MODEL --attention-backend FOVEAL`."""

import logging


def register() -> None:
    """vLLM's entry point. It adds the name FOVEAL; the back end is loaded only when an engine chooses it."""
    try:
        from foveal.integrations.vllm import _patches

        _patches.register()
    except Exception as error:  # Whatever another vLLM lacks, it must still start without Foveal.
        logging.getLogger(__name__).warning("This vLLM can't take the attention back end FOVEAL: %r", error)
