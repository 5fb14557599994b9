"""What a model expects around its text, and how a tokenizer's files record that."""

import dataclasses
from typing import Any

# The key in tokenizer_config.json for what transformers has no place for.
RECORD = "gpt_mesh"
VERSION = 1
# The names of the chat templates that transformers chooses between.
DEFAULT, TOOL_USE = "default", "tool_use"


@dataclasses.dataclass(frozen=True)
class Conventions:
    opening: tuple[int, ...] = ()  # The ids before every text, such as Llama's <s>.
    # The source's own files. They are carried along whole, so that an export loses nothing.
    tokenizer_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    generation_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    parse_special_tokens: bool = False
    # For a run that began without a record: its pairs follow end-of-text, and see one another.
    legacy_pairs: bool = False
    # For a run that began before templates were checked: it learns whatever its template writes.
    legacy_turns: bool = False

    @property
    def is_recorded(self) -> bool:
        return RECORD in self.tokenizer_config

    @property
    def had_legacy_turns(self) -> bool:
        """Of the run that saved this tokenizer. A record that does not say is from that time."""
        return self.is_recorded and self.tokenizer_config[RECORD].get("legacy_turns", True) is True

    @property
    def document_opening(self) -> tuple[int, ...]:
        return () if self.legacy_pairs else self.opening

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name."""
        given = self.tokenizer_config.get("chat_template")
        if isinstance(given, list):
            given = {str(one.get("name")): one.get("template") for one in given if isinstance(one, dict)}
        named = given if isinstance(given, dict) else {DEFAULT: given}
        return {name: source for name, source in named.items() if isinstance(source, str)}

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get(DEFAULT)

    @property
    def end_ids(self) -> list[int]:
        """The ids at which the generation settings end a sample."""
        ids = self.generation_config.get("eos_token_id")
        return [id_ for id_ in (ids if isinstance(ids, list) else [ids]) if type(id_) is int and id_ >= 0]

    def token(self, role: str) -> str | None:
        """The text of a token such as `bos_token`."""
        token = self.tokenizer_config.get(role)
        return token if isinstance(token, str) else None

    def record(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "generation_config": self.generation_config,
            "legacy_pairs": self.legacy_pairs,
            "legacy_turns": self.legacy_turns,
        }
