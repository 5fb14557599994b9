"""The same English for every contender of inference.py, cut from Python's own documentation."""

import random
from pydoc_data.topics import topics

_WORDS = [word for word in " ".join(topics.values()).split() if word.rstrip(".,").isalpha()]


def prompts(count: int, shortest: int, longest: int) -> list[str]:
    """Their numbers of words grow by equal factors. They come in random order."""
    lengths = [round(shortest * (longest / shortest) ** (i / max(1, count - 1))) for i in range(count)]
    random.Random(0).shuffle(lengths)
    return _cut(lengths)


def passages(count: int) -> list[tuple[str, str]]:
    """Contexts with their last words, of about LAMBADA's lengths."""
    lengths = random.Random(0).choices(range(50, 90), k=count)
    return [(context, f" {word}") for context, _, word in (text.rpartition(" ") for text in _cut(lengths))]


def _cut(lengths: list[int]) -> list[str]:
    starts = random.Random(1).sample(range(len(_WORDS) - max(lengths)), len(lengths))
    return [" ".join(_WORDS[start : start + length]) for start, length in zip(starts, lengths, strict=True)]
