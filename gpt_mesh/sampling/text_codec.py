"""`Estimator.tokenizer`: the ids that training, evaluation and sampling give a text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpt_mesh.errors import InputError
from gpt_mesh.sampling.prompts import Prompts


class TextCodec:
    def __init__(self, prompts: Prompts) -> None:
        self._prompts, self._opening = prompts, list(prompts.tokenizer.conventions.opening)
        self.eos_id = prompts.tokenizer.eos_id

    def encode(self, text: str | Sequence[Mapping[str, Any]]) -> list[int]:
        """A text after the model's opening ids, if it has any; or a conversation up to the assistant's turn."""
        return list(self._opening) if isinstance(text, str) and not text else self._prompts.of(text).ids

    def encode_pair(self, prompt: str, completion: str) -> tuple[list[int], list[int]]:
        """The prompt's ids, and those that go on from them."""
        return self._prompts.pair(prompt, completion)

    def decode(self, ids: Any) -> str:
        """Without the opening ids that `encode` adds."""
        if isinstance(ids, str) or np.ndim(ids) != 1:
            raise InputError(f"ids: must be a list of token ids, not {ids!r:.40}.")
        ids = self._prompts.of(ids).ids if len(ids := np.asarray(ids).tolist()) else []
        return self._prompts.tokenizer.decode(
            ids[len(self._opening) :] if ids[: len(self._opening)] == self._opening else ids
        )
