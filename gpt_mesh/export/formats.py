"""Writing a model in one of the formats."""

import dataclasses
import os
import re

from gpt_mesh.console import note
from gpt_mesh.export import card, hugging_face, output, peft, saved_model
from gpt_mesh.export.llama_cpp import writing as llama_cpp
from gpt_mesh.export.weights import Exported
from gpt_mesh.objectives import objective_of
from gpt_mesh.tokenizer import Tokenizer

_WRITERS = {
    "hf": hugging_face.write,
    "peft": peft.write,
    "saved_model": saved_model.write,
    "gguf": llama_cpp.write,
}


def write(model: Exported, folder: str, format: str, dtype: str | None) -> None:
    if format != "saved_model":
        model.settings.require_causal(
            f"format {format}", "Its readers would hide later tokens from it. Use the format saved_model."
        )
    if dtype is not None:
        model = dataclasses.replace(model, dtype=output.stored_type(format, dtype))
    if model.tokenizer:
        model = dataclasses.replace(model, tokenizer=_for_others(model.tokenizer))
    model.reading(lambda model: _WRITERS[format](model if format == "peft" else model.merged(), folder))
    if model.writes:
        card.write(model, folder, format)
    if (options := objective_of(model.settings).sampling) and model.settings.is_causal and model.writes:
        note(
            f"This model samples with {', '.join(options)}. The export has its logits, but samples their softmax."
        )


def _for_others(tokenizer: Tokenizer) -> Tokenizer:
    """With a padding token, without which transformers cannot batch, and with no local path in its name."""
    special, rules = tokenizer.special_tokens, tokenizer.conventions
    # Collators leave padding out of the loss, so end-of-text serves only if nothing else does.
    spare = [token for token in special.values() if re.search(r"(?i)(?<![a-z])pad(ding)?(?![a-z])", token)]
    spare = [token for token in spare if not re.search("image|vision|video|fim", token)]
    named = (
        special.get(tokenizer.generation_config["pad_token_id"])
        if "pad_token_id" in rules.generation_config
        else None
    )
    padding = rules.token("pad_token") or named or [*spare, special[tokenizer.eos_id]][0]
    settings = rules.tokenizer_config | tokenizer.named_tokens | {"pad_token": padding}
    changed = tokenizer.with_conventions(tokenizer_config=settings)
    changed.name = os.path.basename(os.path.normpath(tokenizer.name))
    return changed
