"""Where a tokenizer surely splits UTF-8 text, found for all of its bytes at once.

A word is what lies between two such places. Alone it gets the same ids as it does in its text.
"""

import enum
import re
import string
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tokenizers

END = b"\xff"  # UTF-8 never has this byte, so it can stand between texts.


class _Kind(enum.IntEnum):
    LETTER, DIGIT, SIGN, APOSTROPHE, SPACE, OTHER_SPACE, NO_SPACE, UNKNOWN, END = range(9)


_ASCII_RUNS = {_Kind.LETTER, _Kind.DIGIT, _Kind.SIGN, _Kind.APOSTROPHE}
_SPACES = {_Kind.SPACE, _Kind.OTHER_SPACE}
_BETWEEN, _BEFORE = 1, 2  # Where two neighbouring bytes show that a word starts.


def _kind(byte: int) -> _Kind:
    listed = {
        " ": _Kind.SPACE,
        "\t\n\v\f\r": _Kind.OTHER_SPACE,
        "'": _Kind.APOSTROPHE,
        string.punctuation: _Kind.SIGN,
        string.ascii_letters: _Kind.LETTER,
        string.digits: _Kind.DIGIT,
        "\xff": _Kind.END,
        "\xe1\xe2\xe3": _Kind.UNKNOWN,  # These and 0xC2 begin all of the white space outside ASCII.
    }
    rest = _Kind.NO_SPACE if byte > 0xC2 else _Kind.UNKNOWN
    return next((kind for characters, kind in listed.items() if chr(byte) in characters), rest)


def _starts(first: _Kind, second: _Kind) -> int:
    if _Kind.END in (first, second):
        return _BETWEEN
    if first in _SPACES and second in {*_ASCII_RUNS, _Kind.NO_SPACE}:
        # The last white space of a run is split off. A plain space joins what follows; any other stands alone.
        return _BEFORE if first is _Kind.SPACE else _BEFORE | _BETWEEN
    if first not in _ASCII_RUNS or second not in _ASCII_RUNS | _SPACES or first is second:
        return 0
    may_be_contraction = (first, second) == (_Kind.APOSTROPHE, _Kind.LETTER)
    return 0 if may_be_contraction or {first, second} == {_Kind.SIGN, _Kind.APOSTROPHE} else _BETWEEN


_KINDS = bytes(map(_kind, range(256)))
_PAIRS = bytes(_starts(first, second) for first in _Kind for second in _Kind).ljust(256, b"\0")


# Llama 3's, Qwen2's and Qwen3.5's. No match of theirs has a space after anything but white space.
_PATTERNS = {
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for letter, letters, digits in [
        (r"\p{L}", r"\p{L}", "{1,3}"),
        (r"\p{L}", r"\p{L}", ""),
        (r"[\p{L}\p{M}]", r"\p{L}\p{M}", ""),
    ]
}

# Gives the offset of each word, and then the length. Each `END` is a word of its own.
Bounds = Callable[[bytes], np.ndarray]


def bounds_for(stages: dict[str, Any], added: Collection[tokenizers.AddedToken]) -> Bounds | None:
    """For a tokenizer with this normalizer and pre-tokenizer, and these added tokens, if any are known."""
    normalizer, splitter = stages["normalizer"], stages["pre_tokenizer"] or {}
    *earlier, last = splitter.get("pretokenizers") or [splitter]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return None
    if last["use_regex"] and not earlier and normalizer is None and all(token.special for token in added):
        return word_bounds
    patterns = [step for step in earlier if step["type"] != "Digits"]
    splits_at_spaces = (
        normalizer in (None, {"type": "NFC"})
        and (last["use_regex"] or patterns)
        and all(map(_is_known_pattern, patterns))
        and not any(token.rstrip or token.single_word or re.search(r"\S ", token.content) for token in added)
    )
    return space_bounds if splits_at_spaces else None


def _is_known_pattern(step: dict[str, Any]) -> bool:
    is_plain = step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]
    return is_plain and step["pattern"].get("Regex") in _PATTERNS


def space_bounds(content: bytes) -> np.ndarray:
    """Before each space that follows a character which is surely not white space."""
    values = np.frombuffer(content, np.uint8)
    is_visible = (values > 0x20) & (values < 0x7F)
    is_visible[1:] |= (values[:-1] > 0xC2) & (values[:-1] < 0xE0)  # The second of two bytes.
    is_end = values == END[0]
    bounds = np.ones(len(content) + 1, bool)
    bounds[1:-1] = (is_visible[:-1] & (values[1:] == 0x20)) | is_end[:-1] | is_end[1:]
    return np.flatnonzero(bounds)


def word_bounds(content: bytes) -> np.ndarray:
    """Under GPT-2's pattern."""
    kinds = np.frombuffer(content.translate(_KINDS), np.uint8)
    pairs = kinds[:-1] * np.uint8(len(_Kind)) + kinds[1:]
    starts = np.frombuffer(pairs.tobytes().translate(_PAIRS), np.uint8)
    bounds = np.ones(len(content) + 1, bool)
    bounds[1:-1] = starts & _BETWEEN
    bounds[:-2] |= starts >= _BEFORE
    return np.flatnonzero(bounds)
