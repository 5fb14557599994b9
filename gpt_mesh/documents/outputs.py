"""Telling what training and exporting wrote from a corpus that lies around it, as with `datasets=.`."""

import os
import re

from gpt_mesh import files
from gpt_mesh.host.compile_cache import cache_root

_OF_A_RUN = re.compile(
    r"checkpoint-\d{8,}.*|metrics\.jsonl.*|run\.json.*|loss\.svg.*|events\.out\.tfevents\..*|wandb(_id)?|plugins"
)
_OF_A_MODEL = re.compile(
    r"(checkpoint|(adapter_|generation_|tokenizer_)?config|tokenizer|special_tokens_map)\.json"
    r"|.*\.safetensors.*|(tensors|frozen)\.(index|data-.*)"
)
_RECORD_BYTES = 1 << 16


class Outputs:
    """Looks at each folder once."""

    def __init__(self) -> None:
        self._names: dict[str, set[str]] = {}

    def __contains__(self, path: str) -> bool:
        """Whether a file or folder is one of a run's or a model's own. Other files beside those are not."""
        folder, name = os.path.split(path)
        if folder not in self._names:
            self._names[folder] = _own_names(folder or ".")
        return name in self._names[folder]


def is_run(folder: str) -> bool:
    return _ends_with(files.join(folder, "run.json"), b'"data_fingerprint"')


def _ends_with(path: str, mark: bytes) -> bool:
    """Whether `mark` is somewhere near the end."""
    try:
        if not files.is_file(path):
            return False
        with files.open_file(path) as file:
            file.seek(max(0, files.size(path) - _RECORD_BYTES))
            return mark in file.read()
    except OSError:
        return False


def _own_names(folder: str) -> set[str]:
    names = files.list_dir(folder)
    own = set(filter(_OF_A_RUN.fullmatch, names)) if "run.json" in names and is_run(folder) else set()
    if "tensors.index" in names or any(name.endswith(".safetensors") for name in names):
        own.update(filter(_OF_A_MODEL.fullmatch, names))
    if "README.md" in names and _ends_with(files.join(folder, "README.md"), b"<!-- gpt-mesh model card"):
        own.add("README.md")
    around, cache = os.path.split(os.path.abspath(cache_root()))
    return own | {cache} if os.path.abspath(folder) == around else own
