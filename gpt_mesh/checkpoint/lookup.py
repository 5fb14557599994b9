"""From a MODEL, or a run's folder, to the stored model that it means."""

import contextlib
import math
import os

from gpt_mesh import files
from gpt_mesh.checkpoint import gpt_neo, hugging_face, native, peft
from gpt_mesh.checkpoint.source import DamagedError, Source
from gpt_mesh.config import Config
from gpt_mesh.console import note
from gpt_mesh.documents.outputs import is_run
from gpt_mesh.errors import InputError


def open_model(model: str, config_file: str | None = None, fallback: Config | None = None) -> Source:
    """`config_file` describes a model whose folder does not; failing that, `fallback` does."""
    model = os.path.expanduser(model)
    is_foreign = hugging_face.is_model(model) and not native.checkpoint_folders(model)
    if not is_foreign and (source := gpt_neo.open_model(model, config_file, fallback)):
        return source
    if config_file:
        raise InputError(
            f"--config: {model} carries its own config. Drop the flag, and override keys as key=value."
        )
    if is_foreign:
        return peft.open_adapter(model) if peft.is_adapter(model) else hugging_face.open_model(model)
    if native.is_complete(model):
        return native.Checkpoint.open(model)
    if source := newest_in(model):
        return source
    if not files.exists(model):
        raise InputError(
            f"{model}: no such model. Give a run's folder, such as runs/tiny, a checkpoint in it, "
            "a Hugging Face folder, or hf:NAME for a model on the hub."
        )
    if not files.is_dir(model):
        raise InputError(f"{model}: is a file. Give the model's folder.")
    refuse_lost_markers(model)
    refuse_runs(model)
    raise InputError(f"{model}: holds no complete checkpoint. Give a run's folder, or a checkpoint in it.")


def newest_in(
    model_path: str, config: Config | None = None, before: str | None = None, verify: bool = False
) -> Source | None:
    """A run's newest checkpoint that opens, or the newest that precedes the one at `before`.

    `config` describes checkpoints that carry none. With `verify`, its tensors must be intact too.
    """
    folders, damage = native.checkpoint_folders(model_path), None
    folders = folders[: folders.index(before)] if before in folders else folders
    for folder in filter(native.is_complete, reversed(folders)):
        if damage:
            note(f"{damage} Using the checkpoint before it.")
        try:
            checkpoint = native.Checkpoint.open(folder)
            if verify:
                checkpoint.verify()
            return checkpoint
        except DamagedError as error:
            damage = error
    if damage:
        raise damage
    return gpt_neo.newest_in(model_path, config) if config is not None else None


def best_of(last: native.Checkpoint) -> native.Checkpoint | None:
    """Of a run's checkpoints up to `last`, the one with the lowest held-out loss. None if none was evaluated."""
    model_path, step = os.path.dirname(last.path), last.progress.best_step
    if step is not None and native.is_complete(folder := native.folder_of(model_path, step)):
        return native.Checkpoint.open(folder)
    if step is None and "best_step" in last.manifest["progress"]:
        return None
    # The best is gone, or an earlier release did not record it.
    best, lowest = None, math.inf
    for folder in filter(native.is_complete, native.checkpoint_folders(model_path)):
        with contextlib.suppress(InputError):
            progress = (checkpoint := native.Checkpoint.open(folder)).progress
            if (
                progress.step <= last.progress.step
                and progress.eval_loss is not None
                and progress.eval_loss < lowest
            ):
                best, lowest = checkpoint, progress.eval_loss
    return best


def is_in_run(source: Source, model: str) -> bool:
    """Whether MODEL is a run's folder, from which `source` was chosen."""
    return source.path.startswith(files.join(model, "")) and source.path.rstrip("/") != model.rstrip("/")


def open_best(model: str, config_file: str | None = None) -> Source:
    last = open_model(model, config_file)
    if not (isinstance(last, native.Checkpoint) and is_in_run(last, model)):
        raise InputError(
            f"--best: {model} is one model, not a run's folder. Give that folder, or drop the flag."
        )
    if not (best := best_of(last)):
        raise InputError(
            f"--best: no checkpoint in {model} has a held-out loss. Drop the flag, or train with held-out data "
            "and steps_per_eval."
        )
    if last.progress.best_step not in (None, best.progress.step):
        note(f"The best checkpoint of {model}, that of step {last.progress.best_step}, is gone.")
    return best


def refuse_lost_markers(model_path: str) -> None:
    """For a folder with no complete checkpoint: raises if it once had one, which a new run would overwrite."""
    for folder in filter(native.has_lost_marker, reversed(native.checkpoint_folders(model_path))):
        raise InputError(
            f"{files.join(folder, native.MARKER)}: is missing, and no other checkpoint has its own, so the run "
            "cannot go on. Copy the file back. To start a new run, set model_path to a new folder."
        )


def refuse_runs(folder: str) -> None:
    """Raises for a run that has yet to save, and for a folder of runs, which is easily taken for one."""
    if is_run(folder):
        raise InputError(f"{folder}: holds no complete checkpoint. Its run has yet to save one.")
    if runs := [path for name in files.list_dir(folder) if is_run(path := files.join(folder, name))]:
        listed = ", ".join(runs[:5]) + f" and {len(runs) - 5} more" * (len(runs) > 5)
        raise InputError(f"{folder}: is a folder of runs. Give one of them: {listed}.")
