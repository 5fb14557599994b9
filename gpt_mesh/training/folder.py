"""Making a run's folder ready for more steps. These functions need the folder's lock."""

import json

from gpt_mesh import files
from gpt_mesh.checkpoint import native
from gpt_mesh.checkpoint.native.retention import set_aside
from gpt_mesh.checkpoint.native.writing import versions
from gpt_mesh.checkpoint.source import Progress
from gpt_mesh.config import Config
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.inputs import Inputs
from gpt_mesh.training.hooks import metrics_log

RECORD = "run.json"


def check(inputs: Inputs) -> None:
    """Refuses a folder that is not this run's, before anything in it is touched."""
    folder = inputs.config.model_path
    if inputs.saved_step() != inputs.progress.step:
        raise InputError(
            f"{folder}: another run saved there a moment ago. Run the command again to go on from it."
        )
    if files.exists(files.join(folder, metrics_log.NAME)) and not (
        inputs.resumes or files.exists(files.join(folder, RECORD))
    ):
        raise InputError(
            f"{folder}: holds another program's {metrics_log.NAME}. Set model_path to a new folder."
        )


def prepare(config: Config, progress: Progress, train_steps: int) -> None:
    """Records the run's settings, and moves aside what it would otherwise overwrite."""
    for step in native.checkpoint_steps(config.model_path):
        if step > progress.step:
            _clear(native.folder_of(config.model_path, step))
    log = files.join(config.model_path, metrics_log.NAME)
    if not progress.step and files.exists(log) and files.size(log):
        files.refuse_link(log)
        kept = set_aside(log, "old")
        note(f"No checkpoint holds the steps that were logged, so the run starts again. They are in {kept}.")
    record = {
        "version": 1,
        "config": dict(config) | {"train_steps": train_steps},
        "versions": versions(),
        "data_fingerprint": progress.data_fingerprint,
    }
    files.write_bytes(
        files.join(config.model_path, RECORD), json.dumps(record, indent=2, default=vars).encode()
    )


def _clear(folder: str) -> None:
    """Makes way at a step that the run has yet to reach."""
    names = files.list_dir(folder)
    if native.MARKER in names:
        set_aside(folder, "damaged")  # It was reported when it could not be loaded.
    elif native.UNFINISHED in names or all(name.startswith("part-") for name in names):
        files.remove(folder)  # What a killed save left.
    else:
        note(f"{folder} has no {native.MARKER}, and is now {set_aside(folder, 'damaged')}.")
