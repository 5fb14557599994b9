"""What runs of earlier releases need in order to go on as they began."""

import contextlib
import os
from typing import Any

from gpt_mesh import files
from gpt_mesh.checkpoint import lookup
from gpt_mesh.checkpoint.native import Checkpoint
from gpt_mesh.checkpoint.source import Source
from gpt_mesh.config import Config
from gpt_mesh.data.sources import lookup as data_lookup
from gpt_mesh.data.sources.entries import parse_entries
from gpt_mesh.documents.inputs import TFDS
from gpt_mesh.documents.reading import AS_DETECTED, ReadOptions
from gpt_mesh.errors import InputError

_BY_TEXT = ReadOptions(columns=(("text", "text"),))


def defaults_of(source: Source, datasets: Any) -> dict[str, Any]:
    """The values of the keys that a run was not given. Checkpoints 1 and 2 store none, so theirs are here."""
    if not isinstance(source, Checkpoint) or source.manifest["version"] > 2:
        return source.defaults
    config = source.config
    defaults = {key: value for key, value in config.resolved.items() if key not in config.given}
    # Whoever changes a default adds its earlier value here.
    defaults["eval_batch_size"] = min(config.batch_size, 16)
    names = [name for name, weight in parse_entries("datasets", datasets) if weight != 0]
    # Records with a column `text` were documents, whatever else they held.
    local = [name for name in names if not (files.is_url(name) or name.startswith(TFDS))]
    if any(_holds_examples(name, AS_DETECTED) and not _holds_examples(name, _BY_TEXT) for name in local):
        defaults["columns"] = dict(_BY_TEXT.columns)
    if config.data.mask_documents and config.data.pack_examples is not False:
        defaults["restart_positions"] = any(_holds_examples(name, _BY_TEXT) for name in names)
    return defaults


def earlier_run(config: Config) -> Source | None:
    """The run that a shipped pretraining config with `init_from` made in a folder of its own name."""
    if config.run.model_path or config.shipped in (None, config.name):
        return None
    with contextlib.suppress(InputError):
        source = lookup.newest_in(os.path.join("runs", str(config.shipped)))
        if source and all(
            source.settings.get(key) == config.given.get(key) for key in ("init_from", "datasets")
        ):
            return source
    return None


def has_new_held_out(source: Source, config: Config, own_data: dict[str, Any], fingerprint: str) -> bool:
    """For a checkpoint without a fingerprint of its held-out data, names and the training data must tell."""
    named = config.given.get("eval_datasets")
    if named not in (source.settings.get("eval_datasets"), own_data.get("eval_datasets")):
        return True
    return not named and source.progress.data_fingerprint not in (None, fingerprint)


def _holds_examples(name: str, reading: ReadOptions) -> bool:
    with contextlib.suppress(InputError):  # A model opens without its data.
        return data_lookup.is_text(name) and data_lookup.holds_examples(name, reading)
    return False
