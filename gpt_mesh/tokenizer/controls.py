"""Text that holds control tokens, as ids.

No token spans a control token. So a text is cut at each, and a stretch that several texts share is encoded once.
Ids are passed as the bytes of int32, which are quick to join and to compare.
"""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from gpt_mesh.tokenizer.tokenizer import BatchEncoder, Tokenizer

# Nobody's text holds this, so it can make names and marks. It never reaches an id.
NONCE = secrets.token_hex(8)
_TYPED = re.compile(f"<{NONCE}t([0-9]+)>")  # A control token that a person wrote, and that stays text.

Stretch = tuple[str, str, str]  # A control token, text without any, and the next one. At the ends it is "".


class Meeting(NamedTuple):
    """The ids of two texts, of which the second goes on from the first."""

    first: bytes
    second: bytes  # Where a token would span the cut, the second text is encoded alone.
    whole: bytes  # Of the two as one text.


def packed(ids: Iterable[int]) -> bytes:
    return np.fromiter(ids, np.int32).tobytes()


def unpacked(ids: bytes) -> list[int]:
    return np.frombuffer(ids, np.int32).tolist()


class Controls:
    def __init__(self, tokenizer: Tokenizer, encode_batch: BatchEncoder) -> None:
        self._tokenizer, self._encode_batch = tokenizer, encode_batch
        self._added = {id_: added for id_, added in tokenizer.added_tokens.items() if added.special}
        self.ids = {added.content: id_ for id_, added in self._added.items()}
        self.pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self.ids, key=len, reverse=True)))})")
        self._packed = {token: packed([id_]) for token, id_ in self.ids.items()} | {"": b""}
        stages, rules = tokenizer.stages, self._added.values()
        self._has_dummy_space = _without_dummy_space(stages) != stages
        # Whether such a token is matched at all depends on the text around it.
        self.can_cut = not any(one.single_word or (one.normalized and stages["normalizer"]) for one in rules)
        # Such a token takes the spaces beside it, or keeps a dummy space from what follows.
        self._needs_neighbours = (
            not self.can_cut
            or any(one.lstrip or one.rstrip for one in rules)
            or '"prepend_scheme": "first"' in json.dumps(stages)
        )

    def hide(self, text: str) -> str:
        """A person's text, in which no control token is found any more. Its ids are those of plain text."""
        return self.pattern.sub(self._hidden, text)

    def cut(self, text: str, after: str = "") -> list[Stretch]:
        """`after` is the control token that the text follows, if it does not start a text."""
        if not self.can_cut:
            return [("", self.pattern.sub(lambda found: self._name(found[0]), text), "")]
        parts = [after, *self.pattern.split(text), ""]
        return list(zip(parts[:-1:2], parts[1::2], parts[2::2], strict=True))

    def meet(self, pairs: Sequence[tuple[list[Stretch], list[Stretch]]]) -> list[Meeting]:
        wholes = [[*a[:-1], (a[-1][0], a[-1][1] + b[0][1], b[0][2]), *b[1:]] for a, b in pairs]
        firsts = [first for first, _ in pairs]
        ids = self._encode([*firsts, *wholes])
        both = list(zip(ids[: len(pairs)], ids[len(pairs) :], strict=True))
        spanned = [index for index, (first, whole) in enumerate(both) if not whole.startswith(first)]
        alone = dict(zip(spanned, self._continue([pairs[index][1] for index in spanned]), strict=True))
        return [
            Meeting(first, alone.get(index, whole[len(first) :]), whole)
            for index, (first, whole) in enumerate(both)
        ]

    def encode(self, text: str) -> list[int]:
        return unpacked(self._encode([self.cut(text)])[0])

    def _encode(self, texts: list[list[Stretch]]) -> list[bytes]:
        stretches = list(dict.fromkeys(itertools.chain.from_iterable(texts)))
        if self._needs_neighbours and any(a or b or f"<{NONCE}c" in text for a, text, b in stretches):
            named = [self._name(a) + self._shown(text) + self._name(b) for a, text, b in stretches]
            arrays = zip(stretches, self._with_controls(named), strict=True)
            known = {one: ids[bool(one[0]) :].tobytes() for one, ids in arrays}
        else:
            arrays = zip(
                stretches, self._encode_batch([self._shown(one[1]) for one in stretches]), strict=True
            )
            known = {one: ids.astype(np.int32).tobytes() + self._packed[one[2]] for one, ids in arrays}
        return [b"".join(map(known.__getitem__, text)) for text in texts]

    def _continue(self, texts: list[list[Stretch]]) -> list[bytes]:
        """As in the middle of a text, where no dummy space belongs."""
        if not texts or not self._has_dummy_space:
            return self._encode(texts) if texts else []
        named = ["".join(self._shown(text) + self._name(b) for _, text, b in one) for one in texts]
        return [ids.tobytes() for ids in self._continuing(named)]

    def _hidden(self, token: re.Match[str]) -> str:
        return f"<{NONCE}t{self.ids[token[0]]}>"

    def _shown(self, text: str) -> str:
        return _TYPED.sub(lambda found: self._added[int(found[1])].content, text) if NONCE in text else text

    def _name(self, token: str) -> str:
        return token and f"<{NONCE}c{self.ids[token]}>"

    @functools.cached_property
    def _with_controls(self) -> BatchEncoder:
        return self._pipeline(self._tokenizer.to_json())

    @functools.cached_property
    def _continuing(self) -> BatchEncoder:
        stored = json.loads(self._tokenizer.to_json()) | _without_dummy_space(self._tokenizer.stages)
        return self._pipeline(json.dumps(stored))

    def _pipeline(self, stored: str) -> BatchEncoder:
        own_rules = self._renamed(stored, "lstrip", "rstrip", "single_word", "normalized")
        if self.can_cut:
            return own_rules
        # Where a token's own rules do not let it match, its name would be encoded as text.
        anywhere = self._renamed(stored, "lstrip", "rstrip")

        def encode(text: str) -> np.ndarray:
            (ids,) = own_rules([text])
            return anywhere([text])[0] if NONCE in self._tokenizer.decode(ids) else ids

        return lambda texts: list(map(encode, texts))

    def _renamed(self, stored: str, *rules: str) -> BatchEncoder:
        """A copy of the tokenizer in which each control token goes by a name that no person can type."""
        backend, plain = tokenizers.Tokenizer.from_str(stored), {"normalized": False}
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._name(one.content), **plain | {rule: getattr(one, rule) for rule in rules}
                )
                for one in self._added.values()
            ]
        )
        copy = Tokenizer(backend, self._tokenizer.name, self._added[self._tokenizer.eos_id].content)
        own = np.arange(copy.n_vocab, dtype=np.int32)
        own[np.array([backend.token_to_id(self._name(token)) for token in self.ids])] = list(
            self.ids.values()
        )
        return lambda texts: [own[ids] for ids in copy.encode_batch(texts)]


def _without_dummy_space(stage: Any) -> Any:
    """A normalizer or pre-tokenizer of tokenizer.json that puts nothing before a text."""
    if isinstance(stage, list):
        return [part for part in map(_without_dummy_space, stage) if part is not None]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Prepend":
        return None
    off = {"add_prefix_space": False, "prepend_scheme": "never", "strip_left": False}
    return {key: off.get(key, _without_dummy_space(value)) for key, value in stage.items()}
