"""From a name in `datasets` to its data: an id, a folder, token files, or text."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

from gpt_mesh import files
from gpt_mesh.config import shipped_folder
from gpt_mesh.config.declare import of_kind
from gpt_mesh.config.reading import read_json_object
from gpt_mesh.data import formats, text_datasets
from gpt_mesh.data.dataset import Dataset, LazyTokenizer
from gpt_mesh.data.manifest import Manifest, is_manifest, manifests_in
from gpt_mesh.data.output_folder import STAGING_SUFFIX
from gpt_mesh.data.token_file import TokenFile
from gpt_mesh.errors import InputError, suggest
from gpt_mesh.text import Tokenizer, load_tokenizer
from gpt_mesh.text.inputs import STDIN, TFDS, is_system_file, matches, natural_order, not_found
from gpt_mesh.text.progress import note

_HELD_OUT_NAME = re.compile(r"(?<![a-z])(val|valid|validation|eval|dev)(?![a-z])", re.IGNORECASE)
_TEST_NAME = re.compile(r"(?<![a-z])test(?![a-z])", re.IGNORECASE)
_CONFIG_KEYS = (
    "path",
    "eval_path",
    "n_vocab",
    "tokenizer_is_pretrained",
    "tokenizer_path",
    "eos_id",
    "padding_id",
)


def is_text(name: str) -> bool:
    """Whether a name is text that has yet to be tokenized. Raises if it names nothing."""
    if name in (text_datasets.PYTHON_DOCS, STDIN) or name.startswith(TFDS):
        return True
    if _config_path(name):
        return False
    paths = _matches(name)
    if any(map(is_manifest, paths)):
        return False
    if files.is_dir(paths[0]):
        names = files.list_dir(paths[0])
        return not any(
            formats.has_token_extension(found)
            or found.endswith(STAGING_SUFFIX)
            or is_manifest(files.join(paths[0], found))
            for found in names
        )
    return not (any(map(formats.has_token_extension, paths)) or formats.is_token_file(paths[0]))


def open_dataset(name: str, tokenizer: LazyTokenizer, hold_out: bool) -> Dataset:
    """`tokenizer` serves data that names none. `hold_out` says whether to keep back a part of plain text."""
    if name == text_datasets.PYTHON_DOCS:
        return text_datasets.python_docs(tokenizer)
    if is_text(name):
        return text_datasets.from_text(name, tokenizer, hold_out)
    if path := _config_path(name):
        return _from_config(name, path, tokenizer)
    return _from_paths(name, _matches(name), tokenizer.eos_id)


def _matches(name: str) -> list[str]:
    paths = matches(name)
    if not paths and files.exists(f"{name}.idx"):  # Megatron-LM's data goes by its prefix.
        paths = [f"{name}.idx"]
    if paths:
        return paths
    if not re.fullmatch(r"[\w-]+", name):
        raise not_found(name)
    ids = [
        found[:-5]
        for folder in _config_folders()
        for found in files.list_dir(folder)
        if found.endswith(".json")
    ]
    raise InputError(
        f"{name}: no such file or folder, and no configs/dataset_configs/{name}.json. "
        + suggest(name, {*ids, text_datasets.PYTHON_DOCS})
    )


def _config_folders() -> list[str]:
    return [os.path.join("configs", "dataset_configs"), str(shipped_folder() / "dataset_configs")]


def _config_path(name: str) -> str | None:
    own, shipped = (os.path.join(folder, f"{name}.json") for folder in _config_folders())
    if os.path.basename(name) == name:
        if os.path.isfile(own):
            return own
        if os.path.isfile(shipped) and not files.exists(name):
            return shipped
    if (
        not name.lower().endswith(".json")
        or not files.exists(name)
        or files.is_dir(name)
        or is_manifest(name)
    ):
        return None
    with files.open_file(name) as file:
        head = file.read(4096).replace(b"\0", b"")
    keys = {key for key in (*_CONFIG_KEYS, "text") if f'"{key}"'.encode() in head}
    return name if "path" in keys and "text" not in keys and len(keys) > 1 else None


def _from_config(name: str, path: str, fallback: LazyTokenizer) -> Dataset:
    """gpt-neo's dataset config. Its `n_vocab` is often wrong, so the ids themselves are checked instead."""
    config = read_json_object(path)
    if "writer" not in config:
        for key in config.keys() - {*_CONFIG_KEYS, "recipe"}:
            if (hint := suggest(key, _CONFIG_KEYS)).startswith("Did"):
                raise InputError(f'{path}: "{key}" is not a key of a dataset config. {hint}')
            note(f'{path}: "{key}" is not a key of a dataset config, and has no effect.')

    def value(key: str, kind: type) -> Any:
        return None if config.get(key) in (None, "") else of_kind(f"{path}: {key}", config[key], kind)

    spec, eos_id = value("tokenizer_path", str), value("eos_id", int)
    if spec is None and value("tokenizer_is_pretrained", bool):
        spec = "gpt2"
    parts = {}
    for key in ("path", "eval_path"):
        if (pattern := value(key, str)) is None:
            continue
        if not (paths := matches(pattern)) and files.exists(f"{pattern}.idx"):
            paths = [f"{pattern}.idx"]
        if not paths and not (paths := _tail_only(pattern)):
            fix = f"Make it with: {config['recipe']}" if "recipe" in config else "Check the working folder."
            raise InputError(f'{path}: {key} "{pattern}" matches no file. {fix}')
        parts[key] = _from_paths(name, paths, fallback.eos_id if eos_id is None else lambda: eos_id)
    if not parts:
        raise InputError(f'{path}: has no "path". Give it a glob of token files.')
    train, held_out = (parts.get(key, Dataset(name, [])) for key in ("path", "eval_path"))
    tokenizer = train.tokenizer or held_out.tokenizer
    if spec is not None and tokenizer is None:
        tokenizer = LazyTokenizer(functools.partial(_config_tokenizer, path, spec, eos_id), eos_id)
    return Dataset(name, train.train, held_out.train or train.held_out, tokenizer)


