"""Where transformers decides by the implementation's name, and has no registry for a new one."""

from __future__ import annotations

import copy
import functools
import importlib.util
import sys
import weakref
from typing import Any

from transformers import PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager

from foveal.integrations.transformers._arguments import NAME, refuse

# The configurations that belong to a larger model's, by their id.
_PARTS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def check_new_models() -> None:
    """A model is refused if none of its attention can reach Foveal. A part of a model may keep its own."""
    begin, end = PreTrainedModel.__init__, PreTrainedModel.post_init

    @functools.wraps(begin)
    def init(model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        begin(model, config, *args, **kwargs)
        if config._attn_implementation != NAME:
            return
        parts = (getattr(config, name, None) for name in config.sub_configs)
        _PARTS.update({id(part): part for part in parts if part is not None})
        for name, classes in _names_beside(model).items():
            if name.endswith("_ATTENTION_CLASSES"):
                classes.setdefault(NAME, classes["eager"])

    @functools.wraps(end)
    def post_init(model: Any) -> None:
        if (
            model.config._attn_implementation == NAME
            and id(model.config) not in _PARTS
            and _is_outside(model)
        ):
            refuse(f"{type(model).__name__}, which doesn't use transformers' attention interface")
        end(model)

    PreTrainedModel.__init__, PreTrainedModel.post_init = init, post_init


def _names_beside(instance: object) -> dict[str, Any]:
    """The globals of the module that defines its class."""
    return getattr(sys.modules.get(type(instance).__module__), "__dict__", {})


def _is_outside(model: Any) -> bool:
    layers = {type(each): each for each in model.modules() if not isinstance(each, PreTrainedModel)}.values()
    if any("ALL_ATTENTION_FUNCTIONS" in _names_beside(each) for each in layers):
        return False
    # A layer of the user's own may reach the interface in any way.
    kinds = [type(each) for each in layers]
    is_known = all(kind.__module__.startswith(("torch.", "transformers")) for kind in kinds)
    return is_known and any("Attention" in kind.__name__ for kind in kinds)


def ask_for_matrices() -> None:
    """MiniMax-M3's indexer gives a matrix to "eager", and to others only blocks, which ignore padding."""
    name = "transformers.models.minimax_m3_vl"
    module = importlib.util.find_spec(name) and importlib.import_module(f"{name}.modeling_minimax_m3_vl")
    if (indexer_class := getattr(module, "MiniMaxM3VLIndexer", None)) is None:
        return
    forward = indexer_class.forward

    @functools.wraps(forward)
    def as_for_eager(indexer: Any, *args: Any, **kwargs: Any) -> Any:
        if indexer.config._attn_implementation == NAME:
            indexer = copy.copy(indexer)
            indexer.config = copy.copy(indexer.config)
            indexer.config._attn_implementation = "eager"
        return forward(indexer, *args, **kwargs)

    indexer_class.forward = as_for_eager


def allow_continuous_batching() -> None:
    """`generate_batch` replaces any implementation that is not on its own list, or raises."""
    switch = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if switch is None:
        return

    @functools.wraps(switch)
    def keep_foveal(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(manager, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_foveal
