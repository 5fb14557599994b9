"""Telling a dataset's training, validation and test files by their names."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpt_mesh.documents.inputs import FORMATS, SOURCE_CODE, Input

_WORD = re.compile(r"(?<![a-z])(train|val|valid|validation|eval|evaluation|dev|test)(ing|set|data)?(?![a-z])")
# Shard numbers, a hub's hash and extensions: train-00000-of-00002-5f3a9c0e1b7d2468.jsonl.gz.
_NUMBERING = re.compile(r"\d+-of-\d+(-[0-9a-f]+)?|\.(?!#)[a-z0-9]+|[\d\W_](?<!#)")


class SplitFiles(NamedTuple):
    train: list[Input]
    held_out: list[Input]
    unused: list[Input]  # Test files, where there are validation files.

    def describe(self) -> str:
        line = f"{_some(self.held_out)} is held out."
        if self.unused:
            line += f" {_some(self.unused)} is for testing, and is neither trained on nor held out."
        return line


class _Mark(NamedTuple):
    """What the name of a file or folder says. Its shape is the rest of the name, with # for the split."""

    split: str
    shape: str
    is_folder: bool


def holds_records(path: str) -> bool:
    """By its name: whether a file has many records, as against being one document."""
    extensions = os.path.basename(path).lower().split(".")[1:]
    return any(FORMATS.get(f".{extension}", "text") != "text" for extension in extensions)


def by_name(inputs: Sequence[Input]) -> SplitFiles:
    """Validation files are held out, or else test files. If the names do not say, all are trained on."""
    whole = SplitFiles(list(inputs), [], [])
    if len(inputs) < 2:
        return whole
    paths = [os.path.abspath(source.path) for source in inputs]
    root = len(os.path.commonpath(paths))
    marks = [_marks(path[root:]) for path in paths]
    every = {mark for found in marks for mark in found}
    trained = {mark.shape for mark in every if mark.split == "train"}
    # A document may be called dev-notes.txt, so a longer name counts only if another split has its like.
    shapes = {"#"} | trained & {mark.shape for mark in every if mark.split != "train"}
    parts: dict[str | None, list[Input]] = {"train": [], "validation": [], "test": [], None: []}
    for source, found in zip(inputs, marks, strict=True):
        is_table = bool(trained) and holds_records(source.path)
        telling = (mark.split for mark in found if mark.shape in shapes or (is_table and not mark.is_folder))
        parts[next(telling, None)].append(source)
    held_out, unused = (parts["validation"], parts["test"]) if parts["validation"] else (parts["test"], [])
    others = sum(source.size or 0 for source in parts[None] if not holds_records(source.path))
    named = sum(source.size or 0 for split in ("train", "validation", "test") for source in parts[split])
    kept_back = {*held_out, *unused}
    # Among many documents, some are bound to be about trains and tests.
    is_split = others <= named and (trained or all(holds_records(one.path) for one in kept_back))
    train = [source for source in inputs if source not in kept_back]
    return SplitFiles(train, held_out, unused) if is_split and train else whole


def _marks(path: str) -> list[_Mark]:
    """From the outermost folder to the file. In each name the last word counts, as in eval_set_train.csv."""
    marks, names = [], path.lower().split("/")
    for index, name in enumerate(names, 1):
        if (words := list(_WORD.finditer(name))) and not SOURCE_CODE.search(name):
            word = words[-1]
            shape = _NUMBERING.sub("", f"{name[: word.start()]}#{name[word.end() :]}")
            split = word[1] if word[1] in ("train", "test") else "validation"
            marks.append(_Mark(split, shape, index < len(names)))
    return marks


def _some(inputs: list[Input]) -> str:
    return inputs[0].path + (f" (with {len(inputs) - 1:,} more)" if len(inputs) > 1 else "")