def _tail_only(pattern: str) -> list[str]:
    """A split of ours that is shorter than one record has no file for gpt-neo's glob to match."""
    return matches(re.sub(r"_[^_/]*\*\.tfrecords$", ".tail", pattern))


def _config_tokenizer(path: str, spec: str, eos_id: int | None) -> Tokenizer:
    try:
        tokenizer = load_tokenizer(spec)
    except InputError as error:
        raise InputError(f"{path}: tokenizer_path: {str(error).removeprefix('tokenizer: ')}") from None
    if eos_id is None or eos_id == tokenizer.eos_id:
        return tokenizer
    if eos_id in tokenizer.special_tokens:
        return tokenizer.with_eos(tokenizer.special_tokens[eos_id])
    note(f"{path}: eos_id {eos_id} is no special token of {spec}, so its own {tokenizer.eos_id} is used.")
    return tokenizer


def _from_paths(name: str, paths: list[str], eos_id: Callable[[], int]) -> Dataset:
    if all(files.is_dir(path) or is_manifest(path) for path in paths):
        return _joined(name, [part for path in paths for part in _from_folder(path, eos_id)])
    if any(map(formats.has_token_extension, paths)):
        # A glob such as DIR/* also matches the notes that lie beside the data.
        others = [path for path in paths if not formats.has_token_extension(path)]
        others = [path for path in others if files.is_dir(path) or not _is_data(path)]
        if others:
            note(f"{name}: left out {len(others)} that hold no tokens, such as {others[0]}.")
        paths = [path for path in paths if path not in others]
    folders: dict[str, list[str]] = {}
    for path in paths:
        folders.setdefault(os.path.dirname(path), []).append(path)
    return _joined(
        name, [part for folder, found in folders.items() for part in _from_files(folder, found, eos_id)]
    )


def _is_data(path: str) -> bool:
    return not path.endswith((".pkl", ".npy", ".pyc")) and formats.is_token_file(path)


