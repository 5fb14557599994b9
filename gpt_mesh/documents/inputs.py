"""Turning what the user named into a list of files, in an order that is the same everywhere."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpt_mesh import files
from gpt_mesh.config import limits
from gpt_mesh.documents.outputs import Outputs
from gpt_mesh.documents.reading import Tally
from gpt_mesh.errors import InputError, suggest, unreadable

STDIN = "-"
TFDS = "tfds:"
FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
SOURCE_CODE = re.compile(
    r"(?i)\.(pyi?|[ch](pp)?|cc|cu|cs|rs|go|java|kt|scala|swift|[jt]sx?|rb|php|pl|lua|r|jl|hs|sh|sql|tex|rst)$"
)
# Files that have a corpus extension, but lie beside source code too.
_PROJECT_FILES = re.compile(r"(readme|licen[cs]e|changelog|contributing|requirements|cmakelists)\b")
_NOTES = re.compile(
    r"(?i).*\.(md|markdown)$|(readme|licen[cs]e|copying|notice|citation|authors|credits|change(log|s)|contributing"
    r"|requirements|notes?|todo|about|info|description|datasheet|sources)(?![a-z])"
)
# What the library `datasets` writes beside its records. A `state.json` elsewhere may be anything.
BOOKKEEPING = "files that describe a dataset or cache its rows"
OF_DATASETS = re.compile(r"dataset_(infos?|dict)\.json|cache-[0-9a-f]{16}.*\.arrow")
COMPRESSED = (".gz", ".xz", ".bz2", ".zst", ".zstd")
_ARCHIVES = (".zip", ".tar", ".tgz", ".txz", ".tbz2")


class Input(NamedTuple):
    """A file, standard input or a TFDS dataset. Only a file has a size and a time of change."""

    path: str
    size: int | None = None
    modified_ns: int | None = None
    held_out: bool = False

    @property
    def identity(self) -> str:
        return repr(tuple(self if self.size is None else self._replace(path=absolute(self.path))))


def find_inputs(
    names: Sequence[str], tally: Tally, ignore: Callable[[str], bool] = lambda path: False
) -> list[Input]:
    """Every file under the given files, folders and globs, once. `ignore` hides a command's own output."""
    found: dict[str, Input] = {}
    for name in map(str, names):
        if name == STDIN or name.startswith(TFDS):
            found[name] = Input(name)
            continue
        if not (paths := [path for path in _expand(name, tally, ignore) if not ignore(path)]):
            raise InputError(
                f"{name}: holds no corpus file. Use {', '.join(FORMATS)}, plain, compressed or in an "
                "archive. A file of another extension is read when it is named or matched by a glob."
            )
        for path in paths:
            entry = stat(path)
            if absolute(path) in found:
                tally.skip("files that were named twice", path)
            elif entry.size == 0:
                tally.skip("empty files", path)
            else:
                found[absolute(path)] = entry
    return list(found.values())


def matches(name: str) -> list[str]:
    """What a path or glob names. Brackets in the part of it that exists are no pattern."""
    name = os.path.expanduser(name)
    if files.exists(name):
        return [name]
    folder, rest = os.path.split(name)
    while folder and folder != os.path.dirname(folder) and not files.is_dir(folder):
        folder, parent = os.path.split(folder)
        rest = f"{parent}/{rest}"
    pattern = files.join(glob.escape(folder), rest) if folder and not files.is_url(name) else name
    return sorted(files.glob(pattern), key=natural_order)


def not_found(name: str) -> InputError:
    if re.search(r"[*?]", name):
        return InputError(f"{name}: no file matches this pattern. Check the path and the working folder.")
    folder, base = os.path.split(name)
    hint = suggest(base, files.list_dir(folder or ".")[:1000])
    hint = hint if hint.startswith("Did") else "Check the path and the working folder."
    return InputError(f"{name}: no such file or folder. {hint}")


