"""Filling the masks in prompts, from left to right, so that each choice sees those before it."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpt_mesh.config import ModelSettings
from gpt_mesh.errors import InputError
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.shim import tf
from gpt_mesh.placement import PlacedModel
from gpt_mesh.sampling.choose import Chooser, Numbers, key_of
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.sampling.prompts import Prompt, Prompts

MASK = "[MASK]"
_FROM_NOTHING = 64  # The masks that an empty prompt stands for.
_NEVER = -1e30

# From ids [rows, length], the ids in each row and a position in each, the logits there.
LogitsAt = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def check_options(settings: ModelSettings, given: Mapping[str, Any]) -> None:
    for key in "max_new_tokens", "stop":
        if given.get(key) is not None:
            settings.require_causal(key, f"Drop it, and write one {MASK} for each token.")


class Filler:
    """Every process passes the same prompts, and gets all results."""

    def __init__(self, model: PlacedModel, logits_at: LogitsAt, prompts: Prompts, batch_size: int) -> None:
        self._settings, self._logits_at, self._batch_size = model.settings, logits_at, batch_size
        self._prompts, self._tokenizer, self._context = prompts, prompts.tokenizer, model.context
        self._host = model.host
        self._n_tokens = min(self._tokenizer.n_vocab, model.settings.vocab_size)
        self._cls = [id_ for id_ in [model.settings.mlm_cls_token_id] if id_ is not None]
        self._opening = list(self._tokenizer.conventions.opening)

    def generate(
        self,
        prompts: Sequence[Prompt],
        options: SamplingOptions,
        listener: Callable[[int, str], None] | None = None,
    ) -> list[dict[str, Any]]:
        """A result's `text` is the whole prompt, filled, and its `ids` are those that replace the masks."""
        samples = [
            (prompt, ids, key_of(options.seed or 0, index, ids))
            for prompt, ids in map(self._encoded, prompts)
            for index in range(options.num_samples)
        ]
        results: list[dict[str, Any]] = []
        for first in range(0, len(samples), self._batch_size):
            given, rows, keys = zip(*samples[first : first + self._batch_size], strict=True)
            for prompt, row, filled, scores in zip(
                given, rows, *self._filled(rows, keys, options), strict=True
            ):
                masks = [index for index, id_ in enumerate(row) if id_ == self._settings.mlm_mask_id]
                shown = filled[len(self._cls) : len(row)]
                opened = len(self._opening) * (shown[: len(self._opening)] == self._opening)
                result = {"prompt": prompt, "text": self._tokenizer.decode(shown[opened:])}
                result["ids"] = [filled[index] for index in masks]
                result |= {"logprobs": [scores[index] for index in masks]} if options.logprobs else {}
                results.append(result | {"finish_reason": "stop"})
                if listener:
                    listener(len(results) - 1, results[-1]["text"])
        return results

    def _filled(
        self, rows: Sequence[list[int]], keys: Sequence[tuple], options: SamplingOptions
    ) -> tuple[list[list[int]], list[list[float]]]:
        """The rows' ids, and the log-probabilities of those that were drawn."""
        sizes = np.array([len(row) for row in rows])
        ids = np.array([row + [0] * (sizes.max() - len(row)) for row in rows], np.int32)
        is_real, tokens = np.arange(ids.shape[1]) < sizes[:, None], np.arange(self._n_tokens)
        is_open = is_real & (ids == self._settings.mlm_mask_id)
        barred = np.isin(tokens, self._settings.unpredicted_ids)
        numbers, row_keys = np.array([Numbers.of(options)] * len(rows), np.float32), np.array(keys, np.int32)
        logprobs = np.zeros_like(ids, float)
        while len(active := np.flatnonzero(is_open.any(1))):
            positions = is_open.argmax(1).astype(np.int32)
            logits = self._logits_at(ids, sizes, positions).astype(np.float32)
            allowed = np.where(barred, np.float32(_NEVER), logits[:, : self._n_tokens])
            seen = np.stack([np.isin(tokens, row[:size]) for row, size in zip(ids, sizes, strict=True)])
            with tf.device(self._host), jit.targeting(jit.JitMode.OFF):
                chooser = Chooser(tf.constant(numbers))
                drawn = chooser.choose(*map(tf.constant, (allowed, seen, row_keys, positions))).numpy()
                scores = chooser.scores(tf.constant(logits), tf.constant(drawn)).numpy()
            logprobs[active, positions[active]] = scores[active, 0]
            ids[active, positions[active]], is_open[active, positions[active]] = drawn[active], False
        return ids.tolist(), logprobs.tolist()

    def _encoded(self, prompt: Any) -> tuple[Any, list[int]]:
        """The prompt as a result shows it, and the ids that the model reads."""
        settings = self._settings
        if isinstance(prompt, str):
            ids = self._cls + self._text_ids(prompt)
        else:
            # A conversation's first field is its list of messages.
            if isinstance(prompt, list | tuple) and any(isinstance(item, Mapping | list) for item in prompt):
                settings.require_causal("A conversation", f"Give it a text with {MASK} in it.")
            prompt = ids = self._prompts.of(prompt).ids
            ids = ids if ids[:1] == self._cls else self._cls + ids
        if settings.mlm_mask_id not in ids:
            mask = MASK if isinstance(prompt, str) else f"the id {settings.mlm_mask_id}"
            raise InputError(
                f"The prompt {prompt!r:.60} has no mask, and this model only fills masks (mlm_training). "
                f"Write {mask} for each token that it should find."
            )
        if len(ids) > self._context:
            raise InputError(
                f"The prompt has {len(ids):,} tokens, and the context {self._context:,}. Shorten it."
            )
        return prompt, ids

    def _text_ids(self, text: str) -> list[int]:
        mask_id, tokenizer = self._settings.mlm_mask_id, self._tokenizer
        assert mask_id is not None
        if not text:
            room = self._context - len(self._cls) - len(self._opening)
            return self._opening + [mask_id] * min(_FROM_NOTHING, room)
        spellings = "|".join(map(re.escape, [MASK, tokenizer.special_tokens.get(mask_id, MASK)]))
        # Where a word's token includes the space before it, so does a mask.
        spaced = tokenizer.encode("a ")
        space = "" if tokenizer.encode("a the")[: len(spaced)] == spaced else " ?"
        first, *rest = re.split(f"{space}(?:{spellings})", text)
        ids = self._prompts.encode(first) if first else self._opening
        for piece in rest:
            ids = [*ids, mask_id, *self._prompts.pair("\n", piece)[1]]
        return ids