def _from_folder(path: str, eos_id: Callable[[], int]) -> list[Dataset]:
    if manifests := manifests_in(path) if files.is_dir(path) else [Manifest(path)]:
        return [
            Dataset(
                path,
                found.open(found.shards["train"]),
                found.open(found.shards["eval"]),
                tokenizer=_own_tokenizer(found),
                documents=sum(found.documents.values()),
            )
            for found in manifests
        ]
    names = sorted((name for name in files.list_dir(path) if not is_system_file(name)), key=natural_order)
    if any(name.endswith(STAGING_SUFFIX) for name in names):
        raise InputError(f"{path}: tokenizing has not finished here. Run its command again to go on.")
    if any(name.endswith(".tail") for name in names) or (
        "dataset.json" in names and "tokenizer.json" in names
    ):
        note(f"{path}: has no dataset.json from `gpt-mesh tokenize`; its token files are read without one.")
    tokenizer = None
    if "tokenizer.json" in names:
        tokenizer = LazyTokenizer(lambda: load_tokenizer(path))
        eos_id = tokenizer.eos_id
    names = [name for name in names if formats.has_token_extension(name) or name.endswith(".tail")]
    names.sort(key=lambda name: name.endswith(".tail"))
    # nanoGPT and llm.c keep their held-out files beside the others: val.bin, fineweb_val_000000.bin.
    tests = [name for name in names if _TEST_NAME.search(name)]
    held_out = [name for name in names if _HELD_OUT_NAME.search(name)] or tests
    train = [name for name in names if name not in (*held_out, *tests)]
    if not train:
        train, held_out = names, []
    elif tests and tests != held_out:
        note(f"{path}: {', '.join(tests[:3])} is for testing, and is neither trained on nor held out.")
    train_files, held_out_files = (
        formats.open_token_files([files.join(path, name) for name in part], eos_id)
        for part in (train, held_out)
    )
    return [Dataset(path, train_files, held_out_files, tokenizer)]


def _from_files(folder: str, paths: list[str], eos_id: Callable[[], int]) -> list[Dataset]:
    """Shards of ours keep their index, their tokenizer and their short last record when a glob names them."""
    parent, last = os.path.split(folder)
    root, prefix = (parent, "eval/") if last == "eval" else (folder, "")
    left = {prefix + os.path.basename(path): path for path in paths}
    parts = []
    for found in [*manifests_in(root or "."), *(manifests_in(folder) if prefix else [])]:
        for split, shards in found.shards.items():
            named = [shard for shard in shards if shard.file in left]
            if named and all(shard.file in left or shard.file.endswith(".tail") for shard in shards):
                named = shards
            if named:
                is_whole = len(named) == len(shards)
                documents = found.documents[split] if is_whole else None
                parts.append(Dataset(folder, found.open(named), [], _own_tokenizer(found), documents))
                for shard in named:
                    left.pop(shard.file, None)
    if left:
        parts.append(Dataset(folder, formats.open_token_files(list(left.values()), eos_id)))
    return parts


def _own_tokenizer(manifest: Manifest) -> LazyTokenizer:
    def load() -> Tokenizer:
        path = files.join(manifest.folder, "tokenizer.json")
        if not files.exists(path):
            raise InputError(f"{path}: is missing. Copy the whole folder that `gpt-mesh tokenize` wrote.")
        return load_tokenizer(manifest.folder)

    return LazyTokenizer(load, manifest.eos_id)


def _joined(name: str, parts: list[Dataset]) -> Dataset:
    named = [part for part in parts if part.tokenizer]
    if len(named) > 1:
        check_one_tokenizer(named)
    train: list[TokenFile] = [file for part in parts for file in part.train]
    counts = [part.documents for part in parts if part.documents is not None]
    return Dataset(
        name,
        train,
        [file for part in parts for file in part.held_out],
        named[0].tokenizer if named else None,
        sum(counts) if len(counts) == len(parts) else None,
    )


def check_one_tokenizer(datasets: list[Dataset]) -> None:
    named = [(dataset.name, dataset.tokenizer.get()) for dataset in datasets if dataset.tokenizer]
    for name, tokenizer in named[1:]:
        if tokenizer.fingerprint != named[0][1].fingerprint:
            raise InputError(
                f"{name} was tokenized with {tokenizer.name}, and {named[0][0]} with another tokenizer, "
                f"{named[0][1].name}. Tokenize both with the same one."
            )
