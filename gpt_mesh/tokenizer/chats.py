"""Conversations as text, under the template that fits each, with nothing left out."""

from collections.abc import Hashable, Sequence
from typing import Any

from gpt_mesh.documents.conversations import Conversation
from gpt_mesh.tokenizer import omissions, sandbox, templates
from gpt_mesh.tokenizer.controls import Controls
from gpt_mesh.tokenizer.dialects import END_THINK, THINK, Dialect
from gpt_mesh.tokenizer.endings import Endings
from gpt_mesh.tokenizer.sandbox import Message, Task
from gpt_mesh.tokenizer.tokenizer import Tokenizer
from gpt_mesh.tokenizer.turns import Turn, Turns, is_learned

_MOST_SHAPES = 1 << 16


class Chats:
    def __init__(self, tokenizer: Tokenizer, controls: Controls) -> None:
        self._tokenizer, self._controls, self._tokens = tokenizer, controls, tokenizer.named_tokens
        self._is_legacy = tokenizer.conventions.legacy_turns
        self._templates: dict[bool, Turns] = {}
        self._whole_shapes: set[int] = set()  # The hashes of those from which nothing is left out.

    def template(self, has_tools: bool) -> Turns:
        if has_tools not in self._templates:
            source = templates.source_for(self._tokenizer, has_tools and not self._is_legacy)
            is_for_tools = source != self._tokenizer.conventions.chat_template
            dialect = Dialect(source, self._tokens, is_for_tools, self._is_legacy)
            endings = Endings(dialect, self._controls.pattern, self._tokens["eos_token"])
            self._templates[has_tools] = Turns(dialect, self._controls, endings)
        return self._templates[has_tools]

    def prompt(self, conversation: Conversation) -> str:
        template, messages, tools = self._prepared(conversation)
        (prompt,) = sandbox.run([template.prompt(messages, tools)], self._tokens)
        if not self._is_known(shape := ("prompt", omissions.shape(messages, tools))):
            marked = omissions.Marked(messages, tools)
            marked.check_prompt(*sandbox.run([template.prompt(marked.messages, marked.tools)], self._tokens))
            self._remember(shape)
        return prompt

    def turns(self, conversations: Sequence[Conversation]) -> list[list[Turn]]:
        """There are none for a conversation with nothing to learn."""
        return sandbox.run(list(map(self._turns, conversations)), self._tokens)

    def _turns(self, conversation: Conversation) -> Task[list[Turn]]:
        template, messages, tools = self._prepared(conversation)
        if not any(map(is_learned, messages)):
            return []
        turns = yield from template.of(messages, tools)
        if not self._is_known(shape := omissions.shape(messages, tools)):
            marked = omissions.Marked(messages, tools)
            # At once, so that the rest of the batch knows this shape.
            marked.check_turns(*sandbox.run([template.of(marked.messages, marked.tools)], self._tokens))
            self._remember(shape)
        return turns

    def _is_known(self, shape: Hashable) -> bool:
        return self._is_legacy or hash(shape) in self._whole_shapes

    def _remember(self, shape: Hashable) -> None:
        if len(self._whole_shapes) >= _MOST_SHAPES:
            self._whole_shapes.clear()
        self._whole_shapes.add(hash(shape))

    def _prepared(self, conversation: Conversation) -> tuple[Turns, list[Message], list[Any] | None]:
        """The control tokens that a person wrote are hidden, so that they stay text."""
        template, hide = self.template(conversation.tools is not None), self._controls.hide
        messages = [
            one | {"content": hide(one["content"])} if len(one) == 2 else self._hidden(one)
            for one in conversation.messages
        ]
        for tag in THINK, END_THINK:
            if tag in self._controls.ids and template.knows_think_tags:  # These are how reasoning is written.
                for message in messages:
                    if message["role"] == "assistant":
                        message["content"] = message["content"].replace(hide(tag), tag)
        return template, messages, self._hidden(conversation.tools)

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._controls.hide(value)
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        return list(map(self._hidden, value)) if isinstance(value, list) else value
