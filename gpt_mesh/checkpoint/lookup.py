"""From a MODEL, or a run's folder, to the stored model that it means."""

import contextlib
import functools
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable

from gpt_mesh import files
from gpt_mesh.checkpoint import gpt_neo, hugging_face, native, peft
from gpt_mesh.checkpoint.source import DamagedError, Source
from gpt_mesh.config import Config
from gpt_mesh.console import note
from gpt_mesh.documents.outputs import is_run
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer.conventions import RECORD
from gpt_mesh.tokenizer.loading import LocalFolder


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
        return _open(model)
    if source := _lasting(functools.partial(_newest, model)):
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
    if checkpoint := _newest(model_path, before, verify):
        return checkpoint
    return gpt_neo.newest_in(model_path, config) if config is not None else None


def _newest(model_path: str, before: str | None = None, verify: bool = False) -> native.Checkpoint | None:
    listed, damage = native.checkpoint_folders(model_path), None
    folders = listed if before is None else listed[: listed.index(before) if before in listed else 0]
    for folder in filter(native.is_complete, reversed(folders)):
        if damage:
            note(f"{damage} Using the checkpoint before it.")
        try:
            checkpoint = _open(folder)
            if verify:
                checkpoint.verify()
            checkpoint.successor = functools.partial(_newest, model_path)
            return checkpoint
        except DamagedError as error:
            damage = error if native.is_complete(folder) else None
    if damage:
        raise damage
    # A run that is training may have replaced all that were listed.
    return _newest(model_path, before, verify) if native.checkpoint_folders(model_path) != listed else None


def _open(folder: str) -> native.Checkpoint:
    checkpoint = native.Checkpoint.open(folder)
    checkpoint.recover = _recover
    return checkpoint


def _recover(checkpoint: native.Checkpoint, damage: DamagedError) -> native.Spares:
    from gpt_mesh.checkpoint.recovery import recover  # It needs TensorFlow.

    return recover(checkpoint, damage, open_model)


def _lasting(choose: Callable[[], native.Checkpoint | None]) -> native.Checkpoint | None:
    """A checkpoint of a run that may be training: its tokenizer, which is read later, is copied to safety."""
    while (checkpoint := choose()) and checkpoint.tokenizer:
        copy = LocalFolder(tempfile.mkdtemp(prefix="gpt-mesh-tokenizer-"))
        weakref.finalize(copy, shutil.rmtree, str(copy), ignore_errors=True)
        bundles = checkpoint.files_of(native.BUNDLE) + checkpoint.files_of(native.FROZEN)
        try:
            contents = {
                name: files.read_bytes(files.join(checkpoint.path, name))
                for name in checkpoint.manifest["files"].keys() - bundles
            }
        except FileNotFoundError:
            continue
        # A tokenizer without this record takes its conventions from the checkpoint that it lies in.
        if RECORD.encode() in contents.get("tokenizer_config.json", b""):
            for name, content in contents.items():
                with open(os.path.join(copy, name), "wb") as file:
                    file.write(content)
            checkpoint.tokenizer = copy
        break
    return checkpoint


def best_of(last: native.Checkpoint) -> native.Checkpoint | None:
    """Of a run's checkpoints up to `last`, the one with the lowest held-out loss. None if none was evaluated."""
    model_path, step = os.path.dirname(last.path), last.progress.best_step
    if step is not None and native.is_complete(folder := native.folder_of(model_path, step)):
        try:
            return _open(folder)
        except DamagedError:
            if native.is_complete(folder):
                raise
    if step is None and "best_step" in last.manifest["progress"]:
        return None
    # The best is gone, or an earlier release did not record it.
    best, lowest = None, math.inf
    for folder in filter(native.is_complete, native.checkpoint_folders(model_path)):
        with contextlib.suppress(InputError):
            progress = (checkpoint := _open(folder)).progress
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
    if not (best := _lasting(functools.partial(_best, model))):
        raise InputError(
            f"--best: no checkpoint in {model} has a held-out loss. Drop the flag, or train with held-out data "
            "and steps_per_eval."
        )
    if last.progress.best_step not in (None, best.progress.step) and best.progress.step <= last.progress.step:
        note(f"The best checkpoint of {model}, that of step {last.progress.best_step}, is gone.")
    return best


def _best(model_path: str) -> native.Checkpoint | None:
    while last := _newest(model_path):
        best = best_of(last)
        is_recorded = best and best.progress.step == last.progress.best_step
        # Otherwise a run that is training may just have found a better one.
        if is_recorded or ((again := _newest(model_path)) and again.path == last.path):
            if best:
                best.successor = functools.partial(_best, model_path)
            return best
    return None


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
