"""Text models of transformers, tiny and random, against "eager".

A seeded sample runs by default, and every type with FOVEAL_SWEEP=all.
"""

import importlib
import os
import random
import sys

import pytest
from support.tiny_configs import tiny_config

import foveal

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.timeout(300, method="thread"), pytest.mark.filterwarnings("ignore")]

SAMPLE, TOKENS, MOST_PARAMETERS = 12, 21, 50_000_000
# Of a type that has several heads, the last is taken.
HEADS = (
    "TEXT_ENCODING",
    "SEQUENCE_CLASSIFICATION",
    "IMAGE_TEXT_TO_TEXT",
    "CAUSAL_LM",
    "MASKED_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
)


def model_classes():
    from transformers.models.auto import modeling_auto

    classes = {}
    for head in HEADS:
        classes |= getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
    return classes


def chosen_types():
    types = sorted(model_classes())
    return types if os.getenv("FOVEAL_SWEEP") == "all" else random.Random(0).sample(types, SAMPLE)


def build(kind, is_whole, implementation):
    """The model with its head, or only the part that reads text."""
    model_class, config = getattr(transformers, model_classes()[kind]), transformers.CONFIG_MAPPING[kind]()
    if not is_whole or (model_class.config_class is not type(config) and config.sub_configs):
        config = config.get_text_config()
    if not is_whole:
        parts = vars(sys.modules[model_class.__module__]).values()
        parts = [each for each in parts if getattr(each, "config_class", None) is type(config)]
        parts = [
            each for each in parts if each.__name__.endswith("Model") and "PreTrained" not in each.__name__
        ]
        model_class = parts[0] if parts else transformers.MODEL_MAPPING[type(config)]
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    return model_class._from_config(tiny_config(config), **options)


def outputs(model, padding):
    """The last hidden states or logits of the real tokens, and with a cache those of two more steps."""
    ids = torch.randint(3, 97, (2, TOKENS), generator=torch.Generator().manual_seed(1))
    ids[:, -1] = 2  # Some classifiers look for the end.
    mask = torch.ones_like(ids)
    mask[1, {"none": slice(0), "left": slice(6), "right": slice(-6, None)}[padding]] = 0
    inputs = {"input_ids": ids * mask, "attention_mask": mask}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    if canvas := getattr(model.config, "canvas_length", 0):  # A diffusion decoder needs the padding too.
        inputs["decoder_attention_mask"] = torch.nn.functional.pad(mask, (0, canvas), value=1)
    torch.manual_seed(0)
    result = model(**inputs)
    found = result.get("logits", result.get("last_hidden_state"))
    return found[mask.bool()] if found.shape[:2] == mask.shape else found


def generated(model):
    ids = torch.randint(3, 97, (2, TOKENS), generator=torch.Generator().manual_seed(1))
    ids[1, :6] = 0
    options = {
        "min_new_tokens": 3,
        "decoder_start_token_id": 1,
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    torch.manual_seed(0)
    return torch.stack(
        model.generate(ids, attention_mask=(ids != 0).long(), do_sample=False, **options).logits
    )


def eagers_results(kind, is_whole):
    with torch.device("meta"):
        size = build(kind, is_whole, "eager").num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it keeps {size} parameters")
    model = build(kind, is_whole, "eager").eval()
    results = {padding: outputs(model, padding) for padding in ("none", "left", "right")}
    if model.can_generate():
        try:
            results["generated"] = generated(model)
        except Exception as error:
            print(f"{kind} can't generate with eager: {error!r}")
    return results


@pytest.mark.parametrize("kind", chosen_types())
@torch.no_grad()
def test_a_model_gives_eagers_result_or_one_clear_message(kind, monkeypatch):
    importlib.import_module("foveal.integrations.transformers")

    for is_whole in (True, False):
        try:
            expected = eagers_results(kind, is_whole)
            break
        except Exception as error:
            reason = error
    else:
        pytest.skip(f"no tiny {kind} runs with eager: {reason!r:.150}")
    try:
        model = build(kind, is_whole, "foveal").eval()
    except ValueError as error:
        assert "doesn't use transformers' attention interface" in str(error)
        assert not getattr(transformers, model_classes()[kind])._can_set_attn_implementation()
        print(f"{kind} is refused")
        return

    calls = []
    for name in ("attention", "sparse_attention"):
        operation = getattr(foveal, name)
        monkeypatch.setattr(foveal, name, lambda *a, run=operation, **k: calls.append(1) or run(*a, **k))
    for case, right in expected.items():
        found = generated(model) if case == "generated" else outputs(model, case)
        limit = 2e-4 * float(right.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(
            found, right, rtol=0, atol=limit, msg=lambda text, case=case: f"{case}: {text}"
        )
    if not calls:
        print(f"{kind} never calls Foveal")
