"""Where GPT-2's pattern surely splits UTF-8 text, found for all of its bytes at once.

A word is what lies between two such places. Alone it gets the same ids as it does in its text.
"""

import enum
import string

import numpy as np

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


def word_bounds(content: bytes) -> np.ndarray:
    """The offset of each word, and then the length. Each `END` is a word of its own."""
    kinds = np.frombuffer(content.translate(_KINDS), np.uint8)
    pairs = kinds[:-1] * np.uint8(len(_Kind)) + kinds[1:]
    starts = np.frombuffer(pairs.tobytes().translate(_PAIRS), np.uint8)
    bounds = np.ones(len(content) + 1, bool)
    bounds[1:-1] = starts & _BETWEEN
    bounds[:-2] |= starts >= _BEFORE
    return np.flatnonzero(bounds)
