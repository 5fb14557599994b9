"""From a name in `datasets` to its data: an id, a folder, token files, or text."""

import re

from gpt_mesh import files
from gpt_mesh.data.formats import detection
from gpt_mesh.data.formats.manifest import is_manifest
from gpt_mesh.data.prepare.output_folder import STAGING_SUFFIX
from gpt_mesh.data.sources import text_datasets
from gpt_mesh.data.sources.dataset import Dataset, LazyTokenizer
from gpt_mesh.data.sources.dataset_config import config_folders, find_config, from_config
from gpt_mesh.data.sources.splitting import Split
from gpt_mesh.data.sources.token_datasets import data_paths, from_paths
from gpt_mesh.documents import examples
from gpt_mesh.documents.inputs import STDIN, TFDS, find_inputs, not_found
from gpt_mesh.documents.reading import AS_DETECTED, ReadOptions, Tally
from gpt_mesh.errors import InputError, suggest


def is_text(name: str) -> bool:
    """Whether a name is text that has yet to be tokenized. Raises if it names nothing."""
    if name in (text_datasets.PYTHON_DOCS, STDIN) or name.startswith(TFDS):
        return True
    if find_config(name):
        return False
    paths = _matches(name)
    if any(map(is_manifest, paths)):
        return False
    if files.is_dir(paths[0]):
        inside = [files.join(paths[0], found) for found in files.list_dir(paths[0])]
        is_ours = any(path.endswith((STAGING_SUFFIX, ".tail")) or is_manifest(path) for path in inside)
        return not (is_ours or any(map(detection.has_token_extension, inside)))
    return not (any(map(detection.has_token_extension, paths)) or detection.is_token_file(paths[0]))


def holds_examples(name: str, reading: ReadOptions = AS_DETECTED) -> bool:
    """For a name that `is_text`: whether it is pairs or conversations."""
    inputs = [] if name == text_datasets.PYTHON_DOCS else find_inputs([name], Tally())
    return examples.holds_examples(inputs, reading)


def open_dataset(
    name: str, tokenizer: LazyTokenizer, split: Split, reading: ReadOptions = AS_DETECTED
) -> Dataset:
    """`tokenizer` serves data that names none, and `split` divides what is not yet tokenized."""
    if name == text_datasets.PYTHON_DOCS:
        return text_datasets.python_docs(tokenizer)
    if is_text(name):
        return text_datasets.from_text(name, tokenizer, split, reading)
    if path := find_config(name):
        return from_config(name, path, tokenizer)
    return from_paths(name, _matches(name), tokenizer.eos_id)


def _matches(name: str) -> list[str]:
    if paths := data_paths(name):
        return paths
    if not re.fullmatch(r"[\w-]+", name):
        raise not_found(name)
    found = [entry for folder in config_folders() for entry in files.list_dir(folder)]
    ids = [entry.removesuffix(".json") for entry in found if entry.endswith(".json")]
    hint = suggest(name, {*ids, text_datasets.PYTHON_DOCS})
    raise InputError(f"{name}: no such file or folder, and no configs/dataset_configs/{name}.json. {hint}")