def natural_order(path: str) -> tuple[list[tuple[int, str]], str]:
    """A sort key that puts part_2 before part_10."""
    parts = re.split(r"([0-9]+)", path)
    # Numbers compare by length and then by digits, since `int` refuses very long ones.
    parts[1::2] = [part.lstrip("0") for part in parts[1::2]]
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(parts)], path


def absolute(path: str) -> str:
    return path.rstrip("/") if files.is_url(path) else os.path.abspath(path)


def has_corpus_extension(name: str) -> bool:
    return name.lower().endswith((*FORMATS, *COMPRESSED, *_ARCHIVES))


def is_system_file(name: str) -> bool:
    """Whether a path inside a folder or archive is something that its owner never sees."""
    return any(
        (part.startswith(".") and part not in (".", "..")) or part in ("__MACOSX", "Thumbs.db", "desktop.ini")
        for part in name.split("/")
    )


def is_note(path: str) -> bool:
    """Whether a text file's name says that it is about the data beside it."""
    return bool(_NOTES.match(os.path.basename(path)))


def wanted(name: str, where: str, tally: Tally) -> bool:
    """Whether to read a file found in a folder or archive. Those left out are counted."""
    if is_system_file(name):
        tally.skip("hidden and system files", where)
    elif not has_corpus_extension(name):
        tally.skip("files with no corpus extension", where)
    else:
        return True
    return False


def _expand(name: str, tally: Tally, ignore: Callable[[str], bool]) -> Iterator[str]:
    if not (paths := matches(name)):
        raise not_found(name)
    outputs = Outputs()

    def is_left_out(path: str) -> bool:
        if not ignore(path) and path in outputs:
            tally.skip("files and folders of runs and models", path)
        return ignore(path) or path in outputs

    for path in paths:
        if paths != [os.path.expanduser(name)] and path in outputs:  # What is named outright is read.
            tally.skip("files and folders of runs and models", path)
        elif len(paths) > 1 and "__MACOSX" in path.split("/"):
            tally.skip("hidden and system files", path)
        elif files.is_dir(path):
            yield from _corpus_files(list(_walk(path, is_left_out, {os.path.realpath(path)}, 0)), tally)
        else:
            yield path


def _corpus_files(paths: list[str], tally: Tally) -> Iterator[str]:
    """The files of a folder to read. Source code counts only where there is no corpus beside it."""
    names = [os.path.basename(path) for path in paths]
    has_corpus = any(wanted(name, "", Tally()) and not _PROJECT_FILES.match(name.lower()) for name in names)
    with_arrow = {os.path.dirname(path) for path in paths if path.endswith(".arrow")}
    for path, name in zip(paths, names, strict=True):
        if OF_DATASETS.fullmatch(name) or (name == "state.json" and os.path.dirname(path) in with_arrow):
            tally.skip(BOOKKEEPING, path)
            continue
        is_code = not has_corpus and name[0] != "." and SOURCE_CODE.search(name)
        if is_code or wanted(name, path, tally):
            if files.is_special(path):
                tally.skip("pipes and devices in folders", path)
            else:
                yield path


def _walk(folder: str, ignore: Callable[[str], bool], seen: set[str], depth: int) -> Iterator[str]:
    """Every file under a folder, and each hidden folder as one entry."""
    if depth > limits.FOLDER_DEPTH:
        raise InputError(f"{folder}: is nested more than {limits.FOLDER_DEPTH} deep. Move it higher up.")
    for name in sorted(files.list_dir(folder), key=natural_order):
        if ignore(path := files.join(folder, name)):
            continue
        if is_system_file(name) or not files.is_dir(path):
            yield path
        elif os.path.realpath(path) not in seen:  # A link may lead back up the tree.
            seen.add(os.path.realpath(path))
            yield from _walk(path, ignore, seen, depth + 1)


def stat(path: str) -> Input:
    if files.is_special(path):
        return Input(path)
    try:
        return Input(path, files.size(path), files.modified_ns(path))
    except OSError as error:
        raise unreadable(path, error) from None
