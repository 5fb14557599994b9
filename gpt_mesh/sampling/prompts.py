"""A user's prompts, checked and as ids."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from gpt_mesh.console import note
from gpt_mesh.documents.conversations import Conversation, conversation_of
from gpt_mesh.documents.reading import BrokenInput
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer
from gpt_mesh.tokenizer.encoding import Encoder

# A text, a list of messages, or a list of ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Conversation


class EncodedPrompt(NamedTuple):
    given: Any  # As the result shows it.
    ids: list[int]
    end_ids: frozenset[int]
    is_continued: bool  # Whether a sample goes on with a text, or starts one.
    is_conversation: bool = False


def as_prompts(prompts: Any) -> list[Prompt]:
    """One prompt may stand without a list around it."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str | bytes | Mapping | Conversation) or not hasattr(prompts, "__iter__"):
        return [prompts]
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], Mapping | Integral) else prompts


class Prompts:
    def __init__(self, tokenizer: Tokenizer, n_vocab: int) -> None:
        """`n_vocab` is the model's."""
        self.tokenizer, self._n_vocab, self._encoder = tokenizer, n_vocab, Encoder(tokenizer)
        self._has_warned = False

    def of(self, prompt: Any) -> EncodedPrompt:
        encoder = self._encoder
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str):
            return EncodedPrompt(prompt, self.encode(prompt), encoder.end_ids(False), bool(prompt))
        if not isinstance(prompt, list | tuple) or not prompt:
            raise InputError(
                f"A prompt must be a string, or a list of messages or of ids, not {prompt!r:.60}."
            )
        if all(isinstance(id_, Integral) and not isinstance(id_, bool) for id_ in prompt):
            ids = list(map(int, prompt))
            if outside := [id_ for id_ in ids if not 0 <= id_ < self._n_vocab]:
                raise InputError(f"The prompt's id {outside[0]} is not a token; n_vocab is {self._n_vocab}.")
            return EncodedPrompt(ids, ids, encoder.end_ids(False), ids != encoder.prompt(""))
        if isinstance(prompt, Conversation):
            conversation, prompt = prompt, prompt.messages
        else:
            try:
                conversation = conversation_of({"messages": list(prompt)}, "The prompt")
            except BrokenInput as error:
                raise InputError(f"{error.where}: {error.problem}") from None
        ids = self._checked(encoder.chat_prompt(conversation))
        return EncodedPrompt(
            list(prompt), ids, encoder.end_ids(True), is_continued=False, is_conversation=True
        )

    def of_ids(self, ids: list[int], is_chat: bool) -> EncodedPrompt:
        """For ids that were encoded earlier, from a conversation or from a text."""
        plain = self.of(ids)
        return (
            plain._replace(end_ids=self._encoder.end_ids(True), is_continued=False, is_conversation=True)
            if is_chat
            else plain
        )

    def encode(self, text: str) -> list[int]:
        if not self._has_warned and (token := self._encoder.control_token_in(text)):
            self._has_warned = True
            note(
                f"{token} in the prompt is read as plain text. For a conversation use --chat; "
                "for the token's id, set parse_special_tokens=true."
            )
        return self._checked(self._encoder.prompt(text))

    def pair(self, prompt: str, completion: str) -> tuple[list[int], list[int]]:
        before, after = self._encoder.pair(prompt, completion)
        return self._checked(before), self._checked(after)

    def _checked(self, ids: list[int]) -> list[int]:
        if max(ids, default=0) >= self._n_vocab:
            raise InputError(
                f"The text has the token {max(ids)}, but the model has {self._n_vocab} ids. "
                f"Is {self.tokenizer.name} its tokenizer? If not, set tokenizer."
            )
        return ids
