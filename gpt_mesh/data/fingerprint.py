"""What a checkpoint records of its training data. A position means nothing without its order and its split."""

import re
from typing import NamedTuple

from gpt_mesh.data.sources.splitting import MARK
from gpt_mesh.errors import InputError

_STRIPED, _BY_CONTENT = "/order-2", "/split-2"
_RULES = re.compile(f"({_STRIPED})?({_BY_CONTENT}(:({MARK})?)*)?")


class Fingerprint(NamedTuple):
    content: str
    is_striped: bool
    splits: tuple[str, ...] | None  # Each dataset's mark. None for a run that split its data by place.

    @classmethod
    def parse(cls, text: str) -> "Fingerprint":
        content = text.partition("/")[0]
        if not (rules := _RULES.fullmatch(text, len(content))):
            raise InputError(
                f"model_path: its run reads the data by {text[len(content) + 1 :]!r:.40}, a later rule. "
                "Upgrade gpt-mesh."
            )
        return cls(content, bool(rules[1]), tuple(rules[2].split(":")[1:]) if rules[2] else None)

    def __str__(self) -> str:
        split = "" if self.splits is None else ":".join([_BY_CONTENT, *self.splits]).rstrip(":")
        return self.content + _STRIPED * self.is_striped + split
