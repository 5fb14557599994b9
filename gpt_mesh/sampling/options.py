"""The options of sampling."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from gpt_mesh.config.declare import checked, list_of, setting
from gpt_mesh.console import note_once
from gpt_mesh.errors import InputError, suggest

ALTERNATIVES = 20  # The most tokens that are listed beside one that was drawn.
# The keys of generation_config.json that are options here.
_SUGGESTED = {key: key for key in ("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty")}
_SUGGESTED |= {"stop_strings": "stop"}
# Those that would change a sample and have no option, each with the value that turns it off.
_UNSUPPORTED = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "num_return_sequences"], 1),
    **dict.fromkeys(["min_p", "min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"], 0),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id"]),
}


@dataclass(frozen=True)
class SamplingOptions:
    max_new_tokens: int = setting(256, "The most tokens in a sample.", least=0)
    num_samples: int = setting(1, "Samples for each prompt.", least=1)
    temperature: float = setting(1.0, "Divides the logits; 0 always takes the likeliest token.", least=0)
    top_k: int | None = setting(None, "Draw from the K likeliest tokens; 0 is no limit.", least=0)
    top_p: float | None = setting(
        None, "Draw from the fewest tokens that have probability P together.", least=0, most=1
    )
    entmax: bool = setting(False, "Draw from 1.3-entmax, which gives unlikely tokens no chance at all.")
    repetition_penalty: float = setting(
        1.0, "Above 1, tokens that the text has already become less likely.", least=1e-3
    )
    stop: tuple[str, ...] = setting((), "End a sample before this text.", parse=list_of(str))
    seed: int | None = setting(None, "Fixes the samples; when absent, the config's seed.", least=0)
    logprobs: bool = setting(False, "Give each token's log-probability under the model; implies --json.")

    @classmethod
    def of(cls, values: dict[str, Any], generation_config: dict[str, Any] | None = None) -> "SamplingOptions":
        """None stands for the default, which a model's own `generation_config` may set."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        for key in values:
            if key not in fields:
                raise InputError(f'No sampling option is named "{key}". {suggest(key, fields)}')
        given = {key: checked(fields[key], value) for key, value in values.items() if value is not None}
        stored = {key: value for key, value in (generation_config or {}).items() if value is not None}
        defaults = {
            ours: checked(fields[ours], stored[theirs], f"generation_config.json: {theirs}")
            for theirs, ours in _SUGGESTED.items()
            if theirs in stored and ours not in given
        }
        if stored.get("do_sample") is False and not any(map(given.get, ("top_k", "top_p", "entmax"))):
            defaults["temperature"] = 0.0
        if unused := [key for key, off in _UNSUPPORTED.items() if stored.get(key, off) not in (off, [])]:
            note_once(f"generation_config.json sets {', '.join(unused)}, which sampling here does not apply.")
        options = cls(**defaults | given)
        if "" in options.stop:
            raise InputError("stop: an empty string would end every sample at once. Remove it.")
        return options
